"""Joins the parts that a request passes through: prompt format, drafts, engine and text."""

import logging
from collections.abc import Collection, Generator, Iterable
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from selfspec.drafting.heads.head_file import HeadFile
from selfspec.drafting.recalled.library import EMPTY, Library
from selfspec.drafting.source import Context
from selfspec.engine import streams
from selfspec.engine.engine import Engine
from selfspec.engine.generation import NO_EXTRAS, OWNER, Extras, Generation, Tenant
from selfspec.engine.results import Chunk, Result, result_of
from selfspec.engine.sequence import Sequence
from selfspec.errors import SelfspecError
from selfspec.host.heap import release_freed_memory
from selfspec.loading.generation_config import Processors
from selfspec.loading.opening import ModelSource
from selfspec.loading.target import Target
from selfspec.options import SAMPLING, Options
from selfspec.planning.choice import new_planner
from selfspec.planning.costs import Costs
from selfspec.planning.drafts import Draft, Drafts
from selfspec.planning.planner import Planner
from selfspec.sampling.constraint import Constraint
from selfspec.sampling.rules import Rule, make_rule, needs_fixed_drafts
from selfspec.sampling.sampling import Bias, Sampling
from selfspec.sampling.scoring import Scoring
from selfspec.text.prompts import PLAIN, Prompt, PromptFormat
from selfspec.text.stream import TextStream
from selfspec.text.token_ids import Landmarks

if TYPE_CHECKING:
    from selfspec.sampling.grammars import Grammars

Head = HeadFile | str | Path | None
log = logging.getLogger(__name__)


