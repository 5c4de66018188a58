"""Does a learned metric help on your table, by how much, and through which columns?

    python did_it_help.py                      # on scikit-learn's wines
    python did_it_help.py visits.csv diagnosis patient --drop ward --save model.joblib

From Python, call `did_it_help(frame, "diagnosis", "patient")`. Name the group column if a
subject has several rows: a plain cross-validation flatters such data.

To use it elsewhere, copy this file with ldmlt.py and smml.py. That is all that the function
needs. To give the command a CSV file, copy read_table.py too.
"""

import argparse
import io
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from operator import itemgetter, methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats
from sklearn import config_context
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
SHORT_NAME = "{!s:.30}"  # in the picture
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

GAP = r"^\s*(nan|None|<NA>|NaT)?\s*$"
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
    partial(re.sub, GAP, ""),  # every gap is one category
    partial(re.sub, r"^(-?\d+)\.0$", r"\1"),  # beside a gap, pandas reads 2 as 2.0
]
FOLDING: list[Callable[[Any], str]] = [  # leaves what all the spellings of a value have in common
    *TIDYING,
    partial(unicodedata.normalize, "NFKC"),
    str.casefold,
    methodcaller("rstrip", "."),
    partial(re.sub, r"^(nan|none|null|n/?a)$", ""),
    partial(re.sub, r"^(?=.*\d)\+?(-?)0*(\d*)(?:\.(\d*?)0*)?$", r"\1\2.\3"),  # 07.50 is 7.5
]

# How the saved model reads categories: it holds this text, for DataFrame.eval. Another spelling
# will do if it fits only one category. The last line raises, since a complaint is no float.
MATCHING = f"""
text = cell.pipe(@tidy)
form = text.pipe(@fold)
is_exact = text.isin(@categories) & ~cell.isin(@numbers)
category = text.where(is_exact, form.map(@meanings))
is_ambiguous = category.isna() & form.isin(@forms)
is_new = ~form.isin(@forms) & (form != "")
is_foreign = is_new & (is_new.sum() >= {LEAST_ROWS}) & (is_new.mean() > @most_new)
refusal = text.where(is_ambiguous | is_foreign).dropna().add(@complaint).astype("float")
"""

Models = dict[str, Pipeline]  # by their names in the report
Split = tuple[np.ndarray, np.ndarray]  # the row numbers to learn from, and those to test


class Task(NamedTuple):
    """Rows to learn from, or to be tested on."""

    X: pd.DataFrame  # floats, and categories as tidy text
    y: np.ndarray
    groups: np.ndarray | None
    kind: str  # "classes" or "number"

    def take(self, rows: np.ndarray) -> "Task":
        groups = None if self.groups is None else self.groups[rows]
        return Task(self.X.iloc[rows], self.y[rows], groups, self.kind)


# ======== 1. The function ==================================================================


@config_context(transform_output="default")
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

    scores, models_by_fold = cross_validate(task, splits)
    summary = gains(scores, folds)
    metrics = summary.loc[list(LEARNERS[task.kind])]
    best = metrics["gain"].idxmax()  # of the learned metrics
    winner = metrics["score"].idxmax()  # which may be no learning

    best_by_fold = [models[best] for models in models_by_fold[:folds]]
    importance = importance_of_columns(task, splits[:folds], best_by_fold)
    alone = scores_of_single_columns(task, splits[:folds])
    decisive = alone[alone >= DECISIVE_SCORE].nlargest(MOST_LISTED)

    print_scores(task, label, summary)
    print(f"\nPoints lost when a column is shuffled, under {best}:")
    print(importance.head(MOST_LISTED).to_string(float_format="{:.1f}".format), end="\n\n")
    print_advice(decisive, label, summary, winner)
    try:
        if save is not None:
            joblib.dump(model_for_raw_rows(task, winner, known_rows), save)
            print(f"Wrote {save}: the neighbour vote with {winner}, and the table's rows.")
        shown = {name: models_by_fold[0][name] for name in (NOTHING, best)}
        draw(shown, task.take(splits[0][1]), label, importance, picture)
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
    names = pd.Series([str(name).strip() for name in table.columns])
    if not names.is_unique:
        raise ValueError(f"two columns are called {names.mode()[0]!r}: rename one")
    needed = find_columns([label] if group is None else [label, group], names)
    label_name = needed[0]
    unused = needed + find_columns(drop, names)
    kept = find_columns(keep, names)

    cells = table.copy().set_axis(list(names), axis="columns").infer_objects()
    if (kind or kind_of(cells[label_name])) == "number":  # "None" is then a gap, and not a class
        cells[label_name] = cells[label_name].mask(as_categories(cells[label_name]) == "")
    is_known = rows_that_have(needed, cells)
    cells = cells[is_known]
    X = features_of(cells.drop(columns=unused), kept)

    labels = cells[label_name]
    if tidied(labels).nunique() == 1:
        raise ValueError(f"{label_name!r} is the same in every row: name another label")
    if kind is None and numbers_in(labels) is None:
        refuse_spoiled_numbers(tidied(labels), "Or give --kind classes")
    kind = kind or kind_of(labels)
    y = numbers_to_predict(labels) if kind == "number" else classes_to_predict(labels)

    groups = None
    if group is not None:
        subjects = tidied(cells[needed[1]])
        warn_of_spellings(subjects)
        groups = pd.factorize(subjects)[0]
    return Task(X, y, groups, kind), table[is_known]


