"""Tries a long grammar in a process of its own, which this file is also the program of.

llguidance's limits miss some: a chain of a few thousand `$ref` overflows its stack, and a long run
of optional parts takes minutes. Neither may happen in the process that holds the model.
"""

import json
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

SECONDS = 10
STACK_BYTES = 1 << 20  # Less than any thread of ours has, so what passes here has room to spare.
_ONE_AT_A_TIME = threading.Lock()  # Each takes a core from the model.


def survives(tokenizer: tuple[str, int, int], lark: str) -> bool:
    """`tokenizer` is the arguments of an `LLTokenizer`."""
    command, given = [sys.executable, "-P", __file__], json.dumps([tokenizer, lark]).encode()
    try:
        with _ONE_AT_A_TIME:
            subprocess.run(command, input=given, capture_output=True, timeout=SECONDS, check=True)
    except subprocess.SubprocessError:
        return False
    return True


def _begin(tokenizer: tuple[str, int, int], lark: str) -> None:
    LLMatcher(LLTokenizer(*tokenizer), lark).compute_bitmask()


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_begin, args=json.load(sys.stdin)).start()
