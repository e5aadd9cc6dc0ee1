"""How each set of matched models is made. Within a set, only the layout differs."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    prefix: str  # Of its models' names.
    files: str  # A pattern, under the folder of text.
    held_out: float  # The share of the files.
    length: int  # Of a text, in tokens.
    repeats: float  # A text is kept if this share of its 4-grams have come earlier in it.
    most_from_file: float  # Texts. Or a few files of tables would be half of them all.
    state: int  # The numbers that a recurrent block keeps for each of its channels.
    rope_base: float
    rate: float
    steps: int
    head_tokens: int  # To train each model's exit head. With none, it gets no head.


RECIPES = {
    # The shipped models. Their recurrent blocks can do almost all that their attention does.
    "docs": Recipe(
        prefix="",
        files="*.txt",
        held_out=0.02,
        length=512,
        repeats=0.0,
        most_from_file=math.inf,
        state=32,
        rope_base=1e4,
        rate=4e-3,
        steps=2000,
        head_tokens=100_000,
    ),
    # Text that repeats itself, and a state too small to hold it, so that attention is needed.
    # The texts are short because attention then learns to copy in fewer steps.
    "code": Recipe(
        prefix="code-",
        files="*.py",
        held_out=0.05,
        length=256,
        repeats=0.45,
        most_from_file=32,
        state=4,
        rope_base=1e7,
        rate=3e-3,
        steps=1200,
        head_tokens=0,
    ),
}
