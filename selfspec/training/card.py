"""A head's model card, which the Hub shows as the front page of its folder."""

import json
import re
import shlex
from pathlib import Path

from selfspec.drafting.heads.head_file import HeadFile
from selfspec.host.cache import CARD_BEGINNING, is_card
from selfspec.host.files import replacing

CARD = """\
{base_model}tags: [speculative-decoding]
---

# An exit head for selfspec

selfspec makes a language model generate faster, with no change to its output. This small layer
guesses the model's next tokens, and the model checks them. It is not a model by itself.

    selfspec generate "Why is the sky blue?" --model {model} --head THIS_FOLDER_OR_HUB_ID

It learned from {training_tokens:,} tokens that the model wrote or read. {source}

On {held_out_tokens:,} other tokens, its first guess was right {agreement:.0%} of the time.
{verdict}

`head.json` has the recipe and the other figures.
"""
OPEN = "All came from selfspec's own openings."
PRIVATE = "**It has seen its maker's own prompts, and may give away some of their text.**"


def write_card(
    folder: Path, head: HeadFile, model: str, quantize: str | None, verdict: str
) -> None:
    """A README that is not one of our cards is left alone. A local model's path is left out."""
    if (path := folder / "README.md").exists() and not is_card(path):
        return
    on_hub = not Path(model).exists() and re.fullmatch(r"([\w.-]+/[\w.-]+)([:@/][\w./-]+)?", model)
    name = shlex.quote(model if on_hub else " ".join(Path(model).name.split()))
    card = CARD.format(
        base_model=f"base_model: {json.dumps(on_hub[1])}\n" if on_hub else "",
        model=f"{name} --quantize {quantize}" if quantize else name,
        source=PRIVATE if head.private else OPEN,
        agreement=head.metrics["top1_by_depth"][0] or 0,
        verdict=verdict,
        **head.metrics,
    )
    with replacing(path) as scratch:
        scratch.write_text(CARD_BEGINNING + card, "utf-8")
