"""Decides which sequences each step runs: replies first, then prompts, in the order they came."""

from collections import deque
from functools import cached_property

from selfspec.blocks.model import Model
from selfspec.blocks.tree import Tree
from selfspec.engine.prefixes import Prefixes
from selfspec.engine.sequence import Sequence
from selfspec.engine.time_slices import TimeSlice, TimeSlices
from selfspec.errors import is_out_of_memory
from selfspec.kernels.rows import MAX_ROWS

MEMORY_SHARE = 0.5  # Of the free memory, for the caches of the running sequences.


class Scheduler:
    """A sequence joins when the batch has a place and memory for the longest that it may become.

    So none ever has to leave before it ends. A sequence whose owner has paused it keeps its memory
    but not its place, and if nothing else can run, one joins whatever it needs.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.prefixes = model, Prefixes(model)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    @cached_property
    def memory_limit(self) -> int:
        return int(MEMORY_SHARE * self.model.backend.free_bytes())

    @property
    def reserved(self) -> int:
        """The most memory that the running sequences can come to."""
        return sum(x.runner.most_bytes(x.limit) for x in self.running.copy())

    def retire(self) -> None:
        """Lets go of the sequences that have finished, or were cancelled."""
        for sequence in [x for x in self.waiting.copy() if x.finished]:
            self.waiting.remove(sequence)
            if sequence.joined:
                sequence.leave()
        slices = TimeSlices()
        for sequence in [x for x in self.running if x.finished]:
            if not sequence.error:
                if not _taught(sequence, slices):
                    continue
                self.prefixes.keep(sequence)
            self.running.remove(sequence)
            sequence.leave()

    def schedule(self) -> tuple[list[Sequence], dict[Sequence, Tree]]:
        """The sequences that get a round, and the chunks of prompts that are read beside them."""
        self.retire()
        batch: list[Sequence] = []  # Those that wait for time keep their places in it.
        for sequence in self.running:
            busy = sequence.wants_pass or sequence.behind or sequence.finished
            if busy and _has_place(batch, sequence):
                batch.append(sequence)
        slices, ready = TimeSlices(), []
        for sequence in batch:
            with slices[sequence.slice_key] as own:
                if sequence.wants_pass and own.has_time() and _reserve(sequence, own):
                    ready.append(sequence)
        decoding = [sequence for sequence in ready if sequence.decoding]
        reading = (sequence for sequence in ready if not sequence.decoding)
        # Prompts have half a pass at least, however many replies there are.
        chunks, rows = {}, max(self.model.chunk - len(decoding), self.model.chunk // 2)
        while rows and (reader := next(reading, None) or self._admit(batch, slices)):
            chunk = reader.next_chunk(rows)
            chunks[reader], rows = Tree.chain(reader.state, chunk), rows - len(chunk)
            if reader.state.length + len(chunk) < len(reader.tokens):
                break  # The next prompt may begin as this one does, and can then copy it.
        return decoding, chunks

    def _admit(self, batch: list[Sequence], slices: TimeSlices) -> Sequence | None:
        """Moves the first waiting sequence into `batch`, if it fits."""
        for sequence in self.waiting.copy():
            if sequence.finished:
                continue
            if batch and not (_has_place(batch, sequence) and self._has_memory(sequence)):
                return None
            with slices[sequence.slice_key] as own:
                if own.has_time() and self._join(sequence, own):
                    self.waiting.remove(sequence)
                    self.running.append(sequence)
                    batch.append(sequence)
                    return sequence
            if not sequence.error:
                return None
        return None

    def _join(self, sequence: Sequence, own: TimeSlice) -> bool:
        """Its prefix may take some steps to copy. No other joins, or takes that over, meanwhile."""
        try:
            if not sequence.joined:
                sequence.join(self.prefixes.resume(sequence, self.running))
        except Exception as error:  # Such as running out of memory.
            sequence.fail(error)
            return False
        return _reserve(sequence, own)

    def _has_memory(self, sequence: Sequence) -> bool:
        return self.reserved + sequence.runner.most_bytes(sequence.limit) <= self.memory_limit


def _has_place(batch: list[Sequence], sequence: Sequence) -> bool:
    return all(len(batch) < x.batch_size for x in (sequence, *batch))


def _taught(sequence: Sequence, slices: TimeSlices) -> bool:
    """Shows its sources the rest of a finished text, for later ones. It may take some steps."""
    try:
        with slices[sequence.slice_key] as own:
            return sequence.teach(own.has_time)
    except Exception as error:  # Its reply is whole, and only later drafts lose.
        if is_out_of_memory(error):
            return True
        sequence.fail(error)
        raise


def _reserve(sequence: Sequence, own: TimeSlice) -> bool:
    """Grows its cache before the pass, so that if memory runs out, it alone fails.

    Growing may take some steps, so it begins while the text still has room to go on.
    """
    needed = len(sequence.tokens) + MAX_ROWS
    try:
        sequence.read_again_if_long()
        sequence.state.reserve(min(needed, sequence.limit) + MAX_ROWS, own.has_time)
    except Exception as error:
        sequence.fail(error)
        return False
    return sequence.state.capacity >= needed
