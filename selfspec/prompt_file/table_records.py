"""Records from CSV and TSV: finds the header, or finds that there is none."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from selfspec.errors import SelfspecError
from selfspec.prompt_file.records import Record, fault, lines, text_records
from selfspec.prompt_file.settings import SETTINGS
from selfspec.prompt_file.shapes import IDS, LISTS, PROMPTS, Say, key
from selfspec.prompt_file.table_rows import Row, rows

TITLE_ROWS = 10  # The header is looked for this far down.
MISSING = "NaN", "nan", "NA"  # How pandas, Python and R may write an empty cell.
FENCE = "```"  # Ends a table that was copied from Markdown.


@dataclass
class Table:
    text: IO[str]
    needed: Collection[str]  # The columns of a template. Without one, any of PROMPTS will do.
    say: Say

    def records(self, delimiters: str) -> Iterator[Record]:
        found = [(row, d) for d in delimiters if (row := self._header(d))]
        if not found:
            return self._one_column(delimiters)
        return self._under(*max(found, key=lambda x: (-x[0].number, len(x[0].cells or ()))))

    def records_or_lines(self) -> Iterator[Record]:
        """Excel names its "Unicode text" .txt, and a pipe has no name. Both may be tables."""
        top = next(filter(str.strip, lines(self.text)), "")[:1000].strip()
        for delimiter in "\t,;":
            names = [key(cell.strip('"')) for cell in top.split(delimiter)]
            tabular = names[1:] and (delimiter == "\t" or " " not in top)
            if tabular and self._surely_names(names) and (header := self._header(delimiter)):
                return self._under(header, delimiter)
        return text_records(lines(self.text))

    def _names(self, names: Sequence[str]) -> bool:
        return set(self.needed) <= set(names) if self.needed else bool(set(PROMPTS) & set(names))

    def _surely_names(self, names: Sequence[str]) -> bool:
        """The word "text" alone is too common in data to mark a header."""
        return self._names(
            [x for x in names if x != "text" or self.needed or set(IDS) & set(names)]
        )

    def _header(self, delimiter: str) -> Row | None:
        """Titles may come first. They are narrower than the header, or set off by an empty row."""
        widest, gap = 0, False
        for row in islice(rows(self.text, delimiter), TITLE_ROWS):
            names = [key(cell) for cell in row.filled]
            if self._surely_names(names):
                if gap or widest < max(len(names), 2):
                    return row
            elif self._names(names) and widest < len(names) and not _is_prose(row, delimiter):
                return row
            gap = not names or row.text.startswith("#")
            widest = widest if gap or row.text.startswith("sep=") else max(widest, len(names))
        return None

    def _under(self, header: Row, delimiter: str) -> Iterator[Record]:
        names = [key(cell) for cell in header.cells or ()]
        if twice := [name for name in self.needed or PROMPTS if names.count(name) > 1]:
            raise SelfspecError(f'line {header.number}: two columns are named "{twice[0]}"')
        if header.number > 1:
            self.say(f"The header is on line {header.number}; what is above it is left out.")
        for row in rows(self.text, delimiter):
            holds = row.cells is None or (row.filled and row.cells != header.cells)
            if row.number > header.number and holds and row.text.strip() != FENCE:
                yield Record(f"line {row.number}", _record(names, row, self.needed))

    def _one_column(self, delimiters: str) -> Iterator[Record]:
        """A line that is not one cell is a prompt as it stands, commas and all."""
        padding = [d for d in delimiters if self._pads_one_column(d)]
        self.say('No column is named "prompt", so every line is a prompt, the first one too.')
        for row in rows(self.text, (padding or delimiters)[0]):
            if row.number == 1 and row.text.startswith("sep="):
                continue
            if len(row.filled) == 1 and (padding or row.text.startswith('"')):
                yield Record(f"line {row.number}", fault(row.text) or row.filled[0])
            elif row.filled or row.cells is None:
                yield from text_records(row.text.split("\n"), row.number)

    def _pads_one_column(self, delimiter: str) -> bool:
        """Whether it only adds empty cells, as a spreadsheet may. Raises if it parts columns."""
        top = [row for row in islice(rows(self.text, delimiter), TITLE_ROWS) if row.filled]
        widths = [len(row.cells or ()) for row in top]
        if sum(width > 1 for width in widths) <= max(1, len(top) / 2):
            return False
        wide = next((row for row in top if len(row.filled) > 1), None)
        if wide is None or _is_prose(wide, delimiter, ragged=len(set(widths) - {1}) > 1):
            return wide is None
        columns = ", ".join(f'"{cell[:40]}"' for cell in wide.filled[:20])
        lack = 'none is named "prompt". Rename one, or name them in generate\'s --template'
        lack = f"the template needs {', '.join(self.needed)}" if self.needed else lack
        raise SelfspecError(
            f"line {wide.number}: the columns are {columns}, and {lack}. If each line is one "
            "prompt, name the file .txt"
        )


def _is_prose(row: Row, delimiter: str, ragged: bool = False) -> bool:
    """Whether it reads as a sentence and not as the names of columns: two signs must say so."""
    line = row.text.strip()
    spaced = delimiter in line and line.count(delimiter) == line.count(f"{delimiter} ")
    wordy = any(len(cell.split()) > 2 for cell in (row.filled if spaced else row.filled[:1]))
    return spaced + wordy + ragged + (line[-1] in ".?!") >= 2


def _record(names: Sequence[str], row: Row, data: Collection[str]) -> object:
    if error := fault(row.text):
        return error
    if row.cells is None:
        return SelfspecError("a quote that opens here is not closed where its cell ends")
    cells = row.cells
    if any(cells[len(names) :]):
        if len(names) > 1:
            return SelfspecError(
                f"the row has {len(cells)} cells but the header has {len(names)}; put quotes "
                "around a cell that holds the separator"
            )
        cells = [row.text.strip()]
    record: dict[str, Any] = dict(zip(names, [*cells, *[""] * len(names)], strict=False))
    for name in SETTINGS.intersection(record).difference(data):
        if record[name] in MISSING:
            del record[name]
    for name in LISTS & record.keys():
        with suppress(ValueError, RecursionError):
            record[name] = json.loads(record[name]) if record[name][:1] == "[" else record[name]
    return record
