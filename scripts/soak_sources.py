"""The soak's sources of guesses: what each is called, what it guessed, and a library for one."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from selfspec.blocks.model import Model
from selfspec.blocks.readout import Logits
from selfspec.blocks.runner import Runner
from selfspec.drafting.recalled.entries import new_entries
from selfspec.drafting.recalled.library import Library
from selfspec.drafting.recalled.store import MOST_BYTES
from selfspec.drafting.tree import DraftTree
from selfspec.engine.generation import Generation
from selfspec.kernels.cpu.votes import note_likeliest
from selfspec.kernels.rows import chain

SOURCES = (
    "early-exit", "early-exit, head", "function", "grammar", "layer-skip", "layer-skip, mean",
    "layer-skip, fewer experts", "lookup", "lookup, full store", "lookup, with a library",
    "low-bit, 4 bits", "low-bit, 8 bits", "mtp",
)  # fmt: skip


class Guesses:
    """Counts the guesses that the target verifies for a request, by their cheapest source."""

    def __init__(self, request: Generation) -> None:
        self._stats, self._drafted = request.stats, Counter[str]()
        spec, context, verified = request.draft.spec, request.planner.context, request.verified
        self._kinds: dict[str, dict[str, object]] = {
            "early-exit": {"head": spec.head},
            "layer-skip": {
                "mean": "=mean" in spec.skipped,
                "fewer experts": "experts=1" in spec.skipped,
            },
            "lookup": {
                "with a library": len(context.library.all),
                "full store": context.store.most_bytes < MOST_BYTES,
            },
            "low-bit": {f"{spec.copy.bits} bits": True} if spec.copy else {},
        }

        def counting(tree: DraftTree, logits: Logits) -> None:
            self._drafted.update(node.sources[0] for node in tree.nodes[1:])
            verified(tree, logits)

        request.verified = counting  # type: ignore[method-assign]

    def by_source(self) -> dict[str, tuple[int, int]]:
        """Those drafted and those accepted, under the names in `SOURCES`."""
        found = {}
        for rung, drafted in self._drafted.items():
            kinds = (f"{rung}, {x}" for x, holds in self._kinds.get(rung, {}).items() if holds)
            found[next(kinds, rung)] = drafted, self._stats.accepted_by_rung.get(rung, 0)
        return found


def library_of(model: Model, texts: Sequence[list[int]]) -> Library:
    """As `finetune` makes one from the texts that the model wrote."""
    runner, entries = Runner(model), []
    for tokens in texts:
        final = np.concatenate(list(runner.read(runner.new_state(), tokens)))
        entries.append(new_entries(tokens, chain(len(tokens)), final))
        note_likeliest(model.lm_head.scores(final), entries[-1])
    return Library.of(np.concatenate(texts), np.concatenate(entries))
