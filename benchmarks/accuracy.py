"""Error away from the main protocol: other splits and sets, low rank and a kernel."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem

import ldmlt
import smml
from benchmarks.data import LARGE, UNTUNED, Catalog, Fold
from benchmarks.measure import (
    Learner,
    Settings,
    apart,
    error,
    euclidean,
    here,
    progress,
    table,
    unlearned,
)


def seeded(learn: partial, folds: list[Fold]) -> float:
    """Return the mean error over three seeds."""
    return float(np.mean([here(partial(learn, random_state=s), folds).error for s in range(3)]))


def untuned(catalog: Catalog) -> None:
    rows = []
    for data in catalog.each(UNTUNED):
        progress(data.name)
        folds = data.raw_folds()
        errors = [seeded(partial(module.fit), folds) for module in (ldmlt, smml)]
        rows.append([data.name, unlearned(folds, error), *errors])
    head = ["Set", "No learning", "ldmlt.fit", "smml.fit"]
    table("Further sets, from their raw columns: 5-NN error in %", head, rows)


def fresh_splits(catalog: Catalog, settings: Settings) -> None:
    methods = ["ldmlt.fit", "smml.fit", "mlpack LMNN", "Minibatch NCA"]
    rows: list[list[Any]] = []
    for data in catalog.each(LARGE):
        progress(f"{data.name} on fresh splits")
        folds = [data.random_fold(seed).prepared() for seed in (1, 2, 3)]
        results = [apart(name, folds, settings._replace(cap=10 * settings.cap)) for name in methods]
        rows.append([data.name, here(euclidean, folds).error, *(r.error for r in results)])
    rows += [["mean", *np.mean([row[1:] for row in rows], axis=0)]] if rows else []
    table("Large sets on three fresh splits: 5-NN error in %", ["Set", "Euclidean", *methods], rows)


def low_rank(catalog: Catalog) -> None:
    for data in catalog.each(["usps"]):
        progress("usps at rank 30")
        (fold,) = data.raw_folds()
        pca = PCA(30, svd_solver="full").fit(fold.X).transform
        cases: list[tuple[str, Learner, Fold]] = [
            ("PCA of the raw columns", euclidean, fold.mapped(pca)),
            ("PCA of the z-scores", euclidean, fold.prepared(30)),
            ("smml.fit(rank=30)", partial(smml.fit, rank=30), fold),
        ]
        rows = [[name, here(learn, [part]).error] for name, learn, part in cases]
        table("USPS from 256 columns to 30", ["", "5-NN error in %"], rows)


def kernel(catalog: Catalog) -> None:
    for data in catalog.each(["ionosphere"]):
        progress("ionosphere with a kernel")
        kernel = Nystroem(n_components=60, random_state=0)
        folds = [fold.mapped(kernel.fit(fold.X).transform) for fold in data.folds()]
        rows = [["Euclidean", here(euclidean, folds).error]]
        rows += [[f"{m.__name__}.fit", seeded(partial(m.fit), folds)] for m in (ldmlt, smml)]
        table("Ionosphere on 60 Nystroem RBF features", ["", "5-NN error in %"], rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """fresh splits, sets not tuned on, low rank and the kernel variant"""
    fresh_splits(catalog, settings)
    for experiment in (untuned, low_rank, kernel):
        experiment(catalog)
