"""LDMLT: learn a Mahalanobis metric from triplets with the LogDet divergence.

    J. Mei, M. Liu, H. R. Karimi and H. Gao, "LogDet Divergence-Based Metric
    Learning With Triplet Constraints and Its Applications", IEEE Transactions
    on Image Processing 23(11), 2014.

Version 0.2.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
MIT licence (SPDX-License-Identifier: MIT). This file works alone; it needs NumPy,
SciPy and Numba.

    import numpy as np, ldmlt
    X = np.random.default_rng(0).normal(size=(300, 10))
    y = X[:, 0] + X[:, 1] > 0
    M = ldmlt.fit(X, y)          # (a - b) @ M @ (a - b) is the squared distance
    E = ldmlt.transform(X, M)    # the same distances, now Euclidean

The problem. A triplet (i, j, k) says that row i is more like row j than like row k. With
p = x_i - x_j and q = x_i - x_k, its loss is max(0, rho + p'Mp - q'Mq).

    (1)  d_M(a, b) = (a - b)' M (a - b)                the squared distance
    (2)  M = H Sigma H'                                new axes, and a weight for each
    (3)  M_new = argmin D(M, M_t) + eta loss(M)        lower the loss, but stay near M_t
    (4)  D(M, M_t) = phi(M) - phi(M_t) - tr(grad phi(M_t)' (M - M_t))
    (5)  D(M, M_t) = tr(M M_t^-1) - log det(M M_t^-1) - d       (4) with phi = -log det
    (6)  M_new^-1 = M_t^-1 + eta (pp' - qq')           solves (3) for a violated triplet
    (7)  the same step with no inverse                 written out in `_algorithm_1`
    (8)  M = I + U (F - I) U'                          `CompressedMetric`
    (9)  equation (7) for F                            `update_compressed`

The file has four parts. The default `fit` is `_fit_by_blocks`, in part 3.

    1. The friendly functions.
    2. The paper: Algorithms 1, 2 and 3.
    3. Beyond the paper: the block step, which is (6) for many triplets at once; streams.
    4. Plumbing: coordinates, neighbours, sampling and input checks.

Symbols
    X      (n, d) rows are samples      M      (d, d) the metric
    rho    the margin                   alpha  the learning rate, in (0, 1)
    eta    the size of one step         B      (I - M)^-1 M, which sets eta
    U      (d, l) orthonormal basis     Z      the rows, rescaled, and times U if there is one
    F      the metric on Z              L, E   F = L L', and E = Z L is Euclidean

Departures from the paper
    1. It starts at M = I, where eta divides by zero. `update` takes 0 < M < I. The
       `fit` functions start at a vanishing multiple of I, where B equals M.
    2. B is carried along by equation (7), so no step inverts a matrix.
    3. A step is skipped if rounding could then break Theorem 1.
    4. `fit_compressed` takes U from a centred, randomised SVD of a sample of the rows.
    5. The default strategy, "nearest", is part 3. `PAPER` uses none of that part.
"""

from __future__ import annotations

import numbers
import os
import sys
import time
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.2.0"
__all__ = [
    "PAPER",
    "CompressedMetric",
    "components",
    "disorder",
    "distances",
    "fit",
    "fit_compressed",
    "fit_regression",
    "fit_stream",
    "fit_triplets",
    "incremental_svd",
    "select_triplets",
    "transform",
    "update",
    "update_compressed",
]

_Array = NDArray[Any]
_Seed = int | np.random.Generator | None
_Callback = Callable[["_Progress"], object] | None

#: ``fit(X, y, **PAPER)`` is the setting of section IV-A, except that it starts from z-scores
#: (``standardize=False`` undoes that), takes rho's percentiles from at most 1,000 rows, and
#: lets B equal M (departure 1).
PAPER: dict[str, Any] = {"strategy": "dynamic", "max_iter": 10}


class CompressedMetric(NamedTuple):
    """Equation (8): the metric ``S (I + U (F - I) U') S``, with ``S = diag(1 / scale)``.

    `transform` and `distances` apply it with nothing d x d; ``np.asarray(metric)`` is the
    dense M. Store it with ``np.savez(path, **metric._asdict())`` and rebuild it with
    ``CompressedMetric(**np.load(path))``.
    """

    U: _Array  # (d, l)
    F: _Array  # (l, l)
    scale: _Array  # (d,)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> _Array:
        _check_width(len(self.U))
        U, F, scale = _check_compressed(self, len(self.U))
        M = np.eye(len(U)) + U @ (F - np.eye(len(F))) @ U.T
        return np.asarray(_symmetric(M) / np.outer(scale, scale), dtype)


class _Progress(NamedTuple):
    """What a callback receives after each cycle."""

    iteration: int  # counted from 1
    metric: Any  # what the function would return if it stopped now
    updates: int  # triplets of this cycle that missed their margin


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
    strategy: str = "nearest",
    alpha: float | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    init: ArrayLike | None = None,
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
    strategy : {"nearest", "dynamic", "static", "random"}
        How each cycle gets its triplets. "nearest" takes them from near neighbours in
        a sample of the rows, applies them all at once, and returns the mean of the
        cycles' metrics. The others are Algorithm 3 on every row: "dynamic" is section
        III-E, "static" picks such triplets only once, and "random" ignores distances.
    alpha : float in (0, 1), optional
        The learning rate: no step takes more than this share from any direction of M^-1.
        It is 0.42 with "nearest", whose steps are few, and otherwise 2 / (5 n).
    max_iter : int, optional
        The number of cycles: 5 with "nearest", and otherwise 10.
    tol : float, optional
        Stop sooner, once a cycle changes the total disorder by at most this share.
    init : (d, d) array_like, optional
        A metric to start from, in the units of X. It replaces `standardize`.
    standardize : bool
        Start by rescaling the columns, which makes the result free of their units, rather
        than from the Euclidean distance. "nearest" then also weighs each column by how
        clearly it parts the classes.
    n_jobs : int, optional
        Threads for the neighbour search; -1 is every core. It never changes the result.
    random_state : int, numpy.random.Generator or None
        The seed; None takes a fresh one.
    verbose : bool
        Write a line a cycle to stderr.
    callback : callable, optional
        Called after each cycle with a named tuple ``(iteration, metric, updates)``.
        Returning True stops the fit.

    Returns
    -------
    M : (d, d) ndarray
        Symmetric and positive definite, in the units of X. Its overall size means nothing.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    classes = _Classes(_check_classes(y, len(data)))
    plan = _check_plan(strategy, alpha, max_iter, tol, n_jobs, random_state, verbose, callback)
    if strategy == "nearest":
        return _fit_by_blocks(data, partial(classes.draw, data, plan.rng), init, standardize, plan)
    frame, F = _start(data, init, standardize, plan)
    return _algorithm_3(frame, classes.whole(data), F, plan)


