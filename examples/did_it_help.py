"""Does a learned metric help on your table, by how much, and through which columns?

    python did_it_help.py                      # on scikit-learn's wines
    python did_it_help.py visits.csv diagnosis patient --drop ward --save model.joblib

From Python, call `did_it_help(frame, "diagnosis", "patient")`. Name the group column if a
subject has several rows: a plain cross-validation flatters such data.

To use it elsewhere, copy this file with ldmlt.py and smml.py. That is all that the function
needs. To give the command a CSV file, copy read_table.py too.

The file has five parts: the function; the rows and columns that can be used; the models;
their scores; and the report.
"""

import argparse
import io
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import ldmlt
import smml

NOTHING = "no learning"
BOOSTING = "gradient boosting"
GUESS = {"classes": "always the commonest class", "number": "always the mean"}
LEARNERS: dict[str, dict[str, Any]] = {
    "classes": {NOTHING: None, "ldmlt.fit": ldmlt.fit, "smml.fit": smml.fit},
    "number": {NOTHING: None, "ldmlt.fit_regression": ldmlt.fit_regression},  # SMML needs classes
}

NEIGHBOURS = 5
FOLDS = 5
LEAST_GROUPS = 3
LEAST_ROWS = 20
REPEATS = 3  # of the cross-validation
MOST_REPEATED_ROWS = 2000  # a longer table is cross-validated once
SCORED_ROWS = 1000  # of a fold, at most
SHUFFLED_ROWS = 200  # of a fold, at most
MOST_CLASSES = 20  # a numeric label with more values is a number to predict
MOST_CATEGORIES = 30  # of a text column; rarer ones are pooled
MOST_CODES = 5  # a text column with more different numbers than this is meant as numbers
LEAST_COUNTED = 20  # fewer different numbers in a sorted column are a feature, such as a year
MOST_WORDS = 5  # in a category's name, on average
MOST_BOOSTED_CLASSES = 30  # boosting grows a tree for each class in each round
DECISIVE_SCORE = 90  # of one column alone
CLEAR_LEAD = 1  # in points
MOST_LISTED = 5  # in the report
MOST_SHOWN = 15  # columns in the picture
MOST_LETTERS = 30  # of a name in the picture
COLOURS = 10  # that matplotlib has for classes

# Fewer and smaller trees than scikit-learn's defaults: about as accurate, in a quarter of the time.
BOOSTING_OPTIONS = {
    "max_iter": 40,
    "learning_rate": 0.25,
    "max_leaf_nodes": 10,
    "min_samples_leaf": 5,
    "max_bins": 32,
    "max_features": 0.5,
    "l2_regularization": 1.0,
    "early_stopping": False,
    "random_state": 0,
}

NUMBER = r"[-+\u2212($€£\s]*\d[\d.,'\s]*[-)%$€£]?"  # as people write one
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_FORMS = [
    r"(?:\d{4}|\d\d?)[-/.]\d\d?[-/.]\d\d?(?:\d\d)?(?:[ T].*)?",  # 2024-01-31, 31.01.2024 09:30
    r"(?:19|20)\d\d[-/](?:\d\d|Q\d)",  # 2024-01
    rf"(?:\w+,? )?(?:\d\d?[-. ]*)?{MONTH}[-., ]+\d.*",  # 31 Jan 2024, January 31, 2024
    r"(?:\d+ days )?\d\d?:\d\d.*",  # 09:30
]

# What is done to a cell of text, in order. The saved model holds these functions, so all of
# them come from Python's own library.
TIDYING: list[Callable[[Any], str]] = [
    str,
    str.strip,
    partial(unicodedata.normalize, "NFC"),  # an accent can be stored in two ways
]
CATEGORY_TIDYING: list[Callable[[Any], str]] = [
    *TIDYING,
    partial(re.sub, r"^(nan|None|<NA>|NaT)$", ""),  # every gap is one category
    partial(re.sub, r"^(-?\d+)\.0$", r"\1"),  # beside a gap, pandas reads 2 as 2.0
]


