"""The grammar of a chat reply: its reasoning, and then content or tool calls."""

import re

from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.sampling.grammars import rule_of
from selfspec.serving.reply_parser import Reasoning
from selfspec.serving.tool_formats.base import Quote, until
from selfspec.serving.tools import Tools

TERMINALS = ["TEXT: /(?s:.)*/", r"GAP: /[ \n]{1,4}/", r"PROSE: /\s*([^\s{](?s:.)*)?/"]


def grammar_after(
    pipeline: Pipeline, ids: list[int], options: Options, tools: Tools | None, tenant: str = ""
) -> tuple[str | None, Reasoning]:
    """For the reply to the prompt `ids`, whose end shows whether the model is to reason."""
    prompts = pipeline.prompts
    ending = prompts.tokenizer.decode(ids[-16:], clean_up_tokenization_spaces=False)
    reasoning = Reasoning.after(ending, prompts.template)
    if (content := rule_of(options)) and tools and tools.required:
        pipeline.grammars.constraint(f"start: {content}", (), tenant)  # Unused, but it may be bad.
    return reply_grammar(pipeline.grammars.literal, content, reasoning, tools), reasoning


def reply_grammar(
    quote: Quote, content: str | None, reasoning: Reasoning, tools: Tools | None
) -> str | None:
    """In Lark, or None if nothing is to be enforced. `content` is a term, or None for any text."""
    if content is None and not (tools and tools.enforced):
        return None
    rules = _with_tools(quote, content, tools) if tools else [f"answer: {content}"]
    if not reasoning.tags:
        return "\n".join(["start: answer", *rules, *TERMINALS])
    opener, closer = _tag(quote, reasoning.tags[0]), quote(reasoning.tags[1])
    thinking = "thought GAP?" if reasoning.begun else f"({opener} thought GAP?)?"
    return "\n".join([f"start: {thinking} answer", until("thought", closer), *rules, *TERMINALS])


def _with_tools(quote: Quote, content: str | None, tools: Tools) -> list[str]:
    form, calls = tools.format, []
    for name, function in tools.functions.items():
        # By JSON Schema's own default, a model could invent arguments beside those listed.
        closed = {"additionalProperties": False} if "properties" in function.parameters else {}
        own = {"type": "object", **closed, **function.parameters}
        schema = own if function.strict or tools.required else form.any_arguments(own)
        calls.append(form.rule(name, schema, function.strict, quote))
    opener = quote(form.openers[0])
    before, between, after = (
        " ".join(map(quote, parts)) for parts in (form.before, form.between, form.after)
    )
    others = f"({between} call)*" if tools.several else ""
    named = {f"call{number}": call for number, call in enumerate(calls)}
    rules = [f"calls: {before} call {others} {after}", f"call: {' | '.join(named)}", form.rules]
    rules += [f"{name}: {call}" for name, call in named.items()]
    if tools.required:
        return [f"answer: {opener} calls", *rules]
    if content or form.leading:
        return [f"answer: {opener} calls | {content or 'PROSE'}", *rules]
    return ["answer: preface calls | TEXT", until("preface", opener), *rules]


def _tag(quote: Quote, tag: str) -> str:
    """It may be a special token and then text."""
    return " ".join(map(quote, filter(None, re.split("(?<=>)", tag))))
