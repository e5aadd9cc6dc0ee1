"""Compares models one after another, saving as it goes."""

import gc
import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any

from tqdm import tqdm

from selfspec.analysis import plots
from selfspec.analysis.comparison.figures import FIGURES
from selfspec.analysis.comparison.settings import Settings
from selfspec.analysis.comparison.subject import Sample, Subject
from selfspec.drafting import head_file
from selfspec.errors import SelfspecError
from selfspec.files import MATCHED, check_writable, read_versioned, user_path, write_json
from selfspec.loading.devices import choose_device
from selfspec.loading.opening import open_checkpoint
from selfspec.options import check_number
from selfspec.prompt_file import read_prompts
from selfspec.prompts import Prompt

FORMAT_VERSION = 1
SAVE_SECONDS = 10
Row = dict[str, Any]
log = logging.getLogger(__name__)


def compare(
    models: Sequence[str | Path] = MATCHED,
    prompts: Sequence[Prompt] | None = None,
    *,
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
    names = [str(models)] if isinstance(models, str | Path) else list(map(str, models))
    if not names or not prompts:
        raise SelfspecError("give at least one model and one prompt")
    folder = None if out is None else user_path(out)
    if folder:
        check_writable(folder)
        if (folder / "results.json").exists():
            read_versioned(folder / "results.json", FORMAT_VERSION)

    rows, skipped = list[Row](), {}
    for name in dict.fromkeys(names):
        try:
            source = open_checkpoint(name, device)
            subject = Subject(source.load(threads), source.prompts.tokenizer, settings)
            for warning in subject.target.facts.warnings:
                log.warning("%s", warning)
            samples = _sample(subject, prompts, folder, progress)
            rows += [{"model": name} | row for row in subject.rows(samples)]
        except SelfspecError as error:
            log.warning("Skipping %s: %s", name, error)
            skipped[name] = str(error)
        subject = None  # type: ignore[assignment]
        gc.collect()
    if not rows:
        raise SelfspecError(f"no model could be measured: {skipped[names[0]]}")
    if folder:
        results = {"settings": asdict(settings), "skipped": skipped, "rows": rows}
        write_json(folder / "results.json", {"format_version": FORMAT_VERSION} | results)
        for draw in FIGURES:
            plots.save(draw(rows), folder / f"{draw.__name__}.png")
    return rows


def _sample(
    subject: Subject, prompts: Sequence[Prompt], folder: Path | None, progress: bool
) -> list[Sample]:
    texts = [subject.encode(prompt) for prompt in prompts]
    path = folder and folder / "samples" / f"{_identity(subject, texts)}.json"
    samples: list[Sample] = []
    if path and path.exists():
        samples = read_versioned(path, FORMAT_VERSION).get("samples", [])

    def save() -> float:
        if path:
            write_json(path, {"format_version": FORMAT_VERSION, "samples": samples})
        return monotonic()

    saved, name = monotonic(), Path(subject.target.facts.name).name
    left = texts[len(samples) :]
    try:
        for text in tqdm(left, name, len(texts), initial=len(samples), disable=not progress):
            samples.append(subject.measure(text, len(samples)))
            saved = save() if monotonic() - saved > SAVE_SECONDS else saved
    finally:
        save()
    return samples


def _identity(subject: Subject, texts: list[list[int]]) -> str:
    """Samples are reused only for the same weights, head, device, threads, settings and prompts."""
    backend, head = subject.target.model.backend, subject.with_head.drafts.heads.default
    machine = backend.device, backend.threads
    facts = [subject.target.fingerprint, machine, asdict(subject.settings), texts]
    described = (head.folder / head_file.DESCRIPTION).read_bytes() if head and head.folder else b""
    return hashlib.sha256(json.dumps(facts).encode() + described).hexdigest()[:16]
