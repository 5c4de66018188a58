"""SMML: learn a Mahalanobis metric from pairs by optimising on the Stiefel manifold.

    A. Shukla and S. Anand, "Distance Metric Learning by Optimization on the Stiefel
    Manifold", DIFF-CV workshop, BMVA Press, 2015. Numbers follow the authors' short
    version, whose section 5 adds the hinge problem (7).

Version 0.3.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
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
    (5)  one pair's problem in U                       `_pair_gradient`
    (6)  a step for (5) on a block H of U's rows       `_rotate`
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
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from itertools import combinations, islice
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.3.0"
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
    groups: ArrayLike | None = None,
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
    groups : (n,) array_like, optional
        The subject, track or document that each row came from. Rows of one group are not
        paired, so the metric serves new groups.
    rank : int, optional
        The most that M's rank may be; lowered to what the data have. Full by default.
    solver, loss, regularizer, max_iter, block_size
        As in `solve`.
    tol : float, optional
        As in `solve`. The pairs are only a sample, so by default "random" takes a loose
        0.01, and "nearest" makes just 5 rounds after its last pick (30 if online),
        or fewer with no warning if `max_iter` comes first.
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
    data = _check_table(X)
    nearest = _check_choice(strategy, "strategy", "nearest", "random") == "nearest"
    labels = _check_classes(y, len(data))
    classes = _Classes(labels, _check_groups(groups, labels, strategy))
    if gamma is None:
        gamma = _NEAREST_GAMMA / data.shape[1] ** _GAMMA_POWER if nearest else _PAPER_GAMMA
    if tol is None and not nearest:
        tol = _PAPER_TOL
    method = solver, loss, regularizer, block_size
    plan = _Plan(method, gamma, rank, max_iter, tol, n_jobs, random_state, verbose, callback)
    return (_fit_nearest if nearest else _fit_random)(data, classes, init, standardize, plan)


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
        distance, and wild differences, as from a code such as -9999, are bounded. A
        standardized M0 is scaled to suit targets that you give; any other is used as it is.
    gamma : float, optional
        As in `fit`. By default it grows with the number of pairs for each column, since
        few pairs can all be met by a metric that is wrong on new ones.
    standardize : bool
        As in `fit`. A column weighs more if the dissimilar pairs differ in it more than
        the similar ones.

    The rest is as in `fit`.
    """
    data = _check_table(X)
    rows = _check_indices(pairs, "pairs", 2, len(data))
    similar = _check_similar(labels, "labels", len(rows))
    b = None if targets is None else _check_targets(targets, similar)
    if gamma is None:
        gamma = min(_GIVEN_GAMMA * (len(rows) / data.shape[1]) ** _GAMMA_POWER, _MOST_GIVEN_GAMMA)
    method, tol = (solver, loss, regularizer, block_size), _check_number(tol, "tol")
    plan = _Plan(method, gamma, rank, max_iter, tol, n_jobs, random_state, verbose, callback)
    frame, problem = _given_problem(data, rows, similar, b, init, standardize, plan)
    U, w = _start(problem, _lowered(plan, problem.Z))
    return _minimize(_rounds(problem, U, w), plan, frame.metric)


def components(
    M: ArrayLike, n_components: int | None = None, *, X: ArrayLike | None = None
) -> _Array:
    """Factor a metric as ``L.T @ L``, and return L, (k, d), with its most important row first.

    k is `n_components`, and rows beyond the rank of M are zero. By default k is that rank,
    judged after scaling M to a unit diagonal. M's eigenvalues order the rows. With X, how far
    X spreads along them does, which is free of the columns' units and what a plot wants.
    """
    data = None if X is None else _floats(_check_rows(X))
    C, root = _check_metric(M, "M", None if data is None else data.shape[1])
    _check_names(M=_names(M), X=_names(X))
    L = _factor(C, root)
    L, _ = _leading_first(L, L.T if data is None else (data - data.mean(axis=0)) @ L.T, root)
    k = len(L) if n_components is None else _check_count(n_components, "n_components", len(C))
    return np.pad(L[:k], ((0, k - len(L[:k])), (0, 0)))


