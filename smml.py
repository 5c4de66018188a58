"""SMML: learn a Mahalanobis metric from pairs by optimising on the Stiefel manifold.

    A. Shukla and S. Anand, "Distance Metric Learning by Optimization on the Stiefel
    Manifold", DIFF-CV workshop, BMVA Press, 2015. Numbers follow the authors' short
    version, whose section 5 adds the hinge problem (7).

Version 0.2.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
MIT licence (SPDX-License-Identifier: MIT). This file works alone; it needs NumPy,
SciPy and Numba.

    import numpy as np, smml
    X = np.random.default_rng(0).normal(size=(300, 10))
    y = X[:, 0] + X[:, 1] > 0
    M = smml.fit(X, y)          # (a - b) @ M @ (a - b) is the squared distance
    E = smml.transform(X, M)    # the same distances, now Euclidean

The problem. A pair with the difference z asks for z'Mz <= b if it is similar, and for
z'Mz >= b if not. Writing M = U diag(w) U' with U'U = I and w >= 0 keeps M semidefinite.

    (1)  U_new = (I + tau/2 A)^-1 (I - tau/2 A) U      a step that keeps U'U = I: `cayley`
    (2)  min |M - M0|^2, with every pair met           convex, but it may have no solution
    (3)  min |w - w0|^2 + gamma |xi - b|^2             each pair meets a slack xi: `_Problem`
    (4)  one pair's step on w and xi                   `_kkt_step`
    (5)  one pair's step on U                          `_rotate`
    (6)  that step on a block of U's rows              `_rotate`
    (7)  min sum(max(0, r)) + alpha |w - w0|^2         the hinge problem: `_Problem`

The file has four parts. The default `fit` is `_fit_nearest` on `_batch`, both in part 3.

    1. The friendly functions.
    2. The paper: sections 2 to 4.
    3. Beyond the paper: the batch solver, and the default pairs.
    4. Plumbing: coordinates, neighbours, sampling and input checks.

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
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.2.0"
__all__ = ["PAPER", "cayley", "components", "fit", "fit_pairs", "solve", "transform"]

_Array = NDArray[Any]
_Seed = int | np.random.Generator | None
_Callback = Callable[["_Progress"], object] | None
_Regularizer = Callable[[_Array], tuple[float, _Array]]

#: ``fit(X, y, **PAPER)`` is the setting of sections 3.3 and 4, except that it starts from
#: z-scores (``standardize=False`` undoes that), uses no blocks (pass `block_size`), and always
#: draws 900 pairs, where table 1 has 630 for wine.
PAPER: dict[str, Any] = {"solver": "online", "strategy": "random"}


class _Progress(NamedTuple):
    """What a callback receives after each round."""

    iteration: int  # counted from 1
    metric: Any  # what the function would return if it stopped now
    objective: float  # on the current pairs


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


# ======== 1. The friendly functions ========================================================


def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    rank: int | None = None,
    solver: str = "batch",
    loss: str = "squared_hinge",
    regularizer: str | _Regularizer = "frobenius",
    strategy: str = "nearest",
    gamma: float | None = None,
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
        As in `solve`. The pairs are only a sample, so it is loose: 1 with "nearest",
        and 0.01 with "random".
    strategy : {"nearest", "random"}
        "nearest" pairs a sample of rows with their near neighbours of both kinds, sets
        targets in each row's own scale, and picks again as the metric improves. "random"
        is section 4: 900 random pairs, the 1st and 99th percentile of all distances as
        targets, and a random start.
    gamma : float, optional
        How much violated pairs count against the regulariser. It is free of units:
        distances are divided by a typical one, and gamma is multiplied by d / pairs. By
        default it is 70,000 / d^1.5, as more columns fit noise more easily, and 1,000 with
        "random".
    init : (d, d) array_like, optional
        The paper's M0, in the units of X: the metric to start from and to stay near,
        such as an inverse covariance or an earlier result. It replaces `standardize`.
        Directions that it ignores stay ignored; "logdet" at full rank ignores none.
    standardize : bool
        Take as M0 a rescaling of the columns, which makes the result free of their
        units, rather than the Euclidean distance. "nearest" then also weighs each column
        by how clearly it parts the classes.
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
    classes = _Classes(_check_classes(y, len(data)))
    _check_choice(strategy, "strategy", ("nearest", "random"))
    if strategy == "nearest":
        learn, usual_tol = _fit_nearest, _NEAREST_TOL
        usual_gamma = _NEAREST_GAMMA / data.shape[1] ** _NEAREST_POWER
    else:
        learn, usual_tol, usual_gamma = _fit_random, _PAPER_TOL, _PAPER_GAMMA
    gamma = usual_gamma if gamma is None else gamma
    tol = usual_tol if tol is None else tol
    method = _check_method(solver, loss, regularizer, gamma, tol, block_size)
    plan = _check_plan(rank, max_iter, n_jobs, random_state, verbose, callback)
    return learn(data, classes, init, standardize, method, plan)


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
    gamma: float | None = None,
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
        Row indices of X.
    labels : (m,) array_like
        +1 or True for a similar pair; -1, 0 or False for a dissimilar one.
    targets : (m,) array_like or tuple (s, d), optional
        The squared distances under M that similar pairs should stay below and
        dissimilar ones above. By default they lie either side of the pairs' mean
        distance, and wild cells such as -9999 are passed over. A standardized M0 is
        scaled to suit targets that you give; any other is used as it is.
    gamma : float, optional
        As in `fit`. By default it grows with the number of pairs for each column, since
        few pairs can all be met by a metric that is wrong on new ones.

    The rest is as in `fit`.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    rows = _check_indices(pairs, "pairs", 2, len(data))
    similar = _check_similar(labels, "labels", len(rows))
    b = None if targets is None else _check_targets(targets, similar)
    if gamma is None:
        gamma = min(_GIVEN_GAMMA * (len(rows) / data.shape[1]) ** _GIVEN_POWER, _MOST_GIVEN_GAMMA)
    method = _check_method(solver, loss, regularizer, gamma, tol, block_size)
    plan = _check_plan(rank, max_iter, n_jobs, random_state, verbose, callback)
    frame, problem = _given_problem(data, rows, similar, b, init, standardize, method, plan)
    U, w = _start(problem, _lowered(plan, problem.Z), plan.rng)
    return frame.result(*_minimize(problem, U, w, _Monitor(plan, frame.metric)))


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


# ======== 2. The paper =====================================================================

# ---- The Cayley step (section 2)


def cayley(U: ArrayLike, G: ArrayLike, tau: float) -> _Array:
    """Move U a step tau against the gradient G, along the Stiefel manifold: equation (1).

    The result is ``(I + tau/2 A)^-1 (I - tau/2 A) U`` with ``A = G U' - U G'``. U and G
    are (d, p). The cost is O(d p^2).
    """
    point = _check_basis(U, "U", len(_check_rows(U, "U")))
    gradient = _floats(_check_rows(G, "G"))
    if gradient.shape != point.shape:
        raise ValueError(f"G must have the shape of U, {point.shape}; got {gradient.shape}")
    return _cayley(point, gradient, _check_number(tau, "tau"))


def _cayley(U: _Array, G: _Array, tau: float) -> _Array:
    d, p = U.shape
    if 2 * p < d:  # A acts only in the span of U and G, so take the step in a basis of that
        basis, both = np.linalg.qr(np.hstack([U, G]))
        return basis @ _cayley(both[:, :p], both[:, p:], tau)
    GU = G @ U.T
    half = tau / 2 * (GU - GU.T)
    return _orthonormal(np.linalg.solve(np.eye(d) + half, U - half @ U))  # equation (1)


def _orthonormal(U: _Array) -> _Array:
    """Remove the drift that rounding leaves in U'U, by one Newton step."""
    return U @ (1.5 * np.eye(U.shape[1]) - 0.5 * (U.T @ U))


# ---- The problem: equations (2) and (3) of section 3.2, and (7) of section 5

_PAIR_BLOCK = 2**19  # entries of Z that are worked on at a time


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

    As gamma grows, the result at full rank nears that of equation (2), if that has one.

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
    method = _check_method(solver, loss, regularizer, gamma, tol, block_size)
    plan = _check_plan(rank, max_iter, n_jobs, random_state, verbose, callback)
    p = min(plan.rank or d, d)
    _check_width(p)
    b = _check_targets(targets, alike)
    problem = _Problem(differences, np.where(alike, 1.0, -1.0), b, method)
    U, w = _start(problem, p, plan.rng)
    return _largest_first(*_minimize(problem, U, w, _Monitor(plan, _largest_first)))


