"""Turn a table's columns into features, a label and groups. did_it_help.py uses this."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from table_model import (
    MOST_LISTED,
    CellReader,
    category_of,
    cells_of,
    each,
    form_of,
    read_numbers,
    spellings_among,
    text_of,
)

KINDS = ["classes", "number"]
ORDERS = ["time", "independent"]  # what the user may say of the rows
FOLDS = 5  # of the cross-validation
LEAST_GROUPS = 3  # two to learn from, and one to test
LEAST_ROWS = 20
MOST_CLASSES = 20  # a numeric label with more values is a number to predict
MOST_CATEGORIES = 30  # of a text column; rarer ones are pooled
MOST_CODES = 5  # a text column with more different numbers than this is meant as numbers
MOST_WORDS = 5  # in a category's name, on average
LEAST_COUNTED = 20  # fewer different numbers in a sorted column are a feature, such as a year
LEAST_DIGITS = 7  # of an account number
EVEN_SPREAD = 0.24  # the least standard deviation of random digits, read as 0.1234567
LEAST_FULL_LENGTH = 0.75  # the share of account numbers that have lost no zero in front
MOST_CLASHES = 7  # where so many equal pairs are expected, one table in a thousand has none
STRETCHES = 10  # into which rows in time order are cut
MOST_APART = 50  # rows that are compared, since so many sensors or shops may take turns
BAND = 5  # rows whose numeric labels are so close that they count as one class
SLIGHT_LIKENESS = 0.05  # is let pass: sorting by a numeric label leaves some within its bands
FALSE_ALARMS = 0.005  # about the share of shuffled tables that may seem to be in order

OR_CLASSES = ". Or give --kind classes"
NUMBER = r"[-+\u2212($€£\s]*\d[\d.,'\s]*(?:e[-+]\d+)?[-)%$€£]?"  # as people write one
DATE = r"""(?ix)
    (?:\d{4}|\d\d?) [-/.] \d\d? [-/.] \d\d?(?:\d\d)? (?:[ T].*)?  # 2024-01-31, 31.01.2024 09:30
  | (?:19|20)\d\d [-/] (?:\d\d|Q\d)                               # 2024-01
  | (?:\w+,?\ )? (?:\d\d?[-. ]*)?                                 # 31 Jan 2024, January 31, 2024
    (?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]* [-., ]+ \d.*
  | (?:\d+\ days\ )? \d\d?:\d\d.*                                 # 09:30
"""


class Task(NamedTuple):
    """A table's usable rows: as the user knows them, and as numbers in which no name is left."""

    kind: str  # one of KINDS
    rows: pd.DataFrame  # as they were given
    labels: np.ndarray
    reader: CellReader  # turns such rows into X
    X: np.ndarray
    y: np.ndarray  # the labels, with classes numbered as they come
    strata: np.ndarray  # what the folds share out evenly: the classes, or nothing
    groups: np.ndarray | None  # the rows of one group are held out together

    @property
    def folds(self) -> int:
        return FOLDS if self.groups is None else min(FOLDS, len(set(self.groups)))


# ======== 1. The rows, the label and the groups ============================================


def task_of(
    table: pd.DataFrame,
    label: str,
    group: str | None,
    kind: str | None,
    drop: str | Iterable[str],
    keep: str | Iterable[str],
) -> Task:
    """Return what there is to learn from, and say what is left out."""
    if kind not in [None, *KINDS]:
        raise ValueError(f"kind must be one of {KINDS}; got {kind!r}")
    cells = cells_of(table).infer_objects()
    repeated = cells.columns[cells.columns.duplicated()]
    if len(repeated):
        raise ValueError(f"two columns are called {repeated[0]!r}: rename one")
    needed = find_columns([label, group], cells)
    label = needed[0]

    kind = kind or kind_of(cells[label])
    if kind == "number":  # "None" is then a gap, and not a class
        cells[label] = read_numbers(cells[label], OR_CLASSES)
    is_known = rows_that_have(needed, cells)
    cells = cells[is_known]

    offered = cells.drop(columns=needed + find_columns(drop, cells))
    X, reader = features_of(offered, find_columns(keep, cells))

    text = each(text_of, cells[label])
    if text.nunique() == 1:
        raise ValueError(f"{label!r} is the same in every row: name another label")
    labels = np.array(cells[label].tolist())
    if kind == "classes":
        check_class_sizes(text)
        y = strata = codes_of(text)
        if labels.dtype.kind not in "bif" or (labels % 1).any():  # scikit-learn refuses fractions
            labels = text.to_numpy()
    else:
        y = labels
        strata = np.zeros_like(y)
        if np.isclose(y[-1], y[:-1].sum(), atol=0):
            raise ValueError(f"row {cells.index[-1]} holds the total of {label!r}: delete it")

    groups = None
    if group is not None:
        groups = codes_of(each(text_of, cells[needed[1]]))
    task = Task(kind, table[is_known], labels, reader, X, y, strata, groups)
    if task.folds < LEAST_GROUPS:
        raise ValueError(
            f"{LEAST_GROUPS} groups are needed, two to learn from and one to test; got {task.folds}"
        )
    return task


