"""What some chat templates do in their own way. It goes by the template, and not by the family."""

import json
import re
from collections.abc import Sequence
from typing import Any

from selfspec.text.messages import Message

# Tokens that end a turn of Gemma 3, Gemma 4 or Phi, where a template has them and their mark.
TURN_ENDS = {
    "<end_of_turn>": "<start_of_turn>", "<turn|>": "<|turn>", "<|tool_response>": "<|turn>",
    "<|end|>": "<|assistant|>",
}  # fmt: skip
PHI_TOOLS = "<|/tool|>"


def turn_ends(template: str) -> list[str]:
    return [name for name, mark in TURN_ENDS.items() if name in template and mark in template]


def reads_tools(template: str) -> bool:
    return bool(re.search(r"\b(xml_)?tools\b", template))


def with_tools(
    template: str, messages: Sequence[Message], tools: Sequence[Any]
) -> tuple[Sequence[Message], dict[str, Any]]:
    """The messages and further variables, for a template that looks for `tools` elsewhere."""
    if tools and "xml_tools" in template:  # SmolLM3's name for them.
        return messages, {"xml_tools": tools}
    if tools and PHI_TOOLS in template:  # As JSON text, in a field of the system message.
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": "You are a helpful assistant."}, *messages]
        functions = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False)
        return [{"tools": functions, **messages[0]}, *messages[1:]], {}
    return messages, {}
