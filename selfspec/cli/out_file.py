"""`generate --out`: a line for each record, in order, so that a killed run can resume."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from selfspec.errors import SelfspecError
from selfspec.host.files import check_writable, read_versioned, write_json
from selfspec.prompt_file import Entry

FORMAT_VERSION = 2
_AFRESH = "give another --out, or delete the file to start afresh"


class OutFile:
    """A note beside the file says what its lines were made from."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file = path, file
        self.done = self.failed = 0
        self._note = path.with_name(f"{path.name}.resume")
        self._facts: dict[str, Any] = {}
        resumes = bool(file.seek(0, 2))
        if resumes and not self._note.exists():
            raise SelfspecError(
                f"{path} exists, with no {self._note.name} to resume from; {_AFRESH}"
            )
        self._noted = read_versioned(self._note, FORMAT_VERSION) if resumes else {}

    def require(self, **facts: Any) -> None:
        """Lines that are there already must have been made with the same `facts`."""
        self._facts |= json.loads(json.dumps(facts))
        changed = [name for name in facts if self._noted.get(name) != self._facts[name]]
        if self._noted and changed:
            raise SelfspecError(
                f"cannot resume {self.path}: the {' and '.join(changed)} changed; {_AFRESH}"
            )

    def require_model(self, digest: str, fingerprint: str, settings_digest: str) -> None:
        """Version 1 of the note has no `digest`, and knows a model by the other two hashes."""
        if self._noted.get("format_version") == 1:
            self.require(model=[fingerprint, settings_digest])
            self._noted["model"] = digest
        self.require(model=digest)

    def skip_done(self, entries: Iterator[Entry]) -> None:
        """Takes an entry for each whole line, and cuts off a line that was left half written."""
        end = self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            entry = next(entries, None)
            try:
                record = json.loads(line)
                fits = entry is not None and json.dumps(record["id"]) == json.dumps(entry.id)
            except (ValueError, KeyError, TypeError, RecursionError):
                fits = False
            if not fits:
                raise SelfspecError(
                    f"cannot resume {self.path}: line {self.done + 1} is damaged or has moved; "
                    "delete it and the lines after it"
                )
            end += len(line)
            self._count(record)
        self._file.truncate(end)
        write_json(self._note, {"format_version": FORMAT_VERSION} | self._facts)

    def write(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        self._count(record)

    def _count(self, record: dict[str, Any]) -> None:
        self.done, self.failed = self.done + 1, self.failed + ("error" in record)


@contextmanager
def open_out(path: Path) -> Iterator[OutFile]:
    if path.exists() and not path.is_file():
        raise SelfspecError(f"--out needs a regular file, and {path} is not one")
    check_writable(path.parent)
    lock = path.with_name(f".{path.name}.lock")
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout as error:
        raise SelfspecError(f"another run is writing {path}") from error
    try:
        with held, path.open("ab+") as file:
            yield OutFile(path, file)
    finally:
        lock.unlink(missing_ok=True)