def find_columns(wanted: str | Iterable[str | None], cells: pd.DataFrame) -> list[str]:
    """Return the table's own spelling of each name that is given."""
    if isinstance(wanted, str):
        wanted = [wanted]
    return [find_column(text_of(name), cells) for name in wanted if name is not None]


def find_column(name: str, cells: pd.DataFrame) -> str:
    matches = [name] if name in cells else spellings_among(cells).get(form_of(name), [])
    if len(matches) != 1:
        raise ValueError(
            f"there is no column {name!r}; the table has {list(cells)}. If those are not a "
            "file's column names, delete any title or 'sep=' line above them, or give --sep"
        )
    return matches[0]


def kind_of(labels: pd.Series) -> str:
    numbers = numbers_in(labels)
    if numbers is None:
        refuse_spoiled_numbers(each(category_of, labels), OR_CLASSES)
        return "classes"
    return "number" if numbers.nunique() > MOST_CLASSES else "classes"


def rows_that_have(needed: list[str], cells: pd.DataFrame) -> np.ndarray:
    """Tell which rows have neither a gap nor a blank text in the needed columns."""
    filled = cells[needed].astype(object).replace(r"^\s*$", None, regex=True)
    is_known = filled.notna().all(axis="columns").to_numpy()
    lost = cells[~is_known].dropna(how="all")  # an empty row is no loss
    if len(lost):
        print(
            f"Left out {len(lost):,} of the rows, first row {lost.index[0]}, "
            f"for a gap (nothing, NA or the like) in {needed}."
        )
    if is_known.sum() < LEAST_ROWS:
        raise ValueError(f"{LEAST_ROWS} rows with a label are needed; got {is_known.sum()}")
    return is_known


def check_class_sizes(text: pd.Series) -> None:
    sizes = text.value_counts()  # the largest first
    if sizes.iloc[0] < FOLDS or sizes.iloc[1] < 2:
        raise ValueError(
            f"the classes of {text.name!r} are too small: the largest two have {sizes.iloc[0]} "
            f"and {sizes.iloc[1]} rows, and need {FOLDS} and 2. Add rows, merge classes, or give "
            "--kind number if it is a number to predict"
        )
    rare = list(sizes.index[sizes < FOLDS])
    if rare:
        print(
            f"warning: classes of fewer than {FOLDS} rows, such as {rare[:MOST_LISTED]}, make the "
            "scores unsteady. Merge them, or delete their rows.",
            file=sys.stderr,
        )


# ======== 2. The features ==================================================================


def features_of(cells: pd.DataFrame, kept: list[str]) -> tuple[np.ndarray, CellReader]:
    """Return the usable columns as numbers, and a step that reads new rows in the same way."""
    features = {}
    categorical = []
    for name in cells:
        numbers = numbers_in(cells[name])
        feature = each(category_of, cells[name]) if numbers is None else numbers
        if feature.isna().all():
            print(f"Left out {name!r}: it holds only gaps, and 'None' counts as one.")
        if feature.nunique(dropna=False) == 1:  # it adds nothing to any distance
            continue
        doubt_of = doubt_of_text if numbers is None else doubt_of_numbers
        doubt = None if name in kept else doubt_of(feature)
        if doubt:
            print(f"Left out {name!r}: {doubt}. To use it as it is, name it with --keep.")
            continue
        if numbers is None:
            categorical.append(name)
            feature = codes_of(feature)  # as the reader will number them
        features[name] = np.asarray(feature)
    if not features:
        raise ValueError("no column is left to learn from: add one, or name one with --keep")
    columns = sorted(features, key=lambda name: features[name].tobytes())  # not by name or place
    X = np.column_stack([features[name] for name in columns])
    return X, CellReader(columns, categorical).fit(cells)


def numbers_in(column: pd.Series) -> pd.Series | None:
    """Return a column as floats, if it holds only numbers and gaps."""
    if column.dtype.name in ("category", "bool", "boolean"):
        return None
    try:
        return read_numbers(column)
    except ValueError:
        return None


def doubt_of_numbers(column: pd.Series) -> str | None:
    """Tell why numbers seem to name the rows: in a sorted table, they give the label away."""
    numbers = column.dropna()
    if (numbers % 1).any() or numbers.nunique() < LEAST_COUNTED:
        return None
    if numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing:
        return "its whole numbers rise or fall with the row. If it names subjects, it is the group"
    if column.name == "Unnamed: 0":
        return "it comes first and has no name, like the row numbers that pandas and R save"
    if numbers.is_unique and are_serial(numbers):
        return "its whole numbers differ in every row, like row numbers or account numbers"
    return None


