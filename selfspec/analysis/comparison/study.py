"""Compares models one after another, saving as it goes."""

import gc
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, cast

from tqdm import tqdm

from selfspec.analysis.comparison import folder
from selfspec.analysis.comparison.rows import rows_of
from selfspec.analysis.comparison.settings import Settings
from selfspec.analysis.comparison.subject import Sample, Subject
from selfspec.analysis.comparison.tally import Row
from selfspec.decoder import Decoder
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.errors import SelfspecError
from selfspec.host.files import MATCHED, user_path
from selfspec.loading.devices import choose_device
from selfspec.loading.opening import NamedSource, digest, open_model
from selfspec.options import check_number
from selfspec.precision import Precision
from selfspec.prompt_file import read_prompts
from selfspec.text.prompts import Prompt

SAVE_SECONDS = 10
log = logging.getLogger(__name__)


def compare(
    models: Any = MATCHED,
    prompts: Sequence[Prompt] | None = None,
    *,
    tokenizer: Any = None,
    heads: Sequence[str | Path] = (),
    limit: int | None = None,
    out: str | Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = False,
    _chat_template: str | None = None,  # For the command. From Python, give a `tokenizer`.
    **options: Any,
) -> list[Row]:
    """A row of figures for each model, draft, temperature and k.

    Each model is a `Decoder`, or anything that `load` takes. One that cannot be measured is
    logged and left out. `options` are the fields of `Settings`. `out` keeps the results and
    figures, and the same call resumes from it.
    """
    settings = Settings(**options)
    check_number("limit", limit, 1, whole=True)
    check_number("threads", threads, 1, whole=True)
    choose_device(device)
    if prompts is None:
        prompts = [entry.prompt for entry in read_prompts(Path(__file__).with_name("prompts.txt"))]
    prompts = ([prompts] if isinstance(prompts, str) else prompts)[:limit]
    models, heads = _listed(models), _listed(heads)
    if not models or not prompts:
        raise SelfspecError("give at least one model and one prompt")
    if heads and settings.protocol == "paper":
        raise SelfspecError("a head has no part in protocol paper; use running")
    if "none" in heads:
        raise SelfspecError("head none is no head to compare; draft early-exit goes without one")
    files = {name: HeadFile.open(name) for name in map(str, heads)}
    alone, used = len(models) == 1, set[str]()
    kept = None if out is None else user_path(out)
    if kept:
        folder.check(kept)

    def measure(name: str, model: Any) -> list[Row]:
        """A model in memory may have changed in any way, so its samples are not stored."""
        stored = None
        if isinstance(model, Decoder):
            own = model._pipeline
            if settings.quantize:
                raise SelfspecError("a Decoder is compared as it was loaded; give quantize to load")
            subject = Subject(own.target, own.prompts.tokenizer, settings, files, alone, own.head)
        else:
            source = open_model(model, device, precision=Precision(settings.quantize))
            source.prompts = source.prompts.with_template(_chat_template)
            chosen = source.prompts.tokenizer if tokenizer is None else tokenizer
            subject = Subject(source.load(threads), chosen, settings, files, alone)
            if kept and isinstance(model, str):
                stored = kept, digest(cast(NamedSource, source), subject.target, _chat_template)
        used.update(subject.heads)
        if files and not subject.heads:
            log.warning("No head that was given fits %s.", name)
        for warning in subject.target.facts.warnings:
            log.warning("%s", warning)
        samples = _sample(subject, prompts, stored, progress)
        return [row for variant in subject.variants for row in rows_of(subject, variant, samples)]

    rows, skipped = list[Row](), {}
    for name, model in _named(models).items():
        try:
            rows += [{"model": name} | row for row in measure(name, model)]
        except SelfspecError as error:
            log.warning("Skipping %s: %s", name, error)
            skipped[name] = str(error)
        gc.collect()
    if not rows:
        raise SelfspecError(f"no model could be measured: {next(iter(skipped.values()))}")
    for name in files:
        if name not in used:
            log.warning("Leaving out %s, which is another model's head.", name)
    if kept:
        folder.write_results(kept, settings, skipped, rows)
    return rows


def _listed(given: Any) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    items = given if several else [given]
    return list(dict.fromkeys(str(x) if isinstance(x, Path) else x for x in items))


def _named(models: Sequence[Any]) -> dict[str, Any]:
    """Models in memory may share a name, so later ones are numbered."""
    named: dict[str, Any] = {}
    for number, model in enumerate(models, 1):
        if isinstance(model, Decoder):
            name = model._pipeline.target.facts.name
        else:
            name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
        named[f"{name or 'model'} ({number})" if name in named or not name else name] = model
    return named


def _sample(
    subject: Subject, prompts: Sequence[Prompt], stored: tuple[Path, str] | None, progress: bool
) -> list[Sample]:
    """Measures only what the samples lack that are `stored`: in a folder, for a model's digest."""
    texts = [subject.encode(prompt) for prompt in prompts]
    kept, model = stored or (None, "")
    path = kept and folder.samples_path(kept, subject, texts)
    samples = folder.read_samples(path, model) if path else []
    samples += [{} for _ in texts[len(samples) :]]

    def save() -> float:
        if path:
            folder.write_samples(path, model, [subject.lasting(x) for x in samples if x])
        return monotonic()

    saved, name = monotonic(), Path(subject.target.facts.name).name
    left = [number for number, sample in enumerate(samples) if subject.missing(sample)]
    try:
        for number in tqdm(
            left, name, len(texts), initial=len(texts) - len(left), disable=not progress
        ):
            sample = samples[number]
            with subject.target.model.lock:  # A user's Decoder may be serving other threads.
                sample |= subject.measure(texts[number], number, subject.missing(sample))
            saved = save() if monotonic() - saved > SAVE_SECONDS else saved
    finally:
        save()
    return samples