def find_columns(wanted: str | Iterable[Hashable], names: pd.Series) -> list[str]:
    """Return the table's own spelling of each wanted name."""
    if isinstance(wanted, str):
        wanted = [wanted]
    found = []
    for asked in wanted:
        matches = names[names == str(asked).strip()]
        if matches.empty:
            matches = names[folded(names) == folded(pd.Series([asked]))[0]]
        if len(matches) != 1:
            raise ValueError(
                f"there is no column {asked!r}; the table has {list(names)}. If those are not a "
                "file's column names, delete any title or 'sep=' line above them, or give --sep"
            )
        found.append(matches.iloc[0])
    return found


def kind_of(labels: pd.Series) -> str:
    numbers = numbers_in(labels)
    return "number" if numbers is not None and numbers.nunique() > MOST_CLASSES else "classes"


def rows_that_have(needed: list[str], cells: pd.DataFrame) -> np.ndarray:
    """Tell which rows have neither a gap nor a blank text in the needed columns."""
    is_known = np.ones(len(cells), bool)
    for name in needed:
        is_known &= cells[name].notna().to_numpy()
        is_known &= (tidied(cells[name]) != "").to_numpy()
    lost = cells[~is_known].dropna(how="all")  # an empty row is no loss
    if len(lost):
        print(
            f"Left out {len(lost):,} of the rows, first row {lost.index[0]}, "
            f"for a gap (nothing, NA or the like) in {needed}."
        )
    if is_known.sum() < LEAST_ROWS:
        raise ValueError(f"{LEAST_ROWS} rows with a label are needed; got {is_known.sum()}")
    return is_known


def chain(*functions: Callable[..., Any]) -> Pipeline:
    """Return a step that calls these functions in turn."""
    return make_pipeline(*map(FunctionTransformer, functions)).set_output(transform="default")


def on_each_cell(steps: list[Callable[[Any], str]]) -> Callable[[pd.Series], pd.Series]:
    maps = [methodcaller("map", step) for step in steps]
    return chain(methodcaller("astype", object), *maps).transform


tidied = on_each_cell(TIDYING)
as_categories = on_each_cell(CATEGORY_TIDYING)
folded = on_each_cell(FOLDING)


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
    feature = as_categories(column) if numbers is None else numbers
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
        text = as_categories(column)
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
        return "its whole numbers rise or fall with the row. If it names subjects, it is the group"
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
    values = text.drop_duplicates().reset_index(drop=True)
    alike = [list(same) for same in values.groupby(folded(values)).unique() if len(same) > 1]
    if alike:
        print(
            f"warning: in column {text.name!r}, the spellings {alike[:MOST_LISTED]} count as "
            "different values. If they mean the same, spell them alike.",
            file=sys.stderr,
        )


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
    text = tidied(column)
    check_class_sizes(text)
    warn_of_spellings(text)
    values = np.array(column.tolist())
    if values.dtype.kind in "bif" and (values % 1 == 0).all():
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


def encoder_for(X: pd.DataFrame, on_numbers: Any = None, on_text: Any = None) -> ColumnTransformer:
    """Return a step that turns numbers into z-scores, and categories into 0 and 1, once read."""
    numbers = make_pipeline(on_numbers, SimpleImputer(keep_empty_features=True), StandardScaler())
    one_hot = OneHotEncoder(
        min_frequency=2,
        max_categories=MOST_CATEGORIES,
        handle_unknown="infrequent_if_exist",
        sparse_output=False,
        feature_name_combiner="{0}".format,  # each 0/1 column bears the name of its source
    )
    return ColumnTransformer(
        [
            ("numbers", numbers, list(X.select_dtypes("number").columns)),
            ("categories", make_pipeline(on_text, one_hot), categorical_columns(X)),
        ]
    )


