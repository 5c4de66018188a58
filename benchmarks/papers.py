"""Both papers' experiments, with `PAPER` and with the defaults, beside the published figures."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import train_test_split

import ldmlt
import smml
from benchmarks.data import GROUPED, RECORDS, SMALL, Catalog, Dataset, Fold
from benchmarks.measure import (
    Learner,
    Result,
    Settings,
    apart,
    euclidean,
    here,
    predict,
    progress,
    retrieval_scores,
    table,
)

# ---- Mei et al. (2014)


def figure_4(catalog: Catalog) -> None:
    learners: dict[str, Learner] = {
        "Euclidean, raw": euclidean,
        "Random triplets": partial(ldmlt.fit, strategy="random"),
        "Triplets picked once": partial(ldmlt.fit, strategy="static"),
        "PAPER": partial(ldmlt.fit, **ldmlt.PAPER),
    }
    rows: list[list[Any]] = []
    for data in catalog.each(SMALL):
        progress(f"LDMLT figure 4: {data.name}")
        rows.append([data.name, *(here(f, data.raw_folds()).error for f in learners.values())])
    rows += [["mean", *np.mean([row[1:] for row in rows], axis=0)]] if rows else []
    table(
        "LDMLT figure 4, with other triplets beside its own: 5-NN error in %",
        ["Set", *learners],
        rows,
    )


def figure_5(catalog: Catalog) -> None:
    learners: dict[str, Learner] = {
        "Euclidean": euclidean,
        "PAPER, full": partial(ldmlt.fit, **ldmlt.PAPER),
        "PAPER, rank 30": partial(ldmlt.fit_compressed, **ldmlt.PAPER),
    }
    rows = []
    for data in catalog.each(["mfeat", "isolet", "semeion"]):
        progress(f"LDMLT figure 5: {data.name}")
        rows.append([data.name, *(here(f, data.raw_folds()).error for f in learners.values())])
    table("LDMLT figure 5: 5-NN error in %", ["Set", *learners], rows)


def grouped_studies(catalog: Catalog) -> Iterator[tuple[str, list[Fold]]]:
    """Leave one group out of any set with a few groups; split gfe's videos in time too."""
    for_other_studies = (*GROUPED, *RECORDS, "glyphs")
    for data in catalog.each(name for name in catalog.files if name not in for_other_studies):
        if data.group is None:
            continue
        folds = [data.fold(data.group != g, data.group == g) for g in np.unique(data.group)]
        yield f"{data.name}, one group left out", folds
        if data.name == "gfe":
            early, video = np.zeros(len(data.y), bool), data.y * len(folds) + data.group
            for frames in (np.flatnonzero(video == v) for v in np.unique(video)):
                early[frames[: len(frames) * 7 // 10]] = True
            yield "gfe, early frames against late", [data.fold(early, ~early)]


def tables_2_and_3(catalog: Catalog) -> None:
    fit = partial(ldmlt.fit, standardize=False)
    learners: dict[str, Learner] = {
        "Euclidean": euclidean,
        "Random": partial(fit, strategy="random"),
        "Dynamic (PAPER)": partial(fit, **ldmlt.PAPER),
        "Defaults": fit,
    }
    rows: list[list[Any]] = []
    for study, raw in grouped_studies(catalog):
        folds = [fold.prepared() for fold in raw]
        truth = np.concatenate([fold.y_test for fold in folds])
        rows.append([study])
        for name, learn in learners.items():
            progress(f"LDMLT tables II and III: {study}: {name}")
            guess = np.concatenate([predict(fold, learn(fold.X, fold.y)) for fold in folds])
            matrix = 100 * confusion_matrix(truth, guess, normalize="true")
            rows[-1].append(matrix.diagonal().mean())
            if name != "Euclidean":
                lines = [[c, *(f"{x:.0f}" for x in line)] for c, line in enumerate(matrix)]
                table(
                    f"Confusion in %: {study}: {name}", ["", *map(str, range(len(matrix)))], lines
                )
    rows.append(["Published, on CK+", "", 71.71, 83.42, ""])  # the means of the two diagonals
    table("LDMLT tables II and III: mean accuracy of the classes in %", ["", *learners], rows)


def table_5(catalog: Catalog) -> None:
    learners: dict[str, Learner] = {
        "Euclidean": lambda X, y: np.eye(X.shape[1]),
        "Rank 30, PAPER": partial(ldmlt.fit_compressed, **ldmlt.PAPER),
        "Rank 30, defaults": ldmlt.fit_compressed,
        "Full, defaults": ldmlt.fit,
    }
    for data in catalog.each(["caltech10_surf"]):
        progress("LDMLT table V")
        rng, folds = np.random.default_rng(0), []
        for _ in range(5):
            picks = np.array([rng.permutation(np.flatnonzero(data.y == c))[:65] for c in range(10)])
            folds.append(data.fold(picks[:, :40].ravel(), picks[:, 40:].ravel()))
        rows: list[list[Any]] = []
        for name, learn in learners.items():
            maps = [(ldmlt.transform(f.X_test, learn(f.X, f.y)), f.y_test) for f in folds]
            rows.append([name, *np.mean([retrieval_scores(*each) for each in maps], axis=0)])
        rows.append(["Published, on PHOW features", 51, 65, 56, 42])
        table("LDMLT table V: retrieval in %", ["", "Mean AP", "At 1", "At 10", "At 50"], rows)


# ---- Shukla and Anand (2015)


def small_training_sets(data: Dataset, train: int, test: int, width: float | None) -> list[Fold]:
    """Draw three splits of table 1's sizes. The PCA sees all rows, and no labels."""
    if width:  # pixels from 0 to 1, the size that metric-learn's fixed margin of 1 is made for
        data = data._replace(X=PCA(width, svd_solver="full").fit_transform(data.X / 255))
    split = partial(train_test_split, train_size=train, test_size=test, stratify=data.y)
    return [data.fold(*split(np.arange(len(data.y)), random_state=seed)) for seed in range(3)]


def accuracy(result: Result) -> str:
    return result.failure or f"{100 - result.error:.1f}"


def tables_1_and_2(catalog: Catalog, settings: Settings) -> None:
    rows = []
    for number, name, train, test, width, block, published in (
        (1, "usps", 150, 2000, 114, 24, "76.1; 93.1 and 93.7"),
        (1, "wine", 45, 133, None, 5, "72.3; 94.6 and 95"),
        (1, "ionosphere", 30, 148, None, 8, "69.4; 97.3 and 98"),
        (2, "usps", 150, 2000, 38, 10, "convex 83, SMML 82"),
        (2, "usps", 150, 2000, 66, 22, "convex 80, SMML 89.4"),
        (2, "usps", 150, 2000, 152, 30, "SMML 93.7"),
    ):
        for data in catalog.each([name]):
            progress(f"SMML table {number}: {name}")
            raw = small_training_sets(data, train, test, width)
            folds = raw if width else [fold.prepared(None) for fold in raw]
            fit = partial(smml.fit, standardize=False, n_jobs=1)
            results = [
                apart("CVXPY", folds, settings, k=3),
                here(partial(fit, block_size=block, **smml.PAPER), folds, 3),
                here(fit, folds, 3),
            ]
            plain = f"{100 - here(euclidean, raw, 3).error:.1f}"
            rows.append(
                [number, name, raw[0].X.shape[1], plain, *map(accuracy, results), published]
            )
    head = ["Table", "Set", "Columns", "Euclidean", "CVXPY", "PAPER with blocks", "Defaults"]
    head += ["Published"]
    table("SMML tables 1 and 2: 3-NN accuracy in %, with standardize=False", head, rows)


def table_3(catalog: Catalog, settings: Settings) -> None:
    for data in catalog.each(["usps"]):
        progress("SMML table 3")
        folds = small_training_sets(data, 150, 2000, 0.95)
        fit = partial(smml.fit, loss="hinge", standardize=False, n_jobs=1)
        rows: list[list[Any]] = [
            ["Euclidean", f"{100 - here(euclidean, folds, 3).error:.1f}", ""],
            [
                "Hinge, random pairs",
                accuracy(here(partial(fit, strategy="random"), folds, 3)),
                79.93,
            ],
            ["Hinge, default pairs", accuracy(here(fit, folds, 3)), ""],
            ["ITML", accuracy(apart("metric-learn ITML", folds, settings, k=3)), 75.27],
            ["LMNN", accuracy(apart("metric-learn LMNN", folds, settings, k=3)), 76.88],
        ]
        table("SMML table 3: USPS, 3-NN accuracy in %", ["", "Here", "Published"], rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """both papers' figures and tables"""
    for experiment in (figure_4, figure_5, tables_2_and_3, table_5):
        experiment(catalog)
    tables_1_and_2(catalog, settings)
    table_3(catalog, settings)
