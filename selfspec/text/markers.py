"""Keeps a special token that somebody typed from becoming that token.

A chat template mixes its own markers with other people's text. So a marker in that text is first
*escaped*: a secret number goes after its first character. It passes through the template like any
text, and tells the two kinds apart afterwards.
"""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from selfspec.errors import SelfspecError
from selfspec.text.messages import Message
from selfspec.text.templates import TURN_ENDS

# Special tokens that set reasoning and tool calls apart. No tokenizer marks them, so we go by
# name: <think>, [TOOL_CALLS], <|python_tag|>, <|channel|>, <|begin_of_solution|>, <arg_key>.
TAG = re.compile(
    r"^(?!<\|(tool|ipython)\|>$)"  # These two begin a turn.
    r".*?(think|thought|reason|reflect|scratch|analysis|channel|answer|solution|[</_]response"
    r"|tool|func|python|plugin|interpreter|invoke|param"
    r'|(?<![a-z])(cot|inner|action|calls?|args?)(?![a-z])|^<\|?(message|constrain|escape|")\|?>$)',
    re.IGNORECASE,
)
# Those among them that set a tool's result, or the list of tools, apart. No model writes these.
_NOT_IN_REPLIES = re.compile(r"tools?.?(result|response|output|list|content)|tools\W*$", re.I)
_DELETES = re.compile(r"""replace\(["']([^"']+)["'], *(?:""|'')""")
# Digits, which no filter of a template changes. ESCAPE goes into typed markers, TWIN into the rest.
ESCAPE, TWIN = (f"{secrets.randbits(80):025}" for _ in range(2))


def unescaped(text: str) -> str:
    return text.replace(ESCAPE, "")


class Markers:
    """A tokenizer's special tokens, and other added tokens that its `template` marks turns with."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._core = getattr(tokenizer, "backend_tokenizer", None)
        added = (
            self._core.get_added_tokens_decoder() if self._core else tokenizer.added_tokens_decoder
        )
        self._tokens = {
            number: token
            for number, token in added.items()
            if token.special or _marks_turns(token.content, template)
        }
        self._names = [token.content for token in self._tokens.values()]
        self._initials = {name[0] for name in self._names}
        self._deleted = _DELETES.findall(template)

    def prepare(self) -> None:
        """Does now the slow work that the first typed marker would need."""
        if self._core:
            self.tokenize("", start=False)

    def escape_messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """A reply keeps its tags in its text, so in an assistant's content they stay tokens."""
        escaped: list[dict[str, Any]] = self.escape([dict(message) for message in messages])
        for message in escaped:
            if message["role"] == "assistant" and ESCAPE in message["content"]:
                for tag in self._tags:
                    message["content"] = message["content"].replace(self.escape(tag), tag)
        return escaped

    def escape(self, value: Any) -> Any:
        """Text, or all the text in lists and dictionaries."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self._escape_field(key, x) for key, x in value.items()}
        return value

    def tokenize(self, text: str, start: bool) -> list[int]:
        """The escaped markers are spelled as any text is. See `PromptFormat.tokenize`."""
        speller, originals = self._speller
        text = unescaped(self._insert(TWIN, text))
        # Unlike `encode`, this lets other threads run meanwhile.
        (found,), ids = speller.encode_batch([text], add_special_tokens=start), []
        for place, number in enumerate(found.ids):
            # A vocabulary may hold a marker as a word too. Only its letters are safe then.
            span = number in self._tokens and found.token_to_chars(place)
            if span and (name := self._tokens[number].content) in text[slice(*span)]:
                ids += [piece.id for letter in name for piece in speller.model.tokenize(letter)]
            else:
                ids.append(originals.get(number, number))
        return ids

    def _escape_text(self, text: str) -> str:
        """A template may delete a word, and what is left could then join up as a marker."""
        left = escaped = self._insert(ESCAPE, text)
        for word in self._deleted:
            left = left.replace(word, "")
        if left != escaped and self._insert(ESCAPE, left) != left:
            return "".join(x + ESCAPE if x in self._initials else x for x in unescaped(text))
        return escaped

    def _escape_field(self, key: Any, value: Any) -> Any:
        """A call's arguments are JSON in text, where a marker may be written as \\u003c..."""
        if key == "arguments" and isinstance(value, str):
            with suppress(ValueError, RecursionError):
                parsed = json.loads(value)
                if (escaped := self.escape(parsed)) != parsed:
                    return json.dumps(escaped, ensure_ascii=False)
        return self.escape(value)

    def _insert(self, secret: str, text: str) -> str:
        if not any(initial in text for initial in self._initials):
            return text
        return self._unescaped_initial.sub(lambda found: found[0] + secret, text)

    @cached_property
    def _unescaped_initial(self) -> re.Pattern[str]:
        return re.compile(f"(?={_any_of(self._names)}).(?!{ESCAPE})", re.DOTALL)

    @cached_property
    def _tags(self) -> list[str]:
        tags = (name for name in self._names if TAG.match(name) and name not in TURN_ENDS)
        return [name for name in tags if not _NOT_IN_REPLIES.search(name)]

    @cached_property
    def _speller(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy of the tokenizer that knows a marker only with TWIN in it, and their real ids."""
        if not self._core:
            raise SelfspecError(
                "a message holds a special token, which this tokenizer cannot spell"
            )
        speller = Tokenizer.from_str(self._core.to_str())
        speller.no_padding()
        speller.no_truncation()
        speller.add_special_tokens([_copied(x, x.content) for x in self._tokens.values()])
        speller.encode_special_tokens = True
        names = {number: self._insert(TWIN, x.content) for number, x in self._tokens.items()}
        speller.add_tokens([_copied(self._tokens[number], x) for number, x in names.items()])
        twins = {x.content: number for number, x in speller.get_added_tokens_decoder().items()}
        return speller, {twins[name]: number for number, name in names.items()}


def _marks_turns(name: str, template: str) -> bool:
    """DeepSeek's tokenizers, for one, do not call theirs special."""
    return name.startswith(("<", "[")) and name in template and not TAG.match(name)


def _copied(token: AddedToken, name: str) -> AddedToken:
    return AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)


def _any_of(words: Collection[str]) -> str:
    """A regular expression in the shape of a trie, since a thousand alternatives would be slow."""
    if "" in words:
        return ""
    groups = groupby(sorted(words), lambda word: word[0])
    branches = (re.escape(first) + _any_of([x[1:] for x in group]) for first, group in groups)
    return f"(?:{'|'.join(branches)})"
