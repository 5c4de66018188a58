"""SMML: learn a Mahalanobis metric from pairs by optimising on the Stiefel manifold.

    A. Shukla and S. Anand, "Distance Metric Learning by Optimization on the Stiefel
    Manifold", DIFF-CV workshop, BMVA Press, 2015. Numbers follow the authors' short
    version, whose section 5 adds the hinge problem (7).

Version 0.8.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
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

The file has four parts. ``fit(X, y, **PAPER)`` runs part 2. The default `fit` poses problem (3)
on other pairs, and gives it to another solver: it is `_fit_nearest`, at the top of part 3.

    1. The public functions.
    2. The paper: sections 2 to 4, on plain arrays. It needs only what stands above part 1.
    3. Beyond the paper: the default pairs, the batch solver for (3) and (7), and given pairs.
    4. Plumbing: scales, samples, neighbours and input checks.

A section marked "both modules" stands word for word in ldmlt.py too.

Symbols
    Z      (m, d) the pairs' differences     M      U diag(w) U', the metric
    U      (d, p) orthonormal columns        w      (p,) its eigenvalues, at least 0
    b      a pair's target: s or d           sign   +1 if similar, -1 if not
    r      sign (z'Mz - b), the violation    gamma  the weight of the violations
    Y      Z @ U, so z'Mz is Y**2 @ w        R      the regulariser, a function of w
    lambda a pair's multiplier               xi     its slack, the target that it does meet
    G      a gradient in U                   A      G U' - U G', which is skew
    tau    the size of a step on U           k      the rows of U in a block
    L      a factor: M is L'L                E      rows in which the metric is Euclidean

    `rows` are row numbers, and `scale` is what the columns of X are divided by. A `piece` is a
    slice that bounds the time or memory of one call.

Departures from the paper
    1. With the paper's y, the sign in (4), (5) and (7) rewards violations; `sign` is -y.
    2. After each epoch, w is summed anew from the multipliers, and takes steps (4) alone.
    3. A pair's step turns U by a bounded angle, and tau grows or shrinks after each epoch.
    4. The batch solver, which is the default, is this module's own: the paper's is "online", and
       it gives none for (7).
    5. Only `PAPER` starts from a random U. `solve` starts from `_first_guess`, even online, as
       that solver then stops short less often.
    6. M0 enters as a change of coordinates, after which w0 is 1.
    7. `PAPER` starts from z-scores, draws half of its pairs from each kind, and takes its
       targets' percentiles from at most 1,000 rows.
    8. The default pairs, targets and start are not the paper's.

The online steps amplify rounding. So with one seed, `PAPER` takes another path, and ends at another
M, on another processor or NumPy.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import combinations, islice
from numbers import Integral, Real
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

__version__ = "0.8.0"
__all__ = ["PAPER", "cayley", "components", "fit", "fit_pairs", "solve", "transform"]

_Array = NDArray[Any]
_Rng = np.random.Generator
_Seed = int | _Rng | None
_Callback = Callable[["_Progress"], object] | None
_Regularizer = Callable[[_Array], tuple[float, _Array]]
_Rounds = Iterator[tuple[_Array, _Array, float, bool]]  # U, w, the objective; has it settled?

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
    fastmath = {"reassoc", "contract"}  # sums may vectorise; NaN stays NaN
    njit = partial(numba.njit, function, nogil=True, error_model="numpy", fastmath=fastmath)
    is_registered = getattr(sys.modules.get(__name__), "__dict__", None) is globals()
    if is_registered and os.path.isfile(function.__code__.co_filename):
        function.__qualname__ = f"{__name__}.{function.__qualname__}"
        with suppress(RuntimeError):  # nowhere to write
            return njit(cache=True)
    return njit()


def _warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called this module."""
    frame = sys._getframe()
    level = 1
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


_MOST_COLUMNS = 12_000  # of a dense M; a fit on more would not fit a 16 GiB machine


def _check_width(d: int) -> None:
    if d > _MOST_COLUMNS:
        raise ValueError(
            f"a dense M may have {_MOST_COLUMNS:,} columns at most; got {d:,}. For more, learn "
            "with ldmlt.fit_compressed, and give its result to ldmlt.distances or transform"
        )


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
    standardize: bool | None = None,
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
    solver, loss, max_iter, block_size
        As in `solve`.
    regularizer : {"frobenius", "logdet", "trace"} or callable
        As in `solve`. A function of your own gets none of the cycles that move M0 (see
        `strategy`), so on a table with many rows it can learn far less.
    tol : float, optional
        As in `solve`. The pairs are only a sample, so the default is a loose 0.1, with no warning
        if `max_iter` comes first. With "random" it is 0.01.
    strategy : {"nearest", "random"}
        "nearest" pairs a sample of rows with their near neighbours of both kinds, sets
        targets in each row's own scale, and picks again as the metric improves. With many
        rows for each column, it first moves M0 in short cycles, for as long as they agree: at
        most 28, and half of `max_iter`. On a large table their agreement also sets how much is
        kept, unless you pass a `gamma`; a UserWarning says if they never agree.
        "random" is section 4: 900 random pairs, a random start, and as targets the 1st and 99th
        percentile of the distances among at most 1,000 rows.
    gamma : float, optional
        How much violated pairs count against the regulariser. It is free of units:
        distances are divided by a typical one, and gamma is multiplied by d / pairs. By
        default it is 70,000 / d^1.5, as more columns fit noise more easily, and 1,000 with
        "random".
    init : (d, d) array_like, optional
        The paper's M0, in the units of X: the metric to start from and to stay near,
        such as an inverse covariance or an earlier result. It replaces `standardize`.
        Directions that it ignores stay ignored; a full-rank "logdet" fit drops no more.
    standardize : bool, optional
        By default the fit starts from the columns rescaled, as they are, or whitened, whichever
        gives clearly the best neighbours. It also weighs each column by how clearly it parts the
        classes. True never starts from the columns as they are, so the result is exactly free of
        their units. False starts from the Euclidean distance, and weighs nothing. This start is
        M0. With "random" it is z-scores, unless this is False.
    n_jobs : int, optional
        Threads for the neighbour search; -1 is every core. It never changes the result.
    random_state : int, numpy.random.Generator or None
        The seed; None takes a fresh one.
    verbose : bool
        Write to stderr the start that was chosen, and a line a round.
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
    _refuse_sparse(X, "X", _FOR_SPARSE_CLASSES)
    data = _check_table(X)
    n = len(data)
    is_paper = _check_choice(strategy, "strategy", "nearest", "random") == "random"
    if is_paper and groups is not None:
        raise ValueError("strategy='random' takes no groups: use 'nearest'")
    classes = _check_classes(y, n)
    labels = _Labels(classes, _check_groups(groups, n, np.arange(n), classes))
    if is_paper and tol is None:
        tol = _PAPER_TOL
    method = _check_method(solver, loss, regularizer, block_size)
    options = _check_options(
        method, gamma, rank, max_iter, tol, n_jobs, random_state, verbose, callback
    )
    start = _start_for(data, init, standardize, is_paper, options)
    fit_by_strategy = _fit_random if is_paper else _fit_nearest
    return _warn_if_zero(fit_by_strategy(data, labels, start, options))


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
    standardize: bool | None = None,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> _Array:
    """Learn a metric from pairs that are known to be similar or dissimilar.

    Parameters
    ----------
    pairs : (m, 2) array_like
        Row indices of X. Where a pair has several labels, that of the majority counts, once.
        Beyond 131,072 pairs, a sample of that size is used. If they look mined for being hard,
        have no `targets`, and join up into classes, they are drawn anew from those; `solve` takes
        yours exactly as given.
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
        pair is rare, or if the pairs look mined for being hard. If even the learned metric leaves
        the similar rows of such pairs no nearer than random ones, they may be swapped: the start
        is returned with a UserWarning, unless you pass a `gamma`.
    init : (d, d) array_like, optional
        As in `fit`. By default M0 is a closed form, which stresses the directions in which
        similar rows differ less than random ones.

    The rest is as in `fit`.
    """
    _refuse_sparse(X, "X", _FOR_SPARSE_JUDGEMENTS)
    data = _check_table(X)
    given = _check_indices(pairs, "pairs", 2, len(data))
    _require(len(given), "pairs", "some judgements to learn from", "no rows")
    sign = _check_signs(labels, "labels", len(given))
    b = None if targets is None else _check_targets(targets, sign)
    if regularizer is None:
        regularizer = "frobenius" if solver == "online" else "logdet"
    method = _check_method(solver, loss, regularizer, block_size)
    options = _check_options(
        method, gamma, rank, max_iter, tol, n_jobs, random_state, verbose, callback
    )
    start = _start_for(data, init, standardize, False, options)
    kept = _kept_pairs(_Given(given, sign, b), options.rng)
    return _warn_if_zero(_fit_given(data, kept, start, options))


def components(
    M: ArrayLike, n_components: int | None = None, *, X: ArrayLike | None = None
) -> _Array:
    """Factor a metric as ``L.T @ L``, and return L, (k, d), with its most important row first.

    k is `n_components`, and rows beyond the rank of M are zero. By default k is that rank,
    judged after scaling M to a unit diagonal. M's eigenvalues order the rows. With X, how far
    X spreads along them does, which is free of the columns' units and what a plot wants.
    """
    data = None if X is None else _floats(_check_rows(X))
    _check_names(M=M, X=X)
    L = _components(M, None if data is None else data.shape[1], data)
    if n_components is None:
        return L
    k = _check_count(n_components, "n_components", L.shape[1])
    return np.pad(L, ((0, k), (0, 0)))[:k]


def transform(X: ArrayLike, M: ArrayLike) -> _Array:
    """Map rows to where Euclidean distance is the distance under M: ``X @ components(M).T``."""
    data = _floats(_check_rows(X))
    _check_names(M=M, X=X)
    return data @ _components(M, data.shape[1]).T


# ---- The literal ones: each checks its input, and adds nothing to the paper's problem


def cayley(U: ArrayLike, G: ArrayLike, tau: float) -> _Array:
    """Move U a step tau against the gradient G, along the Stiefel manifold: equation (1).

    The result is ``(I + tau/2 A)^-1 (I - tau/2 A) U`` with ``A = G U' - U G'``. U and G
    are (d, p). The cost is O(d p^2).
    """
    gradient = _check_matrix(G, "G")
    point = _check_basis(U, "U", len(gradient))
    _require(gradient.shape == point.shape, "G", f"of U's shape, {point.shape}", gradient.shape)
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
        "batch" is this module's own: it takes all pairs at once, and at full rank finds the
        optimum. "online" is section 3.3, a pair at a time, but from a U that the gradient
        suggests (departure 5). It solves problem (3) only, and stops short of the optimum: usually
        by 1%, but by 20% or more in blocks or at a large gamma.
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
    differences = _check_matrix(Z, "Z")
    m, d = differences.shape
    sign = _check_signs(similar, "similar", m)
    pairs = _Pairs(differences, sign, _check_targets(targets, sign))
    if tol is None:
        tol = _ONLINE_TOL if solver == "online" else _BATCH_TOL
    method = _check_method(solver, loss, regularizer, block_size)
    options = _check_options(
        method, gamma, rank, max_iter, tol, n_jobs, random_state, verbose, callback
    )
    p = min(options.rank or d, d)
    _check_width(p)

    problem = _Problem(pairs, _check_number(gamma, "gamma"), method)
    U, w = _first_guess(problem, p, options.rng)
    return _largest_first(*_run(_rounds(problem, U, w, options), _largest_first, options))


# ======== 2. The paper =====================================================================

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


class _Pairs(NamedTuple):
    Z: _Array  # (m, d) their differences
    sign: _Array  # (m,) +1 if similar, -1 if not
    b: _Array  # (m,) their targets

    def violations(self, distances: _Array) -> _Array:
        """Return how far each slack xi must lie from its target b, for its pair to meet it."""
        return np.maximum(self.sign * (distances - self.b), 0)


def _objective(pairs: _Pairs, distances: _Array, w: _Array, gamma: float) -> float:
    """Equation (3), with w0 = 1 and each slack as near its target as its constraint allows."""
    return np.sum((w - 1) ** 2) + gamma * np.sum(pairs.violations(distances) ** 2)


# ---- The algorithm (section 3.3)

_ONLINE_WINDOW = 10  # epochs over which the objective must have settled; fewer agree by chance
_SWEEPS = 3  # of equation (4) alone between epochs; more cost time, and gain nothing
_FIRST_TAU = 2.0  # times the safe one: large steps find the axes, and small ones then settle them
_FASTER = 1.02  # what tau is multiplied by after an epoch that helped
_SLOWER = 0.93  # and after one that did not; a quicker fall freezes U short of the optimum


def _alternate(pairs: _Pairs, U: _Array, gamma: float, k: int, tol: float, rng: _Rng) -> _Rounds:
    """Alternate between w and U, a pair at a time, in blocks of k rows of U.

    An epoch takes steps (4) and (5) for every pair. After each this yields the best U and w so
    far, their objective, and whether it has settled. Inside the loop w is not clipped: an entry
    below 0 counts as 0, and stays so until the steps have made up the rest.
    """
    lambdas = np.zeros(len(pairs.Z))
    w, objective = _fixed_u_steps(pairs, U, lambdas, gamma, rng)
    tau = _FIRST_TAU * _safe_tau(pairs.Z, U, w.clip(0), gamma)
    history = [objective]
    best = U, w.clip(0)
    while True:
        U = _epoch(pairs, U, w, lambdas, gamma, tau, k, rng)
        w, objective = _fixed_u_steps(pairs, U, lambdas, gamma, rng)

        tau *= _FASTER if objective < history[-1] else _SLOWER
        if objective < min(history):
            best = U, w.clip(0)
        history.append(objective)
        yield *best, min(history), _has_settled(history, _ONLINE_WINDOW, tol)