def are_serial(numbers: pd.Series) -> bool:
    """Tell whether different whole numbers seem handed out: crowded, or long and random digits.

    Other long ones of one length may as well be prices, so they are only named.
    """
    pairs = len(numbers) ** 2 / 2
    if pairs / np.ptp(numbers) > MOST_CLASHES:  # at least so many measurements would clash
        return True
    digits = numbers.map("{:.0f}".format).str.len()
    length = max(digits.max(), LEAST_DIGITS)
    if np.mean(digits == length) < LEAST_FULL_LENGTH:
        return False
    if numbers.std() / 10.0**length > EVEN_SPREAD:
        return True
    print(f"Kept {numbers.name!r} as amounts. If it holds account numbers, name it with --drop.")
    return False


def doubt_of_text(column: pd.Series) -> str | None:
    """Tell why text does not seem to be categories."""
    text = column[column != ""]
    if text.drop_duplicates().str.fullmatch(DATE).mean() > 0.5:
        return "dates and times are not understood. Turn them into numbers, such as an age in days"
    refuse_spoiled_numbers(text, ". Or name it with --drop, or with --keep if it holds categories")
    is_varied = text.is_unique or text.nunique() > len(column) / 2
    is_wordy = text.nunique() > MOST_CATEGORIES and text.str.split().map(len).mean() > MOST_WORDS
    if is_varied or is_wordy:
        return (
            "it looks like names or free text, which are not understood. "
            "Turn any text that matters into categories or numbers, such as an embedding"
        )
    return None


def refuse_spoiled_numbers(text: pd.Series, other_remedy: str) -> None:
    """One stray cell, or a decimal comma, would turn a column of numbers into categories."""
    numbers = text[text.str.fullmatch(NUMBER)]
    if len(numbers) > (text != "").sum() / 2 and numbers.nunique() > MOST_CODES:
        read_numbers(text, other_remedy)


def codes_of(text: pd.Series) -> np.ndarray:
    """Number the values as they come, and warn of any that are spelled nearly alike.

    They are not merged: "Yes" and "yes" are one answer, but "AA" and "Aa" two genotypes.
    """
    codes, values = pd.factorize(text)
    alike = [same for same in spellings_among(values).values() if len(same) > 1]
    if alike:
        print(
            f"warning: in column {text.name!r}, the spellings {alike[:MOST_LISTED]} count as "
            "different values. If they mean the same, spell them alike.",
            file=sys.stderr,
        )
    return codes


# ======== 3. The order of the rows =========================================================


def ways_of(task: Task, order: str | None) -> dict[str, Task]:
    """Return the task under each way in which its rows are to be held out, by that way's name.

    A file cannot tell time order from a sorted column, so an unexplained order gets both ways.
    """
    if order not in [None, *ORDERS]:
        raise ValueError(f"order must be one of {ORDERS}; got {order!r}")
    if task.groups is not None:
        if order:
            raise ValueError("give a group or an order, not both: each says which rows to hold out")
        return {"whole groups": task}
    ways = {}
    if order != "time":
        ways["shuffled rows"] = task
    if order == "time" or (order is None and are_in_order(task)):
        ways["whole stretches"] = task._replace(groups=stretches_of(task.strata))
    return ways


def are_in_order(task: Task) -> bool:
    """Tell whether rows near each other in the table are more alike than their labels explain.

    Two rows are alike in a column if both lie above, or both below, what is usual for their labels.
    """
    features = pd.DataFrame(task.X, columns=task.reader.columns)
    for name in task.reader.categorical:  # numbered as they come, they would rise with the row
        features[name] = pd.util.hash_array(features[name].to_numpy())
    ranks = features.rank(pct=True)
    classes = task.y if task.kind == "classes" else stats.rankdata(task.y) // BAND
    unexplained = ranks - ranks.groupby(classes).transform("mean")

    for apart in range(1, MOST_APART + 1):
        likeness = unexplained * unexplained.shift(apart)
        excess = likeness.sum() - SLIGHT_LIKENESS
        standard_error = (likeness**2).sum() ** 0.5
        # The columns and distances share the false alarms. Near rows tell most, so they get most.
        chance = FALSE_ALARMS / (ranks.shape[1] * apart**2)
        if any(excess > stats.norm.isf(chance) * standard_error):
            return True
    return False


def stretches_of(strata: np.ndarray) -> np.ndarray:
    """Cut each class's rows into stretches. Its runs stay whole, unless they are too few."""
    rows = pd.Series(strata).groupby(strata)
    equal = STRETCHES * rows.cumcount() // rows.transform("size")
    runs = np.cumsum(np.diff(strata, prepend=0) != 0)
    whole = equal.groupby(runs).transform("first")
    return np.where(whole.groupby(strata).transform("nunique") < LEAST_GROUPS, equal, whole)
