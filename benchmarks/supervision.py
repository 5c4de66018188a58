"""Labels that are more than one class a row: groups, label sets, pairs and triplets.

Every figure is a loss in per cent, and ours are means over three seeds or folds.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import f1_score
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.neighbors import KNeighborsRegressor, NearestNeighbors

import ldmlt
import smml
from benchmarks.data import GROUPED, MULTILABEL, Catalog, Fold
from benchmarks.measure import error, progress, table, unlearned
from benchmarks.methods import lda

TRIPLETS = 3000
LOOK_ALIKES = 5  # a dissimilar row is one of so many that are nearest to the anchor
SHOWN = 10  # rows that a search shows
CLICKED = ("waveform", "vehicle", "texture", "splice", "heart")


def under(fold: Fold, metric: Any) -> Fold:
    return fold.mapped(partial(ldmlt.transform, M=metric))


def over_seeds(fold: Fold, learn: Callable[..., Any], loss: Callable[[Fold], float]) -> float:
    return float(np.mean([loss(under(fold, learn(random_state=seed))) for seed in range(3)]))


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


def missed_matches(fold: Fold) -> float:
    """Return 100 less the mean average precision, as half the test rows query the others."""
    (queries, stored), (wanted, labels) = (np.array_split(a, 2) for a in fold[2:])
    hits = labels[euclidean_distances(queries, stored).argsort()] == wanted[:, None]
    hits = hits[hits.any(axis=1)]
    precision = hits.cumsum(axis=1) / np.arange(1, len(stored) + 1)
    return 100 * (1 - np.mean(np.sum(precision * hits, axis=1) / hits.sum(axis=1)))


def mined_triplets(fold: Fold) -> np.ndarray:
    """Give random anchors any classmate, and a look-alike from another class."""
    triplets = ldmlt.select_triplets(fold.X, fold.y, strategy="random", n_triplets=TRIPLETS)
    anchors, Z = triplets[:, 0], fold.prepared(None).X
    D = np.where(fold.y[anchors, None] == fold.y, np.inf, euclidean_distances(Z[anchors], Z))
    nth = np.random.default_rng(0).integers(LOOK_ALIKES, size=TRIPLETS)
    triplets[:, 2] = D.argsort()[np.arange(TRIPLETS), nth]
    return triplets


def hard_negatives(catalog: Catalog) -> Iterator[list[Any]]:
    for data in catalog.each(["banking77", "django"]):
        progress(f"{data.name}: hard negatives")
        train, test = np.flatnonzero(data.split == 0), np.flatnonzero(data.split == 1)
        if data.name == "banking77":  # its rows are sorted by class; django's queries come first
            test = np.random.default_rng(0).permutation(test)
        fold = data.fold(train, test)
        triplets = mined_triplets(fold)
        pairs = np.vstack([triplets[:, :2], triplets[:, ::2]])
        learners = [
            partial(ldmlt.fit_triplets, fold.X, triplets),
            partial(ldmlt.fit_triplets, fold.X, triplets, max_iter=10),
            partial(smml.fit_pairs, fold.X, pairs, np.arange(len(pairs)) < TRIPLETS),
        ]
        losses = [over_seeds(fold, learn, missed_matches) for learn in learners]
        yield [data.name, unlearned([fold], missed_matches), *losses]


def matching_pairs(catalog: Catalog) -> Iterator[list[Any]]:
    for data in catalog.each(["django"]):
        progress(f"{data.name}: matching pairs")
        (fold,) = data.raw_folds()
        learners = [partial(ldmlt.fit, fold.X, fold.y, strength=t) for t in (None, 1)]
        losses = [over_seeds(fold, learn, missed_matches) for learn in learners]
        yield [data.name, unlearned([fold], missed_matches), *losses]


def clicked_triplets(fold: Fold) -> np.ndarray:
    """Take both the right and the wrong row from the few that a search on z-scores shows."""
    rng = np.random.default_rng(0)
    search = NearestNeighbors(n_neighbors=SHOWN).fit(fold.prepared(None).X)
    triplets = []
    for anchor, shown in enumerate(search.kneighbors(return_distance=False)):
        right = shown[fold.y[shown] == fold.y[anchor]]
        wrong = shown[fold.y[shown] != fold.y[anchor]]
        if len(right) and len(wrong):
            triplets += [(anchor, rng.choice(right), rng.choice(wrong)) for _ in range(3)]
    return np.array(triplets)


def clicks(catalog: Catalog) -> Iterator[list[Any]]:
    for data in catalog.each(CLICKED):
        progress(f"{data.name}: clicks")
        folds = [data.random_fold(seed) for seed in range(3)]
        errors = [error(fold, ldmlt.fit_triplets(fold.X, clicked_triplets(fold))) for fold in folds]
        yield [data.name, unlearned(folds, error), np.mean(errors)]


def run(catalog: Catalog) -> None:
    head = ["ldmlt.fit, no groups", "ldmlt.fit", "smml.fit", "Shrinkage LDA"]
    table("New subjects: 5-NN error in %", ["", "No learning", *head], grouped(catalog))
    head = ["", "No learning", "ldmlt.fit"]
    table("Label sets: 100 less the micro F1 of 10-NN", head, label_sets(catalog))
    head = ["", "No learning", "fit_triplets", "fit_triplets, max_iter=10", "smml.fit_pairs"]
    table("Hard negatives: 100 less the mean average precision", head, hard_negatives(catalog))
    head = ["", "No learning", "ldmlt.fit", "ldmlt.fit, strength=1"]
    table("Matching pairs: 100 less the mean average precision", head, matching_pairs(catalog))
    table("A log of clicks: 5-NN error in %", ["", "No learning", "fit_triplets"], clicks(catalog))
