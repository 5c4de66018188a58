"""Cross-validate the neighbour votes and their rivals on a task. did_it_help.py uses this."""

import sys

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import (
    StratifiedGroupKFold,
    StratifiedKFold,
    cross_val_score,
    cross_validate,
)
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from table_model import NOTHING, REGRESSION, BalancedVote, LearnedMetric, nearest_first
from table_task import MOST_CATEGORIES, Task

NEIGHBOURS = 5
REPEATS = 3  # of the cross-validation
MOST_REPEATED_ROWS = 2000  # a longer table is cross-validated once
SCORED_ROWS = 1000  # of a fold, at most
SHUFFLED_ROWS = 200  # of a fold, about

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

LEARNERS = {"classes": [NOTHING, "ldmlt.fit", "smml.fit"], "number": [NOTHING, REGRESSION]}
VOTES = {
    "classes": BalancedVote(NEIGHBOURS, weights=nearest_first, algorithm="brute"),
    "number": KNeighborsRegressor(NEIGHBOURS, algorithm="brute"),
}
RIVALS = {
    "classes": {
        "logistic regression": LogisticRegression(class_weight="balanced"),
        "gradient boosting": HistGradientBoostingClassifier(
            class_weight="balanced", **BOOSTING_OPTIONS
        ),
        "always the commonest class": DummyClassifier(),
    },
    "number": {
        "ridge regression": Ridge(),
        "gradient boosting": HistGradientBoostingRegressor(**BOOSTING_OPTIONS),
        "always the mean": DummyRegressor(),
    },
}
CLASS_LIMITS = {"logistic regression": 300, "gradient boosting": 30}  # each class costs time
TREES = {
    "classes": DecisionTreeClassifier(min_samples_leaf=2, class_weight="balanced"),
    "number": DecisionTreeRegressor(min_samples_leaf=2),
}
SCORERS = {"classes": "balanced_accuracy", "number": "r2"}

Split = tuple[np.ndarray, np.ndarray]  # the row numbers to learn from, and those to test


def model_for(name: str, task: Task) -> Pipeline:
    """Return the unfitted model of one row of the report."""
    is_category = np.isin(task.reader.columns, task.reader.categorical)
    z_scores = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
    one_hot = OneHotEncoder(
        min_frequency=2,
        max_categories=MOST_CATEGORIES,
        handle_unknown="infrequent_if_exist",
        sparse_output=False,
    )
    encoder = make_column_transformer((z_scores, ~is_category), (one_hot, is_category))
    encoder.set_output(transform="default")  # also where a saved model meets other settings
    if name in RIVALS[task.kind]:
        return make_pipeline(encoder, LearnedMetric(NOTHING), RIVALS[task.kind][name])
    return make_pipeline(encoder, LearnedMetric(name), clone(VOTES[task.kind]))


def splits_of(task: Task) -> list[Split]:
    """Return the folds of each repeat in turn, with a bounded number of rows to test."""
    repeats = REPEATS if len(task.y) <= MOST_REPEATED_ROWS else 1
    splits = []
    for repeat in range(repeats):
        if task.groups is None:
            folding = StratifiedKFold(task.folds, shuffle=True, random_state=repeat)
            groups = None
        else:
            folding = StratifiedGroupKFold(task.folds)  # before 1.8, its shuffle spoils the strata
            groups = np.random.default_rng(repeat).permutation(len(task.y))[task.groups]
        for train, test in folding.split(task.X, task.strata, groups):
            splits.append((train, some_rows(task, test, SCORED_ROWS)))
    return splits


def some_rows(task: Task, rows: np.ndarray, most: int) -> np.ndarray:
    """Return about `most` of these rows, at random. Each class gets an equal allowance."""
    if len(rows) <= most:
        return rows
    shuffled = np.random.default_rng(0).permutation(rows)
    by_class = pd.Series(shuffled).groupby(task.strata[shuffled])
    allowance = max(most // by_class.ngroups, 1)
    return by_class.head(allowance).to_numpy()


def try_models(task: Task, splits: list[Split]) -> tuple[pd.DataFrame, dict[str, list[Pipeline]]]:
    """Return each model's score, in %, and its fit on each split."""
    scores = {}
    models = {}
    for name in [*LEARNERS[task.kind], *RIVALS[task.kind]]:
        if len(set(task.strata)) > CLASS_LIMITS.get(name, np.inf):
            print(f"Did not try {name}: it is slow beyond {CLASS_LIMITS[name]} classes.")
            continue
        print(f"trying {name}", file=sys.stderr)
        tried = cross_validate(
            model_for(name, task),
            task.X,
            task.y,
            cv=splits,
            scoring=SCORERS[task.kind],
            params={"learnedmetric__groups": task.groups},
            return_estimator=True,
            error_score="raise",
        )
        scores[name] = 100 * tried["test_score"]
        models[name] = tried["estimator"]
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
    """Return the points that each split's model loses, on average, when a column is shuffled."""
    print("shuffling the columns", file=sys.stderr)
    lost = []
    for (_, test), model in zip(splits, models, strict=False):
        rows = np.resize(some_rows(task, test, SHUFFLED_ROWS), SHUFFLED_ROWS)  # a few rows repeat
        shuffled = permutation_importance(
            model,
            task.X[rows],
            task.y[rows],
            scoring=SCORERS[task.kind],
            n_repeats=1,
            random_state=0,
        )
        lost.append(100 * shuffled.importances_mean)
    importance = pd.DataFrame(lost, columns=task.reader.columns).mean()
    return importance.sort_values(ascending=False, kind="stable")


def scores_of_single_columns(task: Task, splits: list[Split]) -> pd.Series:
    """Return the held-out score of a decision tree that sees one column only."""
    samples = [(some_rows(task, train, SCORED_ROWS), test) for train, test in splits]
    ranks = pd.DataFrame(task.X, columns=task.reader.columns).rank().fillna(0)
    points = {}
    for name in ranks:
        scores = cross_val_score(
            TREES[task.kind], ranks[[name]], task.y, cv=samples, scoring=SCORERS[task.kind]
        )
        points[name] = 100 * scores.mean()
    return pd.Series(points)
