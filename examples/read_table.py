"""Read a CSV file as people save it, or say what to change. did_it_help.py uses this."""

import csv
import io
import re
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import pandas as pd
from pandas.io.common import get_handle

# The words that pandas takes for a gap, less "None", which often names a class.
GAPS = ["", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null"]
GAPS += ["NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"]
FIRST_ROW = 2  # a spreadsheet's number for the row below the header
SEPARATORS = "\t;|,"  # the comma last, since names and numbers hold it too
ESCAPED_SEPARATORS = {r"\t": "\t", r"\;": ";", r"\|": "|", r"\,": ","}
SAMPLED_ROWS = 20  # to find the separator
WHOLE_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.0+)?"  # with no zero in front
GROUPING = "[. \u00a0\u202f]"  # a point, or a space of some width, between thousands
COMMA_NUMBER = rf"[-+]?(?:\d+|[1-9]\d?\d?(?:{GROUPING}\d\d\d)+)(?:,\d+)?(?:[eE][-+]?\d+)?"
THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"  # 1,234 may be either
ADVICE = (
    "The first line must name the columns: delete any title or 'sep=' line above it, and any "
    "blank one. Give the separator with --sep, and put quotes around any cell that holds it"
)


def read_table(
    path: str | Path,
    sep: str | None = None,
    encoding: str | None = None,
    codes_among: Callable[[pd.DataFrame], list[str]] = lambda cells: [],
) -> pd.DataFrame:
    """Return the file's rows, under their own names or numbered as in a spreadsheet.

    By default the text is UTF-8, and the first lines give the separator. `codes_among` is shown
    the table as text, and names the columns in which 007 and 250.10 must stay as they are.
    """
    try:
        with get_handle(path, "r", encoding=encoding or "utf-8-sig", compression="infer") as file:
            text = file.handle.read()
        sep = separator_of(text) if sep is None else ESCAPED_SEPARATORS.get(sep, sep)
        cells = pd.read_csv(
            io.StringIO(text, newline=""),
            sep=sep,
            engine="python",
            skipinitialspace=True,
            keep_default_na=False,
            na_values=GAPS,
            dtype="string",
            dtype_backend="numpy_nullable",  # so that cells 0, 1, 2... never make a RangeIndex
        )
    except (UnicodeError, LookupError) as problem:
        raise ValueError(
            f"{path} cannot be read as {encoding or 'UTF-8'} ({problem}). Save it as UTF-8, or "
            "give its encoding, such as --encoding cp1252 or --encoding utf-16"
        ) from None
    except re.error:
        raise ValueError(
            f"--sep {sep!r} is read as a regular expression: write {re.escape(str(sep))}"
        ) from None
    except (csv.Error, pd.errors.ParserError, pd.errors.EmptyDataError) as problem:
        raise ValueError(f"{path} is empty, or is not a table ({problem}). {ADVICE}") from None
    if sep is not None and len(sep) > 1 and '"' in text:
        raise ValueError(f"--sep {sep!r} cannot be used on a file with quotes: give one character")

    cells = aligned(cells, path).astype("string")
    if sep != "," and any(shows_decimal_comma(column) for _, column in cells.items()):
        cells = cells.apply(with_decimal_points)
    codes = codes_among(cells)
    return cells.apply(lambda column: typed(column, holds_codes=column.name in codes))


def separator_of(text: str) -> str | None:
    """Return the first separator that splits the header and most rows. None lets pandas guess."""
    for separator in SEPARATORS:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        is_split = [len(row) > 1 for row in islice(filter(None, rows), SAMPLED_ROWS)]
        if sum(is_split) > len(is_split) / 2 and is_split[0]:
            return separator
    return None


def aligned(table: pd.DataFrame, path: str | Path) -> pd.DataFrame:
    """Return the table with each cell under its own name, and with its rows' names or numbers."""
    # If the rows are longer than the header, pandas has made their first cells the index.
    if isinstance(table.index, pd.RangeIndex) or table.empty:
        return numbered(table)
    surplus = table.index.nlevels
    is_empty = table.iloc[:, -surplus:].isna().to_numpy()
    if is_empty.all():  # each row ends in a separator
        print("warning: ignored the separator that ends each row but the header.", file=sys.stderr)
        cells = table.reset_index(allow_duplicates=True).iloc[:, :-surplus]
        return numbered(cells.set_axis(table.columns, axis="columns"))
    if surplus == 1 and table.index.is_unique and is_empty.mean() < 0.5:  # R's row names
        return table
    raise ValueError(
        f"the first line of {path}, {list(table.columns)}, has fewer cells than the next. "
        f"{ADVICE}. From R, save with write.csv"
    )


def numbered(table: pd.DataFrame) -> pd.DataFrame:
    return table.set_axis(range(FIRST_ROW, FIRST_ROW + len(table)))


def shows_decimal_comma(column: pd.Series) -> bool:
    text = column.dropna().str.strip()
    numbers = text[text.str.fullmatch(COMMA_NUMBER)]
    is_proof = numbers.str.contains(",") & ~numbers.str.fullmatch(THOUSANDS)
    return len(numbers) > len(text) / 2 and is_proof.any()


def with_decimal_points(column: pd.Series) -> pd.Series:
    """Write 1.234,5 as 1234.5, unless the column shows that its points are decimal points."""
    text = column.str.strip()
    is_number = text.str.fullmatch(COMMA_NUMBER).fillna(False)
    if pd.to_numeric(text[~is_number], errors="coerce").notna().any():
        return column
    return column.mask(is_number, text.str.replace(GROUPING, "", regex=True).str.replace(",", "."))


def typed(column: pd.Series, holds_codes: bool) -> pd.Series:
    """Return a column of text as booleans or as numbers, if all of its cells are such."""
    text = column.dropna()
    if len(text) and text.str.fullmatch("true|false", case=False).all():
        return column.str.lower() == "true"
    if holds_codes and not text.str.strip().str.fullmatch(WHOLE_NUMBER).all():
        return column
    try:
        return pd.to_numeric(column, dtype_backend="numpy_nullable")
    except ValueError:
        return column