def _largest_first(U: _Array, w: _Array) -> tuple[_Array, _Array]:
    order = np.argsort(-w, kind="stable")
    return U[:, order], w[order]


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

    Z: _Array  # may be float32, which halves the time and the memory
    s: _Array
    b: _Array
    method: _Method
    width: float = 0.0

    def squares(self, U: _Array) -> _Array:
        """Return Y**2, whose product with w is the pairs' distances."""
        Y = _product(self.Z, U)
        return np.square(Y, out=Y)

    def regularize(self, w: _Array) -> tuple[float, _Array]:
        """Return R and its gradient. Where either is infinite R is, so line searches back off."""
        with np.errstate(all="ignore"):
            value, gradient = self.method.regularizer(w.copy())
        if not np.isfinite(gradient).all():
            value = np.inf
        return float(value), np.asarray(gradient, dtype=float)

    def objective(self, distances: _Array, w: _Array) -> float:
        r = np.maximum(self.s * (distances - self.b), 0)
        if not self.method.hinge:
            loss = np.sum(r * r)  # equation (3)
        elif self.width == 0:
            loss = np.sum(r)  # equation (7)
        else:
            inner = np.minimum(r, self.width)
            loss = np.sum(r - inner + inner * inner / (2 * self.width))
        return self.regularize(w)[0] + self.method.gamma * float(loss)

    def violated(self, distances: _Array) -> Iterator[tuple[_Array, _Array, _Array]]:
        """Yield blocks of violated pairs, with the loss's slope and curvature in the distance."""
        violations = self.s * (distances - self.b)
        pairs = np.flatnonzero(violations > 0)
        for block in _blocks(len(pairs), _PAIR_BLOCK // self.Z.shape[1]):
            r, s = violations[pairs[block]], self.s[pairs[block]]
            if self.method.hinge:
                slope, curvature = np.minimum(r / self.width, 1), (r < self.width) / self.width
            else:
                slope, curvature = 2 * r, np.full(len(r), 2.0)
            yield pairs[block], self.method.gamma * s * slope, self.method.gamma * curvature


class _State(NamedTuple):
    """A metric, with what it makes of the problem's pairs."""

    U: _Array
    w: _Array
    distances: _Array
    objective: float


def _minimize(
    problem: _Problem, U: _Array, w: _Array, monitor: _Monitor, rounds: int | None = None
) -> tuple[_Array, _Array]:
    """Run the chosen solver until it settles, or for at most so many rounds."""
    solver = _online if problem.method.online else _batch
    state = solver(problem, U, w, monitor, rounds or monitor.plan.max_iter)
    return state.U, state.w


# ---- The algorithm (section 3.3)

_ONLINE_WINDOW = 30  # epochs over which the objective must have settled
_FASTER, _SLOWER = 1.05, 0.7  # what tau is multiplied by after an epoch that helped, or did not
_SLAB_WORK = 2**25  # entries of U that a kernel may visit before Ctrl-C must be heard
_SLAB_PAIRS = 4096
_THREAD_WORK = 2**21  # entries of U from which blocks go to threads; they break even at half this


def _online(problem: _Problem, U: _Array, w: _Array, monitor: _Monitor, epochs: int) -> _State:
    """Alternate (4) and (5) over the pairs until the objective settles; return the best state.

    The multipliers go stale as U turns, so each epoch ends by solving for w on all pairs,
    which `_solve_w` of part 3 does.
    """
    state = best = _solve_w(problem, U, w)
    # Turning U changes a pair's distance at a rate of up to |z| |Mz|, which sets a safe tau.
    reach = _squared_norms(problem.Z) * _product(problem.squares(U), state.w**2)
    tau = 1 / (
        8 * problem.method.gamma * float(reach.mean()) + 4 * state.w.max() ** 2 + _NEGLIGIBLE
    )
    history = [best.objective]
    for _ in range(epochs):
        last = state
        state = _solve_w(problem, *_epoch(problem, state, tau, monitor.plan))
        tau *= _FASTER if state.objective < last.objective else _SLOWER
        if state.objective < best.objective:
            best = state
        history.append(best.objective)
        if monitor.stops(best, _has_settled(history, _ONLINE_WINDOW, problem.method.tol)):
            break
    return best


def _epoch(problem: _Problem, state: _State, tau: float, plan: _Plan) -> tuple[_Array, _Array]:
    """Visit every pair once, in random order; return U and w."""
    (m, d), gamma = problem.Z.shape, problem.method.gamma
    U, w = np.array(state.U, order="C"), state.w
    # The KKT conditions of (4) give the multipliers, and w before it is clipped at 0.
    multipliers = 2 * gamma * np.maximum(problem.s * (state.distances - problem.b), 0)
    stationary = 1 - _product(problem.squares(U).T, multipliers * problem.s) / 2
    raw = np.where(w > 0, w, np.minimum(stationary, 0))
    pairs = np.column_stack([problem.s, problem.b, multipliers])

    size = min(problem.method.block_size or d, d)
    steps = _pair_steps
    if size < d and plan.n_jobs > 1 and U.size >= _THREAD_WORK:
        steps = partial(_pair_steps_on_threads, plan.n_jobs)
    order = plan.rng.permutation(m)
    for slab in _blocks(m, min(_SLAB_WORK // U.size, _SLAB_PAIRS)):
        Z = _floats(problem.Z[order[slab]])
        rows = np.tile(np.arange(d), (len(Z), 1))  # each pair cuts its line of this into blocks
        if size < d:  # a block keeps its H'H, so a fixed partition would stall
            rows = plan.rng.permuted(rows, axis=1)
        steps(U, raw, Z, pairs[order[slab]], rows, size, gamma, tau)
    return _orthonormal(U), np.maximum(raw, 0)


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


def _pair_steps_on_threads(threads: int, *arguments: Any) -> None:
    """Do as `_pair_steps`, but share each pair's disjoint blocks among threads."""
    U, raw, Z, pairs, rows, size, gamma, tau = arguments
    v = np.empty(len(U))
    cuts = size * (np.arange(1, threads) * (len(U) // size) // threads)
    with ThreadPoolExecutor(threads) as pool:
        for n in range(len(Z)):
            t = tau * _kkt_step(U, raw, Z[n], pairs[n], gamma, v)
            if t != 0:
                list(pool.map(partial(_rotate, U, Z[n], v, t, size=size), np.split(rows[n], cuts)))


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
    if pair[2] > 0:
        for i in range(d):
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
        step = t / max(abs(t) * np.sqrt(zz * vv), 1.0)  # bounds the angle, and the rounding error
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


# ---- The experiments' pairs (section 4): strategy="random"

_PAPER_PAIRS = 900  # table 1
_PAPER_ROWS = 4096  # that they are drawn from
_PAPER_GAMMA = 1000.0
_PAPER_TOL = 0.01


def _fit_random(
    X: _Array, classes: _Classes, init: Any, standardize: bool, method: _Method, plan: _Plan
) -> _Array:
    """Solve on random pairs, half of each kind, with percentile targets and a random U."""
    frame = _frame(_z_scale(X), init, standardize)
    rows = classes.sample(_PAPER_ROWS, plan.rng)
    E, labels = frame.rows(_centred(X[rows])), classes.labels[rows]
    space = _Space(E, labels, plan.n_jobs)
    anchors = plan.rng.choice(_with_partner(labels), _PAPER_PAIRS)
    similar = np.arange(_PAPER_PAIRS) % 2 == 0
    partners = np.where(similar, *_random_partners(anchors, space.low, space.high, plan.rng))
    near, far = _distance_percentiles(E, (1, 99), plan.rng)
    b = np.where(similar, near, far)
    Z = E[anchors] - E[partners]
    unit = b.mean() or _squared_norms(Z).mean() or 1.0
    problem = _per_pair(Z / np.sqrt(unit), similar, b / unit, method, E.shape[1])
    p = _lowered(plan, E - E[0])
    U = np.linalg.qr(plan.rng.standard_normal((E.shape[1], p)))[0]
    return frame.result(*_minimize(problem, U, np.ones(p), _Monitor(plan, frame.metric)))


# ======== 3. Beyond the paper ==============================================================

# ---- The batch solver

_BATCH_WINDOW = 5  # rounds over which the objective must have settled
_FIRST_WIDTH = 0.15  # of the hinge's rounding, as a share of a distance plus a target
_NARROWING = 0.3  # of that width, each time the solver settles
_GAP_TOL, _GAP_RANGE = 30, (1e-9, 0.1)  # the rounding may cost this many times tol, within these
_START_DIRECTIONS = 64  # the fewest among which a low-rank start is chosen
_ARMIJO = 1e-4  # the share of the promised decrease that a step must deliver
_TRIES = 20  # of a line search
_TAU_GROWTH = 1.5  # a search on U starts at this many times the last step,
_LEAST_CUT = 0.1  # and each further try is at least this share of the one before
_NEWTON_STEPS = 3
_NEWTON_TOL = (0.01, 1e-4)  # those steps end at this share of `tol`, but at no less than this
_DIFFERENCE = 1e-6  # the relative step that measures R's curvature
_DAMPING = 0.1  # bounds a Newton step where the objective is flat
_LEAST_GAP = 1e-3  # squared, between two w and as a share of their mean, when judging curvature
_LEAST_CURVATURE = 1e-9  # as a share of the mean one


def _batch(problem: _Problem, U: _Array, w: _Array, monitor: _Monitor, rounds: int) -> _State:
    """Alternate between U and w, on all pairs at once. Problem (3)'s objective never rises.

    The hinge is solved through ever narrower roundings. A rounded hinge lies below the
    true one, so the gap between the two bounds what further narrowing can gain.
    """
    true, tol = problem, problem.method.tol
    if problem.method.hinge:
        size = float(np.mean(problem.b + _product(problem.squares(U), w)))
        problem = problem._replace(width=_FIRST_WIDTH * size + _NEGLIGIBLE)
    state = _solve_w(problem, U, w)
    history, tau = [state.objective], 1.0
    for _ in range(rounds):
        state, tau = _u_step(problem, _align(problem, state), min(_TAU_GROWTH * tau, 1))
        history.append(state.objective)
        settled = _has_settled(history, _BATCH_WINDOW, tol)
        objective = true.objective(state.distances, state.w)
        tight = objective - state.objective <= np.clip(_GAP_TOL * tol, *_GAP_RANGE) * abs(objective)
        result = state._replace(objective=objective)
        if monitor.stops(result, settled and tight):
            break
        if settled:
            problem = problem._replace(width=_NARROWING * problem.width)
            state = _solve_w(problem, state.U, state.w)
            history = [state.objective]
    return result


def _start(problem: _Problem, p: int, rng: np.random.Generator) -> tuple[_Array, _Array]:
    """Start at w = 1, with U along the eigenvectors of the loss's gradient in M.

    At low rank they are sought among the differences' leading directions, which keeps
    d x d matrices out, and the p along which the loss falls fastest are taken.
    """
    Z, d = problem.Z, problem.Z.shape[1]
    k = min(max(4 * p, _START_DIRECTIONS), d)
    if k == d:
        Q = np.eye(d)
    else:
        Q = rng.standard_normal((d, k))
        for _ in range(2):
            Q = np.linalg.qr(_floats(Z.T @ _product(Z, Q)))[0]
    distances = problem.squares(Q).sum(axis=1) * p / k  # the mean over all rank-p starts
    S = _loss_gradient(problem._replace(width=_NEGLIGIBLE), Q, distances)
    return Q @ np.linalg.eigh(S)[1][:, :p], np.ones(p)


def _loss_gradient(problem: _Problem, Q: _Array, distances: _Array) -> _Array:
    """Return the loss's gradient in M, ``sum(slope z z')``, in the coordinates Q."""
    S = np.zeros((Q.shape[1], Q.shape[1]))
    for pairs, slope, _ in problem.violated(distances):
        Y = _product(problem.Z[pairs], Q)
        S += Y.T @ _weighted(Y, slope)
    return S


def _align(problem: _Problem, state: _State) -> _State:
    """Turn the columns whose w is 0 to the gradient's eigenvectors, leaving M as it is.

    U has no gradient among them, so a mix of them that would help could stay hidden.
    """
    idle, U = state.w == 0, state.U.copy()
    if idle.sum() > 1:
        S = _loss_gradient(problem, U[:, idle], state.distances)
        U[:, idle] = U[:, idle] @ np.linalg.eigh(S)[1]
    return state._replace(U=U)


def _solve_w(problem: _Problem, U: _Array, w: _Array) -> _State:
    """With U fixed, minimise over w >= 0 by Newton steps."""
    squares = problem.squares(U)

    def state_at(w: _Array) -> _State:
        distances = _floats(_product(squares, w))
        return _State(U, w, distances, problem.objective(distances, w))

    state = state_at(w)
    tol = max(_NEWTON_TOL[0] * problem.method.tol, _NEWTON_TOL[1])
    for _ in range(_NEWTON_STEPS):
        gradient, step = _newton_step(problem, squares, state)
        promise = -gradient @ step
        for t in 0.5 ** np.arange(_TRIES):
            trial = state_at(np.maximum(state.w + t * step, 0))
            if trial.objective <= state.objective - _ARMIJO * t * promise:
                break
        else:
            return state
        state = trial
        if promise <= tol * abs(state.objective):
            break
    return state


def _newton_step(problem: _Problem, squares: _Array, state: _State) -> tuple[_Array, _Array]:
    """Return the gradient in w, and the Newton step with those that would pass 0 held there."""
    w = state.w
    pull = problem.regularize(w)[1]
    gradient, H = pull.copy(), np.zeros((len(w), len(w)))
    for pairs, slope, curvature in problem.violated(state.distances):
        A = squares[pairs]
        gradient += _product(A.T, slope)
        A = _weighted(A, np.sqrt(curvature))
        H += A.T @ A
    nudge = _DIFFERENCE * (w + _DIFFERENCE)
    bend = np.abs(problem.regularize(w + nudge)[1] - pull) / nudge  # R's curvature
    free = (w > 0) | (gradient < 0)
    damping = _DAMPING * np.abs(gradient) * free / (w + w.mean() + _NEGLIGIBLE)
    H += np.diag(bend + damping + _rounding(squares) * H.diagonal() + _NEGLIGIBLE)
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


def _u_step(problem: _Problem, state: _State, tau: float) -> tuple[_State, float]:
    """Search along the Cayley curve (1) by Armijo's rule, solving for w at each try.

    Returns the new state, and the tau that reached it.
    """
    U, w, p = state.U, state.w, len(state.w)
    gradient, curvature = _u_gradient(problem, state)
    move = gradient / curvature
    G = U @ move[:p] / 2  # (G U' - U G') U is then the move
    if p < len(U):
        G += move[p:]
    slope = np.sum(gradient * move)
    for _ in range(_TRIES):
        if tau * slope <= _rounding(problem.Z) * abs(state.objective):
            break
        trial = _solve_w(problem, _cayley(U, G, tau), w)
        rise = trial.objective - state.objective
        if rise <= -_ARMIJO * tau * slope:
            return trial, tau
        tau *= max(_LEAST_CUT, tau * slope / (2 * (rise + tau * slope)))  # a parabola's low point
    return _solve_w(problem, U, w), 1.0


def _u_gradient(problem: _Problem, state: _State) -> tuple[_Array, _Array]:
    """Return the gradient in U's moves, and an estimate of each move's curvature.

    A move is ``U @ Omega + K``. Omega, (p, p) and skew, turns columns into each other. K,
    (d, p), tilts them out of U's span. Both results stack Omega's part on K's, which is
    absent at full rank. Below, sums run over the pairs, and ``S = sum(slope y y')``.

    Turning columns i and j by an angle t changes a distance, to second order, by
    ``gap (2 t y_i y_j + t^2 (y_i^2 - y_j^2))`` with ``gap = w_j - w_i``. The loss then has

        gradient    2 gap S_ij
        curvature   4 gap^2 sum(curvature y_i^2 y_j^2) + 2 gap (S_ii - S_jj),

    of which entries (i, j) and (j, i) each take half. Tilting column j is the same turn
    toward a direction outside U. That has w = 0, and for its y^2 we take `rest`, the mean
    over all such directions. Each curvature is made positive and raised by twice the
    gradient, which keeps every angle below one half.
    """
    U, w, (d, p) = state.U, state.w, state.U.shape
    S, stiffness = np.zeros((p, p)), np.zeros((p, p))
    ZY, rest_stiffness, S_rest = np.zeros((d, p)), np.zeros(p), 0.0
    for pairs, slope, curvature in problem.violated(state.distances):
        Z = problem.Z[pairs]
        Y = _product(Z, U)
        sloped, curved = _weighted(Y, slope), _weighted(Y * Y, np.sqrt(curvature))
        S += Y.T @ sloped
        stiffness += curved.T @ curved
        if p < d:
            rest = (_squared_norms(Z) - _squared_norms(Y)).clip(0) / (d - p)
            ZY += Z.T @ sloped
            rest_stiffness += _product(curved.T, np.sqrt(curvature) * rest)
            S_rest += slope @ rest

    gap, S_jj = w - w[:, None], S.diagonal()
    gradient = gap * S
    curvature = 2 * (gap**2 + _LEAST_GAP * w.mean() ** 2) * stiffness
    curvature += np.abs(gap * (S_jj[:, None] - S_jj)) + 2 * np.abs(gradient)
    if p < d:
        tilt = 2 * w * (ZY - U @ S)
        each = 4 * w**2 * rest_stiffness + 2 * w * np.abs(S_rest - S_jj)
        each += 2 * np.linalg.norm(tilt, axis=0)
        gradient = np.vstack([gradient, tilt])
        curvature = np.vstack([curvature, np.broadcast_to(each, tilt.shape)])
    return gradient, curvature + _LEAST_CURVATURE * curvature.mean() + _NEGLIGIBLE


# ---- The default pairs: strategy="nearest"

# One set of constants serves all data; docs/benchmarks.md says what they were chosen on.
_NEAREST_GAMMA, _NEAREST_POWER = 70_000.0, 1.5  # gamma is this over d to this power
_NEAREST_TOL = 1.0
_PICKS = 6  # times that pairs are picked
_PAIRS = 2  # of each kind for an anchor
_GAP = 0.6  # targets lie this share below and above an anchor's own scale
_EVENNESS = 0.7  # see `_nearest_pairs`
_COLUMN_LIMIT = 0.1  # see `_weigh_columns`
_LEAST_ROOM = 32  # the least rank at which pairs are picked


def _fit_nearest(
    X: _Array, classes: _Classes, init: Any, standardize: bool, method: _Method, plan: _Plan
) -> _Array:
    """Add near pairs under the current metric, make one round, and again; then solve.

    Earlier pairs are kept, so that the rows which one round pushed apart do not return.
    A low rank is imposed only on the last pick: neighbours in a poor subspace would mislead.
    """
    draw = partial(classes.draw, X, plan.rng)
    frame = _frame(_starting_scale(X, plan.rng), init, standardize)
    if standardize and init is None:
        limit = _COLUMN_LIMIT * min(method.gamma, 1)  # as gamma vanishes, labels must not count
        frame = _Frame(_weigh_columns(draw, frame.scale, limit, plan.n_jobs))
    frame = frame.within_span(X, plan.rank)
    rows = frame.rows(_centred(draw().X))
    p = _lowered(plan, rows - rows[0])
    monitor = _Monitor(plan, lambda U, w: frame.metric(*_cut(U, w, rows, p)))

    picks = []

    def pick(root: _Array | None) -> _Problem:
        picks.append(_nearest_pairs(frame, draw(), root, plan.n_jobs))
        Z, similar, b = map(np.concatenate, zip(*picks, strict=True))
        return _per_pair(Z, similar, b, method, X.shape[1])

    problem = pick(None)
    U, w = _start(problem, min(max(2 * p, _LEAST_ROOM), rows.shape[1]), plan.rng)
    for _ in range(_PICKS - 1):
        U, w = _minimize(problem, U, w, monitor, rounds=1)
        if monitor.has_ended:
            return frame.result(*_cut(U, w, rows, p))
        problem = pick(U * np.sqrt(w) if w.any() else None)
    return frame.result(*_minimize(problem, *_cut(U, w, rows, p), monitor))


def _nearest_pairs(
    frame: _Frame, sample: _Sample, root: _Array | None, n_jobs: int
) -> tuple[_Array, _Array, _Array]:
    """Pair anchors with their nearest rows of both kinds; return Z, similar and the targets.

    The metric so far is ``root @ root.T``, or M0 if `root` is None. An anchor's scale lies
    midway between its last similar and its first dissimilar partner.
    """
    rows = _standardized(frame.rows(_centred(sample.X)), np.ones(1))
    E = rows if root is None else rows @ root
    anchors, near, D = _near_rows(_Space(E, sample.labels, n_jobs), sample.anchors)
    # An anchor whose classmates all lie beyond its dissimilar rows may have a wrong label.
    trusted = D[:, _SIMILAR, 0] <= D[:, _DISSIMILAR].max(axis=1)
    if not trusted.any():
        return np.zeros((1, rows.shape[1]), np.float32), np.ones(1, bool), np.ones(1)
    anchors, near, D = anchors[trusted], near[trusted, :, :_PAIRS], D[trusted, :, :_PAIRS]
    scale = (D[:, _SIMILAR].max(axis=1) + D[:, _DISSIMILAR, 0]) / 2

    # Each anchor's distances get a unit of their own, or far anchors would rule the squared
    # loss. Adding the median keeps anchors in crowded places from ruling it instead.
    unit = _EVENNESS * scale + np.median(scale)
    unit *= np.mean(scale / unit)
    a, kind, nth = np.nonzero(near >= 0)
    Z = (rows[anchors[a]] - rows[near[a, kind, nth]]) / np.sqrt(unit)[a, None]
    similar = kind == _SIMILAR
    return Z.astype(np.float32), similar, np.where(similar, 1 - _GAP, 1 + _GAP) * (scale / unit)[a]


def _cut(U: _Array, w: _Array, rows: _Array, p: int) -> tuple[_Array, _Array]:
    """Keep the p directions along which the rows spread most under the metric."""
    if len(w) == p:
        return U, w
    root = U * np.sqrt(w)
    leading = np.linalg.eigh(np.cov(rows @ root, rowvar=False))[1][:, -p:]
    U, values, _ = np.linalg.svd(root @ leading, full_matrices=False)
    return U, values**2


# ---- Weighing the columns, the same in both modules

_COLUMN_TESTS = 3  # rounds in which the columns are weighed
_CHANCE = 3.0  # standard errors of evidence that are put down to chance
_EVIDENCE_RATE = 0.08  # each further one changes a column's scale by this share


def _weigh_columns(draw: Callable[[], _Sample], scale: _Array, limit: float, n_jobs: int) -> _Array:
    """Give more weight to columns that clearly part the classes, and less to the others.

    A useful column makes up more of the distance to an anchor's near dissimilar rows than
    of that to its similar ones. A t-test over the anchors tells that from chance. With one
    number a column to learn, it finds a few real columns among many, where a full matrix
    would fit the noise first. No round changes the logarithm of a scale by more than `limit`.
    """
    for _ in range(_COLUMN_TESTS):
        sample = draw()
        space = _Space(_standardized(sample.X, scale), sample.labels, n_jobs)
        anchors, near, D = _near_rows(space, sample.anchors)
        if len(anchors):
            gain = _share_gains(space.E, anchors, near, D.sum(axis=2))
            t = gain.mean(axis=0) * np.sqrt(len(gain)) / (gain.std(axis=0) + _NEGLIGIBLE)
            evidence = t - t.clip(-_CHANCE, _CHANCE)
            scale = scale / np.exp(np.clip(_EVIDENCE_RATE * evidence, -limit, limit))
    return scale


def _share_gains(E: _Array, anchors: _Array, near: _Array, totals: _Array) -> _Array:
    """For each anchor and column: its share of the dissimilar distances, less the similar."""
    own, sums = E[anchors], np.zeros((2, len(anchors), E.shape[1]), E.dtype)
    partners = np.where(near >= 0, near, anchors[:, None, None])  # a missing one adds nothing
    for kind, nth in np.ndindex(near.shape[1:]):
        sums[kind] += (own - E[partners[:, kind, nth]]) ** 2
    shares = sums / totals.T[:, :, None]
    return shares[_DISSIMILAR] - shares[_SIMILAR]


# ---- Given pairs

_GIVEN_GAMMA, _GIVEN_POWER = 0.1, 1.5  # gamma is this times (pairs / columns) to this power,
_MOST_GIVEN_GAMMA = 100.0  # but no more than this
_GIVEN_TARGETS = (0.4, 1.4)  # as shares of the pairs' mean distance
_WILD_DIFFERENCE = 20  # times a column's scale; a larger one comes from a code such as -9999
_FLOAT32_RANGE = 1e6  # distances up to this many times their targets are safe in float32


def _given_problem(
    X: _Array,
    pairs: _Array,
    similar: _Array,
    b: _Array | None,
    init: Any,
    standardize: bool,
    method: _Method,
    plan: _Plan,
) -> tuple[_Frame, _Problem]:
    """Pose the problem for a caller's pairs, forming their differences a block at a time."""
    scale = _starting_scale(X, plan.rng)
    frame = _frame(scale, init, standardize).within_span(X, plan.rank)
    blocks = _blocks(len(pairs), _PAIR_BLOCK // X.shape[1])
    wild = _WILD_DIFFERENCE * scale if b is None else np.inf  # a caller's targets are meant

    def differences(block: slice) -> _Array:
        Z = _floats(X[pairs[block, 0]]) - X[pairs[block, 1]]
        Z[np.abs(Z) > wild] = 0  # it says nothing, and would rule the loss
        return frame.rows(Z)

    typical = sum(np.sum(differences(block) ** 2) for block in blocks) / len(pairs) or 1.0
    if b is None:
        b = typical * np.where(similar, *_GIVEN_TARGETS)
    elif standardize and init is None and b.any():
        frame = frame._replace(scale=frame.scale * np.sqrt(typical / b.mean()))
        typical = b.mean()
    unit = b.mean() or typical
    dtype = np.float32 if typical < _FLOAT32_RANGE * unit else np.float64
    Z = np.concatenate([(differences(block) / np.sqrt(unit)).astype(dtype) for block in blocks])
    return frame, _per_pair(Z, similar, b / unit, method, X.shape[1])


# ======== 4. Plumbing ======================================================================

# ---- Posing a problem and watching its solver


class _Frame(NamedTuple):
    """The coordinates in which M0 is the identity: ``x / scale``, then ``@ basis``."""

    scale: _Array
    basis: _Array | None = None
    has_rest: bool = False  # the basis's last column stands for all directions outside it

    def rows(self, X: _Array) -> _Array:
        Z = X / self.scale
        return Z if self.basis is None else Z @ self.basis

    def within_span(self, X: _Array, rank: int | None) -> _Frame:
        """With fewer rows than columns, narrow the frame to the rows' span."""
        if len(X) >= X.shape[1] or self.basis is not None:
            return self
        # A repeated row adds a last direction, in which no two rows differ.
        span = _span(_standardized(np.vstack([X, X[:1]]), self.scale))
        return _Frame(self.scale, span, has_rest=rank is None)

    def metric(self, U: _Array, w: _Array) -> _Array:
        """Express U diag(w) U' in the caller's units."""
        root = (U if self.basis is None else self.basis @ U) * np.sqrt(w)
        M = root @ root.T
        if self.basis is not None and self.has_rest:
            M += U[-1] ** 2 @ w * (np.eye(len(M)) - self.basis @ self.basis.T)
        return M / np.outer(self.scale, self.scale)

    def result(self, U: _Array, w: _Array) -> _Array:
        if not w.any():
            _warn(
                "the metric is zero, as the regularizer outweighs the pairs: raise gamma",
                UserWarning,
            )
        return self.metric(U, w)


def _frame(scale: _Array, init: Any, standardize: bool) -> _Frame:
    """Choose M0, given the scale that would standardize the columns."""
    if init is None:
        return _Frame(scale if standardize else np.ones(len(scale)))
    C = _check_init(init, len(scale))
    scale, unseen = _resumed_scale(_floats(init), scale)
    C = np.where(unseen | unseen[:, None], np.diag(C.diagonal()), C)  # new columns start alone
    return _Frame(scale, components(C).T)


def _per_pair(Z: _Array, similar: _Array, b: _Array, method: _Method, d: int) -> _Problem:
    """Pose a problem whose gamma does not depend on its size: weigh the loss by d / pairs."""
    method = method._replace(gamma=method.gamma * d / len(Z))
    return _Problem(Z, np.where(similar, 1.0, -1.0), b, method)


def _lowered(plan: _Plan, Z: _Array) -> int:
    """Return the rank to learn at: d, or the caller's, lowered to that of Z."""
    d = Z.shape[1]
    if plan.rank is None:
        return d
    sketch = _product(Z, plan.rng.standard_normal((d, min(plan.rank, d))))
    values = np.linalg.svd(sketch, compute_uv=False)
    return max(int(np.sum(values > _rounding(Z) * values[0])), 1)


class _Monitor:
    """Counts and reports a fit's rounds. `export` turns U and w into the caller's result."""

    def __init__(self, plan: _Plan, export: Callable[[_Array, _Array], Any]) -> None:
        self.plan, self.export = plan, export
        self.rounds, self.has_ended = 0, False

    def stops(self, state: _State, settled: bool) -> bool:
        self.rounds += 1
        asked = self.plan.report(
            self.rounds, partial(self.export, state.U, state.w), state.objective
        )
        self.has_ended = asked or settled or self.rounds == self.plan.max_iter
        if self.has_ended and not (asked or settled):
            message = f"the objective has not settled in {self.rounds} rounds"
            _warn(f"{message}: raise max_iter or tol", RuntimeWarning)
        return self.has_ended


def _has_settled(history: list[float], window: int, tol: float) -> bool:
    return len(history) > window and history[-window - 1] - history[-1] <= tol * abs(history[-1])


def _product(A: _Array, B: _Array) -> _Array:
    """Return ``A @ B`` in the precision of A, the large one."""
    return A @ B.astype(A.dtype, copy=False)


def _weighted(A: _Array, weights: _Array) -> _Array:
    """Multiply each row of A by its weight, in the precision of A."""
    return A * weights.astype(A.dtype)[:, None]


def _rounding(A: _Array) -> float:
    """Return the relative error to expect of a long sum in the precision of A."""
    return 16 * float(np.finfo(A.dtype).eps)


# ---- The starting scale, the same in both modules

_SCALE_ROWS = 4096  # that the columns' scales are measured on
_USUAL_SHARE = 0.95  # of a column's values, the nearest to its median, are taken to be sound
_WILD = 10  # a value this many times as far out as those is left out of the scale
_CONSTANT = 1e-13  # a column that varies by less than this share of its size is constant
_CONSTANT_SCALE = 1e100  # given to such a column: its unit is unknown, so it must not count
_UNSEEN = 1e-50  # a column this much lighter than the heaviest was constant in `init`'s data
_NEGLIGIBLE = 1e-100


def _starting_scale(X: Any, rng: np.random.Generator, gently: bool = False) -> _Array:
    """Return how much two rows typically differ in each column, where they differ at all.

    For a continuous column that is its standard deviation. Every 0/1 column gets the same
    scale, however rare its ones, where z-scores would inflate the rare ones. With `gently`, a
    column of three or more values leaves its z-score only once one value fills most of it.
    """
    n = X.shape[0]
    sample = X if n <= _SCALE_ROWS else X[rng.choice(n, _SCALE_ROWS, replace=False)]
    scale = _by_column(partial(_typical_difference, gently), sample)
    unknown = scale == _CONSTANT_SCALE  # in the sample; a rare value may lie outside it
    if unknown.any():
        scale[unknown] = _by_column(lambda C: np.ptp(C, axis=1) / np.sqrt(2), X[:, unknown])
    return scale


def _typical_difference(gently: bool, columns: _Array) -> _Array:
    """Return the root of each column's variance over the chance that two rows differ in it."""
    n, ordered = columns.shape[1], np.sort(columns)
    is_new = np.diff(ordered, prepend=-np.inf) > 0
    smaller = np.maximum.accumulate(is_new * np.arange(n), axis=1)  # rows with a smaller value
    chance = 2 * smaller.sum(axis=1) / max(n * (n - 1), 1)
    if gently:
        graded = is_new.sum(axis=1) > 2
        chance[graded] = np.minimum(2 * chance[graded], 1)

    deviations = ordered - ordered[:, [n // 2]]
    sizes = np.sort(np.abs(deviations))
    suspects = np.ceil((1 - _USUAL_SHARE) * np.count_nonzero(sizes, axis=1)).astype(int)
    usual = sizes[np.arange(len(sizes)), n - 1 - suspects]
    sound = np.abs(deviations) <= _WILD * usual[:, None]  # not a code such as -9999
    return np.sqrt(np.var(deviations, axis=1, where=sound) / (chance + _NEGLIGIBLE))


def _z_scale(X: Any) -> _Array:
    """Return the columns' standard deviations."""
    return _by_column(lambda columns: np.std(columns - columns[:, :1], axis=1), X)


def _by_column(spread_of: Callable[[_Array], _Array], X: Any) -> _Array:
    """Measure the spread of dense or sparse columns, a few at a time."""
    transposed = X.T.tocsr() if sparse.issparse(X) else X.T
    scale = np.empty(X.shape[1])
    for block in _blocks(X.shape[1], _BLOCK_ENTRIES // X.shape[0]):
        columns = _floats(_dense(transposed[block]))
        spread = spread_of(columns)
        varies = spread > _CONSTANT * np.abs(columns).min(axis=1) + 1 / _MOST_VALUE
        scale[block] = np.where(varies, spread, _CONSTANT_SCALE)
    return scale


def _resumed_scale(init: _Array, scale: _Array) -> tuple[_Array, _Array]:
    """Return the scale at which `init` has a unit diagonal, and the columns it has not seen.

    A column that was constant when `init` was learned joins at an ordinary weight.
    """
    root = np.sqrt(np.abs(init.diagonal()))
    weights = root * scale  # free of units
    varying = weights[scale < _CONSTANT_SCALE]
    heaviest = varying.max(initial=0)
    unseen = weights <= _UNSEEN * heaviest
    ordinary = np.median(varying[varying > _UNSEEN * heaviest]) if heaviest else 1.0
    return 1 / np.where(unseen, ordinary / scale, root), unseen


def _standardized(rows: Any, scale: _Array) -> Any:
    """Centre and rescale rows, and shrink all alike to at most 1, so that float32 holds them."""
    X = _divided(_centred(rows), scale)
    X /= max(X.max(), -X.min()) or 1.0
    return X


def _centred(rows: Any) -> Any:
    """Shift dense rows to near the origin, where distances from a product are accurate.

    The shift is a median of a few rows, so outliers do not move it and whole numbers stay
    whole. Sparse rows are left where they are.
    """
    if sparse.issparse(rows):
        return rows
    few = np.sort(rows[:: len(rows) // 16 + 1], axis=0)
    return np.subtract(rows, few[len(few) // 2], dtype=float, order="C")


def _divided(rows: Any, scale: _Array) -> Any:
    return rows @ sparse.diags(1 / scale) if sparse.issparse(rows) else rows / scale


def _span(X: _Array) -> _Array:
    """Return orthonormal columns that span a few wide rows."""
    return np.linalg.qr((X[1:] - X[0]).T)[0]


# ---- Neighbours, the same in both modules

_SIMILAR, _DISSIMILAR = 0, 1  # the two kinds of neighbour
_NEIGHBOURS = 9  # of each kind
_NEAR_COPY = 0.03  # a classmate within this share of the distance to other classes is a copy
_BLOCK_ENTRIES = 2**20  # of a temporary array


class _Space:
    """Rows E, sorted by class, whose Euclidean distances come a block at a time."""

    def __init__(self, E: _Array, labels: _Array, n_jobs: int) -> None:
        self.E, self.n_jobs = E, n_jobs
        sizes = np.bincount(labels)
        self.high = np.cumsum(sizes)[labels]  # row i's class is rows low[i]:high[i]
        self.low = self.high - sizes[labels]

    @property
    def rounding(self) -> float:
        """The error of a distance, as a share of the rows' squared norms."""
        return (8 if self.E.dtype == np.float32 else 64) * float(np.finfo(self.E.dtype).eps)

    def distances(self, rows: _Array) -> _Array:
        return _pairwise(self.E[rows], self.E)

    def scan(self, anchors: _Array, visit: Callable[[slice, _Array, _Array], None]) -> None:
        """Call ``visit(block, D, noise)`` for each block of anchors; noise is D's rounding."""

        def work(block: slice) -> None:
            rows = anchors[block]
            D = self.distances(rows)
            D[np.arange(len(rows)), rows] = 0
            underflow = np.finfo(D.dtype).tiny / self.rounding
            visit(block, D, self.rounding * _squared_norms(self.E[rows]) + underflow)

        blocks = _blocks(len(anchors), max(_BLOCK_ENTRIES // len(self.E), 32))
        if self.n_jobs == 1 or len(blocks) == 1:
            for block in blocks:
                work(block)
        else:
            with ThreadPoolExecutor(self.n_jobs) as pool:
                list(pool.map(work, blocks))

    def neighbours(
        self, anchors: _Array, k: int, near_copy: float = 0.0
    ) -> tuple[_Array, _Array, int]:
        """Find each anchor's k nearest rows of both kinds, passing over its copies.

        Returns the rows, (anchors, 2, k) and -1 where there are too few; their distances;
        and how many dissimilar rows were passed over.
        """
        near = np.full((len(anchors), 2, k), -1)
        best = np.full(near.shape, np.inf, self.E.dtype)
        low, high = self.low[anchors], self.high[anchors]
        counts = []

        def visit(b: slice, D: _Array, noise: _Array) -> None:
            counts.append(_find_nearest(D, low[b], high[b], noise, near_copy, near[b], best[b]))

        self.scan(anchors, visit)
        return near, np.where(near >= 0, best, 0).astype(float), sum(counts)


@_jit
def _find_nearest(
    D: _Array,
    low: _Array,
    high: _Array,
    noise: _Array,
    near_copy: float,
    near: _Array,
    best: _Array,
) -> int:
    """Fill `near` and `best` for a block of anchors, and count the dissimilar copies."""
    copies = 0
    for a in range(len(D)):
        others, Q, floor = near[a, _DISSIMILAR], best[a, _DISSIMILAR], np.float64(noise[a])
        for start, stop in ((0, low[a]), (high[a], D.shape[1])):
            copies += _insert(D[a, start:stop], start, floor, others, Q)
        floor += near_copy * _mean(Q, _count_found(others))
        _insert(D[a, low[a] : high[a]], low[a], floor, near[a, _SIMILAR], best[a, _SIMILAR])
    return copies


@_jit
def _insert(D: _Array, first_row: int, floor: float, rows: _Array, best: _Array) -> int:
    """Keep the least distances above `floor` in `best`, ascending; count those below it."""
    copies, worst = 0, best[-1]
    for j in range(len(D)):
        if D[j] >= worst:
            continue
        if D[j] <= floor:
            copies += 1
            continue
        at = len(best) - 1
        while at > 0 and best[at - 1] > D[j]:
            rows[at], best[at] = rows[at - 1], best[at - 1]
            at -= 1
        rows[at], best[at] = first_row + j, D[j]
        worst = best[-1]
    return copies


@_jit
def _count_found(rows: _Array) -> int:
    count = 0
    for row in rows:
        count += row >= 0
    return count


@_jit
def _mean(values: _Array, count: int) -> float:
    total = 0.0
    for at in range(count):
        total += values[at]
    return total / count if count else 0.0


def _near_rows(space: _Space, anchors: _Array) -> tuple[_Array, _Array, _Array]:
    """Return the anchors that have neighbours of both kinds, those rows, and their distances.

    The search runs in float32, and `space.E` stays so, unless that takes many different rows
    for copies, as it does in clusters far from the origin.
    """
    exact = space.E
    for dtype in (np.float32, np.float64):
        space.E = exact.astype(dtype, copy=False)
        near, D, copies = space.neighbours(anchors, _NEIGHBOURS, _NEAR_COPY)
        if copies <= len(anchors):
            break
    usable = (near[:, :, 0] >= 0).all(axis=1)
    return anchors[usable], near[usable], D[usable]


def _pairwise(A: Any, B: Any) -> _Array:
    """Return the squared distances between dense or sparse rows: |a|^2 + |b|^2 - 2 a'b."""
    aa, bb = _squared_norms(A), _squared_norms(B)
    if sparse.issparse(A):
        return aa[:, None] + bb - 2 * (A @ B.T).toarray()
    # Two more columns put the whole sum into one product.
    left = np.column_stack([-2 * A, aa, np.ones_like(aa)])
    return left @ np.column_stack([B, np.ones_like(bb), bb]).T


def _squared_norms(X: Any) -> _Array:
    if sparse.issparse(X):
        return np.asarray(X.multiply(X).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", X, X)


@_jit
def _dot(a: _Array, b: _Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


# ---- Sampling, the same in both modules

_CANDIDATES = 1792  # rows of a sample, among which neighbours are sought
_ANCHORS = 1024  # those of them whose neighbours are sought
_EVEN_SHARE = 0.25  # of a sample's room goes to all classes alike, so that a rare one stays
_LEAST_QUOTA = 4  # a class comes with this many rows or not at all, so that rows keep a partner
_PERCENTILE_ROWS = 1000


class _Sample(NamedTuple):
    """Rows sorted by class, and the anchors among them."""

    X: Any
    labels: _Array
    anchors: _Array


class _Classes:
    """Rows grouped by class, to be sampled again and again."""

    def __init__(self, labels: _Array) -> None:
        self.labels = labels
        narrow = labels.astype(np.min_scalar_type(labels.max(initial=0)))  # sorts by radix
        self.order = np.argsort(narrow, kind="stable")
        sizes = np.bincount(labels)
        self.sizes = sizes[sizes > 0]

    def whole(self, X: Any) -> _Sample:
        """Return every row, and as anchors all that have a classmate."""
        labels = self.labels[self.order]
        return _Sample(X[self.order], labels, _with_partner(labels))

    def draw(self, X: Any, rng: np.random.Generator) -> _Sample:
        """Return a sample whose size does not grow with X."""
        rows = self.sample(_CANDIDATES, rng)
        labels = self.labels[rows]
        able = _with_partner(labels)
        return _Sample(X[rows], labels, able[_Classes(labels[able]).sample(_ANCHORS, rng)])

    def sample(self, size: int, rng: np.random.Generator) -> _Array:
        """Draw about `size` rows, sorted by class, giving classes room in proportion."""
        sizes, n = self.sizes, len(self.order)
        if n <= size:
            return self.order
        sharers = np.where(sizes > 1, np.count_nonzero(sizes > 1), len(sizes))
        due = np.maximum(size * sizes / n, size * _EVEN_SHARE / sharers)
        quota = np.minimum(sizes, np.maximum(due, _LEAST_QUOTA)).astype(np.int64)
        quota *= rng.random(len(sizes)) * quota < due  # a class due less takes its chance

        # Cut each class into as many stretches as its quota, and draw a row from each. The
        # cuts start anywhere, or rows in the shorter stretches would always be the likelier.
        class_of = np.repeat(np.arange(len(sizes)), quota)
        stretch = np.arange(len(class_of)) - (np.cumsum(quota) - quota)[class_of]
        low = stretch * sizes[class_of] // quota[class_of]
        high = (stretch + 1) * sizes[class_of] // quota[class_of]
        nth = (rng.integers(sizes)[class_of] + rng.integers(low, high)) % sizes[class_of]
        return self.order[(np.cumsum(sizes) - sizes)[class_of] + nth]


def _with_partner(labels: _Array) -> _Array:
    """Return the rows that are not alone in their class."""
    return np.flatnonzero(np.bincount(labels)[labels] > 1)


def _random_partners(
    rows: _Array, low: _Array, high: _Array, rng: np.random.Generator
) -> tuple[_Array, _Array]:
    """Draw for each row another of its class, which spans low:high, and one outside it."""
    start, size = low[rows], (high - low)[rows]
    similar = start + (rows - start + rng.integers(1, size)) % size
    return similar, (start + rng.integers(size, len(low))) % len(low)


def _distance_percentiles(E: _Array, levels: tuple[int, int], rng: np.random.Generator) -> _Array:
    """Return percentiles of the distances among the rows of E, or among a sample of them."""
    E = _centred(E[rng.permutation(len(E))[:_PERCENTILE_ROWS]])
    return np.percentile(_pairwise(E, E)[np.triu_indices(len(E), 1)].clip(0), levels)


# ---- Small helpers, the same in both modules

_Report = Callable[[int, Callable[[], Any], Any], bool]


def _blocks(n: int, size: int) -> list[slice]:
    return [slice(start, start + max(size, 1)) for start in range(0, n, max(size, 1))]


def _floats(X: Any) -> Any:
    """Return checked rows as C-ordered float64, which may be the caller's own array."""
    return X if sparse.issparse(X) else np.ascontiguousarray(X, dtype=float)


def _dense(A: Any) -> _Array:
    return A.toarray() if sparse.issparse(A) else A


def _factor(M: Any, d: int) -> _Array:
    """Return `components` of a metric that must suit d columns."""
    _check_metric(M, "M", d, definite=False)
    return components(M)


def _reporter(verbose: bool, callback: _Callback) -> _Report:
    """Return a function that reports a round, and tells whether the caller wants to stop."""
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function or None; got {callback!r}")
    began = time.perf_counter()

    def report(iteration: int, metric: Callable[[], Any], figure: Any) -> bool:
        if verbose:
            news = f"{_Progress._fields[2]} {figure:.6g}, {time.perf_counter() - began:.2f} s"
            print(f"{__name__} round {iteration}: {news}", file=sys.stderr)
        if callback is None:
            return False  # and the metric, which may be large, is never built
        answer = callback(_Progress(iteration, metric(), figure))
        return isinstance(answer, bool | np.bool_) and bool(answer)

    return report


def _warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called this module."""
    frame, level = sys._getframe(), 1
    while frame.f_globals is globals() and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


# ---- Input checks, the same in both modules

_MOST_VALUE = 1e140  # sums of squares stay finite below this
_MOST_COLUMNS = 12_000
_MOST_FRACTIONAL_CLASSES = 10  # more than this look like measurements
_SLACK = 1e-6  # the error allowed in a caller's matrix, which may have passed through float32
_ROUNDING_ROW = 1e-11  # a row of M this much smaller than the largest may be only rounding


def _check_array(value: Any, name: str, ndim: int) -> _Array:
    """Return finite real numbers as an array, in their own dtype and uncopied if possible."""
    if sparse.issparse(value):
        raise TypeError(
            f"{name} is sparse, and must be dense here: pass {name}.toarray(). In ldmlt.py, "
            "fit_compressed takes sparse rows, as do distances and transform(..., reduced=True)"
        )
    dtypes = set(value.dtypes) if hasattr(value, "columns") and hasattr(value, "iloc") else set()
    mixed = len(dtypes) > 1 and all(dtype.kind in "biuf" for dtype in dtypes)  # would give objects
    try:
        array = value.to_numpy(float, na_value=np.nan) if mixed else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a {ndim}-D array of numbers: {error}") from None
    if array.ndim != ndim:
        hint = "; use reshape(1, -1) for one row, reshape(-1, 1) for one column" * (ndim == 2)
        raise ValueError(f"{name} must be {ndim}-D; got shape {array.shape}{hint}")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise _not_finite(name, np.argwhere(value.mask)[0], "masked")
    if array.dtype.kind in "OSTU":
        array = _unbox(array, name)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}")
    if not -_MOST_VALUE < float(array.min(initial=0)) <= float(array.max(initial=0)) < _MOST_VALUE:
        place = np.argwhere(~(np.abs(array, dtype=float) < _MOST_VALUE))[0]
        raise _not_finite(name, place, array[tuple(place)])
    return array


def _unbox(array: _Array, name: str) -> _Array:
    """Convert Python objects to floats, or name the cell that is to blame.

    One bad cell makes a CSV reader keep its whole column as text. So text that reads as a
    number is named only if no cell is worse.
    """
    cells = array.astype(object, copy=False)
    kinds = set(map(type, cells.flat))
    odd = {k for k in kinds if issubclass(k, str | bytes | complex) or not hasattr(k, "__float__")}
    if not odd:
        return cells.astype(float)
    suspects = ((place, item) for place, item in np.ndenumerate(cells) if type(item) in odd)
    place, item = first = next(suspects)
    if isinstance(_spelling(item), Decimal):
        place, item = next((c for c in suspects if isinstance(_spelling(c[1]), str)), first)
    if _is_missing(item):
        raise _not_finite(name, place, item)
    seen = _cell(name, place, f"{item!r} ({type(item).__name__})")
    raise TypeError(f"{name} must hold real numbers, not text or other values; {seen}")


def _spelling(item: Any) -> str | Decimal:
    """Return what a value says, whatever its type, case and spacing."""
    text = item.decode(errors="replace") if isinstance(item, bytes) else str(item)
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    try:
        return Decimal(text) if Decimal(text).is_finite() else text
    except ArithmeticError:
        return text


def _cell(name: str, place: Any, item: Any) -> str:
    return f"{name}{np.ravel(place).tolist()} is {item}"


def _not_finite(name: str, place: Any, item: Any) -> ValueError:
    allowed = f"finite (no NaN, no infinity, below {_MOST_VALUE:g})"
    return ValueError(f"{name} must be {allowed}, but {_cell(name, place, item)}")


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
    if d > _MOST_COLUMNS:
        gibibytes = 12 * 8 * d * d / 2**30  # a fit's peak is twelve matrices of float64
        raise ValueError(
            f"a dense fit on {d:,} columns needs about {gibibytes:,.0f} GiB, and the limit is "
            f"{_MOST_COLUMNS:,} columns: use fit_compressed, which is in ldmlt.py"
        )


def _check_labels(y: Any, n: int, name: str = "y") -> _Array:
    """Return n labels, none of them missing."""
    labels = np.asarray(y)
    if labels.dtype.kind in "US" and not isinstance(y, np.ndarray):
        labels = np.asarray(y, dtype=object)  # or a NaN among strings would become "nan"
    if labels.shape not in ((n,), (n, 1)):
        raise ValueError(f"{name} must be 1-D with length {n}, one a row; got shape {labels.shape}")
    labels = labels.ravel()
    missing = np.ma.getmaskarray(y).ravel() if np.ma.isMaskedArray(y) else np.zeros(n, bool)
    if labels.dtype.kind in "OT":
        missing = missing | np.fromiter(map(_is_missing, labels), bool, n)
    elif labels.dtype.kind in "fcmM":
        missing = missing | ~np.isfinite(labels)
    for row in np.flatnonzero(missing)[:1]:
        raise ValueError(f"{name} has a missing label: {_cell(name, row, labels[row])}")
    return labels


def _encode(y: _Array) -> tuple[_Array, _Array]:
    """Number classes in order of appearance, so that their names cannot matter; return both."""
    if y.dtype == object:
        codes: dict[Any, int] = {}
        labels = np.array([codes.setdefault(label, len(codes)) for label in y], np.int64)
        return labels, np.fromiter(codes, object)
    _, first, inverse = np.unique(y, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse], y[np.sort(first)]


def _check_classes(y: Any, n: int) -> _Array:
    """Return class numbers for labels that a metric can be learned from."""
    labels, names = _encode(_check_labels(y, n))
    if len(names) < 2:
        raise ValueError(f"y needs at least 2 classes; got one class, {names.tolist()[0]!r}")
    if len(names) == n or _are_measurements(labels, names):
        raise ValueError(
            "y must hold classes, but most rows are each their own class, as with an id or a "
            f"regression target (for fit_regression, in ldmlt.py); it starts {names[:3].tolist()}"
        )
    _warn_of_odd_labels(names)
    return labels


def _are_measurements(labels: _Array, names: _Array) -> bool:
    """Tell whether labels are many fractions, of which most rows have their own."""
    many = len(names) > 2 * _MOST_FRACTIONAL_CLASSES and names.dtype.kind == "f"
    return bool(many and (names % 1).any() and 2 * np.sum(np.bincount(labels) == 1) > len(labels))


def _warn_of_odd_labels(names: _Array) -> bool:
    """Warn, once, of class names that may be a mistake; tell whether there were any."""
    doubt, spelled = "", {}
    for name in [] if names.dtype.kind in "biu" else names.tolist():
        spelling, shown = _spelling(name), f"{name!r} ({type(name).__name__})"
        if spelling in spelled:
            doubt = f"both {spelled[spelling]} and {shown}, which count as two classes; "
            doubt += "if they are one, spell them alike"
        elif spelling in ("", "nan"):
            doubt = f"the label {name!r}, which counts as a class; if it means none, drop its rows"
        spelled[spelling] = shown
    fractional = any(isinstance(s, Decimal) and s != s.to_integral_value() for s in spelled)
    if fractional and len(names) > _MOST_FRACTIONAL_CLASSES:
        doubt = f"{len(names)} different numbers, some fractional, which count as classes; "
        doubt += "a regression target is for fit_regression, in ldmlt.py"
    if doubt:
        _warn(f"y holds {doubt}", UserWarning)
    return bool(doubt)


def _check_indices(value: Any, name: str, width: int, n: int) -> _Array:
    """Return (m, width) row numbers below n."""
    if isinstance(value, list | tuple) and not value:
        return np.empty((0, width), np.int64)
    wanted = f"{name} must be (m, {width}) whole row indices of X from 0 to {n - 1}, not its rows"
    try:
        rows = _check_array(value, name, 2)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{wanted}: {error}") from None
    if rows.shape[1] != width or rows.dtype == bool:
        raise ValueError(f"{wanted}; got {rows.dtype} {rows.shape}")
    for place in np.argwhere((rows < 0) | (rows >= n) | (rows % 1 != 0))[:1]:
        raise ValueError(f"{wanted}; {_cell(name, place, rows[tuple(place)])}")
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
    if np.abs(C - C.T).max() > _SLACK:
        i, j = np.argwhere(np.abs(C - C.T) > _SLACK)[0]
        fault = f"symmetric; [{i}, {j}] is {matrix[i, j]} and [{j}, {i}] is {matrix[j, i]}"
    elif definite and (lowest := np.linalg.eigvalsh(C)[0]) < -_SLACK * np.sqrt(d):
        fault = f"positive semidefinite; at a unit diagonal it has the eigenvalue {lowest:.3g}"
    else:
        return (C + C.T) / 2, root
    # A pseudo-inverse leaves rows of rounding noise, which the scaling has blown up.
    sizes = np.maximum(np.abs(matrix).max(axis=0), np.abs(matrix).max(axis=1))
    real = sizes > _ROUNDING_ROW * sizes.max()
    if sizes[~real].any():
        return _check_metric(matrix * np.outer(real, real), name, d, definite)
    raise ValueError(f"{name} must be {fault}")


def _check_init(init: Any, d: int) -> _Array:
    """Return a starting metric, scaled to a unit diagonal."""
    C, _ = _check_metric(init, "init", d)
    if not C.any():
        raise ValueError("init is all zero; it must measure some distance")
    return C


def _check_basis(basis: Any, name: str, d: int) -> _Array:
    """Return a copy of (d, l) orthonormal columns."""
    U = np.array(_check_array(basis, name, 2), dtype=float, order="C")
    if len(U) != d or not 1 <= U.shape[1] <= d:
        raise ValueError(f"{name} must have shape ({d}, l) with l from 1 to {d}; got {U.shape}")
    if (error := np.abs(U.T @ U - np.eye(U.shape[1])).max()) > 10 * _SLACK:
        raise ValueError(f"{name} must have orthonormal columns; U'U is {error:.3g} away from I")
    return U


def _check_number(value: Any, name: str, low: float = -np.inf, high: float = np.inf) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not low < float(value) < high:
        allowed = f"a number in the open range ({low}, {high})"
        raise ValueError(f"{name} must be {allowed}; got {value!r}")
    return float(value)


def _check_count(value: Any, name: str, most: float = np.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= most:
        allowed = "of at least 1" if most == np.inf else f"from 1 to {most}"
        raise ValueError(f"{name} must be an integer {allowed}; got {value!r}")
    return int(value)


def _check_choice(value: Any, name: str, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def _check_optional(value: Any, name: str) -> None:
    if value is not None and _check_number(value, name) < 0:
        raise ValueError(f"{name} must be at least 0, or None; got {value!r}")


def _check_jobs(n_jobs: Any) -> int:
    """Return a thread count: None is 1, -1 is every core, and -2 all but one."""
    if n_jobs is None:
        return 1
    if not isinstance(n_jobs, int | np.integer) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or an integer other than 0; got {n_jobs!r}")
    cores = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    if os.environ.get("OMP_NUM_THREADS", "").isdigit():
        cores = min(cores, int(os.environ["OMP_NUM_THREADS"]))
    return int(n_jobs if n_jobs > 0 else max(cores + 1 + n_jobs, 1))


def _check_seed(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):  # as scikit-learn's users pass
        random_state = random_state.randint(2**31 - 1)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        allowed = "an integer of at least 0, a numpy.random.Generator or None"
        raise ValueError(f"random_state must be {allowed}; got {random_state!r}") from None


# ---- Input checks of this module alone


class _Method(NamedTuple):
    """The checked choice of problem and solver."""

    online: bool
    hinge: bool
    regularizer: _Regularizer
    gamma: float
    tol: float
    block_size: int | None


class _Plan(NamedTuple):
    """The other checked options."""

    rank: int | None
    max_iter: int
    n_jobs: int
    rng: np.random.Generator
    report: _Report


def _check_method(
    solver: str, loss: str, regularizer: Any, gamma: Any, tol: Any, block_size: Any
) -> _Method:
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
        block_size = _check_count(block_size, "block_size")
        if solver != "online" or block_size < 2:
            needs = "solver='online' and 2 or more rows"
            raise ValueError(f"block_size needs {needs}; got {block_size}")
    gamma = _check_number(gamma, "gamma", 0)
    _check_optional(tol, "tol")
    return _Method(solver == "online", loss == "hinge", function, gamma, tol, block_size)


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


def _check_plan(
    rank: int | None,
    max_iter: int,
    n_jobs: int | None,
    random_state: _Seed,
    verbose: bool,
    callback: _Callback,
) -> _Plan:
    if rank is not None:
        rank = _check_count(rank, "rank")
    max_iter = _check_count(max_iter, "max_iter")
    rng, report = _check_seed(random_state), _reporter(verbose, callback)
    return _Plan(rank, max_iter, _check_jobs(n_jobs), rng, report)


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
