"""SMML: learn a Mahalanobis metric from pairs by optimising on the Stiefel manifold.

    A. Shukla and S. Anand, "Distance Metric Learning by Optimization on the Stiefel
    Manifold", DIFF-CV workshop, BMVA Press, 2015. Numbers follow the authors' short
    version, whose section 5 adds the hinge problem (7).

Version 0.1.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
MIT licence (SPDX-License-Identifier: MIT). This file works alone; it needs NumPy,
SciPy and Numba.

    import numpy as np, smml
    X = np.random.default_rng(0).normal(size=(300, 10))
    y = X[:, 0] + X[:, 1] > 0
    M = smml.fit(X, y)          # (a - b) @ M @ (a - b) is the squared distance
    E = smml.transform(X, M)    # the same distances, now Euclidean

Reading route: `fit`; `cayley` (1); `solve` and `_Problem` (3, 7); `_online`,
`_kkt_step` (4) and `_rotate` (5, 6); `_batch`. What follows the kernels is plumbing.

Symbols
    Z      (m, d) the pairs' differences     M      U diag(w) U', the metric
    U      (d, p) orthonormal columns        w      (p,) its eigenvalues, at least 0
    b      a pair's target distance          s      +1 if similar, -1 if not
    r      s (z'Mz - b), the violation       gamma  the weight of the violations
    Y      Z @ U, so z'Mz is Y**2 @ w        R      the regulariser, a function of w

Departures from the paper
    1. With the paper's y, the sign in (4), (5) and (7) rewards violations; s is -y.
    2. The online solver solves for w and resets the multipliers after each epoch.
    3. The paper gives no algorithm for (7). The batch solver is this module's own.
    4. M0 enters as a change of coordinates, after which w0 is 1.
    5. The default pairs, targets and start are not the paper's. `PAPER` is.
"""

from __future__ import annotations

import numbers
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.1.0"
__all__ = ["PAPER", "cayley", "components", "fit", "fit_pairs", "solve", "transform"]

_Array = NDArray[Any]
_Seed = int | np.random.Generator | None
_Callback = Callable[["_Progress"], object] | None
_Regularizer = Callable[[_Array], tuple[float, _Array]]

#: ``fit(X, y, **PAPER)`` is the setting of sections 3.3 and 4.
PAPER: dict[str, Any] = {"solver": "online", "strategy": "random"}

# The defaults' constants, chosen together on the fourteen benchmark sets.
_CANDIDATES = 4096  # rows among which `fit` looks for neighbours
_ANCHORS = 2048  # rows that it builds pairs for
_NEIGHBOURS = 3  # pairs of each kind for an anchor
_PICKS = 5  # times that it picks pairs
_ROUNDS = 2  # rounds of the solver between picks
_GAP = 0.4  # targets lie this share below and above an anchor's own scale

_PAPER_PAIRS = 900  # table 1
_THREAD_WORK = 2**21  # entries of U from which blocks go to threads; they break even at half this
_MAX_COLUMNS = 12_000  # a d x d matrix then takes over 1 GiB


class _Progress(NamedTuple):
    """What a callback receives after each round."""

    iteration: int  # counted from 1
    metric: Any  # what the function would return if it stopped now
    objective: float  # on the current pairs


# ---- Friendly functions --------------------------------------------------------------


def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    rank: int | None = None,
    solver: str = "batch",
    loss: str = "squared_hinge",
    regularizer: str | _Regularizer = "frobenius",
    strategy: str = "nearest",
    gamma: float = 1000.0,
    max_iter: int = 5000,
    tol: float | None = None,
    init: ArrayLike | None = None,
    block_size: int | None = None,
    standardize: bool = True,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> _Array:
    """Learn a metric that brings rows of one class together.

    Parameters
    ----------
    X : (n, d) array_like
        Numbers, one sample a row.
    y : (n,) array_like
        Class labels of any type.
    rank : int, optional
        The most that M's rank may be; lowered to what the data have. Full by default.
    solver, loss, regularizer, max_iter, block_size
        As in `solve`.
    tol : float, optional
        As in `solve`. The pairs are only a sample, so it is loose: 0.1 with "nearest",
        and 0.01 with "random".
    strategy : {"nearest", "random"}
        "nearest" pairs a sample of rows with their near neighbours of both kinds, sets
        targets in each row's own scale, and picks again as the metric improves. "random"
        is section 4: 900 random pairs, the 1st and 99th percentile of all distances as
        targets, and a random start.
    gamma : float
        How much violated pairs count against the regulariser. It is free of units:
        distances are divided by a typical one, and gamma is multiplied by d / pairs.
    init : (d, d) array_like, optional
        The paper's M0, in the units of X: the metric to start from and to stay near,
        such as an inverse covariance or an earlier result. It replaces `standardize`.
        Directions that it ignores stay ignored; results of "logdet" ignore none.
    standardize : bool
        Take the z-scored distance as M0, which makes the result free of the columns'
        units, rather than the Euclidean one.
    n_jobs : int, optional
        Threads for the neighbour search and for blocks; -1 is every core. It never
        changes the result.
    random_state : int, numpy.random.Generator or None
        The seed; None takes a fresh one.
    verbose : bool
        Write a line a round to stderr.
    callback : callable, optional
        Called after each round with a named tuple ``(iteration, metric, objective)``.
        Returning True stops the fit.

    Returns
    -------
    M : (d, d) ndarray
        Symmetric and positive semidefinite, in the units of X.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    labels = _check_classes(y, len(data))
    _check_choice(strategy, "strategy", ("nearest", "random"))
    method = _check_method(solver, loss, regularizer, gamma, block_size)
    if tol is None:
        tol = 0.1 if strategy == "nearest" else 0.01
    plan = _check_plan(rank, max_iter, tol, n_jobs, random_state)
    frame = _Frame(data, standardize, init)
    pick = _nearest_rounds if strategy == "nearest" else _paper_rounds
    return _drive(pick(data, labels, frame, method, plan), frame.metric, plan, verbose, callback)


def fit_pairs(
    X: ArrayLike,
    pairs: ArrayLike,
    labels: ArrayLike,
    *,
    targets: ArrayLike | None = None,
    rank: int | None = None,
    solver: str = "batch",
    loss: str = "squared_hinge",
    regularizer: str | _Regularizer = "frobenius",
    gamma: float = 100.0,
    max_iter: int = 5000,
    tol: float = 1e-3,
    init: ArrayLike | None = None,
    block_size: int | None = None,
    standardize: bool = True,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> _Array:
    """Learn a metric from pairs that are known to be similar or dissimilar.

    Parameters
    ----------
    pairs : (m, 2) array_like
        Rows of X.
    labels : (m,) array_like
        +1 or True for a similar pair; -1, 0 or False for a dissimilar one.
    targets : (m,) array_like or tuple (s, d), optional
        The squared distances under M that similar pairs should stay below and
        dissimilar ones above. By default they lie either side of the pairs' mean
        distance. A standardized M0 is scaled to suit them; any other is used as it is.

    The rest is as in `fit`.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    rows = _check_indices(pairs, "pairs", 2, len(data))
    similar = _check_similar(labels, "labels", len(rows))
    b = None if targets is None else _check_targets(targets, similar)
    method = _check_method(solver, loss, regularizer, gamma, block_size)
    plan = _check_plan(rank, max_iter, tol, n_jobs, random_state)
    frame = _Frame(data, standardize, init)
    Z = frame.rows(data[rows[:, 0]]) - frame.rows(data[rows[:, 1]])
    typical = float(np.mean(Z**2) * Z.shape[1]) or 1.0
    if b is None:
        b = typical * np.where(similar, 0.6, 1.2)
    elif standardize and init is None and b.any():
        stretch = np.sqrt(b.mean() / typical)
        Z, frame.scale = Z * stretch, frame.scale / stretch
    problem = _unit_free(Z, similar, b, method)
    start = _start(problem, _lowered(plan, Z), plan.rng)
    return _drive(_rounds(problem, *start, plan), frame.metric, plan, verbose, callback)


