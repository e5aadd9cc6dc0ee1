"""From a chat request to its prompt, and from that to a generation for each choice."""

from selfspec.engine.generation import Extras, Tenant
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.serving.errors import ApiError
from selfspec.serving.generations import EncodedPrompt, generations
from selfspec.serving.replies import ChatReply, Reply
from selfspec.serving.reply_grammar import grammar_after, opening_tokens
from selfspec.serving.reply_parser import ReplyParser
from selfspec.serving.request import ChatRequest, Json, Request
from selfspec.serving.tools import Tools, with_tools_shown
from selfspec.text.conversation import with_opening_joined
from selfspec.text.messages import as_messages, with_system
from selfspec.text.prompts import PromptFormat


def chat_replies(pipeline: Pipeline, asked: ChatRequest, tenant: Tenant) -> list[Reply]:
    _check_template(pipeline.prompts)
    prompt, tools = encode_chat(pipeline.prompts, asked, asked.options(pipeline.defaults))
    return replies_to(pipeline, asked, prompt, tools, tenant)


def count_tokens(pipeline: Pipeline, asked: ChatRequest) -> int:
    """Those of the prompt. A client counts them to learn whether they would fit."""
    prompts, options = pipeline.prompts, asked.options(pipeline.defaults)
    _check_template(prompts)
    messages, options, _ = with_tools_shown(
        prompts, asked.tools, _messages(asked, options), options
    )
    return len(prompts.encode_unchecked(messages, options, escaped=True))


def encode_chat(
    prompts: PromptFormat, asked: ChatRequest, options: Options
) -> tuple[EncodedPrompt, Tools | None]:
    messages, options, tools = with_tools_shown(
        prompts, asked.tools, _messages(asked, options), options
    )
    ids = prompts.encode(messages, options, escaped=True)
    return EncodedPrompt(ids, messages, options, escaped=True), tools


def replies_to(
    pipeline: Pipeline, asked: Request, prompt: EncodedPrompt, tools: Tools | None, tenant: Tenant
) -> list[Reply]:
    ids, options = prompt.ids, prompt.options
    grammar, reasoning = grammar_after(pipeline, ids, options, tools, tenant.name)
    openers = opening_tokens(pipeline, options, reasoning, tools, tenant.name) if tools else ()
    extras = Extras(grammar=grammar, reasoning=reasoning, openers=openers, tenant=tenant)
    return [
        ChatReply(pipeline, asked, generation, ReplyParser(reasoning, tools))
        for generation in generations(pipeline, asked, prompt, extras)
    ]


def _check_template(prompts: PromptFormat) -> None:
    if not prompts.chat:
        raise ApiError(
            "the model has no chat template; start the server with --chat-template FILE, or use "
            "/v1/completions",
            code="no_chat_template",
        )


def _messages(asked: ChatRequest, options: Options) -> list[Json]:
    """The options' system message is for a conversation that has none of its own."""
    messages = as_messages(asked.messages)
    if options.system is not None and all(x["role"] != "system" for x in messages):
        return with_system(messages, options.system)
    return with_opening_joined(messages)
