"""Compares models one after another, saving as it goes."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from tqdm import tqdm

from selfspec.analysis.comparison import folder
from selfspec.analysis.comparison.rows import rows_of
from selfspec.analysis.comparison.settings import Settings
from selfspec.analysis.comparison.subject import Sample, Subject
from selfspec.analysis.comparison.tally import Row
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.errors import SelfspecError
from selfspec.host.files import MATCHED, user_path
from selfspec.loading.devices import choose_device
from selfspec.loading.opening import NamedSource, digest, open_checkpoint
from selfspec.options import check_number
from selfspec.precision import Precision
from selfspec.prompt_file import read_prompts
from selfspec.text.prompts import Prompt

SAVE_SECONDS = 10
log = logging.getLogger(__name__)


def compare(
    models: Sequence[str | Path] = MATCHED,
    prompts: Sequence[Prompt] | None = None,
    *,
    heads: Sequence[str | Path] = (),
    limit: int | None = None,
    out: str | Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = False,
    **options: Any,
) -> list[Row]:
    """A row of figures for each model, draft, temperature and k.

    `options` are the fields of `Settings`. A model that cannot be measured is logged and left
    out. `out` keeps the results and figures, and the same call resumes from it.
    """
    settings = Settings(**options)
    check_number("limit", limit, 1, whole=True)
    check_number("threads", threads, 1, whole=True)
    choose_device(device)
    if prompts is None:
        prompts = [entry.prompt for entry in read_prompts(Path(__file__).with_name("prompts.txt"))]
    prompts = ([prompts] if isinstance(prompts, str) else prompts)[:limit]
    names, heads = _listed(models), _listed(heads)
    if not names or not prompts:
        raise SelfspecError("give at least one model and one prompt")
    if heads and settings.protocol == "paper":
        raise SelfspecError("a head has no part in protocol paper; use running")
    if "none" in heads:
        raise SelfspecError("head none is no head to compare; draft early-exit goes without one")
    files = {name: HeadFile.open(name) for name in heads}
    kept = None if out is None else user_path(out)
    if kept:
        folder.check(kept)

    rows, skipped = list[Row](), {}
    for name in names:
        try:
            source = open_checkpoint(name, device, precision=Precision(settings.quantize))
            subject = Subject(source.load(threads), source.prompts.tokenizer, settings, files)
            for warning in subject.target.facts.warnings:
                log.warning("%s", warning)
            samples = _sample(source, subject, prompts, kept, progress)
            for variant in subject.variants:
                rows += [{"model": name} | row for row in rows_of(subject, variant, samples)]
        except SelfspecError as error:
            log.warning("Skipping %s: %s", name, error)
            skipped[name] = str(error)
        subject = None  # type: ignore[assignment]
        gc.collect()
    if not rows:
        raise SelfspecError(f"no model could be measured: {skipped[names[0]]}")
    if kept:
        folder.write_results(kept, settings, skipped, rows)
    return rows


def _listed(given: Sequence[str | Path] | Path) -> list[str]:
    return list(dict.fromkeys(map(str, [given] if isinstance(given, str | Path) else given)))


def _sample(
    source: NamedSource,
    subject: Subject,
    prompts: Sequence[Prompt],
    kept: Path | None,
    progress: bool,
) -> list[Sample]:
    """Measures only the drafts that each prompt's stored sample lacks."""
    texts = [subject.encode(prompt) for prompt in prompts]
    path = kept and folder.samples_path(kept, subject, texts)
    model = digest(source, subject.target) if path else ""
    samples = folder.read_samples(path, model) if path else []
    samples += [{} for _ in texts[len(samples) :]]

    def save() -> float:
        if path:
            folder.write_samples(path, model, list(filter(None, samples)))
        return monotonic()

    saved, name = monotonic(), Path(subject.target.facts.name).name
    left = [number for number, sample in enumerate(samples) if subject.missing(sample)]
    try:
        for number in tqdm(
            left, name, len(texts), initial=len(texts) - len(left), disable=not progress
        ):
            sample = samples[number]
            sample |= subject.measure(texts[number], number, subject.missing(sample))
            saved = save() if monotonic() - saved > SAVE_SECONDS else saved
    finally:
        save()
    return samples