def _has_settled(history: list[float], window: int, tol: float) -> bool:
    """Tell whether the objective has moved by at most the share `tol` in the last rounds."""
    recent = history[-window - 1 :]
    return len(history) > window and max(recent) - min(recent) <= tol * abs(history[-1])


def _safe_tau(Z: _Array, U: _Array, w: _Array, gamma: float) -> float:
    """Return 1 over a typical pair's curvature. Turning U changes z'Mz at a rate of |z| |Mz|."""
    squared_rates = _squared_norms(Z) * _squared_norms(Z @ U * w)
    return 1 / (8 * gamma * squared_rates.mean() + 4 * w.max() ** 2 + _NEGLIGIBLE)


def _fixed_u_steps(
    pairs: _Pairs, U: _Array, lambdas: _Array, gamma: float, rng: _Rng
) -> tuple[_Array, float]:
    """Take steps (4) alone, which change `lambdas`; return w and the objective.

    Each pair's share in w went stale as U turned, so w is first summed anew.
    """
    Z, sign, b = pairs
    Y = Z @ U
    squares = Y * Y
    w = 1 - (lambdas * sign) @ squares / 2  # the KKT condition of (4)
    for _ in range(_SWEEPS):
        _sweep(w, Y, sign, b, lambdas, gamma, rng.permutation(len(Z)))
    return w, _objective(pairs, squares @ w.clip(0), w.clip(0), gamma)


@_jit
def _sweep(
    w: _Array, Y: _Array, sign: _Array, b: _Array, lambdas: _Array, gamma: float, order: _Array
) -> None:
    for t in order:
        lambdas[t] = _kkt_step(w, Y[t], sign[t], b[t], lambdas[t], gamma)


