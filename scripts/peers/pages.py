"""Writes tables into a Markdown page, each after a line such as `<!-- table speed: RUN -->`."""

import re

from results import Record
from tables import table

from selfspec.errors import SelfspecError

MARKED = re.compile(r"^(<!-- table (\w+): (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def filled(page: str, records: dict[str, Record]) -> str:
    def written(found: re.Match[str]) -> str:
        marker, kind, names = found[1], found[2], found[3].split()
        if missing := [x for x in names if x not in records or not records[x].turns]:
            raise SelfspecError(f"a page asks for the run {missing[0]}, which has no results")
        header, *body = table(kind, [records[name] for name in names])
        return marker + _line(header) + "|---" * len(header) + "|\n" + "".join(map(_line, body))

    return MARKED.sub(written, page)


def _line(cells: list[str]) -> str:
    escaped = (re.sub(r"[\\|<\[]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
    return f"| {' | '.join(escaped)} |\n"
