"""The folder that keeps a comparison's samples, results and figures."""

import csv
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from selfspec.analysis import plots
from selfspec.analysis.comparison.figures import FIGURES
from selfspec.analysis.comparison.settings import Settings
from selfspec.analysis.comparison.subject import Sample, Subject
from selfspec.analysis.comparison.tally import Row
from selfspec.drafting.heads.head_file import DESCRIPTION
from selfspec.host.files import check_writable, read_versioned, replacing, write_json

FORMAT_VERSION = 1
NOT_IN_TABLE = "acceptance_by_position", "alpha_by_prompt", "rounds_by_prompt", "acceptance_without"


def check(folder: Path) -> None:
    check_writable(folder)
    if (folder / "results.json").exists():
        read_versioned(folder / "results.json", FORMAT_VERSION)


def samples_path(folder: Path, subject: Subject, texts: list[list[int]]) -> Path:
    """Samples are reused only for the same weights, head, device, threads, settings and prompts."""
    backend, head = subject.target.model.backend, subject.usual.drafts.heads.default
    machine = backend.kind, backend.threads
    settings = {name: x for name, x in subject.settings.as_dict().items() if x is not None}
    facts = [subject.target.fingerprint + subject.target.facts.form, machine, settings, texts]
    described = (head.folder / DESCRIPTION).read_bytes() if head and head.folder else b""
    identity = hashlib.sha256(json.dumps(facts).encode() + described).hexdigest()
    return folder / "samples" / f"{identity[:16]}.json"


def read_samples(path: Path, digest: str) -> list[Sample]:
    """Samples of a model with another `digest` are left out. Those that note none are kept."""
    saved = read_versioned(path, FORMAT_VERSION) if path.exists() else {}
    return list(saved.get("samples", [])) if saved.get("digest", digest) == digest else []


def write_samples(path: Path, digest: str, samples: Sequence[Sample]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "digest": digest, "samples": samples})


def write_results(
    folder: Path, settings: Settings, skipped: Mapping[str, str], rows: Sequence[Row]
) -> None:
    results = {"settings": settings.as_dict(), "skipped": skipped, "rows": rows}
    write_json(folder / "results.json", {"format_version": FORMAT_VERSION} | results)
    _write_table(folder / "results.csv", [_record(row) for row in rows])
    for draw in FIGURES:
        figure = draw(rows)
        for suffix in plots.SUFFIXES:
            plots.save(figure, folder / f"{draw.__name__}{suffix}")


def _write_table(path: Path, records: Sequence[Row]) -> None:
    """Excel takes a file for UTF-8 only if it has a byte order mark."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)


def _record(row: Row) -> Row:
    record = {}
    for name, value in row.items():
        if name.endswith("_ci"):
            record[f"{name}_low"], record[f"{name}_high"] = value or (None, None)
        elif name not in NOT_IN_TABLE:
            record[name] = _as_text(value) if isinstance(value, str) else value
    return record


def _as_text(text: str) -> str:
    """A spreadsheet would run `=…` or `--draft` as a formula, and read `2-5` as a date."""
    return f"'{text}" if re.match(r"[-=+@'\s]|\.?\d", text) else text
