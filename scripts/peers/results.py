"""The --out file: for each run, what was measured and every turn. It holds no prompt or reply."""

import hashlib
from pathlib import Path
from typing import Any, TypedDict

import msgspec
from plan import Run

from selfspec.errors import SelfspecError
from selfspec.host.files import read_versioned, replacing

FORMAT_VERSION = 2
AUTO, PLAIN = "auto", "plain"  # Our two contenders. A rival's name is "engine: mode".
Outcome = dict[str, Any]  # One contender's, in one turn.


class Reply(TypedDict):
    digest: str
    tokens: int
    decoded: int  # How many of them came after the first pass.
    prefill_seconds: float  # Up to the first token.
    decode_seconds: float  # From it to the last.


class Record(msgspec.Struct):
    run: Run
    terms: dict[str, Any]  # What else must stay the same for the run to resume.
    auditions: dict[str, Any] = {}  # By peer: the outcomes of each set of flags that it tried.
    turns: list[dict[str, Outcome]] = []

    @property
    def contenders(self) -> list[str]:
        return list(self.turns[0])

    def outcomes(self, contender: str) -> list[Outcome]:
        return [turn[contender] for turn in self.turns if contender in turn]


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]


def read_results(path: Path, to_resume: bool = False) -> dict[str, Record]:
    content = read_versioned(path, FORMAT_VERSION)
    old = content["format_version"] == 1
    if old and to_resume:
        raise SelfspecError(f"{path} holds a run of an earlier release; choose another --out")
    try:
        if old:
            return {"replies": _from_version_1(content)}
        return msgspec.convert(content["runs"], dict[str, Record])
    except (KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise SelfspecError(f"{path} does not hold this command's results: {error}") from error


def write_results(path: Path, records: dict[str, Record]) -> None:
    content = {"format_version": FORMAT_VERSION, "runs": records}
    with replacing(path) as scratch:
        scratch.write_bytes(msgspec.json.encode(content) + b"\n")


def _from_version_1(content: dict[str, Any]) -> Record:
    """It had one run. Each mode held its own replies, and a slow one had skipped some prompts."""
    turns: list[dict[str, Outcome]] = [{} for _ in range(content["prompts_done"])]
    for name, mode in content["modes"].items():
        name = {"selfspec auto": AUTO, "selfspec none": PLAIN}.get(name, name)
        if settings := mode["audition"] and mode["load"] | mode["call"]:
            name += f" {settings}"
        for turn, old in mode["replies"].items():
            ids, first, rest = old["token_ids"], old["prefill_seconds"], old["decode_seconds"]
            reply = Reply(
                digest=digest(ids),
                tokens=len(ids),
                decoded=old["decoded"],
                prefill_seconds=first,
                decode_seconds=rest,
            )
            peak = old["peak_mib"] * 2**20 / 1e6
            turns[int(turn)][name] = {"replies": [reply], "seconds": first + rest, "peak_mb": peak}
    return Record(Run(model=content["terms"]["model"]), content["terms"], turns=turns)