def _epoch(
    pairs: _Pairs,
    U: _Array,
    w: _Array,
    lambdas: _Array,
    gamma: float,
    tau: float,
    k: int,
    rng: _Rng,
) -> _Array:
    """Visit every pair once, in random order; change w and `lambdas`, and return the new U."""
    d = len(U)
    U = U.copy()
    order = rng.permutation(len(lambdas))
    for piece in _pieces(len(order), _PIECE_WORK // U.size):
        visits = order[piece]
        shuffles = np.tile(np.arange(d), (len(visits), 1))  # an order of U's rows for each pair
        if k < d:  # it is cut into blocks; each keeps its H'H, so fixed ones would stall
            shuffles = rng.permuted(shuffles, axis=1)
        _pair_steps(U, w, *pairs, lambdas, visits, shuffles, k, gamma, tau)
    return _orthonormal(U)


@_jit
def _pair_steps(
    U: _Array,
    w: _Array,
    Z: _Array,
    sign: _Array,
    b: _Array,
    lambdas: _Array,
    visits: _Array,
    shuffles: _Array,
    k: int,
    gamma: float,
    tau: float,
) -> None:
    """Alternate between w and U, a pair at a time and in place."""
    for number, t in enumerate(visits):
        Uz = _project(U, Z[t])
        lambdas[t] = _kkt_step(w, Uz, sign[t], b[t], lambdas[t], gamma)  # equation (4)
        if lambdas[t] > 0:
            g = _pair_gradient(w, Uz, sign[t], lambdas[t])  # of equation (5)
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
def _kkt_step(w: _Array, Uz: _Array, sign: float, b: float, lam: float, gamma: float) -> float:
    """Equation (4): move one pair's lambda, and with it w, in place, and xi; return lambda.

    The KKT conditions are ``xi = b + sign lambda / (2 gamma)`` and ``w = w0 - sum(lambda sign
    (U'z)^2) / 2``. Lambda moves until z'Mz meets xi, but stays at least 0. A w below 0 counts as 0.
    """
    distance = 0.0
    stiffness = 0.0
    for j in range(len(w)):
        distance += max(w[j], 0.0) * Uz[j] ** 2
        stiffness += Uz[j] ** 4
    xi = b + sign * lam / (2 * gamma)
    change = max(2 * sign * (distance - xi) / (stiffness + 1 / gamma), -lam)
    for j in range(len(w)):
        w[j] -= change * sign * Uz[j] ** 2 / 2
    return lam + change


@_jit
def _pair_gradient(w: _Array, Uz: _Array, sign: float, lam: float) -> _Array:
    """Equation (5) minimises ``lambda sign (z'U Diag(w) U'z - xi)`` over U.

    Its gradient is ``G = z g'``, with ``g = 2 lambda sign Diag(w) U'z``. Return g.
    """
    return 2 * lam * sign * np.maximum(w, 0.0) * Uz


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
        v_i = 0.0
        for j in range(p):
            v_i += U[i, j] * g[j]
        v[i] = v_i
        zz += z[i] * z[i]
        zv += z[i] * v_i
        vv += v_i * v_i
        for j in range(p):
            zH[j] += z[i] * U[i, j]
            vH[j] += v_i * U[i, j]
    tau /= max(tau * np.sqrt(zz * vv), 1.0)  # bounds the angle, and the rounding error

    # A C needs only z'C and v'C. Multiplying C's equation by z' and by v' gives a 2 x 2 system.
    h = tau / 2
    determinant = 1 + h * h * (zz * vv - zv * zv)
    zC = ((1 + h * zv) * zH - h * zz * vH) / determinant
    vC = ((1 - h * zv) * vH + h * vv * zH) / determinant
    for i in K:
        for j in range(p):
            U[i, j] -= tau * (z[i] * vC[j] - v[i] * zC[j])  # H - tau A C


# ---- The experiments (section 4)

_PAPER_PAIRS = 900  # table 1
_TARGET_PERCENTILES = (1, 99)  # of all distances; the targets of the two kinds of pair


def _random_pairs(
    X: _Array, y: _Array, rng: _Rng, coordinates: Callable[[_Array], _Array] = np.asarray
) -> _Pairs:
    """Draw pairs, half of each kind. `coordinates` maps some rows of X to where M0 is I."""
    anchors, classmates, others = _random_triplets(y, _PAPER_PAIRS, rng).T
    similar = np.arange(_PAPER_PAIRS) % 2 == 0
    Z = coordinates(X[anchors]) - coordinates(X[np.where(similar, classmates, others)])
    near, far = _distance_percentiles(coordinates(X[_few_rows(X, rng)]), _TARGET_PERCENTILES)
    return _Pairs(Z, np.where(similar, 1.0, -1.0), np.where(similar, near, far))


def _random_start(d: int, p: int, rng: _Rng) -> _Array:
    """Draw a point U on the Stiefel manifold."""
    return np.linalg.qr(rng.standard_normal((d, p)))[0]


# ---- Random triplets and percentiles, the same in both modules

_PERCENTILE_ROWS = 1000  # whose half a million distances settle a percentile


def _random_triplets(y: _Array, N: int, rng: _Rng) -> _Array:
    """Draw N anchors, each with any classmate and any row of another class."""
    n = len(y)
    order = np.argsort(y, kind="stable")  # i, j and k are places in this order
    starts = np.searchsorted(y[order], y[order])  # of each row's class
    sizes = np.bincount(starts)[starts]
    i = rng.choice(np.flatnonzero(sizes > 1), N)
    j = starts[i] + (i - starts[i] + rng.integers(1, sizes[i])) % sizes[i]
    k = (starts[i] + rng.integers(sizes[i], n)) % n
    return order[np.column_stack([i, j, k])]


def _few_rows(X: _Array, rng: _Rng) -> _Array:
    return rng.permutation(len(X))[:_PERCENTILE_ROWS]


def _distance_percentiles(E: _Array, levels: tuple[int, int]) -> _Array:
    E = _centred(E)
    D = _pairwise(E, E)[np.triu_indices(len(E), 1)]
    return np.percentile(D.clip(0), levels)


# ---- Small helpers, the same in both modules

_PIECE_ENTRIES = 2**20  # of a temporary array, which then takes 8 MiB
_PIECE_WORK = 2**22  # entries of a matrix that a kernel may visit before Ctrl-C must be heard
_NEGLIGIBLE = 1e-100  # added to a sum that may be zero, before dividing by it
_TINY32 = 1e-30  # the same where float32 must hold the quotient
_CENTRE_ROWS = 16  # whose median is taken for the centre; enough that a few outliers lose


def _pieces(n: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(start, start + size) for start in range(0, n, size)]


def _map(function: Callable[[Any], Any], items: list[Any], n_jobs: int) -> list[Any]:
    """Call a function on each item, on `n_jobs` threads."""
    if n_jobs == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(n_jobs) as threads:
        return list(threads.map(function, items))


def _centre(X: _Array) -> _Array:
    """Return a median of a few rows. Outliers do not move it, and whole numbers stay whole."""
    few = np.sort(X[:: len(X) // _CENTRE_ROWS + 1], axis=0)
    return few[len(few) // 2]


def _centred(X: _Array) -> _Array:
    """Shift X to near the origin, where distances from a product are accurate."""
    return np.subtract(X, _centre(X), dtype=float, order="C")


def _less_its_mean(X: _Array) -> _Array:
    return X - X.mean(axis=0)


def _leading_signs(A: _Array) -> _Array:
    """Return the sign of each row's largest entry. Made positive, it is the same on every run."""
    return np.sign(A[np.arange(len(A)), np.abs(A).argmax(axis=1)])


def _squared_norms(X: _Array) -> _Array:
    return np.einsum("...j,...j", X, X)


def _pairwise(A: _Array, B: _Array) -> _Array:
    """Return the squared distances between the rows of A and B, a'a + b'b - 2 a'b, as a product."""
    left, right = _factors(A, B)
    return left @ right.T


def _factors(A: _Array, B: _Array) -> tuple[_Array, _Array]:
    """Return the rows (a, a'a, 1) and (-2 b, 1, b'b), whose inner products are distances."""
    left = np.column_stack([A, _squared_norms(A), np.ones(len(A), A.dtype)])
    right = np.column_stack([-2 * B, np.ones(len(B), B.dtype), _squared_norms(B)])
    return left, right


# ======== 3. Beyond the paper ==============================================================

# ---- The default fit: strategy="nearest"

# One set of constants serves all data; docs/benchmarks.md says what they were chosen on.
_NEAREST_GAMMA = 70_000.0  # over d^1.5, as more columns fit noise more easily
_CYCLE_SHARE = 0.03  # of gamma, for a cycle that moves M0; with more it would follow the noise
_STALL = 0  # a cycle that agrees less with the last one has stalled; small moves agree little
_POWER_AT_0 = 0.2  # that a large table keeps if its cycles neither agree nor undo each other
_MOST_STALLS = 4  # which end the cycles; three of them only bring the samples to their full size
_SAMPLE_ROWS = 1792  # among which neighbours are first sought: the more, the nearer they are
_ANCHORS = 1024  # those of a sample that make pairs, which set the solver's cost
_PICKS = 6  # times that the last problem's pairs are picked; five lose on embeddings
_PAIRS = 2  # of each kind for an anchor: its nearest, which decide a vote
_NEAREST_TOL = 0.1  # the pairs are only a sample, so an exact solution gains nothing
_GAP = 0.6  # targets lie this share from an anchor's radius, so that most pairs teach
_USUAL_RADIUS = 35  # a percentile; below the median, lest half the rows lying far away set it
_PICKING_DIRECTIONS = 30  # beyond a low rank, while pairs are picked; neighbours in few mislead


class _Start(NamedTuple):
    """The metric that a fit starts from: ``R R'`` on `X / scale`, or along U if there is one."""

    scale: _Array
    columns: Any = None  # the `_Columns` of X, with the default strategy
    R: _Array | None = None  # the root of M0; None stands for I
    U: _Array | None = None
    rank: int | None = None  # of the U that the fit is to find; None if it is to find none
    weighs_columns: bool = False
    candidates: tuple[str, ...] = ()  # the starts that may replace it: see `_choose_start`

    def coordinates(self, Z: Any) -> _Array:
        """Map rescaled rows to where this metric is the Euclidean one."""
        for basis in self.U, self.R:
            if basis is not None:
                Z = _product(Z, basis)
        return Z


class _Labels(NamedTuple):
    classes: _Array
    groups: _Array  # with none given, each row is its own

    def samples(self, size: int, rng: _Rng) -> list[_Sample]:
        rows = _draw(self.classes, size, rng)
        return [_Sample(rows, self.classes[rows], self.groups[rows])]


def _fit_nearest(X: _Array, labels: _Labels, start: _Start, options: _Options) -> _Array:
    """The default fit: prepare a pool of rows, and solve problem (3) on their near pairs."""
    rng = options.rng
    pool = _pool(X, labels.classes, labels.groups, rng)
    labels = _Labels(labels.classes[pool], labels.groups[pool])
    Z = _tame(X, pool, start)
    share_met = partial(_share_met, samples=labels.samples(_TRIAL_ROWS, rng))
    weigh = partial(_weigh_columns, labels=labels, options=options)
    start, weights, E = _choose_start(Z, labels.classes, start, share_met, weigh, options)
    start = start._replace(scale=start.scale / weights)  # from here on, M0 is the identity
    p = _lowered_rank(Z - Z[0], options)  # these span every difference of two rows
    p = min(p, E.shape[1])

    def result(U: _Array, w: _Array) -> _Array:
        return _in_callers_units(start, options, *_cut(U, w, E, p))

    return result(*_run(_nearest_rounds(E, labels, X.shape[1], p, options), result, options))


def _nearest_rounds(E: _Array, labels: _Labels, d: int, p: int, options: _Options) -> _Rounds:
    """Move M0 for as long as the cycles agree, and solve the caller's problem from there.

    One problem cannot take M far from its M0. So each cycle makes one round on fresh pairs, and
    its metric is the next M0. The rows E stand for d columns.

    Here U need not be orthonormal: only ``U diag(w) U'`` counts. A cycle yields as U a root of the
    mean metric so far, with a w of 1.
    """
    total_gamma = d * (options.gamma or _NEAREST_GAMMA / d**1.5)
    method = options.method._replace(regularizer=_REGULARIZERS["frobenius"])  # keeps w near 1

    def move(R: _Array, growth: int) -> tuple[_Array, float]:
        pairs = _nearest_pairs(E, R, labels, growth, options)
        pairs = pairs._replace(Z=_product(pairs.Z, R))  # where M0 is the identity
        problem = _per_pair(pairs, _CYCLE_SHARE * total_gamma, method)
        U, w = _first_guess(problem, len(R), options.rng)
        U, w, objective, _ = next(_rounds(problem, U, w, options))
        return U * np.sqrt(w), objective

    is_large = _evidence(labels.classes) > _LARGE * _SAMPLE_ROWS
    goes_by_agreement = is_large and options.gamma is None
    count = _cycle_count(labels.classes, d, is_large, options)
    R = np.eye(E.shape[1])
    course = _Course(mean=R, growth=1, agreement=1)
    power = 1.0
    for course, objective in _cycles(move, len(R), count):
        power = course.power() if goes_by_agreement else 1
        R = np.linalg.cholesky(_raised(course.mean, power))
        yield R, np.ones(len(R)), objective, False
    if goes_by_agreement:
        _say(options.verbose, f"agreement {course.agreement:.2f}: power {power:.2g}")
        _warn_if_never_agreed(course)

    last_gamma = total_gamma * power**2  # the last problem must not undo that caution
    rounds = _picking_rounds(_product(E, R), labels, course.growth, last_gamma, p, options)
    for U, w, objective, has_settled in rounds:
        yield R @ U, w, objective, has_settled


def _cycle_count(classes: _Array, d: int, is_large: bool, options: _Options) -> int:
    """Return the most cycles that may move M0. A small table gets none."""
    if options.method.regularizer not in _REGULARIZERS.values():
        return 0  # a caller's own may bound w, which only means something from the caller's M0
    most = min(_cycle_limit(classes, d), _MOST_CYCLES)
    count = most - _LEAST_CYCLES  # `_picking_rounds` stands in for those
    if is_large:
        count = max(count, 2)  # so that there is an agreement to go by
    return min(count, options.max_iter // 2)


def _picking_rounds(
    E: _Array, labels: _Labels, growth: float, total_gamma: float, p: int, options: _Options
) -> _Rounds:
    """Add near pairs under the metric so far, make one round, and again; then solve at rank p.

    Earlier pairs are kept, so that the rows which one round pushed apart do not return.
    A low rank is imposed only on the last pick: neighbours in a poor subspace would mislead.
    """
    pairs = _nearest_pairs(E, np.eye(E.shape[1]), labels, growth, options)
    problem = _per_pair(pairs, total_gamma, options.method)
    U, w = _first_guess(problem, min(p + _PICKING_DIRECTIONS, E.shape[1]), options.rng)
    for _ in range(1, _PICKS):
        U, w, objective, _ = next(_rounds(problem, U, w, options))
        yield U, w, objective, False
        more = _nearest_pairs(E, U * np.sqrt(w), labels, growth, options)
        pairs = _Pairs(*map(np.concatenate, zip(pairs, more, strict=True)))
        problem = _per_pair(pairs, total_gamma, options.method)
    yield from _rounds(problem, *_cut(U, w, E, p), options)


def _nearest_pairs(
    E: _Array, root: _Array, labels: _Labels, growth: float, options: _Options
) -> _Pairs:
    """Pair some anchors with their nearest rows of both kinds, under the metric ``root root'``.

    An anchor's radius lies midway between its last similar and its first dissimilar partner.
    """
    (sample,) = labels.samples(int(growth * _SAMPLE_ROWS), options.rng)
    E = E[sample.rows]
    anchors = _draw(sample.classes, _ANCHORS, options.rng)
    mapped, anchors, near = _near_triplets(_product(E, root), sample, options.n_jobs, anchors)
    if not len(anchors):  # one pair that any metric meets
        return _Pairs(0 * E[:1], np.ones(1), np.ones(1))
    P, Q = _squared_distances(mapped, anchors, near[:, :_PAIRS].copy())  # each (nth, anchor)
    radius = (P.max(axis=0) + Q[0]) / 2

    # Each anchor's distances get a unit of their own, or far anchors would rule the squared
    # loss. A usual radius keeps anchors in crowded places from ruling it instead.
    unit = (radius + np.percentile(radius, _USUAL_RADIUS)) / 2 + _TINY32

    kind, nth, a = np.nonzero(near[:, :_PAIRS] != anchors)  # one entry a pair
    Z = _weighted(E[anchors[a]] - E[near[kind, nth, a]], unit[a] ** -0.5)
    sign = np.where(kind == _SIMILAR, 1.0, -1.0)
    return _Pairs(Z, sign, (1 - _GAP * sign) * (radius / unit)[a])


def _cut(U: _Array, w: _Array, E: _Array, p: int) -> tuple[_Array, _Array]:
    """Keep the p directions along which the rows E spread most under the metric."""
    if len(w) <= p:
        return U, w
    root = U * np.sqrt(w)
    _, axes = np.linalg.eigh(np.cov(E @ root, rowvar=False))
    U, singular_values, _ = np.linalg.svd(root @ axes[:, -p:], full_matrices=False)
    return U, singular_values**2


# ---- The length of a fit, the same in both modules
#
# While a fit has somewhere to go, each cycle moves the metric the way the last one did. A cycle
# that does not is a stall: its move was mostly the noise of its sample.

_LEAST_CYCLES = 4  # that any table may get; fewer stop short
_MOST_CYCLES = 32  # by default; more still gain on some large tables, but slowly
_ROWS_PER_CYCLE = 8  # for each column; with fewer, the cycles would agree on the table's noise
_MOST_GROWTH = 8  # of a sample, whose search takes time in proportion
_LARGE = 3  # times a sample's rows, beyond which the first samples share few of them
_POWER_RATE = 3  # of the power that a large table keeps, for each unit of agreement
_LEAST_POWER = 0.03  # that it keeps all the same; SMML's gamma must stay above 0
_LEAST_WEIGHT = 1e-8  # of a direction, as a share of all; rounding would lose a lighter one
_MOST_LOG = 14  # of a raised eigenvalue, either way, so that rounding leaves M definite
_RECENCY = 4  # the last cycle counts about this many times as much as in a plain mean


class _Course(NamedTuple):
    """Where a fit stands after a cycle."""

    mean: _Array  # of the cycles' metrics
    growth: int  # how many times its first size a sample now is
    agreement: float  # the greatest of any two cycles in a row; 1 before there are two

    def power(self) -> float:
        """Return the power of the mean that a large table keeps."""
        return np.clip(_POWER_AT_0 + _POWER_RATE * self.agreement, _LEAST_POWER, 1)


def _cycles(
    move: Callable[[_Array, int], tuple[_Array, Any]], d: int, count: int
) -> Iterator[tuple[_Course, Any]]:
    """Move a metric from I, at most `count` times, until it has stalled `_MOST_STALLS` times.

    ``move(R, growth)`` learns from a fresh sample under the metric R R'. It returns T, for which
    R T is the new root, and a report. After each stall the samples are twice as large, so that they
    show finer detail.
    """
    R = mean = np.eye(d)
    last_T = None
    agreements: list[float] = []
    stalls = 0
    growth = 1
    for cycle in range(1, count + 1):
        T, report = move(R, growth)
        if last_T is not None:
            agreements.append(_agreement(last_T, T))
            stalls += agreements[-1] < _STALL
        last_T = T
        R = R @ T
        growth = min(2**stalls, _MOST_GROWTH)
        mean = _running_mean(mean, _definite_square(R), cycle)
        yield _Course(mean, growth, max(agreements, default=1)), report
        if stalls == _MOST_STALLS:
            return


def _agreement(last_T: _Array, T: _Array) -> float:
    """Return the cosine of two moves in a row: 1 if they go the same way, and -1 if one undoes.

    Where the metric between them is I, the last move was to ``last_T' last_T`` and the new one is
    to ``T T'``. A multiple of I changes no neighbour, so it is taken out of both.
    """
    moves = last_T.T @ last_T, T @ T.T
    last, new = (move - move.diagonal().mean() * np.eye(len(T)) for move in moves)
    return np.vdot(last, new) / (np.linalg.norm(last) * np.linalg.norm(new) + _NEGLIGIBLE)


def _cycle_limit(classes: _Array, d: int) -> int:
    """Return how many cycles some rows of d columns can bear."""
    return max(_evidence(classes) // (_ROWS_PER_CYCLE * d), _LEAST_CYCLES)


def _warn_if_never_agreed(course: _Course) -> None:
    if course.agreement < 0:
        _warn(
            "the steps on different samples never agreed, so little was learned: the start may be "
            "best already, or the labels mostly wrong. To learn all the same, pass strength=1 to "
            "ldmlt or a gamma to smml"
        )


def _definite_square(R: _Array) -> _Array:
    """Return the metric R R', with every direction kept however often it has been shrunk."""
    F = R @ R.T
    return F + _LEAST_WEIGHT * np.trace(F) * np.eye(len(F))


def _running_mean(mean: _Array, F: _Array, cycle: int) -> _Array:
    """Add a cycle's metric to the mean of all, which evens out the noise of their samples.

    The mean is harmonic, ``((1 - share) mean^-1 + share F^-1)^-1``, as that has the least LogDet
    divergence from the metrics. It leans to the later cycles, which have come farther.
    """
    share = _RECENCY / (_RECENCY + cycle - 1)  # all of it, in the first cycle
    mixed = (1 - share) * F + share * mean  # the bracket above is F^-1 mixed mean^-1
    return mean @ np.linalg.solve(mixed, F)


def _raised(F: _Array, exponent: float) -> _Array:
    """Raise a metric to a power, within bounds that keep it definite."""
    if exponent == 1:
        return F
    values, vectors = np.linalg.eigh(F)
    return vectors * _bounded_power(values, exponent) @ vectors.T


def _bounded_power(values: _Array, exponent: float) -> _Array:
    logs = np.log(np.maximum(values, _NEGLIGIBLE, dtype=float))
    return np.exp(np.clip(exponent * logs, -_MOST_LOG, _MOST_LOG))


# ---- Problems (3) and (7), with any regulariser

_REGULARIZERS = {  # each gives R, and its gradient
    "frobenius": lambda w: (np.sum((w - 1) ** 2), 2 * (w - 1)),
    "logdet": lambda w: (np.sum(w - np.log(w) - 1), 1 - 1 / w),
    "trace": lambda w: (np.sum(w), np.ones(len(w))),
}


class _Problem(NamedTuple):
    """Problem (3) or (7), as a function of w and of the pairs' distances.

    At the optimum of (3) each slack is as near its target as the constraint allows, so
    the slack term is gamma times the squared violations. The hinge of (7) is rounded into a
    parabola over violations from 0 to `smoothing`, as the true one has no curvature.
    """

    pairs: _Pairs  # Z may be float32, which halves the time and the memory
    gamma: float
    method: _Method
    smoothing: float = _NEGLIGIBLE

    def squares(self, U: _Array) -> _Array:
        """Return Y**2, whose product with w is the pairs' distances."""
        return _product(self.pairs.Z, U) ** 2

    def regularize(self, w: _Array) -> tuple[float, _Array]:
        """Return R and its gradient. Where either is infinite R is, so line searches back off."""
        with np.errstate(all="ignore"):
            answer = self.method.regularizer(w.copy())
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        _require(is_pair, "regularizer's result", "a pair (value, gradient)", type(answer))
        value, gradient = answer
        shape = np.shape(gradient)
        _require(shape == w.shape, "regularizer's gradient", f"of w's shape, {w.shape}", shape)
        is_finite = np.isfinite(gradient).all() and np.isfinite(value)
        if not is_finite and np.all(w == 1):
            raise ValueError("regularizer's value and gradient must be finite at w = 1, the start")
        return value if is_finite else np.inf, np.array(gradient, float)

    def objective(self, distances: _Array, w: _Array) -> float:
        r = self.pairs.violations(distances)
        losses = r * r  # equation (3)
        if self.method.is_hinge:
            inner = np.minimum(r, self.smoothing)
            losses = r - inner + inner * inner / (2 * self.smoothing)  # equation (7)
        return float(self.regularize(w)[0] + self.gamma * losses.sum())

    def violated(self, distances: _Array) -> tuple[_Array, _Array, _Array]:
        """Return the violated pairs, with the loss's slope and curvature in their z'Mz."""
        violations = self.pairs.violations(distances)
        violators = np.flatnonzero(violations > 0)
        r = violations[violators]
        slope = 2 * r
        curvature = np.full(len(r), 2.0)
        if self.method.is_hinge:
            slope = np.minimum(r / self.smoothing, 1)
            curvature = np.where(r < self.smoothing, 1 / self.smoothing, 0)
        return violators, self.gamma * self.pairs.sign[violators] * slope, self.gamma * curvature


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
_START_DIRECTIONS = 64  # beyond its rank, among which a low-rank start is chosen
_ARMIJO = 1e-4  # the share of the promised decrease that a step must deliver, as is usual
_TRIES = 20  # of a line search, after which its step is a millionth
_TAU_GROWTH = 1.5  # a search on U starts at this many times the last step, so that tau recovers
_DIFFERENCE = 1e-6  # the relative step that measures R's curvature, well above rounding
_DAMPING = 0.1  # bounds a Newton step where the objective is flat
_LEAST_GAP = 1e-3  # squared, between two w and as a share of their mean, when judging curvature


def _batch(problem: _Problem, U: _Array, w: _Array, tol: float) -> _Rounds:
    """Alternate between U and w, on all pairs at once. Problem (3)'s objective never rises.

    The hinge is solved through ever narrower smoothings. A smoothed hinge lies below the
    true one, so the difference between the two bounds what further narrowing can gain.
    """
    smoothed = problem
    if problem.method.is_hinge:
        size = float(np.mean(problem.pairs.b + _product(problem.squares(U), w)))
        smoothed = problem._replace(smoothing=_FIRST_SMOOTHING * size + _NEGLIGIBLE)
    allowed_share = np.clip(_SMOOTHING_TOLS * tol, *_SMOOTHING_RANGE)
    tau = 0.5
    while True:
        state = _w_step(smoothed, U, w)
        history = [state.objective]
        while not _has_settled(history, _BATCH_WINDOW, tol):
            state, tau = _u_step(smoothed, _align(smoothed, state), min(_TAU_GROWTH * tau, 1))
            history.append(state.objective)
            U, w, distances, _ = state
            objective = problem.objective(distances, w)
            is_narrow = objective - state.objective <= allowed_share * abs(objective)
            yield U, w, objective, is_narrow and _has_settled(history, _BATCH_WINDOW, tol)
        smoothed = smoothed._replace(smoothing=_NARROWING * smoothed.smoothing)


def _first_guess(problem: _Problem, p: int, rng: _Rng) -> tuple[_Array, _Array]:
    """Start at w = 1, with U along the eigenvectors of the loss's gradient in M.

    At low rank they are sought among the differences' leading directions, which keeps
    d x d matrices out, and the p along which the loss falls fastest are taken.
    """
    Z = problem.pairs.Z
    d = Z.shape[1]
    count = min(p + _START_DIRECTIONS, d)
    basis = np.eye(d) if count == d else _leading_span(Z, count, rng)
    distances = problem.squares(basis).sum(axis=1) * p / count  # the mean over all rank-p starts
    return _steepest_axes(problem, basis, distances)[:, :p], np.ones(p)


def _steepest_axes(problem: _Problem, basis: _Array, distances: _Array) -> _Array:
    """Turn a basis to the eigenvectors of the loss's gradient in M, ``sum(slope z z')``.

    The direction along which the loss falls fastest comes first.
    """
    violators, slope, _ = problem.violated(distances)
    Y = _product(problem.pairs.Z[violators], basis)
    _, axes = np.linalg.eigh(_floats(Y.T @ _weighted(Y, slope)))
    return basis @ axes


def _align(problem: _Problem, state: _State) -> _State:
    """Turn the columns whose w is 0 to the gradient's eigenvectors, leaving M as it is.

    U has no gradient among them, so a mix of them that would help could stay hidden.
    """
    U = state.U.copy()
    idle = state.w == 0
    if idle.sum() > 1:
        U[:, idle] = _steepest_axes(problem, U[:, idle], state.distances)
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
    violators, slope, curvature = problem.violated(state.distances)
    squares = squares[violators]
    gradient = R_gradient + _product(squares.T, slope)
    squares *= np.sqrt(curvature, dtype=squares.dtype)[:, None]  # in place, as they are large
    hessian = _floats(squares.T @ squares)

    nudge = _DIFFERENCE * (w + _DIFFERENCE)
    _, nudged_gradient = problem.regularize(w + nudge)
    R_curvature = np.abs(nudged_gradient - R_gradient) / nudge
    is_free = (w > 0) | (gradient < 0)
    reach = w + (w.mean() or 1.0)  # if all w are 0, they must still be able to leave it
    damping = np.where(is_free, _DAMPING * np.abs(gradient) / (reach + _NEGLIGIBLE), 0)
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
        if promise <= _rounding(problem.pairs.Z) * abs(state.objective):
            break
        trial = _w_step(problem, _cayley(U, G, tau), w)
        if trial.objective <= state.objective - _ARMIJO * promise:
            return trial, tau
        tau /= 2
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
    violators, slope, loss_curvature = problem.violated(state.distances)
    Z = problem.pairs.Z[violators]
    Y = _product(Z, U)
    S = _floats(Y.T @ _weighted(Y, slope))
    curved = _weighted(Y, loss_curvature**0.25) ** 2
    stiffness = curved.T @ curved  # sum(curvature y_i^2 y_j^2)

    # Turning columns into each other.
    gap = w - w[:, None]
    S_jj = S.diagonal()
    gradient = gap * S
    curvature = 2 * (gap**2 + _LEAST_GAP * w.mean() ** 2) * stiffness
    curvature += np.abs(gap * (S_jj[:, None] - S_jj)) + 2 * np.abs(gradient)

    # Tilting them out of the span.
    if p < d:
        rest = (_squared_norms(Z) - _squared_norms(Y)).clip(0) / (d - p)
        rest_stiffness = _product(curved.T, np.sqrt(loss_curvature) * rest)
        tilt_gradient = 2 * w * (Z.T @ _weighted(Y, slope) - U @ S)
        tilt_curvature = 4 * w**2 * rest_stiffness + 2 * w * np.abs(slope @ rest - S_jj)
        tilt_curvature += 2 * np.linalg.norm(tilt_gradient, axis=0)
        gradient = np.vstack([gradient, tilt_gradient])
        curvature = np.vstack([curvature, np.broadcast_to(tilt_curvature, (d, p))])
    return gradient, curvature + _NEGLIGIBLE


def _weighted(A: _Array, weights: _Array) -> _Array:
    """Multiply each row of A by its weight, in the precision of A."""
    return A * weights.astype(A.dtype)[:, None]


def _rounding(A: _Array) -> float:
    """Return the relative error to expect of a long sum in the precision of A."""
    return 16 * float(np.finfo(A.dtype).eps)


# ---- The choice of start, the same in both modules
#
# A fit's steps are local, and cannot recover from a wrong start. So the rescaled columns give way
# to the raw ones, or to whitened ones, if those meet clearly more of some triplets.

_TRIAL_ROWS = 512  # at random, among which starts are compared, to a per cent or two
_RAW_LEAD = 0.02  # the further share of the triplets that raw columns must meet,
_WHITENED_LEAD = 0.1  # and whitened ones; the steps make up a smaller lead, with less noise
_ONE_UNIT_COLUMNS = 15  # that must share the raw distance; in mixed units, a few rule it
_ROWS_PER_VARIANCE = 8  # fewer make a direction look narrow by chance
_FAINTEST = 1e-6  # variance that is whitened, as a share of the mean; less may be rounding


def _choose_start(
    Z: Any,
    classes: _Array,
    start: _Start,
    share_met: Callable[[_Array], float],
    weigh: Callable[[Any], _Array],
    options: _Options,
    whitened_lead: float = _WHITENED_LEAD,
) -> tuple[_Start, _Array, _Array]:
    """Choose among a start's candidates by their `share_met`, and let `weigh` weigh the columns.

    Returns the start, the weights, and the rows Y in which those two make the identity. The tamed
    rows Z are changed in place.
    """
    chosen = "rescaled"
    if "raw" in start.candidates and _has_one_unit(start.columns.spread):
        spread = start.columns.spread
        to_raw = np.float32(spread / spread.max())
        if share_met(Z * to_raw) > share_met(Z) + _RAW_LEAD:
            chosen = "raw"
            start = start._replace(scale=np.where(spread > 0, 1, _CONSTANT_SCALE))
            Z *= to_raw

    weights = weigh(Z) if start.weighs_columns else np.ones(Z.shape[1], np.float32)
    start = _with_directions(start, Z, classes, options.rng)
    Y = start.coordinates(Z)

    if "whitened" in start.candidates:
        some = _less_its_mean(_enough_of(Y, options.rng))
        variances, axes = _measured_scatter(some, len(some), _FAINTEST)
        R = axes / np.sqrt(variances)
        whitened = _product(Y, R)
        whitened -= _centre(whitened)  # an offset in which all rows agree has been inflated
        if share_met(whitened) > share_met(Y) + whitened_lead:
            chosen = "whitened"
            start = start._replace(scale=start.scale / weights, R=R)  # R fits the weighted columns
            weights = np.ones_like(weights)
            Y = whitened
    _say(options.verbose and bool(start.candidates), f"start: {chosen} columns")
    return start, weights, Y


def _standardized(start: _Start, standardize: bool | None) -> _Start:
    """Apply the caller's `standardize` to a rescaled start. Only a raw one depends on units."""
    if standardize is None:
        return start._replace(weighs_columns=True, candidates=("raw", "whitened"))
    if standardize:
        return start._replace(weighs_columns=True, candidates=("whitened",))
    return start._replace(scale=np.ones_like(start.scale))


def _has_one_unit(spread: _Array) -> bool:
    """Tell whether the raw distance has many columns, by their effective number.

    That is the square of the sum of their parts, over the sum of the squares: k for k equal parts.
    """
    parts = (spread / _as_scale(spread.max())) ** 2
    return parts.sum() ** 2 > _ONE_UNIT_COLUMNS * (parts @ parts)


def _share_met(E: _Array, samples: list[_Sample]) -> float:
    """Return the share of the samples' near triplets that the rows E meet. A tie counts a half.

    Triplets of far rows would not tell two starts apart where a class has several clusters.
    """
    met = 0
    for sample in samples:
        block = _near_triplets(E[sample.rows], sample, n_jobs=1)
        P, Q = np.where(block.near != block.anchors, _squared_distances(*block), np.nan)
        outcomes = (1 + np.sign(Q - P[:, None])) / 2  # (similar, dissimilar, anchor)
        met += np.nanmean(outcomes, axis=(0, 1)).sum()
    return met / sum(len(sample.rows) for sample in samples)


def _measured_scatter(Z: _Array, row_count: int, least: float) -> tuple[_Array, _Array]:
    """Do as `_scatter`, but let no variance be so small that whitening would inflate chance.

    The `row_count` rows that make up Z can measure only the largest variances. So the last of
    those is added to all, and so is the `least` share of their mean.
    """
    variances, axes = _scatter(Z)
    last_measured = variances[-min(row_count // _ROWS_PER_VARIANCE + 1, len(variances))]
    return variances + last_measured + least * variances.mean(), axes


def _scatter(Z: _Array) -> tuple[_Array, _Array]:
    """Return the eigenvalues and eigenvectors of the mean of zz' over the rows of Z."""
    Z = _floats(Z)
    variances, axes = np.linalg.eigh(Z.T @ Z / len(Z))
    return variances.clip(0) + _TINY32, axes


# ---- Preparing the rows, the same in both modules

_POOL_ROWS = 2**16  # that a fit learns from; its samples could not make use of more
_POOL_CELLS = 2**23  # which bound the memory of a wide pool, unless too few rows would be left
_MOST_LEAD = 4  # times the rest of its class that one group may have in the pool
_ROWS_PER_CASE = 10  # that count as evidence, at most, for each row outside the largest class
_ENOUGH_ROWS = 4096  # to stand for all in a scale, a scatter or a basis, to a few per cent
_COLUMN_ROUNDS = 3  # in which the columns are weighed; each finds better neighbours
_COLUMN_ROWS = 1536  # of a sample that weighs them; with fewer, faint columns are missed
_CHANCE = 3.0  # standard errors that are put down to chance, as many columns are tested
_COLUMN_RATE = 0.08  # of the change in a column's log weight, for each further standard error,
_COLUMN_LIMIT = 0.3  # up to this in a round
_MOST_DIRECTIONS = 384  # that a dense fit learns in; more cost the cube of their number
_PARTING = 3.0  # times its mean that a class is moved, so that a faint difference leads


def _pool(X: Any, classes: _Array, groups: _Array, rng: _Rng) -> _Array:
    """Draw the rows that a fit learns from.

    A group is first thinned to a few times the rest of its class. Otherwise a sample of the class
    would often hold that group alone, and so no similar rows.
    """
    part = _numbered(groups, classes)
    own = np.bincount(part)[part]  # the rows that share each row's class and group
    rest = np.bincount(classes)[classes] - own
    chance_to_stay = np.where(rest == 0, 1, _MOST_LEAD * rest / own)
    rows = np.flatnonzero(rng.random(len(classes)) < chance_to_stay)
    return rows[_draw(classes[rows], _pool_size(X), rng)]


def _evidence(classes: _Array) -> int:
    """Return how many rows some labels are worth.

    A row with no classmate teaches nothing. And beside a few known cases, the triplets of all the
    other rows end in the same few.
    """
    sizes = np.bincount(classes)
    cases = len(classes) - sizes.max()
    return min(sizes[sizes > 1].sum(), _ROWS_PER_CASE * cases)


def _pool_size(X: Any) -> int:
    """Return how many rows like these a pool holds. Of sparse ones, only stored cells count."""
    return int(np.clip(_POOL_CELLS * X.shape[0] / (X.size + 1), _ENOUGH_ROWS, _POOL_ROWS))


def _weigh_columns(Z: _Array, labels: _Labels, options: _Options) -> _Array:
    """Stretch the columns that clearly part the classes, and shrink others; return their weights.

    A useful column makes up more of the distance to an anchor's near dissimilar rows than
    of that to its similar ones. A t-test over the anchors tells that from chance. With one
    number a column to learn, it finds a few real columns among many, where a full matrix
    would fit the noise first.
    """
    weights = np.ones(Z.shape[1], np.float32)
    for _ in range(_COLUMN_ROUNDS):
        gains = []
        evidence = 0
        for sample in labels.samples(_COLUMN_ROWS, options.rng):
            E, anchors, near = _near_triplets(Z[sample.rows] * weights, sample, options.n_jobs)
            own = E[anchors]
            shares = np.zeros((2, *own.shape), np.float32)  # (kind, anchor, column)
            for nth in range(_NEIGHBOURS):
                shares += (E.take(near[:, nth], axis=0) - own) ** 2
            shares /= shares.sum(axis=2, keepdims=True)
            gains.append(shares[_DISSIMILAR] - shares[_SIMILAR])
            evidence += min(_evidence(sample.classes), len(anchors))
        gain = np.concatenate(gains)  # (anchors, columns)
        if evidence:
            standard_error = gain.std(axis=0, dtype=float) / np.sqrt(evidence)
            t = gain.mean(axis=0) / (standard_error + _NEGLIGIBLE)
            change = _COLUMN_RATE * _beyond(t, _CHANCE)
            weights *= np.exp(change.clip(-_COLUMN_LIMIT, _COLUMN_LIMIT))
    Z *= weights
    return weights


def _beyond(evidence: _Array, chance: Any) -> _Array:
    """Keep only the part of some evidence that lies beyond chance, on either side of 0."""
    return evidence - evidence.clip(-chance, chance)


def _parted(A: _Array, classes: _Array) -> _Array:
    """Centre the rows, and move their classes apart."""
    A = _less_its_mean(A)
    members = sparse.csr_array((np.ones(len(A), A.dtype), (classes, np.arange(len(A)))))
    means = (members @ A) / members.sum(axis=1).clip(1)[:, None]
    A += _PARTING * means[classes]
    return A


# ---- Wide rows

_LEADING_PASSES = 2  # of the subspace iteration; its directions need not be exact


def _with_directions(start: _Start, Z: _Array, classes: _Array, rng: _Rng) -> _Start:
    """Give a start its U, if it needs one: the leading directions once classes are moved apart."""
    if start.rank is None:
        return start
    rows = _draw(classes, _ENOUGH_ROWS, rng)
    parted = _parted(Z[rows], classes[rows])
    return start._replace(U=_leading_span(parted, min(start.rank, len(rows)), rng))


def _leading_span(Z: _Array, count: int, rng: _Rng) -> _Array:
    """Return orthonormal columns that about span the leading directions of the rows of Z."""
    basis = rng.standard_normal((Z.shape[1], count))
    for _ in range(_LEADING_PASSES):
        basis, _ = np.linalg.qr(_floats(Z.T @ _product(Z, basis)))
    return basis


# ---- Given pairs

_MOST_PAIRS = 2**17  # that a fit learns from; more would only cost time and memory
_GIVEN_GAMMA = 0.01  # times (pairs / columns)^2, since few pairs can all be met by chance,
_MOST_GIVEN_GAMMA = 100.0  # but at most this, from where the regulariser hardly counts,
_MINED_GAMMA = 2.0  # or this for mined pairs, whose optimum is worse than no learning
_GIVEN_TARGETS = (0.4, 1.4)  # times a pair's own distance, so that each pair has to move


class _Given(NamedTuple):
    """A caller's pairs."""

    pairs: _Array  # (m, 2) row numbers
    sign: _Array
    b: _Array | None  # their targets, if they have any


def _kept_pairs(given: _Given, rng: _Rng) -> _Given:
    """Keep the majority's answer on each pair, once for each target, and not too many."""
    pairs, sign, b = given
    first, second = pairs.T
    questions = _numbered(np.minimum(first, second), np.maximum(first, second))
    variants = questions if b is None else _numbered(questions, _encode(b))
    kept = _majority(questions, sign > 0, variants)
    kinds = np.where(sign[kept] > 0, _SIMILAR, _DISSIMILAR)
    kept = kept[_draw(kinds, _MOST_PAIRS, rng)]
    return _Given(pairs[kept], sign[kept], None if b is None else b[kept])


def _fit_given(X: _Array, given: _Given, start: _Start, options: _Options) -> _Array:
    """Take as M0 what the pairs say in closed form, and solve from there."""
    rng = options.rng
    d = X.shape[1]
    pool, pairs = _pool_of_given(given.pairs, len(X), rng)
    Z = _tame(X, pool, start)
    judged = _judged(start.coordinates(Z), *_both_kinds(pairs, given.sign, len(Z), rng), rng)
    if judged.classes is not None and given.b is None:  # targets belong to the pairs as given
        _say(options.verbose, "pairs: drawn anew from their classes; solve takes them as given")
        triplets = _random_triplets(judged.classes, len(pairs), rng)
        pairs = np.where(given.sign[:, None] > 0, triplets[:, :2], triplets[:, ::2])
        judged = judged._replace(similar=_enough_of(triplets[:, :2], rng))
    gamma = options.gamma or _given_gamma(given.sign, d, judged.is_mined)
    _say(
        options.verbose, f"pairs: {'mined' if judged.is_mined else 'not mined'}, gamma {gamma:.3g}"
    )

    def pose(M0: _Start) -> tuple[_Array, _Pairs, _Start]:
        """Return the rows and the pairs where M0 is I, and M0 at the size of the targets."""
        rows = _tame(X, pool, M0) if given.b is None else _centred(X[pool]) / M0.scale
        E = M0.coordinates(rows)
        posed, size = _posed(_differences(E, pairs), given.sign, given.b, M0.weighs_columns)
        return E, posed, M0._replace(scale=M0.scale * size)

    if given.b is not None and options.rank is None:  # a part outside U would spoil the targets
        start = start._replace(rank=None)
    E, posed, M0 = pose(_first_metric(Z, judged, start, options) if start.R is None else start)
    problem = _per_pair(posed, gamma * d, options.method)
    p = _lowered_rank(posed.Z, options)
    rounds = _rounds(problem, *_first_guess(problem, p, rng), options)
    U, w = _run(rounds, partial(_in_callers_units, M0, options), options)

    is_trusted = options.gamma is not None or not judged.is_mined
    if not (is_trusted or _is_sound(E @ (U * np.sqrt(w)), judged, rng)):
        E, _, M0 = pose(start._replace(U=M0.U))  # the start, at the caller's rank and targets
        U = _leading_span(E, p, rng)
        w = np.ones(p)
    return _in_callers_units(M0, options, U, w)


def _both_kinds(pairs: _Array, sign: _Array, n: int, rng: _Rng) -> tuple[_Array, _Array]:
    """Return the similar and the dissimilar pairs among n rows, with stand-ins for none."""
    similar = pairs[sign > 0]
    dissimilar = pairs[sign < 0]
    if not len(similar):
        similar = np.zeros((1, 2), int)  # a row and itself, which say nothing
    if not len(dissimilar):
        dissimilar = rng.integers(n, size=(_ENOUGH_ROWS, 2))
    return similar, dissimilar


def _given_gamma(sign: _Array, d: int, is_mined: bool) -> float:
    """Pairs of one kind alone could only shrink M, or only stretch it, so they count little."""
    squared_pairs = 4 * (np.sum(sign > 0) + 1) * (np.sum(sign < 0) + 1)
    return min(_GIVEN_GAMMA * squared_pairs / d**2, _MINED_GAMMA if is_mined else _MOST_GIVEN_GAMMA)


def _first_metric(Z: _Array, judged: _Judged, start: _Start, options: _Options) -> _Start:
    """Join the chosen start, the columns' weights and the closed form into one M0."""
    start, weights, Y = _choose_given_start(Z, judged, start, options)
    R = _closed_form(Y, judged, Z.shape[1], options.rng)
    return start._replace(scale=start.scale / weights, R=R if start.R is None else start.R @ R)


def _posed(
    Z: _Array, sign: _Array, b: _Array | None, is_standardized: bool
) -> tuple[_Pairs, float]:
    """Rescale the differences Z, in place, and their targets, so that gamma is free of units.

    A standardized M0 is brought to the size of a caller's targets. The second result is the
    factor by which that makes the columns' scale grow.
    """
    lengths = _squared_norms(Z)
    if b is None:  # each pair is its own unit, or far pairs would rule the squared loss
        b = np.where(sign > 0, *_GIVEN_TARGETS)
        lengths[lengths == 0] = 1
        Z /= np.sqrt(lengths * b.mean())[:, None]
        return _Pairs(Z, sign, b / b.mean()), 1
    length = lengths.mean() or 1.0
    target = b.mean() or length
    unit = length if is_standardized else target
    Z /= np.sqrt(unit)
    return _Pairs(Z, sign, b / target), np.sqrt(unit / target)


# ---- What given pairs say, the same in both modules
#
# `similar` and `dissimilar` are (m, 2) row numbers. The rows of P and Q are their differences.

_MINED = 0.47  # if the start meets a smaller share of them, judgements were picked for being hard
_GIVEN_LEAD = 0.05  # of a whitened start; it shows less on far pairs than on near triplets
_CONFLICTS = 0.05  # the share of dissimilar pairs that may lie within what is taken for a class
_LARGE_CLASSES = 0.15  # hold this share of shuffled pairs, which is far above `_CONFLICTS`
_SOUND = 0.6  # the least share in which similar pairs must beat random ones, once learned,
_MOST_CHANCE = 0.3  # and the most that is added to it for chance
_LEAST_SPREAD = 0.1  # as a share of the mean, lest a column where pairs agree take all the weight
_LEAST_VARIANCE = 1e-3  # as a share of the mean, for a direction in which they agree exactly
_EUCLIDEAN_SHARE = 0.05  # that every direction keeps, or weak pairs would only inflate noise
_HALF_POWER_COLUMNS = 60  # more columns fit more noise, so at this many only the root is kept
_HALF_POWER_PAIRS = 5  # and so it is from as few similar pairs as these


class _Judged(NamedTuple):
    """Enough of a caller's pairs of each kind, and how they seem to have been picked."""

    similar: _Array
    dissimilar: _Array
    is_mined: bool
    classes: _Array | None  # that mined ones join up into


def _judged(E: _Array, similar: _Array, dissimilar: _Array, rng: _Rng) -> _Judged:
    """Look at some pairs under the start, in which the rows are E."""
    some = _enough_of(similar, rng), _enough_of(dissimilar, rng)

    # A few pairs easily fall short of a half by chance.
    standard_error = np.sqrt(1 / 12 / min(map(len, some)))
    is_mined = _share_nearer(E, *some) < min(_MINED, 0.5 - 2 * standard_error)
    classes = _joined_classes(similar, dissimilar, len(E)) if is_mined else None
    return _Judged(*some, is_mined, classes)


def _majority(questions: _Array, answers: _Array, variants: _Array) -> _Array:
    """Return where the answers, True or False, lie that are not outvoted on their question.

    An answer that is repeated for the same variant of a question is listed once.
    """
    votes = np.where(answers, 1, -1)
    lead = np.bincount(questions, votes)[questions]
    kept = np.flatnonzero(votes * lead >= 0)  # in a tie, both answers stay
    _, once = np.unique(2 * variants[kept] + answers[kept], return_index=True)
    return kept[once]


def _pool_of_given(given: _Array, n: int, rng: _Rng) -> tuple[_Array, _Array]:
    """Return the rows that were judged and some others, and the judgements as places among them."""
    is_in_pool = np.zeros(n, bool)
    is_in_pool[given] = True
    is_in_pool[_enough_of(np.arange(n), rng)] = True
    places = np.cumsum(is_in_pool) - 1
    return np.flatnonzero(is_in_pool), places[given]


def _differences(E: _Array, pairs: _Array) -> _Array:
    return E[pairs[:, 0]] - E[pairs[:, 1]]


def _share_nearer(E: _Array, first: _Array, second: _Array) -> Any:
    """Return the chance that one of the first pairs is the nearer. A tie counts a half."""
    P, Q = (_squared_norms(_differences(E, pairs)) for pairs in (first, second))
    P.sort()
    return np.mean(P.searchsorted(Q, "left") + P.searchsorted(Q, "right")) / (2 * len(P))


def _joined_classes(similar: _Array, dissimilar: _Array, n: int) -> _Array | None:
    """Return the classes that the similar pairs join up into, unless dissimilar ones deny them.

    Judgements that were mined for being hard teach the opposite of the metric that mined them.
    Those that are drawn anew from such classes have no such bias.
    """
    ends = similar.T.astype(np.int32)  # SciPy 1.11.1 and 1.11.2 misread 64-bit indices
    links = sparse.coo_array((np.ones(len(similar)), ends), (n, n))
    _, classes = connected_components(links)
    first, second = classes[dissimilar.T]
    return classes if np.mean(first == second) <= _CONFLICTS else None


def _is_sound(E: _Array, judged: _Judged, rng: _Rng) -> bool:
    """Tell mined judgements from swapped ones, which look the same at the start; warn of those.

    They are sound if they join up into a few large classes, which swapped ones would deny.
    Otherwise learning must have brought the similar pairs nearer than random ones, in E.
    """
    similar, dissimilar, _, classes = judged
    if classes is not None:
        first, second = classes[dissimilar.T]
        if np.mean(first == rng.permutation(second)) > _LARGE_CLASSES:
            return True

    # Random pairs are made by shuffling the partners, of each kind in turn. Similar pairs then
    # mostly stay similar if one class holds most rows, and mined dissimilar ones stay near.
    shuffled = (np.resize(kind, (_ENOUGH_ROWS, 2)) for kind in (similar, dissimilar))
    share = max(_share_nearer(E, similar, rng.permuted(pairs, axis=0)) for pairs in shuffled)
    by_chance = min(2 * E.shape[1] / len(dissimilar), _MOST_CHANCE)  # a few are easily met
    if share >= _SOUND + by_chance:
        return True
    _warn(
        "even after learning, the similar rows are hardly nearer than random ones, so the starting "
        "metric is returned. Similar and dissimilar may be swapped, or many may be wrong answers; "
        "to learn all the same, pass strength=1 to ldmlt or a gamma to smml"
    )
    return False


def _choose_given_start(
    Z: _Array, judged: _Judged, start: _Start, options: _Options
) -> tuple[_Start, _Array, _Array]:
    """Do as `_choose_start` by a caller's pairs. Mined ones would favour any other start."""
    if judged.is_mined:
        start = start._replace(candidates=())
    share_met = partial(_share_nearer, first=judged.similar, second=judged.dissimilar)
    weigh = partial(_weigh_by_pairs, judged=judged)
    return _choose_start(Z, np.zeros(len(Z), int), start, share_met, weigh, options, _GIVEN_LEAD)


def _weigh_by_pairs(Z: _Array, judged: _Judged) -> _Array:
    """Stretch each column by how much more Q spreads in it than P does; return the weights."""
    P_squared = _differences(Z, judged.similar) ** 2
    Q_squared = _differences(Z, judged.dissimilar) ** 2
    spreads = np.array([P_squared.mean(axis=0), Q_squared.mean(axis=0)], float)
    in_P, in_Q = spreads + _LEAST_SPREAD * spreads.mean() + _NEGLIGIBLE

    # A few pairs easily miss a heavy tail. The normal law gives a square the relative variance 2.
    relative_variance = Q_squared.var(axis=0) / (spreads[1] ** 2 + _NEGLIGIBLE)
    variance = relative_variance.clip(2) * (1 / len(P_squared) + 1 / len(Q_squared))
    evidence = _beyond(np.log(in_Q / in_P), _CHANCE * np.sqrt(variance))
    weights = np.exp(evidence / 2, dtype=np.float32)
    Z *= weights
    return weights


def _closed_form(Y: _Array, judged: _Judged, d: int, rng: _Rng) -> _Array:
    """Return the root of a first metric on Y, which stands for d columns.

    Small steps cannot turn the axes on a few judgements, so the steps begin from this.
    """
    P = _differences(Y, judged.similar)
    Q = _differences(Y, judged.dissimilar)
    strangers = np.sqrt(2) * _less_its_mean(_enough_of(Y, rng))  # spread as random pairs are
    values, axes = np.linalg.eigh(_contrast(P, Q, strangers, len(np.unique(judged.similar))))
    power = _HALF_POWER_COLUMNS / (_HALF_POWER_COLUMNS + d)
    power *= len(P) / (_HALF_POWER_PAIRS + len(P))
    return axes * values ** (power / 2)


def _contrast(P: _Array, Q: _Array, strangers: _Array, row_count: int) -> _Array:
    """Return a metric that stresses where random pairs differ more than similar ones do.

    With Sp the scatter of P, which `row_count` rows make up, and S that of the `strangers`, it is
    I plus a multiple of the positive part of ``Sp^-1 - S^-1``.
    """
    if not P.any():  # copies say nothing
        return np.eye(P.shape[1])

    # Find the directions along which Sp is I and S is diagonal.
    variances, axes = _measured_scatter(P, row_count, _LEAST_VARIANCE)
    whitening = axes / np.sqrt(variances)
    spread, turn = _scatter(strangers @ whitening)
    directions = whitening @ turn

    # Where the dissimilar pairs agree too, as all those of one site do, that says nothing.
    stretch = np.mean(strangers**2) / (np.mean(Q**2, dtype=float) + _NEGLIGIBLE)
    shown = stretch * np.mean((Q @ directions) ** 2, axis=0)
    spread = np.minimum(spread, shown)

    positive_part = 1 - 1 / spread.clip(1)
    stress = positive_part * variances.mean() / _EUCLIDEAN_SHARE
    return np.eye(len(axes)) + directions * stress @ directions.T


# ======== 4. Plumbing ======================================================================

# ---- From the public functions to the solvers

_BATCH_TOL = 1e-5  # of `solve`, which then ends within about 0.01% of the optimum
_ONLINE_TOL = 3e-3  # ends 1% above it, or 10% at a large gamma; with less, the steps only creep
_PAPER_GAMMA = 1000.0  # the paper gives none; values from 100 up serve alike
_PAPER_TOL = 0.01  # the pairs are only a sample


def _fit_random(X: _Array, labels: _Labels, start: _Start, options: _Options) -> _Array:
    """Rescale the rows, solve on the paper's pairs from a random U, and scale the result back."""
    rng = options.rng
    centre = _floats(_centre(X))

    def coordinates(rows: _Array) -> _Array:
        return start.coordinates((_floats(rows) - centre) / start.scale)

    Z, sign, b = _random_pairs(X, labels.classes, rng, coordinates)
    d = Z.shape[1]
    unit = b.mean() or _squared_norms(Z).mean() or 1.0  # of distance, which frees gamma of units
    gamma = options.gamma or _PAPER_GAMMA
    problem = _per_pair(_Pairs(Z / np.sqrt(unit), sign, b / unit), gamma * d, options.method)

    p = _lowered_rank(Z, options)
    rounds = _rounds(problem, _random_start(d, p, rng), np.ones(p), options)
    result = partial(_in_callers_units, start, options)
    return result(*_run(rounds, result, options))


def _per_pair(pairs: _Pairs, total_gamma: float, method: _Method) -> _Problem:
    """Pose a problem whose pairs share `total_gamma`, so that their number does not matter."""
    return _Problem(pairs, total_gamma / len(pairs.Z), method)


def _rounds(problem: _Problem, U: _Array, w: _Array, options: _Options) -> _Rounds:
    """Start the caller's solver. Online, w starts anew."""
    tol = _NEAREST_TOL if options.tol is None else options.tol
    if not problem.method.is_online:
        return _batch(problem, U, w, tol)
    pairs = problem.pairs._replace(Z=_floats(problem.pairs.Z))
    k = problem.method.block_size or len(U)
    return _alternate(pairs, U, problem.gamma, k, tol, options.rng)


def _run(rounds: _Rounds, result: Callable[..., Any], options: _Options) -> tuple[_Array, _Array]:
    """The one loop that reports and stops. `result` makes of U and w what the caller gets."""
    for iteration, (U, w, objective, has_settled) in enumerate(islice(rounds, options.max_iter), 1):
        _say(options.verbose, f"round {iteration}: objective {objective:.6g}")
        if options.callback and _asks_to_stop(options.callback, iteration, result(U, w), objective):
            return U, w
        if has_settled:
            return U, w
    if options.tol is not None:
        message = f"the objective has not settled in {iteration} rounds: raise max_iter or tol"
        _warn(message, RuntimeWarning)
    return U, w


def _in_callers_units(start: _Start, options: _Options, U: _Array, w: _Array) -> _Array:
    """Return M for ``U diag(w) U'`` on a start's coordinates."""
    root = U * np.sqrt(w)
    for basis in start.R, start.U:
        if basis is not None:
            root = basis @ root
    M = root @ root.T
    if start.U is not None and options.rank is None:  # outside its directions, the start stays
        M += np.eye(len(M)) - start.U @ start.U.T
    return M / np.outer(start.scale, start.scale)


def _start_for(
    X: _Array, init: Any, standardize: bool | None, is_paper: bool, options: _Options
) -> _Start:
    """Take as M0 a caller's `init`, the columns' scale, or the Euclidean distance."""
    if is_paper:
        start = _Start(_standard_deviations(X))
    else:
        columns = _measure(X, options.rng)
        start = _Start(_as_scale(columns.spread), columns)
    if init is not None:
        scale, C = _check_init(init, start.scale)
        return start._replace(scale=scale, R=components(C).T)
    n, d = X.shape
    most = max(_MOST_DIRECTIONS, options.rank or 0)
    return _standardized(start._replace(rank=most if d > min(n, most) else None), standardize)


def _lowered_rank(Z: _Array, options: _Options) -> int:
    """Return the rank to learn at: d, or the caller's, lowered to that of Z."""
    d = Z.shape[1]
    if options.rank is None:
        return d
    sketch = _product(Z, options.rng.standard_normal((d, min(options.rank, d))))
    return max(np.linalg.matrix_rank(sketch, _rounding(Z) * np.linalg.norm(sketch)), 1)


def _largest_first(U: _Array, w: _Array) -> tuple[_Array, _Array]:
    order = np.argsort(-w, kind="stable")
    return U[:, order], w[order]


def _warn_if_zero(M: _Array) -> _Array:
    if not M.any():
        _warn("the metric is zero, as the regularizer outweighs the pairs: raise gamma")
    return M


# ---- The columns' scale and codes, the same in both modules

_SUSPECT_SHARE = 0.1  # of a column's values, the farthest from its median, may be codes
_JUMP = 10  # such as -9999, if they lie this many times as far out as the next value
_KINDS_OF_CODE = 3  # different values that a column's codes may take;
_WILD_JUMP = 30  # more, as slips of a unit make, must lie this many times as far out
_LEAST_ORDINARY = 8  # values beside the median's own; fewer leave such a jump by chance
_CACHED_ENTRIES = 2**16  # of a temporary array that is to stay in the cache
_CONSTANT = 1e-13  # a column that varies by less than this share of its size is constant
_CONSTANT_SCALE = 1e100  # given to such a column: its unit is unknown, so it must not count
_UNSEEN = _CONSTANT_SCALE**-0.5  # of an ordinary weight; a lighter one was constant for `init`


class _Columns(NamedTuple):
    """What is ordinary in each column of X."""

    median: _Array
    limit: _Array  # a value that lies farther than this from the median is a code
    spread: _Array  # by how much two rows typically differ, if they differ; 0 if none do


def _measure(X: _Array, rng: _Rng) -> _Columns:
    """Measure the columns on enough of the rows."""
    table = _measure_all(_enough_of(X, rng))
    is_flat = _Columns(*table).spread == 0  # but the other rows may hold a rare value
    table[:, is_flat] = _measure_all(X[:, is_flat])
    return _Columns(*table)


def _measure_all(X: _Array) -> _Array:
    """Return the fields of `_Columns` as three rows, taking a few columns at a time.

    The spread of a continuous column is its standard deviation. Every 0/1 column gets the same
    spread, however rare its ones, where z-scores would inflate the rare ones.
    """
    table = np.empty((3, X.shape[1]))
    for piece in _pieces(X.shape[1], _PIECE_ENTRIES // len(X)):
        values = np.sort(_floats(X.T[piece]))  # a row for each column
        median = values[:, len(X) // 2]
        deviations = values - median[:, None]
        sizes = np.abs(deviations)
        limit = _code_limit(sizes)
        spread = deviations.std(axis=1, where=sizes <= limit[:, None])
        spread /= np.sqrt(_chance_to_differ(values) + _NEGLIGIBLE)
        table[:, piece] = median, limit, _unless_rounding(spread, median)
    return table


def _code_limit(sizes: _Array) -> _Array:
    """Return the size beyond which a value is a code. A row of `sizes` is one column's.

    The ordinary values end at the first wide jump among the farthest, or else with the last. The
    limit lies a jump beyond them, and so holds for rows that were not measured too.
    """
    suspects = int(np.ceil(_SUSPECT_SHARE * sizes.shape[1]))
    farthest = np.sort(sizes)[:, -suspects - 1 :]

    # Many different values may be a rare class, or a machine at work. They need a wider jump.
    is_new_value = farthest[:, 1:] > farthest[:, :-1]
    different = np.cumsum(is_new_value[:, ::-1], axis=1)[:, ::-1]  # from each value on
    least_jump = np.where(different <= _KINDS_OF_CODE, _JUMP, _WILD_JUMP)
    is_jump = farthest[:, 1:] > least_jump * farthest[:, :-1]

    # In a column of mostly one value, codes must be the fewer of the others.
    beyond = np.arange(is_jump.shape[1], 0, -1)  # how many values lie beyond each jump
    ordinary = np.count_nonzero(sizes, axis=1, keepdims=True) - beyond
    is_jump &= ordinary >= beyond.clip(_LEAST_ORDINARY)
    before_jump = farthest[:, :-1].min(axis=1, where=is_jump, initial=np.inf)
    return _JUMP * np.minimum(before_jump, farthest[:, -1])


def _chance_to_differ(values: _Array) -> _Array:
    """Return for each row of sorted values the chance that two of them differ."""
    n = values.shape[1]
    is_new_value = values[:, 1:] > values[:, :-1]
    smaller_values = np.maximum.accumulate(is_new_value * np.arange(1, n), axis=1)
    return 2 * smaller_values.sum(axis=1) / max(n * (n - 1), 1)


def _unless_rounding(spread: _Array, centre: _Array) -> _Array:
    """Count a spread as 0 if it is only the rounding of a constant column."""
    return np.where(spread > _CONSTANT * np.abs(centre) + 1 / _MOST_VALUE, spread, 0)


def _as_scale(spread: _Array) -> _Array:
    return np.where(spread > 0, spread, _CONSTANT_SCALE)


def _standard_deviations(X: _Array) -> _Array:
    """Return the scale of z-scores, from which the papers' strategies start."""
    pieces = _pieces(X.shape[1], _PIECE_ENTRIES // len(X))
    spread = np.concatenate([_centred(X[:, piece]).std(axis=0) for piece in pieces])
    return _as_scale(_unless_rounding(spread, _floats(_centre(X))))


def _tame(X: _Array, rows: _Array, start: _Start) -> _Array:
    """Return some rows of `X / scale` as float32: centred, about 1 long, and with codes at 0.

    Nothing later need then guard against a huge cell.
    """
    median, limit, spread = start.columns
    length = np.linalg.norm(spread / start.scale) or 1
    Z = np.empty((len(rows), X.shape[1]), np.float32)
    for piece in _pieces(len(rows), _CACHED_ENTRIES // X.shape[1]):
        deviations = _floats(X[rows[piece]]) - median
        deviations[np.abs(deviations) > limit] = 0
        Z[piece] = deviations / (start.scale * length)
    return Z


def _check_init(init: Any, scale: _Array) -> tuple[_Array, _Array]:
    """Return a scale, and a caller's `init` as a metric of unit diagonal on `X / scale`.

    A column that was constant when `init` was learned got `_CONSTANT_SCALE`, and so a weight near
    0 that no step could raise. It joins alone, at an ordinary weight.
    """
    C, norms = _check_metric(init, "init", len(scale))
    _require(C.any(), "init", "a metric that measures some distance", "all zero")
    unitless = np.where(C.diagonal() > 0, norms * scale, 0)
    ordinary = np.where(scale < _CONSTANT_SCALE, unitless, 0).mean() or 1.0
    is_unseen = unitless < _UNSEEN * ordinary

    C = np.where(is_unseen | is_unseen[:, None], np.diag(C.diagonal()), C)
    scale = np.where(is_unseen, scale / ordinary, 1 / norms)
    return scale.clip(1 / _MOST_VALUE, _MOST_VALUE), C  # so that M stays finite


# ---- Samples and their neighbours, the same in both modules

_EVEN_SHARE = 0.25  # of a sample's room goes to all classes alike, so that a rare one stays
_HAND = 4  # a class comes with this many rows or not at all, so that its rows keep a classmate
_SIMILAR = 0  # the two kinds of neighbour, in the order of a triplet's last two rows
_DISSIMILAR = 1
_NEIGHBOURS = 9  # of each kind; enough that one odd row does not decide an anchor's vote
_ROUNDING = 2.5e-7  # of a squared distance in float32, for each column, as a share of the row's own
_NEAR_COPY = 0.03  # a classmate within this share of the squared distance to others is a copy
_ANCHORS_AT_ONCE = 128  # whose distances to a sample then stay in the cache
_HEATS = 512  # among which a search deals the rows; with so many, two near ones seldom share one
_INFINITE = np.float32(np.inf).view(np.int32)  # the bits of a distance that is passed over


class _Sample(NamedTuple):
    """Some rows, sorted by class. A "place" is a position in a sample."""

    rows: _Array
    classes: _Array
    groups: _Array  # rows of one group are never each other's neighbours


class _Block(NamedTuple):
    """Many triplets: an anchor makes one with each two of its near rows that differ in kind."""

    E: _Array  # rows in which the current metric is Euclidean
    anchors: _Array  # (a,) places in E
    near: _Array  # (2, k, a) k similar places and k dissimilar; the anchor's own if it has fewer


def _draw(classes: _Array, size: int, rng: _Rng) -> _Array:
    """Draw about `size` rows, sorted by class, giving the classes room in proportion."""
    return next(_draws(classes, size, rng))


def _draws(classes: _Array, size: int, rng: _Rng) -> Iterator[_Array]:
    """Do as `_draw`, again and again."""
    classes = _lone_rows_as_one(classes)
    small_codes = classes.astype(np.min_scalar_type(classes.max(initial=0)))  # which sort faster
    rows = np.argsort(small_codes, kind="stable")
    if len(rows) <= size:
        yield from itertools.repeat(rows)
    sizes = np.bincount(classes)
    sizes = sizes[sizes > 0]
    due = size * np.maximum(sizes / len(rows), _EVEN_SHARE / len(sizes))
    quotas = np.minimum(sizes, np.maximum(due, _HAND)).astype(int)
    while True:
        counts = quotas * (rng.random(len(sizes)) < due / quotas)  # one due less takes its chance
        yield _deal(rows, sizes, counts, rng.random(counts.sum()))


@_jit
def _deal(rows: _Array, sizes: _Array, counts: _Array, chances: _Array) -> _Array:
    """Take a count of each class's rows at random, as a shuffle does. That reorders `rows`."""
    drawn = np.empty(len(chances), np.int64)
    number = 0  # of the rows drawn so far
    start = 0  # of the class in `rows`
    for label in range(len(sizes)):
        end = start + sizes[label]
        for place in range(start, start + counts[label]):
            pick = place + int(chances[number] * (end - place))
            rows[place], rows[pick] = rows[pick], rows[place]
            drawn[number] = rows[place]
            number += 1
        start = end
    return drawn


def _lone_rows_as_one(classes: _Array) -> _Array:
    """Make one class of the rows that have no classmate, lest they crowd out those that teach."""
    is_lone = np.bincount(classes)[classes] == 1
    return np.where(is_lone, 0, classes + 1)


def _numbered(first: _Array, second: _Array) -> _Array:
    """Number the distinct pairs of two columns of whole numbers, in their order."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _enough_of(X: _Array, rng: _Rng) -> _Array:
    """Return X, or enough of its rows at random to stand for all."""
    return X if len(X) <= _ENOUGH_ROWS else X[rng.choice(len(X), _ENOUGH_ROWS, replace=False)]


def _near_triplets(E: _Array, sample: _Sample, n_jobs: int, anchors: Any = None) -> _Block:
    """Find the anchors' nearest rows of both kinds, but not their copies or their own group.

    The result lists those rows, and so stands for all the triplets that they make. By default
    every row is an anchor. Those that can make no triplet are left out, and so are those whose
    label looks wrong.
    """
    if anchors is None:
        anchors = np.arange(len(E))
    left, right = _factors(E, E)
    noise = _ROUNDING * E.shape[1] * _squared_norms(E)
    return _Block(E, *_search(lambda own: left[own] @ right.T, noise, sample, anchors, n_jobs))


@_jit
def _squared_distances(E: _Array, anchors: _Array, near: _Array) -> _Array:
    """Return the squared distance from each anchor of a block to each of its near rows."""
    D = np.empty(near.shape)
    for place, j in np.ndenumerate(near):
        i = anchors[place[-1]]
        total = np.float32(0)
        for column in range(E.shape[1]):
            total += (E[i, column] - E[j, column]) ** 2
        D[place] = total
    return D


def _search(
    distances: Callable[[_Array], _Array],
    noise: _Array,
    sample: _Sample,
    anchors: _Array,
    n_jobs: int,
) -> tuple[_Array, _Array]:
    """Return a block's anchors and near rows, given the float32 `distances` from a few anchors."""
    n = len(sample.rows)
    groups = sample.groups.astype(np.int32)
    class_edges = np.concatenate([[0], np.flatnonzero(np.diff(sample.classes)) + 1, [n]])

    def search(piece: slice) -> _Array:
        own = anchors[piece]
        D = distances(own)
        edge = class_edges.searchsorted(own, "right")
        start = class_edges[edge - 1]  # of each anchor's class
        end = class_edges[edge]
        dissimilar, Q = _nearest(D, own, groups, noise[own], end, start + n)

        # A near copy in the anchor's class would meet every margin, and teach nothing.
        floor = noise[own] + _NEAR_COPY * Q.sum(axis=0, where=np.isfinite(Q)) / _NEIGHBOURS
        similar, P = _nearest(D, own, groups, floor, start, end)

        # If many classmates all lie beyond the dissimilar rows, the anchor's label may be wrong.
        is_doubted = np.isfinite(P[-1]) & (P[0] > Q[-1])
        return np.array([np.where(is_doubted, own, similar), dissimilar])

    near = np.dstack(_map(search, _pieces(len(anchors) or 1, _ANCHORS_AT_ONCE), n_jobs))
    has_both = np.all(near[:, 0] != anchors, axis=0)
    return anchors[has_both], near.compress(has_both, axis=2)


def _nearest(
    D: _Array, anchors: _Array, groups: _Array, floor: _Array, start: _Array, end: _Array
) -> tuple[_Array, _Array]:
    """Return the places and distances of each anchor's nearest rows, as (k, a). D is (a, rows).

    An anchor tries the rows from its `start` to its `end`, going on from the last row to the
    first. It passes over its own group, and rows no farther than its `floor`.

    Floats above 0 are in the order of their bits. So a distance whose last bits give way to the
    row's place is one whole number, a key, that sorts by distance and says whose it is.
    """
    place_bits = np.int32(2 ** len(groups).bit_length() - 1)
    keys = np.empty((_NEIGHBOURS, len(anchors)), np.int32)
    winners = np.empty(min(_HEATS, len(groups)), np.int32)
    bits = D.view(np.int32), floor.view(np.int32)
    _least_keys(*bits, groups, groups[anchors], start, end, ~place_bits, winners, keys)
    places = np.where(keys < _INFINITE, keys & place_bits, anchors)
    return places, (keys & ~place_bits).view(np.float32)


@_jit
def _least_keys(
    D: _Array,
    floor: _Array,
    groups: _Array,
    own_groups: _Array,
    start: _Array,
    end: _Array,
    distance_bits: int,
    winners: _Array,
    keys: _Array,
) -> None:
    """Find each anchor's least `keys`; see `_nearest`.

    Beyond `_HEATS` rows this is approximate. The rows are dealt into that many heats, and only the
    winner of each goes on to the final. So the inner loops need no branch, and vectorise.
    """
    n = len(groups)
    for a in range(len(D)):
        for heat in range(len(winners)):
            winners[heat] = _INFINITE

        first = start[a]
        while first < end[a]:  # deal the next rows, one to each heat
            place = first % n
            distance = D[a, place:]
            group = groups[place:]
            heats = winners[place % _HEATS :][: end[a] - first][: n - place]
            for h in range(len(heats)):
                key = distance[h]
                if group[h] == own_groups[a]:
                    key = _INFINITE
                if distance[h] <= floor[a]:
                    key = _INFINITE
                heats[h] = min(heats[h], np.int32(key & distance_bits | place + h))
            first += len(heats)

        last = np.int32(-1)
        for nth in range(_NEIGHBOURS):  # the final
            least = _INFINITE
            for heat in range(len(winners)):
                least = min(least, winners[heat] if winners[heat] > last else _INFINITE)
            keys[nth, a] = last = least


# ---- Factors and reports, the same in both modules

_RAMP = 1e-9  # the share by which columns are made to differ: well above rounding, and yet unseen
_ROUNDING_VALUE = 2e-15  # for each column; a smaller share of the largest eigenvalue counts as 0


def _floats(X: Any) -> _Array:
    """Return checked rows as C-ordered float64, which may be the caller's own array."""
    return np.ascontiguousarray(X, dtype=float)


def _product(A: Any, B: _Array) -> _Array:
    """Return ``A @ B`` in the precision of A, the large one."""
    return A @ B.astype(A.dtype, copy=False)


def _any_factor(M: Any, d: int | None) -> tuple[_Array, _Array]:
    """Check a metric for d columns. Return some L with ``L.T @ L == M``, and its columns' norms."""
    C, norms = _check_metric(M, "M", d)
    values, vectors = np.linalg.eigh(C)
    kept = values > _ROUNDING_VALUE * len(C) * values[-1]
    return (vectors[:, kept] * np.sqrt(values[kept])).T * norms, norms


def _components(M: Any, d: int | None, X: _Array | None = None) -> _Array:
    """Check a metric for d columns, and return its L, ordered as `components` says."""
    L, norms = _any_factor(M, d)

    # Among equal eigenvalues rounding would pick the axes, and differently on each machine.
    spread = L * np.linspace(1, 1 + _RAMP, len(norms))
    if X is not None:
        E = _less_its_mean(X) @ spread.T
        spread = E.T @ E
    axes, _, _ = np.linalg.svd(spread, full_matrices=False)  # L L' would square the units' range
    L = axes.T @ L  # a rotation keeps L.T @ L
    return L * _leading_signs(L / norms)[:, None]


def _asks_to_stop(callback: Any, *progress: Any) -> bool:
    """Call back. Only True stops a fit, as a callback may happen to return something else."""
    answer = callback(_Progress(*progress))
    return answer is True or answer is np.True_


def _say(verbose: bool, news: str) -> None:
    if verbose:
        print(__name__, news, file=sys.stderr)


# ---- Input checks, the same in both modules

_MOST_VALUE = 1e140  # sums of squares stay finite below this
_FEW_CLASSES = 10  # more than this, if some are fractions, look like measurements
_FRACTION = re.compile(r"-?\d*\.\d+(e-\d+)?")
_SLACK = 1e-6  # the error allowed in a caller's matrix, which may have passed through float32
_ROUNDING_ROW = 1e-11  # a row of M this much smaller than the largest may be only rounding
_NO_NUMBERS = (str, bytes, np.complexfloating, complex, np.void, np.datetime64, np.timedelta64)
_FINITE = f"finite, and below {_MOST_VALUE:g}"
_FOR_SPARSE_CLASSES = ", or keep it sparse with ldmlt.fit_compressed"
_FOR_SPARSE_JUDGEMENTS = (
    ". For text, join the matches up into classes and keep X sparse with ldmlt.fit_compressed, as "
    "the manual's recipe 'Finding duplicate records' does"
)
_REGRESSION = "for a regression target use ldmlt.fit_regression, in ldmlt.py"
_FOR_TARGETS = ": for several numbers a row, call ldmlt.fit_regression on each column"
_FOR_LEVELS = _FOR_TARGETS + "; for coarse and fine classes, pass one column of them"
_FOR_TAGS = _FOR_LEVELS + "; for tags, give ldmlt.fit a matrix of 0 and 1"


def _require(holds: Any, name: str, allowed: str, value: Any) -> None:
    """Say what an argument must be, unless it is that."""
    if not holds:
        raise ValueError(f"{name} must be {allowed}; got {value!r}")


def _refuse_sparse(value: Any, name: str, other_remedy: str = "") -> None:
    if sparse.issparse(value):
        raise TypeError(f"{name} is sparse: pass its toarray(){other_remedy}")


def _check_array(value: Any, name: str) -> _Array:
    """Return finite real numbers as an array, in their own dtype and uncopied if possible."""
    _refuse_sparse(value, name)
    array = _as_numbers(value, name)
    if np.ma.isMaskedArray(value):
        array = np.where(value.mask, np.nan, array)
    if not -_MOST_VALUE < float(array.min(initial=0)) <= float(array.max(initial=0)) < _MOST_VALUE:
        place = np.argwhere(~(np.abs(array, dtype=float) < _MOST_VALUE))[0]
        raise ValueError(f"{_cell(value, array, name, place)}, but must be {_FINITE}")
    return array


def _as_numbers(value: Any, name: str) -> _Array:
    """Convert what is surely a real number, and make NaN of None."""
    is_dataframe = hasattr(value, "select_dtypes")
    gives_objects = is_dataframe and np.asarray(value.head(1)).dtype == object
    if gives_objects and all(dtype.kind in "biuf" for dtype in value.dtypes):
        return value.to_numpy(float, na_value=np.nan)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length: {error}") from None
    if array.dtype.kind in "biuf":
        return array
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array or a list; got a {type(value).__name__}")
    if not any(issubclass(kind, _NO_NUMBERS) for kind in set(map(type, array.flat))):
        with suppress(TypeError, ValueError):
            return array.astype(float)

    place = _place_of_no_number(array)
    remedy = "correct or fill it, and encode text and dates as numbers"
    if np.ndim(array[place]):
        remedy = "np.stack joins a column of vectors"
    raise TypeError(f"{_cell(value, array, name, place)}, but must be a real number: {remedy}")


def _place_of_no_number(array: _Array) -> tuple[int, ...]:
    """Find a bad cell. Text like "5.2" is the last resort: a stray word turns a column to text."""
    texts = []
    for place, cell in np.ndenumerate(array):
        if isinstance(cell, _NO_NUMBERS):
            texts.append(place)
            cell = str(cell)
        try:
            float(cell)
        except (TypeError, ValueError):
            return place
    return texts[0]


def _cell(value: Any, array: _Array, name: str, place: Any) -> str:
    """Say where a cell of the caller's `value` is, and what it holds."""
    cell = array[tuple(place)]
    shown = f"the text '{cell}'" if isinstance(cell, str) else str(cell)
    column = f", in column {_names(value)[place[-1]]!r}" if _names(value) else ""
    return f"{name}{list(map(int, place))} is {shown:.60}{column}"


def _check_matrix(value: Any, name: str) -> _Array:
    """Return a matrix of floats."""
    array = _check_array(value, name)
    _require(array.ndim == 2 and array.size, f"{name}'s shape", "2-D, and not empty", array.shape)
    return _floats(array)


def _check_rows(X: Any, name: str = "X") -> _Array:
    """Return a dense table of samples."""
    data = _check_array(X, name)
    _require(data.size, name, "a table that is not empty", data.shape)
    remedy = "for one row use reshape(1, -1), and for one column reshape(-1, 1)"
    if data.ndim > 2:
        remedy = "for series or pictures use X.reshape(len(X), -1)"
    _require(data.ndim == 2, f"{name}'s shape", f"2-D ({remedy})", data.shape)
    return data


def _check_table(X: Any, name: str = "X") -> _Array:
    """Return rows that are narrow enough for a dense fit."""
    data = _check_rows(X, name)
    _check_width(data.shape[1])
    return data


def _names(table: Any) -> list[str]:
    """Return a table's column names, as text, which is what a file gives back."""
    return list(map(str, getattr(table, "column_names", getattr(table, "columns", ()))))


def _check_names(**tables: Any) -> None:
    """Refuse tables whose column names differ, since they are read by position."""
    for one, other in combinations(tables, 2):
        first = _names(tables[one])
        second = _names(tables[other])
        numbers = list(map(str, range(len(first))))  # no names, unless the other has them reordered
        if numbers not in (first, second) or set(first) == set(second):
            for expected, name in zip(first, second, strict=False):
                _require(
                    name == expected, f"the column of {other}", f"{expected!r}, as in {one}", name
                )


def _check_labels(y: Any, n: int, name: str, if_several: str = "") -> _Array:
    """Return n labels as Python objects, none of them missing."""
    labels = np.asarray(np.ma.filled(np.asanyarray(y, object), np.nan))
    _require(labels.ndim, name, "a 1-D array or list", type(y))
    first = next(labels.flat, None)
    if hasattr(first, "__dlpack__"):  # each label is an array or a tensor
        labels = np.stack(y).astype(object)
    _require(len(labels) == n, name, f"of length {n}", labels.shape)
    if labels.size > n or isinstance(first, list | set):
        raise ValueError(f"{name} must be 1-D, but {name}[0] holds several values{if_several}")
    labels = labels.ravel()
    if any(map(_is_missing, set(labels))):
        row = list(map(_is_missing, labels)).index(True)
        raise ValueError(f"{name} has a missing label: {name}[{row}] is {labels[row]}")
    return labels


def _is_missing(item: Any) -> bool:
    try:
        return item in (None, np.inf, -np.inf) or bool(item != item)
    except TypeError:  # pandas.NA has no truth value
        return True


def _encode(y: _Array) -> _Array:
    """Number classes in order of appearance, so that their names cannot matter."""
    next_number = itertools.count().__next__  # which a new name gets
    codes: dict[Any, int] = defaultdict(next_number)
    return np.fromiter(map(codes.__getitem__, y.tolist()), int)


def _check_classes(y: Any, n: int) -> _Array:
    """Return class numbers for labels that a metric can be learned from; warn of odd ones."""
    labels = _check_labels(y, n, "y", _FOR_TAGS)
    classes = _encode(labels)
    _require(classes.any(), "y", "at least 2 classes, not one class", labels[0])
    names = list(dict.fromkeys(labels))[:_ENOUGH_ROWS]  # more would only cost time
    spellings = list(map(_spelling, names))
    is_fractional = len(names) > _FEW_CLASSES and any(map(_FRACTION.fullmatch, spellings))
    sizes = np.bincount(classes)
    lone_rows = np.sum(sizes == 1)
    if lone_rows == n or (is_fractional and lone_rows > max(n / 2, 2 * _FEW_CLASSES)):
        raise ValueError(f"most rows of y are each their own class: {names[:3]}; {_REGRESSION}")

    first_names = dict.fromkeys(["", "nan"], "no label")  # by spelling
    for name, spelling in zip(names, spellings, strict=True):
        first = first_names.setdefault(spelling, name)
        if first is not name:
            _warn(
                f"y holds {name!r} ({type(name).__name__}): it reads as {first!r}, but counts as a "
                "class of its own; spell a class alike in text and type, or drop the rows"
            )
            break
    commonest = labels[sizes[classes].argmax()]
    if _spelling(commonest) == "-1" and sizes.max() > n / 2 and len(sizes) > 2:
        _warn("y holds mostly -1, which is a class here; if it means no label, drop those rows")
    if is_fractional:
        _warn(f"y holds many numbers, some fractional, which count as classes; {_REGRESSION}")
    return classes


def _spelling(name: Any) -> str:
    """Return what a label says, whatever its type, case and spacing. 07 and 7.0 say 7."""
    words = unicodedata.normalize("NFKC", str(name)).casefold().split()
    return re.sub(r"^0+(?=\d)|(?<=\d)\.0+$", "", " ".join(words))


def _check_groups(groups: Any, n: int, rows: _Array, classes: _Array) -> _Array:
    """Return group numbers, given some rows and a class of each. With none, a row is its own."""
    if groups is None:
        return np.arange(n)
    codes = _encode(_check_labels(groups, n, "groups"))
    if len(set(classes * n + codes[rows])) == len(set(classes)):  # one number a class and group
        raise ValueError("no class lies in two groups, but similar rows must come from two")
    return codes


def _check_indices(value: Any, name: str, count: int, n: int) -> _Array:
    """Return (m, count) row numbers below n."""
    rows = _check_array(value, name)
    if rows.shape == (0,):
        rows = rows.reshape(0, count)
    is_table = rows.shape[1:] == (count,) and rows.dtype != bool
    _require(is_table, name, f"(m, {count}) row indices of X", (rows.shape, rows.dtype.name))
    numbers = _floats(rows)
    is_index = numbers == numbers.round().clip(0, n - 1)
    if not is_index.all():
        cell = _cell(value, rows, name, np.argwhere(~is_index)[0])
        raise ValueError(f"{cell}, but row indices of X are whole numbers from 0 to {n - 1}")
    return np.ascontiguousarray(rows, np.int64)


def _check_metric(M: Any, name: str, d: int | None) -> tuple[_Array, _Array]:
    """Return C, of a unit diagonal, and `norms`, for which M is C * outer(norms, norms).

    Judging C, not M, keeps every test free of the columns' units.
    """
    matrix = _check_matrix(M, name)
    d = d or len(matrix)
    _require(matrix.shape == (d, d), f"{name}'s shape", f"{(d, d)}, for {d} columns", matrix.shape)
    C, norms = _unit_diagonal(matrix)
    if _flaw(C):  # a pseudo-inverse leaves rows of rounding noise, which the scaling has blown up
        sizes = np.abs([matrix, matrix.T]).max(axis=(0, 1))
        is_real = sizes > _ROUNDING_ROW * sizes.max()
        C, norms = _unit_diagonal(np.where(np.outer(is_real, is_real), matrix, 0))
        if _flaw(C):
            raise ValueError(f"{name} must be symmetric and positive semidefinite, but {_flaw(C)}")
    return (C + C.T) / 2, norms


def _unit_diagonal(M: _Array) -> tuple[_Array, _Array]:
    norms = np.sqrt(np.abs(M.diagonal()))
    norms[norms == 0] = 1.0
    return M / norms / norms[:, None], norms


def _flaw(C: _Array) -> str | None:
    """Say why a matrix of unit diagonal is no metric, if it is none."""
    is_uneven = np.abs(C - C.T) > _SLACK
    if is_uneven.any():
        return f"its entry {np.argwhere(is_uneven)[0].tolist()} differs from its mirror image"
    least = np.linalg.eigvalsh(C)[0]
    if least <= -_SLACK * np.sqrt(len(C)):
        return f"scaled to a unit diagonal it has the eigenvalue {least:.3g}"
    return None


def _check_basis(basis: Any, name: str, d: int) -> _Array:
    """Return (d, l) orthonormal columns."""
    U = _check_matrix(basis, name)
    _require(len(U) == d, name, f"({d}, l), with l from 1 to {d}", U.shape)
    error = np.abs(U.T @ U - np.eye(U.shape[1])).max()
    _require(error <= 10 * _SLACK, name, "orthonormal columns, with U'U - I near 0", float(error))
    return U


def _check_number(value: Any, name: str, low: float = -np.inf, high: float = np.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    _require(is_number and -np.inf < value < np.inf, name, "a finite number", value)
    allowed = f"above {low}" if high == np.inf else f"in ({low}, {high})"
    _require(low < value < high, name, allowed, value)
    return float(value)


def _check_optional(value: Any, name: str) -> Any:
    """Return None, or a number of at least 0."""
    _require(value is None or _check_number(value, name) >= 0, name, "at least 0", value)
    return value


def _check_count(value: Any, name: str, most: float = np.inf) -> int:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    _require(is_integer and value >= 1, name, "an integer of at least 1", value)
    _require(value <= most, name, f"from 1 to {most}", value)
    return int(value)


def _check_choice(value: Any, name: str, *choices: str) -> str:
    _require(value in choices, name, f"one of {choices}", value)
    return value


def _check_jobs(n_jobs: Any) -> int:
    """Return a thread count: None is 1, -1 is every core, and -2 all but one."""
    if n_jobs is None:
        return 1
    _require(isinstance(n_jobs, Integral) and n_jobs, "n_jobs", "an integer other than 0", n_jobs)
    cores = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    if os.environ.get("OMP_NUM_THREADS", "").isdigit():
        cores = min(cores, int(os.environ["OMP_NUM_THREADS"]))
    return n_jobs if n_jobs > 0 else max(cores + 1 + n_jobs, 1)


def _check_seed(random_state: Any) -> _Rng:
    if isinstance(random_state, np.random.RandomState):  # as scikit-learn's users pass
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise ValueError(f"random_state is no seed: {error}") from None


# ---- Input checks of this module alone


class _Method(NamedTuple):
    """Which problem is solved, and by which solver."""

    is_online: bool
    is_hinge: bool
    regularizer: _Regularizer
    block_size: int | None


class _Options(NamedTuple):
    """A public function's keywords, checked."""

    method: _Method
    gamma: float | None
    rank: int | None
    max_iter: int
    tol: float | None
    n_jobs: int
    rng: _Rng
    verbose: bool
    callback: _Callback


def _check_method(solver: str, loss: str, regularizer: Any, block_size: Any) -> _Method:
    is_online = _check_choice(solver, "solver", "batch", "online") == "online"
    is_hinge = _check_choice(loss, "loss", "squared_hinge", "hinge") == "hinge"
    if is_online and (is_hinge or regularizer != "frobenius"):
        raise ValueError(
            "solver='online' has only loss='squared_hinge' and regularizer='frobenius'"
        )
    if block_size is not None:
        is_allowed = _check_count(block_size, "block_size") > 1 and is_online
        _require(is_allowed, "block_size", "2 or more, with solver='online'", block_size)
    if not callable(regularizer):
        regularizer = _REGULARIZERS[_check_choice(regularizer, "regularizer", *_REGULARIZERS)]
    return _Method(is_online, is_hinge, regularizer, block_size)


def _check_options(
    method: _Method,
    gamma: Any,
    rank: Any,
    max_iter: Any,
    tol: Any,
    n_jobs: Any,
    random_state: Any,
    verbose: bool,
    callback: Any,
) -> _Options:
    _require(callback is None or callable(callback), "callback", "a function or None", callback)
    return _Options(
        method,
        None if gamma is None else _check_number(gamma, "gamma", 0),
        None if rank is None else _check_count(rank, "rank"),
        _check_count(max_iter, "max_iter"),
        _check_optional(tol, "tol"),
        _check_jobs(n_jobs),
        _check_seed(random_state),
        verbose,
        callback,
    )


def _check_signs(labels: Any, name: str, m: int) -> _Array:
    """Return +1 for each of m pairs that is similar, and -1 for the others."""
    values = _check_labels(labels, m, name)
    odd = set(values) - {1, 0, -1}
    if odd:
        pair = [value in odd for value in values].index(True)
        raise ValueError(
            f"{name}[{pair}] is {values[pair]!r}, but must be +1 or True for a similar pair, or "
            "else -1, 0 or False"
        )
    return np.where(values == 1, 1.0, -1.0)


def _check_targets(targets: Any, sign: _Array) -> _Array:
    """Return one target for each pair."""
    b = _check_array(targets, "targets").astype(float)
    is_one_a_pair = len(sign) == 2 and not isinstance(targets, tuple)  # if there are two numbers
    if b.shape == (2,) and not is_one_a_pair:
        b = np.where(sign > 0, b[0], b[1])
    allowed = f"(near, far), or of length {len(sign)} with one for each pair"
    _require(b.shape == sign.shape, "targets", allowed, b.shape or targets)
    _require(b.min() >= 0, "targets", "distances of at least 0", float(b.min()))
    return b
