"""Tables as spreadsheets save them, and the image file that each of their rows is about."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sat_ext.data.division import role_in
from sat_ext.data.listing import own_files, read_text, role_of, subfolders

TABLE_SUFFIXES = (".csv", ".tsv")
_SAMPLE_ROWS = 500


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    role: str | None
    """The split that the table, or its folder, is named after."""
    header: list[str]
    """The columns' names. Without a header they are 1, 2, 3 and so on."""
    image_column: int
    rows: list[Row]
    images: list[list[Path]]
    """For each row, the files that it could mean."""


def find_tables(root: Path) -> list[Path]:
    """The tables in `root` and one folder down, but for Kaggle's sample of made-up answers."""
    files = (path for folder in (root, *subfolders(root)) for path in own_files(folder))
    tables = (path for path in files if path.suffix.lower() in TABLE_SUFFIXES)
    return [path for path in tables if not re.search(r"submission|^~\$", path.name.lower())]


def role_of_file(path: Path, root: Path) -> str | None:
    return next(filter(None, map(role_of, path.relative_to(root).parts[:-1])), None)


def plain_number(text: str) -> str:
    """A spreadsheet saves `007` as `7`, and pandas saves `7` as `7.0` beside an empty cell."""
    match = re.fullmatch(r"0*(\d+)([.,]0+)?", text)
    return match[1] if match else text


def read_table(
    path: Path, root: Path, images: Sequence[Path], image_column: str | None
) -> Table | None:
    """The table at `path`, or None if it names none of `images`."""
    role = role_in(path.stem) or role_of_file(path, root)
    # The same name may stand for one image in the training split and another in the test split.
    own = [image for image in images if image.is_relative_to(path.parent)] or images
    if role in (roles := [role_of_file(image, root) for image in own]):
        own = [image for image, its in zip(own, roles, strict=True) if its in (role, None)]
    index = _Index(own, root)

    text = read_text(path)
    readings = (_rows(text, delimiter, path, _SAMPLE_ROWS) for delimiter in ",;\t|")
    scores = [(max(index.hits(rows), default=0), _agreeing_widths(rows)) for rows in readings]
    if not max(scores)[0]:
        return None
    rows = _rows(text, ",;\t|"[scores.index(max(scores))], path)
    width = max(len(row.cells) for row in rows)
    rows = [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]
    hits = index.hits(rows)
    header, body = _header_and_body(rows, hits.index(max(hits)), index)

    if image_column is not None:
        column = find_column(path, header, image_column)
    else:
        # A column of labels 0 to 9 names a few of the files 0.png, 1.png, ... too.
        likely = [c for c, count in enumerate(hits) if count > max(hits) / 2]
        likely = [c for c in likely if header[c]] or likely  # pandas adds nameless row numbers.
        column = max(likely, key=hits.__getitem__)
        for other in likely:
            cells = [(row.cells[column], row.cells[other]) for row in body]
            if hits[other] == hits[column] and any(index[a] != index[b] for a, b in cells):
                raise ValueError(
                    f"{path}: both {header[column]!r} and {header[other]!r} could name the "
                    f"images; set image_column to one of {header}"
                )
    return Table(path, role, header, column, body, [index[row.cells[column]] for row in body])


def find_column(path: Path, header: list[str], name: str) -> int:
    found = [c for c, own in enumerate(header) if own.casefold() == name.casefold()]
    if len(found) != 1:
        raise ValueError(f"{path}: expected one column {name!r}, among {header}")
    return found[0]


class _Index:
    """The images under each name that a table could give them: `a/7.png`, `7.png`, `a/7`, `7`."""

    def __init__(self, images: Sequence[Path], root: Path) -> None:
        self._tails: dict[str, list[Path]] = defaultdict(list)
        self._whole: dict[str, list[Path]] = {}
        for image in images:
            # macOS stores an accent apart from its letter, and a table seldom does.
            relative = Path(unicodedata.normalize("NFC", str(image.relative_to(root))))
            self._whole[relative.as_posix()] = [image]
            for parts in (relative.parts, relative.with_suffix("").parts):
                for start in range(len(parts)):
                    self._tails[plain_number("/".join(parts[start:]))].append(image)

    def __getitem__(self, cell: str) -> list[Path]:
        cell = unicodedata.normalize("NFC", cell)
        parts = [part for part in re.split(r"[/\\]", cell) if part not in ("", ".")]
        # A path from the machine that wrote the table may begin above the data's folder.
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        whole = next((self._whole[tail] for tail in tails if tail in self._whole), [])
        return self._tails.get(plain_number("/".join(parts)), whole)

    def hits(self, rows: Sequence[Row]) -> list[int]:
        """For each column, how many of its distinct values name an image."""
        width = max((len(row.cells) for row in rows), default=0)
        columns = ({row.cells[c] for row in rows if c < len(row.cells)} for c in range(width))
        return [sum(bool(self[cell]) for cell in cells) for cells in columns]


def _rows(text: str, delimiter: str, path: Path, limit: int | None = None) -> list[Row]:
    """The rows that are not empty, without spaces around their cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(Row(reader.line_num, cells))
            if len(rows) == limit:
                break
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    return rows


def _agreeing_widths(rows: Sequence[Row]) -> int:
    """How many rows have as many cells as the last, which the right delimiter makes the most."""
    return sum(len(row.cells) == len(rows[-1].cells) > 1 for row in rows)


def _header_and_body(rows: list[Row], column: int, index: _Index) -> tuple[list[str], list[Row]]:
    """The header is the row above the first image; any rows above it are a title."""
    start = next(n for n, row in enumerate(rows) if index[row.cells[column]])
    # A row about a file that is missing must not pass for the header.
    while start and re.search(r"\d|\.\w{3,4}$", rows[start - 1].cells[column]):
        start -= 1
    numbers = [str(c + 1) for c in range(len(rows[0].cells))]
    header = rows[start - 1].cells if start else numbers
    return header, [row for row in rows[start:] if row.cells != header]
