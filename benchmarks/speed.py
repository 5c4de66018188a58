"""The kernels against the machine's limits, threads, start-up, and growth in n and d."""

import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import ldmlt
import smml
from benchmarks.data import Catalog
from benchmarks.measure import ROOT, Settings, digits, environment, fresh, progress, table, timed


def blobs(n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Make ten overlapping classes."""
    rng = np.random.default_rng([seed, 1])
    X, y = rng.standard_normal((n, d)), rng.integers(10, size=n)
    X[:, :5] += 1.5 * np.random.default_rng(0).standard_normal((10, 5))[y]
    return X, y


def update_rate() -> None:
    rng, rows = np.random.default_rng(0), []
    A = rng.standard_normal((1500, 1500))
    for d, m in ((13, 400_000), (100, 30_000), (617, 20_000)):
        X, triplets = rng.standard_normal((1000, d)), (np.arange(3 * m) % 1000).reshape(m, 3)
        update = partial(ldmlt.update, np.eye(d) / 2, X, triplets, rho=1e9, alpha=1e-5)
        # The two take turns, so that both meet the machine in the same state.
        product, seconds = np.min(
            [[timed(lambda: A @ A)[1], timed(update)[1]] for _ in range(5)], 0
        )
        peak, rate = 2 * 1500**3 / product / 1e9, 16 * d * d * m / seconds / 1e9
        rows.append(
            [d, digits(seconds / m * 1e6), digits(rate), digits(peak), f"{rate / peak:.0%}"]
        )
    head = ["d", "Microseconds a triplet", "GFLOP/s at 16 d^2", "Matrix product", "Share"]
    table("update, with every triplet applied", head, rows)


def sorted_disorder(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Count disorder in NumPy, by sorting a block of distances at a time."""
    norms, counts = np.sum(X * X, axis=1), np.empty(len(y), np.int64)
    for start in range(0, len(y), 128):
        block = slice(start, start + 128)
        D = norms - 2 * X[block] @ X.T
        others = np.sort(np.where(y[block, None] == y, np.inf, D))
        for i, (row, ordered) in enumerate(zip(D, others, strict=True), start):
            counts[i] = np.searchsorted(ordered, row[y == y[i]]).sum()
    return counts


def disorder_ratio(catalog: Catalog) -> None:
    for data in catalog.each(["letter"]):
        jobs = partial(ldmlt.disorder, n_jobs=1), sorted_disorder
        runs = [[timed(partial(job, data.X, data.y)) for job in jobs] for _ in range(3)]  # in turns
        ours, theirs = (counts for counts, _ in runs[0])
        fast, slow = (min(run[at][1] for run in runs) for at in (0, 1))
        row = [slow, fast, digits(slow / fast), np.array_equal(ours, theirs)]
        table("disorder on letter", ["NumPy sort, s", "Ours, s", "Times faster", "Equal"], [row])


def workloads(letter: str | None) -> dict[str, float]:
    """Time a range of calls under this process's thread settings."""
    narrow, tall, wide = blobs(15_000, 16), blobs(100_000, 50), blobs(3000, 300)
    middle, small = blobs(8000, 100), blobs(300, 30)
    chunks = list(zip(*(np.split(array[:20_000], 10) for array in tall), strict=True))
    jobs: dict[str, partial[Any]] = {
        "disorder, 15,000 x 16": partial(ldmlt.disorder, *narrow),
        "ldmlt.fit, 300 x 30": partial(ldmlt.fit, *small),
        "ldmlt.fit, 15,000 x 16": partial(ldmlt.fit, *narrow),
        "ldmlt.fit, 100,000 x 50": partial(ldmlt.fit, *tall),
        "ldmlt.fit, 8,000 x 100": partial(ldmlt.fit, *middle),
        "ldmlt.fit, 3,000 x 300": partial(ldmlt.fit, *wide),
        "fit_compressed, 3,000 x 300": partial(ldmlt.fit_compressed, *wide),
        "fit_stream, 20,000 x 50": partial(ldmlt.fit_stream, chunks),
        "smml.fit, 300 x 30": partial(smml.fit, *small),
        "smml.fit, 15,000 x 16": partial(smml.fit, *narrow),
        "smml.fit, 8,000 x 100": partial(smml.fit, *middle),
    }
    if letter:
        with np.load(letter) as file:
            jobs["ldmlt.fit, letter"] = partial(ldmlt.fit, file["X"], file["y"])
    return {name: timed(job, 3)[1] for name, job in jobs.items()}


def threads(catalog: Catalog) -> None:
    letter = str(catalog.files["letter"].resolve()) if "letter" in catalog.files else None
    runs = [fresh("speed", f"workloads({letter!r})", count) for count in (1, None, 1, None)]
    rows = []
    for name in runs[0]:
        one, many = (min(run[name] for run in runs[at::2]) for at in (0, 1))
        rows.append([name, digits(one), digits(many), one / many])
    table("Threads", ["", "One thread, s", "No thread variable set, s", "Times faster"], rows)


def start_up() -> None:
    rows = []
    for name in ("ldmlt", "smml"):
        code = f"import numpy as n, {name} as m; m.fit(n.random.rand(150, 4), n.arange(150) % 3)"
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(ROOT / f"{name}.py", folder)
            env = environment(None) | {"NUMBA_CACHE_DIR": folder}
            start = partial(
                subprocess.check_call, [sys.executable, "-c", code], cwd=folder, env=env
            )
            rows.append([name, timed(start)[1], timed(start, 3)[1]])
    table("A new process: import and a first small fit", ["", "Cold, s", "Cached, s"], rows)


def growth() -> None:
    rows = []
    for n, d in [(10**e, 50) for e in (3, 4, 5, 6)] + [(10_000, d) for d in (10, 100, 200)]:
        X, y = blobs(n, d)
        row: list[Any] = [f"{n:,} x {d}", digits(X.nbytes / 2**20)]
        for module in (ldmlt, smml):
            fit = partial(module.fit, X, y, n_jobs=1)
            tracemalloc.start()
            fit()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            row += [digits(timed(fit, 2 if d == 50 else 1)[1]), digits(peak / 2**20)]
        rows.append(row)
    head = ["n x d", "X, MiB", "ldmlt.fit, s", "Its extra MiB", "smml.fit, s", "Its extra MiB"]
    table("Growth in n and in d", head, rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """kernel rates, threads, start-up, and growth in n and d"""
    ldmlt.fit(*blobs(100, 100))
    smml.fit(*blobs(100, 5))
    experiments: dict[str, Callable[[], None]] = {
        "update": update_rate,
        "disorder": partial(disorder_ratio, catalog),
        "threads": partial(threads, catalog),
        "start-up": start_up,
        "growth": growth,
    }
    for name, experiment in experiments.items():
        progress(name)
        with threadpool_limits(1):
            experiment()
