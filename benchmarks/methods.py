"""The methods under comparison, and the process that fits one of them.

Each method returns L, to be applied as ``X @ L.T``. Imports wait until a method is
called, because a peer may be absent or live in an interpreter of its own.
"""

import faulthandler
import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

NCA_SPREAD = 10  # the total variance that the minibatch NCA starts from
TIMED_GAMMA = 1 / 3  # for each column, where SMML's solvers race the convex one


def ours(name: str, X: np.ndarray, y: np.ndarray, seed: int, **options: Any) -> np.ndarray:
    module = importlib.import_module(name)
    M = module.fit(X, y, standardize=False, random_state=seed, n_jobs=1, **options)
    return module.components(M)


def nca(X: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
    from sklearn.neighbors import NeighborhoodComponentsAnalysis

    return NeighborhoodComponentsAnalysis(random_state=seed).fit(X, y).components_


def mlpack_lmnn(X: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
    import mlpack

    options = {"k": 3, "optimizer": "lbfgs", "max_iterations": 20}  # more are slower and no better
    return mlpack.lmnn(input_=X.copy(), labels=y.copy(), **options)["output"].T


def lda(X: np.ndarray, y: np.ndarray, seed: int, shrinkage: float | str = 0.5) -> np.ndarray:
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    model = LinearDiscriminantAnalysis(solver="eigen", shrinkage=shrinkage).fit(X, y)
    return model.scalings_[:, : len(model.classes_) - 1].T


def minibatch_nca(
    X: np.ndarray, y: np.ndarray, seed: int, steps: int = 300, size: int = 512, rate: float = 0.003
) -> np.ndarray:
    """NCA's log loss within random batches, lowered by Adam: what a practitioner would write."""
    rng, d = np.random.default_rng(seed), X.shape[1]
    unit = np.sqrt(X.var(axis=0).sum() / NCA_SPREAD)
    X = ((X - X.mean(axis=0)) / unit).astype(np.float32)
    L = np.eye(d, dtype=np.float32)
    mean, square = np.zeros_like(L), np.zeros_like(L)
    for step in range(1, steps + 1):
        rows = rng.choice(len(y), min(size, len(y)), replace=False)
        E = X[rows] @ L.T
        P = 2 * E @ E.T - np.sum(E * E, axis=1)
        np.fill_diagonal(P, -np.inf)
        P = np.exp((P - P.max(axis=1, keepdims=True)).clip(-40))  # the chance of each neighbour
        P /= P.sum(axis=1, keepdims=True)
        own = P * (y[rows, None] == y[rows])
        W = own / own.sum(axis=1, keepdims=True) - P
        G = (W.sum(axis=0)[:, None] * E - W @ E - W.T @ E).T @ X[rows]
        mean += 0.1 * (G - mean)
        square += 0.001 * (G * G - square)
        pace = rate * (1 - step / steps) * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        L -= pace * mean / (np.sqrt(square) + 1e-8)
    return L.astype(float) / unit


def metric_learn(name: str, X: np.ndarray, y: np.ndarray, seed: int, **options: Any) -> np.ndarray:
    learner = getattr(importlib.import_module("metric_learn"), name)
    return learner(random_state=seed, **options).fit(X, y).components_


def as_pairs(triplets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two pairs of each triplet, and +1 or -1 for similar or dissimilar."""
    return np.vstack([triplets[:, :2], triplets[:, ::2]]), np.repeat([1, -1], len(triplets))


def itml_on_pairs(X: np.ndarray, triplets: np.ndarray, seed: int) -> np.ndarray:
    pairs, labels = as_pairs(triplets)
    learner = importlib.import_module("metric_learn").ITML(random_state=seed)
    return learner.fit(X[pairs], labels).components_


def random_pairs(X: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, ...]:
    """Draw SMML's 900 pairs, half of each kind; return Z, similar and percentile targets.

    Distances are divided by the mean target, as `smml.fit` divides them.
    """
    i, j = np.random.default_rng(seed).integers(len(y), size=(2, 100_000))
    i, j = i[i != j], j[i != j]
    rows = np.r_[np.flatnonzero(y[i] == y[j])[:450], np.flatnonzero(y[i] != y[j])[:450]]
    similar = y[i[rows]] == y[j[rows]]
    b = np.where(similar, *np.percentile(np.sum((X[i[:9000]] - X[j[:9000]]) ** 2, 1), [1, 99]))
    return (X[i[rows]] - X[j[rows]]) / np.sqrt(b.mean()), similar, b / b.mean()


def convex_metric(
    Z: np.ndarray,
    similar: np.ndarray,
    b: np.ndarray,
    gamma: float,
    loss: str = "squared_hinge",
    regularizer: str = "frobenius",
) -> tuple[np.ndarray, float]:
    """Solve SMML's problem over the semidefinite cone with SCS; return M and the optimum."""
    cp: Any = importlib.import_module("cvxpy")
    d = Z.shape[1]
    M = cp.Variable((d, d), PSD=True)
    r = cp.pos(cp.multiply(np.where(similar, 1, -1), cp.sum(cp.multiply(Z @ M, Z), axis=1) - b))
    penalty = {
        "frobenius": cp.sum_squares(M - np.eye(d)),
        "logdet": cp.trace(M) - cp.log_det(M) - d,
        "trace": cp.trace(M),
    }[regularizer]
    total = cp.sum(r) if loss == "hinge" else cp.sum_squares(r)
    optimum = cp.Problem(cp.Minimize(penalty + gamma * total)).solve(solver="SCS")
    return M.value, optimum


def convex(X: np.ndarray, y: np.ndarray, seed: int, gamma_per_column: float) -> np.ndarray:
    Z, similar, b = random_pairs(X, y, seed)
    M, _ = convex_metric(Z, similar, b, gamma=gamma_per_column * X.shape[1])
    w, U = np.linalg.eigh(M)
    return (U * np.sqrt(w.clip(0))).T


METHODS: dict[str, Callable[[np.ndarray, np.ndarray, int], np.ndarray]] = {
    "ldmlt.fit": partial(ours, "ldmlt"),
    "ldmlt.fit, strength=1": partial(ours, "ldmlt", strength=1),
    "smml.fit": partial(ours, "smml"),
    "scikit-learn NCA": nca,
    "mlpack LMNN": mlpack_lmnn,
    "Minibatch NCA": minibatch_nca,
    "Shrinkage LDA": lda,
    "metric-learn LMNN": partial(metric_learn, "LMNN"),
    "metric-learn ITML": partial(metric_learn, "ITML_Supervised"),
    "metric-learn ITML, given pairs": itml_on_pairs,
    "CVXPY": partial(convex, gamma_per_column=1000 / 900),  # as smml.PAPER has it
    "CVXPY, timed": partial(convex, gamma_per_column=TIMED_GAMMA),
}


def memory(field: str) -> float:
    """Return this process's VmRSS or VmHWM (its peak) in MiB; NaN except on Linux."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(field)), np.nan)


def main(name: str, folder: Path, cap: float, seeds: int) -> None:
    """Fit every fold in `folder` with every seed, and leave the results there."""
    method, rng = METHODS[name], np.random.default_rng(0)
    known = np.arange(39).reshape(13, 3) if method is itml_on_pairs else np.arange(40) % 2
    method(rng.normal(size=(40, 2)), known, 0)  # loads and compiles off the clock
    with np.load(folder / "folds.npz") as file:
        arrays = [file[key] for key in file]
    before, maps, times = memory("VmRSS"), [], []
    for seed in range(seeds):
        for X, y in zip(arrays[::2], arrays[1::2], strict=True):
            faulthandler.dump_traceback_later(cap, exit=True)  # ends compiled code too
            start = time.perf_counter()
            maps.append(method(X, y, seed))
            times.append(time.perf_counter() - start)
    faulthandler.cancel_dump_traceback_later()
    (folder / "cost.json").write_text(json.dumps([np.median(times), memory("VmHWM") - before]))
    np.savez(folder / "maps.npz", *maps)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
