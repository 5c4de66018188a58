"""Given triplets and pairs: how many it takes, and each way of making them.

SMML and ITML get the two pairs of each triplet. Every figure is a loss in per cent.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import ldmlt
import smml
from benchmarks.data import Catalog, Dataset, Fold
from benchmarks.measure import (
    Settings,
    error,
    maps_apart,
    missed_precision,
    progress,
    table,
    unlearned,
)
from benchmarks.methods import as_pairs
from benchmarks.ways import WAYS, random_triplets

COUNTS = (10, 30, 100, 300, 1000, 3000)
JUDGED = ("crabs", "penguins", "wine", "wdbc", "heart", "vehicle", "satimage", "digits")
TABLES = ("satimage", "letter", "texture", "vehicle", "waveform", "digits")
MOST_ROWS = 800  # of a judged set, half of them to test
MOST_TABLE_ROWS = 2000
DRAWS = 2

NOTHING = "No learning"
ITML = "metric-learn ITML, given pairs"
OURS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "ldmlt.fit_triplets": ldmlt.fit_triplets,
    "smml.fit_pairs": lambda X, triplets: smml.fit_pairs(X, *as_pairs(triplets)),
}


def our_losses(fold: Fold, triplets: np.ndarray, loss: Callable[[Fold], float]) -> list[float]:
    metrics = [learn(fold.X, triplets) for learn in OURS.values()]
    return [loss(fold.mapped(partial(ldmlt.transform, M=M))) for M in metrics]


# ---- From ten judgements to three thousand


def halves(data: Dataset, seed: int, most: int = MOST_ROWS) -> Fold:
    rows = np.random.default_rng(seed).permutation(len(data.y))[:most]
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


# ---- Each way of making them


def by_way(catalog: Catalog, loss: Callable[[Fold], float]) -> Iterator[list[Any]]:
    folds = [halves(data, 0, MOST_TABLE_ROWS) for data in catalog.each(TABLES)]
    for name, make in WAYS.items() if folds else ():
        progress(name)
        judged = list(map(make, folds))
        nothing = np.array([unlearned([fold], loss) for fold, _ in judged])
        ours = np.array([our_losses(fold, triplets, loss) for fold, triplets in judged])
        yield [name, nothing.mean(), *ours.mean(axis=0), np.max(ours - nothing[:, None])]


def run(catalog: Catalog, settings: Settings) -> None:
    """given triplets and pairs beside ITML, and each way of making them"""
    with threadpool_limits(1):
        growth(catalog, settings)
        head = ["", NOTHING, *OURS]
        for title, loss in ("5-NN error in %", error), ("search loss", missed_precision):
            table(f"Tables: mean {title}", [*head, "Most harm to a set"], by_way(catalog, loss))
