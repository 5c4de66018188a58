"""The steps of the model that did_it_help.py saves: read the cells, apply a metric, and vote.

The saved file holds this code, so that it loads alone. Import no file of the project here.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from pkgutil import resolve_name
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.neighbors import KNeighborsClassifier

NOTHING = "no learning"
REGRESSION = "ldmlt.fit_regression"
GAP = r"^(nan|None|<NA>|NaT)$"  # as Python prints one
GAP_WORD = r"^(nan|none|null|n/?a)$"  # as people write one
WITH_THOUSANDS = r"[-+]?[1-9]\d?\d?(?:,\d\d\d)+(?:\.\d+)?"  # such as 1,234 or 1,234.5
COMMAS_PART_THOUSANDS = r"\d\.\d|,\d\d\d,"  # a decimal point shows that, or a second comma
TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
LEAST_UNKNOWN = 20  # fewer unknown cells may be new categories, even if they fill their column
TIE_BREAK = 1e-9  # of a vote: above rounding, and below any true lead
MOST_LISTED = 5  # in a message

Form = str | Decimal


# ======== 1. What a cell says ==============================================================


def text_of(cell: Any) -> str:
    return normalize("NFC", str(cell).strip())  # an accent can be stored in two ways


def category_of(cell: Any) -> str:
    """Return a cell's text, which is empty for every gap."""
    text = re.sub(GAP, "", text_of(cell))
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)  # beside a gap, pandas reads 2 as 2.0


def form_of(cell: Any) -> Form:
    """Return what all the spellings of a value have in common: a number, or a plain word."""
    text = normalize("NFKC", category_of(cell)).casefold().rstrip(".")
    word = re.sub(GAP_WORD, "", text)
    with suppress(ArithmeticError):  # if it is no number
        return Decimal(TRUTHS.get(word, word)).normalize()
    return word


def each(read: Callable[[Any], Any], column: pd.Series) -> pd.Series:
    """Read each cell. The result holds Python's own strings: pyarrow's take other patterns."""
    return column.astype(object).map(read).astype(object)


def spellings_among(values: Iterable[str]) -> dict[Form, list[str]]:
    """Group different values by their form."""
    spellings: dict[Form, list[str]] = {}
    for value in values:
        spellings.setdefault(form_of(value), []).append(value)
    return spellings


# ======== 2. What a column says ============================================================


def cells_of(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table under tidy column names."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"pass a pandas DataFrame (polars has to_pandas()); got {type(table)}")
    return table.rename(columns=text_of)


def read_numbers(column: pd.Series, other_remedy: str = "", has_commas: bool = False) -> pd.Series:
    """Return floats, or name the first cell that is neither a finite number nor a gap."""
    if not pd.api.types.is_numeric_dtype(column):
        text = each(category_of, column)
        if has_commas or text.str.contains(COMMAS_PART_THOUSANDS).any():
            text = text.mask(text.str.fullmatch(WITH_THOUSANDS), text.str.replace(",", ""))
        column = text.mask(text == "")
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    spoiled = column[column.notna() & ~np.isfinite(numbers)]
    if len(spoiled):
        raise ValueError(
            f"column {column.name!r} is read as numbers, but row {spoiled.index[0]} holds "
            f"'{spoiled.iloc[0]}': write numbers as -1234.5, leave gaps empty, and delete any row "
            f"of units{other_remedy}"
        )
    return numbers


def read_categories(column: pd.Series, counts: pd.Series) -> np.ndarray:
    """Return each cell's place among the known categories, or -1. `counts` has their rows."""
    spellings = {"": [""]} | spellings_among(counts.index)  # a gap is never unknown

    def known_spelling(cell: Any) -> str:
        category = category_of(cell)
        fits = spellings.get(form_of(cell), [category])
        if category in fits and (isinstance(cell, str) or not category):
            return category
        if len(fits) > 1:  # the number 250.1 may have been written as 250.10
            raise ValueError(
                f"{cell} in column {column.name!r} fits several of the known categories, {fits}: "
                "give one of them, as text"
            )
        return fits[0]

    text = each(known_spelling, column)
    places = counts.index.get_indexer(text)
    unknown = text[(places < 0) & (text != "")]
    expected = len(text) * (counts == 1).sum() / counts.sum()  # the share that was seen only once
    if len(unknown) >= LEAST_UNKNOWN and len(unknown) > (expected + len(text)) / 2:
        raise ValueError(
            f"{unknown.iloc[0]} in column {column.name!r} fits none of the known categories, such "
            f"as {list(counts.index[:MOST_LISTED])}: give the same text, or leave the cell empty"
        )
    return places


# ======== 3. The steps =====================================================================


class CellReader(BaseEstimator):
    """Turns raw rows into an array: numbers as they are, and each category as its place."""

    def __init__(self, columns: list[str], categorical: list[str]) -> None:
        self.columns = columns
        self.categorical = categorical  # those of the columns that hold categories

    def fit(self, X: pd.DataFrame, y: Any = None) -> "CellReader":
        cells = cells_of(X)
        self.counts_ = {
            name: each(category_of, cells[name]).value_counts(sort=False)  # as they come
            for name in self.categorical
        }
        self.has_commas_ = {  # between thousands; a single new row may not show that
            name: cells[name].astype(str).str.fullmatch(WITH_THOUSANDS).any()
            for name in self.columns
        }
        return self

    def transform(self, X: pd.DataFrame) -> np.ndarray:
        cells = cells_of(X)
        features = []
        for name in self.columns:
            if name not in cells:
                raise ValueError(f"the rows are missing the column {name!r}")
            if name in self.categorical:
                features.append(read_categories(cells[name], self.counts_[name]))
            else:
                features.append(read_numbers(cells[name], has_commas=self.has_commas_[name]))
        return np.column_stack(features)


class LearnedMetric(BaseEstimator):
    """Maps rows to where plain distance is the learned one. Only `fit` needs the two modules."""

    def __init__(self, learner: str) -> None:
        self.learner = learner  # NOTHING, or a function's full name

    def fit(self, X: np.ndarray, y: np.ndarray, groups: Any = None) -> "LearnedMetric":
        if self.learner == NOTHING:
            self.components_ = np.eye(X.shape[1])
        else:
            targets = y if self.learner == REGRESSION else pd.factorize(y)[0]
            M = resolve_name(self.learner)(X, targets, groups=groups)
            self.components_ = resolve_name("ldmlt.components")(M)
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        return X @ self.components_.T


def nearest_first(distances: np.ndarray) -> np.ndarray:
    """Weigh the neighbours alike, but let the nearest break a tie: names must not."""
    _, ranks = np.indices(distances.shape)
    return 1 + TIE_BREAK * np.exp2(-ranks)


class BalancedVote(KNeighborsClassifier):
    """A vote of the neighbours in which each class has the same weight in all."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> "BalancedVote":
        _, self.sizes_ = np.unique(y, return_counts=True)
        return super().fit(X, y)

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        weights = super().predict_proba(X) / self.sizes_
        return weights / weights.sum(axis=1, keepdims=True)

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classes_[self.predict_proba(X).argmax(axis=1)]
