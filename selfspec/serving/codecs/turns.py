"""For APIs that list a turn's reasoning, text and calls apart. Our messages hold them together."""

from selfspec.serving.request import Json

TEXTS = "content", "reasoning_content"


class Turns:
    def __init__(self) -> None:
        self._turns: list[Json] = []  # Their `TEXTS` are lists of parts.

    def messages(self) -> list[Json]:
        return [
            {name: "\n".join(x) if name in TEXTS else x for name, x in turn.items()}
            for turn in self._turns
        ]

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._assistant()["content"].append(text)
        else:
            self._turns.append({"role": role, "content": [text]})

    def reason(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._assistant().setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, text: str) -> None:
        self._turns.append({"role": "tool", "content": [text], "tool_call_id": call_id})

    def _assistant(self) -> Json:
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self._turns.append({"role": "assistant", "content": []})
        return self._turns[-1]
