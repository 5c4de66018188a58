"""Ordinary data on which a wrong start, or a fit that goes on too long, does harm."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from benchmarks.compare import NOTHING, OURS, mapped
from benchmarks.data import Catalog, Dataset, Fold
from benchmarks.measure import error, progress, table, unlearned

DRAWS = 5
TEST_ROWS = 1000

Rng = np.random.Generator


def with_test_rows(X: np.ndarray, y: np.ndarray) -> Fold:
    return Fold(X[TEST_ROWS:], y[TEST_ROWS:], X[:TEST_ROWS], y[:TEST_ROWS])


def spectra(rng: Rng) -> Fold:
    """Four substances, each with a faint peak on a smooth baseline that differs in every row."""
    y, channels = rng.integers(4, size=TEST_ROWS + 600), np.linspace(-1, 1, 40)
    peaks = 0.3 * np.exp(-(((channels - rng.uniform(-1, 1, (4, 1))) / 0.05) ** 2))
    baselines = np.polynomial.legendre.legval(channels, 5 * rng.normal(size=(7, len(y))))
    return with_test_rows(rng.normal(peaks[y] + baselines, 0.1), y)


def crowd(rng: Rng) -> Fold:
    """A thousand round classes, for which the Euclidean distance is the best."""
    y = np.arange(TEST_ROWS + 20_000) % 1000
    return with_test_rows(rng.normal(rng.normal(size=(1000, 32))[y]), y)


def ten_pictures(data: Dataset, rng: Rng) -> Fold:
    """Two rows of each of five classes; their other rows are tested."""
    classes = rng.choice(np.unique(data.y), 5, replace=False)
    members = [rng.permutation(np.flatnonzero(data.y == label)) for label in classes]
    train = np.concatenate([rows[:2] for rows in members])
    return data.fold(train, np.setdiff1d(np.concatenate(members), train))


def half_shuffled(data: Dataset, rng: Rng) -> Fold:
    test, train = np.split(rng.permutation(len(data.y)), [TEST_ROWS])
    fold = data.fold(train, test)
    half = len(train) // 2
    return fold._replace(y=np.r_[rng.permutation(fold.y[:half]), fold.y[half:]])


def ten_cases(data: Dataset, rng: Rng) -> Fold:
    """Ten rows of one class are known, beside most rows of all the others."""
    data = data._replace(y=data.y == rng.choice(data.y))
    cases, others = (rng.permutation(np.flatnonzero(data.y == kind)) for kind in (True, False))
    return data.fold(np.r_[cases[:10], others[TEST_ROWS:]], np.r_[cases[10:], others[:TEST_ROWS]])


def missed_cases(fold: Fold) -> float:
    """Return 100 less the ROC's area, for the distance to a case over that to any other row."""
    to_case, to_other = (
        NearestNeighbors(n_neighbors=1).fit(fold.X[rows]).kneighbors(fold.X_test)[0][:, 0]
        for rows in (fold.y, ~fold.y)
    )
    return 100 * roc_auc_score(fold.y_test, np.arctan2(to_case, to_other))


def cases(catalog: Catalog) -> Iterator[tuple[str, Callable[[Rng], Fold], Callable[[Fold], float]]]:
    """Yield each case's name, how to draw it, and its loss."""
    for data in catalog.each(["glyphs"]):
        yield "Ten pictures, 1-NN", partial(ten_pictures, data), partial(error, k=1)
    for data in catalog.each(["letter"]):
        yield "Half of the labels shuffled", partial(half_shuffled, data), error
        yield "Ten known cases, ROC", partial(ten_cases, data), missed_cases
    if "made_up" in catalog.names:
        yield "Spectra", spectra, error
        yield "A thousand classes", crowd, error


def run(catalog: Catalog) -> None:
    rows: list[list[Any]] = []
    for name, draw, loss in cases(catalog):
        progress(name)
        folds = [draw(np.random.default_rng(seed)) for seed in range(DRAWS)]
        losses = [
            [loss(mapped(method, fold, seed)) for method in OURS] for seed, fold in enumerate(folds)
        ]
        rows.append([name, unlearned(folds, loss), *np.mean(losses, axis=0)])
    table("Where a fit can do harm: error in %", ["", NOTHING, *OURS], rows)
