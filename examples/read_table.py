"""Read a CSV file as people save it, or say what to change. did_it_help.py uses this."""

import csv
import re
import sys
from pathlib import Path

import pandas as pd

# The words that pandas takes for a gap, less "None", which often names a class.
GAPS = ["", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null"]
GAPS += ["NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"]
FIRST_ROW = 2  # a spreadsheet's number for the row below the header
ADVICE = (
    "The first line must name the columns: delete any title or 'sep=' line above it, and any "
    "blank one. Give the separator with --sep, and put quotes around any cell that holds it"
)


def read_table(
    path: str | Path, sep: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """Return the file's rows, under their own names or numbered as in a spreadsheet.

    By default the text is UTF-8, and pandas takes the separator from the first line.
    """
    try:
        table = pd.read_csv(
            path,
            sep=sep,
            engine="python",
            encoding=encoding or "utf-8-sig",
            skipinitialspace=True,
            keep_default_na=False,
            na_values=GAPS,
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