def fit_regression(
    X: ArrayLike,
    y: ArrayLike,
    *,
    alpha: float | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    init: ArrayLike | None = None,
    standardize: bool = True,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> _Array:
    """Learn a metric under which near rows have near values of the number y.

    Each cycle cuts y into a few classes at new places, and learns from them as `fit` does.
    Only the order of y counts, so skew and outliers do no harm, and equal values are
    never parted. The keywords are those of `fit`.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    places = _places(_check_target(y, len(data)))
    plan = _check_plan("nearest", alpha, max_iter, tol, n_jobs, random_state, verbose, callback)

    def draw() -> _Sample:
        return _Classes(_random_bins(places, plan.rng)).draw(data, plan.rng)

    return _fit_by_blocks(data, draw, init, standardize, plan)


def fit_triplets(
    X: ArrayLike,
    triplets: ArrayLike,
    *,
    alpha: float | None = None,
    max_iter: int = 10,
    init: ArrayLike | None = None,
    standardize: bool = True,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> _Array:
    """Learn a metric from judgements of the kind "a is more like b than like c".

    `triplets` is (m, 3), and holds row indices of X: the anchor, the similar row, the
    dissimilar row. A cycle is Algorithm 1 on all of them in a new order, and `alpha` by
    default follows from d / m. To go on as triplets arrive, pass the last result as
    `init`. The rest is as in `fit`.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    given = _check_indices(triplets, "triplets", 3, len(data))
    if not len(given):
        raise ValueError("triplets has no rows: there is nothing to learn from")
    plan = _check_plan("nearest", None, max_iter, None, 1, random_state, verbose, callback)
    if alpha is None:
        most = _FRESH_ALPHA if init is None else _RESUMED_ALPHA
        alpha = min(_GIVEN_RATE * data.shape[1] / len(given), most)
    rate = _check_number(alpha, "alpha", 0, 1)
    frame, F = _start(data, init, standardize, plan)
    used, renumbered = np.unique(given.ravel(), return_inverse=True)
    Z = frame.standardized(data[used])
    return _given_cycles(frame, Z, renumbered.reshape(-1, 3), F, rate, plan)


def fit_compressed(
    X: Any,
    y: ArrayLike,
    *,
    rank: int = 30,
    basis: ArrayLike | None = None,
    strategy: str = "nearest",
    alpha: float | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    init: CompressedMetric | None = None,
    standardize: bool | None = None,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> CompressedMetric:
    """Learn a metric for wide data, with nothing d x d (section III-D).

    Parameters
    ----------
    X : (n, d) array_like or SciPy sparse matrix
        Sparse data stay sparse.
    rank : int
        How many principal directions to learn in; lowered to what the data have. "nearest"
        favours those that part the classes. Outside them the starting distance is kept, and
        `distances` counts it. `transform` with ``reduced=True`` drops it, and so needs a
        rank well above the number of classes.
    basis : (d, l) array_like, optional
        Orthonormal directions to learn in instead, in the units of X. It replaces
        `rank` and `standardize`.
    init : CompressedMetric, optional
        An earlier result to go on from; its basis and scale are kept.
    standardize : bool, optional
        By default dense rows are rescaled, and sparse ones are not: rescaling would
        inflate rare words.

    The rest is as in `fit`.
    """
    data = _check_wide_rows(X)
    classes = _Classes(_check_classes(y, data.shape[0]))
    rank = _check_count(rank, "rank")
    plan = _check_plan(strategy, alpha, max_iter, tol, n_jobs, random_state, verbose, callback)
    if standardize is None:
        standardize = not sparse.issparse(data)
    if basis is None and init is None:
        frame = _Frame(_scale(data, standardize, plan, gently=True))  # outside U it stays for good
        rows = classes.sample(_SVD_ROWS, plan.rng)
        centre = partial(_parted, classes.labels[rows]) if strategy == "nearest" else _less_mean
        U = _truncated_svd(frame.standardized(data[rows]), rank, centre, plan.rng)
        frame, F = _Frame(frame.scale, U), np.eye(U.shape[1])
    else:
        frame, F = _start_compressed(data.shape[1], basis, init)
    if strategy == "nearest":
        draw = partial(classes.draw, data, plan.rng)
        samples = ((frame, draw()) for _ in range(plan.max_iter))
        return _block_cycles(samples, data.shape[0], F, plan)
    return _algorithm_3(frame, classes.whole(data), F, plan)


def fit_stream(
    chunks: Iterable[tuple[Any, ArrayLike]],
    *,
    basis: ArrayLike | None = None,
    alpha: float | None = None,
    init: ArrayLike | CompressedMetric | None = None,
    standardize: bool = True,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> Any:
    """Learn a metric in one pass over ``(X, y)`` chunks, in bounded memory.

    Each chunk makes a cycle on its own rows and a reservoir of earlier ones, so a chunk
    may hold a single class. Very small chunks share a cycle, and very large ones get several.

    Returns M, or a `CompressedMetric` if there is a `basis` (see `fit_compressed`) or
    `init` is one; the chunks may then be sparse. The rest is as in `fit`.
    """
    plan = _check_plan("nearest", alpha, None, None, n_jobs, random_state, verbose, callback)
    compressed = basis is not None or isinstance(init, CompressedMetric)
    samples = _stream_samples(_check_chunks(chunks, allow_sparse=compressed), plan.rng)
    first = next(samples)
    if compressed:
        frame, F = _start_compressed(first.X.shape[1], basis, init)
    else:
        frame, F = _start(first.X, init, standardize, plan)

    def rescaled(sample: _Sample) -> _Frame:  # a column may first show its spread late
        return frame if compressed else _dense_frame(sample.X, init, standardize, plan)

    framed = ((rescaled(sample), sample) for sample in chain([first], samples))
    start_weight = 1 if init is None else _RESUMED_WEIGHT
    return _block_cycles(framed, _STREAM_ROWS, F, plan, _STREAM_POWER, start_weight)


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


def transform(X: Any, M: ArrayLike | CompressedMetric, *, reduced: bool = False) -> _Array:
    """Map rows to where Euclidean distance is the distance under M: equation (2).

    For a matrix this is ``X @ components(M).T``. A `CompressedMetric` costs O(n d l)
    and gives d columns. With ``reduced=True`` it gives only the l learned ones, which
    leave out the distance outside U; X may then be sparse.
    """
    if not isinstance(M, CompressedMetric):
        if reduced:
            raise ValueError("reduced=True needs a CompressedMetric; cut a matrix with components")
        data = _check_rows(X)
        return _floats(data) @ _factor(M, data.shape[1]).T
    data = _floats(_check_wide_rows(X) if reduced else _check_rows(X))
    U, F, scale = _check_compressed(M, data.shape[1])
    Z = data @ (U / scale[:, None])  # (n, l)
    E = Z @ _power(F, 0.5)
    return E if reduced else data / scale + (E - Z) @ U.T


def distances(X: Any, Y: Any, M: ArrayLike | CompressedMetric) -> _Array:
    """Return the squared distance from each row of X to each row of Y: equation (1).

    The result is (n, m), and never negative. With a `CompressedMetric` it is exact, the
    part outside U included, and X and Y may be sparse.
    """
    compressed = isinstance(M, CompressedMetric)
    check = _check_wide_rows if compressed else _check_rows
    A, B = check(X), check(Y, "Y")
    _check_same_columns(_columns(X, A), _columns(Y, B), "X", "Y")
    both, n = _centred(_stack([_floats(A), _floats(B)])), A.shape[0]
    if isinstance(M, CompressedMetric):
        U, F, scale = _check_compressed(M, A.shape[1])
        both = _divided(both, scale)
        Z = both @ U
        parts = [(1, both), (1, Z @ _power(F, 0.5)), (-1, Z)]  # the I, F and -I of equation (8)
    else:
        parts = [(1, transform(both, M))]
    D = np.zeros((n, B.shape[0]))
    for sign, E in parts:
        queries, candidates = E[:n], E[n:]
        for block in _blocks(n, _BLOCK_ENTRIES // B.shape[0]):
            D[block] += sign * _pairwise(queries[block], candidates)
    return D.clip(0, out=D)


# ======== 2. The paper =====================================================================

# ---- Algorithm 1 (sections III-B and III-C)

_MOST_TRACE = 1e10  # of B; M is then about 1e-10 from I
_MOST_CONDITION = 1e11  # of B, as `_keeps_theorem_1` estimates it
_CLEAR_OF_ONE = 1 - 1e-13  # the most that an eigenvalue of M may be and still be trusted
_SLAB_WORK = 2**26  # entries of M that a kernel may visit before Ctrl-C must be heard


def update(M: ArrayLike, X: ArrayLike, triplets: ArrayLike, *, rho: float, alpha: float) -> _Array:
    """Make one pass of Algorithm 1 over the triplets, in order, and return the new M.

    M must lie strictly between 0 and I, and so does the result (Theorem 1). A triplet
    is applied if ``q'Mq - p'Mp < rho``. It is skipped if q is zero, or if the step would
    bring M within about 1e-10 of I or make it nearly singular.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    rows = _check_indices(triplets, "triplets", 3, len(data))
    start = _check_between(M, "M", data.shape[1])
    return _pass_with_b(start, _floats(data), rows, _check_number(rho, "rho"), alpha)


@_jit
def _algorithm_1(
    M: _Array, B: _Array, X: _Array, triplets: _Array, rho: _Array, alpha: _Array, guard: _Array
) -> int:
    """Algorithm 1, in place. Returns how many triplets were applied.

    B is ``(I - M)^-1 M``. As ``B^-1 = M^-1 - I``, equation (6) moves both alike, so B
    follows equation (7) too. Pass M itself where the two are equal (departure 1).
    """
    d, applied = len(M), 0
    p, q, Mp, Mq = np.empty(d), np.empty(d), np.empty(d), np.empty(d)
    Bp, Bq = (Mp, Mq) if B is M else (np.empty(d), np.empty(d))
    u, v = np.empty(d), np.empty(d)
    for t in range(len(triplets)):
        i, j, k = triplets[t]
        for a in range(d):
            p[a], q[a] = X[i, a] - X[j, a], X[i, a] - X[k, a]
        _multiply(M, p, q, Mp, Mq)
        if _dot(q, Mq) - _dot(p, Mp) < rho[t]:  # the margin test
            if B is not M:
                _multiply(B, p, q, Bp, Bq)
            eta = alpha[t] / _dot(q, Bq)  # section III-C
            _equation_7(eta, p, q, Bp, Bq, u, v)
            if _keeps_theorem_1(guard, eta, p, q, u, v):
                _add_outer_products(B, u, v)
                if B is not M:
                    _equation_7(eta, p, q, Mp, Mq, u, v)
                    _add_outer_products(M, u, v)
                applied += 1
    return applied


@_jit
def _equation_7(
    eta: float, p: _Array, q: _Array, Mp: _Array, Mq: _Array, u: _Array, v: _Array
) -> None:
    """Set u and v so that equation (7) reads ``gamma = M - uu'`` and ``M_new = gamma + vv'``."""
    shrink = np.sqrt(eta / (1 + eta * _dot(p, Mp)))
    uq = shrink * _dot(Mp, q)
    q_gamma_q = _dot(q, Mq) - uq * uq
    grow = np.sqrt(eta / (1 - eta * q_gamma_q))  # real, by Lemma 2
    for a in range(len(p)):
        u[a] = shrink * Mp[a]
        v[a] = grow * (Mq[a] - uq * u[a])  # a multiple of gamma q


@_jit
def _add_outer_products(M: _Array, u: _Array, v: _Array) -> None:
    for a in range(len(M)):
        ua, va = u[a], v[a]
        for b in range(len(M)):
            M[a, b] += va * v[b] - ua * u[b]


@_jit
def _multiply(M: _Array, p: _Array, q: _Array, Mp: _Array, Mq: _Array) -> None:
    """Set Mp and Mq, in one reading of M."""
    for a in range(len(M)):
        with_p = with_q = 0.0
        for b in range(len(M)):
            with_p += M[a, b] * p[b]
            with_q += M[a, b] * q[b]
        Mp[a], Mq[a] = with_p, with_q


@_jit
def _keeps_theorem_1(guard: _Array, eta: float, p: _Array, q: _Array, u: _Array, v: _Array) -> bool:
    """Tell whether 0 < M < I will survive this step's rounding; if so, record the step.

    `guard` holds the diagonals of B and of M^-1, and the peak of the latter. The trace of B
    grows as M nears I. Rounding errors grow with the condition, here the sum of B_aa times
    that peak. A step that leaves either beyond its limit must lower it. A q of zero makes
    both NaN, and so is refused too.
    """
    B, inverse, peak = guard[0], guard[1], guard[2]
    trace = condition = new_trace = new_condition = 0.0
    for a in range(len(p)):
        new_B = B[a] - u[a] * u[a] + v[a] * v[a]
        new_inverse = inverse[a] + eta * (p[a] * p[a] - q[a] * q[a])  # equation (6)
        trace += B[a]
        new_trace += new_B
        condition += (B[a] + _NEGLIGIBLE) * peak[a]  # the addition keeps M from underflow
        new_condition += (abs(new_B) + _NEGLIGIBLE) * max(new_inverse, peak[a])
    if new_trace <= max(trace, _MOST_TRACE) and new_condition <= max(condition, _MOST_CONDITION):
        for a in range(len(p)):
            B[a] += v[a] * v[a] - u[a] * u[a]
            inverse[a] += eta * (p[a] * p[a] - q[a] * q[a])
            peak[a] = max(inverse[a], peak[a])
        return True
    return False


def _one_pass(M: _Array, B: _Array, X: _Array, triplets: _Array, rho: Any, alpha: Any) -> int:
    """Call `_algorithm_1` in slabs. `rho` is a number, or one for each triplet."""
    inverse = np.linalg.inv(M).diagonal()
    guard, margins = np.array([B.diagonal(), inverse, inverse]), np.full(len(triplets), rho)
    rates = np.full(len(triplets), alpha)
    slabs = _blocks(len(triplets), _SLAB_WORK // (M.size + 256))
    with np.errstate(all="ignore"):
        return sum(_algorithm_1(M, B, X, triplets[t], margins[t], rates[t], guard) for t in slabs)


def _pass_with_b(start: _Array, X: _Array, triplets: _Array, rho: Any, alpha: float) -> _Array:
    """Carry M and B through the triplets, and return an M between 0 and I."""
    identity = np.eye(len(start))
    M, B = start.copy(), _symmetric(np.linalg.solve(identity - start, start))
    _one_pass(M, B, X, triplets, rho, _check_number(alpha, "alpha", 0, 1))
    M = _symmetric(M)
    if _is_between(M, _CLEAR_OF_ONE):
        return M
    # After very many steps at the bounds, rounding can part M from B. B is the sounder.
    M = _symmetric(np.linalg.inv(identity + np.linalg.inv(B)))
    return M if _is_between(M, 1.0) else start


# ---- Algorithm 2 (section III-D)

_SPARE_DIRECTIONS = 10  # carried by both SVDs, so that a slow starter can join the leaders
_SVD_ROWS = 4096  # that `fit_compressed` takes its basis from
_SVD_PASSES = 5  # of the randomised SVD over those rows
_SVD_BLOCK = 64  # the fewest rows of a large chunk that the incremental SVD takes at a time
_LEAST_SINGULAR_VALUE = 1e-9  # as a share of the largest; below it a direction is rounding


def update_compressed(
    F: ArrayLike, U: ArrayLike, X: Any, triplets: ArrayLike, *, rho: float, alpha: float
) -> _Array:
    """Make one pass of Algorithm 2 for ``M = I + U (F - I) U'``, and return the new F.

    By Theorem 2, M and F are equally far from their last values. So equation (9) is
    equation (7) on the coordinates ``X @ U``, with the part of the distances outside U
    moved into each triplet's margin. F must lie strictly between 0 and I. X may be sparse.
    """
    data = _floats(_check_wide_rows(X))
    basis = _check_basis(U, "U", data.shape[1])
    rows = _check_indices(triplets, "triplets", 3, data.shape[0])
    start = _check_between(F, "F", basis.shape[1])
    X_bar = data @ basis
    pp, qq = _triplet_lengths(data, rows)
    pp_bar, qq_bar = _triplet_lengths(X_bar, rows)
    rho_bar = (pp - pp_bar) - (qq - qq_bar) + _check_number(rho, "rho")
    return _pass_with_b(start, X_bar, rows, rho_bar, alpha)  # equation (9)


def _triplet_lengths(E: Any, triplets: _Array) -> _Array:
    """Return p'p and q'q for each triplet of rows of E, as (2, m)."""
    lengths = np.empty((2, len(triplets)))
    for block in _blocks(len(triplets), _BLOCK_ENTRIES * E.shape[0] // (E.size + 1)):
        i, j, k = triplets[block].T
        lengths[:, block] = _squared_norms(E[i] - E[j]), _squared_norms(E[i] - E[k])
    return lengths


def _truncated_svd(
    X: Any, rank: int, centre: Callable[[_Array], _Array], rng: np.random.Generator
) -> _Array:
    """Find the principal directions of ``centre(X)`` by subspace iteration.

    Only narrow products are centred, so a sparse X stays sparse.
    """
    size = min(rank + _SPARE_DIRECTIONS, *X.shape)
    sketch = rng.standard_normal((size, X.shape[1]))
    for _ in range(_SVD_PASSES):
        left = np.linalg.qr(centre(X @ sketch.T))[0]  # (n, size)
        sketch = (X.T @ centre(left)).T
    if not sketch.any():  # all rows are equal, so any direction will do
        return np.eye(X.shape[1], 1)
    return _leading_directions(sketch, rank)


def _less_mean(rows: _Array) -> _Array:
    return rows - rows.mean(axis=0)


def incremental_svd(chunks: Iterable[Any], rank: int) -> _Array:
    """Find the leading right singular vectors of row blocks seen once (section III-D).

    The blocks may be dense or sparse, and as small as one row. They are not centred.
    Returns U, (d, rank) and orthonormal; `rank` is lowered to what the data have.
    """
    size = _check_count(rank, "rank") + _SPARE_DIRECTIONS
    batches = _batches(_check_chunks(chunks, allow_sparse=True, labelled=False))
    blocks = (X[rows] for X, _ in batches for rows in _blocks(X.shape[0], max(size, _SVD_BLOCK)))
    first = next(blocks)
    S = np.zeros((0, first.shape[1]))  # a few rows, with S'S close to X'X so far
    for new in chain([first], blocks):
        cross = new @ S.T
        gram = np.block([[S @ S.T, cross.T], [cross, _dense(new @ new.T)]])
        mix = _rotate_into_first_rows(gram, size)
        S = mix[:, : len(S)] @ S + mix[:, len(S) :] @ new
    return _leading_directions(S, rank)


@_jit
def _rotate_into_first_rows(gram: _Array, size: int) -> _Array:
    """The incremental SVD's update: turn a stack of rows so that its first `size` hold the most.

    Turning two rows in their plane leaves S'S as it is. Each row is turned against each
    kept row before it, until the two are orthogonal and the kept one is the longer. What
    is left of the later rows is small, and is dropped. Only the rows' inner products,
    `gram`, are needed. Returns the kept rows as mixes of the given ones.
    """
    mix = np.eye(len(gram))
    products = gram  # mix @ gram throughout, so rows i and j have products[i] @ mix[j]
    for j in range(len(gram)):
        for i in range(min(j, size)):
            ii = jj = ij = 0.0
            for a in range(j + 1):  # no later row has been mixed in yet
                ii += products[i, a] * mix[i, a]
                jj += products[j, a] * mix[j, a]
                ij += products[i, a] * mix[j, a]
            angle = np.arctan2(2 * ij, ii - jj) / 2
            cos, sin = np.cos(angle), np.sin(angle)
            _turn(mix[i, : j + 1], mix[j, : j + 1], cos, sin)
            _turn(products[i], products[j], cos, sin)
    return mix[:size]


@_jit
def _turn(a: _Array, b: _Array, cos: float, sin: float) -> None:
    for at in range(len(a)):
        a[at], b[at] = cos * a[at] + sin * b[at], cos * b[at] - sin * a[at]


def _leading_directions(rows: _Array, rank: int) -> _Array:
    """Return at most `rank` right singular vectors as columns, with fixed signs."""
    U, values, _ = np.linalg.svd(rows.T, full_matrices=False)
    U = U[:, : min(rank, np.count_nonzero(values > _LEAST_SINGULAR_VALUE * values[0]))]
    return U * np.sign(U[np.abs(U).argmax(axis=0), np.arange(U.shape[1])])


# ---- Algorithm 3 (section III-E), with the settings of section IV-A

_PAPER_CYCLES = 10
_TRIPLETS_PER_ROW = 5  # N = 5n
_CHOICES = (5, 4)  # the paper leaves open among how many similar and dissimilar rows to draw
_EXACT_IN_FLOAT32 = 2**16  # whole rows of a smaller squared norm have exact distances


def _algorithm_3(frame: _Frame, sample: _Sample, F: _Array, plan: _Plan) -> Any:
    """Algorithm 3: pick triplets under the current metric, apply them, and again."""
    X, Z = frame.coordinates(sample.X)
    N = _TRIPLETS_PER_ROW * len(Z)
    alpha = plan.alpha or 2 / N
    if frame.U is None:
        rho = np.ptp(_distance_percentiles(Z @ _root(F), (10, 90), plan.rng))
    else:
        rho = 0.0  # the paper's experiments set rho-bar itself to zero
    tau = _TotalDisorder(plan)
    for cycle in range(1, plan.max_iter + 1):
        space = frame.space(X, Z, _root(F), sample.labels, plan.n_jobs)
        if plan.strategy == "random":
            triplets = _random_triplets(space, sample.anchors, N, plan.rng)
        elif plan.strategy == "dynamic" or cycle == 1:
            theta = _disorder(space, sample.anchors)
            triplets = _boundary_triplets(space, sample.anchors, theta, N, plan.rng)
        updates = _one_pass(F, F, Z, triplets, rho, alpha)  # Algorithm 1, or 2 if there is a U
        stopped = plan.report(cycle, partial(frame.metric, F), updates)
        if stopped or tau.has_converged(frame, sample, F):
            break
    return frame.metric(F)


def disorder(
    X: ArrayLike, y: ArrayLike, M: ArrayLike | None = None, *, n_jobs: int | None = None
) -> _Array:
    """Count each row's disorder, Theta_i, under M or the Euclidean distance.

    That is the number of pairs (j in the row's class, k outside it) with k strictly
    nearer than j. Distances that agree to rounding are a tie, and a tie is no disorder.
    Returns (n,) int64. The time is quadratic in n, and shared among every core unless
    `n_jobs` says otherwise; the memory is linear.
    """
    space, order = _whole_space(X, y, M, n_jobs)
    theta = np.empty(len(order), np.int64)
    theta[order] = _disorder(space, np.arange(len(order)))
    return theta


def _disorder(space: _Space, anchors: _Array) -> _Array:
    """Count Theta_i for each anchor, by sorting its row of distances."""
    theta = np.empty(len(anchors), np.int64)

    def visit(block: slice, D: _Array, noise: _Array) -> None:
        for a, i in enumerate(anchors[block]):
            own_class = slice(space.low[i], space.high[i])
            own = np.sort(D[a, own_class]) * (1 - space.rounding) - noise[a]  # ties go to these
            D[a, own_class] = np.inf
            D[a].sort()
            theta[block][a] = _count_exchanges(own, D[a])

    space.scan(anchors, visit)
    return theta


@_jit
def _count_exchanges(own: _Array, others: _Array) -> int:
    """Count the exchanges that would bring the own class to the front, as in figure 3.

    Both hold ascending distances. Each classmate must pass every other row that is nearer.
    """
    exchanges = nearer = 0
    for distance in own:
        while nearer < len(others) and others[nearer] < distance:
            nearer += 1
        exchanges += nearer
    return exchanges


class _TotalDisorder:
    """Algorithm 3's "until tau converges", if the caller gave a `tol`."""

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan
        self.history: list[int] = []

    def has_converged(self, frame: _Frame, sample: _Sample, F: _Array) -> bool:
        plan, tau = self.plan, self.history
        if plan.tol is None:
            return False
        if not tau:
            self.rows = sample  # always the same ones, so that the counts compare
        space = frame.space(
            *frame.coordinates(self.rows.X), _root(F), self.rows.labels, plan.n_jobs
        )
        tau.append(int(_disorder(space, self.rows.anchors).sum()))
        if len(tau) > 1 and abs(tau[-1] - tau[-2]) <= plan.tol * tau[-2]:
            return True
        if len(tau) == plan.max_iter:
            message = f"the disorder has not settled in {plan.max_iter} cycles"
            _warn(f"{message}: raise max_iter or tol", RuntimeWarning)
        return False


def select_triplets(
    X: ArrayLike,
    y: ArrayLike,
    M: ArrayLike | None = None,
    *,
    n_triplets: int | None = None,
    strategy: str = "dynamic",
    n_jobs: int | None = None,
    random_state: _Seed = 0,
) -> _Array:
    """Build one cycle's triplets under M: (m, 3) rows of anchor, similar, dissimilar.

    "dynamic" is section III-E. Row i anchors its share of the total disorder (an equal
    share if there is none), with one of the farthest rows of its class and one of the
    nearest outside it. "nearest" takes anchors evenly and the nearest of both kinds;
    "random" takes any. `n_triplets` is 5n by default, and `n_jobs` is as in `disorder`.
    """
    _check_choice(strategy, "strategy", ("dynamic", "nearest", "random"))
    if n_triplets is not None:
        _check_count(n_triplets, "n_triplets")
    rng = _check_seed(random_state)
    space, order = _whole_space(X, y, M, n_jobs)
    N = n_triplets or _TRIPLETS_PER_ROW * len(order)
    anchors = np.flatnonzero(space.high - space.low > 1)
    if strategy == "dynamic":
        triplets = _boundary_triplets(space, anchors, _disorder(space, anchors), N, rng)
    elif strategy == "nearest":
        nearest = space.neighbours(anchors, max(_CHOICES))[0]
        triplets = _draw_triplets(anchors, nearest, np.ones(len(anchors)), N, rng)
    else:
        triplets = _random_triplets(space, anchors, N, rng)
    return order[triplets]


def _boundary_triplets(
    space: _Space, anchors: _Array, theta: _Array, N: int, rng: np.random.Generator
) -> _Array:
    """Select Theta_i / tau * N triplets for row i: a far classmate, and a near other row."""
    choices = space.neighbours(anchors, max(_CHOICES))[0]
    choices[:, _SIMILAR] = -1  # the nearest classmates make way for the farthest

    def visit(block: slice, D: _Array, _: _Array) -> None:
        for a, i in enumerate(anchors[block]):
            D[a, i] = -np.inf
            own = D[a, space.low[i] : space.high[i]]
            count = min(_CHOICES[_SIMILAR], len(own) - 1)
            farthest = np.argpartition(own, -count)[-count:]
            choices[block][a, _SIMILAR, :count] = space.low[i] + farthest

    space.scan(anchors, visit)
    return _draw_triplets(anchors, choices, theta, N, rng)


def _draw_triplets(
    anchors: _Array, choices: _Array, shares: _Array, N: int, rng: np.random.Generator
) -> _Array:
    """Draw N triplets in random order, each anchor's from its `choices` of both kinds."""
    found = np.minimum((choices >= 0).sum(axis=2), _CHOICES)  # (anchors, 2)
    usable = found.all(axis=1)
    if not usable.any():
        return np.empty((0, 3), np.int64)
    shares = shares * usable
    edges = np.cumsum(shares if shares.any() else usable, dtype=float)
    # Equal strides through the shares give each anchor its due, to within one.
    strides = (rng.permutation(N) + rng.uniform(0.01, 0.99)) * (edges[-1] / N)
    a = np.searchsorted(edges, strides)
    j, k = (rng.random((N, 2)) * found[a]).astype(np.int64).T
    return np.column_stack([anchors[a], choices[a, _SIMILAR, j], choices[a, _DISSIMILAR, k]])


def _random_triplets(space: _Space, anchors: _Array, N: int, rng: np.random.Generator) -> _Array:
    """Draw triplets with no regard to distance: the paper's baseline."""
    i = rng.choice(anchors, N)
    return np.column_stack([i, *_random_partners(i, space.low, space.high, rng)])


def _whole_space(
    X: ArrayLike, y: ArrayLike, M: ArrayLike | None, n_jobs: int | None
) -> tuple[_Space, _Array]:
    """Check a literal function's input; return its rows sorted by class, and their order."""
    data = _check_rows(X)
    labels = _check_classes(y, len(data))
    order = np.argsort(labels, kind="stable")
    E = _centred(data[order])
    if M is not None:
        E = E @ _factor(M, E.shape[1]).T
    elif _squared_norms(E).max() < _EXACT_IN_FLOAT32 and not (E % 1).any():
        E = E.astype(np.float32)  # sorts in half the time
    return _Space(E, labels[order], _check_jobs(-1 if n_jobs is None else n_jobs)), order


# ======== 3. Beyond the paper ==============================================================

# ---- The block step: strategy="nearest"

# One set of constants serves all data; docs/benchmarks.md says what they were chosen on.
_CYCLES = 5
_STEPS = 2  # on each cycle's triplets
_ALPHA = 0.42
_COLUMN_LIMIT = 0.62  # times alpha; see `_weigh_columns`
_MARGIN = 0.18  # rho, as a share of the anchor's scale
_SOFTNESS = 0.33  # the width over which a triplet fades from violated to met, in the same unit
_LEAST_SCALE = 0.2  # of an anchor, as a share of the mean distance to its dissimilar rows
_DOUBT = 0.01  # an anchor less likely than this to be classed right may have a wrong label
_PULL = 0.09  # the weight of drawing similar rows in, even where the margin is met
_RESTRAINT = (0.11, 0.4)  # the least and the most weight of drawing M back toward its start
_RESTRAINT_PER_PASS = 0.014  # over the same rows, or long training would learn their noise
_FULL_STEP = 2.0  # eta nears this many times d / (active anchors) once these are many
_OUTSIDE_RATE = 6.0  # how fast the part outside U changes its weight
_OUTSIDE_OFFSET = 0.7  # the share of that part's mean which the soft test leaves out


def _fit_by_blocks(
    X: _Array, draw: Callable[[], _Sample], init: Any, standardize: bool, plan: _Plan
) -> _Array:
    """The default fit: choose the columns' scale, then take block steps on fresh samples."""
    frame, F = _start(X, init, standardize, plan)
    if standardize and init is None:
        limit = _COLUMN_LIMIT * (plan.alpha or _ALPHA)
        frame = _Frame(_weigh_columns(draw, frame.scale, limit, plan.n_jobs))
    if len(X) < X.shape[1] and init is None:  # no step can leave the span of the rows
        U = _span(frame.standardized(X))
        frame, F = _Frame(frame.scale, U, dense=True), np.eye(U.shape[1])
    return _block_cycles(((frame, draw()) for _ in range(plan.max_iter)), len(X), F, plan)


def _block_cycles(
    samples: Iterable[tuple[_Frame, _Sample]],
    n: float,
    F: _Array,
    plan: _Plan,
    power: int = -1,
    start_weight: int = 1,
) -> Any:
    """Algorithm 3's cycles with block steps, on samples of n rows; return the cycles' mean.

    The metric is ``L L'`` on Z. If there is a U, what lies outside it has the weight c.
    """
    alpha, tau = plan.alpha or _ALPHA, _TotalDisorder(plan)
    c = 1 / F.diagonal().mean()
    L = _root(c * F)
    mean = _Mean(power, L, c, start_weight)
    for cycle, (frame, sample) in enumerate(samples, 1):
        X, Z = frame.coordinates(sample.X)
        space = frame.space(X, Z, L, sample.labels, plan.n_jobs, c)
        block, updates = _nearest_triplets(space, sample.anchors)

        passes = cycle * len(sample.anchors) / n
        restraint = np.clip(_RESTRAINT_PER_PASS * passes, *_RESTRAINT)
        for _ in range(_STEPS):
            block, turn, outside_growth = _block_step(block, L, alpha, restraint)
            L = L @ turn
            c = min(max(c * outside_growth, 1 / _MOST_OUTSIDE), _MOST_OUTSIDE)
        _level_idle_columns(L, Z)

        # A cycle counts once for each anchor, after scaling it to the mean distance of Z.
        stretch = (float(np.vdot(block.E, block.E)) + _TINY) / (np.vdot(Z, Z) + _TINY)
        mean.add(L, c, len(block.anchors) / stretch**power)
        stopped = plan.report(cycle, partial(mean.metric, frame), updates)
        if stopped or (plan.tol is not None and tau.has_converged(frame, sample, mean.F)):
            break
    return mean.metric(frame)


class _Mean:
    """A weighted mean of metrics, each an ``L L'`` and a weight c outside U.

    With a `power` of -1 it averages their inverses, which gives the metric that is least far
    from them all by the divergence (5). With 1 it is the plain mean.
    """

    def __init__(self, power: int, L: _Array, c: float, weight: float) -> None:
        self.power = power
        self.inside, self.outside = weight * self.raised(L), weight * c**power

    def raised(self, L: _Array) -> _Array:
        """Return ``L L'`` to the power, in a form that rounding cannot make indefinite."""
        R = np.linalg.inv(L) if self.power == -1 else L.T
        return R.T @ R

    def add(self, L: _Array, c: float, weight: float) -> None:
        self.inside += weight * self.raised(L)
        self.outside += weight * c**self.power

    @property
    def F(self) -> _Array:
        """The mean, at a weight of 1 outside U."""
        return self.raised(_root(self.inside / self.outside))

    def metric(self, frame: _Frame) -> Any:
        return frame.metric(self.F)


def _level_idle_columns(L: _Array, Z: _Array) -> None:
    """Hold constant columns at an ordinary weight, for they may yet begin to vary.

    No step touches them, so they would come to outweigh the columns that steps shrink.
    """
    weights, idle = _squared_norms(L), ~Z.any(axis=0)
    if idle.any() and not idle.all():
        L[idle] *= np.sqrt(np.median(weights[~idle]) / weights[idle])[:, None]


class _Block(NamedTuple):
    """Every triplet of an anchor, one of its near similar rows and one of its near others."""

    E: _Array  # (n, l) the rows under the current metric
    anchors: _Array  # (a,)
    near: _Array  # (a, 2, k) each anchor's similar and dissimilar rows; -1 where too few
    outside: _Array  # (a, 2, k) the part of the distances to them that lies outside U


def _nearest_triplets(space: _Space, anchors: _Array) -> tuple[_Block, int]:
    """Find the anchors' neighbours; return their block, and how many of it miss the margin."""
    anchors, near, D = _near_rows(space, anchors)
    outside = np.zeros(D.shape)
    if isinstance(space, _CompressedSpace):
        outside = (D - _lengths(space.E, anchors, near, np.zeros(near.shape))).clip(0)
    return _Block(space.E, anchors, near, outside), _weigh_triplets(D, near, np.zeros(D.shape))


def _block_step(
    block: _Block, L: _Array, alpha: float, restraint: float
) -> tuple[_Block, _Array, float]:
    """Equation (6) for a whole block: ``M^-1 += eta * sum(weight * (pp' - qq'))``.

    In the coordinates E the metric is I, so the new one is ``(I + eta G)^-1``. Returns the
    block under it, the matrix that turns L, and the factor on the part outside U.
    """
    E, anchors, near, outside = block
    d = len(L)
    inside = _lengths(E, anchors, near, np.zeros(near.shape))  # p'Mp and q'Mq, inside U
    # What all of an anchor's neighbours share outside U would only blur its soft test.
    shared = _OUTSIDE_OFFSET * outside.mean(axis=(1, 2), keepdims=True)
    D = np.maximum(inside + outside - shared, 0)
    weights = np.zeros(D.shape)
    _weigh_triplets(D, near, weights)  # above 0 for a p, below 0 for a q
    H = np.zeros(E.shape, E.dtype)
    _add_differences(E, anchors, near, weights, H)
    G = E.T @ H  # the sum, as one product

    # Each anchor that misses its margin adds about 1 to this.
    active = -np.vdot(weights[:, _DISSIMILAR], inside[:, _DISSIMILAR])
    C = L.T @ L  # has the eigenvalues of F, which the next line draws together
    G = G + restraint * active * C / np.trace(C)
    G -= np.trace(G) / d * np.eye(d)  # shrinking all of M alike would only use up alpha

    eta = _FULL_STEP * d / (active + _FULL_STEP * d)
    values, vectors = np.linalg.eigh(eta * G)
    values = values.clip(-alpha, alpha / (1 - alpha))  # as in Theorem 1, M stays definite
    turn = vectors / np.sqrt(1 + values)
    turn *= np.sqrt(d / np.sum(turn * (C @ turn)))  # only ratios matter: keep tr F at d

    growth = 1 + alpha * _outside_gain(np.abs(weights), inside, outside)
    return _Block(E @ turn.astype(E.dtype), anchors, near, outside * growth), turn, growth


def _outside_gain(weights: _Array, inside: _Array, outside: _Array) -> float:
    """Tell, from -1 to 1, whether the part outside U deserves more weight.

    It does if it makes up more of the dissimilar distances than of the similar ones. The
    more it drowns the part inside, the more that counts.
    """
    inner, outer = (np.einsum("akn,akn->k", weights, part) for part in (inside, outside))
    shares = outer / (inner + outer + _TINY)
    odds = outer.sum() / (inner.sum() + _NEGLIGIBLE)
    return np.clip(_OUTSIDE_RATE * odds**2 * (shares[_DISSIMILAR] - shares[_SIMILAR]), -1, 1)


@_jit
def _weigh_triplets(D: _Array, near: _Array, weights: _Array) -> int:
    """Set `weights` to the loss's slope in each distance; return how many margins are missed.

    Algorithm 1 tests ``q'Mq - p'Mp < rho``. Here that test is soft: near rows vote for an
    anchor's class or against it, and `right` is the share that votes for it. The loss is
    ``-log(right + _DOUBT)``, so an anchor counts for nothing once its margin is met, and
    for little if it is hopeless.
    """
    missed = 0
    for a in range(len(D)):
        P, Q = D[a, _SIMILAR], D[a, _DISSIMILAR]
        ps, qs = _count_found(near[a, _SIMILAR]), _count_found(near[a, _DISSIMILAR])
        mean_P, mean_Q = _mean(P, ps), _mean(Q, qs)
        if mean_Q == 0:  # copies with another label, which rounding hid from the search
            continue
        scale = max(min(mean_P, mean_Q), _LEAST_SCALE * mean_Q)
        rho, width = _MARGIN * scale, _SOFTNESS * scale

        pro, contra = weights[a, _SIMILAR], weights[a, _DISSIMILAR]
        all_pro = all_contra = _TINY
        for j in range(ps):
            pro[j] = np.exp(-P[j] / width)
            all_pro += pro[j]
        for k in range(qs):
            contra[k] = np.exp((rho - Q[k]) / width)
            all_contra += contra[k]
        right = all_pro / (all_pro + all_contra)
        slope = right * (1 - right) / (right + _DOUBT)

        for j in range(ps):
            pro[j] *= (slope + _PULL * right) / all_pro / scale
        for k in range(qs):
            contra[k] *= -slope / all_contra / scale
            for j in range(ps):
                missed += Q[k] - P[j] < rho
    return missed


@_jit
def _lengths(E: _Array, anchors: _Array, near: _Array, D: _Array) -> _Array:
    """Put into D the squared distance from each anchor to each of its near rows; return D."""
    for a in range(len(anchors)):
        for kind in range(2):
            for nth in range(_count_found(near[a, kind])):
                anchor, row = E[anchors[a]], E[near[a, kind, nth]]
                total = E.dtype.type(0)
                for column in range(len(row)):
                    difference = anchor[column] - row[column]
                    total += difference * difference
                D[a, kind, nth] = total
    return D


@_jit
def _add_differences(E: _Array, anchors: _Array, near: _Array, weights: _Array, H: _Array) -> None:
    """Add to H, so that E'H gains the sum of ``weight * (e_i - e_j)(e_i - e_j)'``."""
    for a in range(len(anchors)):
        for kind in range(2):
            for nth in range(_count_found(near[a, kind])):
                i, j = anchors[a], near[a, kind, nth]
                weight = E.dtype.type(weights[a, kind, nth])
                for column in range(E.shape[1]):
                    difference = weight * (E[i, column] - E[j, column])
                    H[i, column] += difference
                    H[j, column] -= difference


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


# ---- The default basis of a compressed metric

_PARTING = 3.0  # times its mean that a class is moved


def _parted(labels: _Array, rows: _Array) -> _Array:
    """Centre rows that are sorted by class, and move each class farther out along its mean.

    The principal directions then favour those in which the classes differ.
    """
    rows = _less_mean(rows)
    _, starts, sizes = np.unique(labels, return_index=True, return_counts=True)
    means = np.add.reduceat(rows, starts) / sizes[:, None]
    return rows + _PARTING * np.repeat(means, sizes, axis=0)


# ---- Regression targets

_BINS = (3, 8)  # a cycle cuts the target into between this many classes


def _places(target: _Array) -> _Array:
    """Place each target between 0 and 1, by its rank among the rows and among the values.

    The second rank gives room to rare values beside one that most rows share, such as 0.
    """
    values, value_of, counts = np.unique(target, return_inverse=True, return_counts=True)
    among_rows = (np.cumsum(counts) - counts / 2) / len(target)
    return ((among_rows + np.linspace(0, 1, len(values))) / 2)[value_of]


def _random_bins(places: _Array, rng: np.random.Generator) -> _Array:
    return (places * rng.uniform(*_BINS) + rng.random()).astype(np.int64)


# ---- Given triplets

_GIVEN_MARGIN = 0.45  # rho, as a share of the mean of a triplet's two distances
_GIVEN_RATE = 3.5  # alpha is this times d / m, as a step moves one direction of d
_FRESH_ALPHA = 0.1  # but no more than this,
_RESUMED_ALPHA = 0.02  # or than this, lest a few new triplets undo what `init` has learned


def _given_cycles(
    frame: _Frame, Z: _Array, given: _Array, F: _Array, alpha: float, plan: _Plan
) -> _Array:
    """Run Algorithm 1 over the same triplets again and again, and average the passes."""
    F_sum = np.zeros_like(F)
    for cycle in range(1, plan.max_iter + 1):
        triplets = plan.rng.permutation(given)
        pp, qq = _triplet_lengths(Z @ _root(F), triplets)
        rho = _GIVEN_MARGIN * (pp + qq) / 2
        # Where p is longer than q, a wrong judgement could crush a direction at the full rate.
        rates = alpha * qq / np.maximum(np.maximum(pp, qq), _TINY)
        updates = _one_pass(F, F, Z, triplets, rho, rates)
        F = F / F.diagonal().mean() + _RIDGE * np.eye(len(F))
        F_sum += F
        if plan.report(cycle, partial(frame.metric, F_sum), updates):
            break
    return frame.metric(F_sum)


# ---- Streams

_RESERVOIR = 3072  # earlier rows that a stream remembers
_ROWS_PER_CYCLE = 4096  # a larger chunk gets several cycles
_LEAST_BATCH = 256  # rows; smaller chunks are joined, once the stream is 16 times as long
_STREAM_ROWS = 1024  # a stream's many cycles are restrained as if they were on so few rows
_STREAM_POWER = 1  # a mean of inverses would never forget what a few first rows had crushed
_RESUMED_WEIGHT = 2048  # `init` counts as this many anchors in the mean of the cycles


def _stream_samples(
    chunks: Iterable[tuple[Any, _Array]], rng: np.random.Generator
) -> Iterator[_Sample]:
    """Yield each cycle's rows, drawn from a batch and from a reservoir of earlier rows."""
    reservoir: list[tuple[Any, _Array]] = []
    keys = np.empty(0)
    learnable = warned = False
    for batch in _batches(chunks):
        X, y = _join([*reservoir, batch])
        labels, names = _encode(y)
        if _are_measurements(labels, names):
            _check_classes(y, len(y))  # refuses them
        learnable |= 1 < len(names) < len(y)
        warned = warned or (learnable and _warn_of_odd_labels(names))
        classes = _Classes(labels)
        for _ in range(0, len(batch[1]), _ROWS_PER_CYCLE):
            yield classes.draw(X, rng)
        keys = np.append(keys, rng.random(len(batch[1])))
        kept = _evenly_by_class(labels, keys, _RESERVOIR)
        reservoir, keys = [(X[kept], y[kept])], keys[kept]
    if not learnable:
        _check_classes(y, len(y))


def _evenly_by_class(labels: _Array, keys: _Array, size: int) -> _Array:
    """Choose `size` rows, evenly among the classes. A class keeps those with its lowest keys."""
    order = np.lexsort((keys, labels))
    first_of_class = np.searchsorted(labels[order], labels[order])
    layer = (np.arange(len(order)) - first_of_class) // 2  # in twos, so that rows keep a partner
    class_key = keys[order][first_of_class]  # decides among classes when they are too many
    return order[np.lexsort((class_key, layer))[:size]]


def _batches(chunks: Iterable[tuple[Any, _Array]]) -> Iterator[tuple[Any, _Array]]:
    """Join chunks that are too small to pay for a cycle."""
    pending: list[tuple[Any, _Array]] = []
    seen = waiting = 0
    for X, y in chunks:
        pending.append((X.astype(float), y.copy()))  # a producer may reuse its buffer
        waiting += X.shape[0]
        if waiting >= min(seen // 16, _LEAST_BATCH):
            yield _join(pending)
            pending, seen, waiting = [], seen + waiting, 0
    if pending:
        yield _join(pending)


def _join(parts: list[tuple[Any, _Array]]) -> tuple[Any, _Array]:
    """Stack labelled parts; labels of differing kinds keep their own types."""
    labels = [y for _, y in parts]
    if len({y.dtype.kind for y in labels}) > 1:
        labels = [y.astype(object) for y in labels]
    return _stack([X for X, _ in parts]), np.concatenate(labels)


# ======== 4. Plumbing ======================================================================

# ---- The coordinates that learning runs in

_RIDGE = 1e-9  # added to an F of mean diagonal 1, so that no direction is lost for good
_NUDGE = 1e-12  # the share by which a diagonal is raised, so that a singular F has a root
_MOST_OUTSIDE = 1e6  # the most by which the weights inside and outside U may differ
_TINY = 1e-300  # added to a sum that may be zero, before dividing by it


class _Frame(NamedTuple):
    """Learning runs on ``Z = X / scale``, or on ``Z = X / scale @ U`` if there is a U."""

    scale: _Array
    U: _Array | None = None
    dense: bool = False  # whether the caller wants a matrix even though there is a U

    def standardized(self, rows: Any) -> Any:
        return _standardized(rows, self.scale)

    def coordinates(self, rows: Any) -> tuple[Any, _Array]:
        """Return the standardized rows, and Z."""
        X = self.standardized(rows)
        return X, X if self.U is None else _centred(X @ self.U)

    def space(
        self, X: Any, Z: _Array, L: _Array, labels: _Array, n_jobs: int, c: float = 1
    ) -> _Space:
        """Return those rows under the whole metric: ``L L'`` on Z, and the weight c outside U."""
        if self.U is None:
            return _Space(Z @ L, labels, n_jobs)
        return _CompressedSpace(X, Z, L, labels, n_jobs, c)

    def metric(self, F: _Array) -> Any:
        """Express F in the caller's units."""
        if self.U is None:
            return _symmetric(F) / F.diagonal().mean() / np.outer(self.scale, self.scale)
        metric = CompressedMetric(self.U.copy(), _symmetric(F), self.scale.copy())
        return np.asarray(metric) if self.dense else metric


def _scale(X: Any, standardize: bool, plan: _Plan, gently: bool = False) -> _Array:
    """Return what each column is divided by before learning."""
    if not standardize:
        return np.ones(X.shape[1])
    return _starting_scale(X, plan.rng, gently) if plan.strategy == "nearest" else _z_scale(X)


def _dense_frame(X: _Array, init: Any, standardize: bool, plan: _Plan) -> _Frame:
    if init is None:
        return _Frame(_scale(X, standardize, plan))
    return _Frame(_resumed_scale(_floats(init), _scale(X, True, plan))[0])


def _start(X: _Array, init: Any, standardize: bool, plan: _Plan) -> tuple[_Frame, _Array]:
    """Choose the frame and the first F of a dense fit."""
    F = np.eye(X.shape[1])
    if init is not None:
        F = _power(_check_init(init, X.shape[1]), 1) + _RIDGE * F
    return _dense_frame(X, init, standardize, plan), F


def _start_compressed(d: int, basis: Any, init: Any) -> tuple[_Frame, _Array]:
    """Choose the frame and the first F from a caller's basis or an earlier result."""
    U = None if basis is None else _check_basis(basis, "basis", d)
    if init is None and U is not None:
        return _Frame(np.ones(d), U), np.eye(U.shape[1])
    if not isinstance(init, CompressedMetric):
        raise TypeError(f"init must be a CompressedMetric here; got {type(init).__name__}")
    start = _check_compressed(init, d)
    if U is not None and (U.shape != start.U.shape or not np.allclose(U, start.U, atol=_SLACK)):
        raise ValueError("basis differs from init.U; pass init alone, which holds its basis")
    return _Frame(start.scale, start.U), _power(start.F, 1) + _RIDGE * np.eye(len(start.F))


def _stack(parts: list[Any]) -> Any:
    """Stack rows, sparse if any part is."""
    if any(map(sparse.issparse, parts)):
        return sparse.vstack([sparse.csr_matrix(part) for part in parts], format="csr")
    return np.concatenate(parts)


def _symmetric(A: _Array) -> _Array:
    return (A + A.T) / 2


def _power(F: _Array, exponent: float) -> _Array:
    """Raise F to a power, dropping the negative eigenvalues that rounding may have left."""
    values, vectors = np.linalg.eigh(F)
    return _symmetric((vectors * values.clip(0) ** exponent) @ vectors.T)


def _root(F: _Array) -> _Array:
    """Return L with ``L @ L.T == F``."""
    return np.linalg.cholesky(F + _NUDGE * np.diag(F.diagonal() + _NEGLIGIBLE))


def _is_between(M: _Array, top: float) -> bool:
    """Tell whether 0 < M < top * I."""
    try:
        return bool(np.isfinite(np.linalg.cholesky([M, top * np.eye(len(M)) - M])).all())
    except np.linalg.LinAlgError:
        return False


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


# ---- Neighbours under a compressed metric


class _CompressedSpace(_Space):
    """Rows whose distance is that of ``E = Z L`` inside U, plus c times the Euclidean outside."""

    def __init__(self, X: Any, Z: _Array, L: _Array, labels: _Array, n_jobs: int, c: float) -> None:
        super().__init__(Z @ L, labels, n_jobs)
        self.X, self.Z, self.c = X, Z, c

    def distances(self, rows: _Array) -> _Array:
        outside = _pairwise(self.X[rows], self.X) - _pairwise(self.Z[rows], self.Z)
        D = super().distances(rows)
        D += self.c * outside.clip(0)
        return D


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


class _Plan(NamedTuple):
    """A friendly function's checked options."""

    strategy: str
    alpha: float | None
    max_iter: int
    tol: float | None
    n_jobs: int
    rng: np.random.Generator
    report: _Report


def _check_plan(
    strategy: str,
    alpha: float | None,
    max_iter: int | None,
    tol: float | None,
    n_jobs: int | None,
    random_state: _Seed,
    verbose: bool,
    callback: _Callback,
) -> _Plan:
    _check_choice(strategy, "strategy", ("nearest", "dynamic", "static", "random"))
    if alpha is not None:
        alpha = _check_number(alpha, "alpha", 0, 1)
    if max_iter is None:
        max_iter = _CYCLES if strategy == "nearest" else _PAPER_CYCLES
    max_iter = _check_count(max_iter, "max_iter")
    _check_optional(tol, "tol")
    rng, report = _check_seed(random_state), _reporter(verbose, callback)
    return _Plan(strategy, alpha, max_iter, tol, _check_jobs(n_jobs), rng, report)


def _check_target(y: Any, n: int) -> _Array:
    """Return a regression target."""
    target = _check_array(_check_labels(y, n), "y", 1)
    if target.min() == target.max():
        raise ValueError(f"y needs at least 2 different values; all are {target[0]}")
    return target


def _check_wide_rows(X: Any, name: str = "X", least: int = 1) -> Any:
    """Return a dense table of samples, or a sparse one as a float CSR matrix of our own."""
    if hasattr(getattr(X, "sparse", None), "to_coo") and all(t.fill_value == 0 for t in X.dtypes):
        X = X.sparse.to_coo()  # a sparse DataFrame
    if not sparse.issparse(X):
        return _check_rows(X, name, least)
    if X.ndim != 2 or X.shape[0] < least or X.shape[1] == 0:
        raise ValueError(f"{name} must be 2-D and not empty; its shape is {X.shape}")
    if X.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers; got {X.dtype}")
    data = sparse.csr_matrix(X.astype(float), copy=True)
    data.sum_duplicates()
    for at in np.flatnonzero(~(np.abs(data.data) < _MOST_VALUE))[:1]:
        row = int(np.searchsorted(data.indptr, at, side="right")) - 1
        raise _not_finite(name, [row, int(data.indices[at])], data.data[at])
    return data


def _check_between(M: Any, name: str, d: int) -> _Array:
    """Return a copy of a matrix that lies strictly between 0 and I."""
    _check_metric(M, name, d, definite=False)
    matrix = _symmetric(_floats(np.asarray(M)))
    if not _is_between(matrix, 1.0):
        values = np.linalg.eigvalsh(matrix)
        raise ValueError(
            f"{name} must be positive definite and lie strictly between 0 and I, as 0.5 * I "
            f"does; its eigenvalues run from {values[0]:.3g} to {values[-1]:.3g}"
        )
    return matrix


def _check_compressed(metric: CompressedMetric, d: int) -> CompressedMetric:
    U = _check_basis(metric.U, f"for {d} columns, the metric's U", d)
    _check_metric(metric.F, "the metric's F", U.shape[1])
    scale = np.array(_check_array(metric.scale, "the metric's scale", 1), dtype=float)
    if len(scale) != d or scale.min() <= 0:
        raise ValueError(f"the metric's scale must hold {d} positive numbers; got {scale}")
    return CompressedMetric(U, np.array(metric.F, dtype=float), scale)


def _columns(given: Any, checked: Any) -> list[Any]:
    """Return the names of a table's columns, or a None for each column of an array."""
    return list(
        getattr(given, "column_names", getattr(given, "columns", [None] * checked.shape[1]))
    )


def _check_same_columns(first: list[Any], second: list[Any], one: str, other: str) -> None:
    """Refuse two tables whose columns differ, since they are read by position."""
    if len(first) != len(second):
        raise ValueError(f"{other} has {len(second)} columns, but {one} has {len(first)}")
    if first != second and first[0] is not None and second[0] is not None:
        at = next(at for at, name in enumerate(first) if name != second[at])
        raise ValueError(
            f"column {at} is {second[at]!r} in {other}, but {first[at]!r} in {one}: "
            "give both the same columns in the same order"
        )


def _check_chunks(
    chunks: Any, allow_sparse: bool, labelled: bool = True
) -> Iterator[tuple[Any, _Array]]:
    """Yield a stream's chunks as checked (X, y), passing over empty ones."""
    wanted = "(X, y) pairs" if labelled else "2-D blocks of rows"
    if not isinstance(chunks, Iterable) or getattr(chunks, "ndim", None) == 2:
        seen = f"got {type(chunks).__name__} (put a single chunk in a list)"
        raise TypeError(f"chunks must be an iterable of {wanted}; {seen}")
    check = _check_wide_rows if allow_sparse else _check_rows
    earlier: list[Any] = []
    for number, chunk in enumerate(chunks):
        if labelled and not (isinstance(chunk, tuple | list) and len(chunk) == 2):
            raise TypeError(f"chunks must yield {wanted}; chunk {number} is {type(chunk).__name__}")
        try:
            rows = chunk[0] if labelled else chunk
            X = check(rows, least=0)
            y = _check_labels(chunk[1], X.shape[0]) if labelled else np.empty(0)
            if not allow_sparse:
                _check_width(X.shape[1])
            columns = _columns(rows, X)
            _check_same_columns(earlier or columns, columns, "an earlier chunk", "X")
        except (TypeError, ValueError) as error:
            raise type(error)(f"chunk {number}: {error}") from None
        if X.shape[0]:
            if not earlier or earlier[0] is None:
                earlier = columns
            yield X, y
    if not earlier:
        raise ValueError("chunks is empty: it gave no rows (a generator can be read only once)")
