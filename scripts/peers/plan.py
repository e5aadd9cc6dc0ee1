"""What to measure. A plan is a TOML file with a table for each run, such as plan.toml."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from selfspec.errors import SelfspecError
from selfspec.options import DEFAULT_MODEL

Count = Annotated[int, msgspec.Meta(ge=1)]
Measure = Literal["replies", "start", "passes", "pauses", "load", "divergence"]


class Run(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    measure: Measure = "replies"
    model: str = DEFAULT_MODEL
    title: str = ""  # Its row's name, if not the model's.
    cache: str | None = None  # A SELFSPEC_CACHE, and so the heads, to use instead of the user's.
    repeats: Count = 1

    prompts: str | None = None  # A file to use instead of the command's.
    system: str | None = None  # A file that holds a system message.
    limit: Count = 12
    longest: Count | None = None  # Prompts of more tokens are left out.
    after: str | None = None  # Prompts to answer first, for lookup to learn from.
    max_new_tokens: Annotated[int, msgspec.Meta(ge=2)] = 128
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 0
    clients: Count = 1

    also: dict[str, str] = {}  # More contenders of ours: a name, and flags for `serve`.
    peers: bool = True
    draft_models: list[str] = []  # GGUF files for the peers to try.
    in_process: bool = False  # Adds the library, the drop-in and transformers.
    forms: list[str] = []  # For `divergence`: the model's GGUF files.
    requests: Count = 2000  # For `load`.

    @property
    def files(self) -> list[str]:
        """What it reads from the disk. Any other model may be a name on the Hub."""
        model = self.model if self.model.endswith(".gguf") else None
        named = model, self.cache, self.prompts, self.system, self.after
        return [*filter(None, named), *self.draft_models, *self.forms]


def read_plan(path: Path) -> dict[str, Run]:
    try:
        return msgspec.toml.decode(path.read_text("utf-8-sig"), type=dict[str, Run])
    except (UnicodeError, msgspec.DecodeError) as error:
        raise SelfspecError(f"{path} is not a plan: {error}") from error
