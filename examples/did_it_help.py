"""Does a learned metric help on your table, by how much, and through which columns?

    python did_it_help.py                      # on scikit-learn's wines
    python did_it_help.py visits.csv diagnosis patient

From Python, call `did_it_help(frame, "diagnosis", "patient")`. Name the group column if a
subject has several rows: a plain cross-validation flatters such data.
"""

import argparse
import csv
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from sklearn import model_selection
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.inspection import permutation_importance
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import ldmlt
import smml

NOTHING = "no learning"
LEARNERS: dict[str, dict[str, Any]] = {
    "classes": {NOTHING: None, "ldmlt.fit": ldmlt.fit, "smml.fit": smml.fit},
    "number": {NOTHING: None, "ldmlt.fit_regression": ldmlt.fit_regression},  # SMML needs classes
}
FOLDS, REPEATS = 5, 3
LEAST_ROWS = 20
MOST_CLASSES = 20  # a numeric label with more values is a number to predict
MOST_CATEGORIES = 30  # of a text column; rarer ones are pooled
MOST_SHOWN = 15  # columns in the picture

Split = tuple[np.ndarray, np.ndarray]


def did_it_help(
    table: pd.DataFrame,
    label: str,
    group: str | None = None,
    *,
    kind: str | None = None,
    picture: str | Path = "did_it_help.png",
) -> tuple[pd.DataFrame, pd.Series]:
    """Print the verdict and draw the picture; return the scores and the columns' importance.

    `kind` is "classes" or "number"; by default the label's values decide.
    """
    X, y, groups = columns_of(table, label, group)
    many_numbers = pd.api.types.is_numeric_dtype(y) and y.nunique() > MOST_CLASSES
    kind = kind or ("number" if many_numbers else "classes")
    splits = list(splits_of(y, groups, kind))
    folds = len(splits) // REPEATS

    scores = pd.DataFrame(columns=list(LEARNERS[kind]), dtype=float)
    first_models = []
    for number, (train, test) in enumerate(splits):
        print(f"\rfold {number + 1} of {len(splits)}", end="", file=sys.stderr, flush=True)
        models = fitted(X.iloc[train], y.iloc[train], groups, train, kind)
        scores.loc[number] = [100 * m.score(X.iloc[test], y.iloc[test]) for m in models.values()]
        first_models += [models] * (number < folds)
    summary = gains(scores, folds)
    best = summary["gain"].idxmax()

    drops = []
    for number, (models, (_, test)) in enumerate(zip(first_models, splits, strict=False)):
        print(f"\rshuffling columns, fold {number + 1} of {folds}", end="", file=sys.stderr)
        found = permutation_importance(models[best], X.iloc[test], y.iloc[test], random_state=0)
        drops.append(100 * found.importances_mean)
    importance = pd.Series(np.mean(drops, axis=0), X.columns).sort_values(ascending=False)
    print(file=sys.stderr)

    test = splits[0][1]
    shown = {name: first_models[0][name] for name in (NOTHING, best)}
    draw(shown, X.iloc[test], y.iloc[test], importance, kind).savefig(picture, dpi=100)
    unit = "% of held-out rows classed right" if kind == "classes" else "% of variance explained"
    print(f"{len(X):,} rows; {label!r} is read as {'a ' * (kind == 'number')}{kind}.")
    print(f"Read as categories: {list(X.select_dtypes(exclude='number').columns)}\n")
    print(f"{unit} by 5 nearest neighbours, and the gain's 95% interval:")
    print(summary.to_string(float_format="{:.1f}".format, na_rep=""))
    print(f"\nPoints lost when a column is shuffled, under {best}:")
    print(importance.head().to_string(float_format="{:.1f}".format))
    print(f"\nWrote {picture}.\n{conclusion(best, summary.loc[best])}")
    return summary, importance


def columns_of(table: pd.DataFrame, label: str, group: str | None) -> tuple[Any, Any, Any]:
    """Return the features, the labels and the groups of the rows that have the last two."""
    named = [label] if group is None else [label, group]
    for name in named:
        if name not in table.columns:
            raise ValueError(f"there is no column {name!r}; the table has {list(table.columns)}")
    kept = table.dropna(subset=named)
    if len(kept) < len(table):
        print(f"Left out {len(table) - len(kept):,} rows with a gap in {named}.")
    if len(kept) < LEAST_ROWS or kept.shape[1] == len(named):
        raise ValueError(f"{LEAST_ROWS} rows and another column are needed; got {kept.shape}")
    kept = kept.infer_objects()
    for name, column in kept.drop(columns=named[1:]).select_dtypes(["object", "string"]).items():
        refuse_spoiled_numbers(str(name), column.dropna().astype(str))
    X = kept.drop(columns=named).rename(columns=str)
    numeric = X.select_dtypes("number").columns
    X = X.astype({name: float if name in numeric else str for name in X.columns})
    return X, kept[label], None if group is None else kept[group].to_numpy()


