"""CSV as labs and spreadsheets save it: any usual separator, decimal commas, title rows and blank rows."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plannable.runtime.errors import PlannableError, require

DELIMITERS = ",;\t|"
SAMPLED_LINES = 200
NUMBER = r"(?i)^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$"
NUMBER_LIKE = re.compile(r"[-+−(]?\W?\d[\d.,'’ \xa0\u202f]*([eE][-+]?\d+)?\s?[%)]?|[-+]?[.,]\d+")
DOTTED = re.compile(r"\d+\.(\d\d?|\d{4,})\.\d+(\W+\d.*)?|\d+(\.\d+){3}")  # a date, a version or an address
MAYBE_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"
NO_VALUE = ["", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"]


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    rows: list[list[str]]  # the first few below it


def read_batches(path: Path, faults: dict[str, PlannableError]) -> Iterator[Any]:
    """Arrow batches in which a column holds floats or text. Blank rows are left out.

    A column that cannot be read as numbers is entered in `faults`, since that matters only if it is used.
    """
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    header = _find_header(path)
    named = {str(i): name for i, name in enumerate(header.names) if name}
    repeated = {name for name in named.values() if header.names.count(name) > 1}
    require(not repeated, f"{path} has more than one column named {sorted(repeated)}.")
    ragged: list[str] = []

    def on_ragged(row: Any) -> str:
        if row.text.strip(header.delimiter + ' \t"'):
            ragged.append(f"the row '{row.text:.80}' has {row.actual_columns} cells, not {row.expected_columns}")
        return "skip"

    numbers = {key: _Numbers(path, name, header) for key, name in named.items() if _is_numeric(header, int(key))}

    def parsed(key: str, cells: Any) -> Any:
        try:
            return numbers[key](cells) if key in numbers else cells
        except PlannableError as fault:
            faults.setdefault(named[key], fault)
            return pa.nulls(len(cells), pa.float64())

    reader = pyarrow.csv.open_csv(
        path,
        pyarrow.csv.ReadOptions(skip_rows=header.line + 1, column_names=list(map(str, range(len(header.names))))),
        pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True, invalid_row_handler=on_ragged),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(named, pa.string()), include_columns=list(named)),
    )
    for batch in reader:
        cells = {key: pc.utf8_trim_whitespace(batch[key]) for key in named}
        filled = pc.greater(pc.max_element_wise(*map(pc.binary_length, cells.values())), 0)
        columns = {key: column.filter(filled) for key, column in cells.items()}
        yield pa.record_batch({named[key]: parsed(key, x) for key, x in columns.items()})
    for key, column in numbers.items():
        try:
            column.check_marks()
        except PlannableError as fault:
            faults.setdefault(named[key], fault)
    require(
        not ragged, f"{path}: {ragged[:1] and ragged[0]}. Quote cells that hold '{header.delimiter}', or mend the row."
    )


def _find_header(path: Path) -> _Header:
    """Give the first of the widest rows of names that a row with numbers follows, under any separator."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = list(itertools.islice(file, SAMPLED_LINES))
    except UnicodeDecodeError:
        raise PlannableError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    found = []
    for delimiter in DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter)
        split = [(reader.line_num - 1, [cell.strip() for cell in cells]) for cells in reader]
        rows = [(line, cells) for line, cells in split if any(cells)]
        for (_, above), (line, names), (_, below) in zip([(0, []), *rows], rows, rows[1:], strict=False):
            names = above if _holds_units(names, above) else names
            wording = [name for name in names if name]
            is_data = len(below) == len(names) and any(map(NUMBER_LIKE.fullmatch, below))
            if len(wording) > 1 and is_data and not any(map(NUMBER_LIKE.fullmatch, wording)):
                body = [cells for number, cells in rows if number > line and len(cells) == len(names)]
                found.append(_Header(line, delimiter, names, body))
    require(
        found, f"{path} has no row of column names followed by a row of numbers in its first {SAMPLED_LINES} lines."
    )
    widest = max(sum(map(bool, header.names)) for header in found)
    return next(header for header in found if sum(map(bool, header.names)) == widest)


def _holds_units(row: list[str], above: list[str]) -> bool:
    """Units repeat, are left out or stand in brackets, whereas the names above them are all there and differ."""
    has_names = len(row) == len(set(above)) == len(above) and all(above) and not any(map(NUMBER_LIKE.fullmatch, row))
    return has_names and (len(set(row)) < len(row) or any(cell[:1] in ("", "-", "[", "(") for cell in row))


def _is_numeric(header: _Header, position: int) -> bool:
    cells = [row[position] for row in header.rows if row[position].lower() not in NO_VALUE]
    numeric = sum(
        bool(NUMBER_LIKE.fullmatch(cell) and not DOTTED.fullmatch(cell)) or cell.lower() in ("true", "false")
        for cell in cells
    )
    return 2 * numeric >= len(cells)


class _Numbers:
    """Reads one column, and remembers which marks it has met, since "1,234" can mean two things."""

    def __init__(self, path: Path, name: str, header: _Header) -> None:
        self._where, self._delimiter = f"{path}: the column '{name}'", header.delimiter
        self._point = self._comma = None
        self._is_decimal = False  # whether some comma cannot have separated thousands

    def __call__(self, cells: Any) -> Any:
        import pyarrow as pa
        import pyarrow.compute as pc

        if self._point is not None:  # the usual case, in which a comma would be refused anyway
            with suppress(pa.ArrowInvalid):
                return cells.cast(pa.float64())
        commas = cells.filter(pc.match_substring(cells, ","))
        if self._point is None and len(points := cells.filter(pc.match_substring(cells, "."))):
            self._point = points[0].as_py()
        if len(commas):
            self._comma = self._comma or commas[0].as_py()
            self._is_decimal |= not pc.all(pc.match_substring_regex(commas, MAYBE_THOUSANDS)).as_py()
        plain = pc.replace_substring(cells, ",", ".") if len(commas) else cells
        try:
            return plain.cast(pa.float64())
        except pa.ArrowInvalid:
            plain = pc.utf8_lower(plain)
        for spelling, meaning in (("−", "-"), ("true", "1"), ("false", "0")):
            plain = pc.replace_substring(plain, spelling, meaning)
        absent = pc.is_in(plain, pa.array([*NO_VALUE, "inf", "-inf"]))
        odd = cells.filter(pc.invert(pc.or_(absent, pc.match_substring_regex(plain, NUMBER))))
        require(not len(odd), f"{self._where} holds '{odd[0] if len(odd) else ''}', which is not a plain number.")
        return pc.if_else(absent, "nan", plain).cast(pa.float64())

    def check_marks(self) -> None:
        if self._comma:
            require(
                self._point is None,
                f"{self._where} holds both '{self._comma}' and '{self._point}'. Save it without thousands separators.",
            )
            require(
                self._is_decimal or self._delimiter == ";",
                f"{self._where} holds '{self._comma}', whose comma may mark decimals or thousands. Use points.",
            )
