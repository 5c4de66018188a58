"""Clean sets with faults put in: wrong labels, junk columns and near copies."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.compare import MOST_ROWS, NOTHING, OURS, Scores, scores, three_folds
from benchmarks.data import SPOILED, Catalog, Fold
from benchmarks.measure import progress

WRONG_SHARES = (0, 0.1, 0.2, 0.3, 0.4)
JUNK_COUNTS = (0, 10, 50, 150)


def with_wrong_labels(share: float, fold: Fold) -> Fold:
    rng, y, classes = np.random.default_rng(1), fold.y.copy(), fold.y.max() + 1
    rows = rng.choice(len(y), round(share * len(y)), replace=False)
    y[rows] = (y[rows] + rng.integers(1, classes, len(rows))) % classes
    return fold._replace(y=y)


def with_junk_columns(count: int, fold: Fold) -> Fold:
    """Add noise at the spread of a typical column, so that raw distances feel it too."""
    rng, spread = np.random.default_rng(1), np.sqrt(fold.X.var(axis=0).mean())
    return fold.mapped(lambda X: np.hstack([X, rng.normal(0, spread, (len(X), count))]))


def with_near_copies(fold: Fold) -> Fold:
    """Keep 200 training rows, each five times with a little jitter."""
    X, y = np.tile(fold.X[:200], (5, 1)), np.tile(fold.y[:200], 5)
    return fold._replace(X=np.random.default_rng(1).normal(X, 0.01 * X.std(axis=0)), y=y)


def by_fault(catalog: Catalog) -> dict[str, dict[str, Scores]]:
    """Return the scores by fault, then by set."""
    faults: dict[str, Callable[[Fold], Fold]] = {"Clean": lambda fold: fold}
    faults |= {f"{s:.0%} wrong labels": partial(with_wrong_labels, s) for s in WRONG_SHARES[1:]}
    faults |= {f"{n} junk columns": partial(with_junk_columns, n) for n in JUNK_COUNTS[1:]}
    faults["Near copies"] = with_near_copies
    results: dict[str, dict[str, Scores]] = {}
    for data in catalog.each(SPOILED):
        for fault, spoil in faults.items():
            progress(f"{data.name}: {fault}")
            folds = [spoil(fold) for fold in three_folds(data, MOST_ROWS // 2)]
            results.setdefault(fault, {})[data.name] = scores(folds)
    return results


def plot(means: dict[str, Scores], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    levels = {"wrong labels": [round(100 * s) for s in WRONG_SHARES], "junk columns": JUNK_COUNTS}
    for panel, (fault, steps) in zip(panels, levels.items(), strict=True):
        rows = [means["Clean"], *(row for name, row in means.items() if fault in name)]
        for number, method in enumerate(means["Clean"]):
            style = "k--" if method == NOTHING else f"C{number - 1}o-"
            width = 3 if method in OURS else 1.2
            panel.plot(steps, [row[method] for row in rows], style, lw=width, ms=3, label=method)
        panel.set_xticks(steps)
    panels[0].set(xlabel="wrong training labels, %", ylabel="5-NN error, %", ylim=0)
    panels[1].set(xlabel="junk columns added")
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=100)