class Pipeline:
    """What stands behind a `Decoder`. For another head or other defaults, make another."""

    def __init__(
        self, target: Target, tokenizer: Any = None, defaults: Options = PLAIN, head: Head = None,
        isolated: bool = False,
    ) -> None:  # fmt: skip
        """If `isolated`, a text's drafts owe nothing to any other text."""
        self._isolated, self.library = isolated, EMPTY if isolated else Library.find(target.facts)
        self.target, self.model, self.defaults, self.head = target, target.model, defaults, head
        self.prompts = PromptFormat(tokenizer, self.model.max_positions, self.model.vocabulary)
        self.ends = {*target.facts.ends, *self.prompts.ends}
        self.drafts, self.engine = Drafts(target, head, self.prompts), Engine(self.model)
        gpu, bits = self.model.backend.device != "cpu", self.model.bits
        self._new_costs = partial(Costs, gpu=gpu, bits=bits, sparsity=self.model.sparsity)
        self.costs = self._new_costs()
        self.drafts.choose(defaults)  # These two refuse bad defaults now.
        self._constraint(defaults, self.ends)

    @classmethod
    def open(
        cls, source: ModelSource, defaults: Options = PLAIN, head: Head = None,
        threads: int | None = None, tokenizer: Any = None,
    ) -> "Pipeline":  # fmt: skip
        """Reads the weights, after the head: a fault in that is quicker to find."""
        if isinstance(head, str | Path) and head != "none":
            head = HeadFile.open(head)
        tokenizer = source.prompts.tokenizer if tokenizer is None else tokenizer
        target = source.load(threads)
        if fault := target.facts.decoding.fault:
            raise SelfspecError(f"in the generation_config.json of {source.name}, {fault}")
        pipeline = cls(target, tokenizer, defaults, head)
        if found := pipeline.drafts.choose(defaults).spec.head:
            log.info("Using the head for exit layer %d in %s", found.exit_layer, found.folder)
        for warning in target.facts.warnings:
            log.warning("%s", warning)
        return pipeline

    @cached_property
    def grammars(self) -> "Grammars":
        from selfspec.sampling.grammars import Grammars  # A start need not wait for llguidance.

        return Grammars(self.prompts.tokenizer, self.model.vocabulary)

    def prepare(self) -> None:
        """Indexes the vocabulary now. Later, that would hold Python's lock and stop streams."""
        self.prompts.prepare()
        with suppress(SelfspecError):  # A request that needs the index will be told.
            _ = self.grammars.index
        release_freed_memory()

    def __reduce__(self) -> NoReturn:
        raise SelfspecError(
            "a Decoder cannot be pickled: call selfspec.load in each process that you spawn, or "
            "let forked ones inherit it as a global"
        )

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        return result_of(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Chunk]:
        return streams.stream(self.engine, self.request(prompt, **options))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        if isinstance(prompts, str | bytes | dict):
            raise SelfspecError("generate_batch takes a list of prompts; for one, use generate")
        chosen, requests = self.defaults.but(**options), []
        for number, prompt in enumerate(prompts):
            try:
                requests.append(self._request(prompt, chosen))
            except SelfspecError as error:
                raise SelfspecError(f"prompts[{number}]: {error}") from error
        replies = streams.in_order(self.engine, requests, lambda x: x, chosen.batch_size)
        with closing(replies):
            return [result_of(chunks) for _, chunks in replies]

    def request(self, prompt: Prompt, **options: Any) -> Generation:
        """Checks a request, and makes its sequence. The engine does not have it yet."""
        return self._request(prompt, self.defaults.but(**options))

    def _request(self, prompt: Prompt, options: Options) -> Generation:
        ids = self.prompts.encode(prompt, options)
        made = self.generation(ids, self.prompts.continues(prompt, options), options)
        made.landmarks = self.landmarks(ids, prompt, options)
        return made

    def landmarks(
        self, ids: list[int], prompt: Prompt, options: Options, escaped: bool = False
    ) -> Landmarks:
        """They take time to find, and are of use only to a state that cannot be cut back."""
        if any(x.kind == "recurrent" or x.block.reach() for x in self.model.route):
            return self.prompts.landmarks(ids, prompt, options, escaped)
        return Landmarks()

    def refuse_search(self, options: Options) -> None:
        if (search := self.target.facts.decoding.search) and options.temperature is None:
            raise SelfspecError(
                f"the model's generation_config.json asks for {search}, which is not "
                "supported; give a temperature to go without (0 is greedy)"
            )

    def generation(
        self, ids: list[int], continues: bool, options: Options, extras: Extras = NO_EXTRAS
    ) -> Generation:
        """`request`, for a prompt that is encoded. See `PromptFormat.continues`."""
        draft, tokenizer = self.drafts.choose(options), self.prompts.tokenizer
        asked = self.target.facts.decoding
        self.refuse_search(options)
        if (stop := options.stop or asked.stop_strings) and tokenizer is None:
            raise SelfspecError("stop strings need a tokenizer: pass one to selfspec.load")
        ends = set() if extras.ignore_eos else self.ends
        constraint = self._constraint(options, ends, extras)
        context = Context(list(ids), self._rule(options, extras.bias), ends)
        context.constraint = constraint and constraint.copy()
        planner = self._planner(draft, context, options, extras.tenant)
        text = TextStream(tokenizer, stop, ids if continues else (), extras.reasoning)
        scoring = None
        if asked.processors != Processors():
            scoring = Scoring(asked.processors, ids, len(ids) + options.max_new_tokens, self.ends)
        return Generation(draft, planner, options, text, constraint, extras, scoring)

    def add_sequence(
        self, ids: list[int], limit: int, options: Options, batch: int, tenant: Tenant = OWNER
    ) -> Sequence:
        """Gives the engine one of `batch` sequences whose tokens the caller will choose."""
        draft = self.drafts.choose(options)
        planner = self._planner(draft, Context(list(ids), self._rule(options)), options, tenant)
        self.engine.add(added := Sequence(draft, planner, limit, batch))
        return added

    def sampling(self, options: Options, bias: Bias | None = None) -> Sampling:
        given = {name: x for name in SAMPLING if (x := getattr(options, name)) is not None}
        settings: dict[str, Any] = self.target.facts.sampling | given
        return Sampling(**settings, bias=bias)

    def _constraint(
        self, options: Options, ends: Collection[int], extras: Extras = NO_EXTRAS
    ) -> Constraint | None:
        grammar = extras.grammar
        if grammar is None and options.structured:
            from selfspec.sampling.grammars import rule_of

            grammar = f"start: {rule_of(options)}"
        return self.grammars.constraint(grammar, ends, extras.tenant.name) if grammar else None

    def _rule(self, options: Options, bias: Bias | None = None) -> Rule:
        sampling = self.sampling(options, bias)
        return make_rule(options.rule, sampling, options.seed, self.model.vocabulary)

    def _planner(self, draft: Draft, context: Context, options: Options, tenant: Tenant) -> Planner:
        repeats = needs_fixed_drafts(context.rule, options.seed)
        costs = self._new_costs(fixed=True) if repeats else self.costs
        context.tenant = tenant.name
        if not (self._isolated or repeats):
            context.library = self.library
            if tenant.recalls:
                context.store = self.engine.store
        return new_planner(draft, context, options.num_draft_tokens, costs)
