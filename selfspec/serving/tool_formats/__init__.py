"""How models write tool calls. Each format can read its calls, and spell them as a grammar."""

from selfspec.serving.tool_formats.base import ToolFormat
from selfspec.serving.tool_formats.json_calls import (
    FirstGranite,
    Granite,
    Hermes,
    Llama,
    Mistral,
    MistralSmall,
    Phi,
)
from selfspec.serving.tool_formats.literal_calls import Gemma, Pythonic
from selfspec.serving.tool_formats.qwen import Qwen
from selfspec.text.templates import PHI_TOOLS


def format_of(template: str) -> ToolFormat:
    """Fine-tuners change the format, so it goes by the chat template and not by the family."""
    if "<function=" in template and "<parameter=" in template:
        return Qwen()
    if "[TOOL_CALLS]" in template:
        return MistralSmall() if "[ARGS]" in template else Mistral()
    if "<|tool_call>" in template:
        return Gemma()
    if "<|tool_call_start|>" in template:
        return Pythonic()
    if "<tool_call>" in template:
        return Hermes()
    # These templates write no calls, so other marks give them away.
    if "<|tool_list_start|>" in template or "List of tools: [" in template:
        return Pythonic()
    if PHI_TOOLS in template:
        return Phi()
    if "<|tool_call|>" in template:
        return FirstGranite() if "assistant_tool_call" in template else Granite()
    return Llama() if "ipython" in template else Hermes()
