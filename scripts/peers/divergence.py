"""The KL divergence from a model to its coarser forms, over every token of some texts."""

from functools import lru_cache, partial
from pathlib import Path

import torch
from race import Race
from results import Outcome

from selfspec.blocks.model import Model
from selfspec.loading.opening import open_checkpoint
from selfspec.loading.reference import our_logits
from selfspec.options import Options
from selfspec.precision import QUANTIZE, Precision


def measure(race: Race) -> None:
    name, entries = race.run.model, race.entries[: race.run.limit]
    if race.has(len(entries)):
        return
    precisions = [*map(Precision, QUANTIZE), Precision(kv_cache_dtype="fp16")]
    forms = {x.words: open_checkpoint(name, "cpu", precision=x) for x in precisions}
    forms |= {Path(file).stem: open_checkpoint(file, "cpu") for file in race.run.forms}
    original = lru_cache(1)(partial(_logprobs, open_checkpoint(name, "cpu").load().model))

    def distance(model: Model, text: tuple[int, ...]) -> Outcome:
        p = original(text)
        nats = float((p.exp() * (p - _logprobs(model, text))).sum())
        return {"nats": nats, "tokens": len(text), "bytes": _weight_bytes(model)}

    texts = [tuple(race.form.encode(x.prompt, Options(raw=True))) for x in entries]
    race.take_turns({key: partial(distance, x.load().model) for key, x in forms.items()}, texts)


def _logprobs(model: Model, text: tuple[int, ...]) -> torch.Tensor:
    return our_logits(model, list(text)).double().log_softmax(-1)


def _weight_bytes(model: Model) -> int:
    tied = model.embedding.matrix is model.lm_head.matrix
    return model.stored_bytes + (0 if tied else int(model.embedding.matrix.packed.nbytes))
