"""The default calls on spoiled and real-world data, beside no learning and the peers.

Ours get the rows as they come; the peers get z-scores. Every figure is a loss in per cent.
"""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics.pairwise import cosine_distances, euclidean_distances
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from threadpoolctl import threadpool_limits

import ldmlt
import smml
from benchmarks import supervision
from benchmarks.data import REGRESSION, SPOILED, TABLES, WIDE, Catalog, Dataset, Fold
from benchmarks.measure import Settings, error, progress, retrieval_scores, table, unlearned
from benchmarks.methods import METHODS, lda

NOTHING = "No learning"
OURS = {"ldmlt.fit": ldmlt, "smml.fit": smml}
SLOW_PEERS = ["mlpack LMNN", "scikit-learn NCA"]
COLUMNS = [NOTHING, *OURS, *SLOW_PEERS, "Minibatch NCA", "Shrinkage LDA"]
MOST_ROWS = 1200  # of a set; the slow peers run on no more
WRONG_SHARES = (0, 0.1, 0.2, 0.3, 0.4)
JUNK_COUNTS = (0, 10, 50, 150)
WORSE_BY = 2  # points above no learning that count as harm

Loss = Callable[[Fold], float]
Scores = dict[str, float]  # by method


# ---- Scoring


def mapped(method: str, fold: Fold, seed: int) -> Fold:
    """Learn on a fold's training rows, and map all its rows into the learned space."""
    if method in OURS:
        L = ldmlt.components(OURS[method].fit(fold.X, fold.y, random_state=seed))
    else:
        fold = fold.prepared(None)
        if len(fold.X) < fold.X.shape[1]:  # dropping the unused directions spares the peers' time
            span = np.linalg.svd(fold.X, full_matrices=False)[2]
            fold = fold.mapped(lambda X: X @ span.T)
        L = METHODS[method](fold.X, fold.y, seed)
    return fold.mapped(lambda X: X @ L.T)


def scores(folds: list[Fold], loss: Loss = error) -> Scores:
    """Return each method's mean loss; a fold's number is its seed."""
    found = {NOTHING: unlearned(folds, loss)}
    for method in COLUMNS[1:]:
        too_large = method in SLOW_PEERS and len(folds[0].y) > MOST_ROWS
        if too_large or (method.startswith("mlpack") and not find_spec("mlpack")):
            found[method] = np.nan
        else:
            losses = [loss(mapped(method, fold, seed)) for seed, fold in enumerate(folds)]
            found[method] = float(np.mean(losses))
    return found


def three_folds(data: Dataset, most: int = MOST_ROWS) -> list[Fold]:
    rows = np.random.default_rng(0).permutation(len(data.y))[:most]
    splitter = KFold(3) if data.name in REGRESSION else StratifiedKFold(3)
    return [data.fold(rows[a], rows[b]) for a, b in splitter.split(rows, data.y[rows])]


def mean_of(rows: Iterable[Scores]) -> Scores:
    means = np.mean([[row[method] for method in COLUMNS] for row in rows], axis=0)
    return dict(zip(COLUMNS, means, strict=True))


def show(title: str, rows: dict[str, Scores]) -> None:
    table(title, ["", *COLUMNS], [[name, *map(row.get, COLUMNS)] for name, row in rows.items()])


# ---- Spoiled data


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


def spoiled(catalog: Catalog) -> dict[str, dict[str, Scores]]:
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
        for number, method in enumerate(COLUMNS):
            style = "k--" if method == NOTHING else f"C{number - 1}o-"
            width = 3 if method in OURS else 1.2
            panel.plot(steps, [row[method] for row in rows], style, lw=width, ms=3, label=method)
        panel.set_xticks(steps)
    panels[0].set(xlabel="wrong training labels, %", ylabel="5-NN error, %", ylim=0)
    panels[1].set(xlabel="junk columns added")
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=100)


# ---- Real data


def classes(catalog: Catalog, names: Iterable[str]) -> dict[str, Scores]:
    results = {}
    for data in catalog.each(names):
        progress(data.name)
        results[data.name] = scores(three_folds(data))
    return results


def missed_precision(fold: Fold) -> float:
    return 100 - retrieval_scores(fold.X_test, fold.y_test)[0]


