"""Tools, their calls in each format, and a way to have a model say them."""

import json

import tiny
import torch

TIME = {
    "type": "object",
    "properties": {
        "zone": {"type": "string", "maxLength": 4},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "exact": {"type": "boolean"},
    },
    "required": ["zone", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"enum": [1, 2]}},
}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": "time", "parameters": TIME}},
    {"type": "function", "function": {"name": "time_out"}},
    {"type": "function", "function": {"name": "note", "parameters": NOTE}},
]
CALLS = [("time", {"zone": "12", "days": [1], "exact": True}), ("note", {"text": '"a"\n}'})]
ONE, TWO = (json.dumps(arguments) for _, arguments in CALLS)
LISTED = json.dumps([{"name": name, "arguments": arguments} for name, arguments in CALLS])
# What gives a format away in a chat template, and the calls as it writes them.
FORMATS = {
    "<tool_call>": f'<tool_call>\n{{"name": "time", "arguments": {ONE}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "note", "arguments": {TWO}}}\n</tool_call>',
    "<tool_call><function=<parameter=": "<tool_call>\n<function=time>\n<parameter=zone>\n12\n"
    "</parameter>\n<parameter=days>\n[1]\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n"
    '</function>\n</tool_call>\n<tool_call>\n<function=note>\n<parameter=text>\n"a"\n}\n'
    "</parameter>\n</function>\n</tool_call>",
    "[TOOL_CALLS]": f'[TOOL_CALLS][{{"name": "time", "arguments": {ONE}, "id": "a1b2c3d4e"}}, '
    f'{{"name": "note", "arguments": {TWO}}}]',
    "[TOOL_CALLS][ARGS]": f"[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS]{ONE}[TOOL_CALLS]note[ARGS]{TWO}",
    "ipython": f'<|python_tag|>{{"name": "time", "parameters": {ONE}}}; '
    f'{{"type": "function", "name": "note", "parameters": {TWO}}}',
    "<|tool_call|>": f"<|tool_call|>{LISTED}",
    "<|/tool|>": f"<|tool_call|>{LISTED}<|/tool_call|>",
    "<|tool_call>": '<|tool_call>call:time{days:[1],exact:true,zone:<|"|>12<|"|>}<tool_call|>'
    '<|tool_call>call:note{text:<|"|>"a"\n}<|"|>}<tool_call|>',
    "List of tools: [": """<|tool_call_start|>[time(zone='12', days=[1], exact=True), """
    """note(text='"a"\\n}')]<|tool_call_end|>""",
}
# Two marks of a format that are special tokens, where they are not Hermes's.
SPECIAL = {
    "[TOOL_CALLS]": ["[TOOL_CALLS]", "[ARGS]"],
    "[TOOL_CALLS][ARGS]": ["[TOOL_CALLS]", "[ARGS]"],
    "<|tool_call|>": ["<|tool_call|>", "</think>"],
    "<|/tool|>": ["<|tool_call|>", "<|/tool_call|>"],
    "<|tool_call>": ["<|tool_call>", '<|"|>'],
    "List of tools: [": ["<|tool_call_start|>", "<|tool_call_end|>"],
    "<|channel>thought": ["<|channel>", "<channel|>"],
}


def speaking(template, opened="", special=False):
    """A tokenizer whose template has a format's marks. It may have tokens for three of them."""
    words = tiny.tokenizer(end="</s>")
    if special:
        core = json.loads(words.backend_tokenizer.to_str())
        names = SPECIAL.get(template, ["<tool_call>", "</think>"])
        for token, name in zip(core["added_tokens"][1:], names, strict=True):
            token["content"] = name
        core = tiny.Tokenizer.from_str(json.dumps(core))
        words = tiny.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    words.chat_template = f"{{# tools {template} #}}{tiny.TEMPLATE}{opened}"
    return words


class Reciter:
    """A logits processor that has the model say its `script`, as far as a grammar lets it."""

    def __init__(self, words, script=""):
        self.words, self.script, self.prompt = words, script, ""

    def __call__(self, ids, scores):
        self.prompt, _, said = self.words.decode(ids[0]).rpartition("assistant:")
        wanted = self.script[len(said) :] if self.script.startswith(said) else ""
        return scores + 100 * (torch.arange(259) == [*self.words.encode(wanted), tiny.END][0])
