"""Score the default calls beside no learning and the peers, fold by fold.

Ours get the rows as they come; the peers get z-scores. Every figure is a loss in per cent.
"""

from collections.abc import Callable, Iterable
from importlib.util import find_spec

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

import ldmlt
import smml
from benchmarks.data import REGRESSION, Dataset, Fold
from benchmarks.measure import error, table, unlearned
from benchmarks.methods import METHODS

NOTHING = "No learning"
OURS = {"ldmlt.fit": ldmlt, "smml.fit": smml}
SLOW_PEERS = ["mlpack LMNN", "scikit-learn NCA"]
COLUMNS = [NOTHING, *OURS, *SLOW_PEERS, "Minibatch NCA", "Shrinkage LDA"]
MOST_ROWS = 1200  # of a set; the slow peers run on no more

Loss = Callable[[Fold], float]
Scores = dict[str, float]  # by method


def mapped(method: str, fold: Fold, seed: int) -> Fold:
    """Learn on a fold's training rows, and map all its rows into the learned space."""
    if method in OURS:
        L = ldmlt.components(OURS[method].fit(fold.X, fold.y, random_state=seed))
    else:
        fold = fold.prepared(None)
        if len(fold.X) < fold.X.shape[1]:  # dropping the unused directions spares the peers' time
            span = np.linalg.svd(fold.X, full_matrices=False)[2]
            fold = fold.mapped(lambda X: X @ span.T)
        L = METHODS[method](fold.X, fold.y, seed)
    return fold.mapped(lambda X: X @ L.T)


def scores(folds: list[Fold], loss: Loss = error) -> Scores:
    """Return each method's mean loss; a fold's number is its seed."""
    found = {NOTHING: unlearned(folds, loss)}
    for method in COLUMNS[1:]:
        too_large = method in SLOW_PEERS and len(folds[0].y) > MOST_ROWS
        if too_large or (method.startswith("mlpack") and not find_spec("mlpack")):
            found[method] = np.nan
        else:
            losses = [loss(mapped(method, fold, seed)) for seed, fold in enumerate(folds)]
            found[method] = float(np.mean(losses))
    return found


def three_folds(data: Dataset, most: int = MOST_ROWS) -> list[Fold]:
    rows = np.random.default_rng(0).permutation(len(data.y))[:most]
    splitter = KFold(3) if data.name in REGRESSION else StratifiedKFold(3)
    return [data.fold(rows[a], rows[b]) for a, b in splitter.split(rows, data.y[rows])]


def mean_of(rows: Iterable[Scores]) -> Scores:
    means = np.mean([[row[method] for method in COLUMNS] for row in rows], axis=0)
    return dict(zip(COLUMNS, means, strict=True))


def show(title: str, rows: dict[str, Scores]) -> None:
    table(title, ["", *COLUMNS], [[name, *map(row.get, COLUMNS)] for name, row in rows.items()])
