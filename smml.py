"""SMML: learn a Mahalanobis metric from pairs by optimising on the Stiefel manifold.

    A. Shukla and S. Anand, "Distance Metric Learning by Optimization on the Stiefel
    Manifold", DIFF-CV workshop, BMVA Press, 2015. Numbers follow the authors' short
    version, whose section 5 adds the hinge problem (7).

Version 0.5.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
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
    (3)  min |w - w0|^2 + gamma |xi - b|^2             each pair meets a slack xi: `_objective`
    (4)  one pair's step on w and xi                   `_kkt_step`
    (5)  one pair's problem in U                       `_pair_gradient`
    (6)  a step for (5) on a block H of U's rows       `_rotate`
    (7)  min sum(max(0, r)) + alpha |w - w0|^2         the hinge problem: `_Problem`

The file has four parts. The default `fit` is `_fit_nearest`, at the top of part 3.

    1. The public functions.
    2. The paper: sections 2 to 4, on plain arrays. It can be read, or copied, alone.
    3. Beyond the paper: the default pairs, the batch solver for (3) and (7), and given pairs.
    4. Plumbing: coordinates, neighbours, sampling and input checks.

Symbols
    Z      (m, d) the pairs' differences     M      U diag(w) U', the metric
    U      (d, p) orthonormal columns        w      (p,) its eigenvalues, at least 0
    b      a pair's target distance          s      +1 if similar, -1 if not
    r      s (z'Mz - b), the violation       gamma  the weight of the violations
    Y      Z @ U, so z'Mz is Y**2 @ w        R      the regulariser, a function of w
    lambda a pair's multiplier               xi     its slack, the target that it does meet
    G      a gradient in U                   A      G U' - U G', which is skew
    tau    the size of a step on U           k      the rows of U in a block
    L      a factor: M is L'L                E      rows in which the metric is Euclidean

    `rows` are row numbers of X, and `scale` is what its columns are divided by. A `block` is
    the paper's K, some rows of U. A `piece` is a slice that bounds the time or memory of one call.

Departures from the paper
    1. With the paper's y, the sign in (4), (5) and (7) rewards violations; s is -y.
    2. After each epoch, w is summed anew from the multipliers, and takes steps (4) alone.
    3. A pair's step turns U by a bounded angle, and tau grows or shrinks after each epoch.
    4. The paper gives no algorithm for (7). The batch solver is this module's own.
    5. M0 enters as a change of coordinates, after which w0 is 1.
    6. The default pairs, targets and start are not the paper's. `PAPER` is.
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
from itertools import combinations
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.5.0"
__all__ = ["PAPER", "cayley", "components", "fit", "fit_pairs", "solve", "transform"]

_Array = NDArray[Any]
_Seed = int | np.random.Generator | None
_Callback = Callable[["_Progress"], object] | None
_Distances = Callable[[Any], tuple[_Array, _Array]]  # gives some rows' distances, and their noise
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
    options: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"reassoc", "contract"},  # sums may vectorise; NaN stays NaN
    }
    is_registered = getattr(sys.modules.get(__name__), "__dict__", None) is globals()
    if is_registered and os.path.isfile(function.__code__.co_filename):
        function.__qualname__ = f"{__name__}.{function.__qualname__}"
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # nowhere to write
            pass
    return numba.njit(**options)(function)


# ======== 1. The public functions ==========================================================

# ---- The friendly ones, whose defaults need no tuning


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
        As in `solve`. The pairs are only a sample, so the default is a loose 0.1, with no warning
        if `max_iter` comes first. With "random" it is 0.01.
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
        Directions that it ignores stay ignored; a full-rank "logdet" fit drops no more.
    standardize : bool
        Take as M0 a rescaling of the columns, which makes the result free of their
        units, rather than the Euclidean distance. "nearest" then also weighs each column
        by how clearly it parts the classes.
    n_jobs : int, optional
        Threads for the neighbour search and for blocks; -1 is every core. It changes
        no result, except by rounding where blocks go to threads.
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
        Symmetric and positive semidefinite, in the units of X. Above 384 columns, or with fewer
        rows than columns, "nearest" learns in at most 384 leading directions, and outside them
        only weighs the columns. With an `init` it learns in all directions.
    """
    data = _check_table(X)
    _check_choice(strategy, "strategy", "nearest", "random")
    labels = _check_classes(y, len(data))
    classes = _Classes(labels, _check_groups(groups, len(data), strategy, strategy == "nearest"))
    _check_spread(labels, classes.groups)
    if gamma is not None:
        _check_number(gamma, "gamma", 0)
    if strategy == "random" and tol is None:
        tol = _PAPER_TOL
    method = _check_method(solver, loss, regularizer, block_size)
    plan = _Plan(method, rank, max_iter, tol, n_jobs, random_state, verbose, callback)
    fit_by_strategy = _fit_random if strategy == "random" else _fit_nearest
    M = fit_by_strategy(data, classes, init, standardize, gamma, plan)
    _warn_if_zero(M)
    return M