def transform(X: ArrayLike, M: ArrayLike) -> _Array:
    """Map rows to where Euclidean distance is the distance under M: ``X @ components(M).T``."""
    return _transform(X, M)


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
    method, tol = (solver, loss, regularizer, block_size), _check_number(tol, "tol")
    plan = _Plan(method, gamma, rank, max_iter, tol, n_jobs, random_state, verbose, callback)
    p = min(plan.rank or d, d)
    _check_width(p)
    b = _check_targets(targets, alike)
    problem = _Problem(differences, np.where(alike, 1.0, -1.0), b, plan.gamma, plan)
    return _minimize(_rounds(problem, *_start(problem, p)), plan, _largest_first)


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
    gamma: float
    plan: _Plan
    width: float = 0.0

    def squares(self, U: _Array) -> _Array:
        """Return Y**2, whose product with w is the pairs' distances."""
        Y = _product(self.Z, U)
        return np.square(Y, out=Y)

    def regularize(self, w: _Array) -> tuple[float, _Array]:
        """Return R and its gradient. Where either is infinite R is, so line searches back off."""
        with np.errstate(all="ignore"):
            value, gradient = self.plan.regularizer(w.copy())
        if not np.isfinite(gradient).all():
            value = np.inf
        return float(value), np.asarray(gradient, dtype=float)

    def objective(self, distances: _Array, w: _Array) -> float:
        r = np.maximum(self.s * (distances - self.b), 0)
        if not self.plan.hinge:
            loss = np.sum(r * r)  # equation (3)
        elif self.width == 0:
            loss = np.sum(r)  # equation (7)
        else:
            inner = np.minimum(r, self.width)
            loss = np.sum(r - inner + inner * inner / (2 * self.width))
        return self.regularize(w)[0] + self.gamma * float(loss)

    def violated(self, distances: _Array) -> Iterator[tuple[_Array, _Array, _Array]]:
        """Yield blocks of violated pairs, with the loss's slope and curvature in the distance."""
        violations = self.s * (distances - self.b)
        pairs = np.flatnonzero(violations > 0)
        for block in _blocks(len(pairs), _PAIR_BLOCK // self.Z.shape[1]):
            r, s = violations[pairs[block]], self.s[pairs[block]]
            if self.plan.hinge:
                slope, curvature = np.minimum(r / self.width, 1), (r < self.width) / self.width
            else:
                slope, curvature = 2 * r, np.full(len(r), 2.0)
            yield pairs[block], self.gamma * s * slope, self.gamma * curvature


class _State(NamedTuple):
    """A metric, with what it makes of the problem's pairs."""

    U: _Array
    w: _Array
    distances: _Array
    objective: float


_Rounds = Iterator[tuple[_State, bool]]  # a solver's state after each round, and if it has settled


def _rounds(problem: _Problem, U: _Array, w: _Array) -> _Rounds:
    return (_online if problem.plan.online else _batch)(problem, U, w)


def _minimize(rounds: _Rounds, plan: _Plan, result: Callable[[_Array, _Array], Any]) -> Any:
    """Run a solver until it settles or the caller stops it, and return ``result(U, w)``."""
    for number, (state, settled) in enumerate(islice(rounds, plan.max_iter), 1):
        if plan.report(number, partial(result, state.U, state.w), state.objective) or settled:
            break
        if number == plan.max_iter and plan.tol is not None:
            message = f"the objective has not settled in {number} rounds"
            _warn(f"{message}: raise max_iter or tol", RuntimeWarning)
    if not state.w.any() and result is not _largest_first:
        message = "the metric is zero, as the regularizer outweighs the pairs"
        _warn(f"{message}: raise gamma", UserWarning)
    return result(state.U, state.w)


def _has_settled(history: list[float], window: int, tol: float | None) -> bool:
    """Tell whether `window` rounds have been made, and, if there is a `tol`, gained less."""
    if len(history) <= window:
        return False
    return tol is None or history[-window - 1] - history[-1] <= tol * abs(history[-1])


# ---- The algorithm (section 3.3)

_ONLINE_WINDOW = 30  # epochs over which the objective must have settled
_FASTER, _SLOWER = 1.05, 0.7  # what tau is multiplied by after an epoch that helped, or did not
_SLAB_WORK = 2**25  # entries of U that a kernel may visit before Ctrl-C must be heard
_SLAB_PAIRS = 4096
_THREAD_WORK = 2**21  # entries of U from which blocks go to threads; they break even at half this


def _online(problem: _Problem, U: _Array, w: _Array) -> _Rounds:
    """Alternate (4) and (5) over the pairs, and after each epoch yield the best state so far.

    The multipliers go stale as U turns, so each epoch ends by solving for w on all pairs,
    which `_solve_w` of part 3 does.
    """
    state = best = _solve_w(problem, U, w)
    # Turning U changes a pair's distance at a rate of up to |z| |Mz|, which sets a safe tau.
    reach = _squared_norms(problem.Z) * _product(problem.squares(U), state.w**2)
    tau = 1 / (8 * problem.gamma * float(reach.mean()) + 4 * state.w.max() ** 2 + _NEGLIGIBLE)
    history = [best.objective]
    while True:
        last, state = state, _solve_w(problem, *_epoch(problem, state, tau))
        tau *= _FASTER if state.objective < last.objective else _SLOWER
        if state.objective < best.objective:
            best = state
        history.append(best.objective)
        yield best, _has_settled(history, _ONLINE_WINDOW, problem.plan.tol)


def _epoch(problem: _Problem, state: _State, tau: float) -> tuple[_Array, _Array]:
    """Visit every pair once, in random order; return U and w."""
    (m, d), plan = problem.Z.shape, problem.plan
    U, k = np.array(state.U, order="C"), min(int(plan.block_size or d), d)
    # The KKT conditions of (4) give each pair's lambda, and w before it is clipped at 0.
    lambdas = 2 * problem.gamma * np.maximum(problem.s * (state.distances - problem.b), 0)
    stationary = 1 - _product(problem.squares(U).T, lambdas * problem.s) / 2
    w = np.where(state.w > 0, state.w, np.minimum(stationary, 0))
    pairs = np.column_stack([problem.s, problem.b, lambdas])

    steps = _pair_steps
    if k < d and plan.n_jobs > 1 and U.size >= _THREAD_WORK:
        steps = partial(_pair_steps_on_threads, plan.n_jobs)
    order = plan.rng.permutation(m)
    for slab in _blocks(m, min(_SLAB_WORK // U.size, _SLAB_PAIRS)):
        Z = _floats(problem.Z[order[slab]])
        rows = np.tile(np.arange(d), (len(Z), 1))  # each pair cuts its line of this into blocks
        if k < d:  # a block keeps its P, so a fixed partition would stall
            rows = plan.rng.permuted(rows, axis=1)
        steps(U, w, Z, pairs[order[slab]], rows, k, problem.gamma, tau)
    return _orthonormal(U), np.maximum(w, 0)


@_jit
def _pair_steps(
    U: _Array, w: _Array, Z: _Array, pairs: _Array, rows: _Array, k: int, gamma: float, tau: float
) -> None:
    """Section 3.3, a pair at a time. `pairs` holds each one's s, b and lambda."""
    for n in range(len(Z)):
        z, pair = Z[n], pairs[n]
        Uz = _project(U, z)
        if _kkt_step(w, Uz, pair, gamma) > 0:  # equation (4)
            g = _pair_gradient(w, Uz, pair)  # of equation (5)
            for start in range(0, len(U), k):  # with k = d, the one block is all of U
                _rotate(U, rows[n, start : start + k], z, g, tau)  # equations (6) and (1)


@_jit
def _project(U: _Array, z: _Array) -> _Array:
    """Return U'z."""
    Uz = np.zeros(U.shape[1])
    for i in range(len(z)):
        for j in range(len(Uz)):
            Uz[j] += z[i] * U[i, j]
    return Uz


@_jit
def _kkt_step(w: _Array, Uz: _Array, pair: _Array, gamma: float) -> float:
    """Equation (4): move one pair's lambda, and with it w and its slack xi; return lambda.

    The KKT conditions are ``xi = b + s lambda / (2 gamma)`` and ``w = w0 - sum(lambda s
    (U'z)^2) / 2``. Lambda moves until z'Mz meets xi, but stays at least 0. A w below 0 counts as 0.
    """
    s, b, lam = pair[0], pair[1], pair[2]
    distance = stiffness = 0.0
    for j in range(len(w)):
        distance += max(w[j], 0.0) * Uz[j] ** 2
        stiffness += Uz[j] ** 4
    xi = b + s * lam / (2 * gamma)
    change = max(2 * s * (distance - xi) / (stiffness + 1 / gamma), -lam)
    for j in range(len(w)):
        w[j] -= change * s * Uz[j] ** 2 / 2
    pair[2] = lam + change
    return pair[2]


@_jit
def _pair_gradient(w: _Array, Uz: _Array, pair: _Array) -> _Array:
    """Equation (5) minimises ``lambda s (z'U Diag(w) U'z - xi)`` over U.

    Its gradient is ``G = z g'``, with ``g = 2 lambda s Diag(w) U'z``. Return g.
    """
    s, lam, g = pair[0], pair[2], np.empty(len(w))
    for j in range(len(w)):
        g[j] = 2 * lam * s * max(w[j], 0.0) * Uz[j]
    return g


@_jit
def _rotate(U: _Array, K: _Array, z: _Array, g: _Array, tau: float) -> None:
    """Equation (6): step on H, the rows K of U, against the gradient ``G = z g'``.

    (6) writes H as ``V P^1/2 [I R]`` and moves only V, by equation (1). Written for H, that is

        H_new = (I + tau/2 A)^-1 (I - tau/2 A) H,     A = G H' - H G' = z v' - v z',     v = H g,

    with z and G cut to the rows K. So ``H_new = H - tau A W``, where ``(I + tau/2 A) W = H``.
    """
    p = len(g)
    v, zH, vH = np.empty(len(U)), np.zeros(p), np.zeros(p)
    zz = zv = vv = 0.0
    for i in K:
        v[i] = _dot(U[i], g)
        zz, zv, vv = zz + z[i] * z[i], zv + z[i] * v[i], vv + v[i] * v[i]
        for j in range(p):
            zH[j] += z[i] * U[i, j]
            vH[j] += v[i] * U[i, j]
    tau /= max(tau * np.sqrt(zz * vv), 1.0)  # bounds the angle, and the rounding error

    # A W needs only z'W and v'W. Multiplying W's equation by z' and by v' gives a 2 x 2 system.
    h, zW, vW = tau / 2, np.empty(p), np.empty(p)
    determinant = 1 + h * h * (zz * vv - zv * zv)
    for j in range(p):
        zW[j] = ((1 + h * zv) * zH[j] - h * zz * vH[j]) / determinant
        vW[j] = ((1 - h * zv) * vH[j] + h * vv * zH[j]) / determinant
    for i in K:
        for j in range(p):
            U[i, j] -= tau * (z[i] * vW[j] - v[i] * zW[j])  # H - tau A W


def _pair_steps_on_threads(threads: int, *arguments: Any) -> None:
    """Do as `_pair_steps`, but share each pair's disjoint blocks among threads."""
    U, w, Z, pairs, rows, k, gamma, tau = arguments

    def rotate(order: _Array, z: _Array, g: _Array, thread: int) -> None:
        for block in _blocks(len(U), k)[thread::threads]:
            _rotate(U, order[block], z, g, tau)

    with ThreadPoolExecutor(threads) as pool:
        for z, pair, order in zip(Z, pairs, rows, strict=True):
            Uz = _project(U, z)
            if _kkt_step(w, Uz, pair, gamma) > 0:
                g = _pair_gradient(w, Uz, pair)
                list(pool.map(partial(rotate, order, z, g), range(threads)))


# ---- The experiments' pairs (section 4): strategy="random"

_PAPER_PAIRS = 900  # table 1
_PAPER_ROWS = 4096  # that they are drawn from
_PAPER_GAMMA = 1000.0
_PAPER_TOL = 0.01


def _fit_random(X: _Array, classes: _Classes, init: Any, standardize: bool, plan: _Plan) -> _Array:
    """Solve on random pairs, half of each kind, with percentile targets and a random U."""
    frame = _frame(_by_column(_standard_deviation, X), init, standardize)
    sample = classes.draw(_PAPER_ROWS, plan.rng)
    E = frame.rows(_centred(X[sample.rows]))
    i, j, k = _random_triplets(sample, _PAPER_PAIRS, plan.rng).T
    similar = np.arange(_PAPER_PAIRS) % 2 == 0
    Z = E[i] - E[np.where(similar, j, k)]
    near, far = _distance_percentiles(E, (1, 99), plan.rng)
    b = np.where(similar, near, far)
    unit = b.mean() or _squared_norms(Z).mean() or 1.0
    problem = _per_pair(Z / np.sqrt(unit), similar, b / unit, plan, E.shape[1])
    p = _lowered(plan, E - E[0])
    U = np.linalg.qr(plan.rng.standard_normal((E.shape[1], p)))[0]
    return _minimize(_rounds(problem, U, np.ones(p)), plan, frame.metric)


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


def _batch(problem: _Problem, U: _Array, w: _Array) -> _Rounds:
    """Alternate between U and w, on all pairs at once. Problem (3)'s objective never rises.

    The hinge is solved through ever narrower roundings. A rounded hinge lies below the
    true one, so the gap between the two bounds what further narrowing can gain.
    """
    true, tol = problem, problem.plan.tol
    if problem.plan.hinge:
        size = float(np.mean(problem.b + _product(problem.squares(U), w)))
        problem = problem._replace(width=_FIRST_WIDTH * size + _NEGLIGIBLE)
    state = _solve_w(problem, U, w)
    history, tau = [state.objective], 1.0
    while True:
        state, tau = _u_step(problem, _align(problem, state), min(_TAU_GROWTH * tau, 1))
        history.append(state.objective)
        settled = _has_settled(history, _BATCH_WINDOW, tol)
        objective = true.objective(state.distances, state.w)
        gap = objective - state.objective
        tight = tol is None or gap <= np.clip(_GAP_TOL * tol, *_GAP_RANGE) * abs(objective)
        yield state._replace(objective=objective), settled and tight
        if settled:
            problem = problem._replace(width=_NARROWING * problem.width)
            state = _solve_w(problem, state.U, state.w)
            history = [state.objective]


def _start(problem: _Problem, p: int) -> tuple[_Array, _Array]:
    """Start at w = 1, with U along the eigenvectors of the loss's gradient in M.

    At low rank they are sought among the differences' leading directions, which keeps
    d x d matrices out, and the p along which the loss falls fastest are taken.
    """
    Z, d = problem.Z, problem.Z.shape[1]
    k = min(max(4 * p, _START_DIRECTIONS), d)
    if k == d:
        Q = np.eye(d)
    else:
        Q = problem.plan.rng.standard_normal((d, k))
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
    share, least = _NEWTON_TOL
    tol = share if problem.plan.tol is None else max(share * problem.plan.tol, least)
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
_NEAREST_GAMMA, _GAMMA_POWER = 70_000.0, 1.5  # gamma is this over d to this power
_SAMPLE_ROWS = 1792  # among which neighbours are sought
_ANCHORS = 1024  # those of them whose neighbours are sought
_PICKS = 6  # times that pairs are picked
_PAIRS = 2  # of each kind for an anchor
_GAP = 0.6  # targets lie this share below and above an anchor's own scale
_EVENNESS = 0.7  # see `_nearest_pairs`
_COLUMN_LIMIT = 0.1  # see `_weigh_columns`
_LEAST_PICKING_RANK = 32


def _fit_nearest(X: _Array, classes: _Classes, init: Any, standardize: bool, plan: _Plan) -> _Array:
    """Add near pairs under the current metric, make one round, and again; then solve.

    Earlier pairs are kept, so that the rows which one round pushed apart do not return.
    A low rank is imposed only on the last pick: neighbours in a poor subspace would mislead.
    """

    def draw() -> _Sample:
        sample = classes.draw(_SAMPLE_ROWS, plan.rng)
        chosen = _Classes(sample.labels[sample.anchors]).sample(_ANCHORS, plan.rng)
        return sample._replace(anchors=sample.anchors[chosen])

    scale = _starting_scale(_some_rows(X, _SCALE_ROWS, plan.rng), X)
    if standardize and init is None:
        limit = _COLUMN_LIMIT * min(plan.gamma, 1)  # as gamma vanishes, labels must not count
        scale = _weigh_columns(X, draw, scale, limit, plan.n_jobs)
    frame = _frame(scale, init, standardize).within_span(X, plan.rank)
    rows = frame.rows(_centred(X[draw().rows]))
    p = _lowered(plan, rows - rows[0])
    picks = []

    def pick(root: _Array | None) -> _Problem:
        picks.append(_nearest_pairs(X, draw(), frame, root, plan.n_jobs))
        Z, similar, b = map(np.concatenate, zip(*picks, strict=True))
        return _per_pair(Z, similar, b, plan, X.shape[1])

    def rounds() -> _Rounds:
        problem = pick(None)
        U, w = _start(problem, min(max(2 * p, _LEAST_PICKING_RANK), rows.shape[1]))
        for _ in range(_PICKS - 1):
            state, _ = next(_rounds(problem, U, w))
            yield state, False
            U, w = state.U, state.w
            problem = pick(U * np.sqrt(w) if w.any() else None)
        yield from _rounds(problem, *_cut(U, w, rows, p))

    return _minimize(rounds(), plan, lambda U, w: frame.metric(*_cut(U, w, rows, p)))


def _nearest_pairs(
    X: _Array, sample: _Sample, frame: _Frame, root: _Array | None, n_jobs: int
) -> tuple[_Array, _Array, _Array]:
    """Pair anchors with their nearest rows of both kinds; return Z, similar and the targets.

    The metric so far is ``root @ root.T``, or M0 if `root` is None. An anchor's scale lies
    midway between its last similar and its first dissimilar partner.
    """
    rows = _standardized(frame.rows(_centred(X[sample.rows])), np.ones(1))
    E = rows if root is None else rows @ root
    anchors, near, D = _near_rows(_Space(E, sample, n_jobs))
    scale = (D[:, _SIMILAR, :_PAIRS].max(axis=1) + D[:, _DISSIMILAR, 0]) / 2
    # An anchor whose classmates all lie beyond its dissimilar rows may have a wrong label.
    trusted = D[:, _SIMILAR, 0] <= D[:, _DISSIMILAR].max(axis=1)
    if not trusted.any():
        return np.zeros((1, rows.shape[1]), np.float32), np.ones(1, bool), np.ones(1)
    trusted &= scale <= _WILD**2 * np.median(scale[trusted])  # or it may hold a code such as -9999
    anchors, near, scale = anchors[trusted], near[trusted, :, :_PAIRS], scale[trusted]

    # Each anchor's distances get a unit of their own, or far anchors would rule the squared
    # loss. Adding the median keeps anchors in crowded places from ruling it instead.
    unit = _EVENNESS * scale + np.median(scale)
    unit *= np.mean(scale / unit)
    a, kind, nth = np.nonzero(near != anchors[:, None, None])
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


def _weigh_columns(X: _Array, draw: _Draw, scale: _Array, limit: float, n_jobs: int) -> _Array:
    """Give more weight to columns that clearly part the classes, and less to the others.

    A useful column makes up more of the distance to an anchor's near dissimilar rows than
    of that to its similar ones. A t-test over the anchors tells that from chance. With one
    number a column to learn, it finds a few real columns among many, where a full matrix
    would fit the noise first. No round changes the logarithm of a scale by more than `limit`.
    """
    for _ in range(_COLUMN_TESTS):
        sample = draw()
        space = _Space(_standardized(X[sample.rows], scale), sample, n_jobs)
        anchors, near, D = _near_rows(space)
        if not len(anchors):
            continue
        own, sums = space.E[anchors], np.zeros((2, len(anchors), len(scale)), space.E.dtype)
        for kind, nth in np.ndindex(near.shape[1:]):
            sums[kind] += (own - space.E[near[:, kind, nth]]) ** 2
        shares = sums / D.sum(axis=2).T[:, :, None]  # (kind, anchor, column)
        gain = shares[_DISSIMILAR] - shares[_SIMILAR]
        t = gain.mean(axis=0) * np.sqrt(len(gain)) / (gain.std(axis=0) + _NEGLIGIBLE)
        evidence = t - t.clip(-_CHANCE, _CHANCE)
        scale = scale / np.exp(np.clip(_EVIDENCE_RATE * evidence, -limit, limit))
    return scale


# ---- Given pairs

_GIVEN_GAMMA = 0.1  # gamma is this times (pairs / columns) to the `_GAMMA_POWER`,
_MOST_GIVEN_GAMMA = 100.0  # but no more than this
_GIVEN_TARGETS = (0.4, 1.4)  # as shares of the pairs' mean distance
_WILD_REACH = 1.0  # of a wild pair, in the columns' scales; or a code would rule the loss
_LEAST_DIFFERENCE = 0.01  # squared and as a share of the mean, lest one column take all the weight
_FLOAT32_RANGE = 1e6  # distances up to this many times their targets are safe in float32


def _given_problem(
    X: _Array,
    pairs: _Array,
    similar: _Array,
    b: _Array | None,
    init: Any,
    standardize: bool,
    plan: _Plan,
) -> tuple[_Frame, _Problem]:
    """Pose the problem for a caller's pairs, forming their differences a block at a time."""
    scale = _starting_scale(_some_rows(X, _SCALE_ROWS, plan.rng), X)
    usual = scale if b is None else np.inf  # a caller's targets are meant
    if standardize and init is None:
        scale = _scale_by_pairs(X, pairs, similar, scale, plan)
    frame = _frame(scale, init, standardize).within_span(X, plan.rank)
    blocks = _blocks(len(pairs), _PAIR_BLOCK // X.shape[1])

    def differences(block: slice) -> _Array:
        return frame.rows(_differences(X, pairs[block], usual))

    typical = sum(np.sum(differences(block) ** 2) for block in blocks) / len(pairs) or 1.0
    if b is None:
        b = typical * np.where(similar, *_GIVEN_TARGETS)
    elif standardize and init is None and b.any():
        frame = frame._replace(scale=frame.scale * np.sqrt(typical / b.mean()))
        typical = b.mean()
    unit = b.mean() or typical
    dtype = np.float32 if typical < _FLOAT32_RANGE * unit else np.float64
    Z = np.concatenate([(differences(block) / np.sqrt(unit)).astype(dtype) for block in blocks])
    return frame, _per_pair(Z, similar, b / unit, plan, X.shape[1])


def _scale_by_pairs(
    X: _Array, pairs: _Array, similar: _Array, scale: _Array, plan: _Plan
) -> _Array:
    """Weigh each column by how much more the dissimilar pairs differ in it than the similar.

    The regulariser holds w near 1, so the columns must start near their right scale. A kind of
    which there are no pairs is taken to differ alike in all columns.
    """
    kinds = (_some_rows(pairs[kind], _SCALE_ROWS, plan.rng) for kind in (similar, ~similar))
    squares = [(_differences(X, kind, scale) / scale) ** 2 for kind in kinds]
    mean = np.vstack(squares).mean() or 1.0
    p, q = (S.mean(axis=0) if len(S) else mean for S in squares)
    evidence = np.log((q + _LEAST_DIFFERENCE * mean) / (p + _LEAST_DIFFERENCE * mean))
    chance = _CHANCE * np.sqrt(sum(2 / len(S) for S in squares if len(S)))  # of such a logarithm
    evidence -= evidence.clip(-chance, chance)
    return scale / np.exp(evidence / 2 * min(plan.gamma, 1))  # no gamma, no learning


def _differences(X: _Array, pairs: _Array, scale: Any) -> _Array:
    """Return the pairs' differences. A wild one is shortened, but keeps its direction."""
    Z = _floats(X[pairs[:, 0]]) - _floats(X[pairs[:, 1]])
    reach = np.abs(Z / scale).max(axis=1, keepdims=True)
    return Z / np.where(reach > _WILD, reach / _WILD_REACH, 1)


# ======== 4. Plumbing ======================================================================

# ---- Posing a problem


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
        Z = _standardized(np.vstack([X, X[:1]]), self.scale)
        return _Frame(self.scale, np.linalg.qr((Z[1:] - Z[0]).T)[0], has_rest=rank is None)

    def metric(self, U: _Array, w: _Array) -> _Array:
        """Express U diag(w) U' in the caller's units."""
        root = (U if self.basis is None else self.basis @ U) * np.sqrt(w)
        M = root @ root.T
        if self.basis is not None and self.has_rest:
            M += U[-1] ** 2 @ w * (np.eye(len(M)) - self.basis @ self.basis.T)
        return M / np.outer(self.scale, self.scale)


def _frame(scale: _Array, init: Any, standardize: bool) -> _Frame:
    """Choose M0, given the scale that would standardize the columns."""
    if init is None:
        return _Frame(scale if standardize else np.ones(len(scale)))
    C, _ = _check_metric(init, "init", len(scale))
    scale, unseen = _resumed_scale(init, scale)
    C = np.where(unseen | unseen[:, None], np.diag(C.diagonal()), C)  # new columns start alone
    return _Frame(scale, components(C).T)


def _per_pair(Z: _Array, similar: _Array, b: _Array, plan: _Plan, d: int) -> _Problem:
    """Pose a problem whose gamma does not depend on its size: weigh the loss by d / pairs."""
    return _Problem(Z, np.where(similar, 1.0, -1.0), b, plan.gamma * d / len(Z), plan)


def _lowered(plan: _Plan, Z: _Array) -> int:
    """Return the rank to learn at: d, or the caller's, lowered to that of Z."""
    d = Z.shape[1]
    if plan.rank is None:
        return d
    sketch = _product(Z, plan.rng.standard_normal((d, min(plan.rank, d))))
    values = np.linalg.svd(sketch, compute_uv=False)
    return max(int(np.sum(values > _rounding(Z) * values[0])), 1)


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
_SUSPECT_SHARE = 0.05  # of a column's values, the farthest from its median, may be codes
_WILD = 10  # such as -9999, if they lie this many times as far out as the next value
_CONSTANT = 1e-13  # a column that varies by less than this share of its size is constant
_CONSTANT_SCALE = 1e100  # given to such a column: its unit is unknown, so it must not count
_UNSEEN = 1e-50  # a column this much lighter than the heaviest was constant in `init`'s data
_NEGLIGIBLE = 1e-100  # added to a sum that may be zero, before dividing by it


def _by_column(spread_of: Callable[[_Array, int], _Array], X: _Array, n: int = 0) -> _Array:
    """Measure the spread of the columns, a few at a time, from their sorted deviations.

    If there are n rows in all, those that X leaves out hold the median.
    """
    scale = np.empty(X.shape[1])
    for block in _blocks(X.shape[1], _BLOCK_ENTRIES // len(X)):
        columns = np.sort(_floats(X.T[block]))
        spread = spread_of(columns - columns[:, [len(X) // 2]], n or len(X))
        varies = spread > _CONSTANT * np.abs(columns).min(axis=1) + 1 / _MOST_VALUE
        scale[block] = np.where(varies, spread, _CONSTANT_SCALE)
    return scale


def _starting_scale(sample: Any, X: Any, by_column: Callable[..., _Array] = _by_column) -> _Array:
    """Return how much two rows of a sample typically differ in each column, if they differ.

    For a continuous column that is its standard deviation. Every 0/1 column gets the same
    scale, however rare its ones, where z-scores would inflate the rare ones.
    """
    scale = by_column(_typical_difference, sample)
    unknown = scale == _CONSTANT_SCALE  # in the sample; X may hold a rare value
    scale[unknown] = by_column(lambda C, _: np.ptp(C, axis=1) / np.sqrt(2), X[:, unknown])
    return scale


def _typical_difference(deviations: _Array, n: int) -> _Array:
    """Return the root of each column's variance over the chance that two rows differ in it."""
    given, nonzero = deviations.shape[1], np.count_nonzero(deviations, axis=1)
    is_new = np.diff(deviations, prepend=-np.inf) > 0
    smaller = np.maximum.accumulate(is_new * np.arange(given), axis=1)  # rows with a smaller value
    chance = 2 * (smaller.sum(axis=1) + (n - given) * nonzero) / max(n * (n - 1), 1)

    # The first wide jump among the farthest values parts the codes from the rest.
    sizes = np.sort(np.abs(deviations))
    suspects = np.minimum(np.ceil(_SUSPECT_SHARE * n), nonzero // 2)
    farthest = np.arange(given - 1, 0, -1) <= suspects[:, None]
    jumps = farthest & (sizes[:, 1:] > _WILD * sizes[:, :-1])
    wild = np.abs(deviations) >= sizes[:, 1:].min(axis=1, where=jumps, initial=np.inf)[:, None]
    spread = _standard_deviation(deviations * ~wild, n - wild.sum(axis=1))
    return spread / np.sqrt(chance + _NEGLIGIBLE)


def _standard_deviation(deviations: _Array, n: Any) -> _Array:
    return np.sqrt(_squared_norms(deviations) / n - (deviations.sum(axis=1) / n) ** 2)


def _resumed_scale(init: Any, scale: _Array) -> tuple[_Array, _Array]:
    """Return the scale at which `init` has a unit diagonal, and the columns it has not seen.

    A column that was constant when `init` was learned joins at an ordinary weight.
    """
    root = np.sqrt(np.abs(_floats(np.diagonal(init))))
    if not root.any():
        raise ValueError("init is all zero; it must measure some distance")
    weights = root * scale  # free of units
    varying = weights[scale < _CONSTANT_SCALE]
    heaviest = varying.max(initial=0)
    unseen = weights <= _UNSEEN * heaviest
    ordinary = np.median(varying[varying > _UNSEEN * heaviest]) if heaviest else 1.0
    return 1 / np.where(unseen, ordinary / scale, root), unseen


def _standardized(rows: _Array, scale: _Array) -> _Array:
    """Centre and rescale rows, and shrink all alike to at most 1, so that float32 holds them."""
    X = _centred(rows) / scale
    return X / (max(X.max(), -X.min()) or 1.0)


def _centred(rows: _Array) -> _Array:
    """Shift rows to near the origin, where distances from a product are accurate.

    The shift is a median of a few rows, so outliers do not move it and whole numbers stay whole.
    """
    few = np.sort(rows[:: len(rows) // 16 + 1], axis=0)
    return np.subtract(rows, few[len(few) // 2], dtype=float, order="C")


# ---- Neighbours, the same in both modules

_SIMILAR, _DISSIMILAR = 0, 1  # the two kinds of neighbour
_NEIGHBOURS = 9  # of each kind
_NEAR_COPY = 0.03  # a classmate within this share of the distance to other classes is a copy
_BLOCK_ENTRIES = 2**20  # of a temporary array


class _Space:
    """A sample's rows E, whose Euclidean distances from its anchors come a block at a time."""

    def __init__(self, E: _Array, sample: _Sample, n_jobs: int) -> None:
        self.E, self.sample, self.n_jobs = E, sample, n_jobs
        self.bounds = _bounds(sample.labels, sample.labels[sample.anchors])  # of their classes

    @property
    def rounding(self) -> float:
        """The error of a distance, as a share of the rows' squared norms."""
        return (8 if self.E.dtype == np.float32 else 64) * float(np.finfo(self.E.dtype).eps)

    def distances(self, rows: _Array) -> _Array:
        return _pairwise(self.E[rows], self.E)

    def scan(self, visit: Callable[[slice, _Array, _Array], Any]) -> list[Any]:
        """Return ``visit(block, D, noise)`` for each block of anchors; noise is D's rounding."""

        def work(block: slice) -> Any:
            rows = self.sample.anchors[block]
            D = self.distances(rows)
            D[np.arange(len(rows)), rows] = 0
            underflow = np.finfo(D.dtype).tiny / self.rounding
            return visit(block, D, self.rounding * _squared_norms(self.E[rows]) + underflow)

        blocks = _blocks(len(self.sample.anchors), max(_BLOCK_ENTRIES // len(self.E), 32))
        if self.n_jobs == 1 or len(blocks) == 1:
            return list(map(work, blocks))
        with ThreadPoolExecutor(self.n_jobs) as pool:
            return list(pool.map(work, blocks))

    def neighbours(self, k: int, near_copy: float = 0.0) -> tuple[_Array, _Array, int]:
        """Find each anchor's k nearest rows of both kinds, passing over its group and its copies.

        Returns the rows, (anchors, 2, k); their distances; and how many dissimilar rows were
        passed over as copies. Where there are too few, the anchor stands in, at a distance of 0.
        """
        _, _, groups, anchors = self.sample
        before, after = self.bounds[:, ::-1].copy(), self.bounds[:, ::-1].copy()
        before[:, 0], after[:, 1] = 0, len(groups)  # the rows either side of each one's class
        near = np.tile(anchors[:, None], (2, 1, k))
        best = np.full(near.shape, np.inf, self.E.dtype)

        def visit(b: slice, D: _Array, noise: _Array) -> int:
            insert = partial(_insert, D, groups, groups[anchors[b]])
            others, Q = near[_DISSIMILAR, b], best[_DISSIMILAR, b]
            copies = insert(before[b], noise, others, Q) + insert(after[b], noise, others, Q)
            found = np.isfinite(Q)
            mean_Q = Q.sum(axis=1, where=found) / found.sum(axis=1).clip(1)
            floor = (noise + near_copy * mean_Q).astype(noise.dtype)
            insert(self.bounds[b], floor, near[_SIMILAR, b], best[_SIMILAR, b])
            return copies

        copies = sum(self.scan(visit))
        D = np.where(best < np.inf, best, 0).astype(float)
        return near.swapaxes(0, 1).copy(), D.swapaxes(0, 1).copy(), copies


@_jit
def _insert(
    D: _Array, groups: _Array, own: _Array, spans: _Array, floor: _Array, near: _Array, best: _Array
) -> int:
    """Keep each anchor's least distances to a span of rows in `best`, ascending.

    Rows of its `own` group are passed over, and so are copies, below `floor`. Counts the copies.
    """
    copies = 0
    for a in range(len(D)):
        first, rows, least = spans[a, 0], near[a], best[a]
        span, worst = D[a, first : spans[a, 1]], least[-1]
        for j in range(len(span)):
            if span[j] < worst and groups[first + j] != own[a]:
                if span[j] <= floor[a]:
                    copies += 1
                    continue
                row, distance = first + j, span[j]
                for at in range(len(least)):  # each place keeps the nearer, and hands on the other
                    nearer = distance < least[at]
                    rows[at], row = (row, rows[at]) if nearer else (rows[at], row)
                    least[at], distance = min(distance, least[at]), max(distance, least[at])
                worst = least[-1]
    return copies


def _near_rows(space: _Space) -> tuple[_Array, _Array, _Array]:
    """Return the anchors that have neighbours of both kinds, those rows, and their distances.

    The search runs in float32, and `space.E` stays so, unless that takes many different rows
    for copies, as it does in clusters far from the origin.
    """
    exact, anchors = space.E, space.sample.anchors
    for dtype in (np.float32, np.float64):
        space.E = exact.astype(dtype, copy=False)
        near, D, copies = space.neighbours(_NEIGHBOURS, _NEAR_COPY)
        if copies <= len(anchors):
            break
    usable = D[:, :, 0].all(axis=1)
    return anchors[usable], near[usable], D[usable]


def _pairwise(A: _Array, B: _Array) -> _Array:
    """Return the squared distances |a|^2 + |b|^2 - 2 a'b, as one product."""
    aa, bb = _squared_norms(A), _squared_norms(B)
    left = np.column_stack([-2 * A, aa, np.ones_like(aa)])
    return left @ np.column_stack([B, np.ones_like(bb), bb]).T


def _squared_norms(X: _Array) -> _Array:
    return np.einsum("ij,ij->i", X, X)


@_jit
def _dot(a: _Array, b: _Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


# ---- Sampling, the same in both modules

_EVEN_SHARE = 0.25  # of a sample's room goes to all classes alike, so that a rare one stays
_LEAST_QUOTA = 4  # a class comes with this many rows or not at all, so that rows keep a partner
_PERCENTILE_ROWS = 1000


class _Sample(NamedTuple):
    """Some rows of X, sorted by class."""

    rows: _Array  # their numbers in X
    labels: _Array
    groups: _Array  # rows of one group are never each other's neighbours
    anchors: _Array  # places in `rows`


_Draw = Callable[..., _Sample]


class _Classes:
    """Rows grouped by class, to be sampled again and again."""

    def __init__(self, labels: _Array, groups: _Array | None = None) -> None:
        self.labels, self.groups = labels, groups
        keys = (key for key in (groups, labels) if key is not None)
        self.order = np.lexsort([k.astype(np.min_scalar_type(k.max(initial=0))) for k in keys])
        sizes = np.bincount(labels)
        self.sizes = sizes[sizes > 0]
        if groups is not None:  # a cell is one group's rows in one class
            self.cells = (labels * len(labels) + groups)[self.order]

    def draw(self, size: int, rng: np.random.Generator) -> _Sample:
        """Draw at most about `size` rows. With no groups, each row is its own."""
        if self.groups is None or len(self.order) <= size:
            rows = self.sample(size, rng)
        else:  # every class gets a row from a second group, however small that is
            rows = self.sample(size * _LEAST_QUOTA // (_LEAST_QUOTA + 1), rng)
            first = self.labels[rows[::_LEAST_QUOTA]] * len(self.order)  # of its class's cells
            low, high = np.searchsorted(self.cells, [first, first + len(self.order)])
            start, stop = _bounds(self.cells, first + self.groups[rows[::_LEAST_QUOTA]]).T
            beyond = rng.integers(np.maximum((high - low) - (stop - start), 1))
            rows = np.union1d(rows, self.order[low + (stop + beyond - low) % (high - low)])
            rows = rows[np.argsort(self.labels[rows], kind="stable")]
        groups = rows if self.groups is None else self.groups[rows]
        return _sample_of(rows, self.labels[rows], groups)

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


def _sample_of(rows: _Array, labels: _Array, groups: _Array) -> _Sample:
    """Take as anchors all the rows that have a classmate."""
    return _Sample(rows, labels, groups, np.flatnonzero(np.bincount(labels)[labels] > 1))


def _bounds(ordered: _Array, values: _Array) -> _Array:
    """Return where each of some whole values starts and stops in a sorted array."""
    return np.searchsorted(ordered, np.column_stack([values, values + 1]))


def _random_triplets(sample: _Sample, N: int, rng: np.random.Generator) -> _Array:
    """Draw N anchors, each with any other row of its class and any row outside it."""
    i, n = rng.choice(sample.anchors, N), len(sample.rows)
    low, high = _bounds(sample.labels, sample.labels[i]).T
    j = low + (i - low + rng.integers(1, high - low)) % (high - low)
    return np.column_stack([i, j, (low + rng.integers(high - low, n)) % n])


def _distance_percentiles(E: _Array, levels: tuple[int, int], rng: np.random.Generator) -> _Array:
    """Return percentiles of the distances among the rows of E, or among a sample of them."""
    E = _centred(E[rng.permutation(len(E))[:_PERCENTILE_ROWS]])
    return np.percentile(_pairwise(E, E)[np.triu_indices(len(E), 1)].clip(0), levels)


# ---- Small helpers, the same in both modules

_TIED = 1e-11  # eigenvalues that differ by less than this share of the largest


def _blocks(n: int, size: int) -> list[slice]:
    return [slice(start, start + max(size, 1)) for start in range(0, n, max(size, 1))]


def _floats(X: Any) -> _Array:
    """Return checked rows as C-ordered float64, which may be the caller's own array."""
    return np.ascontiguousarray(X, dtype=float)


def _some_rows(X: Any, most: int, rng: np.random.Generator) -> Any:
    return X if X.shape[0] <= most else X[rng.choice(X.shape[0], most, replace=False)]


def _cholesky(A: _Array) -> _Array:
    """Return L with ``L @ L.T == A``, or zeros unless A is positive definite."""
    try:
        return np.linalg.cholesky(A)
    except np.linalg.LinAlgError:
        return np.zeros_like(A)


def _factor(C: _Array, root: _Array) -> _Array:
    """Return some L, (rank, d), with ``L.T @ L`` the metric that `_check_metric` gave."""
    values, vectors = np.linalg.eigh(C)
    kept = values > 8 * len(C) * np.finfo(float).eps * values[-1]
    return (vectors[:, kept] * np.sqrt(values[kept])).T * root


def _leading_first(L: _Array, spread: _Array, root: _Array) -> tuple[_Array, _Array]:
    """Turn L's rows to the principal axes of `spread`, with fixed signs; also return its values."""
    values, vectors = np.linalg.eigh(spread.T @ spread)
    L = vectors[:, ::-1].T @ L  # a rotation keeps L.T @ L
    L *= np.sign(L[np.arange(len(L)), np.abs(L / root).argmax(axis=1)])[:, None]
    return L, values[::-1]


def _transform(X: Any, M: Any) -> _Array:
    """Return ``X @ components(M).T``, from the quicker Cholesky factor where that gives the same.

    It may not where X extends along an axis whose direction or sign only rounding decides.
    """
    data = _floats(_check_rows(X))
    C, root = _check_metric(M, "M", data.shape[1], definite=False)  # either way below tests that
    _check_names(M=_names(M), X=_names(X))
    L = _cholesky(C).T
    if L.diagonal().min() ** 2 > _SLACK:
        L *= root
        L, values = _leading_first(L, L.T, root)
        close = -np.diff(values, prepend=np.inf, append=0) < _TIED * values[0]
        unitless = L / root
        two_signs = np.isclose(unitless.max(axis=1), -unitless.min(axis=1), atol=0)
        E, unsure = data @ L.T, close[1:] | close[:-1] | two_signs
        if np.abs(E[:, unsure]).max(initial=0) <= _TIED * np.abs(E).max():
            return E
    return data @ components(M).T


def _reporter(verbose: bool, callback: _Callback) -> Callable[[int, Callable[[], Any], Any], bool]:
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
_NOT_FINITE = f", but must be finite (no NaN, no infinity, below {_MOST_VALUE:g})"
_MOST_COLUMNS = 12_000
_MOST_FRACTIONAL_CLASSES = 10  # more than this look like measurements
_LABEL_SETS = (
    "For several labels a row, give ldmlt.fit (in ldmlt.py) an (n, labels) matrix of 0 and 1, "
    "as scikit-learn's MultiLabelBinarizer makes of lists of tags"
)
_SLACK = 1e-6  # the error allowed in a caller's matrix, which may have passed through float32
_ROUNDING_ROW = 1e-11  # a row of M this much smaller than the largest may be only rounding


def _check_array(value: Any, name: str, ndim: int) -> _Array:
    """Return finite real numbers as an array, in their own dtype and uncopied if possible."""
    if sparse.issparse(value):
        raise TypeError(
            f"{name} is sparse, and must be dense here: pass {name}.toarray(). For wide data, "
            "ldmlt.py has ldmlt.fit_compressed, then distances or transform(..., reduced=True)"
        )
    dtypes = set(value.dtypes) if hasattr(value, "columns") and hasattr(value, "iloc") else set()
    mixed = len(dtypes) > 1 and all(dtype.kind in "biuf" for dtype in dtypes)  # would give objects
    try:
        array = value.to_numpy(float, na_value=np.nan) if mixed else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a {ndim}-D array of numbers: {error}") from None
    for at, item in enumerate(array[:1].ravel() if array.dtype == object and array.ndim else ()):
        if isinstance(item, np.ndarray | list | tuple) and np.ndim(item):
            seen = _cell(name, [0, at][: array.ndim], "a vector", _names(value))
            raise TypeError(f"{seen}: stack such a column into rows, with np.stack(column)")
    if array.ndim != ndim:
        hint = "; use reshape(1, -1) for one row, reshape(-1, 1) for one column" * (ndim == 2)
        raise ValueError(f"{name} must be {ndim}-D; got shape {array.shape}{hint}")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(_cell(name, np.argwhere(value.mask)[0], "masked") + _NOT_FINITE)
    if array.dtype.kind in "OSTU":
        array = _unbox(array, name, _names(value))
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}")
    if not -_MOST_VALUE < float(array.min(initial=0)) <= float(array.max(initial=0)) < _MOST_VALUE:
        place = np.argwhere(~(np.abs(array, dtype=float) < _MOST_VALUE))[0]
        raise ValueError(_cell(name, place, array[tuple(place)], _names(value)) + _NOT_FINITE)
    return array


def _unbox(array: _Array, name: str, columns: list[Any]) -> _Array:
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
        raise ValueError(_cell(name, place, item, columns) + _NOT_FINITE)
    seen = _cell(name, place, f"{item!r} ({type(item).__name__})", columns)
    raise TypeError(f"{name} must hold real numbers, not text or other values; {seen}")


def _spelling(item: Any) -> str | Decimal:
    """Return what a value says, whatever its type, case and spacing."""
    text = item.decode(errors="replace") if isinstance(item, bytes) else str(item)
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    try:
        return Decimal(text) if Decimal(text).is_finite() else text
    except ArithmeticError:
        return text


def _cell(name: str, place: Any, item: Any, columns: Sequence[Any] = ()) -> str:
    index = np.ravel(place).tolist()
    return f"{name}{index} is {item}" + (f", in column {columns[index[-1]]!r}" if columns else "")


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


def _names(table: Any) -> list[Any]:
    return list(getattr(table, "column_names", getattr(table, "columns", ())))


def _check_names(**tables: list[Any]) -> None:
    """Refuse tables whose column names differ, since they are read by position.

    A DataFrame's default numbers are no names, unless the other table has them in another order.
    """
    for (one, first), (other, second) in combinations(tables.items(), 2):
        unnamed = list(range(len(first))) in (first, second) and set(first) != set(second)
        for at, (a, b) in enumerate(zip(first, second, strict=False)):
            if a != b and not unnamed:
                raise ValueError(
                    f"column {at} is {b!r} in {other}, but {a!r} in {one}: "
                    "give both the same columns in the same order"
                )


def _check_table(X: Any, name: str = "X", least: int = 1) -> _Array:
    """Return rows that are narrow enough for a dense fit."""
    data = _check_rows(X, name, least)
    _check_width(data.shape[1])
    return data


def _check_width(d: int) -> None:
    if d > _MOST_COLUMNS:
        gibibytes = 12 * 8 * d * d / 2**30  # a fit's peak is twelve matrices of float64
        raise ValueError(
            f"a dense fit on {d:,} columns needs about {gibibytes:,.0f} GiB, and the limit is "
            f"{_MOST_COLUMNS:,} columns: use ldmlt.fit_compressed, in ldmlt.py"
        )


def _check_labels(y: Any, n: int, name: str = "y") -> _Array:
    """Return n labels, none of them missing."""
    try:
        labels = np.asarray(y)
    except ValueError:  # lists of differing lengths
        labels = np.asarray(y, dtype=object)
    if labels.dtype.kind in "US" and not isinstance(y, np.ndarray):
        labels = np.asarray(y, dtype=object)  # or a NaN among strings would become "nan"
    lists = labels.dtype == object and any(k.__hash__ is None for k in set(map(type, labels.flat)))
    if lists or labels.shape not in ((n,), (n, 1)):
        hint = f". {_LABEL_SETS}" * (name == "y" and (lists or labels.ndim != 1))
        seen = "lists or sets" if lists else f"shape {getattr(y, 'shape', labels.shape)}"
        raise ValueError(f"{name} must be 1-D with length {n}, one label a row; got {seen}{hint}")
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
            f"y must hold classes, but most rows are each their own class ({names[:3].tolist()}, "
            "...), as with an id or a regression target (use ldmlt.fit_regression, in ldmlt.py)"
        )
    _warn_of_odd_labels(names)
    return labels


def _check_groups(groups: Any, labels: _Array, strategy: str) -> _Array | None:
    """Return group codes, if there are groups."""
    if groups is None:
        return None
    _require(strategy == "nearest", "strategy", "'nearest' if there are groups", strategy)
    codes, names = _encode(_check_labels(groups, len(labels), "groups"))
    one_of_class = np.empty(labels.max() + 1, int)
    one_of_class[labels] = codes
    if (one_of_class[labels] == codes).all():
        cause = "groups holds only one group" if len(names) == 1 else "no class lies in two groups"
        raise ValueError(f"{cause}, but a row's similar neighbours must come from other groups")
    return codes


def _are_measurements(labels: _Array, names: _Array) -> bool:
    """Tell whether labels are many fractions, of which most rows have their own."""
    many = len(names) > 2 * _MOST_FRACTIONAL_CLASSES and names.dtype.kind == "f"
    return bool(many and (names % 1).any() and 2 * np.sum(np.bincount(labels) == 1) > len(labels))


def _warn_of_odd_labels(names: _Array) -> bool:
    """Warn, once, of class names that may be a mistake; tell whether there were any."""
    doubt = ""
    spelled: dict[Any, str] = {}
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
        doubt += "for a regression target use ldmlt.fit_regression, in ldmlt.py"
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
    _require(matrix.shape == (d, d), f"{name}'s shape", f"{(d, d)}, for {d} columns", matrix.shape)
    root = np.sqrt(np.abs(matrix.diagonal()))
    root[root == 0] = 1.0
    C = matrix / root / root[:, None]
    if np.abs(C - C.T).max() > _SLACK:
        i, j = np.argwhere(np.abs(C - C.T) > _SLACK)[0]
        fault = f"symmetric; [{i}, {j}] is {matrix[i, j]} and [{j}, {i}] is {matrix[j, i]}"
    elif definite and not _cholesky(C + _SLACK * np.sqrt(d) * np.eye(d)).any():
        lowest = np.linalg.eigvalsh(C)[0]
        fault = f"positive semidefinite; at a unit diagonal it has the eigenvalue {lowest:.3g}"
    else:
        return (C + C.T) / 2, root
    # A pseudo-inverse leaves rows of rounding noise, which the scaling has blown up.
    sizes = np.maximum(np.abs(matrix).max(axis=0), np.abs(matrix).max(axis=1))
    real = sizes > _ROUNDING_ROW * sizes.max()
    if sizes[~real].any():
        return _check_metric(matrix * np.outer(real, real), name, d)
    raise ValueError(f"{name} must be {fault}")


def _check_basis(basis: Any, name: str, d: int) -> _Array:
    """Return a copy of (d, l) orthonormal columns."""
    U = np.array(_check_array(basis, name, 2), dtype=float, order="C")
    _require(d == len(U) >= U.shape[1] >= 1, name, f"({d}, l), with l from 1 to {d}", U.shape)
    if (error := np.abs(U.T @ U - np.eye(U.shape[1])).max()) > 10 * _SLACK:
        raise ValueError(f"{name} must have orthonormal columns; U'U is {error:.3g} away from I")
    return U


def _require(holds: Any, name: str, allowed: str, value: Any) -> Any:
    """Return an option's value, or say what it must be."""
    if not holds:
        raise ValueError(f"{name} must be {allowed}; got {value!r}")
    return value


def _check_number(value: Any, name: str, low: float = -np.inf, high: float = np.inf) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    holds = is_number and low < float(value) < high
    return float(_require(holds, name, f"a number in the open range ({low}, {high})", value))


def _check_optional(value: Any, name: str) -> float | None:
    return _require(value is None or _check_number(value, name) >= 0, name, "at least 0", value)


def _check_count(value: Any, name: str, most: float = np.inf) -> int:
    holds = isinstance(value, int | np.integer) and value is not True and 1 <= value <= most
    allowed = "of at least 1" if most == np.inf else f"from 1 to {most}"
    return int(_require(holds, name, f"an integer {allowed}", value))


def _check_choice(value: Any, name: str, *allowed: str) -> str:
    holds = isinstance(value, str) and value in allowed
    return _require(holds, name, f"one of {', '.join(map(repr, allowed))}", value)


def _check_jobs(n_jobs: Any) -> int:
    """Return a thread count: None is 1, -1 is every core, and -2 all but one."""
    holds = n_jobs is None or (isinstance(n_jobs, int | np.integer) and n_jobs != 0)
    n_jobs = _require(holds, "n_jobs", "None or an integer other than 0", n_jobs) or 1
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


class _Plan:
    """A public function's checked options."""

    def __init__(
        self,
        method: tuple[str, str, Any, int | None],
        gamma: float,
        rank: int | None,
        max_iter: int,
        tol: float | None,
        n_jobs: int | None,
        random_state: _Seed,
        verbose: bool,
        callback: _Callback,
    ) -> None:
        solver, loss, regularizer, block_size = method
        self.online = _check_choice(solver, "solver", "batch", "online") == "online"
        self.hinge = _check_choice(loss, "loss", "squared_hinge", "hinge") == "hinge"
        self.regularizer = _check_regularizer(regularizer)
        if self.online and (self.hinge or self.regularizer is not _frobenius):
            raise ValueError(
                "solver='online' has only loss='squared_hinge' with regularizer='frobenius'; "
                f"use solver='batch' for loss={loss!r} with regularizer={regularizer!r}"
            )
        holds = block_size is None or (self.online and _check_count(block_size, "block_size") > 1)
        self.block_size = _require(
            holds, "block_size", "2 or more, with solver='online'", block_size
        )
        self.gamma, self.tol = _check_number(gamma, "gamma", 0), _check_optional(tol, "tol")
        self.rank = None if rank is None else _check_count(rank, "rank")
        self.max_iter, self.n_jobs = _check_count(max_iter, "max_iter"), _check_jobs(n_jobs)
        self.rng, self.report = _check_seed(random_state), _reporter(verbose, callback)


def _check_regularizer(function: Any) -> _Regularizer:
    """Look a regulariser up, or wrap a caller's so that a wrong answer gets a clear error."""
    if not callable(function):
        name = "regularizer (unless it is a function)"
        return _REGULARIZERS[_check_choice(function, name, *_REGULARIZERS)]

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
        b = np.where(similar, b[0], b[1])
    if len(b) != len(similar):
        raise ValueError(f"targets must be (s, d) or have length {len(similar)}; got {len(b)}")
    for row in np.flatnonzero(b < 0)[:1]:
        raise ValueError(f"targets must be distances of at least 0; pair {row} has {b[row]}")
    return b