class Task(NamedTuple):
    """Rows to learn from, or to be tested on."""

    X: pd.DataFrame  # floats, and categories as tidy text
    y: np.ndarray
    groups: np.ndarray | None
    kind: str  # "classes" or "number"

    def take(self, rows: np.ndarray) -> "Task":
        groups = None if self.groups is None else self.groups[rows]
        return Task(self.X.iloc[rows], self.y[rows], groups, self.kind)


class Split(NamedTuple):
    """Row numbers of a task."""

    train: np.ndarray
    test: np.ndarray


# ======== 1. The function ==================================================================


def did_it_help(
    table: pd.DataFrame,
    label: str,
    group: str | None = None,
    *,
    kind: str | None = None,
    picture: str | Path = "did_it_help.png",
    drop: str | Iterable[str] = (),
    keep: str | Iterable[str] = (),
    save: str | Path | None = None,
) -> tuple[pd.DataFrame, pd.Series]:
    """Print the verdict and draw the picture; return the scores and the columns' importance.

    The scores have a row for each metric; boosting and guessing are only printed.

    `kind` is "classes" or "number"; by default the label's values decide. `drop` names columns
    to leave out. `keep` names columns to use although they look like row numbers, names, dates
    or free text. `save` is a file for the neighbour vote that scored best, fitted on all rows.
    That pipeline takes raw rows, and its `known_rows_` holds the rows that it was fitted on.
    """
    task, known_rows = task_of(table, label, group, kind, drop, keep)
    folds = count_folds(task)
    splits = splits_of(task, folds)

    scores, models_by_fold = cross_validate(task, splits, folds)
    summary = gains(scores, folds)
    metrics = summary.loc[list(LEARNERS[task.kind])]
    best = metrics["gain"].idxmax()  # of the learned metrics
    winner = metrics["score"].idxmax()  # which may be no learning

    best_by_fold = [models[best] for models in models_by_fold]
    importance = importance_of_columns(task, splits[:folds], best_by_fold)
    alone = scores_of_single_columns(task, splits[:folds])
    decisive = alone[alone >= DECISIVE_SCORE].nlargest(MOST_LISTED)

    print_scores(task, label, summary)
    print(f"\nPoints lost when a column is shuffled, under {best}:")
    print(importance.head(MOST_LISTED).to_string(float_format="{:.1f}".format), end="\n\n")
    print_decisive_columns(decisive, label)
    print_lead_of_boosting(summary, winner)
    try:
        if save is not None:
            joblib.dump(model_for_raw_rows(task, winner, known_rows), save)
            print(f"Wrote {save}: the neighbour vote with {winner}, and the table's rows.")
        shown = {name: models_by_fold[0][name] for name in (NOTHING, best)}
        draw(shown, task.take(splits[0].test), label, importance, picture)
        print(f"Wrote {picture}.")
    finally:  # a file that cannot be written must not cost the verdict
        print(conclusion(best, summary.loc[best]) + caveat(decisive))
    return metrics, importance


# ======== 2. The rows and columns that can be used =========================================


def task_of(
    table: pd.DataFrame,
    label: str,
    group: str | None,
    kind: str | None,
    drop: str | Iterable[str],
    keep: str | Iterable[str],
) -> tuple[Task, pd.DataFrame]:
    """Return what there is to learn from, and the rows of the table that it came from."""
    if kind is not None and kind not in LEARNERS:
        raise ValueError(f"kind must be one of {list(LEARNERS)}; got {kind!r}")
    names = [str(name).strip() for name in table.columns]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two columns are called {name!r}: rename one")
    needed = find_columns([label] if group is None else [label, group], names)
    label_name = needed[0]
    unused = needed + find_columns(drop, names)
    kept = find_columns(keep, names)

    cells = table.copy().set_axis(names, axis="columns").infer_objects()
    if kind == "number" or (kind is None and has_many_numbers(cells[label_name])):
        cells[label_name] = with_none_as_a_gap(cells[label_name])
    is_known = rows_that_have(needed, cells)
    cells = cells[is_known]
    X = features_of(cells.drop(columns=unused), kept)

    labels = cells[label_name]
    if tidied(labels, TIDYING).nunique() == 1:
        raise ValueError(f"{label_name!r} is the same in every row: name another label")
    kind = kind or kind_of(labels)
    y = numbers_to_predict(labels) if kind == "number" else classes_to_predict(labels)

    groups = None
    if group is not None:
        subjects = tidied(cells[needed[1]], TIDYING)
        warn_of_spellings(subjects)
        groups = pd.factorize(subjects)[0]
    return Task(X, y, groups, kind), table[is_known]


