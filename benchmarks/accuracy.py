"""Our own error away from the main protocol: raw units, other sets, low rank, a kernel."""

from functools import partial

import numpy as np
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem

import ldmlt
import smml
from benchmarks.data import SMALL, UNTUNED, Catalog, Fold
from benchmarks.measure import Learner, Settings, euclidean, here, progress, table


def seeded(learn: partial, folds: list[Fold]) -> float:
    """Return the mean error over three seeds."""
    return float(np.mean([here(partial(learn, random_state=s), folds).error for s in range(3)]))


def raw_units(catalog: Catalog) -> None:
    sets = {data.name: data.raw_folds() for data in catalog.each(SMALL)}
    rows = []
    for name, learn in {
        "ldmlt.fit": partial(ldmlt.fit),
        "smml.fit": partial(smml.fit),
        "ldmlt.fit, PAPER": partial(ldmlt.fit, **ldmlt.PAPER),
    }.items():
        progress(f"raw units: {name}")
        errors = [seeded(learn, folds) for folds in sets.values()]
        rows += [[name, *errors, np.mean(errors)]] if errors else []
    table("Small sets from their raw units: 5-NN error in %", ["", *sets, "mean"], rows)


def untuned(catalog: Catalog) -> None:
    rows = []
    for data in catalog.each(UNTUNED):
        progress(data.name)
        folds = data.folds()
        errors = [seeded(partial(m.fit, standardize=False), folds) for m in (ldmlt, smml)]
        rows.append([data.name, here(euclidean, folds).error, *errors])
    head = ["Set", "Euclidean", "ldmlt.fit", "smml.fit"]
    table("Sets that the defaults were not chosen on: 5-NN error in %", head, rows)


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
    """raw units, sets not tuned on, low rank and the kernel variant"""
    for experiment in (raw_units, untuned, low_rank, kernel):
        experiment(catalog)
