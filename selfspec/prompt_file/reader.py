"""Opens a prompt file, chooses the reader for its format, and numbers its entries."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from selfspec.errors import SelfspecError
from selfspec.host.files import user_path
from selfspec.prompt_file import shapes
from selfspec.prompt_file.json_records import json_records, looks_like_json
from selfspec.prompt_file.records import NOT_TEXT, Record, as_text
from selfspec.prompt_file.shapes import Entry
from selfspec.prompt_file.table_records import Table
from selfspec.prompt_file.template import Template

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;", ".tab": "\t"}
REFUSED = {
    ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".xml": "XML", ".rtf": "RTF", ".pdf": "PDF",
    ".xlsx": "Excel", ".xls": "Excel", ".ods": "OpenDocument", ".docx": "Word",
    ".parquet": "Parquet", ".gz": "gzip", ".zip": "ZIP",
}  # fmt: skip
log = logging.getLogger(__name__)


def read_prompts(
    path: str | Path, limit: int | None = None, continuing: bool = False
) -> list[Entry]:
    """The first `limit` entries, or all. Any bad one among them is an error."""
    with closing(PromptFile(path, None, continuing)) as file:
        return list(islice(file.checked(), limit))


class PromptFile:
    """Each pass over it reads the file again, a record at a time."""

    def __init__(
        self, path: str | Path, template: str | None = None, continuing: bool = False
    ) -> None:
        self.name, self._suffix = str(path), Path(path).suffix.lower()
        self._template = None if template is None else Template(template)
        self._continuing, self._said = continuing, set[str]()
        if kind := REFUSED.get(self._suffix):
            raise SelfspecError(f"{path}: {kind} is not read; save it as JSON Lines, CSV or text")
        try:
            self._bytes = _seekable(user_path(path).open("rb"))
        except OSError as error:
            raise SelfspecError(f"cannot read {path}: {error.strerror}") from error
        self._text, self.size = as_text(self._bytes), self._bytes.seek(0, 2)

    def __iter__(self) -> Iterator[Entry]:
        """A bad record gives an entry with an `error`. A fault of the whole file raises."""
        number = -1
        try:
            for number, record in enumerate(self._records()):
                yield self._entry(record, number)
        except UnicodeError as error:
            raise SelfspecError(f"{self.name} is {NOT_TEXT}") from error
        except SelfspecError as error:
            raise SelfspecError(f"{self.name}, {error}") from error
        if number < 0:
            raise SelfspecError(f"{self.name} holds no prompts")

    def checked(self) -> Iterator[Entry]:
        for entry in self:
            if entry.error:
                raise SelfspecError(entry.placed(entry.error))
            yield entry

    def sha256(self) -> str:
        self._bytes.seek(0)
        return hashlib.file_digest(self._bytes, "sha256").hexdigest()  # type: ignore[call-overload]

    def close(self) -> None:
        self._text.close()

    def _records(self) -> Iterator[Record]:
        text = self._text
        if self._suffix in (".json", ".jsonl", ".ndjson") or looks_like_json(text):
            return json_records(text)
        table = Table(text, self._template.names if self._template else (), self._say)
        delimiters = DELIMITERS.get(self._suffix)
        return table.records(delimiters) if delimiters else table.records_or_lines()

    def _entry(self, record: Record, number: int) -> Entry:
        value, given = record.value, dict[str, Any]()
        if isinstance(value, dict):
            given = shapes.fields(value)
        elif isinstance(value, str | list):
            given = {"prompt": value, "text": value}
        try:
            if isinstance(value, SelfspecError):
                raise value
            if self._template:
                given = self._template.applied(given)
            entry = shapes.entry(given, self._say, self._continuing)
        except SelfspecError as error:
            entry = Entry("", error=str(error))
        own = shapes.first(given, *shapes.IDS)
        return replace(
            entry, id=number if own is None else own, place=f"{self.name}, {record.place}"
        )

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            log.warning("%s", note)


def _seekable(file: IO[bytes]) -> IO[bytes]:
    if file.seekable():
        return file
    with file:
        shutil.copyfileobj(file, copy := tempfile.TemporaryFile())  # noqa: SIM115
    copy.seek(0)
    return copy
