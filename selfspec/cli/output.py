"""Printing. Results go to standard output; everything else goes to standard error."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

if TYPE_CHECKING:
    from selfspec.engine.results import Chunk
    from selfspec.engine.stats import Stats

COLOURS = {"accepted": "green", "recovered": "red", "bonus": "blue"}
RUNG_STYLES = {
    "lookup": "underline", "early-exit": "", "layer-skip": "italic", "low-bit": "bold",
    "grammar": "dim", "mtp": "reverse",
}  # fmt: skip
# What a terminal would obey: control characters, but for tabs and line feeds.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escaped(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def note(text: str = "") -> None:
    """Notes quote file names, records and other libraries' errors. They make way for a bar."""
    tqdm.write(escaped(text), sys.stderr)


def legend() -> None:
    rungs = ", ".join(paint(rung, "accepted", rung) for rung in RUNG_STYLES)
    print(*(paint(origin, origin) for origin in COLOURS), f"(guessed by {rungs})", file=sys.stderr)


@contextmanager
def flushed() -> Iterator[None]:
    """Around what prints to standard output, so that an error from it says where it came from."""
    try:
        yield
        print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit.
        error.filename = "standard output"
        raise


def json_line(record: dict[str, Any]) -> None:
    with tqdm.external_write_mode(), flushed():
        print(json.dumps(record))


def paint(text: str, origin: str, rung: str | None = None) -> str:
    from rich.style import Style

    style = f"{COLOURS.get(origin, '')} {RUNG_STYLES.get(rung or '', '')}"
    return Style.parse(style.strip()).render(text)


def show(chunk: "Chunk", colour: bool) -> None:
    text = escaped(chunk.text) if sys.stdout.isatty() else chunk.text
    with flushed():
        print(paint(text, chunk.origin, chunk.rung) if colour else text, end="")


def summary(stats: "Stats", source: str, first_token: bool = True) -> str:
    """`source` is what drafted. A tree holds rival guesses, so the share accepted would mislead."""
    speed = f"{stats.tokens_per_second:.1f}" if stats.num_decoded_tokens else "-"
    drafted = f"drafted by {source}" if stats.num_draft_tokens else "nothing drafted"
    text = f"{stats.mean_acceptance_length:.2f} tokens a round, {drafted}; {speed} tokens/s"
    return f"{text}, first token after {stats.prefill_seconds:.2f} s" if first_token else text


def inert(text: str) -> str:
    """Control characters in users' labels are shown, not obeyed."""
    return text if text.isprintable() else ascii(text)


def table(rows: Sequence[Sequence[object]]) -> None:
    """The first row is the header."""
    from rich.console import Console
    from rich.table import Column, Table

    (first, *others), *body = ([inert(str(x)) for x in row] for row in rows)
    columns = (Column(title, justify="right") for title in others)
    drawn = Table(first, *columns, box=None, pad_edge=False)
    for row in body:
        drawn.add_row(*row)
    as_typed: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    console = Console(**as_typed, width=1 << 16, force_jupyter=False)  # Nothing is cut to fit.
    with flushed():
        console.print(drawn)