def find_columns(wanted: str | Iterable[Hashable], names: list[str]) -> list[str]:
    """Return the table's own spelling of each wanted name."""
    if isinstance(wanted, str):
        wanted = [wanted]
    found = []
    for asked in wanted:
        matches = [name for name in names if name == str(asked).strip()]
        if not matches:
            matches = [name for name in names if folded(name) == folded(str(asked))]
        if len(matches) != 1:
            raise ValueError(
                f"there is no column {asked!r}; the table has {names}. If those are not a file's "
                "column names, delete any title or 'sep=' line above the header, or give --sep"
            )
        found.append(matches[0])
    return found


def has_many_numbers(labels: pd.Series) -> bool:
    numbers = numbers_in(labels)
    return numbers is not None and numbers.nunique() > MOST_CLASSES


def with_none_as_a_gap(labels: pd.Series) -> pd.Series:
    """In a number to predict, "None" is a gap. Among classes it names one."""
    numbers = numbers_in(labels)
    return labels if numbers is None else labels.mask(numbers.isna().to_numpy())


def rows_that_have(needed: list[str], cells: pd.DataFrame) -> np.ndarray:
    """Tell which rows have neither a gap nor a blank text in the needed columns."""
    is_known = np.ones(len(cells), bool)
    for name in needed:
        is_known &= cells[name].notna().to_numpy()
        is_known &= (tidied(cells[name], TIDYING) != "").to_numpy()
    lost = cells[~is_known].dropna(how="all")  # an empty row is no loss
    if len(lost):
        print(
            f"Left out {len(lost):,} of the rows, first row {lost.index[0]}, "
            f"for a gap (nothing, NA or the like) in {needed}."
        )
    if is_known.sum() < LEAST_ROWS:
        raise ValueError(f"{LEAST_ROWS} rows with a label are needed; got {is_known.sum()}")
    return is_known


def tidied(column: pd.Series, steps: list[Callable[[Any], str]]) -> pd.Series:
    text = column.astype(object).map(str)
    tidy_forms = {}
    for value in text.unique():
        form = value
        for step in steps:
            form = step(form)
        tidy_forms[value] = form
    return text.map(tidy_forms)


def folded(text: str) -> str:
    """Return what is left of a text without its case, its letters' forms and a final stop."""
    return unicodedata.normalize("NFKC", text).casefold().strip().rstrip(".")


def features_of(cells: pd.DataFrame, kept: list[str]) -> pd.DataFrame:
    features = {}
    for name in sorted(cells.columns, key=str.casefold):  # so that their order cannot matter
        feature = feature_of(cells[name], is_kept=name in kept)
        if feature is not None:
            features[name] = feature.to_numpy()
    if not features:
        raise ValueError("no column is left to learn from: add one, or name one with --keep")
    return pd.DataFrame(features)


def feature_of(column: pd.Series, is_kept: bool) -> pd.Series | None:
    """Return a column as floats or as categories, or say why it is left out."""
    numbers = numbers_in(column)
    is_text = numbers is None
    if (column if numbers is None else numbers).isna().all():
        if not str(column.name).startswith("Unnamed: "):  # pandas' name for a blank header
            print(f"Left out {column.name!r}: it holds only gaps, and 'None' counts as one.")
        return None
    feature = tidied(column, CATEGORY_TIDYING) if numbers is None else numbers
    if feature.nunique(dropna=False) == 1:  # it adds nothing to any distance
        return None
    if not is_kept:
        doubt = doubt_of_text(feature) if is_text else doubt_of_numbers(feature)
        if doubt is not None:
            print(f"Left out {column.name!r}: {doubt}. To use it as it is, name it with --keep.")
            return None
    if is_text:
        warn_of_spellings(feature)
    return feature


