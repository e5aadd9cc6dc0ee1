"""One run under way: its prompts, and its contenders' turns, which are saved as they end."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from plan import Run
from results import Outcome, Record, digest
from servers import version_of
from tqdm import tqdm

import selfspec
from selfspec.analysis.turns import rotated
from selfspec.errors import SelfspecError
from selfspec.host import cache
from selfspec.host.system import default_threads
from selfspec.loading.gguf.location import is_gguf
from selfspec.loading.opening import open_checkpoint
from selfspec.options import Options
from selfspec.prompt_file import Entry, read_prompts
from selfspec.text.prompts import PromptFormat

Contender = Callable[[Any], Outcome]
Programs = dict[str, list[str]]


@dataclass
class Race:
    name: str
    run: Run
    prompt_file: str
    programs: Programs  # The peers' servers.
    checkout: Path | None
    records: dict[str, Record]
    save: Callable[[], None]

    @cached_property
    def record(self) -> Record:
        new = Record(self.run, self._terms())
        record = self.records.setdefault(self.name, new)
        changed = [key for key, value in new.terms.items() if record.terms.get(key) != value]
        record.run.title = self.run.title
        if changed or record.run != self.run:
            what = changed[0] if changed else "settings"
            raise SelfspecError(f"--out holds {self.name} with other {what}; choose another file")
        return record

    @cached_property
    def form(self) -> PromptFormat:
        return open_checkpoint(self.run.model).prompts

    @property
    def peers(self) -> Programs:
        """They read only GGUF files."""
        return self.programs if self.run.peers and is_gguf(self.run.model) else {}

    @cached_property
    def entries(self) -> list[Entry]:
        """With one of each task before a second of any."""
        entries = read_prompts(self.run.prompts or self.prompt_file)
        seen, ranks = Counter[str](), []
        for entry in entries:
            ranks.append(seen[entry.task])
            seen[entry.task] += 1
        return [entries[index] for index in sorted(range(len(entries)), key=ranks.__getitem__)]

    @cached_property
    def prompts(self) -> list[list[int]]:
        """Token ids, so that every contender reads the same ones."""
        room = self.form.max_positions - self.run.max_new_tokens
        longest = min(self.run.longest or room, room)
        if found := [ids for ids in self.encode(self.entries) if len(ids) <= longest]:
            return found[: self.run.limit]
        raise SelfspecError(f"no prompt has {longest} tokens or fewer")

    def encode(self, entries: list[Entry]) -> list[list[int]]:
        system = self.run.system and Path(self.run.system).read_text("utf-8-sig").strip()
        return [self.form.encode(entry.prompt, Options(system=system)) for entry in entries]

    def by_turn(self, prompts: list[list[int]]) -> list[list[list[int]]]:
        """A turn is one prompt, or all of them if there are several clients."""
        return [prompts] if self.run.clients > 1 else [[ids] for ids in prompts]

    def has(self, turns: int) -> bool:
        return len(self.record.turns) >= turns

    def take_turns(
        self, contenders: Mapping[str, Contender], tasks: Sequence[Any], first: int = 0
    ) -> None:
        """A turn for each task, unless it is saved already. They are numbered from `first`."""
        for turn, task in enumerate(tqdm(tasks, self.name), first):
            if not self.has(turn + 1):
                order = rotated(list(contenders), turn)
                self.record.turns.append({name: contenders[name](task) for name in order})
                self.save()

    def _terms(self) -> dict[str, Any]:
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return {
            "code": _code(Path(selfspec.__file__).parent),
            "heads": [[x.name, x.bytes] for x in cache.items() if x.kind in ("heads", "recall")],
            "processor": [found and found[1], default_threads()],
            "prompts": digest([entry.prompt for entry in self.entries]),
            "files": [os.path.getsize(x) for x in self.run.files if os.path.isfile(x)],
            "peers": {name: [version_of(x), *x[1:]] for name, x in self.peers.items()},
            "checkout": self.checkout and _code(self.checkout / "selfspec"),
        }


def _code(package: Path) -> str:
    return digest([path.read_bytes() for path in sorted(package.rglob("*.py"))])
