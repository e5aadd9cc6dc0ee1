"""From a chat request to its prompt, and from that to a generation for each choice."""

from typing import NamedTuple

from selfspec.engine.generation import Extras, Tenant
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.serving.errors import ApiError
from selfspec.serving.generations import generations
from selfspec.serving.replies import ChatReply, Reply
from selfspec.serving.reply_grammar import grammar_after, opening_tokens
from selfspec.serving.reply_parser import ReplyParser
from selfspec.serving.request import ChatRequest, Json, Request
from selfspec.serving.tools import Tools, encode_with_tools
from selfspec.text.conversation import with_opening_joined
from selfspec.text.messages import as_messages, with_system
from selfspec.text.prompts import PromptFormat


class ChatPrompt(NamedTuple):
    ids: list[int]
    continues: bool  # See `PromptFormat.continues`.
    options: Options
    tools: Tools | None = None


def chat_replies(pipeline: Pipeline, asked: ChatRequest, tenant: Tenant) -> list[Reply]:
    return replies_to(pipeline, asked, served_prompt(pipeline, asked), tenant)


def served_prompt(pipeline: Pipeline, asked: ChatRequest) -> ChatPrompt:
    if not pipeline.prompts.chat:
        raise ApiError(
            "the model has no chat template; start the server with --chat-template FILE, or use "
            "/v1/completions",
            code="no_chat_template",
        )
    return chat_prompt(pipeline.prompts, asked, asked.options(pipeline.defaults))


def chat_prompt(prompts: PromptFormat, asked: ChatRequest, options: Options) -> ChatPrompt:
    messages = _messages(asked, options.system)
    ids, tools = encode_with_tools(prompts, asked.tools, messages, options)
    return ChatPrompt(ids, prompts.continues(messages, options), options, tools)


def replies_to(
    pipeline: Pipeline, asked: Request, prompt: ChatPrompt, tenant: Tenant
) -> list[Reply]:
    ids, continues, options, tools = prompt
    grammar, reasoning = grammar_after(pipeline, ids, options, tools, tenant.name)
    openers = opening_tokens(pipeline, tools) if tools and tools.shaped else ()
    extras = Extras(grammar=grammar, reasoning=reasoning, openers=openers, tenant=tenant)
    return [
        ChatReply(pipeline, asked, generation, ReplyParser(reasoning, tools))
        for generation in generations(pipeline, asked, ids, continues, options, extras)
    ]


def _messages(asked: ChatRequest, system: str | None) -> list[Json]:
    """`system` is for a conversation that has no system message of its own."""
    messages = as_messages(asked.messages)
    if system is not None and all(x["role"] != "system" for x in messages):
        return with_system(messages, system)
    return with_opening_joined(messages)
