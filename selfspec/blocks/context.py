"""One text in a model: the committed tokens, and a tree of guesses on top of them."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from selfspec.blocks.forward import Trail, lower_half, upper_half
from selfspec.blocks.model import Model, Route
from selfspec.blocks.state import State
from selfspec.errors import SelfspecError
from selfspec.kernels.backend import Program
from selfspec.kernels.rows import MAX_ROWS, Rows


class Tree:
    """Provisional tokens. Node 0 is the text's newest token, and parents precede children."""

    def __init__(self, token: int) -> None:
        self.tokens, self.parents, self.depths = [token], [-1], [0]
        self.lowered = 0  # Nodes that have been taken as far as the cut.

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

    `upper` is the rest of the model, unless it is given.
    """

    def __init__(self, model: Model, lower: Route = (), upper: Route | None = None) -> None:
        self.model, self.lower = model, lower
        self.upper = model.route[len(lower) :] if upper is None else upper
        self._trail = Trail(model.backend, model.width)
        self.state = State([*(branch.block for branch in lower + self.upper), self._trail])
        self.tokens: list[int] = []
        self.sound = True  # False if an exception interrupted a change to the committed state.

    @property
    def trail(self) -> Tensor:
        """See `Trail`. It moves as it grows."""
        return self.state.memory[self._trail]["trail"]

    def run_lower(self, tree: Tree) -> Rows:
        """Takes the nodes that are new since the last call as far as the cut, and names them."""
        model = self.model
        rows = Rows(len(self.tokens), tuple(tree.parents), tree.lowered, tree.tokens)
        if model.positions and rows.base + max(tree.depths) >= model.context:
            raise SelfspecError(f"the text is longer than the model's {model.context} positions")
        if not 0 <= min(tree.tokens) <= max(tree.tokens) < model.embedding.matrix.outputs:
            raise SelfspecError("the text has a token id outside the model's vocabulary")
        self._run(lower_half, self.lower, rows)
        tree.lowered = len(tree)
        return rows

    def run_upper(self, route: Route, rows: Rows) -> Tensor:
        """Takes `rows` on from the cut, and returns their final states."""
        self._run(upper_half, route, rows)
        end = rows.base + len(rows.parents)
        return self.trail[end - rows.count : end, 2 * self.model.width :].clone()

    def run(self, tree: Tree) -> Tensor:
        """Every node's final state under the full model."""
        if tree.lowered < len(tree):
            self.run_lower(tree)
        return self.run_upper(self.upper, Rows(len(self.tokens), tree.parents))

    def commit(self, tree: Tree, node: int) -> None:
        self.sound = False
        self.state.commit(tree.parents, node)
        self.tokens += [tree.tokens[step] for step in tree.path(node)]
        self.sound = True

    def read(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        """Commits `tokens` chunk by chunk, and yields the final states of each."""
        self.state.reserve(len(self.tokens) + len(tokens))
        for start in range(0, len(tokens), MAX_ROWS):
            if start + MAX_ROWS >= len(tokens):
                self.state.mark()  # A chat template may write the end of this prompt differently.
            tree = Tree.chain(tokens[start : start + MAX_ROWS])
            final = self.run(tree)
            self.commit(tree, len(tree) - 1)
            yield final

    def prefill(self, prompt: Sequence[int]) -> Tensor:
        """Makes `prompt` the text, reusing what is there, and returns the next token's logits."""
        shared, most = 0, min(len(self.tokens), len(prompt) - 1)
        while shared < most and self.tokens[shared] == prompt[shared]:
            shared += 1
        self.sound = False
        self.state.rewind(shared)
        kept = self.state.length
        del self.tokens[kept:]
        self.sound = True
        for final in self.read(prompt[kept:]):
            last = final[-1:]
        return self.model.lm_head.scores(last)

    def _run(self, half: Callable[..., Program], route: Route, rows: Rows) -> None:
        def build() -> Program:
            return half(self.model, route, self.state, self.trail)

        self.state.compiled((half, route), rows, build)(rows)
