"""Read a CSV file as people save it, or say what to change. did_it_help.py uses this."""

import csv
import fileinput
import io
import re
import sys
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import pandas as pd

# The words that pandas takes for a gap, but for "None", which may name a class.
GAPS = (
    "|NA|N/A|n/a|<NA>|#NA|#N/A|#N/A N/A|NULL|null|NaN|-NaN|nan|-nan|1.#IND|-1.#IND|1.#QNAN|-1.#QNAN"
)
FIRST_ROW = 2  # a spreadsheet's number for the row below the header
SEPARATORS = "\x1f\t;|,"  # the comma last, since names and numbers hold it too
SAMPLED_ROWS = 20  # to find the separator
WHOLE_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.0+)?"  # with no zero in front
GROUPING = "[. \u00a0\u202f]"  # a point, or a space of some width, between thousands
COMMA_NUMBER = rf"[-+]?(?:\d+|[1-9]\d?\d?(?:{GROUPING}\d\d\d)+)(?:,\d+)?(?:[eE][-+]?\d+)?"
THOUSANDS = r"[-+]?[1-9]\d?\d?,\d\d\d"  # 1,234 may be either
DECIMAL_COMMA = rf"(?=.*,)(?!{THOUSANDS}$){COMMA_NUMBER}"  # a number whose comma leaves no doubt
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
        with fileinput.hook_compressed(path, "r", encoding=encoding or "utf-8-sig") as file:
            text = file.read()
        sep = separator_of(text) if sep is None else sep.replace(r"\t", "\t")
        cells = pd.read_csv(
            io.StringIO(text, newline=""),
            sep=sep,
            engine="python",
            skipinitialspace=True,
            keep_default_na=False,
            na_values=GAPS.split("|"),
            dtype="string[python]",  # pyarrow's strings take other patterns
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
    except (ValueError, csv.Error) as problem:
        raise ValueError(f"{path} is empty, or is not a table ({problem}). {ADVICE}") from None
    if sep and len(sep) > 1 and '"' in text:
        raise ValueError(f"--sep {sep!r} cannot be used on a file with quotes: give one character")

    cells = aligned(cells, path).astype("string[python]")
    cells = cells.apply(lambda column: column.str.strip("\0").str.strip())  # NULs and spaces pad
    if sep != ",":
        cells = read_decimal_commas(cells)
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
    if not isinstance(table.index, pd.RangeIndex) and len(table):
        surplus = table.index.nlevels
        is_empty = table.iloc[:, -surplus:].isna().to_numpy()
        if surplus == 1 and table.index.is_unique and is_empty.mean() < 0.5:  # R's row names
            return table
        if not is_empty.all():
            raise ValueError(
                f"the first line of {path}, {list(table)}, has fewer cells than the next. "
                f"{ADVICE}. From R, save with write.csv"
            )
        print("warning: ignored the separator that ends each row but the header.", file=sys.stderr)
        cells = table.reset_index(allow_duplicates=True).iloc[:, :-surplus]
        table = cells.set_axis(table.columns, axis="columns")
    return table.set_axis(range(FIRST_ROW, FIRST_ROW + len(table)))


def read_decimal_commas(cells: pd.DataFrame) -> pd.DataFrame:
    """Rewrite the numbers if one such as 70,5 shows a decimal comma. If none does, name doubts."""
    rewritten = cells.apply(with_decimal_points)
    if any(shows_decimal_comma(cells[name]) for name in cells):
        return rewritten
    doubtful = list(cells.columns[(rewritten != cells).any()])
    if doubtful:
        warnings.warn(
            f"in {doubtful}, numbers such as 5.400 may hold decimals or thousands, and no cell "
            "shows which. Points were read as decimal points. If the file has decimal commas, "
            "write one of its numbers with one, such as 70,0",
            stacklevel=3,
        )
    return cells


def shows_decimal_comma(column: pd.Series) -> bool:
    is_number = column.str.fullmatch(COMMA_NUMBER)
    return column.str.fullmatch(DECIMAL_COMMA).any() and is_number.mean() > 0.5


def with_decimal_points(column: pd.Series) -> pd.Series:
    """Write 1.234,5 as 1234.5, unless the column shows that its points are decimal points."""
    is_number = column.str.fullmatch(COMMA_NUMBER, na=False)
    if pd.to_numeric(column[~is_number], errors="coerce").notna().any():
        return column
    plain = column.str.replace(GROUPING, "", regex=True).str.replace(",", ".")
    return column.mask(is_number, plain)


def typed(column: pd.Series, holds_codes: bool) -> pd.Series:
    """Return a column of text as booleans or as numbers, if all of its cells are such."""
    text = column.dropna()
    if len(text) and text.str.fullmatch("true|false", case=False).all():
        return column.str.lower() == "true"
    if holds_codes and not text.str.fullmatch(WHOLE_NUMBER).all():
        return column
    try:
        return pd.to_numeric(column, dtype_backend="numpy_nullable")
    except ValueError:
        return column
