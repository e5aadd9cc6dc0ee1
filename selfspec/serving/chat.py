"""/v1/chat/completions: messages in, and a reply's reasoning, content and tool calls out."""

import json
import secrets
import string
from dataclasses import replace

from selfspec.decoding.generation import Extras, Generation
from selfspec.decoding.grammars import rule_of
from selfspec.decoding.logprobs import Logprob
from selfspec.decoding.results import Chunk
from selfspec.messages import as_messages, with_system
from selfspec.pipeline import Pipeline
from selfspec.serving.choices import Choice, finish_reason, generations, options_for
from selfspec.serving.errors import ApiError
from selfspec.serving.protocol import ChatRequest, Json
from selfspec.serving.reply_grammar import reply_grammar
from selfspec.serving.reply_parser import Reasoning, ReplyParser
from selfspec.serving.tool_formats import Call
from selfspec.serving.tools import Tools, in_plain_messages


def chat_choices(pipeline: Pipeline, asked: ChatRequest) -> list[Choice]:
    if asked.top_logprobs and not asked.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    prompts = pipeline.prompts
    options = options_for(
        asked, pipeline.defaults, logprobs=asked.logprobs,
        chat_template_kwargs=asked.chat_template_kwargs,
        continue_final_message=asked.continue_final_message,
    )  # fmt: skip
    messages, tools = _messages(asked, options.system), Tools.of(asked, prompts.template)
    shown = [tool.model_dump(exclude_unset=True) for tool in asked.tools] if tools else []
    if not prompts.reads_tools(options):
        messages, shown = in_plain_messages(messages, shown), []
    options = replace(options, system=None, tools=shown)
    ids = prompts.encode(messages, options)

    reasoning = Reasoning.after(prompts.tokenizer.decode(ids[-16:]), prompts.template)
    grammar = reply_grammar(pipeline.grammars.literal, rule_of(options), reasoning, tools)
    extras = Extras(grammar=grammar, top_logprobs=asked.top_logprobs)
    continues = prompts.continues(messages, options)
    return [
        ChatChoice(pipeline, generation, ReplyParser(reasoning, tools), asked.logprobs)
        for generation in generations(pipeline, asked, ids, continues, options, extras)
    ]


def _messages(asked: ChatRequest, system: str | None) -> list[Json]:
    """`system` is for a conversation that has no system message of its own."""
    messages = as_messages([x.model_dump(exclude_none=True) for x in asked.messages])
    messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
    if system is None or any(x["role"] == "system" for x in messages):
        return messages
    return with_system(messages, system)


class ChatChoice(Choice):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(
        self, pipeline: Pipeline, generation: Generation, parser: ReplyParser, scored: bool
    ) -> None:
        super().__init__(pipeline, generation)
        self._parser, self._with_logprobs, self._ends = parser, scored, pipeline.ends
        self._opening = {"role": "assistant", "content": ""}

    def event(self, chunks: list[Chunk]) -> Json | None:
        fields, rest = self._read(chunks)
        for index, call in enumerate(fields.get("tool_calls", ())):
            call["index"] = index
        delta, self._opening = self._opening | fields, {}
        return {"delta": delta, **rest} if delta or any(rest.values()) else None

    def whole(self, chunks: list[Chunk]) -> Json:
        fields, rest = self._read(chunks)
        empty = {"content": None if "tool_calls" in fields else "", "refusal": None}
        return {"message": {"role": "assistant"} | empty | fields, **rest}

    def _read(self, chunks: list[Chunk]) -> tuple[Json, Json]:
        """What they add to the message, and the choice's other fields."""
        reason = finish_reason(chunks)
        reasoning, content, calls = self._parser.push("".join(chunks), last=bool(reason))
        fields: Json = {"reasoning_content": reasoning, "content": content}
        fields |= {"tool_calls": [_tool_call(call) for call in calls]}
        logprobs = None
        if self._with_logprobs:
            scores = [self._score(x) for x in self._logprobs(chunks) if x.token not in self._ends]
            logprobs = {"content": scores, "refusal": None}
        reason = "tool_calls" if calls and reason == "stop" else reason
        given = {name: value for name, value in fields.items() if value}
        return given, {"logprobs": logprobs, "finish_reason": reason}

    def _score(self, score: Logprob) -> Json:
        top = [self._token(*pair) for pair in score.top.items()]
        return self._token(score.token, score.value) | {"top_logprobs": top}

    def _token(self, token: int, value: float) -> Json:
        return {"token": self._name(token), "logprob": value, "bytes": list(self._bytes(token))}


def _tool_call(call: Call) -> Json:
    """Mistral's templates refuse a call whose id is not nine letters and digits."""
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": name, "type": "function", "function": function}