def components(
    M: ArrayLike, n_components: int | None = None, *, X: ArrayLike | None = None
) -> _Array:
    """Factor a metric as ``L.T @ L``, with the most important row of L first.

    Parameters
    ----------
    M : (d, d) array_like
        Symmetric and positive semidefinite.
    n_components : int, optional
        The rows to keep; those beyond the rank of M are zero. By default L has as many
        rows as M has rank, judged after scaling M to a unit diagonal.
    X : (n, d) array_like, optional
        Rank directions by how far X spreads along them under M, which is free of the
        columns' units and what a plot wants. Without X, M's eigenvalues rank them.

    Returns
    -------
    L : (k, d) ndarray
    """
    data = None if X is None else _floats(_check_rows(X))
    C, root = _check_metric(M, "M", None if data is None else data.shape[1])
    if n_components is not None:
        _check_count(n_components, "n_components", most=len(C))
    values, vectors = np.linalg.eigh(C)
    kept = values > 8 * len(C) * np.finfo(float).eps * values[-1]
    L = (vectors[:, kept] * np.sqrt(values[kept])).T * root  # (rank, d)
    spread = L.T if data is None else (data - data.mean(axis=0)) @ L.T
    L = np.linalg.eigh(spread.T @ spread)[1][:, ::-1].T @ L  # a rotation keeps L.T @ L
    L *= np.sign(L[np.arange(len(L)), np.abs(L / root).argmax(axis=1)])[:, None]
    if n_components is None:
        return L
    return np.vstack([L, np.zeros((n_components, len(C)))])[:n_components]


def transform(X: ArrayLike, M: ArrayLike) -> _Array:
    """Map rows to where Euclidean distance is the distance under M: ``X @ components(M).T``."""
    data = _check_rows(X)
    return _floats(data) @ _factor(M, data.shape[1]).T


# ---- The Cayley step (section 2) -----------------------------------------------------


def cayley(U: ArrayLike, G: ArrayLike, tau: float) -> _Array:
    """Move U a step tau against the gradient G, along the Stiefel manifold: equation (1).

    The result is ``(I + tau/2 A)^-1 (I - tau/2 A) U`` with ``A = G U' - U G'``. U and G
    are (d, p). The cost is O(d p^2) when 2p < d.
    """
    point = _check_basis(U, "U", len(_check_rows(U, "U")))
    gradient = _floats(_check_rows(G, "G"))
    if gradient.shape != point.shape:
        raise ValueError(f"G must have the shape of U, {point.shape}; got {gradient.shape}")
    return _cayley(point, gradient, _check_number(tau, "tau"))


def _cayley(U: _Array, G: _Array, tau: float) -> _Array:
    d, p = U.shape
    if 2 * p >= d:
        half = tau / 2 * (G @ U.T - U @ G.T)
        return np.linalg.solve(np.eye(d) + half, U - half @ U)
    # A = left @ right.T has rank 2p, so Woodbury's identity leaves a 2p x 2p system.
    left, right = np.hstack([tau * G, U]), np.hstack([U, -tau * G])
    return U - left @ np.linalg.solve(np.eye(2 * p) + right.T @ left / 2, right.T @ U)


def _orthonormal(U: _Array) -> _Array:
    """Remove the drift that rounding leaves in U'U, by one Newton step."""
    return U @ (1.5 * np.eye(U.shape[1]) - 0.5 * U.T @ U)


# ---- The problem (sections 3.2 and 5) ------------------------------------------------