def embeddings(catalog: Catalog) -> dict[str, Scores]:
    results = {}
    for data in catalog.each(["banking77"]):
        train, test = np.flatnonzero(data.split == 0), np.flatnonzero(data.split == 1)
        train = np.random.default_rng(0).permutation(train)
        nth = np.zeros(len(train), int)  # a row's number within its class
        for label in np.unique(data.y):
            nth[data.y[train] == label] = np.arange(np.sum(data.y[train] == label))
        seen = data.y < data.y.max() / 2
        for name, rows in {
            "All training rows": (train, test),
            "5 rows a class": (train[nth < 5], test),
            "10 rows a class, unseen classes": (train[(nth < 10) & seen[train]], test[~seen[test]]),
        }.items():
            progress(f"embeddings: {name}")
            results[name] = scores([data.fold(*rows)], missed_precision)
        fold = data.fold(*rows)
        gentle = fold.mapped(partial(ldmlt.transform, M=ldmlt.fit(fold.X, fold.y, strength=0.3)))
        table("Unseen classes", ["ldmlt.fit(strength=0.3)"], [[missed_precision(gentle)]])
    return results


def text(catalog: Catalog) -> None:
    for data in catalog.each(["banking77"]):
        if data.text is None:
            continue
        progress("text")
        train, test = data.split == 0, data.split == 1
        words = TfidfVectorizer(sublinear_tf=True)
        A, B = words.fit_transform(data.text[train]), words.transform(data.text[test])
        found = {"No learning: cosine": cosine_distances(B, A)}
        for rank in (30, 300):
            metric = ldmlt.fit_compressed(A, data.y[train], rank=rank)
            short = [ldmlt.transform(rows, metric, reduced=True) for rows in (B, A)]
            found[f"fit_compressed, rank {rank}, distances"] = ldmlt.distances(B, A, metric)
            found[f"fit_compressed, rank {rank}, reduced=True"] = euclidean_distances(*short)
        basis = TruncatedSVD(300, random_state=0).fit(A).components_.T
        basis = basis @ lda(A @ basis, data.y[train], 0).T
        found["300 SVD components, then shrinkage LDA"] = euclidean_distances(B @ basis, A @ basis)
        voter = KNeighborsClassifier(metric="precomputed")
        voter.fit(np.zeros((A.shape[0],) * 2, np.float32), data.y[train])
        rows = [[name, 100 * (1 - voter.score(D, data.y[test]))] for name, D in found.items()]
        table("Text as TF-IDF", ["", "5-NN error in %"], rows)


def unexplained(fold: Fold) -> float:
    return 100 * (1 - KNeighborsRegressor(10).fit(fold.X, fold.y).score(fold.X_test, fold.y_test))


def regression(catalog: Catalog) -> None:
    def ours(fold: Fold, seed: int) -> Fold:
        M = ldmlt.fit_regression(fold.X, fold.y, random_state=seed)
        return fold.mapped(partial(ldmlt.transform, M=M))

    def pls(fold: Fold, seed: int) -> Fold:
        return fold.mapped(PLSRegression(4).fit(fold.X, fold.y).transform)

    rows = []
    for data in catalog.each(REGRESSION):
        progress(data.name)
        folds = three_folds(data, len(data.y))
        losses = [[unexplained(f(fold, s)) for s, fold in enumerate(folds)] for f in (ours, pls)]
        rows.append([data.name, unlearned(folds, unexplained), *np.mean(losses, axis=1)])
    head = ["", NOTHING, "fit_regression", "PLS, 4 components"]
    table("Regression: variance that 10-NN leaves unexplained, in %", head, rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """spoiled sets, tables, wide data, text, regression, groups, label sets, pairs, triplets"""
    with threadpool_limits(1):
        by_fault = spoiled(catalog)
        means = {fault: mean_of(sets.values()) for fault, sets in by_fault.items()}
        show("Spoiled sets: mean 5-NN error in %", means)
        if settings.plot and means:
            plot(means, settings.plot)
        by_fault.pop("Clean", None)
        groups = {
            "Spoiled": {f"{n}, {f}": s for f, sets in by_fault.items() for n, s in sets.items()},
            "Tables": classes(catalog, TABLES),
            "Wide": classes(catalog, WIDE),
            "Embeddings": embeddings(catalog),
        }
        show("Tables: 5-NN error in %", groups["Tables"])
        show("Wide sets: 5-NN error in %", groups["Wide"])
        show("Embeddings: 100 less the mean average precision", groups["Embeddings"])
        summary = {group: mean_of(rows.values()) for group, rows in groups.items() if rows}
        every = [row for rows in groups.values() for row in rows.values()]
        harm = {m: sum(row[m] > row[NOTHING] + WORSE_BY for row in every) for m in COLUMNS}
        if every:
            summary[f"Cases of {len(every)} over {WORSE_BY} points worse"] = {**harm}
        show("Means of the groups", summary)
        text(catalog)
        regression(catalog)
        supervision.run(catalog)
