"""Finds the exit heads that fit a model: those that the user trained, then those that we ship.

In the cache, heads/FINGERPRINT.json has the `folder` of the head to try first, and the `earlier`
ones. links/LOOSE_FINGERPRINT.json has the `fingerprints` under which to look for such notes.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from selfspec.drafting.heads.head_file import DESCRIPTION, FORMAT_VERSION, HeadFile
from selfspec.drafting.layer_skip import check_exit_layer
from selfspec.errors import SelfspecError
from selfspec.host.files import cache_folder, read_versioned, shipped_folder, write_json
from selfspec.loading.target import Facts

NOTE_VERSION = 1
log = logging.getLogger(__name__)


def remember(fingerprint: str, folder: Path, first: bool = True) -> None:
    """Makes `folder` the first, or else the last, of those noted for these weights."""
    new, others = str(folder.resolve()), []
    with suppress(SelfspecError):
        others = [name for name in _noted(fingerprint) if name != new]
    latest, *earlier = [new, *others] if first else [*others, new]
    note = {"format_version": NOTE_VERSION, "folder": latest, "earlier": earlier}
    write_json(_note(fingerprint), note)


def link(facts: Facts, fingerprint: str) -> None:
    """Lets the model's quantised forms find and use the heads that have this `fingerprint`."""
    if fingerprint not in (linked := _linked(facts)):
        note = {"format_version": NOTE_VERSION, "fingerprints": [fingerprint, *linked]}
        with suppress(OSError):
            write_json(_note(facts.loose_fingerprint, "links"), note)


def keys_for(facts: Facts) -> list[str]:
    """A head fits if it has one of these. A model's own weights must match exactly."""
    loose = [*_linked(facts), facts.loose_fingerprint] if facts.form else []
    return list(dict.fromkeys([*facts.fingerprints, *loose]))


def fitting(facts: Facts, layers: int, exit_layer: int | None = None) -> Iterator[HeadFile]:
    """In order of preference. Nobody asked for these by name, so a damaged one is passed over.

    One for these very weights comes before one that fits loosely, and one on standby comes last.
    """
    keys, ranks = keys_for(facts), dict[Path, tuple[bool, bool]]()
    for folder in dict.fromkeys(x.resolve() for x in _folders(keys) if (x / DESCRIPTION).exists()):
        with _passing_over(folder):
            about = read_versioned(folder / DESCRIPTION, FORMAT_VERSION)
            fits = about.get("fingerprint") in keys or about.get("loose_fingerprint") in keys
            if fits and exit_layer in (None, about.get("exit_layer")):
                loosely = about.get("fingerprint") not in facts.fingerprints
                ranks[folder] = bool(about.get("standby")), loosely
    for folder in sorted(ranks, key=ranks.__getitem__):
        with _passing_over(folder):
            head = HeadFile.open(folder)
            check_exit_layer(head.exit_layer, layers)
            if head.recipe.get("exit_state", True):
                yield head


@contextmanager
def _passing_over(folder: Path) -> Iterator[None]:
    try:
        yield
    except SelfspecError as error:
        log.warning("Passing over the head in %s: %s.", folder, error)


def _folders(fingerprints: Sequence[str]) -> Iterator[Path]:
    for fingerprint in fingerprints:
        try:
            yield from map(Path, _noted(fingerprint))
        except SelfspecError as error:
            log.warning("Passing over a note of heads: %s.", error)
        yield from sorted((cache_folder() / "heads").glob(f"*-{fingerprint[:8]}*"))
    yield from sorted(path.parent for path in shipped_folder().rglob(DESCRIPTION))


def _linked(facts: Facts) -> list[str]:
    with suppress(SelfspecError, KeyError, TypeError):
        note = read_versioned(_note(facts.loose_fingerprint, "links"), NOTE_VERSION)
        return [x for x in note["fingerprints"] if re.fullmatch("[0-9a-f]{32}", x)]
    return []


def _noted(fingerprint: str) -> list[str]:
    if not (path := _note(fingerprint)).exists():
        return []
    note = read_versioned(path, NOTE_VERSION)
    match note.get("folder"), note.get("earlier", []):
        case str(latest), list(earlier):
            return [latest, *map(str, earlier)]
    raise SelfspecError(f"{path} is damaged: it names no folder")


def _note(fingerprint: str, kind: str = "heads") -> Path:
    return cache_folder() / kind / f"{fingerprint}.json"
