"""What a soak has compared so far, what it has yet to cover, and its report."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from soak_models import FILES, MODELS, REAL
from soak_sources import SOURCES
from soak_tiles import TILES

from selfspec.cli import output
from selfspec.errors import SelfspecError, counted
from selfspec.host.files import read_versioned, write_json
from selfspec.options import DRAFTS

FORMAT_VERSION = 1
COLUMNS = "tokens", "drafted", "accepted", "differences"
LEAST_REAL = 0.1  # Of a long run's tokens, the share that must come from real weights.
REQUIRED = {  # By table, the rows in which it must have right and wrong guesses.
    "draft": set(DRAFTS) - {"none"},
    "source": set(SOURCES),
    "family": set(MODELS) - set(FILES),
    "tensor type": set(FILES),
}


class Outcome(NamedTuple):
    name: str
    tokens: int
    rows: list[tuple[str, str, Counter[str]]]  # A table's title, a label, and a reply's counts.
    tiles: set[str]
    failures: list[str]


@dataclass
class Progress:
    made_by: str  # A hash of the code and the models.
    cases: int = 0
    seconds: float = 0
    tokens: int = 0
    failures: list[str] = field(default_factory=list)  # Each case's first difference.
    tables: dict[str, dict[str, Counter[str]]] = field(default_factory=dict)
    tiles: list[str] = field(default_factory=list)

    @classmethod
    def resume(cls, path: Path, made_by: str) -> "Progress":
        """Starts afresh if the file is missing, damaged, or the work of other code."""
        with suppress(SelfspecError, KeyError, TypeError):
            saved = cls(**read_versioned(path, FORMAT_VERSION)["progress"])
            if saved.made_by == made_by:
                output.note(f"Resuming from {saved.tokens:,} tokens in {path}")
                return saved
        return cls(made_by)

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, "progress": vars(self)})

    def add(self, outcome: Outcome) -> None:
        self.cases += 1
        self.failures += outcome.failures[:1]
        self.tokens += outcome.tokens
        self.tiles = sorted({*self.tiles, *outcome.tiles})
        for title, label, counts in outcome.rows:
            rows = self.tables.setdefault(title, {})
            rows[label] = counts + Counter(rows.get(label, {}))

    @property
    def real_share(self) -> float:
        real = Counter(self.tables.get("weights", {}).get("real", {}))
        return real["tokens"] / max(self.tokens, 1)

    def faults(self, long: bool) -> list[str]:
        """Differences, and whatever a `long` run has not covered."""
        return [*self.failures, *(self._gaps() if long else ())]

    def _gaps(self) -> Iterator[str]:
        for title, labels in REQUIRED.items():
            totals = defaultdict[str, Counter[str]](Counter)
            for label, row in self.tables.get(title, {}).items():  # A draft has a row per planner.
                totals[label.split()[0] if title == "draft" else label].update(row)
            for label in sorted(labels):
                if not 0 < totals[label]["accepted"] < totals[label]["drafted"]:
                    what = f"{title.capitalize()} {label}"
                    yield f"{what} was not tested: it needs right and wrong guesses."
        for tile in sorted(TILES - set(self.tiles)):
            yield f"Tile {tile} was not run."
        if self.real_share < LEAST_REAL:
            yield f"Real weights gave less than {LEAST_REAL:.0%} of the tokens."

    def report(self, long: bool = False) -> None:
        """A token is *varied* if its reply has not yet had it after the same token.

        A source's guesses are its own. Its tokens are those of the replies that it guessed for.
        The other tables leave out the grammar's guesses.
        """
        for title, rows in self.tables.items():
            lines = [[title, *COLUMNS, "varied"]]
            for label, row in sorted(rows.items()):
                numbers = (f"{row.get(column, 0):,}" for column in COLUMNS)
                lines.append([label, *numbers, f"{row['varied'] / row['tokens']:.0%}"])
            output.table(lines)
            print()
        print(f"Tiles: {len(self.tiles)} of {len(TILES)}.")
        print(f"Real weights ({REAL}): {self.real_share:.1%} of the tokens.")
        verdict = f"differences in {len(self.failures)}" if self.failures else "no difference"
        print(f"{self.tokens:,} tokens in {counted(self.cases, 'case')}: {verdict}.")
        for fault in self.faults(long):
            print(fault)
