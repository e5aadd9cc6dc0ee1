"""The text that all four models read, and their tokenizer."""

import hashlib
import random
from pathlib import Path
from typing import Any

import torch
from shapes import VOCABULARY
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

END = "<|endoftext|>"
LENGTH = 512
HELD_OUT = 0.02  # The share of the files.


class Corpus:
    """`training` and `held_out` are [texts, LENGTH]. The seed orders `training`, and no more."""

    def __init__(self, folder: Path, seed: int) -> None:
        files = [path.read_text("utf-8") for path in sorted(folder.rglob("*.txt"))]
        if len(files) < 1 / HELD_OUT:
            raise SystemExit(
                f"{folder} holds {len(files)} .txt files; give at least {1 / HELD_OUT:g}"
            )
        self.sha256 = hashlib.sha256("".join(files).encode()).hexdigest()
        random.Random(0).shuffle(files)
        cut = round(HELD_OUT * len(files))
        self.tokenizer = _tokenizer(files[cut:])
        self.held_out, training = self._texts(files[:cut]), self._texts(files[cut:])
        order = torch.randperm(len(training), generator=torch.Generator().manual_seed(seed))
        self.training = training[order]

    def _texts(self, files: list[str]) -> Tensor:
        encoded = self.tokenizer([text + END for text in files]).input_ids
        ids = torch.cat([torch.tensor(part) for part in encoded])
        return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)


def _tokenizer(files: list[str]) -> Any:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(files, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token=END)
