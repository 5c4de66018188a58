"""Error against rows and against time on large real tables, beside the minibatch NCA.

The files are shuffled. Their first rows are tested, and the next ones learned from. The NCA is
tried at each of its settings, and gets the best on the test rows, which favours it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

import ldmlt
import smml
from benchmarks.data import BIG, Catalog, Fold, blobs, lines_of
from benchmarks.measure import Settings, error, progress, table, timed, unlearned
from benchmarks.methods import minibatch_nca

SIZES = {"1,000": 1000, "10,000": 10_000, "all": None}
TEST_ROWS = 3000
NAMES_TESTED = 6000  # of cities, whose test rows search each other
SEEDS = 3
CHUNK_ROWS = 5000
CYCLES = (2, 4, 8, 16)  # shorter fits than the default, for the plot
NCA_STEPS = (30, 100, 300, 1000)
NCA_BATCH = 1024
NCA_SETTINGS = ((True, 0.1), (True, 0.03), (False, 0.003))  # z-scores or not, and the rate

NOTHING, STREAM, NCA = "No learning", "ldmlt.fit_stream", "Minibatch NCA"

Loss = Callable[[Fold], float]
Point = tuple[float, float]  # a loss in per cent, and the seconds of the fit


def streamed(X: np.ndarray, y: np.ndarray, **options: Any) -> np.ndarray:
    cuts = range(CHUNK_ROWS, len(y), CHUNK_ROWS)
    return ldmlt.fit_stream(zip(np.split(X, cuts), np.split(y, cuts), strict=True), **options)


OURS: dict[str, Callable[..., np.ndarray]] = {"ldmlt.fit": ldmlt.fit, "smml.fit": smml.fit}


def wrong_nearest(fold: Fold) -> float:
    """Return how many test rows have a nearest other test row of another class."""
    nearest = NearestNeighbors(n_neighbors=1).fit(fold.X_test).kneighbors(return_distance=False)
    return 100 * float(np.mean(fold.y_test[nearest[:, 0]] != fold.y_test))


def tasks(catalog: Catalog) -> Iterator[tuple[str, Fold, Loss]]:
    """A place's names lie together in `cities`, so its test rows are of new places."""
    for name, file in catalog.arrays(BIG):
        y = file["y"]
        if name == "cities":
            letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 2), max_features=256)
            X = letters.fit_transform(lines_of(file["text"])).astype(np.float32).toarray()
            tested, loss = NAMES_TESTED, wrong_nearest
        else:
            X = file["X"].astype(float)
            tested, loss = TEST_ROWS, error
        yield name, Fold(X[tested:], y[tested:], X[:tested], y[:tested]), loss


def ours(fit: Callable[..., np.ndarray], fold: Fold, loss: Loss, seeds: int = SEEDS) -> Point:
    points = []
    for seed in range(seeds):
        M, seconds = timed(partial(fit, fold.X, fold.y, random_state=seed))
        points.append((loss(fold.mapped(partial(ldmlt.transform, M=M))), seconds))
    return tuple(np.mean(points, axis=0))


def nca(fold: Fold, loss: Loss, setting: tuple[bool, float], steps: int) -> Point:
    takes_z_scores, rate = setting
    if takes_z_scores:
        fold = fold.prepared(None)
    L, seconds = timed(partial(minibatch_nca, fold.X, fold.y, 0, steps, NCA_BATCH, rate))
    return loss(fold.mapped(lambda X: X @ L.T)), seconds


def measure(name: str, whole: Fold, loss: Loss) -> tuple[dict[str, list[Point]], ...]:
    """Return each method's points at each of `SIZES`, and on all rows at each length of fit."""
    by_size: dict[str, list[Point]] = {method: [] for method in (NOTHING, *OURS, STREAM, NCA)}
    for size, count in SIZES.items():
        progress(f"{name}: {size} rows")
        fold = whole._replace(X=whole.X[:count], y=whole.y[:count])
        by_size[NOTHING].append((unlearned([fold], loss), np.nan))
        for method, fit in (OURS | {STREAM: streamed}).items():
            by_size[method].append(ours(fit, fold, loss))
        tried = {setting: nca(fold, loss, setting, NCA_STEPS[-1]) for setting in NCA_SETTINGS}
        best = min(tried, key=tried.__getitem__)
        by_size[NCA].append(tried[best])

    shorter = {NCA: [nca(whole, loss, best, steps) for steps in NCA_STEPS[:-1]]}
    for method, fit in OURS.items():
        shorter[method] = [ours(partial(fit, max_iter=count), whole, loss, 1) for count in CYCLES]
    return by_size, {method: [*points, by_size[method][-1]] for method, points in shorter.items()}


def means(results: list[dict[str, list[Point]]]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each method's mean losses over the sets, and the geometric means of its seconds."""
    found = {}
    for method in results[0]:
        losses, seconds = np.transpose([result[method] for result in results])
        found[method] = losses.mean(axis=1), np.exp(np.log(seconds).mean(axis=1))
    return found


def report(results: dict[str, dict[str, list[Point]]]) -> None:
    overall = means(list(results.values()))
    for place, size in enumerate(SIZES):
        rows = []
        for method, (losses, seconds) in overall.items():
            cells = [result[method][place][0] for result in results.values()]
            share = seconds[place] / overall[NCA][1][place]
            rows.append([method, *cells, losses[place], seconds[place], 100 * share])
        head = ["", *results, "mean", "Seconds, geometric mean", "% of the NCA's"]
        table(f"Learning from {size} rows: error in %", head, rows)


def plot(by_size: dict[str, Any], by_length: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    left.plot(list(SIZES), by_size[NOTHING][0], "k--", label=NOTHING)
    right.axhline(by_size[NOTHING][0][-1], color="k", linestyle="--")
    for method in (*OURS, NCA):
        left.plot(list(SIZES), by_size[method][0], "o-", label=method)
        losses, seconds = by_length[method]
        right.plot(seconds, losses, "o-")
    left.set(xlabel="rows learned from", ylabel="mean error, %")
    right.set(xscale="log", xlabel="seconds for a shorter or a whole fit, on all rows")
    left.legend(fontsize=8)
    figure.savefig(path, dpi=100)


def run(catalog: Catalog, settings: Settings) -> None:
    """large real tables at three sizes, beside the minibatch NCA at its best setting"""
    by_size, by_length = {}, {}
    with threadpool_limits(1):
        for fit in OURS.values():
            fit(*blobs(100, 5))  # compiles off the clock
        for name, fold, loss in tasks(catalog):
            by_size[name], by_length[name] = measure(name, fold, loss)
    if by_size:
        report(by_size)
        if settings.plot:
            plot(means(list(by_size.values())), means(list(by_length.values())), settings.plot)
