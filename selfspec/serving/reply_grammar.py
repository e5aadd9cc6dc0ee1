"""The grammar of a chat reply: its reasoning, and then content or tool calls."""

import re

import numpy as np

from selfspec.errors import SelfspecError
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.sampling.grammars import rule_of
from selfspec.sampling.keywords import enforceable
from selfspec.serving.tool_formats.base import Quote, spelled, until
from selfspec.serving.tools import Tools
from selfspec.text.reasoning import ReasoningFormat

TERMINALS = ["TEXT: /(?s:.)*/", r"GAP: /[ \n]{1,4}/"]


def grammar_after(
    pipeline: Pipeline, ids: list[int], options: Options, tools: Tools | None, tenant: str = ""
) -> tuple[str | None, ReasoningFormat]:
    """For the reply to the prompt `ids`, whose end shows whether the model is to reason."""
    prompts = pipeline.prompts
    ending = prompts.tokenizer.decode(ids[-16:], clean_up_tokenization_spaces=False)
    reasoning = ReasoningFormat.after(ending, prompts.template)
    if (content := rule_of(options)) and tools and tools.required:
        pipeline.grammars.constraint(f"start: {content}", (), tenant)  # Unused, but it may be bad.
    grammar = reply_grammar(pipeline.grammars.literal, content, reasoning, tools)
    if grammar and tools:
        _check(pipeline, grammar, tools, tenant)
    return grammar, reasoning._replace(possible=bool(reasoning.tags or not grammar))


def opening_tokens(
    pipeline: Pipeline, options: Options, reasoning: ReasoningFormat, tools: Tools, tenant: str
) -> tuple[int, ...]:
    """Those that begin a call in any spelling, and can begin neither content nor reasoning."""
    grammars, size = pipeline.grammars, pipeline.model.vocabulary
    ahead = ReasoningFormat() if reasoning.begun else reasoning
    if tools.required or not (others := reply_grammar(grammars.literal, rule_of(options), ahead)):
        return ()
    forbidden = np.isneginf(grammars.constraint(others, (), tenant).mask(np.zeros(size)))
    starts = {tag[: end + 1] for tag in tools.format.openers for end in range(len(tag))}
    firsts = {grammars.index.tokenize_str(start, parse_special=True)[0] for start in starts}
    return tuple(token for token in firsts if token < size and forbidden[token])


def _check(pipeline: Pipeline, grammar: str, tools: Tools, tenant: str) -> None:
    """llguidance names the keyword that it refuses, but not the function."""
    try:
        pipeline.grammars.constraint(grammar, (), tenant)
    except SelfspecError as error:
        for name, (schema, enforced) in tools.parameters.items():
            if enforced and enforceable(schema) != schema:
                raise SelfspecError(f"{name} cannot be strict: {error}") from error
        raise


def reply_grammar(
    quote: Quote, content: str | None, reasoning: ReasoningFormat, tools: Tools | None = None
) -> str | None:
    """In Lark, or None if nothing is to be enforced. `content` is a term, or None for any text."""
    if content is None and not (tools and tools.enforced):
        return None
    rules = [f"answer: {content}"]
    if tools:
        rules = [*_answer(quote, content, tools), *_calls(quote, tools)]
    return "\n".join([*_start(quote, reasoning, tools), *rules, *TERMINALS])


def _start(quote: Quote, reasoning: ReasoningFormat, tools: Tools | None) -> list[str]:
    """A call within the reasoning is enforced too, since it counts if no answer follows."""
    if not reasoning.tags:
        return ["start: answer"]
    opener, closer = reasoning.tags
    rules = [until("thought", [closer], quote), f"opener[lazy]: {spelled([opener])}"]
    start = "thinking" if reasoning.begun else f"(opener | {_tag(quote, opener)}) thinking | answer"
    calling = " | preface calls thinking?" if tools else ""
    return [f"start: {start}", f"thinking: thought GAP? answer{calling}", *rules]


def _answer(quote: Quote, content: str | None, tools: Tools) -> list[str]:
    form = tools.format
    opener = f"({' | '.join(map(quote, form.openers))} | {spelled(form.openers)})"
    called = f"{opener}{'?' if form.bare else ''} calls"
    if tools.required:
        return [f"answer: {called}"]
    if content:
        return [f"answer: {called} | {content}"]
    if form.bare:  # After a call, the parser would take any brace for another.
        unopened = f"~(TEXT {spelled(form.openers)} TEXT)"
        prose = rf"PROSE: /\s*([^\s{form.bare}](?s:.)*)?/ & {unopened}"
        return [f"answer: {called} | PROSE", prose]
    return [f"answer: {'(preface calls)*' if tools.several else 'preface calls |'} TEXT"]


def _calls(quote: Quote, tools: Tools) -> list[str]:
    """`calls` follows an opener, and `preface` is any text that ends in one."""
    form, named = tools.format, {}
    for number, (name, (schema, enforced)) in enumerate(tools.parameters.items()):
        own = schema if enforced else {"type": "object"}
        named[f"call{number}"] = form.rule(name, own, tools.functions[name].strict, quote)
    before, between, after = (
        " ".join(map(quote, parts)) for parts in (form.before, form.between, form.after)
    )
    others = f"({between} call)*" if tools.several else ""
    return [
        f"calls: {before} call {others} {after}",
        f"call: {' | '.join(named)}",
        *(f"{name}: {call}" for name, call in named.items()),
        until("preface", form.openers, quote),
    ]


def _tag(quote: Quote, tag: str) -> str:
    """It may be a special token and then text."""
    return " ".join(map(quote, filter(None, re.split("(?<=>)", tag))))