def numbers_in(column: pd.Series) -> pd.Series | None:
    """Return a column as floats, if it holds only numbers and gaps."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return None
    if pd.api.types.is_any_real_numeric_dtype(column):
        numbers = column.astype(float)
    else:
        text = tidied(column, CATEGORY_TIDYING)
        numbers = pd.to_numeric(text, errors="coerce").astype(float)
        if (numbers.isna() & (text != "")).any():
            return None
    infinite = numbers[np.isinf(numbers)]
    if len(infinite):
        raise ValueError(
            f"column {column.name!r} is infinite in row {infinite.index[0]}: "
            "write a number there, or leave it empty"
        )
    return numbers


def doubt_of_numbers(column: pd.Series) -> str | None:
    """Tell why numbers seem to count the rows: in a sorted table, they give the label away."""
    numbers = column.dropna()
    if (numbers % 1 != 0).any() or numbers.nunique() < LEAST_COUNTED:
        return None
    if numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing:
        if numbers.is_unique:
            return "its whole numbers rise or fall with the row, like row numbers"
        return (
            "its whole numbers rise or fall with the row, like the numbers of subjects. "
            "If that is what they are, give it as the group"
        )
    if column.name == "Unnamed: 0":
        return "it comes first and has no name, like the row numbers that pandas and R save"
    return None


def doubt_of_text(column: pd.Series) -> str | None:
    """Tell why text does not seem to be categories."""
    text = column[column != ""]
    is_date = text.drop_duplicates().str.fullmatch("(?:" + "|".join(DATE_FORMS) + ")", case=False)
    if is_date.mean() > 0.5:
        return "dates and times are not understood. Turn them into numbers, such as an age in days"
    refuse_spoiled_numbers(text, "Or name it with --drop, or with --keep if it holds categories")
    advice = "Turn any text that matters into categories or numbers, such as an embedding"
    if text.is_unique:
        return f"a different text in every row (names, or free text) is not understood. {advice}"
    is_varied = text.nunique() > len(column) / 2
    is_wordy = text.nunique() > MOST_CATEGORIES and text.str.split().map(len).mean() > MOST_WORDS
    if is_varied or is_wordy:
        return f"it looks like names or free text, which are not understood. {advice}"
    return None


def refuse_spoiled_numbers(text: pd.Series, other_remedy: str) -> None:
    """One stray cell, or a decimal comma, would turn a column of numbers into categories."""
    spoiled = text[pd.to_numeric(text, errors="coerce").isna()]
    numbers = text[text.str.fullmatch(NUMBER)]
    if len(spoiled) and len(numbers) > len(text) / 2 and numbers.nunique() > MOST_CODES:
        raise ValueError(
            f"column {text.name!r} looks like numbers, but row {spoiled.index[0]} holds "
            f"{spoiled.iloc[0]!r}: write numbers as -1234.5, leave gaps empty, and delete any "
            f"row of units. {other_remedy}"
        )


def warn_of_spellings(text: pd.Series) -> None:
    """Warn, and do not merge: "Yes" and "yes" are one answer, but "AA" and "Aa" two genotypes."""
    spellings: dict[str, list[str]] = {}
    for value in text.unique():
        spellings.setdefault(folded(value), []).append(value)
    alike = [values for values in spellings.values() if len(values) > 1]
    if alike:
        print(
            f"warning: in column {text.name!r}, the spellings {alike[:MOST_LISTED]} count as "
            "different values. If they mean the same, spell them alike.",
            file=sys.stderr,
        )


def kind_of(column: pd.Series) -> str:
    """Tell from the labels whether they are classes or a number."""
    if numbers_in(column) is None:
        refuse_spoiled_numbers(tidied(column, TIDYING), "Or give --kind classes")
    return "number" if has_many_numbers(column) else "classes"


def numbers_to_predict(column: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(column.astype(object), errors="coerce").astype(float)
    spoiled = column[numbers.isna()]
    if len(spoiled):
        raise ValueError(
            f"column {column.name!r} holds {spoiled.iloc[0]!r} in row {spoiled.index[0]}: "
            "write numbers as -1234.5, or give --kind classes"
        )
    y = numbers.to_numpy()
    if np.isclose(y[-1], y[:-1].sum(), atol=0):
        raise ValueError(f"row {column.index[-1]} holds the total of {column.name!r}: delete it")
    return y


def classes_to_predict(column: pd.Series) -> np.ndarray:
    """Return booleans and whole numbers as they are, and all else as text."""
    text = tidied(column, TIDYING)
    check_class_sizes(text)
    warn_of_spellings(text)
    values = np.array(column.tolist())
    if values.dtype.kind in "bi":
        return values
    if values.dtype.kind == "f" and (values % 1 == 0).all():
        return values
    return text.to_numpy(object)  # also fractions, which scikit-learn refuses as classes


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


# ======== 3. The models ====================================================================


def categorical_columns(X: pd.DataFrame) -> list[str]:
    return list(X.select_dtypes(exclude="number").columns)


def encoder_for(X: pd.DataFrame, text_steps: Iterable[Any] = ()) -> ColumnTransformer:
    """Return a step that turns numbers into z-scores, and categories into 0 and 1."""
    numbers = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
    one_hot = OneHotEncoder(
        min_frequency=2,
        max_categories=MOST_CATEGORIES,
        handle_unknown="infrequent_if_exist",
        sparse_output=False,
    )
    return ColumnTransformer(
        [
            ("numbers", numbers, list(X.select_dtypes("number").columns)),
            ("categories", make_pipeline(*text_steps, one_hot), categorical_columns(X)),
        ]
    )


def sources_of_encoded_columns(encoder: ColumnTransformer, X: pd.DataFrame) -> np.ndarray:
    """Return, for each column that a fitted encoder gives, the name of its column in X."""
    sources = list(X.select_dtypes("number").columns)
    one_hot = encoder.named_transformers_["categories"][-1]
    for place, name in enumerate(categorical_columns(X)):
        width = len(one_hot.categories_[place])
        pooled = one_hot.infrequent_categories_[place]
        if pooled is not None:
            width = width - len(pooled) + 1
        sources.extend([name] * width)
    return np.array(sources)


def fit_vote(name: str, Z: np.ndarray, task: Task) -> list[Any]:
    """Return two steps, fitted on the encoded rows Z: a metric, and the neighbours' vote."""
    learn = LEARNERS[task.kind][name]
    if learn is None:
        L = np.eye(Z.shape[1])
    else:
        targets = pd.factorize(task.y)[0] if task.kind == "classes" else task.y
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "learning did not help")  # the scores will say
            L = ldmlt.components(learn(Z, targets, groups=task.groups))
    metric = FunctionTransformer(np.dot, kw_args={"b": L.T})
    voter = KNeighborsClassifier if task.kind == "classes" else KNeighborsRegressor
    vote = voter(NEIGHBOURS, algorithm="brute").fit(metric.fit_transform(Z), task.y)
    return [metric, vote]


