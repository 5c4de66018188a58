"""Search and clustering, beside LDA and the minibatch NCA at their best settings.

A peer is tried at every setting of its grid. For each set and measure it gets the best of
them on the test rows, which favours it. Ours get one call, with no keyword but the strategy.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import ldmlt
from benchmarks.data import Catalog, Dataset, Fold
from benchmarks.measure import Settings, progress, retrieval_scores, table
from benchmarks.methods import lda, minibatch_nca

TABLES = (
    *("mfeat", "usps", "letter", "satimage", "vehicle", "vowel", "texture", "segment"),
    *("iris", "wine", "splice", "waveform", "spambase", "glass", "libras", "semeion"),
)
EMBEDDINGS = ("banking77", "hwu64", "clinc150", "banking77_mpnet")
MOST_TRAINING_ROWS = 6000  # of a table
MOST_TEST_ROWS = 1500

OURS = {"ldmlt.fit": "nearest", 'ldmlt.fit, "ranking"': "ranking"}
PEERS = {
    "LDA": [partial(lda, shrinkage=share) for share in (0.01, 0.03, 0.1, 0.3, 0.6, "auto")],
    "Minibatch NCA": [
        partial(minibatch_nca, size=size, rate=rate)
        for size in (32, 128, 512)
        for rate in (0.003, 0.01, 0.03)
    ],
}
COLUMNS = ["No learning", *OURS, *PEERS]


class Scores(NamedTuple):
    precision: float  # the mean average precision in per cent, each test row querying the others
    agreement: float  # the adjusted Rand index of k-means on the test rows, in per cent


def scores(E: np.ndarray, y: np.ndarray) -> Scores:
    clusters = KMeans(len(np.unique(y)), n_init=10, random_state=0).fit_predict(E)
    return Scores(retrieval_scores(E, y)[0], 100 * adjusted_rand_score(y, clusters))


def best(spaces: Iterable[np.ndarray], y: np.ndarray) -> Scores:
    return Scores(*np.max([scores(E, y) for E in spaces], axis=0))


def compare(fold: Fold) -> list[Scores]:
    """Return the scores of each of `COLUMNS`."""
    scaled = fold.prepared(None)
    found = [best([fold.X_test, scaled.X_test], fold.y_test)]
    for strategy in OURS.values():
        M = ldmlt.fit(fold.X, fold.y, strategy=strategy)
        found.append(scores(ldmlt.transform(fold.X_test, M), fold.y_test))
    for grid in PEERS.values():
        maps = (learn(scaled.X, scaled.y, 0) for learn in grid)
        found.append(best((scaled.X_test @ L.T for L in maps), fold.y_test))
    return found


def fold_of(data: Dataset) -> Fold:
    """Embeddings keep their own split. A table is tested on a third of its rows."""
    if data.name in EMBEDDINGS:
        return data.raw_folds()[0]
    n = len(data.y)
    test_size = min(MOST_TEST_ROWS, n // 3)
    train_size = min(MOST_TRAINING_ROWS, n - test_size)
    train, test = train_test_split(
        np.arange(n), train_size=train_size, test_size=test_size, stratify=data.y, random_state=0
    )
    return data.fold(train, test)


def report(title: str, results: dict[str, list[Scores]]) -> None:
    measures = ["mean average precision", "adjusted Rand index of k-means"]
    for number, measure in enumerate(measures):
        rows: list[list[Any]] = []
        for name, found in results.items():
            rows.append([name, *(each[number] for each in found)])
        rows.append(["mean", *np.mean([row[1:] for row in rows], axis=0)])
        table(f"{title}: {measure}, in %", ["", *COLUMNS], rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """search and clustering, beside LDA and the minibatch NCA at their best settings"""
    for title, names in (("Tables", TABLES), ("Embeddings", EMBEDDINGS)):
        results = {}
        for data in catalog.each(names):
            progress(data.name)
            with threadpool_limits(1):
                results[data.name] = compare(fold_of(data))
        if results:
            report(title, results)
