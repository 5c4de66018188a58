"""Given triplets and pairs: how many it takes, and triplets that were mined or clicked.

SMML and ITML get the two pairs of each triplet. Every figure is a loss in per cent.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

import ldmlt
import smml
from benchmarks.data import Catalog, Dataset, Fold
from benchmarks.measure import (
    Settings,
    error,
    maps_apart,
    missed_matches,
    missed_precision,
    progress,
    table,
    unlearned,
)
from benchmarks.methods import as_pairs

COUNTS = (10, 30, 100, 300, 1000, 3000)
JUDGED = ("crabs", "penguins", "wine", "wdbc", "heart", "vehicle", "satimage", "digits")
MINED = ("satimage", "letter", "texture", "vehicle", "waveform", "digits")
MOST_ROWS = 800  # of a judged set, half of them to test
DRAWS = 2
TRIPLETS = 3000  # that are mined
LOOK_ALIKES = 5  # a mined dissimilar row is one of so many that are nearest to the anchor
SHOWN = 10  # rows that a search shows

NOTHING = "No learning"
ITML = "metric-learn ITML, given pairs"
OURS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "ldmlt.fit_triplets": ldmlt.fit_triplets,
    "smml.fit_pairs": lambda X, triplets: smml.fit_pairs(X, *as_pairs(triplets)),
}


def our_losses(fold: Fold, triplets: np.ndarray, loss: Callable[[Fold], float]) -> list[float]:
    metrics = [learn(fold.X, triplets) for learn in OURS.values()]
    return [loss(fold.mapped(partial(ldmlt.transform, M=M))) for M in metrics]


def random_triplets(fold: Fold, count: int) -> np.ndarray:
    return ldmlt.select_triplets(fold.X, fold.y, strategy="random", n_triplets=count)


# ---- From ten judgements to three thousand


def halves(data: Dataset, seed: int) -> Fold:
    rows = np.random.default_rng(seed).permutation(len(data.y))[:MOST_ROWS]
    return data.fold(*np.array_split(rows, 2))


def itml_loss(fold: Fold, triplets: np.ndarray, settings: Settings) -> float:
    fold = fold.prepared(None)
    maps, _ = maps_apart(ITML, [(fold.X, triplets)], settings)
    return missed_precision(fold.mapped(lambda X: X @ maps[0].T)) if maps else np.nan


def by_count(data: Dataset, settings: Settings) -> np.ndarray:
    """Return the losses as (methods, counts)."""
    folds = [halves(data, seed) for seed in range(DRAWS)]
    nothing = unlearned(folds, missed_precision)
    columns = []
    for count in COUNTS:
        progress(f"{data.name}: {count} judgements")
        losses = []
        for fold in folds:
            triplets = random_triplets(fold, count)
            ours = our_losses(fold, triplets, missed_precision)
            losses.append([nothing, *ours, itml_loss(fold, triplets, settings)])
        columns.append(np.mean(losses, axis=0))
    return np.transpose(columns)


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(COUNTS, losses, "k--" if name == NOTHING else "o-", ms=4, label=name)
    axes.set(xscale="log", xlabel="judgements", ylabel="100 less the mean average precision")
    axes.set_xticks(COUNTS, map(str, COUNTS))
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=100)


def growth(catalog: Catalog, settings: Settings) -> None:
    by_set = {data.name: by_count(data, settings) for data in catalog.each(JUDGED)}
    if not by_set:
        return
    names = [NOTHING, *OURS, "metric-learn ITML"]
    means = np.mean(list(by_set.values()), axis=0)
    for title, losses in (*by_set.items(), ("Mean", means)):
        rows = [[name, *row] for name, row in zip(names, losses, strict=True)]
        table(f"{title}: 100 less the mean average precision", ["", *map(str, COUNTS)], rows)
    if settings.plot:
        plot(dict(zip(names, means, strict=True)), settings.plot)


# ---- Triplets that are not drawn at random


def mined_triplets(fold: Fold) -> np.ndarray:
    """Give random anchors any classmate, and a look-alike from another class."""
    triplets = random_triplets(fold, TRIPLETS)
    anchors, Z = triplets[:, 0], fold.prepared(None).X
    D = np.where(fold.y[anchors, None] == fold.y, np.inf, euclidean_distances(Z[anchors], Z))
    nth = np.random.default_rng(0).integers(LOOK_ALIKES, size=TRIPLETS)
    triplets[:, 2] = D.argsort()[np.arange(TRIPLETS), nth]
    return triplets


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


MAKERS: dict[str, Callable[[Fold], np.ndarray]] = {
    "Clicks": clicked_triplets,
    "Mined negatives": mined_triplets,
    "The paper's boundary triplets": lambda fold: ldmlt.select_triplets(fold.X, fold.y),
}


def tables(catalog: Catalog) -> Iterator[list[Any]]:
    folds = [data.random_fold(0) for data in catalog.each(MINED)]
    nothing = np.array([unlearned([fold], error) for fold in folds])
    for name, make in MAKERS.items() if folds else ():
        progress(name)
        errors = np.array([our_losses(fold, make(fold), error) for fold in folds])
        yield [name, nothing.mean(), *errors.mean(axis=0), np.max(errors - nothing[:, None])]


def embeddings(catalog: Catalog) -> Iterator[list[Any]]:
    for data in catalog.each(["banking77", "django"]):
        progress(f"{data.name}: mined negatives")
        train, test = np.flatnonzero(data.split == 0), np.flatnonzero(data.split == 1)
        if data.name == "banking77":  # its rows are sorted by class; django's queries come first
            test = np.random.default_rng(0).permutation(test)
        fold = data.fold(train, test)
        losses = our_losses(fold, mined_triplets(fold), missed_matches)
        yield [data.name, unlearned([fold], missed_matches), *losses]


def run(catalog: Catalog, settings: Settings) -> None:
    """given triplets and pairs beside ITML, and mined or clicked ones"""
    with threadpool_limits(1):
        growth(catalog, settings)
        head = ["", NOTHING, *OURS]
        table("Tables: mean 5-NN error in %", [*head, "Most harm to a set"], tables(catalog))
        table("Mined negatives: 100 less the mean average precision", head, embeddings(catalog))
