"""Threads, start-up, and growth in rows, columns and judgements."""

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
from benchmarks.data import Catalog, blobs
from benchmarks.measure import ROOT, Settings, digits, environment, fresh, progress, table, timed
from benchmarks.methods import as_pairs

CALLS = ("ldmlt.fit", "smml.fit", "fit_triplets", "fit_pairs")


def default_call(name: str, n: int, d: int, triplets: int = 3000) -> partial[Any]:
    """Return one of `CALLS`, ready to run on made-up classes, or on random triplets of them."""
    X, y = blobs(n, d)
    given = ldmlt.select_triplets(X, y, strategy="random", n_triplets=triplets)
    return {
        "ldmlt.fit": partial(ldmlt.fit, X, y),
        "smml.fit": partial(smml.fit, X, y),
        "fit_triplets": partial(ldmlt.fit_triplets, X, given),
        "fit_pairs": partial(smml.fit_pairs, X, *as_pairs(given)),
    }[name]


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
        "fit_triplets, 8,000 x 100": default_call("fit_triplets", 8000, 100),
        "fit_pairs, 8,000 x 100": default_call("fit_pairs", 8000, 100),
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


def cost(call: partial[Any], repeats: int) -> list[str]:
    """Return a call's seconds, and the MiB that it adds."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [digits(timed(call, repeats)[1]), digits(peak / 2**20)]


def growth() -> None:
    rows = []
    for n, d in [(10**e, 50) for e in (3, 4, 5, 6)] + [(10_000, d) for d in (10, 100, 400)]:
        X, y = blobs(n, d)
        row = [f"{n:,} x {d}", digits(X.nbytes / 2**20)]
        for module in (ldmlt, smml):
            row += cost(partial(module.fit, X, y, n_jobs=1), 3 if d == 50 else 1)
        rows.append(row)
    head = ["n x d", "X, MiB", "ldmlt.fit, s", "Its extra MiB", "smml.fit, s", "Its extra MiB"]
    table("Growth in n and in d", head, rows)


def many_judgements() -> None:
    rows = []
    for triplets in (10_000, 1_000_000):
        row = [f"{triplets:,}"]
        for name in ("fit_triplets", "fit_pairs"):
            row += cost(default_call(name, 10_000, 50, triplets), 1)
        rows.append(row)
    head = ["Triplets", "fit_triplets, s", "Its extra MiB", "fit_pairs, s", "Its extra MiB"]
    table("Growth in judgements, on 10,000 x 50", head, rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """threads, start-up, and growth in rows, columns and judgements"""
    ldmlt.fit(*blobs(100, 5))
    smml.fit(*blobs(100, 5))
    for experiment in (threads, start_up, growth, many_judgements):
        progress(experiment.__name__)
        with threadpool_limits(1):
            experiment()