def fit_pairs(
    X: ArrayLike,
    pairs: ArrayLike,
    labels: ArrayLike,
    *,
    targets: ArrayLike | None = None,
    rank: int | None = None,
    solver: str = "batch",
    loss: str = "squared_hinge",
    regularizer: str | _Regularizer | None = None,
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
    targets : (m,) array_like or tuple (near, far), optional
        The squared distances under M that similar pairs should stay below and
        dissimilar ones above. By default they are 0.4 and 1.4 times each pair's own distance
        under M0. A standardized M0 is scaled to suit targets that you give.
    regularizer : {"frobenius", "logdet", "trace"} or callable, optional
        As in `solve`. The default is "logdet", which lets a faint direction grow as far as
        the pairs ask; with the online solver it is "frobenius".
    gamma : float, optional
        As in `fit`. By default it grows with the number of pairs for each column, since few
        pairs can all be met by a metric that is wrong on new ones. It is small if one kind of
        pair is rare, or if the dissimilar ones look mined. It falls as far as 0 if similar rows
        lie farther apart than random ones, since such pairs would do harm.
    init : (d, d) array_like, optional
        As in `fit`. By default M0 is a closed form, which stresses the directions in which
        similar rows differ less than random ones.

    The rest is as in `fit`.
    """
    _refuse_sparse(X)
    data = _check_table(X)
    given = _check_indices(pairs, "pairs", 2, len(data))
    similar = _check_similar(labels, "labels", len(given))
    b = None if targets is None else _check_targets(targets, similar)
    if regularizer is None:
        regularizer = "frobenius" if solver == "online" else "logdet"
    if gamma is not None:
        _check_number(gamma, "gamma", 0)
    method = _check_method(solver, loss, regularizer, block_size)
    tol = _check_number(tol, "tol")
    plan = _Plan(method, rank, max_iter, tol, n_jobs, random_state, verbose, callback)
    M = _fit_given(data, given, similar, b, init, standardize, gamma, plan)
    _warn_if_zero(M)
    return M


def components(
    M: ArrayLike, n_components: int | None = None, *, X: ArrayLike | None = None
) -> _Array:
    """Factor a metric as ``L.T @ L``, and return L, (k, d), with its most important row first.

    k is `n_components`, and rows beyond the rank of M are zero. By default k is that rank,
    judged after scaling M to a unit diagonal. M's eigenvalues order the rows. With X, how far
    X spreads along them does, which is free of the columns' units and what a plot wants.
    """
    data = None if X is None else _floats(_check_rows(X))
    C, norms = _check_metric(M, "M", None if data is None else data.shape[1])
    _check_names(M=_names(M), X=_names(X))
    L = _components(C, norms, data)
    if n_components is None:
        return L
    k = _check_count(n_components, "n_components", len(C))
    zero_rows = np.zeros((max(k - len(L), 0), len(C)))
    return np.vstack([L[:k], zero_rows])


def transform(X: ArrayLike, M: ArrayLike) -> _Array:
    """Map rows to where Euclidean distance is the distance under M: ``X @ components(M).T``."""
    data = _floats(_check_rows(X))
    C, norms = _check_metric(M, "M", data.shape[1])
    _check_names(M=_names(M), X=_names(X))
    return data @ _components(C, norms).T


# ---- The literal ones: each checks its input, and adds nothing to the equations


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
    tol: float | None = None,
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
    targets : (m,) array_like or tuple (near, far)
        b: the distance that a similar pair should stay below, or a dissimilar one above.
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
    tol : float, optional
        Stop once the objective has moved by less than this share in 3 rounds (10 online). By
        default it is 0.00001, and 0.003 online.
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
    is_similar = _check_similar(similar, "similar", m)
    b = _check_targets(targets, is_similar)
    method = _check_method(solver, loss, regularizer, block_size)
    if tol is None:
        tol = _ONLINE_TOL if method.is_online else _BATCH_TOL
    plan = _Plan(method, rank, max_iter, tol, n_jobs, random_state, verbose, callback)
    p = min(plan.rank or d, d)
    _check_width(p)

    s = np.where(is_similar, 1.0, -1.0)
    problem = _Problem(differences, s, b, _check_number(gamma, "gamma", 0), method, tol)
    U, w = _start(problem, p, plan.rng)
    U, w = _minimize(problem, U, w, plan, _Rounds(plan, _largest_first))
    return _largest_first(U, w)


# ======== 2. The paper =====================================================================

# This part takes arrays and numbers. Of the rest of the file it needs only `_jit` and the small
# helpers at the top of part 4.

# ---- The Cayley step (section 2)


def _cayley(U: _Array, G: _Array, tau: float) -> _Array:
    """Equation (1): move U a step tau against the gradient G."""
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


# ---- The problem (section 3.2)


def _objective(distances: _Array, w: _Array, s: _Array, b: _Array, gamma: float) -> float:
    """Equation (3), with w0 = 1 and each slack xi as near its target b as its constraint allows."""
    violations = np.maximum(s * (distances - b), 0)
    return float(np.sum((w - 1) ** 2) + gamma * np.sum(violations**2))


# ---- The algorithm (section 3.3)

_ONLINE_WINDOW = 10  # epochs over which the objective must have settled; fewer agree by chance
_SWEEPS = 3  # of equation (4) alone between epochs; more cost time, and gain nothing
_FIRST_TAU = 2.0  # times the safe one: large steps find the axes, and small ones then settle them
_FASTER = 1.02  # what tau is multiplied by after an epoch that helped
_SLOWER = 0.93  # and after one that did not; a quicker fall freezes U short of the optimum
_PIECE_WORK = 2**22  # entries of U that a kernel may visit before Ctrl-C must be heard
_THREAD_WORK = 2**21  # entries of U from which blocks go to threads; they break even at half this

_Watch = Callable[[_Array, _Array, float], bool]  # is shown U, w and the objective; True stops


def _algorithm_1(
    Z: _Array,
    s: _Array,
    b: _Array,
    U: _Array,
    *,
    gamma: float,
    k: int,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    n_jobs: int = 1,
    watch: _Watch | None = None,
) -> tuple[_Array, _Array]:
    """The algorithm of section 3.3, in blocks of k rows of U; return the best U and w.

    The paper starts from a random U, which `_fit_random` draws. An epoch takes steps (4) and (5)
    for every pair. Inside this loop w is not clipped: an entry below 0 counts as 0, and stays so
    until the steps have made up the rest.
    """
    lambdas = np.zeros(len(Z))
    w, objective = _fixed_u_steps(Z, s, b, U, lambdas, gamma, rng)
    tau = _FIRST_TAU * _safe_tau(Z, U, w, gamma)
    history = [objective]
    best = U, w.clip(0)
    for _ in range(max_iter):
        U = _epoch(Z, s, b, U, w, lambdas, gamma, tau, k, rng, n_jobs)
        w, objective = _fixed_u_steps(Z, s, b, U, lambdas, gamma, rng)

        tau *= _FASTER if objective < history[-1] else _SLOWER
        if objective < min(history):
            best = U, w.clip(0)
        history.append(objective)
        if watch and watch(*best, min(history)):
            break
        if _has_settled(history, _ONLINE_WINDOW, tol):
            break
    return best


def _has_settled(history: list[float], window: int, tol: float) -> bool:
    """Tell whether the objective has moved by at most the share `tol` in the last rounds."""
    recent = history[-window - 1 :]
    return len(history) > window and max(recent) - min(recent) <= tol * abs(history[-1])


def _safe_tau(Z: _Array, U: _Array, w: _Array, gamma: float) -> float:
    """Return 1 over a typical pair's curvature. Turning U changes z'Mz at a rate of |z| |Mz|."""
    w = w.clip(0)
    squared_rates = _squared_norms(Z) * _squared_norms(Z @ U * w)
    return 1 / (8 * gamma * squared_rates.mean() + 4 * w.max() ** 2 + _NEGLIGIBLE)


def _fixed_u_steps(
    Z: _Array,
    s: _Array,
    b: _Array,
    U: _Array,
    lambdas: _Array,
    gamma: float,
    rng: np.random.Generator,
) -> tuple[_Array, float]:
    """Take steps (4) alone, which change `lambdas`; return w and the objective.

    Each pair's share in w went stale as U turned, so w is first summed anew.
    """
    Y = Z @ U
    squares = Y * Y
    w = 1 - (lambdas * s) @ squares / 2  # the KKT condition of (4)
    for _ in range(_SWEEPS):
        _sweep(w, Y, s, b, lambdas, gamma, rng.permutation(len(Z)))
    return w, _objective(squares @ w.clip(0), w.clip(0), s, b, gamma)


@_jit
def _sweep(
    w: _Array, Y: _Array, s: _Array, b: _Array, lambdas: _Array, gamma: float, order: _Array
) -> None:
    for t in order:
        lambdas[t] = _kkt_step(w, Y[t], s[t], b[t], lambdas[t], gamma)


def _epoch(
    Z: _Array,
    s: _Array,
    b: _Array,
    U: _Array,
    w: _Array,
    lambdas: _Array,
    gamma: float,
    tau: float,
    k: int,
    rng: np.random.Generator,
    n_jobs: int,
) -> _Array:
    """Visit every pair once, in random order; change w and `lambdas`, and return the new U."""
    d = len(U)
    U = np.array(U, order="C")
    pair_steps = _pair_steps
    if k < d and n_jobs > 1 and U.size >= _THREAD_WORK:
        pair_steps = partial(_pair_steps_on_threads, threads=n_jobs)

    order = rng.permutation(len(Z))
    for piece in _pieces(len(Z), _PIECE_WORK // U.size):
        pairs = order[piece]
        shuffles = np.tile(np.arange(d), (len(pairs), 1))  # an order of U's rows for each pair
        if k < d:  # it is cut into blocks; each keeps its H'H, so fixed ones would stall
            shuffles = rng.permuted(shuffles, axis=1)
        pair_steps(U, w, Z, s, b, lambdas, pairs, shuffles, k, gamma, tau)
    return _orthonormal(U)


@_jit
def _pair_steps(
    U: _Array,
    w: _Array,
    Z: _Array,
    s: _Array,
    b: _Array,
    lambdas: _Array,
    pairs: _Array,
    shuffles: _Array,
    k: int,
    gamma: float,
    tau: float,
) -> None:
    """Alternate between w and U, a pair at a time and in place."""
    for number, t in enumerate(pairs):
        Uz = _project(U, Z[t])
        lambdas[t] = _kkt_step(w, Uz, s[t], b[t], lambdas[t], gamma)  # equation (4)
        if lambdas[t] > 0:
            g = _pair_gradient(w, Uz, s[t], lambdas[t])  # of equation (5)
            for start in range(0, len(U), k):  # with k = d, the one block is all of U
                K = shuffles[number, start : start + k]
                _rotate(U, K, Z[t], g, tau)  # equations (6) and (1)


@_jit
def _project(U: _Array, z: _Array) -> _Array:
    """Return U'z."""
    Uz = np.zeros(U.shape[1])
    for i in range(len(z)):
        for j in range(len(Uz)):
            Uz[j] += z[i] * U[i, j]
    return Uz


@_jit
def _kkt_step(w: _Array, Uz: _Array, s: float, b: float, lam: float, gamma: float) -> float:
    """Equation (4): move one pair's lambda, and with it w, in place, and xi; return lambda.

    The KKT conditions are ``xi = b + s lambda / (2 gamma)`` and ``w = w0 - sum(lambda s
    (U'z)^2) / 2``. Lambda moves until z'Mz meets xi, but stays at least 0. A w below 0 counts as 0.
    """
    distance = 0.0
    stiffness = 0.0
    for j in range(len(w)):
        distance += max(w[j], 0.0) * Uz[j] ** 2
        stiffness += Uz[j] ** 4
    xi = b + s * lam / (2 * gamma)
    change = max(2 * s * (distance - xi) / (stiffness + 1 / gamma), -lam)
    for j in range(len(w)):
        w[j] -= change * s * Uz[j] ** 2 / 2
    return lam + change


@_jit
def _pair_gradient(w: _Array, Uz: _Array, s: float, lam: float) -> _Array:
    """Equation (5) minimises ``lambda s (z'U Diag(w) U'z - xi)`` over U.

    Its gradient is ``G = z g'``, with ``g = 2 lambda s Diag(w) U'z``. Return g.
    """
    g = np.empty(len(w))
    for j in range(len(w)):
        g[j] = 2 * lam * s * max(w[j], 0.0) * Uz[j]
    return g


@_jit
def _rotate(U: _Array, K: _Array, z: _Array, g: _Array, tau: float) -> None:
    """Equation (6): step on H, the rows K of U, against the gradient ``G = z g'``.

    (6) writes ``H = V P^(1/2) [I R]``, and moves only V, by (1). Written for H, that is

        H_new = (I + tau/2 A)^-1 (I - tau/2 A) H,     A = G H' - H G' = z v' - v z',     v = H g,

    with z and G cut to the rows K. So ``H_new = H - tau A C``, where C lies midway between H and
    H_new, and solves ``(I + tau/2 A) C = H``.
    """
    p = len(g)
    v = np.empty(len(U))
    zH = np.zeros(p)
    vH = np.zeros(p)
    zz = 0.0
    zv = 0.0
    vv = 0.0
    for i in K:
        v[i] = _dot(U[i], g)
        zz += z[i] * z[i]
        zv += z[i] * v[i]
        vv += v[i] * v[i]
        for j in range(p):
            zH[j] += z[i] * U[i, j]
            vH[j] += v[i] * U[i, j]
    tau /= max(tau * np.sqrt(zz * vv), 1.0)  # bounds the angle, and the rounding error

    # A C needs only z'C and v'C. Multiplying C's equation by z' and by v' gives a 2 x 2 system.
    h = tau / 2
    zC = np.empty(p)
    vC = np.empty(p)
    determinant = 1 + h * h * (zz * vv - zv * zv)
    for j in range(p):
        zC[j] = ((1 + h * zv) * zH[j] - h * zz * vH[j]) / determinant
        vC[j] = ((1 - h * zv) * vH[j] + h * vv * zH[j]) / determinant
    for i in K:
        for j in range(p):
            U[i, j] -= tau * (z[i] * vC[j] - v[i] * zC[j])  # H - tau A C


def _pair_steps_on_threads(
    U: _Array,
    w: _Array,
    Z: _Array,
    s: _Array,
    b: _Array,
    lambdas: _Array,
    pairs: _Array,
    shuffles: _Array,
    k: int,
    gamma: float,
    tau: float,
    threads: int,
) -> None:
    """Do as `_pair_steps`, but share each pair's disjoint blocks among threads."""
    with ThreadPoolExecutor(threads) as pool:
        for number, t in enumerate(pairs):
            Uz = _project(U, Z[t])
            lambdas[t] = _kkt_step(w, Uz, s[t], b[t], lambdas[t], gamma)
            if lambdas[t] > 0:
                g = _pair_gradient(w, Uz, s[t], lambdas[t])
                blocks = [shuffles[number, start : start + k] for start in range(0, len(U), k)]
                shares = [blocks[thread::threads] for thread in range(threads)]
                list(pool.map(partial(_rotate_blocks, U, Z[t], g, tau), shares))


def _rotate_blocks(U: _Array, z: _Array, g: _Array, tau: float, blocks: list[_Array]) -> None:
    for K in blocks:
        _rotate(U, K, z, g, tau)


# ---- The experiments' pairs (section 4)

_PAPER_PAIRS = 900  # table 1
_TARGET_PERCENTILES = (1, 99)  # of all distances; the targets of the two kinds of pair


def _random_pairs(X: _Array, y: _Array, rng: np.random.Generator) -> tuple[_Array, _Array, _Array]:
    """Draw pairs, half of each kind, from rows that are sorted by class; return Z, s and b."""
    anchors, classmates, others = _random_triplets(y, _PAPER_PAIRS, rng).T
    similar = np.arange(_PAPER_PAIRS) % 2 == 0
    Z = X[anchors] - X[np.where(similar, classmates, others)]
    near_target, far_target = _distance_percentiles(X, _TARGET_PERCENTILES, rng)
    return Z, np.where(similar, 1.0, -1.0), np.where(similar, near_target, far_target)


# ======== 3. Beyond the paper ==============================================================

# ---- The default fit: strategy="nearest"

# One set of constants serves all data; docs/benchmarks.md says what they were chosen on.
_NEAREST_GAMMA = 70_000.0  # over d^1.5, as more columns fit noise more easily
_SAMPLE_ROWS = 1792  # among which neighbours are sought: the more, the nearer they are
_ANCHORS = 1024  # those of them that make pairs, which set the solver's cost
_PICKS = 6  # times that pairs are picked; five lose on embeddings
_PAIRS = 2  # of each kind for an anchor: its nearest, which decide a vote
_NEAREST_TOL = 0.1  # the pairs are only a sample, so an exact solution gains nothing
_GAP = 0.6  # targets lie this share from an anchor's radius, so that most pairs teach
_EVENNESS = 0.7  # how far an anchor's unit follows its radius; see `_nearest_pairs`
_COLUMN_RATE = 0.035  # see `_weigh_columns`; more would raise categories that mean nothing
_LEAST_PICKING_RANK = 32  # neighbours in fewer directions mislead


class _Pairs(NamedTuple):
    Z: _Array
    s: _Array
    b: _Array


def _fit_nearest(
    X: _Array, classes: _Classes, init: Any, standardize: bool, gamma: float | None, plan: _Plan
) -> _Array:
    """Add near pairs under the current metric, make one round, and again; then solve.

    Earlier pairs are kept, so that the rows which one round pushed apart do not return.
    A low rank is imposed only on the last pick: neighbours in a poor subspace would mislead.
    """
    d = X.shape[1]
    gamma = gamma or _NEAREST_GAMMA / d**1.5
    frame = _weighed_frame(X, classes, init, standardize, gamma, plan)

    # These rows make no pairs. They tell the data's rank, and which directions `_cut` keeps.
    E = frame.coordinates(_centred(X[_draw(classes, plan.rng).rows]))
    p = _lowered_rank(plan, Z=E - E[0])  # these span every difference of two rows
    picking_rank = min(max(2 * p, _LEAST_PICKING_RANK), E.shape[1])
    watch = _Rounds(plan, lambda U, w: frame.metric(*_cut(U, w, E, p)))

    picks = [_nearest_pairs(X, _draw(classes, plan.rng), frame, None, plan.n_jobs)]
    problem = _per_pair(*_joined(picks), gamma * d, plan)
    U, w = _start(problem, picking_rank, plan.rng)
    for _ in range(1, _PICKS):
        U, w = _minimize(problem, U, w, plan, watch, rounds=1)
        if watch.is_over:
            return watch.result(U, w)
        factor = U * np.sqrt(w) if w.any() else None
        picks.append(_nearest_pairs(X, _draw(classes, plan.rng), frame, factor, plan.n_jobs))
        problem = _per_pair(*_joined(picks), gamma * d, plan)
    U, w = _cut(U, w, E, p)
    U, w = _minimize(problem, U, w, plan, watch)
    return watch.result(U, w)


def _weighed_frame(
    X: _Array, classes: _Classes, init: Any, standardize: bool, gamma: float, plan: _Plan
) -> _Frame:
    """Choose M0: `init`, or else the columns' scale, weighed by how they part the classes."""
    frame = _usual_frame(X, init, standardize, plan.rng)
    if init is not None:
        return frame
    scale = frame.scale
    if standardize:
        rate = _COLUMN_RATE * min(gamma, 1)  # as gamma vanishes, labels must not count
        for _ in range(_COLUMN_TESTS):
            scale = _weigh_columns(X, [_draw(classes, plan.rng)], scale, rate, plan.n_jobs)

    directions = _direction_count(X, max(_MOST_DIRECTIONS, plan.rank or 0))
    if directions is None:
        return _Frame(scale)
    sample = classes.draw(_ENOUGH_ROWS, plan.rng)
    span = _parting_basis(_standardized(X[sample.rows], scale), sample.labels, directions, plan.rng)
    return _narrowed_frame(scale, span, np.eye(span.shape[1]), has_outside=plan.rank is None)


def _draw(classes: _Classes, rng: np.random.Generator) -> _Sample:
    """Draw a sample, and keep only some of its anchors."""
    sample = classes.draw(_SAMPLE_ROWS, rng)
    kept = _Classes(sample.labels[sample.anchors]).draw_rows(_ANCHORS, rng)
    return sample._replace(anchors=sample.anchors[kept])


def _nearest_pairs(
    X: _Array, sample: _Sample, frame: _Frame, factor: _Array | None, n_jobs: int
) -> _Pairs:
    """Pair anchors with their nearest rows of both kinds, under M0 or the metric so far.

    An anchor's radius lies midway between its last similar and its first dissimilar partner.
    """
    framed = frame.coordinates(_centred(X[sample.rows]))
    framed /= _largest_size(framed)
    E = framed if factor is None else framed @ factor
    _, neighbours = _search(E, sample, n_jobs)
    neighbours = neighbours.with_both_kinds()
    anchors = neighbours.anchors
    near = neighbours.near
    P, Q = np.where(neighbours.found, neighbours.distances, 0)
    radius = (P[:_PAIRS].max(axis=0) + Q[0]) / 2

    # An anchor whose classmates all lie beyond its dissimilar rows may have a wrong label.
    is_trusted = P[0] <= Q.max(axis=0)
    if not is_trusted.any():  # one pair that any metric meets
        return _Pairs(np.zeros((1, framed.shape[1]), np.float32), np.ones(1), np.ones(1))
    # One with a wild radius may hold a code such as -9999.
    is_trusted &= radius <= _WILD**2 * np.median(radius[is_trusted])

    # Each anchor's distances get a unit of their own, or far anchors would rule the squared
    # loss. Adding the median keeps anchors in crowded places from ruling it instead.
    unit = _EVENNESS * radius + np.median(radius[is_trusted])
    unit *= np.mean(radius / unit, where=is_trusted)  # the radii now average 1 in their units

    kind, nth, a = np.nonzero(neighbours.found[:, :_PAIRS] & is_trusted)  # one entry a pair
    first = framed[anchors[a]]
    second = framed[near[kind, nth, a]]
    Z = first - second
    Z /= np.sqrt(unit[a, None])
    s = np.where(kind == _SIMILAR, 1.0, -1.0)
    b = (1 - _GAP * s) * (radius / unit)[a]
    return _Pairs(Z.astype(np.float32), s, b)


def _joined(picks: list[_Pairs]) -> _Pairs:
    return _Pairs(*map(np.concatenate, zip(*picks, strict=True)))


def _cut(U: _Array, w: _Array, E: _Array, p: int) -> tuple[_Array, _Array]:
    """Keep the p directions along which the rows E spread most under the metric."""
    if len(w) == p:
        return U, w
    factor = U * np.sqrt(w)
    _, axes = np.linalg.eigh(np.cov(E @ factor, rowvar=False))
    U, singular_values, _ = np.linalg.svd(factor @ axes[:, -p:], full_matrices=False)
    return U, singular_values**2


# ---- Problems (3) and (7), with any regulariser

_Z_PIECE = 2**19  # entries of Z that are worked on at a time; they stay in the cache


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
    the slack term is gamma times the squared violations. The hinge of (7) is rounded into a
    parabola over violations from 0 to `smoothing`. At 0 it is the true hinge, which has no
    curvature, so a solver must smooth it before it calls `violated`.
    """

    Z: _Array  # may be float32, which halves the time and the memory
    s: _Array
    b: _Array
    gamma: float
    method: _Method
    tol: float
    smoothing: float = 0.0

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
        if not self.method.is_hinge:
            loss = np.sum(r * r)  # equation (3)
        elif self.smoothing == 0:
            loss = np.sum(r)  # equation (7)
        else:
            inner = np.minimum(r, self.smoothing)
            loss = np.sum(r - inner + inner * inner / (2 * self.smoothing))
        return self.regularize(w)[0] + self.gamma * float(loss)

    def violated(self, distances: _Array) -> Iterator[tuple[_Array, _Array, _Array]]:
        """Yield the violated pairs in pieces, with the loss's slope and curvature in z'Mz."""
        violations = self.s * (distances - self.b)
        all_violators = np.flatnonzero(violations > 0)
        for piece in _pieces(len(all_violators), _Z_PIECE // self.Z.shape[1]):
            violators = all_violators[piece]
            r = violations[violators]
            if self.method.is_hinge:
                slope = np.minimum(r / self.smoothing, 1)
                curvature = (r < self.smoothing) / self.smoothing
            else:
                slope = 2 * r
                curvature = np.full(len(r), 2.0)
            yield violators, self.gamma * self.s[violators] * slope, self.gamma * curvature


class _State(NamedTuple):
    """A metric, with what it makes of the problem's pairs."""

    U: _Array
    w: _Array
    distances: _Array
    objective: float


# ---- The batch solver

_BATCH_WINDOW = 3  # rounds over which the objective must have settled; one may be a short step
_FIRST_SMOOTHING = 0.15  # as a share of a distance plus a target: wide enough for Newton
_NARROWING = 0.3  # of that smoothing; a sharper cut would lose the warm start
_SMOOTHING_TOLS = 30  # the smoothing may cost this many times tol,
_SMOOTHING_RANGE = (1e-9, 0.1)  # as a share of the objective within these
_START_DIRECTIONS = 64  # the fewest among which a low-rank start is chosen,
_START_CHOICES = 4  # and otherwise this many for each column of U
_START_PASSES = 2  # of the subspace iteration that finds them; they need not be exact
_ARMIJO = 1e-4  # the share of the promised decrease that a step must deliver, as is usual
_TRIES = 20  # of a line search, after which its step is a millionth
_TAU_GROWTH = 1.5  # a search on U starts at this many times the last step, so that tau recovers,
_LEAST_CUT = 0.1  # and each further try is at least this share of the one before
_DIFFERENCE = 1e-6  # the relative step that measures R's curvature, well above rounding
_DAMPING = 0.1  # bounds a Newton step where the objective is flat
_LEAST_GAP = 1e-3  # squared, between two w and as a share of their mean, when judging curvature
_LEAST_CURVATURE = 1e-9  # as a share of the mean one, so that no step divides by zero


def _batch(
    problem: _Problem, U: _Array, w: _Array, max_iter: int, watch: _Watch
) -> tuple[_Array, _Array]:
    """Alternate between U and w, on all pairs at once. Problem (3)'s objective never rises.

    The hinge is solved through ever narrower smoothings. A smoothed hinge lies below the
    true one, so the difference between the two bounds what further narrowing can gain.
    """
    smoothed = problem
    if problem.method.is_hinge:
        size = float(np.mean(problem.b + _product(problem.squares(U), w)))
        smoothed = problem._replace(smoothing=_FIRST_SMOOTHING * size + _NEGLIGIBLE)
    state = _w_step(smoothed, U, w)
    history = [state.objective]
    tau = 0.5
    for _ in range(max_iter):
        if _has_settled(history, _BATCH_WINDOW, problem.tol):  # but the smoothing is too wide
            smoothed = smoothed._replace(smoothing=_NARROWING * smoothed.smoothing)
            state = _w_step(smoothed, state.U, state.w)
            history = [state.objective]
        state = _align(smoothed, state)
        tau = min(_TAU_GROWTH * tau, 1)
        state, tau = _u_step(smoothed, state, tau)
        history.append(state.objective)

        objective = problem.objective(state.distances, state.w)
        allowed = np.clip(_SMOOTHING_TOLS * problem.tol, *_SMOOTHING_RANGE) * abs(objective)
        is_narrow = objective - state.objective <= allowed
        if watch(state.U, state.w, objective):
            break
        if is_narrow and _has_settled(history, _BATCH_WINDOW, problem.tol):
            break
    return state.U, state.w


def _start(problem: _Problem, p: int, rng: np.random.Generator) -> tuple[_Array, _Array]:
    """Start at w = 1, with U along the eigenvectors of the loss's gradient in M.

    At low rank they are sought among the differences' leading directions, which keeps
    d x d matrices out, and the p along which the loss falls fastest are taken.
    """
    Z = problem.Z
    d = Z.shape[1]
    count = min(max(_START_CHOICES * p, _START_DIRECTIONS), d)
    if count == d:
        basis = np.eye(d)
    else:
        basis = rng.standard_normal((d, count))
        for _ in range(_START_PASSES):
            basis = np.linalg.qr(_floats(Z.T @ _product(Z, basis)))[0]
    distances = problem.squares(basis).sum(axis=1) * p / count  # the mean over all rank-p starts
    barely_smoothed = problem._replace(smoothing=_NEGLIGIBLE)
    S = _loss_gradient(barely_smoothed, basis, distances)
    _, axes = np.linalg.eigh(S)
    return basis @ axes[:, :p], np.ones(p)


def _loss_gradient(problem: _Problem, basis: _Array, distances: _Array) -> _Array:
    """Return S, the loss's gradient in M, ``sum(slope z z')``, in the coordinates of a basis."""
    S = np.zeros((basis.shape[1], basis.shape[1]))
    for violators, slope, _ in problem.violated(distances):
        Y = _product(problem.Z[violators], basis)
        S += Y.T @ _weighted(Y, slope)
    return S


def _align(problem: _Problem, state: _State) -> _State:
    """Turn the columns whose w is 0 to the gradient's eigenvectors, leaving M as it is.

    U has no gradient among them, so a mix of them that would help could stay hidden.
    """
    U = state.U.copy()
    idle = state.w == 0
    if idle.sum() > 1:
        S = _loss_gradient(problem, U[:, idle], state.distances)
        U[:, idle] = U[:, idle] @ np.linalg.eigh(S)[1]
    return state._replace(U=U)


def _w_step(problem: _Problem, U: _Array, w: _Array) -> _State:
    """With U fixed, take a Newton step in w >= 0, halved until it meets Armijo's rule."""
    squares = problem.squares(U)
    state = _state_at(problem, U, squares, w)
    gradient, step = _newton_step(problem, squares, state)
    promise = -gradient @ step
    for share in 0.5 ** np.arange(_TRIES):
        trial = _state_at(problem, U, squares, np.maximum(w + share * step, 0))
        if trial.objective <= state.objective - _ARMIJO * share * promise:
            return trial
    return state


def _state_at(problem: _Problem, U: _Array, squares: _Array, w: _Array) -> _State:
    distances = _floats(_product(squares, w))
    return _State(U, w, distances, problem.objective(distances, w))


def _newton_step(problem: _Problem, squares: _Array, state: _State) -> tuple[_Array, _Array]:
    """Return the gradient in w, and the Newton step with those that would pass 0 held there."""
    w = state.w
    _, R_gradient = problem.regularize(w)
    gradient = R_gradient.copy()
    hessian = np.zeros((len(w), len(w)))
    for violators, slope, curvature in problem.violated(state.distances):
        own_squares = squares[violators]
        gradient += _product(own_squares.T, slope)
        curved = _weighted(own_squares, np.sqrt(curvature))
        hessian += curved.T @ curved

    nudge = _DIFFERENCE * (w + _DIFFERENCE)
    _, nudged_gradient = problem.regularize(w + nudge)
    R_curvature = np.abs(nudged_gradient - R_gradient) / nudge
    is_free = (w > 0) | (gradient < 0)
    reach = w + (w.mean() or 1.0)  # if all w are 0, they must still be able to leave it
    damping = _DAMPING * np.abs(gradient) * is_free / (reach + _NEGLIGIBLE)
    rounding = _rounding(squares) * hessian.diagonal()
    hessian += np.diag(R_curvature + damping + rounding + _NEGLIGIBLE)

    while True:  # each pass holds at least one more w at 0
        step = np.where(is_free, 0.0, -w)
        remaining = gradient + hessian @ step
        step[is_free] = np.linalg.solve(hessian[is_free][:, is_free], -remaining[is_free])
        passes_zero = w + step < 0
        if not passes_zero.any():
            break
        is_free &= ~passes_zero
    if gradient @ step >= 0:  # holding too many spoiled it; each w alone still descends
        step = np.maximum(-gradient / hessian.diagonal(), -w)
    return gradient, step


def _u_step(problem: _Problem, state: _State, tau: float) -> tuple[_State, float]:
    """Search along the Cayley curve (1) by Armijo's rule, with a step in w at each try.

    Returns the new state, and the tau that reached it.
    """
    U = state.U
    w = state.w
    d, p = U.shape
    gradient, curvature = _u_gradient(problem, state)
    move = gradient / curvature
    G = U @ move[:p] / 2  # (G U' - U G') U is then the move
    if p < d:
        G += move[p:]
    promise_per_tau = np.sum(gradient * move)
    for _ in range(_TRIES):
        promise = tau * promise_per_tau  # the decrease, to first order
        if promise <= _rounding(problem.Z) * abs(state.objective):
            break
        trial = _w_step(problem, _cayley(U, G, tau), w)
        rise = trial.objective - state.objective
        if rise <= -_ARMIJO * promise:
            return trial, tau
        tau *= max(_LEAST_CUT, promise / (2 * (rise + promise)))  # a parabola's low point
    return _w_step(problem, U, w), 1.0


def _u_gradient(problem: _Problem, state: _State) -> tuple[_Array, _Array]:
    """Return the gradient in U's moves, and an estimate of each move's curvature.

    A move is ``U @ Omega + N``. Omega, (p, p) and skew, turns columns into each other. N,
    (d, p), tilts them out of U's span. Both results stack Omega's part on N's, which is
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
    U = state.U
    w = state.w
    d, p = U.shape
    S = np.zeros((p, p))
    stiffness = np.zeros((p, p))  # sum(curvature y_i^2 y_j^2)
    ZY = np.zeros((d, p))  # sum(slope z y')
    S_rest = 0.0
    rest_stiffness = np.zeros(p)
    for violators, slope, loss_curvature in problem.violated(state.distances):
        Z = problem.Z[violators]
        Y = _product(Z, U)
        sloped = _weighted(Y, slope)
        curved = _weighted(Y * Y, np.sqrt(loss_curvature))
        S += Y.T @ sloped
        stiffness += curved.T @ curved
        if p < d:
            rest = (_squared_norms(Z) - _squared_norms(Y)).clip(0) / (d - p)
            ZY += Z.T @ sloped
            S_rest += slope @ rest
            rest_stiffness += _product(curved.T, np.sqrt(loss_curvature) * rest)

    # Turning columns into each other.
    gap = w - w[:, None]
    S_jj = S.diagonal()
    gradient = gap * S
    curvature = 2 * (gap**2 + _LEAST_GAP * w.mean() ** 2) * stiffness
    curvature += np.abs(gap * (S_jj[:, None] - S_jj)) + 2 * np.abs(gradient)

    # Tilting them out of the span.
    if p < d:
        tilt_gradient = 2 * w * (ZY - U @ S)
        tilt_curvature = 4 * w**2 * rest_stiffness + 2 * w * np.abs(S_rest - S_jj)
        tilt_curvature += 2 * np.linalg.norm(tilt_gradient, axis=0)
        gradient = np.vstack([gradient, tilt_gradient])
        curvature = np.vstack([curvature, np.broadcast_to(tilt_curvature, (d, p))])
    return gradient, curvature + _LEAST_CURVATURE * curvature.mean() + _NEGLIGIBLE


# ---- Weighing the columns, the same in both modules

_COLUMN_TESTS = 3  # rounds in which the columns are weighed; each finds better neighbours
_CHANCE = 3.0  # standard errors that are put down to chance, as many columns are tested
_COLUMN_LIMIT = 0.3  # of a round's change in a log scale; enough for faint principal components


def _weigh_columns(
    X: _Array, samples: list[_Sample], scale: _Array, rate: float, n_jobs: int
) -> _Array:
    """Return a scale that gives more weight to the columns that clearly part the classes.

    A useful column makes up more of the distance to an anchor's near dissimilar rows than
    of that to its similar ones. A t-test over the anchors tells that from chance. With one
    number a column to learn, it finds a few real columns among many, where a full matrix
    would fit the noise first. Each standard error beyond chance changes a scale by `rate`.
    """
    gains = []
    for sample in samples:
        E, neighbours = _search(_standardized(X[sample.rows], scale), sample, n_jobs)
        neighbours = neighbours.with_both_kinds()
        shares = np.zeros((len(neighbours.anchors), 2, E.shape[1]), E.dtype)
        _add_squares(E, neighbours.anchors, neighbours.near, shares)
        shares /= shares.sum(axis=2, keepdims=True)
        gains.append(shares[:, _DISSIMILAR] - shares[:, _SIMILAR])
    gain = np.concatenate(gains)  # (anchors, columns)
    if not len(gain):
        return scale
    standard_error = gain.std(axis=0, dtype=float) / np.sqrt(len(gain))
    t = gain.mean(axis=0, dtype=float) / (standard_error + _NEGLIGIBLE)
    evidence = t - t.clip(-_CHANCE, _CHANCE)
    return scale / np.exp(np.clip(rate * evidence, -_COLUMN_LIMIT, _COLUMN_LIMIT))


@_jit
def _add_squares(E: _Array, anchors: _Array, near: _Array, sums: _Array) -> None:
    """Add each anchor's squared differences from its near rows to sums[anchor, kind, column]."""
    for a in range(len(anchors)):
        i = anchors[a]
        for kind in range(2):
            for nth in range(near.shape[1]):
                j = near[kind, nth, a]
                for column in range(E.shape[1]):
                    difference = E[i, column] - E[j, column]
                    sums[a, kind, column] += difference * difference


# ---- The directions that wide rows are learned in, the same in both modules

_MOST_DIRECTIONS = 384  # that a dense fit learns in; more cost the cube of their number
_PARTING = 3.0  # times its mean that a class is moved, so that a faint difference leads
_LEADING_PASSES = 2  # of the randomised SVD; the directions need not be exact


def _direction_count(X: _Array, most: int) -> int | None:
    """Return how many directions to look for, or None if X is narrow enough to learn in all."""
    n, d = X.shape
    return most if d > min(n, most) else None


def _parting_basis(X: Any, labels: _Array, rank: int, rng: np.random.Generator) -> _Array:
    """Return the leading directions of rows, sorted by class, whose classes are moved apart.

    They favour the directions in which the classes differ. If the rows number no more than
    `rank`, they span all the rows' differences.
    """
    return _truncated_svd(X, rank, partial(_parted, labels), _LEADING_PASSES, rng)


def _parted(labels: _Array, X: _Array) -> _Array:
    """Centre rows that are sorted by class, and move each class farther out along its mean."""
    X = _less_its_mean(X)
    _, starts, sizes = np.unique(labels, return_index=True, return_counts=True)
    means = np.add.reduceat(X, starts) / sizes[:, None]
    return X + _PARTING * np.repeat(means, sizes, axis=0)


# ---- The leading directions of any rows

_SPARE_DIRECTIONS = 10  # carried by the SVD, so that a slow starter can join the leaders
_LEAST_SINGULAR_VALUE = 1e-9  # as a share of the largest; below it a direction is rounding


def _truncated_svd(
    X: Any, rank: int, centre: Callable[[_Array], _Array], passes: int, rng: np.random.Generator
) -> _Array:
    """Find the principal directions of ``centre(X)`` by subspace iteration.

    Only narrow products are centred, so a sparse X stays sparse.
    """
    size = min(rank + _SPARE_DIRECTIONS, *X.shape)
    sketch = rng.standard_normal((size, X.shape[1]))
    for _ in range(passes):
        narrow = (sketch @ X.T).T  # (n, size), stored by columns, in which order QR is quicker
        left, _ = np.linalg.qr(centre(narrow))
        sketch = centre(left).T @ X
    if not sketch.any():  # all rows are equal, so any direction will do
        return np.eye(X.shape[1], 1)
    return _leading_directions(sketch, rank)


def _leading_directions(sketch: _Array, rank: int) -> _Array:
    """Return at most `rank` right singular vectors as columns, with fixed signs."""
    U, values, _ = np.linalg.svd(sketch.T, full_matrices=False)
    real_rank = np.count_nonzero(values > _LEAST_SINGULAR_VALUE * values[0])
    U = U[:, : min(rank, real_rank)]
    largest = np.abs(U).argmax(axis=0)  # each column's largest entry is to be positive
    return U * np.sign(U[largest, np.arange(U.shape[1])])


def _power(F: _Array, exponent: float) -> _Array:
    """Raise F to a power, dropping the negative eigenvalues that rounding may have left."""
    values, vectors = np.linalg.eigh(F)
    return _symmetric((vectors * values.clip(0) ** exponent) @ vectors.T)


# ---- The start from given pairs, the same in both modules

_LEAST_DIFFERENCE = 0.01  # squared and as a share of the mean, lest one column take all the weight
_SHRINKAGES = np.geomspace(1e-4, 1, 13)  # of the similar pairs' scatter; finer ones gain nothing
_EUCLIDEAN_SHARE = 0.05  # that every direction keeps, or weak pairs would only inflate noise
_HALF_POWER_COLUMNS = 60  # more columns fit more noise, so at this many only the root is kept
_MOST_EXCESS = 0.2  # no trust is left at this excess; the paper's boundary triplets show more


def _start_from_pairs(
    X: _Array,
    similar: _Array,
    dissimilar: _Array,
    scale: _Array,
    weighs_columns: bool,
    rank: int | None,
    rng: np.random.Generator,
) -> tuple[_Array, _Array | None, _Array]:
    """Return a scale, U and F: a metric from (m, 2) pairs of row numbers, in closed form.

    F is the metric on `X / scale` or, if there is a `rank`, along that many directions U. The rows
    of P and Q are here the differences p of similar pairs, and q of dissimilar ones.
    """
    rows = _centred(_at_most(X, _ENOUGH_ROWS, rng)) / scale
    lengths = _squared_norms(rows)
    typical = np.sqrt(np.median(lengths[lengths > 0])) if lengths.any() else 1.0
    rows /= typical
    tame_rows = rows[_are_tame(rows)]
    strangers = np.sqrt(2) * _less_its_mean(tame_rows)  # have the scatter of random differences
    similar, P = _tame_differences(X, similar, scale * typical, rng)

    if weighs_columns and P.any():
        _, Q = _tame_differences(X, dissimilar, scale * typical, rng)
        weights = _column_weights(P, Q if len(Q) else strangers)
        scale = scale / weights
        P *= weights
        strangers *= weights

    U = None
    if rank is not None:
        U = _truncated_svd(strangers, rank, _less_its_mean, _LEADING_PASSES, rng)
        P = P @ U
        strangers = strangers @ U

    # A pair follows from the ones before it, in part, unless it brings a new row.
    _, first_entries = np.unique(similar, return_index=True)
    independent = np.unique(first_entries // 2)  # a pair is two entries
    power = _HALF_POWER_COLUMNS / (_HALF_POWER_COLUMNS + X.shape[1])
    return scale, U, _power(_contrast(P, independent, strangers), power)


def _differences(X: _Array, pairs: _Array) -> _Array:
    return _floats(X[pairs[:, 0]]) - _floats(X[pairs[:, 1]])


def _tame_differences(
    X: _Array, pairs: _Array, scale: _Array, rng: np.random.Generator
) -> tuple[_Array, _Array]:
    """Return some of the pairs that are tame, in random order, and their rescaled differences."""
    pairs = rng.permutation(_at_most(pairs, _ENOUGH_ROWS, rng))
    Z = _differences(X, pairs) / scale
    is_tame = _are_tame(Z)
    return pairs[is_tame], Z[is_tame]


def _are_tame(Z: _Array) -> _Array:
    """Tell which rows are not far longer than 1, as a code such as -9999 makes them."""
    return _squared_norms(Z) <= _WILD**2


def _column_weights(P: _Array, Q: _Array) -> _Array:
    """Weigh each column by how much more the differences Q spread in it than the differences P."""
    least = _LEAST_DIFFERENCE * (np.mean(P**2) + np.mean(Q**2)) / 2 + _NEGLIGIBLE
    evidence = np.log((np.mean(Q**2, axis=0) + least) / (np.mean(P**2, axis=0) + least))
    chance = _CHANCE * np.sqrt(2 / len(P) + 2 / len(Q))  # the root is its standard error
    evidence -= evidence.clip(-chance, chance)
    return np.exp(evidence / 2)


def _contrast(P: _Array, independent: _Array, strangers: _Array) -> _Array:
    """Return a metric that stresses where strangers differ more than similar rows do.

    With Sp the scatter of the similar differences P and S that of the strangers', it is
    the positive part of ``Sp^-1 - S^-1``, divided by `_EUCLIDEAN_SHARE` and added to I. Sp is
    shrunk toward its mean variance, as far as the `independent` rows of P ask.
    """
    identity = np.eye(P.shape[1])
    if len(independent) < 2 or not P.any() or not strangers.any():
        return identity
    span = _leading_directions(strangers.T @ strangers, len(identity))  # where rows differ at all
    P = P @ span
    variances, axes = _scatter(P)
    variances += _best_shrinkage(P[independent]) * (variances.mean() - variances)
    whitening = span @ axes / np.sqrt(variances)  # after which Sp is I
    spread, directions = _scatter(strangers @ whitening)
    positive_part = 1 - 1 / spread.clip(1)  # of Sp^-1 - S^-1, along those directions
    L = whitening @ directions * np.sqrt(positive_part)
    return identity + L @ L.T * variances.mean() / _EUCLIDEAN_SHARE


def _scatter(Z: _Array) -> tuple[_Array, _Array]:
    """Return the eigenvalues and eigenvectors of the mean of zz' over the rows of Z."""
    variances, axes = np.linalg.eigh(Z.T @ Z / len(Z))
    return variances.clip(0) + _NEGLIGIBLE, axes


def _best_shrinkage(P: _Array) -> float:
    """Return the shrinkage under which each row is likeliest, for a Gaussian fitted to the others.

    Leaving a row out changes the scatter by rank one, so one factoring serves them all.
    """
    m = len(P)
    variances, axes = _scatter(P)
    squares = (P @ axes) ** 2
    costs = []  # twice the negative logarithm of the likelihood
    for share in _SHRINKAGES:
        row_weight = (1 - share) / (m - 1)
        shrunk = row_weight * m * variances + share * variances.mean()
        lengths = squares @ (1 / shrunk)
        left = 1 - row_weight * lengths  # of the determinant, once the row is left out
        costs.append(np.log(shrunk).sum() + np.mean(np.log(left) + lengths / left))
    return _SHRINKAGES[np.argmin(costs)]


def _trust_in_pairs(
    X: _Array,
    similar: _Array,
    dissimilar: _Array,
    scale: _Array,
    R: _Array | None,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Tell how far to trust the similar pairs and the dissimilar ones, each from 0 to 1.

    Pairs that were mined for being hard teach the opposite of the metric that mined them. They
    show under the starting metric, ``R R'`` on `X / scale`. Mined dissimilar pairs are nearer
    than the similar ones. If the similar ones were mined too, then so are random pairs.
    """
    if not len(similar) or not len(dissimilar):
        return 1.0, 1.0
    similar = _at_most(similar, _ENOUGH_ROWS, rng)
    dissimilar = _at_most(dissimilar, _ENOUGH_ROWS, rng)
    shuffled = np.column_stack([dissimilar[:, 0], rng.permutation(dissimilar[:, 1])])
    lengths = []
    for pairs in (similar, dissimilar, shuffled):
        Z = _differences(X, pairs) / scale
        lengths.append(_squared_norms(Z if R is None else Z @ R))
    P, Q, at_random = lengths

    rows = len(np.union1d(similar, dissimilar))  # more pairs than this are no further evidence
    chance = _CHANCE * np.sqrt(1 / min(len(P), rows) + 1 / min(len(Q), rows)) / 2
    in_dissimilar = _trust(P, Q, chance)
    return max(_trust(P, at_random, chance), in_dissimilar), in_dissimilar


def _trust(P: _Array, Q: _Array, chance: float) -> float:
    """Return 1, or less if a greater share of the distances Q than of P lies below some bound.

    The largest such excess is Kolmogorov and Smirnov's. Only what is beyond `chance` counts.
    """
    share_of_Q = np.arange(1, len(Q) + 1) / len(Q)
    share_of_P = np.searchsorted(np.sort(P), np.sort(Q), side="right") / len(P)
    excess = np.max(share_of_Q - share_of_P) - chance
    return float(np.clip(1 - excess / _MOST_EXCESS, 0, 1))


# ---- Given pairs

_GIVEN_GAMMA = 0.01  # times (pairs / columns)^2, since few pairs can all be met by chance,
_MOST_GIVEN_GAMMA = 100.0  # but at most this, from where the regulariser hardly counts,
_MINED_GAMMA = 0.5  # or this for mined pairs, whose optimum is worse than no learning
_GIVEN_TARGETS = (0.4, 1.4)  # times a pair's own distance, so that each pair has to move


def _fit_given(
    X: _Array,
    pairs: _Array,
    similar: _Array,
    b: _Array | None,
    init: Any,
    standardize: bool,
    gamma: float | None,
    plan: _Plan,
) -> _Array:
    """Take as M0 what the pairs say in closed form, and solve from there."""
    d = X.shape[1]
    frame = _usual_frame(X, init, standardize, plan.rng)
    similar_pairs = pairs[similar]
    dissimilar_pairs = pairs[~similar]
    in_similar, in_dissimilar = _trust_in_pairs(
        X, similar_pairs, dissimilar_pairs, frame.scale, frame.basis, plan.rng
    )
    strength = in_similar * min(gamma or 1, 1)  # as a caller's gamma vanishes, so must learning
    if gamma is None:
        # Pairs of one kind alone could only shrink M, or only stretch it, so they count little.
        # With as many of each kind, this is about the square of their number.
        squared_pairs = 4 * (len(similar_pairs) + 1) * (len(dissimilar_pairs) + 1)
        most_gamma = _MOST_GIVEN_GAMMA if in_dissimilar == 1 else _MINED_GAMMA
        gamma = min(_GIVEN_GAMMA * squared_pairs / d**2, most_gamma)
        gamma = in_similar * gamma + _NEGLIGIBLE

    if init is None:
        most = max(_MOST_DIRECTIONS, plan.rank or 0) if b is None else d  # targets count all of z
        directions = _direction_count(X, most)
        scale, span, F = _start_from_pairs(
            X, similar_pairs, dissimilar_pairs, frame.scale, standardize, directions, plan.rng
        )
        scale = frame.scale * (scale / frame.scale) ** strength
        root = _power(F, strength / 2)
        frame = _narrowed_frame(scale, span, root, has_outside=plan.rank is None)

    lengths = np.concatenate([_squared_norms(Z) for _, Z in _framed_differences(X, pairs, frame)])
    dtype = np.float32 if b is None else float  # a caller's targets may lie any distance away
    if b is None:  # each pair is its own unit, or far pairs would rule the squared loss
        units = np.where(lengths > 0, lengths, 1.0)
        b = units * np.where(similar, *_GIVEN_TARGETS)
        units *= np.mean(b / units)
    else:
        if init is None and standardize and b.any() and lengths.any():  # bring M0 to their size
            frame = frame._replace(scale=frame.scale * np.sqrt(lengths.mean() / b.mean()))
            lengths *= b.mean() / lengths.mean()
        units = np.full(len(b), b.mean() or lengths.mean() or 1.0)  # which frees gamma of units

    Z = np.empty((len(pairs), frame.coordinates(X[:1]).shape[1]), dtype)
    for piece, differences in _framed_differences(X, pairs, frame):
        Z[piece] = differences / np.sqrt(units[piece, None])
    problem = _per_pair(Z, np.where(similar, 1.0, -1.0), b / units, gamma * d, plan)
    U, w = _start(problem, _lowered_rank(plan, Z), plan.rng)
    U, w = _minimize(problem, U, w, plan, _Rounds(plan, frame.metric))
    return frame.metric(U, w)


def _framed_differences(X: _Array, pairs: _Array, frame: _Frame) -> Iterator[tuple[slice, _Array]]:
    """Yield the pairs' differences a piece at a time, as all of them in float64 may not fit."""
    for piece in _pieces(len(pairs), _Z_PIECE // X.shape[1]):
        yield piece, frame.coordinates(_differences(X, pairs[piece]))


# ======== 4. Plumbing ======================================================================

# The types of this part, and what each promises:
#
#   _Plan        A public function's keywords, checked; its `_Method` says which problem and solver.
#   _Rounds      Counts a call's rounds, reports them, and knows when the call is over.
#   _Frame       The coordinates in which M0 is I, and the way back to the caller's units.
#   _Classes     Rows grouped by class. Its samples keep rare classes, and give rows a classmate.
#   _Sample      Row numbers sorted by class. A "place" is a position in it, and not a row of X.
#   _Neighbours  Each anchor's nearest rows of both kinds; never its copies or its own group.

# ---- Small helpers, the same in both modules

_PIECE_ENTRIES = 2**20  # of a temporary array, which then takes 8 MiB
_NEGLIGIBLE = 1e-100  # added to a sum that may be zero, before dividing by it
_CENTRE_ROWS = 16  # whose median is taken for the centre; enough that a few outliers lose
_LEAST_ERROR = {4: 8, 8: 64}  # of a distance, in units of the last digit, by the bytes of a float
_PERCENTILE_ROWS = 1000  # whose half a million distances settle a percentile


def _pieces(n: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(start, start + size) for start in range(0, n, size)]


def _floats(X: Any) -> _Array:
    """Return checked rows as C-ordered float64, which may be the caller's own array."""
    return np.ascontiguousarray(X, dtype=float)


def _centred(X: _Array) -> _Array:
    """Shift X to near the origin, where distances from a product are accurate.

    The shift is a median of a few rows, so outliers do not move it and whole numbers stay whole.
    """
    few = np.sort(X[:: len(X) // _CENTRE_ROWS + 1], axis=0)
    return np.subtract(X, few[len(few) // 2], dtype=float, order="C")


def _less_its_mean(X: _Array) -> _Array:
    return X - X.mean(axis=0)


def _squared_norms(X: _Array) -> _Array:
    return np.einsum("ij,ij->i", X, X)


@_jit
def _dot(a: _Array, b: _Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


def _pairwise(X: _Array, Y: _Array) -> _Array:
    """Return the squared distances from the rows of X to those of Y."""
    left, right = _product_factors(X, Y)
    return left @ right.T


def _product_factors(X: _Array, Y: _Array) -> tuple[_Array, _Array]:
    """Write |x|^2 + |y|^2 - 2 x'y as one inner product; return the rows for each side."""
    xx = _squared_norms(X)
    yy = _squared_norms(Y)
    left = np.column_stack([-2 * X, xx, np.ones_like(xx)])
    right = np.column_stack([Y, np.ones_like(yy), yy])
    return left, right


def _symmetric(A: _Array) -> _Array:
    return (A + A.T) / 2


def _map(function: Callable[[Any], Any], items: list[Any], n_jobs: int) -> list[Any]:
    """Call a function on each item, on `n_jobs` threads."""
    if n_jobs == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(n_jobs) as pool:
        return list(pool.map(function, items))


def _noise(E: _Array) -> _Array:
    """Bound the error of `_pairwise` between each row and those near it.

    It grows with the number of columns, since the errors of equal entries do not cancel.
    """
    precision = np.finfo(E.dtype)
    share = (_LEAST_ERROR[E.dtype.itemsize] + E.shape[1]) * float(precision.eps)
    return share * _squared_norms(E) + precision.tiny / precision.eps


def _bounds(ordered: _Array, values: _Array) -> _Array:
    """Return where each of some whole values starts and stops in a sorted array."""
    return np.searchsorted(ordered, np.column_stack([values, values + 1]))


def _with_a_classmate(labels: _Array) -> _Array:
    return np.flatnonzero(np.bincount(labels)[labels] > 1)


def _random_triplets(labels: _Array, N: int, rng: np.random.Generator) -> _Array:
    """Draw N anchors among sorted labels, each with any classmate and any row of another class."""
    n = len(labels)
    i = rng.choice(_with_a_classmate(labels), N)
    low, high = _bounds(labels, labels[i]).T
    size = high - low
    j = low + (i - low + rng.integers(1, size)) % size
    k = (low + rng.integers(size, n)) % n
    return np.column_stack([i, j, k])


def _distance_percentiles(E: _Array, levels: tuple[int, int], rng: np.random.Generator) -> _Array:
    """Return percentiles of the distances among the rows of E, or among a sample of them."""
    E = _centred(E[rng.permutation(len(E))[:_PERCENTILE_ROWS]])
    D = _pairwise(E, E)[np.triu_indices(len(E), 1)]
    return np.percentile(D.clip(0), levels)


def _is_definite(A: _Array) -> bool:
    try:
        return bool(np.linalg.cholesky(A).diagonal().min() > 0)
    except np.linalg.LinAlgError:
        return False


def _warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called this module."""
    frame = sys._getframe()
    level = 1
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


# ---- From the public functions to the solvers

_BATCH_TOL = 1e-5  # of `solve`; it then ends within about 0.01% of the optimum,
_ONLINE_TOL = 3e-3  # and online within about 2%, beyond which that solver only creeps
_PAPER_GAMMA = 1000.0  # the paper gives none; values from 100 up serve alike
_PAPER_TOL = 0.01  # the pairs are only a sample


def _fit_random(
    X: _Array, classes: _Classes, init: Any, standardize: bool, gamma: float | None, plan: _Plan
) -> _Array:
    """Rescale the rows, solve on the paper's pairs from a random U, and scale the result back."""
    frame = _frame(_by_column(_standard_deviation, X), init, standardize)
    sample = classes.draw(_ENOUGH_ROWS, plan.rng)
    E = frame.coordinates(_centred(X[sample.rows]))
    d = E.shape[1]

    Z, s, b = _random_pairs(E, sample.labels, plan.rng)
    unit = b.mean() or _squared_norms(Z).mean() or 1.0  # of distance, which frees gamma of units
    problem = _per_pair(Z / np.sqrt(unit), s, b / unit, (gamma or _PAPER_GAMMA) * d, plan)

    p = _lowered_rank(plan, Z=E - E[0])  # these span every difference of two rows
    U, _ = np.linalg.qr(plan.rng.standard_normal((d, p)))
    U, w = _minimize(problem, U, np.ones(p), plan, _Rounds(plan, frame.metric))
    return frame.metric(U, w)


def _minimize(
    problem: _Problem, U: _Array, w: _Array, plan: _Plan, watch: _Rounds, rounds: int | None = None
) -> tuple[_Array, _Array]:
    """Run the caller's solver, for some rounds or until it is done. Online, w starts anew."""
    rounds = rounds or plan.max_iter
    if not plan.method.is_online:
        return _batch(problem, U, w, rounds, watch)
    return _algorithm_1(
        _floats(problem.Z),
        problem.s,
        problem.b,
        U,
        gamma=problem.gamma,
        k=min(int(plan.method.block_size or len(U)), len(U)),
        max_iter=rounds,
        tol=problem.tol,
        rng=plan.rng,
        n_jobs=plan.n_jobs,
        watch=watch,
    )


class _Rounds:
    """Counts a call's rounds and reports each. `result` makes of U and w what the caller gets."""

    def __init__(self, plan: _Plan, result: Callable[[_Array, _Array], Any]) -> None:
        self.plan = plan
        self.result = result
        self.rounds = 0
        self.is_over = False

    def __call__(self, U: _Array, w: _Array, objective: float) -> bool:
        self.rounds += 1
        report = self.plan.report
        if report.is_wanted and report.stops(self.rounds, self.result(U, w), objective):
            self.is_over = True
        elif self.rounds == self.plan.max_iter:
            self.is_over = True
            if self.plan.tol is not None:
                message = f"the objective has not settled in {self.rounds} rounds"
                _warn(f"{message}: raise max_iter or tol", RuntimeWarning)
        return self.is_over


def _largest_first(U: _Array, w: _Array) -> tuple[_Array, _Array]:
    order = np.argsort(-w, kind="stable")
    return U[:, order], w[order]


# ---- Posing a problem


class _Frame(NamedTuple):
    """The coordinates in which M0 is the identity: ``x / scale``, then ``@ basis``."""

    scale: _Array
    basis: _Array | None = None
    span: _Array | None = None  # orthonormal; the basis's last column stands for all outside it

    def coordinates(self, X: _Array) -> _Array:
        rescaled = X / self.scale
        return rescaled if self.basis is None else rescaled @ self.basis

    def metric(self, U: _Array, w: _Array) -> _Array:
        """Express U diag(w) U' in the caller's units."""
        directions = U if self.basis is None else self.basis @ U
        L = (directions * np.sqrt(w)).T
        M = L.T @ L
        if self.span is not None:
            outside_weight = U[-1] ** 2 @ w
            M += outside_weight * (np.eye(len(M)) - self.span @ self.span.T)
        return M / np.outer(self.scale, self.scale)


def _narrowed_frame(scale: _Array, span: _Array | None, R: _Array, has_outside: bool) -> _Frame:
    """Return the frame of the metric ``R R'``, on all columns or along the directions of a span.

    One more coordinate, in which no rows differ, gets the weight that the regulariser gives to
    such a direction. All directions outside the span take that weight.
    """
    if span is None:
        return _Frame(scale, R)
    if not has_outside:
        return _Frame(scale, span @ R)
    return _Frame(scale, np.column_stack([span @ R, np.zeros(len(span))]), span)


def _usual_frame(X: _Array, init: Any, standardize: bool, rng: np.random.Generator) -> _Frame:
    """Take as M0 a caller's `init`, the starting scale, or the Euclidean distance."""
    if init is None and not standardize:
        return _Frame(np.ones(X.shape[1]))
    return _frame(_starting_scale(_at_most(X, _ENOUGH_ROWS, rng), X), init, standardize)


def _frame(scale: _Array, init: Any, standardize: bool) -> _Frame:
    """Choose M0, given the scale that would standardize the columns."""
    if init is None:
        return _Frame(scale if standardize else np.ones(len(scale)))
    C, _ = _check_metric(init, "init", len(scale))
    scale, is_unseen = _resumed_scale(init, scale)
    C = np.where(is_unseen | is_unseen[:, None], np.diag(C.diagonal()), C)  # those start alone
    return _Frame(scale, components(C).T)


def _per_pair(Z: _Array, s: _Array, b: _Array, total_gamma: float, plan: _Plan) -> _Problem:
    """Pose a problem whose pairs share `total_gamma`, so that their number does not matter."""
    tol = _NEAREST_TOL if plan.tol is None else plan.tol
    return _Problem(Z, s, b, total_gamma / len(Z), plan.method, tol)


def _lowered_rank(plan: _Plan, Z: _Array) -> int:
    """Return the rank to learn at: d, or the caller's, lowered to that of Z."""
    d = Z.shape[1]
    if plan.rank is None:
        return d
    sketch = _product(Z, plan.rng.standard_normal((d, min(plan.rank, d))))
    values = np.linalg.svd(sketch, compute_uv=False)
    return max(int(np.sum(values > _rounding(Z) * values[0])), 1)


def _warn_if_zero(M: _Array) -> None:
    if not M.any():
        message = "the metric is zero, as the regularizer outweighs the pairs"
        _warn(f"{message}: raise gamma", UserWarning)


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

_SUSPECT_SHARE = 0.05  # of a column's values, the farthest from its median, may be codes
_WILD = 10  # such as -9999, if they lie this many times as far out as the next value
_CONSTANT = 1e-13  # a column that varies by less than this share of its size is constant
_CONSTANT_SCALE = 1e100  # given to such a column: its unit is unknown, so it must not count
_UNSEEN = _CONSTANT_SCALE**-0.5  # of the heaviest column; a lighter one was constant for `init`


def _by_column(spread_of: Callable[[_Array], _Array], X: _Array) -> _Array:
    """Measure the spread of the columns, a few at a time, from their sorted deviations."""
    scale = np.empty(X.shape[1])
    for piece in _pieces(X.shape[1], _PIECE_ENTRIES // len(X)):
        columns = np.sort(_floats(X.T[piece]))
        medians = columns[:, [len(X) // 2]]
        spread = spread_of(columns - medians)
        least_spread = _CONSTANT * np.abs(columns).min(axis=1) + 1 / _MOST_VALUE
        scale[piece] = np.where(spread > least_spread, spread, _CONSTANT_SCALE)
    return scale


def _starting_scale(some: _Array, X: _Array) -> _Array:
    """Return how much two of some rows of X typically differ in each column, if they differ.

    For a continuous column that is its standard deviation. Every 0/1 column gets the same
    scale, however rare its ones, where z-scores would inflate the rare ones.
    """
    scale = _by_column(_typical_difference, some)
    looks_constant = scale == _CONSTANT_SCALE  # but the rest of X may hold a rare value
    scale[looks_constant] = _by_column(_two_valued_difference, X[:, looks_constant])
    return scale


def _typical_difference(deviations: _Array) -> _Array:
    """Return the root of each column's variance over the chance that two rows differ in it."""
    spread = deviations.std(axis=1, where=~_are_codes(deviations))
    return spread / np.sqrt(_chance_to_differ(deviations) + _NEGLIGIBLE)


def _two_valued_difference(deviations: _Array) -> _Array:
    """Return what `_typical_difference` gives for a column that holds only its two extremes."""
    return np.ptp(deviations, axis=1) / np.sqrt(2)


def _chance_to_differ(deviations: _Array) -> _Array:
    n = deviations.shape[1]
    is_new_value = np.diff(deviations, prepend=-np.inf) > 0
    smaller_values = np.maximum.accumulate(is_new_value * np.arange(n), axis=1)
    return 2 * smaller_values.sum(axis=1) / max(n * (n - 1), 1)


def _are_codes(deviations: _Array) -> _Array:
    """Mark the values that lie beyond the first wide jump among a column's farthest ones."""
    sizes = np.sort(np.abs(deviations))
    nonzero = np.count_nonzero(deviations, axis=1)
    suspects = np.minimum(np.ceil(_SUSPECT_SHARE * sizes.shape[1]), nonzero // 2)
    rank_from_top = np.arange(sizes.shape[1] - 1, 0, -1)
    is_suspect = rank_from_top <= suspects[:, None]
    is_jump = sizes[:, 1:] > _WILD * sizes[:, :-1]
    least_code = sizes[:, 1:].min(axis=1, where=is_suspect & is_jump, initial=np.inf)
    return np.abs(deviations) >= least_code[:, None]


def _standard_deviation(deviations: _Array) -> _Array:
    return deviations.std(axis=1)


def _resumed_scale(init: Any, scale: _Array) -> tuple[_Array, _Array]:
    """Return the scale at which `init` has a unit diagonal, and the columns it has not seen.

    A column that was constant when `init` was learned joins at an ordinary weight.
    """
    norms = np.sqrt(np.abs(_floats(np.diagonal(init))))
    if not norms.any():
        raise ValueError("init is all zero; it must measure some distance")
    unitless = norms * scale
    varying = unitless[scale < _CONSTANT_SCALE]
    heaviest = varying.max(initial=0)
    is_unseen = unitless <= _UNSEEN * heaviest
    ordinary = np.median(varying[varying > _UNSEEN * heaviest]) if heaviest else 1.0

    resumed = scale / ordinary
    resumed[~is_unseen] = 1 / norms[~is_unseen]
    return resumed.clip(1 / _MOST_VALUE, _MOST_VALUE), is_unseen  # so that M stays finite


def _standardized(X: _Array, scale: _Array) -> _Array:
    """Centre and rescale X, and shrink all of it alike to at most 1, so that float32 holds it."""
    Z = _centred(X)  # a new array, which wide rows make too costly to copy again
    Z /= scale
    Z /= _largest_size(Z)
    return Z


def _largest_size(X: Any) -> float:
    """Return the largest absolute value, or 1 if all are 0."""
    return max(X.max(), -X.min()) or 1.0


# ---- Neighbours, the same in both modules

_SIMILAR = 0  # the two kinds of neighbour, in the order of a triplet's last two rows
_DISSIMILAR = 1
_NEIGHBOURS = 9  # of each kind; enough that one odd row does not decide an anchor's vote
_NEAR_COPY = 0.03  # a classmate within this share of the distance to other classes is a copy
_LANES = 640  # anchors that are searched side by side; their slots then stay in the fastest cache
_NO_KEY = np.float32(np.inf).view(np.int32)  # fills a slot for which no row has been found


class _Neighbours(NamedTuple):
    """Each anchor's nearest rows: k similar ones and k dissimilar ones, the nearest first."""

    anchors: _Array  # (a,) places in the sample
    near: _Array  # (2, k, a) places in the sample; the anchor's own where none was found
    distances: _Array  # (2, k, a) to three digits; infinite where none was found
    copies: int  # how many dissimilar rows were passed over as copies of an anchor

    @property
    def found(self) -> _Array:
        return np.isfinite(self.distances)

    def with_both_kinds(self) -> _Neighbours:
        """Keep the anchors that can make a triplet."""
        kept = self.found[:, 0].all(axis=0)
        near = self.near.compress(kept, axis=2)
        distances = self.distances.compress(kept, axis=2)
        return _Neighbours(self.anchors[kept], near, distances, self.copies)


def _search(E: _Array, sample: _Sample, n_jobs: int) -> tuple[_Array, _Neighbours]:
    """Return E as it was searched, and the anchors' neighbours.

    The product is twice as fast in float32. If that takes many different rows for copies, as it
    does in clusters far from the origin, the search is made again in float64.
    """
    for searched in (E.astype(np.float32), E):
        neighbours = _neighbours(_distances_among(searched), sample, n_jobs)
        if neighbours.copies <= len(sample.anchors):
            break
    return searched, neighbours


def _distances_among(E: _Array) -> _Distances:
    """Return a function for the distances from all rows to some anchors, and the anchors' noise."""
    left, right = _product_factors(E, E)
    noise = _noise(E)
    return lambda anchors: (left @ right[anchors].T, noise[anchors])


def _neighbours(distances_to: _Distances, sample: _Sample, n_jobs: int) -> _Neighbours:
    """Find each anchor's nearest rows of both kinds, passing over its group and its copies."""
    near = np.empty((2, _NEIGHBOURS, len(sample.anchors)), np.int64)
    least = np.empty(near.shape)
    tags = np.array([sample.labels, sample.groups], np.int32)

    def search(piece: slice) -> int:
        anchors = sample.anchors[piece]
        own_tags = tags[:, anchors]
        D, noise, unit = _in_float32(*distances_to(anchors))
        places, Q, copies = _nearest(D, noise, tags, own_tags, _DISSIMILAR)
        near[_DISSIMILAR, :, piece] = places
        least[_DISSIMILAR, :, piece] = Q

        # A near copy in the anchor's class would meet every margin, and teach nothing.
        mean_Q = Q.sum(axis=0, where=np.isfinite(Q)) / np.isfinite(Q).sum(axis=0).clip(1)
        floor = noise + _NEAR_COPY * mean_Q
        bounds = _bounds(sample.labels, sample.labels[anchors])
        own = slice(bounds.min(), bounds.max())  # the rows of these anchors' classes
        places, P, _ = _nearest(D[own], floor, tags[:, own], own_tags, _SIMILAR)
        near[_SIMILAR, :, piece] = own.start + places
        least[_SIMILAR, :, piece] = P
        least[:, :, piece] *= unit
        return copies

    copies = sum(_map(search, _pieces(len(sample.anchors), _LANES), n_jobs))
    near = np.where(np.isfinite(least), near, sample.anchors)
    return _Neighbours(sample.anchors, near, least, copies)


def _in_float32(D: _Array, noise: _Array) -> tuple[_Array, _Array, float]:
    """Return D and its noise in float32, and their unit. One huge cell makes the others tiny."""
    if D.dtype == np.float32:
        return D, noise, 1.0
    unit = float(np.median(np.abs(D[:: len(D) // _CENTRE_ROWS + 1]))) or 1.0
    with np.errstate(over="ignore"):  # an infinite distance is never near
        return (D / unit).astype(np.float32, order="C"), (noise / unit).astype(np.float32), unit


def _nearest(
    D: _Array, floor: _Array, tags: _Array, own_tags: _Array, kind: int
) -> tuple[_Array, _Array, int]:
    """Return the places and distances of each anchor's nearest rows of one kind, as (k, a).

    D is (rows, anchors), with at most `_LANES` anchors. `tags` holds the rows' labels and groups.
    Rows of an anchor's group are passed over. So are those up to its `floor`, which are counted.

    Floats above 0 are in the order of their bits. So a distance whose last bits give way to the
    row's place is one whole number, a key, that sorts by distance and says whose it is.
    """
    place_bits = np.int32(2 ** len(D).bit_length() - 1)
    keys = np.full((_NEIGHBOURS, _LANES), _NO_KEY)
    copies = np.zeros(len(floor), np.int32)
    _keep_least(
        D.view(np.int32),
        floor.astype(np.float32).view(np.int32),
        np.ascontiguousarray(tags),
        np.ascontiguousarray(own_tags),
        kind == _SIMILAR,
        ~place_bits,
        keys,
        copies,
    )
    keys = keys[:, : len(floor)]
    return keys & place_bits, (keys & ~place_bits).view(np.float32), int(copies.sum())


@_jit
def _keep_least(
    D: _Array,
    floor: _Array,
    tags: _Array,
    own_tags: _Array,
    wants_similar: bool,
    distance_bits: int,
    keys: _Array,
    copies: _Array,
) -> None:
    """Pass each row's key through each anchor's sorted slots; see `_nearest`.

    Nothing in the loop over the anchors branches, so it runs on many of them at once.
    """
    slots = keys.reshape((_NEIGHBOURS, _LANES))  # tells the compiler that the slots do not overlap
    for place in range(len(D)):
        label = tags[0, place]
        group = tags[1, place]
        for a in range(len(floor)):
            is_wanted = ((label == own_tags[0, a]) == wants_similar) & (group != own_tags[1, a])
            is_copy = D[place, a] <= floor[a]
            copies[a] += is_wanted & is_copy
            key = np.int32((D[place, a] & distance_bits) | place)
            key = key if is_wanted & (not is_copy) else _NO_KEY
            for nth in range(_NEIGHBOURS):  # each slot keeps the lesser, and hands on the other
                kept = slots[nth, a]
                slots[nth, a] = min(kept, key)
                key = max(kept, key)


# ---- Sampling, the same in both modules

_ENOUGH_ROWS = 4096  # to stand for all in a scale, a scatter or a basis, to a few per cent
_EVEN_SHARE = 0.25  # of a sample's room goes to all classes alike, so that a rare one stays
_LEAST_QUOTA = 4  # a class comes with this many rows or not at all, so that rows keep a classmate


class _Sample(NamedTuple):
    """Some rows of X, sorted by class."""

    rows: _Array  # their numbers in X
    labels: _Array
    groups: _Array  # rows of one group are never each other's neighbours
    anchors: _Array  # places in `rows`


class _Classes:
    """Rows grouped by class, to be sampled again and again.

    `labels` and `groups` cover all of X. Only `rows` are drawn, if they are given.
    """

    def __init__(
        self, labels: _Array, groups: _Array | None = None, rows: _Array | None = None
    ) -> None:
        self.labels = labels
        self.groups = groups
        if rows is None:
            rows = np.arange(len(labels))
        if groups is not None:
            rows = _sorted_by(groups, rows)
        self.rows = _sorted_by(labels, rows)  # by class, and within a class by group
        sizes = np.bincount(labels[rows])
        self.starts = np.cumsum(sizes) - sizes  # of each label in `self.rows`
        self.stops = np.cumsum(sizes)
        self.sizes = sizes[sizes > 0]
        self.sorted_groups = None if groups is None else groups[self.rows]

    def draw(self, size: int, rng: np.random.Generator) -> _Sample:
        """Draw about `size` rows, or all if they are fewer. With no groups, each is its own."""
        if self.groups is None or len(self.rows) <= size:
            rows = self.draw_rows(size, rng)
        else:  # a class is of use only if it comes with a second group, however small that is
            without_partners = size * _LEAST_QUOTA // (_LEAST_QUOTA + 1)
            least = min(size, _LEAST_QUOTA * len(self.sizes))
            rows = self.draw_rows(max(without_partners, least), rng)
            partners = self.partners(rows[::_LEAST_QUOTA], self.groups, rng)
            rows = _sorted_by(self.labels, np.union1d(rows, partners))
        groups = rows if self.groups is None else self.groups[rows]
        return _sample_of(rows, self.labels[rows], groups)

    def partners(self, rows: _Array, groups: _Array, rng: np.random.Generator) -> _Array:
        """Draw for each row a classmate from another group, if its class has one."""
        assert self.sorted_groups is not None
        partners = []
        for label in np.unique(self.labels[rows]):
            members = slice(self.starts[label], self.stops[label])
            size = members.stop - members.start
            own_groups = groups[rows[self.labels[rows] == label]]
            own_start, own_stop = _bounds(self.sorted_groups[members], own_groups).T
            outsiders = size - (own_stop - own_start)
            beyond_own_group = rng.integers(np.maximum(outsiders, 1))
            partners.append(self.rows[members][(own_stop + beyond_own_group) % size])
        return np.concatenate(partners)

    def draw_rows(self, size: int, rng: np.random.Generator) -> _Array:
        """Draw about `size` rows, sorted by class, giving classes room in proportion."""
        sizes = self.sizes
        n = len(self.rows)
        if n <= size:
            return self.rows
        sharers = np.where(sizes > 1, np.count_nonzero(sizes > 1), len(sizes))
        due = np.maximum(size * sizes / n, size * _EVEN_SHARE / sharers)
        quota = np.minimum(sizes, np.maximum(due, _LEAST_QUOTA)).astype(np.int64)
        quota *= rng.random(len(sizes)) * quota < due  # a class due less takes its chance

        # Cut each class into as many stretches as its quota, and draw a row from each. The
        # cuts start anywhere, or rows in the shorter stretches would always be the likelier.
        class_of = np.repeat(np.arange(len(sizes)), quota)  # each stretch
        stretch = np.arange(len(class_of)) - (np.cumsum(quota) - quota)[class_of]
        low = stretch * sizes[class_of] // quota[class_of]
        high = (stretch + 1) * sizes[class_of] // quota[class_of]
        first_cut = rng.integers(sizes)[class_of]
        nth = (first_cut + rng.integers(low, high)) % sizes[class_of]
        class_start = np.cumsum(sizes) - sizes
        return self.rows[class_start[class_of] + nth]


def _sorted_by(codes: _Array, rows: _Array) -> _Array:
    """Sort rows by their codes, and keep the order of equal ones."""
    keys = codes[rows]
    keys = keys.astype(np.min_scalar_type(keys.max(initial=0)))  # small types sort faster
    return rows[np.argsort(keys, kind="stable")]


def _sample_of(rows: _Array, labels: _Array, groups: _Array) -> _Sample:
    """Take as anchors all the rows that have a classmate."""
    return _Sample(rows, labels, groups, _with_a_classmate(labels))


# ---- Factors and reports, the same in both modules


def _at_most(X: Any, count: int, rng: np.random.Generator) -> Any:
    """Return X, or `count` of its rows at random if it has more."""
    n = X.shape[0]
    return X if n <= count else X[rng.choice(n, count, replace=False)]


def _factor(C: _Array, norms: _Array) -> _Array:
    """Return some L, (rank, d), with ``L.T @ L`` the metric that `_check_metric` gave."""
    values, vectors = np.linalg.eigh(C)
    rounding = 8 * len(C) * np.finfo(float).eps * values[-1]
    kept = values > rounding
    return (vectors[:, kept] * np.sqrt(values[kept])).T * norms


def _components(C: _Array, norms: _Array, X: _Array | None = None) -> _Array:
    """Return L for the metric that `_check_metric` gave, ordered as `components` says."""
    L = _factor(C, norms)
    spread = L.T if X is None else (X - X.mean(axis=0)) @ L.T
    _, axes = np.linalg.eigh(spread.T @ spread)
    L = axes[:, ::-1].T @ L  # a rotation keeps L.T @ L
    largest = np.abs(L / norms).argmax(axis=1)  # each row's largest entry is to be positive
    return L * np.sign(L[np.arange(len(L)), largest])[:, None]


class _Reporter:
    """Tells the caller of each round, by a line on stderr and through a callback."""

    def __init__(self, verbose: bool, callback: _Callback) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function or None; got {callback!r}")
        self.verbose = verbose
        self.callback = callback
        self.is_wanted = verbose or callback is not None  # if not, a round's metric is never built
        self.began = time.perf_counter()

    def stops(self, iteration: int, metric: Any, figure: Any) -> bool:
        """Report a round, and tell whether the caller wants to stop."""
        if self.verbose:
            seconds = time.perf_counter() - self.began
            news = f"{_Progress._fields[2]} {figure:.6g}, {seconds:.2f} s"
            print(f"{__name__} round {iteration}: {news}", file=sys.stderr)
        if self.callback is None:
            return False
        answer = self.callback(_Progress(iteration, metric, figure))
        return isinstance(answer, bool | np.bool_) and bool(answer)


# ---- Input checks, the same in both modules

_MOST_VALUE = 1e140  # sums of squares stay finite below this
_NOT_FINITE = f", but must be finite (no NaN, no infinity, below {_MOST_VALUE:g})"
_MOST_COLUMNS = 12_000  # a dense fit on more would not fit a 16 GiB machine
_PEAK_MATRICES = 12  # d x d, that a fit in all directions holds at once
_MOST_FRACTIONAL_CLASSES = 10  # more than this look like measurements
_LABEL_SETS = (
    "For several labels a row, give ldmlt.fit (in ldmlt.py) an (n, labels) matrix of 0 and 1, "
    "as scikit-learn's MultiLabelBinarizer makes of lists of tags"
)
_SEVERAL_TARGETS = (
    "For several numbers a row, call ldmlt.fit_regression (in ldmlt.py) on each column, "
    "np.asarray(y)[:, j], and use each metric for its own target"
)
_FROM_OTHER_GROUPS = "but a row's similar neighbours must come from other groups"
_SLACK = 1e-6  # the error allowed in a caller's matrix, which may have passed through float32
_ROUNDING_ROW = 1e-11  # a row of M this much smaller than the largest may be only rounding


def _refuse_sparse(X: Any) -> None:
    """Tell a caller who has no classes what to do with sparse rows."""
    if sparse.issparse(X):
        raise TypeError(
            "X is sparse, and must be dense here: pass X.toarray(), or for wide data "
            "TruncatedSVD(256).fit_transform(X), with TruncatedSVD from sklearn.decomposition"
        )


def _check_array(value: Any, name: str, ndim: int) -> _Array:
    """Return finite real numbers as an array, in their own dtype and uncopied if possible."""
    array = _as_array(value, name, ndim)
    columns = _names(value)
    _refuse_vectors_in_cells(array, name, columns)
    if array.ndim != ndim:
        message = f"{name} must be {ndim}-D; got shape {array.shape}"
        if name == "X" and array.ndim > 2:
            message += "; for series of equal length, or images, pass X.reshape(len(X), -1)"
        elif ndim == 2 and array.ndim < 2:
            message += "; use reshape(1, -1) for one row, reshape(-1, 1) for one column"
        raise ValueError(message)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(_cell(name, np.argwhere(value.mask)[0], "masked") + _NOT_FINITE)
    if array.dtype.kind in "OSTU":
        array = _unbox(array, name, columns)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}")

    lowest = float(array.min(initial=0))  # NaN if there is one
    highest = float(array.max(initial=0))
    if not -_MOST_VALUE < lowest <= highest < _MOST_VALUE:
        index = np.argwhere(~(np.abs(array, dtype=float) < _MOST_VALUE))[0]
        raise ValueError(_cell(name, index, array[tuple(index)], columns) + _NOT_FINITE)
    return array


def _as_array(value: Any, name: str, ndim: int) -> _Array:
    if sparse.issparse(value):
        raise TypeError(
            f"{name} is sparse, and must be dense here: pass {name}.toarray(). For wide data, "
            "ldmlt.py has ldmlt.fit_compressed, then distances or transform(..., reduced=True)"
        )
    is_dataframe = hasattr(value, "columns") and hasattr(value, "iloc")
    dtypes = set(value.dtypes) if is_dataframe else set()
    try:
        if len(dtypes) > 1 and all(dtype.kind in "biuf" for dtype in dtypes):
            return value.to_numpy(float, na_value=np.nan)  # np.asarray would give objects
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a {ndim}-D array of numbers: {error}") from None


def _refuse_vectors_in_cells(array: _Array, name: str, columns: list[Any]) -> None:
    """Look in the first row for a cell that holds a whole vector, such as an embedding."""
    if array.dtype != object or array.ndim == 0:
        return
    for column, item in enumerate(array[:1].ravel()):
        if isinstance(item, np.ndarray | list | tuple) and np.ndim(item):
            index = [0] if array.ndim == 1 else [0, column]
            seen = _cell(name, index, "a vector", columns)
            raise TypeError(f"{seen}: stack such a column into rows, with np.stack(column)")


def _unbox(array: _Array, name: str, columns: list[Any]) -> _Array:
    """Convert Python objects to floats, or name the cell that is to blame.

    One bad cell makes a CSV reader keep its whole column as text. So text that reads as a
    number is named only if no cell is worse.
    """
    cells = array.astype(object, copy=False)
    bad_types = set()
    for cell_type in set(map(type, cells.flat)):
        if issubclass(cell_type, str | bytes | complex) or not hasattr(cell_type, "__float__"):
            bad_types.add(cell_type)
    if not bad_types:
        return cells.astype(float)

    blamed = None
    for index, item in np.ndenumerate(cells):
        if type(item) in bad_types:
            if not isinstance(_spelling(item), Decimal):
                blamed = index
                break
            blamed = blamed or index
    item = cells[blamed]
    if _is_missing(item):
        raise ValueError(_cell(name, blamed, item, columns) + _NOT_FINITE)
    seen = _cell(name, blamed, f"{item!r} ({type(item).__name__})", columns)
    raise TypeError(f"{name} must hold real numbers, not text or other values; {seen}")


def _spelling(item: Any) -> str | Decimal:
    """Return what a value says, whatever its type, case and spacing."""
    text = item.decode(errors="replace") if isinstance(item, bytes) else str(item)
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    try:
        return Decimal(text) if Decimal(text).is_finite() else text
    except ArithmeticError:
        return text


def _cell(name: str, index: Any, item: Any, columns: Sequence[Any] = ()) -> str:
    """Say what one cell holds, as in: X[7, 1] is nan, in column 'pay'."""
    index = np.ravel(index).tolist()
    if columns:
        return f"{name}{index} is {item}, in column {columns[index[-1]]!r}"
    return f"{name}{index} is {item}"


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

    Names are compared as text, which is what a file gives back. A DataFrame's default numbers
    are no names, unless the other table has them in another order.
    """
    for one, other in combinations(tables, 2):
        first = [str(name) for name in tables[one]]
        second = [str(name) for name in tables[other]]
        default_numbers = [str(number) for number in range(len(first))]
        if default_numbers in (first, second) and set(first) != set(second):
            continue
        for column in range(min(len(first), len(second))):
            if first[column] != second[column]:
                raise ValueError(
                    f"column {column} is {second[column]!r} in {other}, but {first[column]!r} "
                    f"in {one}: give both the same columns in the same order"
                )


def _check_table(X: Any, name: str = "X", least: int = 1) -> _Array:
    """Return rows that are narrow enough for a dense fit."""
    data = _check_rows(X, name, least)
    _check_width(data.shape[1])
    return data


def _check_width(d: int) -> None:
    if d > _MOST_COLUMNS:
        gibibytes = _PEAK_MATRICES * np.dtype(float).itemsize * d * d / 2**30
        raise ValueError(
            f"a dense fit on {d:,} columns can need about {gibibytes:,.0f} GiB, and the limit is "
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
    types = set(map(type, labels.flat)) if labels.dtype == object else set()
    holds_lists = any(label_type.__hash__ is None for label_type in types)
    if holds_lists or labels.shape not in ((n,), (n, 1)):
        seen = "lists or sets" if holds_lists else f"shape {getattr(y, 'shape', labels.shape)}"
        message = f"{name} must be 1-D with length {n}, one label a row; got {seen}"
        if name == "y" and (holds_lists or labels.ndim != 1):
            message += f". {_advice_for_columns(labels)}"
        raise ValueError(message)

    labels = labels.ravel()
    is_missing = np.zeros(n, bool)
    if np.ma.isMaskedArray(y):
        is_missing |= np.ma.getmaskarray(y).ravel()
    if labels.dtype.kind in "OT":
        is_missing |= np.fromiter(map(_is_missing, labels), bool, n)
    elif labels.dtype.kind in "fcmM":
        is_missing |= ~np.isfinite(labels)
    if is_missing.any():
        row = is_missing.argmax()
        raise ValueError(f"{name} has a missing label: {_cell(name, row, labels[row])}")
    return labels


def _advice_for_columns(values: _Array) -> str:
    """Say what to do with a y that holds several values a row."""
    are_numbers = values.dtype.kind == "f" and (values % 1 > 0).any()
    return _SEVERAL_TARGETS if are_numbers else _LABEL_SETS


def _encode(y: _Array) -> tuple[_Array, _Array]:
    """Number classes in order of appearance, so that their names cannot matter; return both."""
    if y.dtype == object:
        codes: dict[Any, int] = {}
        labels = np.array([codes.setdefault(name, len(codes)) for name in y], np.int64)
        return labels, np.fromiter(codes, object)
    names, first_rows, name_of_row = np.unique(y, return_index=True, return_inverse=True)
    by_appearance = np.argsort(first_rows)
    code_of_name = np.empty(len(names), np.int64)
    code_of_name[by_appearance] = np.arange(len(names))
    return code_of_name[name_of_row], names[by_appearance]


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


def _check_groups(groups: Any, n: int, strategy: str, takes_groups: bool) -> _Array | None:
    """Return group codes, if there are groups."""
    if groups is None:
        return None
    if not takes_groups:
        raise ValueError(f"strategy={strategy!r} takes no groups; use the default, 'nearest'")
    codes, names = _encode(_check_labels(groups, n, "groups"))
    if len(names) == 1:
        raise ValueError(f"groups holds only one group, {_FROM_OTHER_GROUPS}")
    return codes


def _check_spread(labels: _Array, groups: _Array | None) -> None:
    """Refuse groups if each label keeps to one of them."""
    if groups is None:
        return
    some_group = np.empty(labels.max() + 1, int)  # for each label
    some_group[labels] = groups
    if (some_group[labels] == groups).all():
        raise ValueError(f"no class lies in two groups, {_FROM_OTHER_GROUPS}")


def _are_measurements(labels: _Array, names: _Array) -> bool:
    """Tell whether labels are many fractions, of which most rows have their own."""
    if names.dtype.kind != "f" or len(names) <= 2 * _MOST_FRACTIONAL_CLASSES:
        return False
    lone_rows = np.sum(np.bincount(labels) == 1)
    return bool((names % 1).any() and lone_rows > len(labels) / 2)


def _warn_of_odd_labels(names: _Array) -> bool:
    """Warn, once, of class names that may be a mistake; tell whether there were any."""
    if names.dtype.kind in "biu":
        return False
    doubt = None
    shown_by_spelling: dict[Any, str] = {}
    for name in names.tolist():
        spelling = _spelling(name)
        shown = f"{name!r} ({type(name).__name__})"
        if spelling in shown_by_spelling:
            doubt = f"both {shown_by_spelling[spelling]} and {shown}, which count as two classes; "
            doubt += "if they are one, spell them alike"
        elif spelling in ("", "nan"):
            doubt = f"the label {name!r}, which counts as a class; if it means none, drop its rows"
        shown_by_spelling[spelling] = shown

    values = [spelling for spelling in shown_by_spelling if isinstance(spelling, Decimal)]
    has_fractions = any(value != value.to_integral_value() for value in values)
    if has_fractions and len(names) > _MOST_FRACTIONAL_CLASSES:
        doubt = f"{len(names)} different numbers, some fractional, which count as classes; "
        doubt += "for a regression target use ldmlt.fit_regression, in ldmlt.py"
    if doubt is not None:
        _warn(f"y holds {doubt}", UserWarning)
    return doubt is not None


def _check_indices(value: Any, name: str, count: int, n: int) -> _Array:
    """Return (m, count) row numbers below n."""
    if isinstance(value, list | tuple) and not value:
        return np.empty((0, count), np.int64)
    wanted = f"{name} must be (m, {count}) whole row indices of X from 0 to {n - 1}, not its rows"
    try:
        rows = _check_array(value, name, 2)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{wanted}: {error}") from None
    if rows.shape[1] != count or rows.dtype == bool:
        raise ValueError(f"{wanted}; got {rows.dtype} {rows.shape}")
    is_bad = (rows < 0) | (rows >= n) | (rows % 1 != 0)
    if is_bad.any():
        index = np.argwhere(is_bad)[0]
        raise ValueError(f"{wanted}; {_cell(name, index, rows[tuple(index)])}")
    return np.ascontiguousarray(rows, dtype=np.int64)


def _check_metric(M: Any, name: str, d: int | None) -> tuple[_Array, _Array]:
    """Return C, of a unit diagonal, and `norms`, for which M is C * outer(norms, norms).

    Judging C, not M, keeps every test free of the columns' units.
    """
    matrix = _floats(_check_array(M, name, 2))
    if d is None:
        d = max(len(matrix), 1)
    _require(matrix.shape == (d, d), f"{name}'s shape", f"{(d, d)}, for {d} columns", matrix.shape)
    norms = np.sqrt(np.abs(matrix.diagonal()))
    norms[norms == 0] = 1.0
    C = matrix / norms / norms[:, None]

    is_lopsided = np.abs(C - C.T) > _SLACK
    if is_lopsided.any():
        i, j = np.argwhere(is_lopsided)[0]
        fault = f"symmetric; [{i}, {j}] is {matrix[i, j]} and [{j}, {i}] is {matrix[j, i]}"
    elif not _is_definite(C + _SLACK * np.sqrt(d) * np.eye(d)):
        lowest = np.linalg.eigvalsh(C)[0]
        fault = f"positive semidefinite; at a unit diagonal it has the eigenvalue {lowest:.3g}"
    else:
        return (C + C.T) / 2, norms

    # A pseudo-inverse leaves rows of rounding noise, which the scaling has blown up.
    sizes = np.maximum(np.abs(matrix).max(axis=0), np.abs(matrix).max(axis=1))
    is_real = sizes > _ROUNDING_ROW * sizes.max()
    if sizes[~is_real].any():
        return _check_metric(matrix * np.outer(is_real, is_real), name, d)
    raise ValueError(f"{name} must be {fault}")


def _check_basis(basis: Any, name: str, d: int) -> _Array:
    """Return a copy of (d, l) orthonormal columns."""
    U = np.array(_check_array(basis, name, 2), dtype=float, order="C")
    _require(d == len(U) >= U.shape[1] >= 1, name, f"({d}, l), with l from 1 to {d}", U.shape)
    error = np.abs(U.T @ U - np.eye(U.shape[1])).max()
    if error > 10 * _SLACK:
        raise ValueError(f"{name} must have orthonormal columns; U'U is {error:.3g} away from I")
    return U


def _require(holds: Any, name: str, allowed: str, value: Any) -> None:
    """Say what an option must be, unless it is that."""
    if not holds:
        raise ValueError(f"{name} must be {allowed}; got {value!r}")


def _check_number(value: Any, name: str, low: float = -np.inf, high: float = np.inf) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    allowed = f"a number in the open range ({low}, {high})"
    _require(is_number and low < float(value) < high, name, allowed, value)
    return float(value)


def _check_optional(value: Any, name: str) -> float | None:
    """Return None, or a number of at least 0."""
    if value is not None:
        _require(_check_number(value, name) >= 0, name, "at least 0", value)
    return value


def _check_count(value: Any, name: str, most: float = np.inf) -> int:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    allowed = "of at least 1" if most == np.inf else f"from 1 to {most}"
    _require(is_integer and 1 <= value <= most, name, f"an integer {allowed}", value)
    return int(value)


def _check_choice(value: Any, name: str, *choices: str) -> str:
    allowed = "one of " + ", ".join(map(repr, choices))
    _require(isinstance(value, str) and value in choices, name, allowed, value)
    return value


def _check_jobs(n_jobs: Any) -> int:
    """Return a thread count: None is 1, -1 is every core, and -2 all but one."""
    if n_jobs is None:
        return 1
    is_integer = isinstance(n_jobs, int | np.integer)
    _require(is_integer and n_jobs != 0, "n_jobs", "None or an integer other than 0", n_jobs)
    if n_jobs > 0:
        return int(n_jobs)
    cores = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    if os.environ.get("OMP_NUM_THREADS", "").isdigit():
        cores = min(cores, int(os.environ["OMP_NUM_THREADS"]))
    return int(max(cores + 1 + n_jobs, 1))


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
        method: _Method,
        rank: int | None,
        max_iter: int,
        tol: float | None,
        n_jobs: int | None,
        random_state: _Seed,
        verbose: bool,
        callback: _Callback,
    ) -> None:
        self.method = method
        self.rank = None if rank is None else _check_count(rank, "rank")
        self.max_iter = _check_count(max_iter, "max_iter")
        self.tol = _check_optional(tol, "tol")
        self.n_jobs = _check_jobs(n_jobs)
        self.rng = _check_seed(random_state)
        self.report = _Reporter(verbose, callback)


class _Method(NamedTuple):
    """Which problem is solved, and how."""

    is_online: bool
    is_hinge: bool
    regularizer: _Regularizer
    block_size: int | None


def _check_method(solver: str, loss: str, regularizer: Any, block_size: int | None) -> _Method:
    is_online = _check_choice(solver, "solver", "batch", "online") == "online"
    is_hinge = _check_choice(loss, "loss", "squared_hinge", "hinge") == "hinge"
    function = _check_regularizer(regularizer)
    if is_online and (is_hinge or regularizer != "frobenius"):
        raise ValueError(
            "solver='online' has only loss='squared_hinge' with regularizer='frobenius'; "
            f"use solver='batch' for loss={loss!r} with regularizer={regularizer!r}"
        )
    if block_size is not None:
        holds = is_online and _check_count(block_size, "block_size") > 1
        _require(holds, "block_size", "2 or more, with solver='online'", block_size)
    return _Method(is_online, is_hinge, function, block_size)


def _check_regularizer(function: Any) -> _Regularizer:
    """Look a regulariser up, or wrap a caller's so that a wrong answer gets a clear error."""
    if not callable(function):
        name = "regularizer (unless it is a function)"
        return _REGULARIZERS[_check_choice(function, name, *_REGULARIZERS)]
    return partial(_checked_answer, function)


def _checked_answer(function: Any, w: _Array) -> tuple[float, _Array]:
    is_at_start = (w == 1).all()
    answer = function(w)
    is_a_pair = isinstance(answer, tuple | list) and len(answer) == 2
    if not is_a_pair or np.ndim(answer[0]) or np.shape(answer[1]) != w.shape:
        wanted = f"(value, gradient), a number and an array of shape {w.shape}"
        raise ValueError(f"regularizer must return {wanted}; got {answer!r}")
    value, gradient = answer
    if is_at_start and not np.isfinite(np.append(value, gradient)).all():
        raise ValueError(f"regularizer must be finite at w = 1; got {answer!r}")
    return value, gradient


def _check_similar(labels: Any, name: str, m: int) -> _Array:
    """Return which of m pairs are similar."""
    if m == 0:
        raise ValueError("pairs has no rows: there is nothing to learn from")
    values = _check_labels(labels, m, name)
    is_allowed = np.isin(values.astype(object), (1, 0, -1))
    if not is_allowed.all():
        row = is_allowed.argmin()
        allowed = "+1 or True (similar), or -1, 0 or False (dissimilar)"
        raise ValueError(f"{name} must be {allowed}; {name}[{row}] is {values.tolist()[row]!r}")
    return np.asarray(values == 1, dtype=bool)


def _check_targets(targets: Any, similar: _Array) -> _Array:
    """Return one target for each pair."""
    b = _floats(_check_array(targets, "targets", 1))
    if len(b) == 2 and (isinstance(targets, tuple) or len(similar) != 2):
        b = np.where(similar, b[0], b[1])
    if len(b) != len(similar):
        raise ValueError(f"targets must be (near, far) or have length {len(similar)}; got {len(b)}")
    if (b < 0).any():
        pair = (b < 0).argmax()
        raise ValueError(f"targets must be distances of at least 0; pair {pair} has {b[pair]}")
    return b