def fit_models(task: Task, with_boosting: bool) -> dict[str, Pipeline]:
    """Fit every step on these rows alone; return a model for each row of the report."""
    encoder = encoder_for(task.X)
    Z = encoder.fit_transform(task.X)
    models = {}
    for name in LEARNERS[task.kind]:
        models[name] = make_pipeline(encoder, *fit_vote(name, Z, task))

    if task.kind == "classes":
        boosting = HistGradientBoostingClassifier(**BOOSTING_OPTIONS)
        guess = DummyClassifier(strategy="most_frequent")
    else:
        boosting = HistGradientBoostingRegressor(**BOOSTING_OPTIONS)
        guess = DummyRegressor(strategy="mean")
    if with_boosting:
        models[BOOSTING] = make_pipeline(encoder, boosting.fit(Z, task.y))
    models[GUESS[task.kind]] = make_pipeline(encoder, guess.fit(Z, task.y))
    return models


def model_for_raw_rows(task: Task, name: str, known_rows: pd.DataFrame) -> Pipeline:
    """Fit one vote on all rows, behind steps that tidy names and text as part 2 does.

    No step refers to this file or to the two modules, so the model loads without them.
    """
    name_steps = []
    for renaming in (str, str.strip):
        name_steps.append(FunctionTransformer(pd.DataFrame.rename, kw_args={"columns": renaming}))
    text_steps = [FunctionTransformer(pd.DataFrame.astype, kw_args={"dtype": object})]
    for function in CATEGORY_TIDYING:
        on_each_cell = {"func": pd.Series.map, "args": (function,)}
        text_steps.append(FunctionTransformer(pd.DataFrame.apply, kw_args=on_each_cell))

    encoder = encoder_for(task.X, text_steps)
    Z = encoder.fit_transform(task.X)
    model = make_pipeline(*name_steps, encoder, *fit_vote(name, Z, task))
    model.known_rows_ = known_rows
    return model


