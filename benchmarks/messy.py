"""The default calls on spoiled and real-world data, beside no learning and the peers."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import ldmlt
from benchmarks import recipes, spoiled, supervision, text, traps
from benchmarks.compare import NOTHING, Scores, mean_of, scores, show, three_folds
from benchmarks.data import TABLES, WIDE, Catalog
from benchmarks.measure import Settings, missed_precision, progress, table

WORSE_BY = 2  # points above no learning that count as harm


def classes(catalog: Catalog, names: Iterable[str]) -> dict[str, Scores]:
    results = {}
    for data in catalog.each(names):
        progress(data.name)
        results[data.name] = scores(three_folds(data))
    return results


def embeddings(catalog: Catalog) -> dict[str, Scores]:
    results = {}
    for data in catalog.each(["banking77"]):
        train, test = np.flatnonzero(data.split == 0), np.flatnonzero(data.split == 1)
        train = np.random.default_rng(0).permutation(train)
        nth = np.zeros(len(train), int)  # a row's number within its class
        for label in np.unique(data.y):
            nth[data.y[train] == label] = np.arange(np.sum(data.y[train] == label))
        seen = data.y < data.y.max() / 2
        for name, rows in {
            "5 rows a class": (train[nth < 5], test),
            "10 rows a class, unseen classes": (train[(nth < 10) & seen[train]], test[~seen[test]]),
        }.items():
            progress(f"embeddings: {name}")
            results[name] = scores([data.fold(*rows)], missed_precision)
        fold = data.fold(*rows)
        gentle = fold.mapped(partial(ldmlt.transform, M=ldmlt.fit(fold.X, fold.y, strength=0.3)))
        table("Unseen classes", ["ldmlt.fit(strength=0.3)"], [[missed_precision(gentle)]])
    return results


def run(catalog: Catalog, settings: Settings) -> None:
    """spoiled sets, tables, wide data, traps, recipes, text, regression, groups, label sets"""
    with threadpool_limits(1):
        by_fault = spoiled.by_fault(catalog)
        means = {fault: mean_of(sets.values()) for fault, sets in by_fault.items()}
        show("Spoiled sets: mean 5-NN error in %", means)
        if settings.plot and means:
            spoiled.plot(means, settings.plot)
        by_fault.pop("Clean", None)
        groups = {
            "Spoiled": {f"{n}, {f}": s for f, sets in by_fault.items() for n, s in sets.items()},
            "Tables": classes(catalog, TABLES),
            "Wide": classes(catalog, WIDE),
            "Embeddings": embeddings(catalog),
        }
        show("Tables: 5-NN error in %", groups["Tables"])
        show("Wide sets: 5-NN error in %", groups["Wide"])
        show("Embeddings: 100 less the mean average precision", groups["Embeddings"])
        summary = {group: mean_of(rows.values()) for group, rows in groups.items() if rows}
        every = [row for rows in groups.values() for row in rows.values()]
        if every:
            harm = {m: sum(row[m] > row[NOTHING] + WORSE_BY for row in every) for m in every[0]}
            summary[f"Cases of {len(every)} over {WORSE_BY} points worse"] = {**harm}
        show("Means of the groups", summary)
        traps.run(catalog)
        recipes.run(catalog)
        text.run(catalog)
        supervision.run(catalog)
