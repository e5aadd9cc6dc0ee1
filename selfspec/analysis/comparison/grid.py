"""Rows, arranged as models against drafts."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from selfspec.analysis.comparison import paired
from selfspec.analysis.comparison.paired import Ratio
from selfspec.analysis.comparison.tally import Row
from selfspec.errors import counted

Interval = tuple[float, float, float]  # A value, and the ends of its interval.


class Grid:
    """The rows at the lowest temperature and, unless `k` is given, the shortest draft.

    Rows that share a model and a draft are taken for one recipe, trained from several seeds.
    """

    def __init__(self, rows: Sequence[Row], k: int | None = None) -> None:
        self.temperature = min(row["temperature"] for row in rows)
        self.k, self.protocol = k or min(row["k"] for row in rows), rows[0]["protocol"]
        self.labels = _labels(row["model"] for row in rows)
        self.cells: dict[tuple[str, str], list[Row]] = {}
        for row in rows:
            if (row["temperature"], row["k"]) == (self.temperature, self.k):
                self.cells.setdefault((self.labels[row["model"]], row["draft"]), []).append(row)
        self.models = list(self.labels.values())
        self.drafts = list(dict.fromkeys(draft for _, draft in self.cells))
        self.prompts = rows[0]["prompts"]

    @property
    def sampling(self) -> str:
        return f"temperature {self.temperature:g}" if self.temperature else "greedy"

    @property
    def setting(self) -> str:
        return f"{self.protocol} protocol, {self.sampling}, {counted(self.prompts, 'prompt')}"

    @property
    def seeds(self) -> list[int]:
        """The different numbers of seeds that the models have."""
        return sorted({len(rows) for rows in self.cells.values()})

    def alphas(self, draft: str) -> dict[str, Ratio]:
        return {
            model: Ratio.of(rounds[..., 1:].sum(2), self.k * rounds[..., 0])
            for model, rounds in self._rounds(draft, 0).items()
        }

    def by_depth(self, draft: str, first: int, last: int) -> dict[str, Ratio]:
        """The chance that a guess at these depths, from 1, is accepted if those before it were."""
        return {
            model: Ratio.of(
                rounds[..., first : last + 1].sum(2), rounds[..., first - 1 : last].sum(2)
            )
            for model, rounds in self._rounds(draft, first - 1).items()
        }

    def intervals(self, draft: str) -> dict[str, Interval]:
        """Of alpha. Rows keep their own intervals, unless there is a spread of seeds to add."""
        found = {}
        for model, x in paired.each(self.alphas(draft)).items():
            own = self.cells[model, draft][0]["alpha_ci"] or (0, 1)
            low, high = own if self.seeds == [1] else (x.low, x.high)
            found[model] = x.value, max(low, 0), min(high, 1)
        return found

    def table(self) -> list[list[str]]:
        """Alpha, with a header."""
        texts = {
            (model, draft): "{:.2f} ({:.2f}-{:.2f})".format(*interval)
            for draft in self.drafts
            for model, interval in self.intervals(draft).items()
        }
        body = [
            [draft, *(texts.get((x, draft), "-") for x in self.models)] for draft in self.drafts
        ]
        return [[f"alpha at k = {self.k}", *self.models], *body]

    def _rounds(self, draft: str, depth: int) -> dict[str, np.ndarray]:
        """[seeds, prompts, k + 1], of the models in which some round got as far as `depth`."""
        found = {
            model: np.array([row["rounds_by_prompt"] for row in rows])
            for (model, name), rows in self.cells.items()
            if name == draft
        }
        return {model: x for model, x in found.items() if x[..., depth].any(1).all()}


def _labels(models: Iterable[str]) -> dict[str, str]:
    """The last part of each name, if that tells them apart."""
    short = {name: Path(name).name.removeprefix("matched:") or name for name in models}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}