def solve(
    Z: ArrayLike,
    similar: ArrayLike,
    targets: ArrayLike,
    *,
    gamma: float,
    rank: int | None = None,
    solver: str = "batch",
    loss: str = "squared_hinge",
    regularizer: str | _Regularizer = "frobenius",
    max_iter: int = 5000,
    tol: float = 3e-5,
    block_size: int | None = None,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> tuple[_Array, _Array]:
    """Minimise ``R(w) + gamma * sum(loss(violation))`` over ``M = U diag(w) U'``.

    Parameters
    ----------
    Z : (m, d) array_like
        The pairs' differences, used as they are.
    similar : (m,) array_like of bool
    targets : (m,) array_like or tuple (s, d)
        The paper's s for a similar pair and its d for a dissimilar one.
    gamma : float
        The weight of the loss; 1 / alpha in problem (7).
    rank : int, optional
        p, lowered to d if it is larger; d by default.
    solver : {"batch", "online"}
        "batch" takes all pairs at once. "online" is section 3.3, a pair at a time, and
        solves problem (3) only.
    loss : {"squared_hinge", "hinge"}
        Problem (3) with its slacks eliminated, or problem (7).
    regularizer : {"frobenius", "logdet", "trace"} or callable
        ``sum((w - 1)**2)``, ``sum(w - log(w) - 1)``, ``sum(w)``, or a convex function of
        w that returns its value and gradient and ignores the order of w.
    max_iter : int
        The most rounds; a round of the online solver is one pass over the pairs.
        Running out of them gives a RuntimeWarning.
    tol : float
        Stop once the objective falls by less than this share in 5 rounds (30 online).
    block_size : int, optional
        For the online solver, step in disjoint blocks of this many rows: equation (6).
    n_jobs, random_state, verbose, callback
        As in `fit`; the callback's metric is ``(U, w)``.

    Returns
    -------
    U : (d, p) ndarray
        Orthonormal columns.
    w : (p,) ndarray
        At least 0, the largest first.
    """
    differences = _floats(_check_rows(Z, "Z"))
    m, d = differences.shape
    alike = _check_similar(similar, "similar", m)
    method = _check_method(solver, loss, regularizer, gamma, block_size)
    plan = _check_plan(rank, max_iter, tol, n_jobs, random_state)
    p = min(plan.rank or d, d)
    _check_width(p)
    b = _check_targets(targets, alike)
    problem = _Problem(differences, np.where(alike, 1.0, -1.0), b, method)

    def ordered(U: _Array, w: _Array) -> tuple[_Array, _Array]:
        order = np.argsort(-w, kind="stable")
        return U[:, order], w[order]

    return _drive(
        _rounds(problem, *_start(problem, p, plan.rng), plan), ordered, plan, verbose, callback
    )


def _frobenius(w: _Array) -> tuple[float, _Array]:
    return np.sum((w - 1) ** 2), 2 * (w - 1)


def _logdet(w: _Array) -> tuple[float, _Array]:
    return np.sum(w - np.log(w) - 1), 1 - 1 / w


def _trace(w: _Array) -> tuple[float, _Array]:
    return np.sum(w), np.ones(len(w))


_REGULARIZERS = {"frobenius": _frobenius, "logdet": _logdet, "trace": _trace}


class _Problem(NamedTuple):
    """Problem (3) or (7), as a function of w and of the pairs' distances.

    At the optimum of (3) each slack is as near its target as the constraint allows, so
    the slack term is gamma times the squared violations. The hinge of (7) is rounded
    into a parabola over violations from 0 to `width`.
    """

    Z: _Array
    s: _Array
    b: _Array
    method: _Method
    width: float = 0.0

    def regularize(self, w: _Array) -> tuple[float, _Array]:
        """Return R and its gradient. Where either is infinite R is, so line searches back off."""
        with np.errstate(all="ignore"):
            value, gradient = self.method.regularizer(w.copy())
        return float(value) if np.isfinite(gradient).all() else np.inf, np.asarray(
            gradient, dtype=float
        )

    def objective(self, distances: _Array, w: _Array) -> float:
        r = np.maximum(self.s * (distances - self.b), 0)
        if not self.method.hinge:
            loss = np.sum(r * r)
        elif self.width:
            inner = np.minimum(r, self.width)
            loss = np.sum(r - inner + inner * inner / (2 * self.width))
        else:
            loss = np.sum(r)
        return self.regularize(w)[0] + self.method.gamma * float(loss)

    def derivatives(self, distances: _Array) -> tuple[_Array, _Array, _Array]:
        """Return the violated pairs, and the loss's slope and curvature in their distances."""
        r = self.s * (distances - self.b)
        hit = np.flatnonzero(r > 0)
        r, weight = r[hit], self.method.gamma * self.s[hit]
        if not self.method.hinge:
            return hit, 2 * weight * r, 2 * np.abs(weight)
        curvature = np.abs(weight) / self.width * (r < self.width)
        return hit, weight * np.minimum(r / self.width, 1), curvature


class _Round(NamedTuple):
    """A solver's state after one round."""

    U: _Array
    w: _Array
    objective: float
    settled: bool


def _start(problem: _Problem, p: int, rng: np.random.Generator) -> tuple[_Array, _Array]:
    """Start at w = 1, with U along the eigenvectors of the loss's gradient in M.

    At low rank they are sought among the differences' leading directions, which keeps
    d x d matrices out, and the p along which the loss falls fastest are taken.
    """
    Z, d = problem.Z, problem.Z.shape[1]
    k = min(max(4 * p, 64), d)
    Q = np.eye(d) if k == d else rng.standard_normal((d, k))
    for _ in range(0 if k == d else 2):
        Q = np.linalg.qr(Z.T @ (Z @ Q))[0]
    Y = Z @ Q
    distances = np.einsum("ij,ij->i", Y, Y) * p / k  # the mean over all rank-p starts
    hit, slope, _ = problem._replace(width=1e-100).derivatives(distances)
    return Q @ np.linalg.eigh((Y[hit].T * slope) @ Y[hit])[1][:, :p], np.ones(p)


def _rounds(problem: _Problem, U: _Array, w: _Array, plan: _Plan) -> Iterator[_Round]:
    return (_online if problem.method.online else _batch)(problem, U, w, plan)


def _drive(
    rounds: Iterator[_Round],
    export: Callable[[_Array, _Array], Any],
    plan: _Plan,
    verbose: bool,
    callback: _Callback,
) -> Any:
    """Run a solver until it settles, the caller stops it, or `max_iter` is used up."""
    report = _reporter(verbose, callback)
    for iteration, state in enumerate(islice(rounds, plan.max_iter), 1):
        result = None if callback is None else export(state.U, state.w)  # it may be d x d
        if report(_Progress(iteration, result, state.objective)) or state.settled:
            break
    else:
        message = f"the objective has not settled in {plan.max_iter} rounds"
        warnings.warn(f"{message}: raise max_iter or tol", RuntimeWarning, stacklevel=3)
    return export(state.U, state.w)


def _has_settled(history: list[float], window: int, tol: float) -> bool:
    return len(history) > window and history[-window - 1] - history[-1] <= tol * abs(history[-1])


def _solve_w(problem: _Problem, Y: _Array, w: _Array) -> tuple[_Array, float]:
    """With U fixed, minimise over w >= 0 by Newton steps; return w and the objective."""
    A = Y * Y
    objective = problem.objective(A @ w, w)
    for _ in range(3):
        gradient, step = _newton_step(problem, A, w)
        gain = -gradient @ step
        for t in 0.5 ** np.arange(30 if gain > 0 else 0):
            trial = np.maximum(w + t * step, 0)
            value = problem.objective(A @ trial, trial)
            if value <= objective - 1e-4 * t * gain:
                break
        else:
            break
        w, objective = trial, value
        if gain < 1e-4 * abs(objective):
            break
    return w, objective


def _newton_step(problem: _Problem, A: _Array, w: _Array) -> tuple[_Array, _Array]:
    """Return the gradient in w, and the Newton step with those that would pass 0 held there."""
    hit, slope, curvature = problem.derivatives(A @ w)
    pull, active = problem.regularize(w)[1], A[hit]
    gradient = pull + slope @ active
    nudge = 1e-6 * w + 1e-12  # R's curvature, from a difference of its gradient
    bend = np.abs(problem.regularize(w + nudge)[1] - pull) / nudge
    damping = 0.1 * np.abs(gradient) / (w + w.mean() + 1e-100)  # for where all is flat
    active *= np.sqrt(curvature)[:, None]
    H = active.T @ active
    free = (w > 0) | (gradient < 0)
    H += np.diag(bend + damping * free + 1e-12 * H.diagonal() + 1e-100)
    while True:
        step = np.where(free, 0.0, -w)
        step[free] = np.linalg.solve(H[free][:, free], -(gradient + H @ step)[free])
        below = w + step < 0
        if not below.any():
            break
        free &= ~below
    if gradient @ step >= 0:  # holding too many spoiled it; each w alone still descends
        step = np.maximum(-gradient / H.diagonal(), -w)
    return gradient, step


# ---- The online solver (section 3.3) -------------------------------------------------


def _online(problem: _Problem, U: _Array, w: _Array, plan: _Plan) -> Iterator[_Round]:
    """Alternate (4) and (5) over the pairs, an epoch a round, and yield the best so far.

    The multipliers go stale as U turns, so each epoch ends by solving for w. The step
    tau grows after an epoch that helped, and shrinks after one that did not.
    """
    Z, gamma = problem.Z, problem.method.gamma

    def settle(U: _Array, w: _Array) -> _Round:
        return _Round(U, *_solve_w(problem, Z @ U, w), False)

    state = best = settle(U, w)
    reach = np.sum(Z**2, axis=1) * ((Z @ U) ** 2 @ state.w**2)  # |z|^2 |Mz|^2
    tau = 1 / (8 * gamma * reach.mean() + 4 * state.w.max() ** 2 + 1e-100)
    history = [best.objective]
    while True:
        last, state = state, settle(*_epoch(problem, state.U, state.w, tau, plan))
        tau *= 1.05 if state.objective < last.objective else 0.7
        best = min(best, state, key=lambda candidate: candidate.objective)
        history.append(best.objective)
        yield best._replace(settled=_has_settled(history, 30, plan.tol))


def _epoch(
    problem: _Problem, U: _Array, w: _Array, tau: float, plan: _Plan
) -> tuple[_Array, _Array]:
    """Visit every pair once, in random order."""
    (m, d), gamma = problem.Z.shape, problem.method.gamma
    U, A = np.array(U, order="C"), (problem.Z @ U) ** 2
    # The KKT conditions of (4) give the multipliers, and w before it is clipped at 0.
    multipliers = 2 * gamma * np.maximum(problem.s * (A @ w - problem.b), 0)
    raw = np.where(w > 0, w, np.minimum(1 - (multipliers * problem.s) @ A / 2, 0))
    pairs = np.column_stack([problem.s, problem.b, multipliers])
    size = min(problem.method.block_size or d, d)
    threads = (plan.n_jobs or _cores()) if size < d and U.size >= _THREAD_WORK else 1
    order = plan.rng.permutation(m)
    for slab in _blocks(m, min(2**25 // U.size, 4096)):  # Ctrl-C is heard between slabs
        Z, state = problem.Z[order[slab]], pairs[order[slab]]
        rows = np.tile(np.arange(d), (len(Z), 1))
        if size < d:  # a block keeps its H'H, so a fixed partition would stall
            rows = plan.rng.permuted(rows, axis=1)
        if threads == 1:
            _pair_steps(U, raw, Z, state, rows, size, gamma, tau)
            continue
        cuts = size * np.linspace(0, -(-d // size), threads + 1).astype(int)[1:-1]
        with ThreadPoolExecutor(threads) as pool:
            for z, pair, partition in zip(Z, state, rows, strict=True):
                v = np.empty(d)
                if t := tau * _kkt_step(U, raw, z, pair, gamma, v):
                    shares = np.split(partition, cuts)
                    for job in [pool.submit(_rotate, U, z, v, t, share, size) for share in shares]:
                        job.result()
    return _orthonormal(U), np.maximum(raw, 0)


# ---- The batch solver (section 5) ----------------------------------------------------


def _batch(problem: _Problem, U: _Array, w: _Array, plan: _Plan) -> Iterator[_Round]:
    """Alternate between w and U, on all pairs at once. Problem (3)'s objective never rises.

    The hinge is solved through ever narrower roundings. A rounded hinge lies below the
    true one, so the gap between the two bounds what further narrowing can gain.
    """
    Y = problem.Z @ U
    if problem.method.hinge:
        problem = problem._replace(width=0.15 * float(np.mean(problem.b + Y**2 @ w)) + 1e-100)
    while True:
        w, rounded = _solve_w(problem, Y, w)
        history = [rounded]
        while True:
            U, Y, w, rounded = _u_step(problem, *_align(problem, U, Y, w), w)
            history.append(rounded)
            objective = problem._replace(width=0.0).objective(Y**2 @ w, w)
            settled = _has_settled(history, 5, plan.tol)
            tight = objective - rounded <= np.clip(30 * plan.tol, 1e-9, 0.1) * abs(objective)
            yield _Round(U, w, objective, settled and tight)
            if settled and not tight:
                break
        problem = problem._replace(width=0.3 * problem.width)


def _align(problem: _Problem, U: _Array, Y: _Array, w: _Array) -> tuple[_Array, _Array]:
    """Turn the columns whose w is 0 to the gradient's eigenvectors, leaving M as it is.

    U has no gradient among them, so a mix of them that would help could stay hidden.
    """
    idle = np.flatnonzero(w == 0)
    if len(idle) < 2:
        return U, Y
    hit, slope, _ = problem.derivatives(Y**2 @ w)
    part = Y[:, idle]
    turn = np.linalg.eigh((part[hit].T * slope) @ part[hit])[1]
    U, Y = U.copy(), Y.copy()
    U[:, idle], Y[:, idle] = U[:, idle] @ turn, part @ turn
    return U, Y


def _u_gradient(problem: _Problem, U: _Array, Y: _Array, w: _Array) -> tuple[_Array, _Array]:
    """Return the gradient in U's moves, and an estimate of each move's curvature.

    A move is ``U @ Omega + K``: Omega, (p, p) and skew, turns columns into each other,
    and K, (d, p), tilts them out of U's span. Both arrays stack Omega's part on K's,
    which is absent at full rank. Turning columns i and j changes M only in proportion
    to ``w_i - w_j``, so curvatures differ by many orders of magnitude.
    """
    hit, slope, curvature = problem.derivatives(Y**2 @ w)
    active = Y[hit]
    A = active * active
    S = (active.T * slope) @ active  # the loss's gradient in M, in U's coordinates
    gaps = w - w[:, None]
    scaled = A * np.sqrt(2 * curvature)[:, None]
    stiff = scaled.T @ scaled  # Gauss-Newton, for each squared gap
    sag = np.abs(gaps * (S.diagonal() - S.diagonal()[:, None]))
    gradient = S * gaps
    scale = stiff * (gaps**2 + 1e-3 * w.mean() ** 2) + sag + 2 * np.abs(gradient)  # caps the angle
    if len(w) < len(U):
        Z = problem.Z[hit]
        tilt = 2 * (Z.T @ (active * slope[:, None]) - U @ S) * w
        rest = (np.einsum("ij,ij->i", Z, Z) - A.sum(axis=1)).clip(0) / (len(U) - len(w))
        each = 4 * w**2 * ((curvature * rest) @ A) + 2 * w * np.abs(slope @ rest - S.diagonal())
        each = each + 2 * np.linalg.norm(tilt, axis=0)
        gradient = np.vstack([gradient, tilt])
        scale = np.vstack([scale, np.broadcast_to(each, tilt.shape)])
    return gradient, scale + 1e-9 * scale.mean() + 1e-100


def _u_step(
    problem: _Problem, U: _Array, Y: _Array, w: _Array
) -> tuple[_Array, _Array, _Array, float]:
    """Search along the Cayley curve (1), solving for w at each try; return U, Y, w and value."""
    p = len(w)
    gradient, curvature = _u_gradient(problem, U, Y, w)
    move = gradient / curvature
    G = U @ move[:p] / 2  # (G U' - U G') U is then the move
    if p < len(U):
        G += move[p:]
    before, slope = problem.objective(Y**2 @ w, w), np.sum(gradient * move)
    tau = 1.0
    for _ in range(20 if slope > 1e-14 * abs(before) else 0):
        trial = _orthonormal(_cayley(U, G, tau))
        moved = problem.Z @ trial
        solved, after = _solve_w(problem, moved, w)
        if after <= before - 1e-4 * tau * slope:  # Armijo's rule
            return trial, moved, solved, after
        tau *= max(0.1, tau * slope / (2 * (after - before + tau * slope)))  # a parabola's low
    return U, Y, *_solve_w(problem, Y, w)


# ---- Pairs from labels (section 4) ---------------------------------------------------


class _Frame:
    """The coordinates in which M0 is the identity: ``(x - origin) / scale``, then ``@ L.T``."""

    def __init__(self, X: _Array, standardize: bool, init: ArrayLike | None) -> None:
        moments = _Moments(X.shape[1]).add(X)
        self.origin, self.scale = moments.mean, moments.scale(standardize and init is None)
        self.L = None
        if init is not None:
            _check_metric(init, "init", X.shape[1])
            self.L = components(init)
            if not len(self.L):
                raise ValueError("init is all zero; it must measure some distance")

    def rows(self, X: _Array) -> _Array:
        Z = (_floats(X) - self.origin) / self.scale
        return Z if self.L is None else Z @ self.L.T

    def metric(self, U: _Array, w: _Array) -> _Array:
        """Express U diag(w) U' in the caller's units."""
        root = (U if self.L is None else self.L.T @ U) * np.sqrt(w) / self.scale[:, None]
        return root @ root.T


def _unit_free(Z: _Array, similar: _Array, b: _Array, method: _Method) -> _Problem:
    """Divide distances by the mean target, and weigh the loss by d / pairs."""
    typical = b.mean() or np.mean(Z**2) * Z.shape[1] or 1.0
    method = method._replace(gamma=method.gamma * Z.shape[1] / len(Z))
    return _Problem(Z / np.sqrt(typical), np.where(similar, 1.0, -1.0), b / typical, method)


def _lowered(plan: _Plan, Z: _Array) -> int:
    """Return the rank to learn at: d, or the caller's, lowered to that of Z."""
    d = Z.shape[1]
    if plan.rank is None:
        return d
    sketch = Z @ plan.rng.standard_normal((d, min(plan.rank, d)))
    return max(int(np.linalg.matrix_rank(sketch)), 1)


def _paper_rounds(
    X: _Array, labels: _Array, frame: _Frame, method: _Method, plan: _Plan
) -> Iterator[_Round]:
    """Solve on random pairs, half of each kind, with percentile targets and a random U."""
    rows = _Classes(labels).sample(_CANDIDATES, plan.rng)
    E, labels = frame.rows(X[rows]), labels[rows]
    low, high = np.searchsorted(labels, labels), np.searchsorted(labels, labels, side="right")
    anchors = plan.rng.choice(_with_partner(labels), _PAPER_PAIRS)
    similar = np.arange(_PAPER_PAIRS) % 2 == 0
    Z = E[anchors] - E[np.where(similar, *_random_partners(anchors, low, high, plan.rng))]
    near, far = _distance_percentiles(E, (1, 99), plan.rng)
    b = np.where(similar, near, far)
    U = np.linalg.qr(plan.rng.standard_normal((E.shape[1], _lowered(plan, E))))[0]
    return _rounds(_unit_free(Z, similar, b, method), U, np.ones(U.shape[1]), plan)


def _nearest_rounds(
    X: _Array, labels: _Array, frame: _Frame, method: _Method, plan: _Plan
) -> Iterator[_Round]:
    """Pick near pairs under the current metric, solve a little, and again; then to the end.

    Each problem holds the last two picks, so the metric does not swing between them. A
    low rank is imposed only on the last: neighbours in a poor subspace would mislead.
    """
    classes = _Classes(labels)
    picks: list[tuple[_Array, ...]] = []
    state = None
    for left in reversed(range(_PICKS)):
        rows = classes.sample(_CANDIDATES, plan.rng)
        E = frame.rows(X[rows])
        if state is None:
            p = _lowered(plan, E)
        elif not left:
            state = _cut(state, E, p)
        root = state.U * np.sqrt(state.w) if state and state.w.any() else None
        picks = [*picks[-1:], _nearest_pairs(E, root, labels[rows], plan)]
        Z, similar, b = (np.concatenate(part) for part in zip(*picks, strict=True))
        problem, roomy = _unit_free(Z, similar, b, method), min(max(2 * p, 32), E.shape[1])
        U, w = (state.U, state.w) if state else _start(problem, roomy, plan.rng)
        for state in islice(_rounds(problem, U, w, plan), _ROUNDS if left else None):
            yield _cut(state, E, p)._replace(settled=state.settled and not left)


def _cut(state: _Round, E: _Array, p: int) -> _Round:
    """Keep the p directions along which the rows E spread most under the metric."""
    if len(state.w) == p:
        return state
    root = state.U * np.sqrt(state.w)
    spread = np.cov(E @ root, rowvar=False)
    U, values, _ = np.linalg.svd(root @ np.linalg.eigh(spread)[1][:, -p:], full_matrices=False)
    return state._replace(U=U, w=values**2)


def _nearest_pairs(
    E: _Array, root: _Array | None, labels: _Array, plan: _Plan
) -> tuple[_Array, _Array, _Array]:
    """Pair anchors with their nearest rows of both kinds; return Z, similar and targets.

    An anchor's scale lies midway between its last similar and its first dissimilar
    neighbour, and its targets lie either side of that.
    """
    anchors = _pick_anchors(labels, _with_partner(labels), _ANCHORS, plan.rng)
    space = _Space(E, root, labels, np.float32, plan.n_jobs)
    rows, distances = space.neighbours(anchors, _NEIGHBOURS)
    a, kind, nth = np.nonzero((rows >= 0) & (rows[:, 1:, :1] >= 0))
    if not len(a):  # all rows are equal
        return np.zeros((1, E.shape[1])), np.ones(1, bool), np.ones(1)
    distances[rows < 0] = 0
    scale = (distances[:, 0].max(axis=1) + distances[:, 1, 0])[a] / 2
    Z = E[anchors[a]] - E[rows[a, kind, nth]]
    shrink = np.minimum(10 * np.median(scale) / scale, 1)  # or an outlier's pairs would rule
    Z, scale = Z * np.sqrt(shrink)[:, None], scale * shrink
    return Z, kind == 0, scale * np.where(kind == 0, 1 - _GAP, 1 + _GAP)


# ---- Kernels -------------------------------------------------------------------------


def _jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel, and cache it on disk wherever that is safe.

    Numba finds a cached kernel's module by name. So the name goes into the cache key,
    and a module that is not a file in `sys.modules` is not cached.
    """
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    options["fastmath"] = {"reassoc", "contract"}  # sums may vectorise; NaN stays NaN
    registered = getattr(sys.modules.get(__name__), "__dict__", None) is globals()
    if registered and os.path.isfile(function.__code__.co_filename):
        function.__qualname__ = f"{__name__}.{function.__qualname__}"
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # nowhere to write
            pass
    return numba.njit(**options)(function)


@_jit
def _pair_steps(
    U: _Array,
    raw: _Array,
    Z: _Array,
    pairs: _Array,
    rows: _Array,
    size: int,
    gamma: float,
    tau: float,
) -> None:
    """Section 3.3, a pair at a time: equation (4), then equation (5)."""
    v = np.empty(len(U))
    for n in range(len(Z)):
        t = tau * _kkt_step(U, raw, Z[n], pairs[n], gamma, v)
        if t != 0:
            _rotate(U, Z[n], v, t, rows[n], size)


@_jit
def _kkt_step(U: _Array, raw: _Array, z: _Array, pair: _Array, gamma: float, v: _Array) -> float:
    """Equation (4): move one pair's multiplier, and with it w and the pair's slack.

    `pair` holds s, b and the multiplier; the slack is ``b + s * multiplier / (2 gamma)``.
    w is `raw` clipped at 0. Sets v to Mz, and returns the c for which the skew matrix of
    (5) is ``A = c (z v' - v z')``.
    """
    d, p = U.shape
    s, b, multiplier = pair[0], pair[1], pair[2]
    y = np.zeros(p)
    for i in range(d):
        for j in range(p):
            y[j] += z[i] * U[i, j]
    distance = stiffness = 0.0
    for j in range(p):
        distance += max(raw[j], 0.0) * y[j] ** 2
        stiffness += y[j] ** 4
    excess = s * (distance - b) - multiplier / (2 * gamma)  # beyond the slack
    change = max(2 * excess / (stiffness + 1 / gamma), -multiplier)
    pair[2] = multiplier + change
    for j in range(p):
        raw[j] -= change * s * y[j] ** 2 / 2
        y[j] *= max(raw[j], 0.0)
    for i in range(d if pair[2] > 0 else 0):
        v[i] = _dot(U[i], y)
    return 2 * s * pair[2]


@_jit
def _rotate(U: _Array, z: _Array, v: _Array, t: float, rows: _Array, size: int) -> None:
    """Equations (5) and (6): a Cayley step on each block of `size` of the given rows.

    Equation (6) reaches exactly the points Q H, with H a block's rows and Q orthogonal.
    Here Q is equation (1) for ``t (z v' - v z')`` cut to the block. That A has
    ``A^3 = -area^2 A``, so Q is the plane rotation ``I + (t^2 A^2 / 2 - t A) / (1 + t^2
    area^2 / 4)``. One block of all rows is the plain step.
    """
    p = U.shape[1]
    for start in range(0, len(rows), size):
        block = rows[start : start + size]
        Hz, Hv = np.zeros(p), np.zeros(p)
        zz = vv = zv = 0.0
        for i in block:
            zi, vi, row = z[i], v[i], U[i]
            zz, vv, zv = zz + zi * zi, vv + vi * vi, zv + zi * vi
            for j in range(p):
                Hz[j] += zi * row[j]
                Hv[j] += vi * row[j]
        reach = abs(t) * np.sqrt(zz * vv)
        step = t if reach <= 1 else t / reach  # bounds the angle, and the rounding error
        first = step / (1 + step * step * (zz * vv - zv * zv) / 4)
        second = first * step / 2
        for j in range(p):
            a, b = Hz[j], Hv[j]
            Hz[j] = second * (zv * b - vv * a) - first * b  # what z_i adds to row i
            Hv[j] = first * a - second * (zz * b - zv * a)  # what v_i adds
        for i in block:
            zi, vi, row = z[i], v[i], U[i]
            for j in range(p):
                row[j] += zi * Hz[j] + vi * Hv[j]


# ---- Neighbours and sampling, the same in both modules -------------------------------


@_jit
def _dot(a: _Array, b: _Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_jit
def _keep_nearest(D: _Array, spans: _Array, floor: _Array, rows: _Array, distances: _Array) -> int:
    """Keep each anchor's nearest columns of D inside its class and outside it, ascending.

    spans[a] is (0, its class's first column, the one past its last, n). Distances up to
    `floor` are the anchor and its copies, which are counted and passed over.
    """
    last, copies = rows.shape[2] - 1, 0
    for a in range(len(D)):
        for part in range(3):
            index, best = rows[a, 1 - part % 2], distances[a, 1 - part % 2]
            worst, end = best[last], spans[a, part + 1]
            for start in range(spans[a, part], end, 128):
                hit = np.int32(start + 128 > end)
                for j in range(0 if hit else 128):  # vectorises, and most runs end here
                    hit |= np.int32(D[a, np.uint64(start + j)] < worst)
                for j in range(start, min(start + 128, end) if hit else 0):
                    x = D[a, np.uint64(j)]  # an unsigned index skips the test for wrap-around
                    if x >= worst:
                        continue
                    if x <= floor[a]:
                        copies += 1
                    else:
                        k = last
                        while k > 0 and best[k - 1] > x:
                            best[k], index[k] = best[k - 1], index[k - 1]
                            k -= 1
                        best[k], index[k] = x, j
                        worst = best[last]
    return copies


class _Space:
    """Rows ``E = Z @ root``, sorted by class, whose distances come a block at a time.

    A block is one matrix product, as ``|a - b|^2 = [a, 1, |a|^2] . [-2b, |b|^2, 1]``.
    BLAS threads and ours slow each other down. So narrow products are cut into tiles
    too small for BLAS to split, and run on our threads; wide ones are left to BLAS.
    """

    def __init__(
        self, Z: _Array, root: _Array | None, labels: _Array, dtype: type, n_jobs: int | None
    ) -> None:
        n, d = Z.shape
        self.n_jobs = n_jobs or (_cores() if d <= 64 else 1)
        tiles = -(-n * (d + 2) // 4000) if d <= 64 else 1
        padded = np.zeros((tiles, -(-n // tiles), d))
        padded.reshape(-1, d)[:n] = Z
        self.tiled = padded if root is None else padded @ root
        self.E = self.tiled.reshape(padded.size // d, -1)[:n]
        sizes = np.bincount(labels)
        self.high = np.cumsum(sizes)[labels]  # row i's class is rows low[i]:high[i]
        self.low = self.high - sizes[labels]
        self.pack(dtype)

    def pack(self, dtype: type) -> None:
        """Lay out ``[-2b, |b|^2, 1]`` for every row b."""
        E, norms = self.tiled, np.einsum("tij,tij->ti", self.tiled, self.tiled)
        self.unit = 4.0 ** (np.frexp(norms.max())[1] // 2)  # keeps float32 in range, exactly
        self.tiles: _Array = np.ones((*norms.shape, E.shape[2] + 2), dtype)
        np.multiply(E, -2 / np.sqrt(self.unit), out=self.tiles[:, :, :-2], casting="same_kind")
        self.tiles[:, :, -2] = norms / self.unit
        self.rounding = (8 if dtype == np.float32 else 64) * float(np.finfo(dtype).eps)

    def distances(self, rows: _Array) -> tuple[_Array, _Array]:
        """Return D, with D[a, :n] in multiples of `unit`, and each row's rounding error."""
        A = self.tiles.reshape(-1, self.tiles.shape[2])[rows]
        A[:, :-2] *= -0.5
        A[:, -2], A[:, -1] = 1, A[:, -2].copy()
        D = np.empty((len(A), *self.tiles.shape[:2]), A.dtype)
        np.matmul(A, self.tiles.transpose(0, 2, 1), out=D.transpose(1, 0, 2))
        D = D.reshape(len(A), -1)
        D[np.arange(len(A)), rows] = 0
        return D, self.rounding * A[:, -1]

    def scan(self, anchors: _Array, visit: Callable[[slice, _Array, _Array], None]) -> None:
        """Call ``visit(block, D, noise)`` with the `distances` of each block of anchors."""
        n = len(self.E)
        size = min(2**22 // n, 256) if len(self.tiles) == 1 else 128 if n < 2**13 else 32
        blocks = _blocks(len(anchors), size)

        def work(block: slice) -> None:
            visit(block, *self.distances(anchors[block]))

        if self.n_jobs == 1 or len(anchors) * n < 2**22:  # too little to pay for threads
            for block in blocks:
                work(block)
        else:
            with ThreadPoolExecutor(self.n_jobs) as pool:
                list(pool.map(work, blocks))

    def neighbours(self, anchors: _Array, k: int) -> tuple[_Array, _Array]:
        """Find each anchor's k nearest rows in its class ([:, 0]) and outside it ([:, 1]).

        Returns the rows, -1 where there are too few, and their distances.
        """
        low, high = self.low[anchors], self.high[anchors]
        spans = np.column_stack([0 * low, low, high, np.full(len(low), len(self.E))])
        rows = np.full((len(anchors), 2, k), -1)
        distances = np.full(rows.shape, np.inf, self.tiles.dtype)
        copies = []

        def visit(block: slice, D: _Array, noise: _Array) -> None:
            copies.append(_keep_nearest(D, spans[block], noise, rows[block], distances[block]))

        self.scan(anchors, visit)
        if sum(copies) > 2 * len(anchors) and self.tiles.dtype == np.float32:
            self.pack(np.float64)  # far from the origin, float32 takes neighbours for copies
            return self.neighbours(anchors, k)
        return rows, distances.astype(float) * self.unit


class _Classes:
    """Rows grouped by class, to be sampled again and again."""

    def __init__(self, labels: _Array) -> None:
        self.order = np.argsort(labels, kind="stable")
        sizes = np.bincount(labels)
        self.sizes = sizes[sizes > 0]

    def sample(self, size: int, rng: np.random.Generator) -> _Array:
        """Draw about `size` rows, sorted by class.

        Classes get room in proportion, but a quarter of it is shared evenly, so a rare
        one stays. Tiny classes come in fours or not at all, so rows keep a partner.
        """
        sizes, n = self.sizes, len(self.order)
        if n <= size:
            return self.order
        sharers = np.where(sizes > 1, np.count_nonzero(sizes > 1), len(sizes))
        due = np.maximum(sizes * size / n, size / 4 / sharers)
        quota = np.minimum(sizes, np.maximum(due, 4)).astype(np.int64)
        quota *= rng.random(len(sizes)) * quota < due
        of = np.repeat(np.arange(len(sizes)), quota)  # the class of each draw
        nth = np.arange(len(of)) - (np.cumsum(quota) - quota)[of]
        low, high = (nth + [[0], [1]]) * sizes[of] // quota[of]  # one draw from each stretch
        return self.order[(np.cumsum(sizes) - sizes)[of] + rng.integers(low, high)]


def _with_partner(labels: _Array) -> _Array:
    """Return the rows that are not alone in their class."""
    return np.flatnonzero(np.bincount(labels)[labels] > 1)


def _pick_anchors(labels: _Array, rows: _Array, size: int, rng: np.random.Generator) -> _Array:
    """Draw about `size` of the ascending `rows`, sparing rare classes."""
    return rows[_Classes(labels[rows]).sample(size, rng)]


def _random_partners(
    rows: _Array, low: _Array, high: _Array, rng: np.random.Generator
) -> tuple[_Array, _Array]:
    """Draw for each row another of its class, which spans low:high, and one outside it."""
    start, size = low[rows], (high - low)[rows]
    similar = start + (rows - start + rng.integers(1, size)) % size
    return similar, (start + rng.integers(size, len(low))) % len(low)


def _distance_percentiles(E: _Array, levels: tuple[int, int], rng: np.random.Generator) -> _Array:
    """Return percentiles of the distances among the rows of E, or among 1,000 of them."""
    E = E[rng.permutation(len(E))[:1000]]
    E = E - E[0]
    norms = np.einsum("ij,ij->i", E, E)
    D = norms[:, None] + norms - 2 * E @ E.T
    return np.percentile(D[np.triu_indices(len(E), 1)].clip(0), levels)


class _Moments:
    """The columns' running mean and spread."""

    def __init__(self, d: int) -> None:
        self.count, self.mean, self.scatter = 0, np.zeros(d), np.zeros(d)

    def add(self, X: _Array) -> _Moments:
        """Take in dense rows, a block at a time so that X is never copied whole."""
        for block in _blocks(len(X), 2**16 // X.shape[1]):
            part = _floats(X[block])
            shifted = part - part[0]  # a constant column is now exactly zero
            offset = np.einsum("ij->j", shifted) / len(part)
            scatter = np.einsum("ij,ij->j", shifted, shifted) - len(part) * offset**2
            self.merge(len(part), part[0] + offset, scatter.clip(0))
        return self

    def merge(self, count: int, mean: _Array, scatter: _Array) -> None:
        gap, share = mean - self.mean, count / (self.count + count)
        self.scatter = self.scatter + scatter + gap**2 * self.count * share
        self.mean, self.count = self.mean + gap * share, self.count + count

    def scale(self, standardize: bool) -> _Array:
        """Return ones, or standard deviations; a constant column gets its own size, or 1."""
        spread, size = np.sqrt(self.scatter / self.count), np.abs(self.mean)
        scale = np.where(spread > 1e-13 * size, spread, size)
        return np.where(bool(standardize) & (scale > 1e-140), scale, 1.0)


def _blocks(n: int, size: int) -> list[slice]:
    return [slice(start, start + max(size, 1)) for start in range(0, n, max(size, 1))]


def _floats(X: Any) -> Any:
    """Return checked rows as C-ordered float64, which may be the caller's own array."""
    return X if sparse.issparse(X) else np.ascontiguousarray(X, dtype=float)


def _factor(M: Any, d: int) -> _Array:
    """Return `components` of a metric that must suit d columns."""
    _check_metric(M, "M", d, definite=False)
    return components(M)


def _cores() -> int:
    """Count the cores that this process may use, heeding the usual thread variables."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [os.environ.get(f"{name}_NUM_THREADS", "") for name in ("OMP", "NUMBA")]
    return max(1, min([cores or 1, *(int(limit) for limit in limits if limit.isdigit())]))


def _reporter(verbose: bool, callback: _Callback) -> Callable[[_Progress], bool]:
    """Return a function that reports a round, and tells whether the caller wants to stop."""
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function or None; got {callback!r}")
    began = time.perf_counter()

    def report(progress: _Progress) -> bool:
        if verbose:
            news = f"{progress._fields[2]} {progress[2]:.6g}, {time.perf_counter() - began:.2f} s"
            print(f"{__name__} round {progress.iteration}: {news}", file=sys.stderr)
        answer = None if callback is None else callback(progress)
        return isinstance(answer, bool | np.bool_) and bool(answer)

    return report


# ---- Input checks, the same in both modules ------------------------------------------


def _check_array(value: Any, name: str, ndim: int) -> _Array:
    """Return finite real numbers as an array, in their own dtype and uncopied if possible."""
    if sparse.issparse(value):
        raise TypeError(
            f"{name} is sparse, and must be dense here: pass {name}.toarray(), or for wide data "
            "use ldmlt.fit_compressed and ldmlt.transform(..., reduced=True)"
        )
    dtypes = list(value.dtypes) if hasattr(value, "columns") and hasattr(value, "iloc") else []
    if len(set(dtypes)) > 1 and all(dtype.kind in "biuf" for dtype in dtypes):
        value = value.to_numpy(float, na_value=np.nan)  # or a mixed DataFrame gives objects
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a {ndim}-D array of numbers: {error}") from None
    if array.ndim != ndim:
        hint = "; use reshape(1, -1) for one row, reshape(-1, 1) for one column"
        hint = hint if (ndim, array.ndim) == (2, 1) else ""
        raise ValueError(f"{name} must be {ndim}-D; got shape {array.shape}{hint}")
    if np.ma.is_masked(value) and isinstance(value, np.ma.MaskedArray):
        raise ValueError(f"{name}{np.argwhere(value.mask)[0].tolist()} is masked; fill or drop it")
    if array.dtype == object:
        array = _unbox(array, name)
    if array.dtype.kind not in "biuf":
        kind = {"c": "complex", "U": "text", "S": "text"}.get(array.dtype.kind, "other")
        seen = f"{kind} values ({array.dtype}) such as {array.ravel()[:3].tolist()}"
        raise TypeError(f"{name} must hold real numbers; got {seen}")
    if array.dtype.kind == "f" and array.size:
        for block in _blocks(len(array), 2**16 * len(array) // array.size):
            part = array[block]
            if not -1e140 < float(part.min()) <= float(part.max()) < 1e140:
                place = np.argwhere(~(np.abs(part.astype(float)) < 1e140))[0]
                place[0] += block.start
                raise _not_finite(name, place.tolist(), array[tuple(place)])
    return array


def _unbox(array: _Array, name: str) -> _Array:
    """Convert Python objects, as a table of mixed columns gives, to floats."""
    odd = {kind for kind in set(map(type, array.flat)) if not issubclass(kind, numbers.Real)}
    for place, item in np.ndenumerate(array) if odd - {np.bool_} else ():
        if _is_missing(item):
            raise _not_finite(name, list(place), item)
        if isinstance(item, str | bytes | complex) or not hasattr(item, "__float__"):
            seen = f"{name}{list(place)} is {item!r} ({type(item).__name__})"
            raise TypeError(f"{name} must hold real numbers, not text or other values; {seen}")
    return array.astype(float)


def _not_finite(name: str, place: list[int], value: Any) -> ValueError:
    where = f"row {place[0]}, column {place[1]}" if len(place) == 2 else f"row {place[0]}"
    return ValueError(
        f"{name} must be finite (no NaN, no infinity, below 1e140), "
        f"but {name}{place} is {value} ({where})"
    )


def _is_missing(item: Any) -> bool:
    try:
        return item is None or bool(item != item)
    except TypeError:  # pandas.NA has no truth value
        return True


def _check_rows(X: Any, name: str = "X", least: int = 1) -> _Array:
    """Return a dense table of samples."""
    data = _check_array(X, name, 2)
    if len(data) < least or data.shape[1] == 0:
        raise ValueError(f"{name} is empty (no rows or no columns): its shape is {data.shape}")
    return data


def _check_width(d: int) -> None:
    if d > _MAX_COLUMNS:
        raise ValueError(
            f"{d:,} columns need {8 * d * d / 2**30:,.1f} GiB for each dense matrix, and the "
            f"limit is {_MAX_COLUMNS:,} columns: use ldmlt.fit_compressed"
        )


def _check_labels(y: Any, n: int, name: str = "y") -> _Array:
    """Return n labels, none of them missing."""
    labels = np.asarray(y)
    if labels.dtype.kind in "US" and not isinstance(y, np.ndarray):
        labels = np.asarray(y, dtype=object)  # or a NaN among strings would become "nan"
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.shape != (n,):
        raise ValueError(f"{name} must be 1-D with length {n}, one a row; got shape {labels.shape}")
    if labels.dtype.kind in "OT":
        missing = np.fromiter(map(_is_missing, labels), bool, n)
    else:
        missing = ~np.isfinite(labels) if labels.dtype.kind in "fcmM" else np.zeros(n, bool)
    if isinstance(y, np.ma.MaskedArray):
        missing |= np.ma.getmaskarray(y).ravel()
    for row in np.flatnonzero(missing)[:1]:
        raise ValueError(f"{name} has a missing label: {name}[{row}] is {labels[row]} (row {row})")
    return labels


def _encode(labels: _Array) -> _Array:
    """Number classes in order of appearance, so that their names cannot matter."""
    if labels.dtype == object:
        codes: dict[Any, int] = {}
        return np.array([codes.setdefault(label, len(codes)) for label in labels], np.int64)
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def _check_classes(y: Any, n: int) -> _Array:
    """Return class numbers for labels that a metric can be learned from."""
    labels = _check_labels(y, n)
    codes = _encode(labels)
    sizes = np.bincount(codes)
    if len(sizes) < 2:
        raise ValueError(f"y needs at least 2 classes; got one class, {labels[:1].tolist()[0]!r}")
    alone = np.count_nonzero(sizes == 1)
    if alone == n or (labels.dtype.kind == "f" and 2 * alone > n and (labels % 1).any()):
        raise ValueError(
            f"y must hold classes, but {alone} of {n} rows are each their own class, as with "
            f"a regression target or an id; it starts {labels[:3].tolist()}"
        )
    return codes


def _check_indices(value: Any, name: str, width: int, n: int) -> _Array:
    """Return (m, width) row numbers below n."""
    empty = isinstance(value, list | tuple) and not value
    rows = _check_array(np.empty((0, width)) if empty else value, name, 2)
    if rows.shape[1] != width or rows.dtype == bool:
        raise ValueError(f"{name} must be (m, {width}) row indices; got {rows.dtype} {rows.shape}")
    for place in np.argwhere((rows < 0) | (rows >= n) | (rows % 1 != 0))[:1]:
        seen = f"{name}{place.tolist()} is {rows[tuple(place)]}"
        raise ValueError(f"{name} must hold whole row indices from 0 to {n - 1}; {seen}")
    return np.ascontiguousarray(rows, dtype=np.int64)


def _check_metric(M: Any, name: str, d: int | None, definite: bool = True) -> tuple[_Array, _Array]:
    """Return a metric scaled to a unit diagonal, C, and `root`: M is C * outer(root, root).

    Judging C, not M, keeps every test free of the columns' units.
    """
    matrix = _floats(_check_array(M, name, 2))
    d = max(len(matrix), 1) if d is None else d
    if matrix.shape != (d, d):
        raise ValueError(f"{name} must have shape {(d, d)}, for {d} columns; got {matrix.shape}")
    root = np.sqrt(np.abs(matrix.diagonal()))
    root[root == 0] = 1.0
    C = matrix / root / root[:, None]
    if np.abs(C - C.T).max() > 1e-6:
        i, j = np.argwhere(np.abs(C - C.T) > 1e-6)[0]
        fault = f"symmetric; [{i}, {j}] is {matrix[i, j]} and [{j}, {i}] is {matrix[j, i]}"
    elif definite and (lowest := np.linalg.eigvalsh(C)[0]) < -1e-6 * np.sqrt(d):
        fault = f"positive semidefinite; at a unit diagonal it has the eigenvalue {lowest:.3g}"
    else:
        return (C + C.T) / 2, root
    # A pseudo-inverse leaves rows of rounding noise, which the scaling has blown up.
    sizes = np.maximum(np.abs(matrix).max(axis=0), np.abs(matrix).max(axis=1))
    real = sizes > 1e-11 * sizes.max()
    if sizes[~real].any():
        return _check_metric(matrix * np.outer(real, real), name, d, definite)
    raise ValueError(f"{name} must be {fault}")


def _check_basis(basis: Any, name: str, d: int) -> _Array:
    """Return a copy of (d, l) orthonormal columns."""
    U = np.array(_check_array(basis, name, 2), dtype=float, order="C")
    if len(U) != d or not 1 <= U.shape[1] <= d:
        raise ValueError(f"{name} must have shape ({d}, l) with l from 1 to {d}; got {U.shape}")
    if (error := np.abs(U.T @ U - np.eye(U.shape[1])).max()) > 1e-5:
        raise ValueError(f"{name} must have orthonormal columns; U'U is {error:.3g} away from I")
    return U


def _check_number(value: Any, name: str, low: float = -np.inf, high: float = np.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not low < float(value) < high
    ):
        raise ValueError(
            f"{name} must be a number in the open range ({low}, {high}); got {value!r}"
        )
    return float(value)


def _check_count(value: Any, name: str, most: float = np.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= most:
        allowed = "of at least 1" if most == np.inf else f"from 1 to {most}"
        raise ValueError(f"{name} must be an integer {allowed}; got {value!r}")


def _check_choice(value: Any, name: str, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def _check_tol(tol: Any) -> None:
    if _check_number(tol, "tol") < 0:
        raise ValueError(f"tol must be at least 0; got {tol!r}")


def _check_jobs(n_jobs: Any) -> int | None:
    """Return a thread count, or None to choose one; -1 is every core, -2 all but one."""
    if n_jobs is None:
        return None
    if not isinstance(n_jobs, int | np.integer) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or an integer other than 0; got {n_jobs!r}")
    return int(n_jobs if n_jobs > 0 else max(_cores() + 1 + n_jobs, 1))


def _check_seed(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):  # as scikit-learn's users pass
        random_state = random_state.randint(2**31 - 1)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        allowed = "an integer of at least 0, a numpy.random.Generator or None"
        raise ValueError(f"random_state must be {allowed}; got {random_state!r}") from None


# ---- Input checks of this module alone -----------------------------------------------


class _Method(NamedTuple):
    """The checked choice of problem and solver."""

    online: bool
    hinge: bool
    regularizer: _Regularizer
    gamma: float
    block_size: int | None


class _Plan(NamedTuple):
    """The other checked options."""

    rank: int | None
    max_iter: int
    tol: float
    n_jobs: int | None
    rng: np.random.Generator


def _check_method(solver: str, loss: str, regularizer: Any, gamma: Any, block_size: Any) -> _Method:
    _check_choice(solver, "solver", ("batch", "online"))
    _check_choice(loss, "loss", ("squared_hinge", "hinge"))
    if callable(regularizer):
        function = _check_regularizer(regularizer)
    else:
        _check_choice(regularizer, "regularizer (unless it is a function)", tuple(_REGULARIZERS))
        function = _REGULARIZERS[regularizer]
    if solver == "online" and (loss, function) != ("squared_hinge", _frobenius):
        raise ValueError(
            "solver='online' has only loss='squared_hinge' with regularizer='frobenius'; "
            f"use solver='batch' for loss={loss!r} with regularizer={regularizer!r}"
        )
    if block_size is not None:
        _check_count(block_size, "block_size")
        if solver != "online" or block_size < 2:
            raise ValueError(
                f"block_size needs solver='online' and 2 or more rows; got {block_size}"
            )
    weight = _check_number(gamma, "gamma", 0)
    return _Method(
        solver == "online", loss == "hinge", function, weight, block_size and int(block_size)
    )


def _check_regularizer(function: Callable[..., Any]) -> _Regularizer:
    """Wrap a caller's regulariser so that a wrong kind of answer gets a clear error."""

    def checked(w: _Array) -> tuple[float, _Array]:
        at_start, answer = (w == 1).all(), function(w)
        paired = isinstance(answer, tuple | list) and len(answer) == 2
        if not paired or np.ndim(answer[0]) or np.shape(answer[1]) != w.shape:
            wanted = f"(value, gradient), a number and an array of shape {w.shape}"
            raise ValueError(f"regularizer must return {wanted}; got {answer!r}")
        if at_start and not np.isfinite(np.append(*answer)).all():
            raise ValueError(f"regularizer must be finite at w = 1; got {answer!r}")
        return answer[0], answer[1]

    return checked


def _check_plan(rank: Any, max_iter: int, tol: float, n_jobs: Any, random_state: _Seed) -> _Plan:
    if rank is not None:
        _check_count(rank, "rank")
    _check_count(max_iter, "max_iter")
    _check_tol(tol)
    return _Plan(rank, max_iter, tol, _check_jobs(n_jobs), _check_seed(random_state))


def _check_similar(labels: Any, name: str, m: int) -> _Array:
    """Return which of m pairs are similar."""
    if m == 0:
        raise ValueError("pairs has no rows: there is nothing to learn from")
    values = _check_labels(labels, m, name)
    for row in np.flatnonzero(~np.isin(values.astype(object), (1, 0, -1)))[:1]:
        allowed = "+1 or True (similar), or -1, 0 or False (dissimilar)"
        raise ValueError(f"{name} must be {allowed}; {name}[{row}] is {values.tolist()[row]!r}")
    return np.asarray(values == 1, dtype=bool)


def _check_targets(targets: Any, similar: _Array) -> _Array:
    """Return one target for each pair."""
    b = _floats(_check_array(targets, "targets", 1))
    if len(b) == 2 and (isinstance(targets, tuple) or len(similar) != 2):
        b = np.where(similar, *b)
    if len(b) != len(similar):
        raise ValueError(f"targets must be (s, d) or have length {len(similar)}; got {len(b)}")
    for row in np.flatnonzero(b < 0)[:1]:
        raise ValueError(f"targets must be distances of at least 0; pair {row} has {b[row]}")
    return b
