"""Classification data whose labels are in tables: Kaggle's, and Hugging Face's `metadata.csv`."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from sat_ext.data.class_folders import said_to_be_classes
from sat_ext.data.classes import label_names, sort_names
from sat_ext.data.division import ROLES
from sat_ext.data.listing import image_files, role_of, says_only_images
from sat_ext.data.notices import notice
from sat_ext.data.on_disk import Example, Layout, open_files
from sat_ext.data.splits import Splits
from sat_ext.data.strays import one_spelling, strays
from sat_ext.data.tables import Table, find_column, plain_number, read_table, role_of_file
from sat_ext.records.data_options import DataOptions

_LABEL_HEADERS = {"label", "labels", "class", "category", "target"}
_NO_LABEL = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null"}


def read_tables(
    root: Path, paths: Sequence[Path], options: DataOptions, *, chosen: bool = False
) -> Splits | None:
    """The images below `root` as these tables label them, or None if the labels are not in them.

    Unless the user has `chosen` the tables, class folders come first.
    """
    if options.label_column == "folder" or not (paths or options.label_column):
        return None
    images = image_files(root)
    folders = {image: name for image in images if (name := _class_folder(image, root))}
    if not (chosen or options.label_column) and len(set(folders.values())) > 1:
        if not said_to_be_classes(sorted(set(folders.values())), options):
            _require_agreement(root, paths, images, folders)
        return None

    found = (read_table(path, root, images, options.image_column) for path in paths)
    tables = [table for table in found if table and _other_columns(table)]
    if layout := _layout(root, _label_columns(tables, options), options):
        return open_files(root, layout, options)
    if options.label_column:
        raise ValueError(
            f"{root}: no CSV table has a column {options.label_column!r} for the images here; "
            "for class folders, set label_column to folder"
        )
    return None


def _label_columns(tables: list[Table], options: DataOptions) -> list[tuple[Table, int]]:
    """The tables that have labels, each with the column that holds them."""
    columns = [(t, _label_column(t, options)) for t in tables if t.role != "test"]
    # The table of a competition's test images may have every column but that of the labels.
    headers = {table.header[column].casefold() for table, column in columns}
    for table in (t for t in tables if t.role == "test"):
        shared = [c for c in _other_columns(table) if table.header[c].casefold() in headers]
        if shared or not headers:
            columns.append((table, shared[0] if shared else _label_column(table, options)))
    return columns


def _layout(root: Path, columns: list[tuple[Table, int]], options: DataOptions) -> Layout | None:
    entries: dict[Path, tuple[str, str, str]] = {}
    for table, column in columns:
        for image, label, role, place in _entries(table, column, root):
            if entries.setdefault(image, (label, role, place))[:2] != (label, role):
                raise ValueError(
                    f"{place}: {image.name} has another label or split in {entries[image][2]}. An "
                    "image takes one label; to use only one table, give its path as the data"
                )
    if not entries:
        return None

    spelling = one_spelling([label for label, _, _ in entries.values()])
    placed = [(spelling[label], place) for label, _, place in entries.values()]
    _require_classes(placed, {table.header[column] for table, column in columns}, options)
    names = sort_names(spelling.values())
    if len(names) == 1 and options.classes is None:
        raise ValueError(f"{columns[0][0].path}: every image has the same label, {names[0]}")
    class_names, labels = label_names(names, options, folders=False)
    parts: dict[str, list[Example]] = {}
    for image, (label, role, _) in sorted(entries.items()):
        parts.setdefault(role, []).append(Example(image, labels[spelling[label]]))
    where = (f"{t.header[c]!r} of {t.path.relative_to(root).as_posix()}" for t, c in columns)
    kind = f"labels in column {' and '.join(where)}"
    return Layout(kind, parts, class_names, also_read=[table.path for table, _ in columns])


def _require_classes(
    placed: list[tuple[str, str]], headers: set[str], options: DataOptions
) -> None:
    """Refuse a stray among these labels, each with its place, unless something vouches for it."""
    labels, places = [label for label, _ in placed], dict(reversed(placed))
    texts = [label for label in labels if not label.isdecimal()]
    doubts = strays(labels, headers)
    if 0 < len(texts) <= len(labels) / 10:
        doubts = iter([(texts[0], "is not a class number, as the others are")])
    known = options.classes if isinstance(options.classes, tuple) else ()
    for label, doubt in (pair for pair in doubts if pair[0] not in known):
        text = f"{places[label]}: the label {label!r} {doubt}"
        if options.label_column is None:
            raise ValueError(f"{text}; correct it or, if it is a class, set label_column")
        notice(f"{text}; it was kept as a class")
        return


def _class_folder(image: Path, root: Path) -> str | None:
    folders = image.relative_to(root).parts[:-1]
    return next((f for f in folders if not role_of(f) and not says_only_images(f)), None)


def _require_agreement(
    root: Path, paths: Sequence[Path], images: Sequence[Path], folders: dict[Path, str]
) -> None:
    """Refuse to go by folders where a table sorts the same images into other classes."""
    for path in paths:
        try:
            table = read_table(path, root, images, None)
        except ValueError:  # Beside class folders it may be anything. It is noted as left out.
            continue
        if table is None:
            continue
        pairs = zip(table.rows, table.images, strict=True)
        rows = [(row.cells, folders.get(files[0])) for row, files in pairs if len(files) == 1]
        count = len({folder for _, folder in rows})
        rivals, agrees = [], False
        for column in _other_columns(table):
            values = len({cells[column] for cells, _ in rows})
            combinations = len({(cells[column], folder) for cells, folder in rows})
            agrees |= 1 < values == count == combinations
            rivals += [table.header[column]] * (1 < values <= len(rows) / 2)
        if rivals and not agrees:
            raise ValueError(
                f"{root}: the labels could be the folders' names, or in {path.name}; set "
                f"label_column to folder, or to one of {rivals}"
            )


def _split_column(table: Table) -> int | None:
    for column, name in enumerate(table.header):
        values = {row.cells[column] for row in table.rows}
        if name.casefold() == "split" or all(value.casefold() in ROLES for value in values):
            return column
    return None


def _other_columns(table: Table) -> list[int]:
    """The named columns that hold something, other than the images and their splits."""
    taken = table.image_column, _split_column(table)
    return [
        column
        for column, name in enumerate(table.header)
        if name and column not in taken and any(row.cells[column] for row in table.rows)
    ]


def _label_column(table: Table, options: DataOptions) -> int:
    if options.label_column is not None:
        return find_column(table.path, table.header, options.label_column)
    columns = _other_columns(table)
    columns = [c for c in columns if table.header[c].casefold() in _LABEL_HEADERS] or columns
    values = {row.cells[columns[0]] for row in table.rows}
    names = [table.header[column] for column in _other_columns(table)]
    # Captions differ for every image, and so does whatever else is no class.
    if len(columns) > 1 or (len(values) == len(table.rows) > 10):
        raise ValueError(
            f"{table.path}: cannot tell which column holds classes; set label_column to one of "
            f"{names}"
        )
    return columns[0]


def _entries(table: Table, column: int, root: Path) -> Iterator[tuple[Path, str, str, str]]:
    """Each labelled row's image, label and split, and its place for an error to name."""
    split, blank = _split_column(table), []
    for (line, cells), files in zip(table.rows, table.images, strict=True):
        place, name = f"{table.path}, line {line}", cells[table.image_column]
        label = _plain_label(cells[column])
        if label.casefold() in _NO_LABEL:
            blank.append(line)
            continue
        if len(files) != 1:
            meant = f"could be {files[0]} or {files[1]}" if files else f"is no image below {root}"
            raise ValueError(f"{place}: {name!r} {meant}")
        if re.fullmatch(r"-?\d*[.,]\d+|\d+(\s+\d+)+|\[.*\]", label):
            raise ValueError(f"{place}: the label {label!r} is not one class")
        role = table.role or role_of_file(files[0], root) or "train"
        if split is not None and (role := role_of(cells[split]) or "") == "":
            raise ValueError(f"{place}: the split {cells[split]!r} is not train, val or test")
        yield files[0], label, role, place
    if blank:
        notice(f"left out {len(blank)} rows of {table.path} without a label, as line {blank[0]}")


def _plain_label(cell: str) -> str:
    label = unicodedata.normalize("NFKC", cell)
    if re.fullmatch(r"\d(\.\d+)?[eE]\+\d\d", label):  # NumPy's savetxt writes numbers so.
        label = str(float(label))
    return plain_number(label)
