"""One request in the engine: its tokens, its cache and its round."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from selfspec.blocks.readout import Logits
from selfspec.blocks.state import State
from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Drafter
from selfspec.drafting.source import Verified, final_columns
from selfspec.drafting.tree import DraftTree, Node
from selfspec.engine.stats import Stats
from selfspec.errors import SelfspecError
from selfspec.kernels.rows import Rows, chain
from selfspec.planning.drafts import Draft
from selfspec.planning.planner import Planner
from selfspec.sampling.rules import Candidate
from selfspec.text.token_ids import Landmarks

MOST_TAUGHT = 2048  # Positions of a long text that the sources are shown at a time.


class Start(NamedTuple):
    """What a sequence joins the batch with."""

    state: State  # It may have read some of the prompt, but not all.
    snapshots_due: list[int]  # Places in the prompt, in order.
    snapshots_kept: list[int]  # Places that the state must be able to go back to.


class Sequence:
    """Speculation behind the interface of plain decoding: read `logits`, then `push` a token.

    A round verifies a whole tree, and while the tokens follow it their logits are there already.
    When a token leaves the tree, `logits` is None until the engine's next step. Whoever chooses
    the tokens sees each prefix once and in order, and so need know nothing of drafts.

    In its life it waits, joins, reads its prompt, is `decoding`, and at last is `finished`.
    """

    state: State  # From when it joins the batch.
    greedy = False  # Whether its owner reads nothing from `logits` but the likeliest token.
    slice_key: object = None  # Those with the same one share a slice of time; see `time_slices`.
    timed_drafts = False  # Whether its drafts must fit in that slice too.

    def __init__(self, draft: Draft, planner: Planner, limit: int, batch_size: int) -> None:
        """It will have at most `limit` tokens, in a batch of at most `batch_size` texts."""
        self.draft, self.runner, self.planner = draft, draft.runner, planner
        self.tokens, self.limit, self.batch_size = planner.context.tokens, limit, batch_size
        self.runner.model.check(self.tokens, len(self.tokens))
        self.stats = Stats(num_prompt_tokens=len(self.tokens))
        self.joined = 0.0  # By the clock.
        self.finished = False
        self.error: BaseException | None = None  # If it has one, its state is in doubt.

        self.decoding = False  # Until its prompt has been read.
        self.scores_prompt = False  # Whether it wants logits after every token of that.
        self.tenant = planner.context.tenant
        self.cached = 0  # Tokens of that which it did not have to read.
        self.landmarks = Landmarks()
        self.snapshots_due: list[int] = []  # These two are as in `Start`.
        self.snapshots_kept: list[int] = []
        self.draft_states: dict[Drafter, Any] = {}
        self.tree: DraftTree | None = None  # Verified, and not yet committed.
        self.node = Node(0)  # How far the text has followed it.
        self.logits: np.ndarray | None = None  # The target's, for the next token.
        self._tree_logits = Logits(np.empty(0))  # Before the first round, the prompt's last logits.
        self._taught = 0  # Positions that the sources have seen.

    @property
    def wants_pass(self) -> bool:
        return self.logits is None and not self.finished

    @property
    def behind(self) -> bool:
        """Whether `advance` has work left from an earlier step."""
        return False

    @property
    def room(self) -> int:
        """How deep a draft can be, and still be of use."""
        model = self.runner.model
        longest = (not self.state.long and model.longest_short) or model.max_positions
        return min(self.limit - 1, longest) - len(self.tokens)

    def join(self, start: Start) -> None:
        self.state, self.snapshots_due, self.snapshots_kept = start
        self.cached, self.joined = self.state.length, perf_counter()

    def read_again_if_long(self) -> None:
        """When a text becomes long, every position's RoPE changes, and its state is of no use."""
        if self.runner.model.is_long(len(self.tokens)) and not self.state.long:
            self.state, self.tree = self.runner.new_state(len(self.tokens)), None
            self.decoding, self.scores_prompt, self.snapshots_due = False, False, []
            self._taught = 0

    def leave(self) -> None:
        """Frees its caches. Its owner may hold on to it for long after."""
        del self.state, self.planner, self.draft_states, self.node, self._tree_logits
        self.tree = self.logits = None

    def next_chunk(self, most: int) -> list[int]:
        """The part of the prompt to read next. It ends where a snapshot is due."""
        start = self.state.length
        end = next((place for place in self.snapshots_due if place > start), len(self.tokens))
        return self.tokens[start : min(end, start + most)]

    def scored_rows(self, tree: Tree) -> Rows | None:
        """The rows of its pass that need logits. Of a prompt, that is usually the very last."""
        if self.decoding or self.scores_prompt:
            return tree.rows()
        last = self.state.length + len(tree) == len(self.tokens)
        return tree.rows(len(tree) - 1) if last else None

    def read(self, chunk: Tree, logits: Logits | None) -> None:
        """Commits a chunk of the prompt that has run, and hears the logits of `scored_rows`."""
        self.runner.commit([(chunk, len(chunk) - 1)])
        if self.state.length in self.snapshots_due:
            self.state.snapshot(keep=self.snapshots_kept)
        if logits is None or self.state.length < len(self.tokens):
            return
        self.draft_states = {x: x.start(self.state, self.tokens) for x in self.draft.drafters}
        last = logits.row(-1)
        self.decoding, self._tree_logits, self.logits = True, Logits(last[None]), last

    def verified(self, tree: DraftTree, logits: Logits) -> None:
        """Hears the logits after each node of its round's tree."""
        if self.tree:
            for node in self.tree.nodes:
                node.drawn = None  # It may be large, and old nodes wait for the cycle collector.
        self.stats.num_spec_steps += 1
        self.stats.num_draft_tokens += len(tree) - 1
        self.tree, self.node, self._tree_logits = tree, tree.root, logits
        self.logits = logits.row(0)

    def advance(self, has_time: Callable[[], bool]) -> None:
        """The engine calls this when `logits` come. Here, they wait for the sequence's owner."""

    def teach(self, has_time: Callable[[], bool]) -> bool:
        """Shows the sources what is new to them. Returns whether there was time for it all."""
        if not self.planner.free or not self.decoding:
            return True
        while has_time():
            if self.state.length - self._taught <= MOST_TAUGHT:
                self._teach_rest()
                return True
            start, parents = self._taught, chain(MOST_TAUGHT)
            self._taught += MOST_TAUGHT
            tokens = self.tokens[start : self._taught]
            final = final_columns(self.runner, self.state, start, parents)
            none = Logits(np.empty((0, self.runner.model.vocabulary), np.float32))
            self._show(Verified(start, tokens, parents, MOST_TAUGHT - 1, final, none))
        return False

    def _teach_rest(self) -> None:
        """The end of the text, and any tree that awaits its commit."""
        start, length = self._taught, self.state.length
        tokens, parents = self.tokens[start:length], list(chain(count := length - start))
        last, self._taught = count - 1, length
        if self.tree:
            tokens += self.tree.tokens
            parents += [count + parent for parent in self.tree.parents]
            row = self.node.row or 0
            last, self._taught = count + row, length + self.tree.depths[row] + 1
        final = self._tree_logits.final
        if count or final is None:
            final = final_columns(self.runner, self.state, start, parents)
        self._show(Verified(start, tokens, parents, last, final, self._tree_logits))

    def _show(self, verified: Verified) -> None:
        for source in self.planner.free:
            source.observe(verified)

    def final_state(self) -> np.ndarray:
        """The LM head's input that gave `logits`."""
        base = self.state.length + (self.node.row or 0) if self.tree else self.state.length - 1
        row = self.runner.final(Rows(base, [-1], memory=self.state.memory))
        return self.runner.model.backend.host(row)[0]

    def candidates(self) -> list[Candidate]:
        """The draft's guesses at the next token."""
        return self.node.candidates() if self.tree else []

    def push(self, token: int) -> tuple[str, str | None]:
        """Extends the text. Returns the token's `origin` and `rung`, as a `Chunk` has them."""
        self.tokens.append(token)
        self.stats.num_decoded_tokens = len(self.tokens) - self.stats.num_prompt_tokens - 1
        if constraint := self.planner.context.constraint:
            constraint.push(token)
        origin, node = "plain", self.node
        if self.tree:
            self.planner.observe(node, token)
            if (child := node.find(token)) and child.row is not None:
                self.node, self.logits = child, self._tree_logits.row(child.row)
                self.stats.count_accepted(child.sources[0])
                return "accepted", child.sources[0]
            if node.row in self.tree.parents:
                origin = "recovered"
            elif node.parent:
                origin = "bonus"
        self.logits = None  # Last, because another thread's step may now take the sequence.
        return origin, None

    def cancel(self) -> None:
        """Any thread may call this, at any time. It leaves the batch at the next step."""
        self.finished = True

    def fail(self, error: BaseException) -> None:
        """Its owner will raise `error`, unless that is meant for one thread, as SystemExit is."""
        shared = isinstance(error, Exception)
        self.error = error if shared else SelfspecError(f"{error!r} cut this request short")
        self.finished = True