def refuse_spoiled_numbers(name: str, text: pd.Series) -> None:
    """One stray cell, or a decimal comma, would turn a column of numbers into categories."""
    spoiled = text[pd.to_numeric(text, errors="coerce").isna()]
    numbers = text[text.str.fullmatch(r"[-+\u2212($€£\s]*\d[\d.,'\s]*[)%$€£]?")]
    if len(spoiled) and len(numbers) > len(text) / 2 and numbers.nunique() > FOLDS:
        raise ValueError(
            f"column {name!r} looks like numbers, but row {spoiled.index[0]} holds "
            f"{spoiled.iloc[0]!r}: write numbers as 1234.5, and leave gaps empty"
        )


def splits_of(y: pd.Series, groups: Any, kind: str) -> Iterator[Split]:
    folds = FOLDS if groups is None else min(FOLDS, len(set(groups)))
    if folds < 3:
        raise ValueError(f"3 groups are needed, two to learn from and one to test; got {folds}")
    name = "Stratified" * (kind == "classes") + "Group" * (groups is not None) + "KFold"
    for repeat in range(REPEATS):
        splitter = getattr(model_selection, name)(folds, shuffle=True, random_state=repeat)
        yield from splitter.split(y, pd.factorize(y)[0], groups)


def fitted(X: pd.DataFrame, y: pd.Series, groups: Any, rows: Any, kind: str) -> dict[str, Pipeline]:
    """Fit every step on the training rows alone; return a model for each learner."""
    numbers = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
    categories = OneHotEncoder(
        min_frequency=2, max_categories=MOST_CATEGORIES, handle_unknown="infrequent_if_exist"
    )
    numeric = list(X.select_dtypes("number").columns)
    encoder = make_column_transformer((numbers, numeric), remainder=categories, sparse_threshold=0)
    Z, models = encoder.fit_transform(X), {}
    for name, learn in LEARNERS[kind].items():
        L = np.eye(Z.shape[1])
        if learn is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "learning did not help")  # the scores will say
                L = ldmlt.components(learn(Z, y, groups=None if groups is None else groups[rows]))
        voter = KNeighborsClassifier() if kind == "classes" else KNeighborsRegressor()
        metric = FunctionTransformer(lambda A, L=L: A @ L.T)
        models[name] = make_pipeline(encoder, metric, voter.fit(Z @ L.T, y))
    return models


def gains(scores: pd.DataFrame, folds: int) -> pd.DataFrame:
    """Return each mean score, and its gain over no learning with a 95% interval.

    Folds share their training rows, so a plain t-interval is too narrow. Nadeau and Bengio's
    correction adds the ratio of test to training rows to the usual 1 / (number of scores).
    """
    each = scores.drop(columns=NOTHING).sub(scores[NOTHING], axis=0)
    error = each.std() * np.sqrt(1 / len(each) + 1 / (folds - 1))
    gain, reach = each.mean(), stats.t.ppf(0.975, len(each) - 1) * error
    found = {"score": scores.mean(), "gain": gain, "from": gain - reach, "to": gain + reach}
    return pd.DataFrame(found, scores.columns)


def conclusion(name: str, row: pd.Series) -> str:
    interval = f"{row['gain']:+.1f} points, between {row['from']:+.1f} and {row['to']:+.1f}"
    if row["from"] > 0:
        return f"A learned metric helps here: {name} changes the score by {interval}."
    if row["to"] < 0:
        return f"A learned metric does harm here: at best, {name} changes the score by {interval}."
    return f"These rows do not show that a learned metric helps: {name} gives {interval}."


def draw(
    models: dict[str, Pipeline], X: pd.DataFrame, y: pd.Series, importance: pd.Series, kind: str
) -> Figure:
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    *panels, bars = figure.subplots(1, 3)
    for panel, (name, model) in zip(panels, models.items(), strict=True):
        E = np.pad(model[:-1].transform(X), ((0, 0), (0, 1)))  # so that one column can be drawn
        points = PCA(2, random_state=0).fit_transform(E)
        if kind == "number":
            dots = panel.scatter(*points.T, c=y.astype(float), s=14)
        else:
            for value in y.value_counts().index:
                panel.scatter(*points[(y == value).to_numpy(bool)].T, s=14, label=str(value))
        panel.set(title=f"Held-out rows, {name}", xticks=[], yticks=[])
    if kind == "number":
        figure.colorbar(dots, ax=panel, label=y.name)
    elif y.nunique() <= 10:  # as many as there are colours
        panel.legend(title=y.name, fontsize=8)
    top = importance.head(MOST_SHOWN)[::-1]
    bars.barh(top.index, top, color="grey")
    bars.set(title="Which columns matter", xlabel="points lost when the column is shuffled")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="a table whose first line names the columns")
    parser.add_argument("label", nargs="?", help="the column of classes, or of a number")
    parser.add_argument("group", nargs="?", help="the column that names each row's subject")
    parser.add_argument("--kind", choices=LEARNERS, help="how to read the label")
    given = parser.parse_args()
    try:
        if given.csv is None:
            table, given.label = load_wine(as_frame=True).frame, "target"
        else:
            table = pd.read_csv(given.csv, sep=None, engine="python", encoding="utf-8-sig")
            table.index += 2  # so that messages count rows as a spreadsheet does
        did_it_help(table, given.label, given.group, kind=given.kind)
    except (OSError, ValueError, csv.Error) as problem:
        sys.exit(f"error: {problem}")


if __name__ == "__main__":
    main()
