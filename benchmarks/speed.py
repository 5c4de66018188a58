"""Threads, start-up, and growth in n and d."""

import shutil
import subprocess
import sys
import tempfile
import tracemalloc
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


def workloads() -> dict[str, float]:
    """Time a range of calls under this process's thread settings."""
    small, narrow, middle, wide = (
        blobs(300, 30),
        blobs(8000, 16),
        blobs(8000, 100),
        blobs(3000, 300),
    )
    chunks = list(zip(*(np.split(array, 10) for array in blobs(20_000, 50)), strict=True))
    jobs: dict[str, partial[Any]] = {
        "disorder, 8,000 x 16": partial(ldmlt.disorder, *narrow),
        "ldmlt.fit, 300 x 30": partial(ldmlt.fit, *small),
        "ldmlt.fit, 8,000 x 16": partial(ldmlt.fit, *narrow),
        "ldmlt.fit, 8,000 x 100": partial(ldmlt.fit, *middle),
        "ldmlt.fit, 3,000 x 300": partial(ldmlt.fit, *wide),
        "fit_compressed, 3,000 x 300": partial(ldmlt.fit_compressed, *wide),
        "fit_stream, 20,000 x 50": partial(ldmlt.fit_stream, chunks),
        "smml.fit, 300 x 30": partial(smml.fit, *small),
        "smml.fit, 8,000 x 100": partial(smml.fit, *middle),
    }
    return {name: timed(job, 3)[1] for name, job in jobs.items()}


def threads() -> None:
    runs = [fresh("speed", "workloads()", count) for count in (1, None) * 4]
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
    for n, d in [(10**e, 50) for e in (3, 4, 5, 6)] + [(10_000, d) for d in (10, 100, 400)]:
        X, y = blobs(n, d)
        row: list[Any] = [f"{n:,} x {d}", digits(X.nbytes / 2**20)]
        for module in (ldmlt, smml):
            fit = partial(module.fit, X, y, n_jobs=1)
            tracemalloc.start()
            fit()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            row += [digits(timed(fit, 3 if d == 50 else 1)[1]), digits(peak / 2**20)]
        rows.append(row)
    head = ["n x d", "X, MiB", "ldmlt.fit, s", "Its extra MiB", "smml.fit, s", "Its extra MiB"]
    table("Growth in n and in d", head, rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """threads, start-up, and growth in n and d"""
    ldmlt.fit(*blobs(100, 5))
    smml.fit(*blobs(100, 5))
    for experiment in (threads, start_up, growth):
        progress(experiment.__name__)
        with threadpool_limits(1):
            experiment()
