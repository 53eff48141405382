"""The text of a track file: its separator, its header and its numbers."""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

# What a header may call each column, in lower case and without punctuation or a unit.
_HEADINGS = {
    "frame": r"(frame|time|step|timestep|timestamp|t)(id|no|nr|num|number|index|idx)?",
    "pedestrian": r"(ped|pedestrian|person|agent|walker|track|object|)(id|no|nr|num|number)?",
    "x": r"(pos|position|world)?x(pos|position|coord|coordinate)?",
    "y": r"(pos|position|world)?y(pos|position|coord|coordinate)?",
}
_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048, "px": math.nan}
_SPELT = {"metre": "m", "centimetre": "cm", "millimetre": "mm", "feet": "ft", "pixel": "px"}
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*")  # but not a spreadsheet's #DIV/0!
_LAYOUT = "frame, pedestrian, x, y"


class Rows(NamedTuple):
    """The data lines of a file.

    Attributes:
        path: The file.
        line: Each row's line number, (N,).
        values: Frame, pedestrian, x and y, (N, 4).
        named: Whether a header vouches for the order of the columns.
        unit: The metres in a unit of x and y, if the header says. NaN stands for pixels.
    """

    path: Path
    line: np.ndarray
    values: np.ndarray
    named: bool
    unit: float | None

    def refuse(self, row: int | np.integer, cause: str) -> ValueError:
        """Make the error for a fault that shows in one row."""
        return ValueError(f"{self.path} line {self.line[row]}: {cause}")


def _split(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line
    (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    cells = [cell.strip().strip("'") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _first_row(path: Path, lines: list[str]) -> tuple[int, str]:
    """Return the index of the first line of data, and its separator."""
    for index, line in enumerate(lines):
        # Commas come last, because they may be decimal marks.
        splits = {mark: _split(_COMMENT.sub("", line), mark) for mark in ";|\t ,"}
        for mark, cells in splits.items():
            numbers = [cell for cell in cells if _NUMBER.fullmatch(cell) and cell[-1] != ","]
            # A first row that has lost values must not pass for a title.
            damaged = len(numbers) == 2 and len(cells) in (2, 4)
            if len(numbers) >= 3 or damaged:
                return index, mark
    raise ValueError(f"{path} has no line of four numbers: {_LAYOUT}")


def _heading(cell: str) -> tuple[str | None, float | None]:
    """Return the column that a header's cell names, and its unit of length."""
    words = re.findall("[a-z]+", cell.lower().replace("meter", "metre"))
    last = words[-1] if len(words) > 1 else ""
    unit = _METRES.get(_SPELT.get(last.removesuffix("s"), last))
    stem = "".join(words[:-1] if unit or last in ("s", "ms") else words)
    found = (name for name, pattern in _HEADINGS.items() if stem and re.fullmatch(pattern, stem))
    return next(found, None), unit


def _header(
    path: Path, above: list[str], separator: str
) -> tuple[list[int], int, float | None] | None:
    """Return where the four columns are, how many there are in all, and the unit."""
    for number, line in reversed(list(enumerate(above, 1))):
        text = line.lstrip("#% ")
        # A unit in brackets belongs to the word before it.
        cells = _split(re.sub(r" +(?=[(\[])", "", text), separator)
        names, units = zip(*map(_heading, cells or [""]), strict=True)
        if all(names.count(name) == 1 for name in _HEADINGS):
            columns = [names.index(name) for name in _HEADINGS]
            if str(units[columns[2]]) != str(units[columns[3]]):
                raise ValueError(f"{path} line {number}: x and y must have the same unit")
            return columns, len(cells), units[columns[2]]
        if len(cells) >= 4 and len(set(names) - {None}) >= 2 and not line.startswith("#"):
            raise ValueError(
                f"{path} line {number}: the header must name each of {_LAYOUT} once, got {text!r}"
            )
    return None


def _number(cell: str, decimal: str) -> float:
    """Read a number, whose thousands may be grouped. Returns NaN for anything else."""
    group = "," if decimal == "." else "."
    cell = cell.replace("−", "-")
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{decimal}]\d*)?", cell):
        cell = cell.replace(group, "")
    try:
        return math.nan if group in cell else float(cell.replace(decimal, "."))
    except ValueError:
        return math.nan


def read_rows(path: Path) -> Rows:
    """Read the lines of frame, pedestrian, x and y, as people and spreadsheets save them."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeError as error:
        raise ValueError(f"{path} is not text in UTF-8; save it as that ({error})") from None
    first, separator = _first_row(path, lines)
    header = _header(path, lines[:first], separator)
    columns, width, unit = header or (range(4), 4, None)
    table = {}
    for number, line in enumerate(lines[first:], first + 1):
        # Tabs and spaces mix freely, unless a header lets other columns hold text or be empty.
        mark = " " if separator == "\t" and width == 4 else separator
        if not (cells := _split(_COMMENT.sub("", line), mark)):
            continue
        if not max(columns) < len(cells) <= width:
            cause = "is truncated" if len(cells) < width else "needs a header to name its columns"
            raise ValueError(
                f"{path} line {number}: expected {width} values, with {_LAYOUT}, but got "
                f"{len(cells)} in {line.strip()!r}. The line is damaged, or the file {cause}"
            )
        table[number] = [cells[column] for column in columns]
    positions = "".join(x + y for _, _, x, y in table.values())
    decimal = "," if positions.count(",") > positions.count(".") else "."
    values = np.array([[_number(cell, decimal) for cell in cells] for cells in table.values()])
    labels = [cells[1] for cells in table.values()]
    if np.isnan(values[:, 1]).all() and all(labels):
        values[:, 1] = np.unique(labels, return_inverse=True)[1]
    rows = Rows(path, np.array(list(table)), values, header is not None, unit)
    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        cell = table[rows.line[row]][column]
        raise rows.refuse(row, f"{list(_HEADINGS)[column]} must be a finite number, got {cell!r}")
    return rows