# ======== 4. Their scores ==================================================================


def count_folds(task: Task) -> int:
    if task.groups is None:
        return FOLDS
    count = len(np.unique(task.groups))
    if count < LEAST_GROUPS:
        raise ValueError(
            f"{LEAST_GROUPS} groups are needed, two to learn from and one to test; got {count}"
        )
    return min(FOLDS, count)


def splits_of(task: Task, folds: int) -> list[Split]:
    """Return the folds of each repeat in turn, with a bounded number of rows to test."""
    if task.kind == "classes":
        splitter = StratifiedKFold if task.groups is None else StratifiedGroupKFold
    else:
        splitter = KFold if task.groups is None else GroupKFold
    repeats = REPEATS if len(task.y) <= MOST_REPEATED_ROWS else 1
    codes = pd.factorize(task.y)[0]
    splits = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # said in part 2
        for repeat in range(repeats):
            folding = splitter(folds, shuffle=True, random_state=repeat)
            for train, test in folding.split(task.X, codes, task.groups):
                splits.append(Split(train, some_rows(task, test, SCORED_ROWS)))
    return splits


def some_rows(task: Task, rows: np.ndarray, most: int) -> np.ndarray:
    """Return about `most` of these rows, at random. Each class gets an equal allowance."""
    if len(rows) <= most:
        return rows
    shuffled = np.random.default_rng(0).permutation(rows)
    if task.kind == "number":
        return shuffled[:most]
    by_class = pd.Series(shuffled).groupby(task.y[shuffled])
    allowance = max(most // by_class.ngroups, 1)
    return by_class.head(allowance).to_numpy()


def score(task: Task, predicted: np.ndarray) -> float:
    """Return the balanced accuracy, or the share of variance explained, in %."""
    if task.kind == "number":
        return 100 * r2_score(task.y, predicted)
    is_right = pd.Series(np.where(predicted == task.y, 1.0, 0.0))
    right_by_class = is_right.groupby(task.y).mean()
    return 100 * right_by_class.mean()


def show_progress(text: str) -> None:
    print(f"\r{text}", end="", file=sys.stderr, flush=True)


def cross_validate(
    task: Task, splits: list[Split], folds: int
) -> tuple[pd.DataFrame, list[dict[str, Pipeline]]]:
    """Return each split's scores, and the models of the first repeat."""
    with_boosting = task.kind == "number" or len(set(task.y)) <= MOST_BOOSTED_CLASSES
    scores = []
    models_by_fold = []
    for number, split in enumerate(splits):
        show_progress(f"fold {number + 1} of {len(splits)}")
        models = fit_models(task.take(split.train), with_boosting)
        held_out = task.take(split.test)
        score_by_name = {}
        for name, model in models.items():
            score_by_name[name] = score(held_out, model.predict(held_out.X))
        scores.append(score_by_name)
        if number < folds:
            models_by_fold.append(models)
    return pd.DataFrame(scores), models_by_fold


def gains(scores: pd.DataFrame, folds: int) -> pd.DataFrame:
    """Return each mean score, and its gain over no learning with a 95% interval.

    Folds share their training rows, so a plain t-interval is too narrow. Nadeau and Bengio's
    correction adds the ratio of test to training rows to the usual 1 / (number of scores).
    """
    gain_by_split = scores.drop(columns=NOTHING).sub(scores[NOTHING], axis="index")
    gain = gain_by_split.mean()
    test_to_train = 1 / (folds - 1)
    error = gain_by_split.std() * np.sqrt(1 / len(scores) + test_to_train)
    reach = stats.t.ppf(0.975, len(scores) - 1) * error
    columns = {"score": scores.mean(), "gain": gain, "from": gain - reach, "to": gain + reach}
    return pd.DataFrame(columns, index=scores.columns)


def importance_of_columns(task: Task, splits: list[Split], models: list[Pipeline]) -> pd.Series:
    """Return the points that each fold's model loses, on average, when a column is shuffled."""
    rng = np.random.default_rng(0)
    losses = []
    for number, (split, model) in enumerate(zip(splits, models, strict=True)):
        show_progress(f"shuffling columns, fold {number + 1} of {len(splits)}")
        rows = some_rows(task, split.test, SHUFFLED_ROWS)
        copies = max(SHUFFLED_ROWS // len(rows), 1)  # a few rows are shuffled several times
        held_out = task.take(np.tile(rows, copies))
        encoder = model[0]
        vote = model[1:]
        Z = encoder.transform(held_out.X)  # once, since encoding costs more than voting
        sources = sources_of_encoded_columns(encoder, task.X)
        intact = score(held_out, vote.predict(Z))
        other_rows = rng.permutation(Z)
        loss_by_name = {}
        for name in task.X.columns:
            shuffled = np.where(sources == name, other_rows, Z)
            loss_by_name[name] = intact - score(held_out, vote.predict(shuffled))
        losses.append(loss_by_name)
    print(file=sys.stderr)
    return pd.DataFrame(losses).mean().sort_values(ascending=False, kind="stable")


def scores_of_single_columns(task: Task, splits: list[Split]) -> pd.Series:
    """Return the held-out score of a decision tree that sees one column only."""
    grower = DecisionTreeClassifier if task.kind == "classes" else DecisionTreeRegressor
    tree = grower(min_samples_leaf=2, random_state=0)
    ranks = task.X.rank(method="dense").fillna(0).to_numpy()  # numbers, also for text and gaps
    scores = []
    for split in splits:
        train = some_rows(task, split.train, SCORED_ROWS)
        held_out = task.take(split.test)
        score_by_name = {}
        for place, name in enumerate(task.X.columns):
            column = ranks[:, [place]]
            tree.fit(column[train], task.y[train])
            score_by_name[name] = score(held_out, tree.predict(column[split.test]))
        scores.append(score_by_name)
    return pd.DataFrame(scores).mean()


# ======== 5. The report ====================================================================


def print_scores(task: Task, label: str, summary: pd.DataFrame) -> None:
    if task.kind == "classes":
        shares = pd.Series(task.y).value_counts(normalize=True)
        print(f"{len(task.y):,} rows; {label!r} is read as {len(shares)} classes.")
        print(f"Always guessing {str(shares.index[0])!r} is right in {shares.iloc[0]:.1%} of rows.")
        measure = "Balanced accuracy (% of held-out rows classed right, averaged over classes)"
    else:
        print(f"{len(task.y):,} rows; {label!r} is read as a number.")
        measure = "% of the held-out rows' variance explained"
    print(f"Read as categories: {categorical_columns(task.X)}\n")
    print(f"{measure},\nand the gain over no learning with its 95% interval.")
    print(f"The first {len(LEARNERS[task.kind])} rows ask the {NEIGHBOURS} nearest neighbours.")
    print(summary.to_string(float_format="{:.1f}".format, na_rep=""))


def print_decisive_columns(decisive: pd.Series, label: str) -> None:
    for name, points in decisive.items():
        print(
            f"{name!r} alone nearly decides {label!r}: it scores {points:.1f}. "
            "If it would not be known before the label is, name it with --drop."
        )


def print_lead_of_boosting(summary: pd.DataFrame, winner: str) -> None:
    if BOOSTING not in summary.index:
        print(f"Gradient boosting was not tried: it is slow beyond {MOST_BOOSTED_CLASSES} classes.")
        return
    lead = summary.loc[BOOSTING, "score"] - summary.loc[winner, "score"]
    if lead >= CLEAR_LEAD:
        print(
            f"Gradient boosting leads the best neighbour vote by {lead:.1f} points. "
            "If you need predictions and no neighbours, try it."
        )


def conclusion(name: str, row: pd.Series) -> str:
    interval = f"{row['gain']:+.1f} points, between {row['from']:+.1f} and {row['to']:+.1f}"
    if row["from"] > 0:
        return f"A learned metric helps here: {name} changes the score by {interval}."
    if row["to"] < 0:
        return f"A learned metric does harm here: at best, {name} changes the score by {interval}."
    return f"These rows do not show that a learned metric helps: {name} gives {interval}."


def caveat(decisive: pd.Series) -> str:
    """Return what must be quoted with the conclusion."""
    if decisive.empty:
        return ""
    return f" That holds only if {decisive.index[0]!r} is fair to use: it nearly gives the label."


@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})  # a $ is only a $
def draw(
    models: dict[str, Pipeline],
    held_out: Task,
    label: str,
    importance: pd.Series,
    picture: str | Path,
) -> None:
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    *panels, bars = figure.subplots(1, 3)
    for panel, (name, model) in zip(panels, models.items(), strict=True):
        draw_rows(panel, model, held_out)
        panel.set(title=f"Held-out rows, {name}", xticks=[], yticks=[])
    last = panels[-1]
    if held_out.kind == "number":
        figure.colorbar(last.collections[0], ax=last, label=shortened(label))
    elif len(set(held_out.y)) <= COLOURS:
        last.legend(title=shortened(label), fontsize=8)

    top = importance.head(MOST_SHOWN)
    names = [shortened(name) for name in top.index]
    bars.barh(range(len(top)), top, tick_label=names, color="grey")
    bars.invert_yaxis()
    bars.set(title="Which columns matter", xlabel="points lost when the column is shuffled")
    figure.savefig(picture, dpi=100)


