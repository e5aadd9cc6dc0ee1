"""One text in a model: the committed tokens, and a tree of guesses on top of them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from selfspec.blocks.model import Model, Route
from selfspec.blocks.state import State
from selfspec.kernels.rows import MAX_ROWS, Rows


class Tree:
    """Provisional tokens. Node 0 is the text's newest token, and parents precede children."""

    def __init__(self, token: int) -> None:
        self.tokens, self.parents, self.depths = [token], [-1], [0]
        self.early: list[Tensor] = []  # The residual at the cut, for the nodes that got there.
        self.final: Tensor = torch.empty(0)

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        tree = cls(tokens[0])
        for parent, token in enumerate(tokens[1:]):
            tree.add(parent, token)
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        return len(self) - 1

    def children(self, node: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == node]

    def path(self, node: int) -> list[int]:
        return Rows(0, self.parents).path(node)


class Context:
    """Cuts the model after `lower`: draft and verification share the work below the cut.

    With `record`, it keeps each committed position's residual at the cut and its final state.
    `upper` is the rest of the model, unless it is given.
    """

    def __init__(
        self, model: Model, lower: Route = (), record: bool = False, upper: Route | None = None
    ) -> None:
        self.model, self.lower, self.record = model, lower, record
        self.upper = model.route[len(lower) :] if upper is None else upper
        self.state = State([branch.block for branch in (*lower, *self.upper)])
        self.tokens: list[int] = []
        self.early: list[Tensor] = []
        self.final: list[Tensor] = []
        self.sound = True  # False if an exception interrupted a change to the committed state.

    def run_lower(self, tree: Tree) -> tuple[Tensor, Rows]:
        """Takes the nodes that are new since the last call as far as the cut."""
        rows = Rows(len(self.tokens), tuple(tree.parents), len(tree.early))
        positions = [rows.base + depth for depth in tree.depths[rows.first :]]
        hidden = self.model.embed(tree.tokens[rows.first :], positions)
        hidden = self.model.run(self.lower, hidden, rows, self.state)
        tree.early += hidden.unbind()
        return hidden, rows

    def run(self, tree: Tree) -> Tensor:
        """Every node's final state under the full model."""
        if len(tree.early) < len(tree):
            self.run_lower(tree)
        rows = Rows(len(self.tokens), tree.parents)
        hidden = self.model.run(self.upper, torch.stack(tree.early), rows, self.state)
        tree.final = self.model.normalise(hidden)
        return tree.final

    def commit(self, tree: Tree, node: int) -> None:
        path = tree.path(node)
        self.sound = False
        self.state.commit(tree.parents, node)
        self.tokens += [tree.tokens[step] for step in path]
        if self.record:
            self.early += [tree.early[step].clone() for step in path]
            self.final += tree.final[path].unbind()
        self.sound = True

    def read(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        """Commits `tokens` chunk by chunk, and yields the final states of each."""
        self.state.reserve(len(self.tokens) + len(tokens))
        for start in range(0, len(tokens), MAX_ROWS):
            if start + MAX_ROWS >= len(tokens):
                self.state.mark()  # A chat template may write the end of this prompt differently.
            tree = Tree.chain(tokens[start : start + MAX_ROWS])
            self.run(tree)
            self.commit(tree, len(tree) - 1)
            yield tree.final

    def prefill(self, prompt: Sequence[int]) -> Tensor:
        """Makes `prompt` the text, reusing what is there, and returns the next token's logits."""
        shared, most = 0, min(len(self.tokens), len(prompt) - 1)
        while shared < most and self.tokens[shared] == prompt[shared]:
            shared += 1
        self.sound = False
        self.state.rewind(shared)
        kept = self.state.length
        del self.tokens[kept:], self.early[kept:], self.final[kept:]
        self.sound = True
        for final in self.read(prompt[kept:]):
            last = final[-1:]
        return self.model.lm_head.scores(last)
