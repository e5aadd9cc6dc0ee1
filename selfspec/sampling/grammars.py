"""Compiles JSON schemas, regular expressions and Lark grammars for a model, with llguidance."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from selfspec.errors import SelfspecError, first_line
from selfspec.host.locks import Lock
from selfspec.options import Options
from selfspec.sampling.constraint import Constraint
from selfspec.sampling.grammar_trial import survives
from selfspec.sampling.keywords import assertions, without_redundant

# Between two of JSON's tokens. Left unbounded, a model that is at a loss writes spaces for ever.
WHITESPACE = r" |\n[ \t]{0,20}"
# llguidance's own limit of 2,000 would stop an object of 500 optional properties part way.
MOST_ITEMS_IN_ROW = 20_000
MOST_KEPT = 16
LONGEST_UNTRIED = 4096  # Characters. See `grammar_trial`.
END = "<|the grammar is satisfied|>"  # llguidance needs an end token, and a model may have none.


def json_rule(schema: Mapping[str, Any], strict: bool = True) -> str:
    """As a term of Lark. Unless it is `strict`, what cannot be enforced is passed over."""
    own = {"whitespace_pattern": WHITESPACE, "lenient": not strict, "coerce_one_of": not strict}
    try:  # The schema itself may not set llguidance's options.
        return (
            f"%json {json.dumps(without_redundant(schema) | {'x-guidance': own}, allow_nan=False)}"
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise SelfspecError(f"the schema is not made of JSON: {first_line(error)}") from error


def rule_of(options: Options) -> str | None:
    """What the options constrain a reply to, as a term of a Lark grammar."""
    if options.regex is not None:
        (grammar,) = json.loads(LLMatcher.grammar_from_regex(options.regex))["grammars"]
        return str(grammar["lark_grammar"]).removeprefix("start: ")
    if (schema := options.json_schema) and not assertions(schema):  # It would allow anything.
        advice = '; give just its "schema"' if "schema" in schema else ""
        raise SelfspecError(f'this is no JSON schema: it has no keyword such as "type"{advice}')
    return None if schema is None else json_rule(schema)


class Grammars:
    """Any thread may use it. The first use takes a moment, to index the vocabulary."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary, self._lock = tokenizer, vocabulary, Lock()
        self._compiled = lru_cache(MOST_KEPT)(self._compile)

    def constraint(self, lark: str, ends: Collection[int], tenant: str = "") -> Constraint:
        """For a new text, which may stop at one of `ends`. Raises if the grammar is unsupported."""
        matcher = self._compiled(lark, tenant)
        with self._lock:
            made = Constraint(matcher.deep_copy(), self._vocabulary, self.index.eos_token, ends)
        made.check()
        return made

    def literal(self, text: str) -> str:
        """`text` as a term of a Lark grammar. A special token is not matched by its spelling."""
        ids = self.index.tokenize_str(text, parse_special=True)
        special = len(ids) == 1 and self.index.is_special_token(ids[0])
        return f"<[{ids[0]}]>" if special else json.dumps(text, ensure_ascii=False)

    @cached_property
    def index(self) -> LLTokenizer:
        """It knows the bytes of each token."""
        arguments = self._index_arguments
        try:
            return LLTokenizer(*arguments)
        except ValueError as error:
            raise SelfspecError(f"llguidance refuses the tokenizer: {first_line(error)}") from error

    @cached_property
    def _index_arguments(self) -> tuple[str, int, int]:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise SelfspecError("structured output needs a tokenizer of the tokenizers library")
        core = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        core.no_padding()
        core.no_truncation()
        core.add_special_tokens([END])
        end = core.get_vocab()[END]
        return core.to_str(), max(self._vocabulary, end + 1), end

    def _compile(self, lark: str, tenant: str) -> LLMatcher:
        """Each tenant has its own, or a quick reply would show that another had sent the same."""
        if len(lark) > LONGEST_UNTRIED and not survives(self._index_arguments, lark):
            raise SelfspecError("unsupported schema or regex: it is too large or too deep")
        limits = LLParserLimits(max_items_in_row=MOST_ITEMS_IN_ROW, verbose_errors=False)
        matcher = LLMatcher(self.index, lark, log_level=0, limits=limits)
        if matcher.is_error():
            raise SelfspecError(f"unsupported schema or regex: {_reason(matcher.get_error())}")
        matcher.compute_bitmask()
        if matcher.is_error():
            raise SelfspecError(
                "unsupported schema or regex: it is too complex, or nothing fits it"
            )
        return matcher


def _reason(message: str) -> str:
    """Without llguidance's quotations of the grammar, which is ours and not the user's."""
    found = re.search(r"^error: (.*)", message, re.MULTILINE)
    line = found[1] if found else message.partition("\n")[0]
    line = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable .*", "", line)
    return line[:200]