def draw_rows(panel: Axes, model: Pipeline, held_out: Task) -> None:
    """Draw the rows along the two directions in which they spread most, under a metric."""
    E = model[:-1].transform(held_out.X)
    E = np.column_stack([E, np.zeros(len(E))])  # so that one column can be drawn
    points = PCA(2, random_state=0).fit_transform(E)
    if held_out.kind == "number":
        panel.scatter(points[:, 0], points[:, 1], c=held_out.y, s=14)
        return
    for value in pd.Series(held_out.y).value_counts().index:  # the rarest class lies on top
        members = points[held_out.y == value]
        entry = " " + shortened(value)  # a legend hides names that start with _
        panel.scatter(members[:, 0], members[:, 1], s=14, label=entry)


def shortened(name: object) -> str:
    text = str(name)
    return text if len(text) <= MOST_LETTERS else text[:MOST_LETTERS] + "…"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="a table whose first line names the columns")
    parser.add_argument("label", nargs="?", help="the column of classes, or of a number")
    parser.add_argument("group", nargs="?", help="the column that names each row's subject")
    parser.add_argument("--kind", "--k", choices=LEARNERS, help="how to read the label")
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    parser.add_argument("--drop", **columns, help="columns to leave out")
    parser.add_argument("--keep", **columns, help="columns to use that would be left out")
    parser.add_argument("--sep", help="the separator; by default it is taken from the first line")
    parser.add_argument("--encoding", help="such as cp1252 or utf-16; by default UTF-8")
    parser.add_argument("--save", metavar="FILE", help="store the best neighbour vote, with joblib")
    given = parser.parse_intermixed_args()
    if given.csv is not None and given.label is None:
        parser.error("name the label's column after the file")
    if given.csv is None and (given.drop or given.keep):  # they have taken the file for a column
        parser.error("put the file and the label's column before --drop and --keep")
    return given


def main() -> None:
    given = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for letters that a console lacks
    try:
        if given.csv is None:
            table = load_wine(as_frame=True).frame
            label = "target"
        else:
            from read_table import read_table  # here, so that the function works without it

            table = read_table(given.csv, given.sep, given.encoding)
            label = given.label
        did_it_help(
            table,
            label,
            given.group,
            kind=given.kind,
            drop=given.drop,
            keep=given.keep,
            save=given.save,
        )
    except ModuleNotFoundError as problem:
        sys.exit(f"error: {problem}. To read a file, copy read_table.py beside this script")
    except (OSError, ValueError) as problem:
        sys.exit(f"error: {problem}")


if __name__ == "__main__":
    main()