def fair_vote(E: np.ndarray, y: np.ndarray) -> Pipeline:
    """Return a vote in which each class has the same weight in all, as it has in the score."""
    majority = KNeighborsClassifier(NEIGHBOURS, algorithm="brute").fit(E, y)
    classes, sizes = np.unique(y, return_counts=True)
    tally = chain(majority.predict_proba, partial(np.multiply, 1 / sizes))
    # This one reads the tallies as distances to the classes, and takes them for its weights.
    largest = KNeighborsClassifier(len(classes), metric="precomputed", weights=np.abs)
    vote = make_pipeline(tally, largest.fit(np.eye(len(classes)), classes))
    vote.kneighbors = majority.kneighbors
    return vote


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
    E = metric.fit_transform(Z)
    if task.kind == "classes":
        return [metric, fair_vote(E, task.y)]
    return [metric, KNeighborsRegressor(NEIGHBOURS, algorithm="brute").fit(E, task.y)]


def fit_models(task: Task, with_boosting: bool) -> Models:
    """Fit every step on these rows alone; return a model for each row of the report."""
    encoder = encoder_for(task.X)
    Z = encoder.fit_transform(task.X)
    models = {}
    for name in LEARNERS[task.kind]:
        models[name] = make_pipeline(encoder, *fit_vote(name, Z, task))

    if task.kind == "classes":
        boosting = HistGradientBoostingClassifier(class_weight="balanced", **BOOSTING_OPTIONS)
        guess = DummyClassifier(strategy="most_frequent")
    else:
        boosting = HistGradientBoostingRegressor(**BOOSTING_OPTIONS)
        guess = DummyRegressor(strategy="mean")
    if with_boosting:
        models[BOOSTING] = make_pipeline(encoder, boosting.fit(Z, task.y))
    models[GUESS[task.kind]] = make_pipeline(encoder, guess.fit(Z, task.y))
    return models


def reader_of_categories(column: pd.Series) -> Pipeline:
    """Return a step that spells a new column as this one is spelled, or refuses it."""
    categories = column.drop_duplicates()
    forms = folded(categories)
    share_seen_once = (~column.duplicated(keep=False)).mean()  # about as many new cells are new
    known = {
        "tidy": as_categories,
        "fold": folded,
        "categories": list(categories),
        "numbers": [True, False, *pd.to_numeric(categories, errors="coerce").dropna()],
        "forms": list(forms),
        "meanings": categories.set_axis(forms).drop(forms[forms.duplicated()]),
        "most_new": (1 + share_seen_once) / 2,
        "complaint": f" in column {column.name!r} fits none or several of the known categories, "
        f"such as {list(categories[:MOST_LISTED])}: give the same text, or leave the cell empty",
    }
    match = methodcaller("eval", MATCHING, engine="python", local_dict=known)
    return chain(methodcaller("set_axis", ["cell"], axis=1), match, itemgetter(["category"]))


def model_for_raw_rows(task: Task, name: str, known_rows: pd.DataFrame) -> Pipeline:
    """Fit one vote on all rows, behind steps that read names and cells as part 2 does.

    No step refers to this file or to the two modules, so the model loads without them.
    """
    numeric = task.X.select_dtypes("number").columns
    number_reader = chain(
        methodcaller("replace", GAP, np.nan, regex=True),
        methodcaller("fillna", np.nan),  # for pd.NA, which is no float
        methodcaller("astype", dict.fromkeys(numeric, float)),  # whose error names the column
    )
    text_readers = []
    for place, column in enumerate(categorical_columns(task.X)):
        text_readers.append((str(place), reader_of_categories(task.X[column]), [column]))
    encoder = encoder_for(task.X, number_reader, ColumnTransformer(text_readers))
    Z = encoder.fit_transform(task.X)
    renaming = chain(methodcaller("rename", columns=str), methodcaller("rename", columns=str.strip))
    model = make_pipeline(renaming, encoder, *fit_vote(name, Z, task))
    model.known_rows_ = known_rows
    return model.set_output(transform="default")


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
            groups = task.groups
            if splitter is StratifiedGroupKFold:  # before 1.8, its own shuffle spoils the strata
                folding = splitter(folds)
                groups = np.random.default_rng(repeat).permutation(len(codes))[groups]
            for train, test in folding.split(task.X, codes, groups):
                splits.append((train, some_rows(task, test, SCORED_ROWS)))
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
    is_right = pd.Series(predicted == task.y)
    right_by_class = is_right.groupby(task.y).mean()
    return 100 * right_by_class.mean()


def show_progress(text: str) -> None:
    print(f"\r{text}", end="", file=sys.stderr, flush=True)


