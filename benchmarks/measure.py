"""Score and time a method, here or in a process of its own, and print tables."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

import ldmlt
from benchmarks.data import Fold

ROOT = Path(__file__).resolve().parents[1]
THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")]
THREAD_VARIABLES += ["VECLIB_MAXIMUM_THREADS"]

Learner = Callable[[np.ndarray, np.ndarray], Any]  # returns a metric, or None for Euclidean


class Settings(NamedTuple):
    cap: float
    metric_learn: str | None
    plot: Path | None


class Result(NamedTuple):
    error: float = np.nan  # per cent
    seconds: float = np.nan  # the median fit
    memory: float = np.nan  # MiB that fitting added to the process's peak
    failure: str = ""


def progress(message: str) -> None:
    print(f"... {message}", file=sys.stderr, flush=True)


def cell(value: Any) -> str:
    """Format a table's entry; NaN, which marks what was not run, is left blank."""
    if not isinstance(value, float):
        return str(value)
    return "" if np.isnan(value) else f"{value:.2f}"


def table(title: str, head: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, unless it has no rows."""
    cells = [[cell(x) for x in row] for row in rows]
    if not cells:
        return
    widths = [max(3, *map(len, column)) for column in zip(head, *cells, strict=True)]
    print(f"\n### {title}\n")
    for row in [list(head), ["-" * width for width in widths], *cells]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)


def digits(value: float) -> str:
    """Format to about three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def timed(function: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """Return a function's result, and its shortest time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return result, min(times)


def predict(fold: Fold, metric: Any = None, k: int = 5) -> np.ndarray:
    train, test = fold.X, fold.X_test
    if metric is not None:
        train, test = ldmlt.transform(train, metric), ldmlt.transform(test, metric)
    return KNeighborsClassifier(k).fit(train, fold.y).predict(test)


def error(fold: Fold, metric: Any = None, k: int = 5) -> float:
    return 100 * float(np.mean(predict(fold, metric, k) != fold.y_test))


def unlearned(folds: list[Fold], loss: Callable[[Fold], float]) -> float:
    """Return the better of Euclidean distance on the raw and on the z-scored columns."""
    return float(np.mean([[loss(f), loss(f.prepared(None))] for f in folds], axis=0).min())


def retrieval_scores(E: np.ndarray, y: np.ndarray) -> list[float]:
    """Query each row against the others: mean average precision, and precision at 1, 10, 50."""
    D = euclidean_distances(E) + np.diag(np.full(len(y), np.inf))
    relevant = y[np.argsort(D, kind="stable")[:, :-1]] == y[:, None]
    precision = np.cumsum(relevant, axis=1) / np.arange(1, len(y))
    average = np.sum(precision * relevant, axis=1) / relevant.sum(axis=1)
    depths = np.minimum([1, 10, 50], len(y) - 1)
    return [100 * average.mean(), *(100 * precision[:, depths - 1].mean(axis=0))]


def missed_precision(fold: Fold) -> float:
    """Return 100 less the mean average precision, as each test row queries the others."""
    return 100 - retrieval_scores(fold.X_test, fold.y_test)[0]


def missed_matches(fold: Fold) -> float:
    """Return 100 less the mean average precision, as half the test rows query the others."""
    (queries, stored), (wanted, labels) = (np.array_split(a, 2) for a in fold[2:])
    hits = labels[euclidean_distances(queries, stored).argsort()] == wanted[:, None]
    hits = hits[hits.any(axis=1)]
    precision = hits.cumsum(axis=1) / np.arange(1, len(stored) + 1)
    return 100 * (1 - np.mean(np.sum(precision * hits, axis=1) / hits.sum(axis=1)))


def euclidean(X: np.ndarray, y: np.ndarray) -> None:
    """Learn nothing."""


def here(learn: Learner, folds: Sequence[Fold], k: int = 5) -> Result:
    """Fit and score in this process, with one BLAS thread."""
    with threadpool_limits(1):
        fits = [timed(partial(learn, fold.X, fold.y)) for fold in folds]
        errors = [error(fold, metric, k) for fold, (metric, _) in zip(folds, fits, strict=True)]
    return Result(float(np.mean(errors)), float(np.median([seconds for _, seconds in fits])))


def environment(threads: int | None) -> dict[str, str]:
    """Return this environment with every thread variable set, or with none."""
    rest = {key: value for key, value in os.environ.items() if key not in THREAD_VARIABLES}
    return rest | ({key: str(threads) for key in THREAD_VARIABLES} if threads else {})


def fresh(module: str, call: str, threads: int | None = 1) -> Any:
    """Make a call in one of these modules in a new process, and return its JSON result."""
    code = f"import json, benchmarks.{module} as m; print(json.dumps(m.{call}))"
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment(threads)))


def maps_apart(
    name: str, tasks: Sequence[tuple[np.ndarray, ...]], settings: Settings, seeds: int = 1
) -> tuple[list[np.ndarray], Result]:
    """Fit one of `methods.METHODS` in its own process, on one thread, under the time cap.

    A task is the rows and what is known of them. Return each fit's L and the cost, or no L and
    the failure.
    """
    python = settings.metric_learn if name.startswith("metric-learn") else None
    program = os.path.abspath(python) if python and os.sep in python else python or sys.executable
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "folds.npz"), *(array for task in tasks for array in task))
        command = [program, "-m", "benchmarks.methods", name, folder, f"{settings.cap}", f"{seeds}"]
        try:
            done = subprocess.run(command, cwd=ROOT, env=environment(1), capture_output=True)
        except OSError as problem:
            progress(f"{name}: {problem}")
            return [], Result(failure="missing")
        if done.returncode:
            log = done.stderr.decode(errors="replace").strip()
            if "Timeout (" in log:
                return [], Result(failure=f"over {settings.cap:g} s")
            progress(f"{name}: {log.splitlines()[-1] if log else f'exit {done.returncode}'}")
            return [], Result(failure="missing" if "ModuleNotFoundError" in log else "broken")
        with np.load(Path(folder, "maps.npz")) as file:
            maps = [file[key] for key in file]
        seconds, memory = json.loads(Path(folder, "cost.json").read_text())
    if not all(np.isfinite(L).all() for L in maps):
        return [], Result(failure="broken")
    return maps, Result(seconds=seconds, memory=memory)


def apart(
    name: str, folds: Sequence[Fold], settings: Settings, seeds: int = 1, k: int = 5
) -> Result:
    """Fit as `maps_apart` does, and score the folds' test rows."""
    maps, result = maps_apart(name, [(fold.X, fold.y) for fold in folds], settings, seeds)
    if result.failure:
        return result
    errors = [
        error(Fold(fold.X @ L.T, fold.y, fold.X_test @ L.T, fold.y_test), k=k)
        for fold, L in zip([*folds] * seeds, maps, strict=True)
    ]
    return result._replace(error=float(np.mean(errors)))
