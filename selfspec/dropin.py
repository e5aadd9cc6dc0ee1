"""`model.generate(**inputs, custom_generate=selfspec.speculate)`"""

import inspect
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from selfspec.engine.engine import Engine
from selfspec.engine.generation import Tenant
from selfspec.engine.sequence import Sequence
from selfspec.errors import SelfspecError
from selfspec.host.locks import Lock
from selfspec.loading.changes import snapshot
from selfspec.loading.light_tokenizer import full_tokenizer
from selfspec.loading.preparing import InMemory
from selfspec.options import DraftFunction, Options, check_number
from selfspec.pipeline import Pipeline

_PIPELINES: WeakKeyDictionary[Any, tuple[object, Pipeline]] = WeakKeyDictionary()
_LOCK = Lock()
_HARMLESS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "mm_token_type_ids"}


def speculate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    streamer: Any = None,
    stop_strings: str | list[str] | None = None,
    tokenizer: Any = None,
    head: str | Path | None = None,
    draft: str | DraftFunction = "auto",
    draft_bits: int | str | None = None,
    exit_layer: int | None = None,
    skip: str | None = None,
    num_draft_tokens: int | None = None,
    threads: int | None = None,
    **model_kwargs: Any,
) -> Any:
    """transformers' sampling loop, step for step, with a sequence in our engine for each row.

    `head`, `threads` and the options of drafts are those of `selfspec.load`. Give them to
    `generate` or to a pipeline, which hand on the arguments that this signature names.
    """
    config, theirs = generation_config, _streamer_given_to_generate()
    if streamer is not None and streamer is not theirs:
        streamer.put(input_ids.cpu())
    streamer = theirs if streamer is None else streamer
    rows: list[Sequence] = []
    try:
        prompts = _prompts(input_ids, config, model_kwargs)
        options = Options().but(
            draft=draft,
            draft_bits=draft_bits,
            exit_layer=exit_layer,
            skip=skip,
            num_draft_tokens=num_draft_tokens,
            temperature=(config.temperature or 1.0) if config.do_sample else 0,
            repetition_penalty=config.repetition_penalty or 1.0,
        )
        check_number("threads", threads, 1, whole=True)
        if tokenizer is None and (stop_strings or skip == "auto"):
            tokenizer = _tokenizer(model.name_or_path)
        if stop_strings:
            stop = StopStringCriteria(tokenizer, stop_strings)
            stopping_criteria = type(stopping_criteria)([*stopping_criteria, stop])
        pipeline = pipeline_for(model, head, threads)
        if skip == "auto":  # The search has prompts of its own to encode.
            pipeline.prompts.tokenizer = tokenizer
        new = config.max_length - input_ids.shape[1]
        tenant = Tenant(uuid4().hex, recalls=False)  # A script's calls may be for different people.
        for ids in prompts:
            rows.append(pipeline.add_sequence(ids, len(ids) + new, options, len(prompts), tenant))
        return _sample(
            pipeline.engine, rows, input_ids, logits_processor, stopping_criteria, config, streamer
        )
    finally:
        for row in rows:
            row.cancel()
        if streamer is not None:
            streamer.end()


def _sample(
    engine: Engine, rows: list[Sequence], ids: Tensor, processors: Any, criteria: Any, config: Any,
    streamer: Any,
) -> Any:  # fmt: skip
    kept: dict[str, tuple[Tensor, ...]] = {}
    if config.return_dict_in_generate:
        kept = {name: () for name in ("scores", "logits") if getattr(config, f"output_{name}")}
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    # A finished row gets padding whatever its logits, so it can rest unless they are asked for.
    may_rest = pads and not kept
    running = torch.ones(len(rows), dtype=torch.bool, device=ids.device)
    while True:
        logits = torch.from_numpy(np.stack(engine.await_logits(rows))).to(ids.device)
        scores = processors(ids, logits)
        for name, value in ("scores", scores), ("logits", logits):
            if name in kept:
                kept[name] += (value,)
        tokens = scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1)
        if pads:
            tokens = torch.where(running, tokens, config._pad_token_tensor.to(ids.device))
        ids = torch.cat([ids, tokens[:, None]], 1)
        if streamer is not None:
            streamer.put(tokens.cpu())
        running &= ~criteria(ids, kept.get("scores"))
        if not running.any():
            break
        for row, token, busy in zip(rows, tokens.tolist(), running.tolist(), strict=True):
            if busy or not may_rest:
                engine.model.check([token], len(row.tokens) + 1)
                row.push(token)
    return (
        GenerateDecoderOnlyOutput(sequences=ids, **kept) if config.return_dict_in_generate else ids
    )


def _prompts(ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> list[list[int]]:
    """Each row without its padding. Refuses whatever our loop would not honour."""
    mode = config.get_generation_mode().value
    refused = [] if mode in ("greedy_search", "sample") else [mode.replace("_", " ")]
    refused += ["num_beams"] * ((config.num_beams or 1) > 1)
    refused += [x for x in ("output_attentions", "output_hidden_states") if getattr(config, x)]
    for name, value in model_kwargs.items():
        is_cache = hasattr(value, "get_seq_length")
        if value is None or name in _HARMLESS or (is_cache and not value.get_seq_length()):
            continue
        if isinstance(value, Tensor) or is_cache or value:
            refused.append(f"a filled {name}" if is_cache else name)

    mask = model_kwargs.get("attention_mask")
    mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    positions = model_kwargs.get("position_ids")
    if not refused:
        if not mask[:, -1].all() or (mask[:, :-1] & ~mask[:, 1:]).any():
            refused.append("padding other than on the left (set padding_side='left')")
        elif positions is not None and ((positions != mask.cumsum(1) - 1) & mask).any():
            refused.append("position_ids of your own")
    if refused:
        raise SelfspecError(f"selfspec.speculate does not support {', '.join(refused)}")
    return [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)]


def pipeline_for(
    model: Any, head: str | Path | None = None, threads: int | None = None
) -> Pipeline:
    """Prepares a model once, and again if anything about it has changed."""
    key = head, snapshot(model)
    with _LOCK:
        if model not in _PIPELINES or _PIPELINES[model][0] != key:
            _PIPELINES.pop(model, None)
            pipeline = Pipeline(InMemory(model).load(threads), head=head)
            pipeline.engine.scheduler.prefixes.most_bytes = 0  # No later call may use them.
            _PIPELINES[model] = key, pipeline
        pipeline = _PIPELINES[model][1]
    pipeline.model.backend.use_threads(threads)
    return pipeline


@lru_cache(4)
def _tokenizer(name: str) -> Any:
    """`generate` withholds the caller's own."""
    if name:
        with suppress(SelfspecError):
            return full_tokenizer(name)
    raise SelfspecError(
        "for stop_strings or skip='auto', use functools.partial(selfspec.speculate, tokenizer=...)"
    )


def _streamer_given_to_generate() -> Any:
    """`generate` sends its streamer the prompt, then withholds it from a custom callable.

    A reader of that streamer would wait for ever, so we take it from the caller's arguments.
    """
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_qualname == "GenerationMixin.generate":
            return frame.f_locals.get("streamer")
        frame = frame.f_back
    return None