def cross_validate(task: Task, splits: list[Split]) -> tuple[pd.DataFrame, list[Models]]:
    """Return each split's scores and models."""
    with_boosting = task.kind == "number" or len(set(task.y)) <= MOST_BOOSTED_CLASSES
    scores = []
    models = []
    for number, (train, test) in enumerate(splits):
        show_progress(f"fold {number + 1} of {len(splits)}")
        fitted = fit_models(task.take(train), with_boosting)
        held_out = task.take(test)
        scores.append({name: score(held_out, fitted[name].predict(held_out.X)) for name in fitted})
        models.append(fitted)
    return pd.DataFrame(scores), models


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
    lost = pd.Series(0.0, index=task.X.columns)
    for number, ((_, test), model) in enumerate(zip(splits, models, strict=True)):
        show_progress(f"shuffling columns, fold {number + 1} of {len(splits)}")
        rows = some_rows(task, test, SHUFFLED_ROWS)
        copies = max(SHUFFLED_ROWS // len(rows), 1)  # a few rows are shuffled several times
        held_out = task.take(np.tile(rows, copies))
        encoder = model[0]
        vote = model[1:]
        Z = encoder.transform(held_out.X)  # once, since encoding costs more than voting
        sources = np.array([name.partition("__")[2] for name in encoder.get_feature_names_out()])
        intact = score(held_out, vote.predict(Z))
        other_rows = rng.permutation(Z)
        for name in task.X.columns:
            shuffled = np.where(sources == name, other_rows, Z)
            lost[name] += intact - score(held_out, vote.predict(shuffled))
    print(file=sys.stderr)
    return lost.sort_values(ascending=False, kind="stable") / len(splits)


def scores_of_single_columns(task: Task, splits: list[Split]) -> pd.Series:
    """Return the held-out score of a decision tree that sees one column only."""
    if task.kind == "classes":
        tree = DecisionTreeClassifier(min_samples_leaf=2, class_weight="balanced", random_state=0)
    else:
        tree = DecisionTreeRegressor(min_samples_leaf=2, random_state=0)
    ranks = task.X.rank(method="dense").fillna(0).to_numpy()  # numbers, also for text and gaps
    points = pd.Series(0.0, index=task.X.columns)
    for train, test in splits:
        sample = some_rows(task, train, SCORED_ROWS)
        held_out = task.take(test)
        for name, column in zip(task.X.columns, ranks.T, strict=True):
            tree.fit(column[sample, None], task.y[sample])
            points[name] += score(held_out, tree.predict(column[test, None]))
    return points / len(splits)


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


def print_advice(decisive: pd.Series, label: str, summary: pd.DataFrame, winner: str) -> None:
    for name, points in decisive.items():
        print(
            f"{name!r} alone nearly decides {label!r}: it scores {points:.1f}. "
            "If it would not be known before the label is, name it with --drop."
        )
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
def draw(models: Models, held_out: Task, label: str, importance: pd.Series, to: str | Path) -> None:
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    *panels, bars = figure.subplots(1, 3)
    for panel, (name, model) in zip(panels, models.items(), strict=True):
        draw_rows(panel, model, held_out)
        panel.set(title=f"Held-out rows, {name}", xticks=[], yticks=[])
    last = panels[-1]
    if held_out.kind == "number":
        figure.colorbar(last.collections[0], ax=last, label=SHORT_NAME.format(label))
    elif len(set(held_out.y)) <= COLOURS:
        last.legend(title=SHORT_NAME.format(label), fontsize=8)

    top = importance.head(MOST_SHOWN)
    names = [SHORT_NAME.format(name) for name in top.index]
    bars.barh(range(len(top)), top, tick_label=names, color="grey")
    bars.invert_yaxis()
    bars.set(title="Which columns matter", xlabel="points lost when the column is shuffled")
    figure.savefig(to, dpi=100)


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
        entry = " " + SHORT_NAME.format(value)  # a legend hides names that start with _
        panel.scatter(members[:, 0], members[:, 1], s=14, label=entry)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="a table whose first line names the columns")
    parser.add_argument("label", nargs="?", help="the column of classes, or of a number")
    parser.add_argument("group", nargs="?", help="the column that names each row's subject")
    parser.add_argument("--kind", choices=LEARNERS, help="how to read the label")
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


def codes_among(given: argparse.Namespace, cells: pd.DataFrame) -> list[str]:
    """Return a file's columns of classes and of subjects, in which 007 is not 7."""
    wanted = filter(None, [given.label, given.group])
    label, *group = find_columns(wanted, cells.columns.to_series())
    return [label, *group] if (given.kind or kind_of(cells[label])) == "classes" else group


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

            table = read_table(given.csv, given.sep, given.encoding, partial(codes_among, given))
            label = given.label
        options = {name: getattr(given, name) for name in ("group", "kind", "drop", "keep", "save")}
        did_it_help(table, label, **options)
    except ModuleNotFoundError as problem:
        sys.exit(f"error: {problem}. To read a file, copy read_table.py beside this script")
    except (OSError, ValueError) as problem:
        sys.exit(f"error: {problem}")


if __name__ == "__main__":
    main()
