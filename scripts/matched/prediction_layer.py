"""Saves a copy of matched:interleaved-deltanet with a prediction layer, named as Qwen3.5's is.

The layer learns the frozen model's distributions, on text that the model writes.
"""

import argparse
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange
from train import descend, optimisers
from transformers import AutoModelForCausalLM, AutoTokenizer

from selfspec.adapters.qwen3_5 import prediction_layer
from selfspec.blocks.runner import Runner
from selfspec.host.files import model_location
from selfspec.loading.opening import open_model
from selfspec.pipeline import Pipeline

MODEL = "matched:interleaved-deltanet"
LENGTH, BATCH, RATE = 128, 8, 4e-3
DEPTHS = 2  # After the first, the layer reads its own output, as it does deeper in a draft.


def write(pipeline: Pipeline, count: int) -> tuple[Tensor, Tensor]:
    """The tokens and the final states of `count` texts, each begun by a random token."""
    texts, runner = list[list[int]](), Runner(pipeline.model)
    pipeline.ends.clear()  # Every text runs to its full length.
    options: dict[str, Any] = {"draft": "none", "temperature": 0.8, "max_new_tokens": LENGTH - 1}
    for seed in trange(count, desc="Writing", mininterval=2):
        first = [int(torch.randint(pipeline.model.vocabulary, ()))]
        texts.append(first + pipeline.generate(first, seed=seed, **options).token_ids)
    finals = [np.concatenate(list(runner.read(runner.new_state(), text))) for text in texts]
    return torch.tensor(texts), torch.from_numpy(np.stack(finals))


def predict(mtp: Any, body: Any, tokens: Tensor, previous: Tensor) -> Tensor:
    inputs = mtp.pre_fc_norm_embedding(body.embed_tokens(tokens)), mtp.pre_fc_norm_hidden(previous)
    x = mtp.fc(torch.cat(inputs, -1))
    angles = body.rotary_emb(x, torch.arange(tokens.shape[1]).expand(3, len(tokens), -1))
    return mtp.norm(mtp.layers[0](x, position_embeddings=angles))


def train(mtp: Any, model: Any, texts: Tensor, finals: Tensor, steps: int) -> None:
    both = optimisers(mtp, RATE)
    for step in (bar := trange(steps, desc="Training", mininterval=2)):
        batch = torch.randint(len(texts), (BATCH,))
        states, wanted = finals[batch], model.lm_head(finals[batch]).softmax(-1)
        loss = torch.zeros(())
        for depth in range(1, DEPTHS + 1):
            states = predict(mtp, model.model, texts[batch, depth:], states[:, :-1])
            logits = model.lm_head(states).flatten(0, 1)
            loss += F.cross_entropy(logits, wanted[:, depth:].flatten(0, 1)) / DEPTHS
        descend(mtp, both, loss, step, steps)
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="a folder for the copy")
    parser.add_argument("--texts", type=int, default=800, help=f"each of {LENGTH} tokens")
    parser.add_argument("--steps", type=int, default=800, help=f"each of {BATCH} texts")
    args = parser.parse_args()
    torch.manual_seed(0)
    pipeline = Pipeline.open(open_model(MODEL, "cpu"), head="none")
    model = AutoModelForCausalLM.from_pretrained(model_location(MODEL), dtype=torch.float32)
    outline, _ = prediction_layer(model.requires_grad_(False).model)
    train(outline.mtp, model, *write(pipeline, args.texts), args.steps)
    tensors = model.bfloat16().state_dict() | outline.bfloat16().state_dict()
    model.save_pretrained(args.out, state_dict=tensors)
    AutoTokenizer.from_pretrained(model_location(MODEL)).save_pretrained(args.out)


if __name__ == "__main__":
    main()
