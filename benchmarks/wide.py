"""Wide rows, the compressed form, the incremental SVD and streams."""

from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

import ldmlt
from benchmarks.data import Catalog, blobs
from benchmarks.measure import (
    Settings,
    error,
    euclidean,
    fresh,
    here,
    progress,
    retrieval_scores,
    table,
    timed,
)
from benchmarks.methods import memory
from benchmarks.speed import CALLS, default_call


def wide_embeddings(catalog: Catalog) -> None:
    """Two models' embeddings side by side, in the leading directions and in all of them."""
    found = list(catalog.each(["banking77_mpnet", "banking77"]))
    if len(found) < 2:
        return
    mpnet, minilm = found
    (fold,) = mpnet._replace(X=np.hstack([mpnet.X, minilm.X[mpnet.rows]])).raw_folds()
    ldmlt.fit(*blobs(100, 5))
    rows = []
    for strategy in ("nearest", "ranking"):
        row: list[Any] = [strategy]
        for directions in (ldmlt._MOST_DIRECTIONS, fold.X.shape[1]):
            progress(f"wide embeddings: {strategy} in {directions} directions")
            with mock.patch.object(ldmlt, "_MOST_DIRECTIONS", directions), threadpool_limits(1):
                M, seconds = timed(partial(ldmlt.fit, fold.X, fold.y, strategy=strategy))
            row += [retrieval_scores(ldmlt.transform(fold.X_test, M), fold.y_test)[0], seconds]
        rows.append(row)
    head = ["", "Leading directions", "Seconds", "All directions", "Seconds"]
    table("{:,} x {:,}: mean average precision in %".format(*fold.X.shape), head, rows)


def wide_cost(name: str, d: int) -> list[float]:
    """Fit 4,000 rows; return the seconds, those over one large product's, and the peak MiB."""
    first, second = np.random.default_rng(0).random((2, 2000, 2000))
    _, product_seconds = timed(partial(np.matmul, first, second), 5)
    default_call(name, 100, 500)()
    _, seconds = timed(default_call(name, 4000, d), 2)
    return [seconds, seconds / product_seconds, memory("VmHWM")]


def wide_costs() -> None:
    progress("wide dense fits")
    rows = []
    for name, d in [*((name, 1536) for name in CALLS), ("ldmlt.fit", 3072)]:
        rows.append([f"{name}, 4,000 x {d:,}", *fresh("wide", f"wide_cost({name!r}, {d})")])
    head = ["", "Seconds", "In products of two 2,000 x 2,000 matrices", "Peak MiB of the process"]
    table("The default calls on made-up data", head, rows)


def compressed(catalog: Catalog) -> None:
    for data in catalog.each(["isolet"]):
        folds = data.raw_folds()
        ldmlt.fit(*blobs(100, 5))
        rows: list[list[Any]] = [["Euclidean", here(euclidean, folds).error, ""]]
        learners: dict[str, partial[Any]] = {
            "fit": partial(ldmlt.fit),
            "fit_compressed, rank 30": partial(ldmlt.fit_compressed, rank=30),
            "fit_compressed, rank 100": partial(ldmlt.fit_compressed, rank=100),
        }
        for name, learn in learners.items():
            progress(f"isolet: {name}")
            runs = [here(partial(learn, random_state=s, n_jobs=1), folds)[:2] for s in range(3)]
            rows.append([name, *np.mean(runs, axis=0)])
        table("ISOLET, all 617 raw columns", ["", "5-NN error in %", "Seconds"], rows)
        U = ldmlt.incremental_svd(np.array_split(data.X, 25), 30)
        best = np.sum(np.linalg.svd(data.X, compute_uv=False)[:30] ** 2)
        row = [f"{np.sum((data.X @ U) ** 2) / best:.3%}"]
        table("incremental_svd on ISOLET in 25 chunks", ["Energy kept of the best rank 30"], [row])


def table_1(catalog: Catalog) -> None:
    published = {"mfeat": "642, 18", "semeion": "56, 15"}
    ldmlt.fit(*blobs(100, 5), **ldmlt.PAPER)
    rows = []
    for data in catalog.each(published):
        progress(f"LDMLT table I: {data.name}")
        fits = [partial(fit, **ldmlt.PAPER) for fit in (ldmlt.fit, ldmlt.fit_compressed)]
        seconds = [here(fit, data.raw_folds()).seconds for fit in fits]
        rows.append([data.name, *seconds, published[data.name]])
    table("LDMLT table I: seconds with PAPER", ["Set", "Full", "Rank 30", "Published"], rows)


def streams(catalog: Catalog) -> None:
    for data in catalog.each(["letter"]):
        (fold,) = data.raw_folds()
        rows = [["Euclidean", error(fold)]]
        shuffled = np.random.default_rng(0).permutation(len(fold.y))
        for name, order in (("Shuffled", shuffled), ("Sorted by class", np.argsort(fold.y))):
            chunks = [(fold.X[part], fold.y[part]) for part in np.array_split(order, 32)]
            errors = [error(fold, ldmlt.fit_stream(chunks, random_state=s)) for s in range(3)]
            rows.append([name, np.mean(errors)])
        table("fit_stream on letter in 32 chunks", ["", "5-NN error in %"], rows)


def sparse_cost() -> list[float]:
    """Fit 5,000 rows of 100 words from 100,000; return the seconds and the peak MiB."""
    rng, y = np.random.default_rng(0), np.arange(5000) % 10
    words = (100_000 * rng.random((5000, 100)) ** 3).astype(int)
    words[:, :10] = 1000 + 100 * y[:, None] + rng.integers(100, size=(5000, 10))
    X = sparse.csr_array(
        (np.ones(words.size), words.ravel(), np.arange(5001) * 100), (5000, 100_000)
    )
    return [timed(partial(ldmlt.fit_compressed, X, y, rank=30))[1], memory("VmHWM")]


def stream_cost(rows: int) -> list[float]:
    chunks = (blobs(10_000, 16, seed) for seed in range(rows // 10_000))
    return [timed(partial(ldmlt.fit_stream, chunks))[1], memory("VmHWM")]


def run(catalog: Catalog, settings: Settings) -> None:
    """wide rows, the compressed form, the incremental SVD and streams"""
    wide_embeddings(catalog)
    wide_costs()
    compressed(catalog)
    table_1(catalog)
    streams(catalog)
    rows = []
    for name, call in {
        "fit_compressed, 5,000 x 100,000 sparse, rank 30": "sparse_cost()",
        "fit_stream, 300,000 x 16": "stream_cost(300_000)",
        "fit_stream, 3,000,000 x 16": "stream_cost(3_000_000)",
    }.items():
        progress(name)
        rows.append([name, *fresh("wide", call)])
    table("Made-up data, each in a new process", ["", "Seconds", "Peak MiB of the process"], rows)
