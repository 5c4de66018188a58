"""Labels that are not plain classes: numbers, groups, label sets and matching pairs.

Every figure is a loss in per cent, and ours are means over three seeds or folds.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.neighbors import KNeighborsRegressor

import ldmlt
import smml
from benchmarks.compare import three_folds
from benchmarks.data import GROUPED, MULTILABEL, REGRESSION, Catalog, Fold
from benchmarks.measure import error, missed_matches, progress, table, unlearned
from benchmarks.methods import lda


def under(fold: Fold, metric: Any) -> Fold:
    return fold.mapped(partial(ldmlt.transform, M=metric))


def over_seeds(fold: Fold, learn: Callable[..., Any], loss: Callable[[Fold], float]) -> float:
    return float(np.mean([loss(under(fold, learn(random_state=seed))) for seed in range(3)]))


def unexplained(fold: Fold) -> float:
    return 100 * (1 - KNeighborsRegressor(10).fit(fold.X, fold.y).score(fold.X_test, fold.y_test))


def regression(catalog: Catalog) -> Iterator[list[Any]]:
    for data in catalog.each(REGRESSION):
        progress(data.name)
        folds, losses = three_folds(data, len(data.y)), []
        for seed, fold in enumerate(folds):
            ours = under(fold, ldmlt.fit_regression(fold.X, fold.y, random_state=seed))
            pls = fold.mapped(PLSRegression(4).fit(fold.X, fold.y).transform)
            losses.append([unexplained(ours), unexplained(pls)])
        yield [data.name, unlearned(folds, unexplained), *np.mean(losses, axis=0)]


def grouped(catalog: Catalog) -> Iterator[list[Any]]:
    for data in catalog.each(GROUPED):
        progress(data.name)
        assert data.group is not None
        folds, errors = [], []
        for train, test in StratifiedGroupKFold(5).split(data.X, data.y, data.group):
            folds.append(fold := data.fold(train, test))
            metrics = [ldmlt.fit(fold.X, fold.y)]
            metrics += [m.fit(fold.X, fold.y, groups=data.group[train]) for m in (ldmlt, smml)]
            scaled = fold.prepared(None)
            L = lda(scaled.X, scaled.y, 0)
            errors.append([*(error(fold, M) for M in metrics), error(scaled, L.T @ L)])
        yield [data.name, unlearned(folds, error), *np.mean(errors, axis=0)]


def missed_f1(fold: Fold) -> float:
    votes = KNeighborsRegressor(10).fit(fold.X, fold.y).predict(fold.X_test)
    return 100 * (1 - f1_score(fold.y_test, votes >= 0.5, average="micro"))


def label_sets(catalog: Catalog) -> Iterator[list[Any]]:
    for data in catalog.each(MULTILABEL):
        progress(data.name)
        fold = data.fold(np.flatnonzero(data.split == 0), np.flatnonzero(data.split == 1))
        learned = over_seeds(fold, partial(ldmlt.fit, fold.X, fold.y), missed_f1)
        yield [data.name, unlearned([fold], missed_f1), learned]


def matching_pairs(catalog: Catalog) -> Iterator[list[Any]]:
    for data in catalog.each(["django"]):
        progress(f"{data.name}: matching pairs")
        (fold,) = data.raw_folds()
        learners = [partial(ldmlt.fit, fold.X, fold.y, strength=t) for t in (None, 1)]
        losses = [over_seeds(fold, learn, missed_matches) for learn in learners]
        yield [data.name, unlearned([fold], missed_matches), *losses]


def run(catalog: Catalog) -> None:
    head = ["", "No learning", "fit_regression", "PLS, 4 components"]
    table("Regression: variance that 10-NN leaves unexplained, in %", head, regression(catalog))
    head = ["ldmlt.fit, no groups", "ldmlt.fit", "smml.fit", "Shrinkage LDA"]
    table("New subjects: 5-NN error in %", ["", "No learning", *head], grouped(catalog))
    head = ["", "No learning", "ldmlt.fit"]
    table("Label sets: 100 less the micro F1 of 10-NN", head, label_sets(catalog))
    head = ["", "No learning", "ldmlt.fit", "ldmlt.fit, strength=1"]
    table("Matching pairs: 100 less the mean average precision", head, matching_pairs(catalog))
