"""LDMLT: learn a Mahalanobis metric from triplets with the LogDet divergence.

    J. Mei, M. Liu, H. R. Karimi and H. Gao, "LogDet Divergence-Based Metric
    Learning With Triplet Constraints and Its Applications", IEEE Transactions
    on Image Processing 23(11), 2014.

Version 0.3.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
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
    (7)  gamma = M - eta Mpp'M / (1 + eta p'Mp)        the same with no inverse: `_algorithm_1`
         M_new = gamma + eta gamma qq'gamma / (1 - eta q'gamma q)
    (8)  M = I + U (F - I) U'                          `CompressedMetric`
    (9)  equation (7) for F                            `update_compressed`

The file has four parts. The default `fit` is `_fit_by_blocks`, in part 3.

    1. The friendly functions.
    2. The paper: Algorithms 1, 2 and 3.
    3. Beyond the paper: the block step, which is (6) for many triplets at once; the
       check on held-out rows; other kinds of labels; streams.
    4. Plumbing: coordinates, neighbours, sampling and input checks.

Symbols
    X      (n, d) rows are samples      M      (d, d) the metric
    rho    the margin                   alpha  the learning rate, in (0, 1)
    eta    the size of one step         B      (I - M)^-1 M, which sets eta
    U      (d, l) orthonormal basis     Z      the rows, rescaled, and times U if there is one
    F      the metric on Z              L, E   F = L L', and E = Z L is Euclidean

Departures from the paper
    1. It starts at M = I, where eta divides by zero. `update` takes 0 < M < I, and
       `_algorithm_3` starts at a vanishing multiple of I, where B equals M.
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from itertools import chain, combinations, islice, repeat
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.3.0"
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
    y: Any,
    *,
    groups: ArrayLike | None = None,
    strength: float | None = None,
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
    y : (n,) array_like, or (n, labels) matrix
        Class labels of any type, or 0 and 1 where a row may have several labels.
    groups : (n,) array_like, optional
        The subject, track or document that each row came from. Rows of one group are not
        each other's neighbours, so the metric serves new groups.
    strength : float, optional
        The power to which the learned metric is raised, relative to its start: 0 is no
        learning, and 1 the metric as learned. By default it is 1, but with "nearest" on up to
        1,024 rows, enough to fold, held-out rows choose it. An `init` is kept unless they gain.
        A UserWarning says if they chose 0. To search among new classes, pass about 0.3.
    strategy : {"nearest", "dynamic", "static", "random"}
        How each cycle gets its triplets. "nearest" takes them from near neighbours in
        a sample of the rows, applies them all at once, and returns the mean of the
        cycles' metrics. The others are Algorithm 3 on every row: "dynamic" is section
        III-E, "static" picks such triplets only once, and "random" ignores distances.
    alpha : float in (0, 1), optional
        The learning rate: 0.5 with "nearest", whose steps are few, and otherwise 2 / (5 n).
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
        Write a line a cycle to stderr, and one on what the held-out rows chose.
    callback : callable, optional
        Called after each cycle of the final fit with a named tuple ``(iteration, metric,
        updates)``. Returning True stops the fit.

    Returns
    -------
    M : (d, d) ndarray
        Symmetric and positive definite, in the units of X. Its overall size means nothing.
    """
    data = _check_table(X)
    plan = _Plan(strategy, alpha, max_iter, tol, n_jobs, random_state, verbose, callback)
    draw = _check_supervision(y, groups, len(data), plan)
    _check_optional(strength, "strength")
    if strategy == "nearest":
        return _fit_by_blocks(data, draw, init, standardize, strength, plan)
    start = _start(data, init, standardize, plan)
    result = partial(_dense_result, start, strength)
    return result(_algorithm_3(start, data, draw(len(data)), plan, result))


def fit_regression(
    X: ArrayLike,
    y: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    strength: float | None = None,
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
    data = _check_table(X)
    places = _places(_check_array(_check_labels(y, len(data)), "y", 1))
    plan = _Plan("nearest", alpha, max_iter, tol, n_jobs, random_state, verbose, callback)
    subjects = _check_groups(groups, np.digitize(places, [1 / 3, 2 / 3]), "nearest")

    def draw() -> _Sample:
        bins = (places * plan.rng.uniform(*_BINS) + plan.rng.random()).astype(np.int64)
        return _Classes(bins, subjects).draw(_SAMPLE_ROWS, plan.rng)

    _check_optional(strength, "strength")
    return _fit_by_blocks(data, draw, init, standardize, strength, plan)


def fit_triplets(
    X: ArrayLike,
    triplets: ArrayLike,
    *,
    strength: float | None = None,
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
    dissimilar row. A cycle is one block step on all of them. Held-out rows choose the
    number of cycles, up to `max_iter`, unless the triplets are too few or there is a
    `strength`. To go on as triplets arrive, pass the last result as `init`; a few then get
    a smaller `alpha`. The columns are not weighed. The rest is as in `fit`.
    """
    data = _check_table(X)
    given = _check_indices(triplets, "triplets", 3, len(data))
    if not len(given):
        raise ValueError("triplets has no rows: there is nothing to learn from")
    if alpha is None and init is not None:  # lest a few new triplets undo what it has learned
        alpha = _ALPHA * min(len(given) / _RESUMED_WEIGHT, 1)
    plan = _Plan("nearest", alpha, max_iter, None, 1, random_state, verbose, callback)
    _check_optional(strength, "strength")
    start = _start(data, init, standardize, plan)
    steps = plan.max_iter
    if strength is None:
        steps = _held_out_steps(start, data, given, plan)
        strength, steps = (1, steps) if steps else (0, 1)
    result = partial(_dense_result, start, strength)
    for cycle, (metric, updates) in enumerate(_given_steps(start, data, given, plan), 1):
        if plan.report(cycle, partial(result, metric), updates) or cycle == steps:
            break
    return result(metric)


def fit_compressed(
    X: Any,
    y: Any,
    *,
    groups: ArrayLike | None = None,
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

    It learns in `rank` principal directions, or as many as the data have; "nearest" favours
    those that part the classes. Outside them the starting distance is kept, and `distances`
    counts it. `transform` with ``reduced=True`` drops it, and so needs a rank well above the
    number of classes. A `basis` of (d, l) orthonormal directions, in the units of X, replaces
    `rank` and `standardize`. So does `init`, an earlier result to go on from.

    A sparse X stays sparse. By default it is not rescaled, which would inflate rare words.
    The columns are not weighed, and no rows are held out. The rest is as in `fit`.
    """
    data = _check_wide_rows(X)
    rank = _check_count(rank, "rank")
    plan = _Plan(strategy, alpha, max_iter, tol, n_jobs, random_state, verbose, callback)
    draw = _check_supervision(y, groups, data.shape[0], plan)
    if basis is None and init is None:
        standardize = not sparse.issparse(data) if standardize is None else standardize
        scale = _scale(data, standardize, plan)
        rows, labels, _, _ = draw(_SVD_ROWS)
        centre = partial(_parted, labels, _PARTING if strategy == "nearest" else 0)
        U = _truncated_svd(_rescaled(data[rows], scale), rank, centre, plan.rng)
        start = _Metric(scale, np.eye(U.shape[1]), U)
    else:
        start = _start_compressed(data.shape[1], basis, init)
    if strategy != "nearest":
        return _algorithm_3(start, data, draw(data.shape[0]), plan, _Metric.result).result()
    return _block_cycles(start, data, draw, plan, _Metric.result).result()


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
    `init` is one; the chunks may then be sparse. The columns are not weighed, and no rows are
    held out. The rest is as in `fit`.
    """
    plan = _Plan("nearest", alpha, None, None, n_jobs, random_state, verbose, callback)
    compressed = basis is not None or isinstance(init, CompressedMetric)
    rescale = not compressed and (standardize or init is not None)
    samples = _stream_samples(_check_chunks(chunks, allow_sparse=compressed), rescale, plan.rng)
    X, _, _ = first = next(samples)
    d = X.shape[1]
    start = _start_compressed(d, basis, init) if compressed else _start(X, init, standardize, plan)
    return _stream_cycles(start, chain([first], samples), init, plan).result()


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


def transform(X: Any, M: ArrayLike | CompressedMetric, *, reduced: bool = False) -> _Array:
    """Map rows to where Euclidean distance is the distance under M: equation (2).

    For a matrix this is ``X @ components(M).T``. A `CompressedMetric` costs O(n d l)
    and gives d columns. With ``reduced=True`` it gives only the l learned ones, which
    leave out the distance outside U; X may then be sparse.
    """
    if not isinstance(M, CompressedMetric):
        if reduced:
            raise ValueError("reduced=True needs a CompressedMetric; cut a matrix with components")
        return _transform(X, M)
    data = (_check_wide_rows(X) if reduced else _check_rows(X)).astype(float, copy=False)
    U, F, scale = _check_compressed(M, data.shape[1])
    Z = data @ (U / scale[:, None])  # (n, l)
    E = Z @ _power(F, 0.5)
    return E if reduced else data / scale + (E - Z) @ U.T


def distances(X: Any, Y: Any, M: ArrayLike | CompressedMetric) -> _Array:
    """Return the squared distance from each row of X to each row of Y: equation (1).

    The result is (n, m) and never negative; if Y equals X, it is symmetric with a zero diagonal.
    With a `CompressedMetric` it is exact, the part outside U included, and X and Y may be sparse.
    """
    check = _check_wide_rows if isinstance(M, CompressedMetric) else _check_rows
    A, B = check(X), check(Y, "Y")
    if B.shape[1] != A.shape[1]:
        raise ValueError(f"Y has {B.shape[1]} columns, but X has {A.shape[1]}")
    _check_names(M=_names(M), X=_names(X), Y=_names(Y))
    (n, d), rows = A.shape, _stack([A, B]).astype(float, copy=False)
    if isinstance(M, CompressedMetric):  # the I, F and -I of equation (8)
        U, F, scale = _check_compressed(M, d)
        S = sparse.dia_array((1 / scale, 0), (d, d))
        parts = [(1, S), (1, S @ U @ _power(F, 0.5)), (-1, S @ U)]
    else:
        parts = [(1, _factor(*_check_metric(M, "M", d)).T)]
    D, norms = np.zeros((n, B.shape[0])), np.zeros(n)
    blocks = _blocks(n, _BLOCK_ENTRIES // B.shape[0])
    for sign, L in parts:
        E = (rows if sparse.issparse(rows) else _centred(rows)) @ L
        norms += (E[:n] * E[:n]).sum(axis=1)
        queries, candidates = E[:n], E[n:]
        for block in blocks:
            D[block] += sign * _wide_pairwise(queries[block], candidates)
    for block in blocks:  # a distance far below the rows' norms is mostly rounding: take it anew
        i, j = np.divmod(np.flatnonzero(D[block] <= _SLACK * norms[block, None]), B.shape[0])
        for some in _blocks(len(i), _BLOCK_ENTRIES * rows.shape[0] // (rows.size + 1)):
            Z = rows[block.start + i[some]] - rows[n + j[some]]
            lengths = [sign * ((Z @ L) ** 2).sum(axis=1) for sign, L in parts]
            D[block][i[some], j[some]] = np.sum(lengths, axis=0).clip(0)
    if A.shape == B.shape and not (rows[:n] != rows[n:]).sum():
        for row in range(n):
            D[row:, row] = D[row, row:]
    return D


# ======== 2. The paper =====================================================================

# ---- Algorithm 1 (sections III-B and III-C)

_MOST_TRACE = 1e10  # of B; M is then about 1e-10 from I
_MOST_CONDITION = 1e11  # of B, as `_carry_b` estimates it
_CLEAR_OF_ONE = 1 - 1e-13  # the most that an eigenvalue of M may be and still be trusted
_SLAB_WORK = 2**26  # entries of M that a kernel may visit before Ctrl-C must be heard


def update(M: ArrayLike, X: ArrayLike, triplets: ArrayLike, *, rho: float, alpha: float) -> _Array:
    """Make one pass of Algorithm 1 over the triplets, in order, and return the new M.

    M must lie strictly between 0 and I, and so does the result (Theorem 1). A triplet
    is applied if ``q'Mq - p'Mp < rho``. It is skipped if q is zero, or if the step would
    bring M within about 1e-10 of I or make it nearly singular.
    """
    data = _check_table(X)
    rows = _check_indices(triplets, "triplets", 3, len(data))
    return _pass_with_b(M, "M", _floats(data), rows, _check_number(rho, "rho"), alpha)


@_jit
def _algorithm_1(
    M: _Array, B: _Array, X: _Array, triplets: _Array, rho: _Array, alpha: float, guard: _Array
) -> int:
    """Algorithm 1, in place, with ``B = (I - M)^-1 M``. Returns how many triplets were applied."""
    d, applied = len(M), 0
    p, q, Mp, Mq = np.empty(d), np.empty(d), np.empty(d), np.empty(d)
    Bp, Bq = (Mp, Mq) if B is M else (np.empty(d), np.empty(d))  # see departure 1
    for t in range(len(triplets)):
        i, j, k = triplets[t]
        for a in range(d):
            p[a], q[a] = X[i, a] - X[j, a], X[i, a] - X[k, a]
        pMp, qMq = _multiply(M, p, q, Mp, Mq)
        if qMq - pMp < rho[t]:  # the margin test
            qBq = qMq if B is M else _multiply(B, p, q, Bp, Bq)[1]
            eta = alpha / qBq  # section III-C
            u, v = _equation_7(eta, p, q, Mp, Mq)
            if _carry_b(B is M, B, eta, p, q, Bp, Bq, guard):
                _add_outer_products(M, u, v)  # M - uu' + vv'
                applied += 1
    return applied


@_jit
def _equation_7(eta: float, p: _Array, q: _Array, Mp: _Array, Mq: _Array) -> tuple[_Array, _Array]:
    """Turn Mp and Mq into u and v, with which ``gamma = M - uu'`` and ``M_new = gamma + vv'``."""
    shrink = np.sqrt(eta / (1 + eta * _dot(p, Mp)))
    uq = shrink * _dot(Mp, q)
    q_gamma_q = _dot(q, Mq) - uq * uq
    grow = np.sqrt(eta / (1 - eta * q_gamma_q))  # real, by Lemma 2
    u, v = Mp, Mq
    for a in range(len(p)):
        u[a] = shrink * Mp[a]
        v[a] = grow * (Mq[a] - uq * u[a])  # a multiple of gamma q
    return u, v


@_jit
def _add_outer_products(M: _Array, u: _Array, v: _Array) -> None:
    for a in range(len(M)):
        ua, va = u[a], v[a]
        for b in range(len(M)):
            M[a, b] += va * v[b] - ua * u[b]


@_jit
def _multiply(M: _Array, p: _Array, q: _Array, Mp: _Array, Mq: _Array) -> tuple[float, float]:
    """Set Mp and Mq, in one reading of M, and return p'Mp and q'Mq."""
    for a in range(len(M)):
        with_p = with_q = 0.0
        for b in range(len(M)):
            with_p += M[a, b] * p[b]
            with_q += M[a, b] * q[b]
        Mp[a], Mq[a] = with_p, with_q
    return _dot(p, Mp), _dot(q, Mq)


@_jit
def _carry_b(
    is_m: bool, B: _Array, eta: float, p: _Array, q: _Array, Bp: _Array, Bq: _Array, guard: _Array
) -> bool:
    """Move B by equation (7) too, as ``B^-1 = M^-1 - I``; or refuse, if rounding would break M.

    The trace of B grows as M nears I. Rounding errors grow with the condition, here the sum of
    B_aa times the peak that M^-1_aa has had; `guard` holds that diagonal and its peak. A step
    that leaves either beyond its limit must lower it. A q of zero gives NaN, and is refused.
    """
    u, v = (Bp, Bq) if is_m else _equation_7(eta, p, q, Bp, Bq)
    inverse, peak = guard[0], guard[1]
    trace = condition = new_trace = new_condition = 0.0
    for a in range(len(p)):
        new_B = B[a, a] - u[a] * u[a] + v[a] * v[a]
        new_inverse = inverse[a] + eta * (p[a] * p[a] - q[a] * q[a])  # equation (6)
        trace, new_trace = trace + B[a, a], new_trace + new_B
        condition += (B[a, a] + _NEGLIGIBLE) * peak[a]  # the addition keeps M from underflow
        new_condition += (abs(new_B) + _NEGLIGIBLE) * max(new_inverse, peak[a])
    safe = new_trace <= max(trace, _MOST_TRACE) and new_condition <= max(condition, _MOST_CONDITION)
    if safe:
        for a in range(len(p)):
            inverse[a] += eta * (p[a] * p[a] - q[a] * q[a])
            peak[a] = max(inverse[a], peak[a])
        if not is_m:
            _add_outer_products(B, u, v)
    return safe


def _one_pass(M: _Array, B: _Array, X: _Array, triplets: _Array, rho: Any, alpha: float) -> int:
    """Call `_algorithm_1` in slabs. `rho` is a number, or one for each triplet."""
    guard, margins = np.tile(np.linalg.inv(M).diagonal(), (2, 1)), np.full(len(triplets), rho)
    slabs = _blocks(len(triplets), _SLAB_WORK // (M.size + 256))
    with np.errstate(all="ignore"):
        return sum(_algorithm_1(M, B, X, triplets[t], margins[t], alpha, guard) for t in slabs)


def _pass_with_b(M: Any, name: str, X: _Array, triplets: _Array, rho: Any, alpha: float) -> _Array:
    """Carry a caller's M and its B through the triplets, and return an M between 0 and I."""
    _check_metric(M, name, X.shape[1])
    start, identity = _symmetric(_floats(M)), np.eye(X.shape[1])
    if not _is_between(start, 1.0):
        seen = f"its eigenvalues span {np.linalg.eigvalsh(start)[[0, -1]]}"
        raise ValueError(f"{name} must lie strictly between 0 and I, as 0.5 * I does; {seen}")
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
    data = _check_wide_rows(X).astype(float, copy=False)
    basis = _check_basis(U, "U", data.shape[1])
    rows = _check_indices(triplets, "triplets", 3, data.shape[0])
    X_bar, rho_bar = data @ basis, np.full(len(rows), _check_number(rho, "rho"))
    for t in _blocks(len(rows), _BLOCK_ENTRIES * len(X_bar) // (data.size + X_bar.size)):
        i, j, k = rows[t].T
        for sign, A in ((1, data), (-1, X_bar)):  # all of each distance, less its part inside U
            p, q = A[i] - A[j], A[i] - A[k]
            rho_bar[t] += sign * ((p * p).sum(axis=1) - (q * q).sum(axis=1))
    return _pass_with_b(F, "F", X_bar, rows, rho_bar, alpha)  # equation (9)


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
        cross, own = new @ S.T, new @ new.T
        own = own.toarray() if sparse.issparse(own) else own
        gram = np.block([[S @ S.T, cross.T], [cross, own]])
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
            row_i, row_j = mix[i, : j + 1], mix[j, : j + 1]  # no later row has been mixed in yet
            ii, jj = _dot(row_i, products[i]), _dot(row_j, products[j])
            ij = _dot(row_j, products[i])
            angle = np.arctan2(2 * ij, ii - jj) / 2
            cos, sin = np.cos(angle), np.sin(angle)
            _turn(row_i, row_j, cos, sin)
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


def _algorithm_3(metric: _Metric, X: Any, sample: _Sample, plan: _Plan, result: _Result) -> _Metric:
    """Algorithm 3: pick triplets under the current metric, apply them, and again."""
    Z = metric.coordinates(X[sample.rows])[1]
    N = _TRIPLETS_PER_ROW * len(Z)
    alpha = plan.alpha or 2 / N
    rho = 0.0  # if there is a U, the paper's experiments set rho-bar itself to zero
    if metric.U is None:
        rho = np.ptp(_distance_percentiles(Z @ _root(metric.F), (10, 90), plan.rng))
    F, has_converged = metric.F.copy(), _convergence_test(X, sample, plan)
    metric = metric._replace(F=F)
    for cycle in range(1, plan.max_iter + 1):
        if plan.strategy == "random":
            triplets = _random_triplets(sample, N, plan.rng)
        elif plan.strategy == "dynamic" or cycle == 1:
            space = metric.space(X, sample, plan.n_jobs)
            triplets = _boundary_triplets(space, _disorder(space), N, plan.rng)
        updates = _one_pass(F, F, Z, triplets, rho, alpha)  # Algorithm 1, or 2 if there is a U
        if plan.report(cycle, partial(result, metric), updates) or has_converged(metric):
            break
    return metric


def disorder(
    X: ArrayLike, y: ArrayLike, M: ArrayLike | None = None, *, n_jobs: int | None = None
) -> _Array:
    """Count each row's disorder, Theta_i, under M or the Euclidean distance.

    That is the number of pairs (j in the row's class, k outside it) with k strictly
    nearer than j. Distances that agree to rounding are a tie, and a tie is no disorder.
    Returns (n,) int64. The time is quadratic in n, and shared among every core unless
    `n_jobs` says otherwise; the memory is linear.
    """
    space = _whole_space(X, y, M, n_jobs)
    rows, _, _, anchors = space.sample
    theta = np.zeros(len(rows), np.int64)  # a row with no classmate has no disorder
    theta[rows[anchors]] = _disorder(space)
    return theta


def _disorder(space: _Space) -> _Array:
    """Count Theta_i for each anchor, by sorting its row of distances."""
    theta = np.empty(len(space.sample.anchors), np.int64)

    def visit(block: slice, D: _Array, noise: _Array) -> None:
        for a, (low, high) in enumerate(space.bounds[block].tolist()):
            own = np.sort(D[a, low:high]) * (1 - space.rounding) - noise[a]  # ties go to these
            D[a, low:high] = np.inf
            D[a].sort()
            theta[block][a] = _count_exchanges(own, D[a])

    space.scan(visit)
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


def _convergence_test(X: Any, sample: _Sample, plan: _Plan) -> Callable[[_Metric], bool]:
    """Return Algorithm 3's test of whether tau, the total disorder, converges to within `tol`."""
    taus = []

    def has_converged(metric: _Metric) -> bool:
        taus.append(_disorder(metric.space(X, sample, plan.n_jobs)).sum())
        converged = len(taus) > 1 and abs(taus[-1] - taus[-2]) <= plan.tol * taus[-2]
        if len(taus) == plan.max_iter and not converged:
            message = f"the disorder has not settled in {plan.max_iter} cycles"
            _warn(f"{message}: raise max_iter or tol", RuntimeWarning)
        return converged

    return (lambda _: False) if plan.tol is None else has_converged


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
    _check_choice(strategy, "strategy", "dynamic", "nearest", "random")
    rng, space = _check_seed(random_state), _whole_space(X, y, M, n_jobs)
    rows, _, _, anchors = space.sample
    N = _TRIPLETS_PER_ROW * len(rows) if n_triplets is None else n_triplets
    _check_count(N, "n_triplets")
    if strategy == "dynamic":
        return rows[_boundary_triplets(space, _disorder(space), N, rng)]
    if strategy == "nearest":
        nearest = space.neighbours(max(_CHOICES))[0]
        return rows[_draw_triplets(anchors, nearest, np.ones(len(anchors)), N, rng)]
    return rows[_random_triplets(space.sample, N, rng)]


def _boundary_triplets(space: _Space, theta: _Array, N: int, rng: np.random.Generator) -> _Array:
    """Select Theta_i / tau * N triplets for row i: a far classmate, and a near other row."""
    anchors, choices = space.sample.anchors, space.neighbours(max(_CHOICES))[0]
    choices[:, _SIMILAR] = anchors[:, None]  # the nearest classmates make way for the farthest

    def visit(block: slice, D: _Array, _: _Array) -> None:
        D[np.arange(len(D)), anchors[block]] = -np.inf
        for a, (low, high) in enumerate(space.bounds[block].tolist()):
            count = min(_CHOICES[_SIMILAR], high - low - 1)
            farthest = np.argpartition(D[a, low:high], -count)[-count:]
            choices[block][a, _SIMILAR, :count] = low + farthest

    space.scan(visit)
    return _draw_triplets(anchors, choices, theta, N, rng)


def _draw_triplets(
    anchors: _Array, choices: _Array, shares: _Array, N: int, rng: np.random.Generator
) -> _Array:
    """Draw N triplets in random order, each anchor's from its `choices` of both kinds."""
    found = np.minimum((choices != anchors[:, None, None]).sum(axis=2), _CHOICES)  # (anchors, 2)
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


def _whole_space(X: ArrayLike, y: ArrayLike, M: ArrayLike | None, n_jobs: int | None) -> _Space:
    """Check a literal function's input, and return all its rows under M."""
    data = _check_rows(X)
    labels = _check_classes(y, len(data))
    rows = np.argsort(labels, kind="stable")
    sample, E = _sample_of(rows, labels[rows], rows), _centred(data[rows])
    if M is not None:
        E = E @ _factor(*_check_metric(M, "M", E.shape[1])).T
    elif _squared_norms(E).max() < _EXACT_IN_FLOAT32 and not (E % 1).any():
        E = E.astype(np.float32)  # sorts in half the time
    return _Space(E, sample, _check_jobs(-1 if n_jobs is None else n_jobs))


# ======== 3. Beyond the paper ==============================================================

# ---- The block step: strategy="nearest"

# One set of constants serves all data; docs/benchmarks.md says what they were chosen on.
_SAMPLE_ROWS = 1280  # of a cycle; each is an anchor, and finds its neighbours among the others
_CYCLES = 5
_STEPS = 2  # on each cycle's triplets
_ALPHA = 0.5
_COLUMN_LIMIT = 0.6  # times alpha; see `_weigh_columns`
_MARGIN = 0.3  # rho, as a share of the anchor's scale
_SOFTNESS = 0.33  # the width over which a triplet fades from violated to met, in the same unit
_LEAST_SCALE = 0.2  # of an anchor, as a share of the mean distance to its dissimilar rows
_DOUBT = 0.003  # an anchor less likely than this to be classed right may have a wrong label
_PULL = 0.06  # the weight of drawing similar rows in, even where the margin is met
_FLOOR = 0.015  # added to every direction's scatter, so that a few anchors make a small step,
_FLOOR_SHARE = 0.08  # and this share of the mean scatter, so that a faint direction does too
_OUTSIDE_RATE = 4.0  # how fast the part outside U changes its weight
_MEMORY = 0.5  # beyond the usual cycles, each keeps this power of what the earlier ones learned
_PARTS = 8  # of a step; each is so small that M stays definite

_Result = Callable[["_Metric"], Any]  # turns a metric into what the caller gets


def _fit_by_blocks(
    X: _Array, draw: _Draw, init: Any, standardize: bool, strength: float | None, plan: _Plan
) -> _Array:
    """The default dense fit: weigh the columns, take block steps, and keep what holds up."""
    start = _start(X, init, standardize, plan)

    def learn(draw: _Draw, plan: _Plan, result: _Result = _Metric.result) -> _Metric:
        scale, limit = start.scale, _COLUMN_LIMIT * (plan.alpha or _ALPHA)
        if standardize and init is None:
            scale = _weigh_columns(X, draw, scale, limit, plan.n_jobs)
        return _block_cycles(_reweighed(start, X, scale), X, draw, plan, result)

    if strength is None and len(X) <= _CHECKED_ROWS[1]:
        usual = 1 if init is None else 0  # or a chain of warm starts would drift by chance
        if losses := list(_held_out_losses(learn, start, X, draw, plan)):
            strength = _choose("strength", _STRENGTHS, usual, np.hstack(losses), plan)
    result = partial(_dense_result, start, strength)
    return result(learn(draw, plan, result))


def _reweighed(start: _Metric, X: _Array, scale: _Array) -> _Metric:
    """Give the start a new scale. From I, with fewer rows than columns, learn in their span."""
    if 1 < len(X) < X.shape[1] and np.array_equal(start.F, np.eye(len(start.F))):
        U = np.linalg.qr(np.diff(_standardized(X, scale), axis=0).T)[0]
        return _Metric(scale, np.eye(U.shape[1]), U)
    weights = start.scale / scale
    return start._replace(F=start.F * np.outer(weights, weights))


def _block_cycles(start: _Metric, X: Any, draw: _Draw, plan: _Plan, result: _Result) -> _Metric:
    """Algorithm 3 with block steps on fresh samples; return the mean of the cycles.

    The mean of their inverses gives the metric that is least far from them all by (5).
    """
    metric, inverses, first = start, np.zeros_like(start.F), draw()
    has_converged = _convergence_test(X, first, plan)
    for cycle in range(1, plan.max_iter + 1):
        if cycle > _CYCLES:
            (metric,) = _raised(metric, start, _MEMORY)
        metric, updates = _block_cycle(metric, X, first if cycle == 1 else draw(), plan)
        inverses += _inverse(metric.F)
        mean = metric._replace(F=_inverse(inverses / cycle))
        if plan.report(cycle, partial(result, mean), updates) or has_converged(mean):
            break
    return mean


def _block_cycle(metric: _Metric, X: Any, sample: _Sample, plan: _Plan) -> tuple[_Metric, int]:
    """Find the sample's near triplets and step on them; also count those that miss the margin."""
    space = metric.space(X, sample, plan.n_jobs)
    anchors, near, D = _near_rows(space)
    outside = 0 * D if metric.U is None else (D - _lengths(space.E, anchors, near)).clip(0)
    steps = _block_steps(metric, space.E, anchors, near, outside, plan.alpha or _ALPHA)
    metrics, missed = zip(*islice(steps, _STEPS), strict=True)
    return metrics[-1], missed[0]


def _block_steps(
    metric: _Metric, E: _Array, anchors: _Array, near: _Array, outside: _Array, alpha: float
) -> Iterator[tuple[_Metric, int]]:
    """Step again and again on the same triplets; yield each metric, and the margins missed.

    An anchor makes a triplet with each two of its `near` rows, (anchors, 2, k), that are of
    different kinds. `outside` is the part of the distances to them that lies outside U.
    """
    L = _root(metric.F)
    while True:
        inside = _lengths(E, anchors, near)
        weights, missed = _weigh_triplets(inside + outside)
        weights *= near.shape[2] / _NEIGHBOURS  # an anchor with fewer rows is thinner evidence
        Sp, Sq = (E.T @ _sum_differences(E, anchors, near, weights)).astype(float)
        T = _block_step(Sp, Sq, alpha)
        if outside.any():
            T *= _inside_gain(weights, inside, outside, alpha)
        L = L @ T
        yield metric._replace(F=L @ L.T), missed
        E = E @ T.astype(E.dtype)


def _block_step(Sp: _Array, Sq: _Array, alpha: float) -> _Array:
    """Equation (6) for many triplets, in coordinates where M is I. The new M is T T'; return T.

    There (6) reads ``M^-1 = I + eta (Sp - Sq)``. One eta would be too large for a direction
    that many triplets share and too small for the others. So each direction is measured
    against its own scatter S, which puts the eigenvalues of G between -2 and 2.
    """
    identity = np.eye(len(Sp))
    Sp = Sp * (np.trace(Sq) / (np.trace(Sp) + _NEGLIGIBLE))  # only the shapes count
    S = (Sp + Sq) / 2 + (_FLOOR + _FLOOR_SHARE * np.trace(Sq) / len(Sq)) * identity
    R = _power(S, -0.5)
    G = R @ (Sp - Sq) @ R
    T = np.linalg.matrix_power(identity - alpha * G / _PARTS, _PARTS)  # near exp(-alpha G)
    return T * np.sqrt(np.trace(S) / np.vdot(T, S @ T))  # near rows stay as near on the whole


def _inside_gain(weights: _Array, inside: _Array, outside: _Array, alpha: float) -> float:
    """Take that step for two directions, inside U and outside it; return their ratio in T.

    The more the part outside drowns the part inside, the more their difference counts.
    """
    p, q = np.einsum("akn,jakn->kj", weights, [inside, outside])
    p *= q.sum() / (p.sum() + _NEGLIGIBLE)
    g_inside, g_outside = (p - q) / ((p + q) / 2 + _FLOOR)
    odds = q[1] / (q[0] + _FLOOR)
    return np.exp(alpha * np.clip(_OUTSIDE_RATE * odds * (g_outside - g_inside), -1, 1))


@_jit
def _weigh_triplets(D: _Array) -> tuple[_Array, int]:
    """Return the size of the loss's slope in each distance, and how many margins are missed.

    Algorithm 1 tests ``q'Mq - p'Mp < rho``. Here that test is soft: near rows vote for an
    anchor's class or against it, and `right` is the share that votes for it. The loss is
    ``-log(right + _DOUBT)``, so an anchor counts for nothing once its margin is met, and
    for little if it is hopeless.
    """
    weights, missed = np.zeros(D.shape), 0
    for a in range(len(D)):
        P, Q = D[a, _SIMILAR], D[a, _DISSIMILAR]
        sum_P = sum_Q = ps = qs = 0.0
        for j in range(len(P)):  # a distance of 0 marks a missing row
            sum_P, ps = sum_P + P[j], ps + (P[j] > 0)
            sum_Q, qs = sum_Q + Q[j], qs + (Q[j] > 0)
        mean_P, mean_Q = sum_P / max(ps, 1.0), sum_Q / max(qs, 1.0)
        scale = max(min(mean_P, mean_Q), _LEAST_SCALE * mean_Q) + _NEGLIGIBLE
        rho, width = _MARGIN * scale, _SOFTNESS * scale
        pro, contra = weights[a, _SIMILAR], weights[a, _DISSIMILAR]
        all_pro = all_contra = _NEGLIGIBLE
        for j in range(len(P)):
            pro[j] = np.exp(-P[j] / width) * (P[j] > 0)
            contra[j] = np.exp((rho - Q[j]) / width) * (Q[j] > 0)
            all_pro, all_contra = all_pro + pro[j], all_contra + contra[j]
            for k in range(len(Q)):
                missed += (Q[k] - P[j] < rho) & (Q[k] > 0) & (P[j] > 0)
        right = all_pro / (all_pro + all_contra)
        slope = right * (1 - right) / (right + _DOUBT)
        for j in range(len(P)):
            pro[j] *= (slope + _PULL * right) / all_pro / scale
            contra[j] *= slope / all_contra / scale
    return weights, missed


@_jit
def _lengths(E: _Array, anchors: _Array, near: _Array) -> _Array:
    """Return the squared distance from each anchor to each of its near rows."""
    D = np.empty(near.shape)
    for a, kind, nth in np.ndindex(near.shape):
        i, j, total = anchors[a], near[a, kind, nth], E.dtype.type(0)
        for column in range(E.shape[1]):
            total += (E[i, column] - E[j, column]) * (E[i, column] - E[j, column])
        D[a, kind, nth] = total
    return D


@_jit
def _sum_differences(E: _Array, anchors: _Array, near: _Array, weights: _Array) -> _Array:
    """Return for each kind an H such that E'H is the sum of ``weight (e_i - e_j)(e_i - e_j)'``."""
    H = np.zeros((2, len(E), E.shape[1]), E.dtype)
    for a, kind, nth in np.ndindex(near.shape):
        i, j, weight = anchors[a], near[a, kind, nth], E.dtype.type(weights[a, kind, nth])
        for column in range(E.shape[1]):
            difference = weight * (E[i, column] - E[j, column])
            H[kind, i, column] += difference
            H[kind, j, column] -= difference
    return H


# ---- The check: held-out rows choose how much to keep

_CHECKED_ROWS = (40, 1024)  # fewer cannot tell; with more, a check costs more than it gains
_FOLDS = 4
_STRENGTHS = (0, 0.4, 0.7, 1, 1.4)
_LOG_RANGE = (-14, 14)  # of a raised eigenvalue, so that rounding leaves M definite


def _held_out_losses(
    learn: Callable[[_Draw, _Plan], _Metric], start: _Metric, X: _Array, draw: _Draw, plan: _Plan
) -> Iterator[list[_Array]]:
    """Learn without each fold in turn, and yield its rows' losses at each strength."""
    rows, labels, groups, anchors = draw()
    anchors = anchors[np.bincount(labels)[labels[anchors]] > 2]  # so that a pair is left to learn
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    if len(anchors) < _CHECKED_ROWS[0] or len(first) < _FOLDS:
        return
    dealt = np.lexsort((plan.rng.random(len(first)), labels[first]))  # whole groups, class by class
    folds = np.argsort(dealt)[group_of] % _FOLDS
    quiet = _Plan("nearest", plan.alpha, min(plan.max_iter, _CYCLES), None, plan.n_jobs, plan.rng)
    for fold in np.unique(folds[anchors]):
        metric = learn(partial(_only, (folds != fold)[np.argsort(rows)], draw), quiet)
        held_out = _Sample(rows, labels, folds, anchors[folds[anchors] == fold])  # folds as groups
        yield [_vote_losses(m.space(X, held_out, 1)) for m in _raised(metric, start, *_STRENGTHS)]


def _only(kept: _Array, draw: _Draw) -> _Sample:
    sample = draw()
    return _sample_of(*(part[kept[sample.rows]] for part in sample[:3]))


def _vote_losses(space: _Space) -> _Array:
    """Return for each anchor the Brier score of its nearest rows' votes for its class."""
    D = space.neighbours(_NEIGHBOURS, _NEAR_COPY)[1]
    voters = np.argsort(np.where(D > 0, D, np.inf).reshape(len(D), -1))[:, :_NEIGHBOURS]
    return np.mean(voters >= _NEIGHBOURS, axis=1) ** 2  # the dissimilar rows stood second


def _choose(name: str, choices: Sequence[Any], usual: Any, losses: _Array, plan: _Plan) -> Any:
    """Keep the usual choice unless another is a standard error better, row by row.

    `losses` is (choices, held-out rows), and the first choice is no learning.
    """
    means, gains = losses.mean(axis=1), losses[choices.index(usual)] - losses
    better = gains.mean(axis=1) > gains.std(axis=1) / np.sqrt(gains.shape[1])
    best = int(np.where(better, means, np.inf).argmin()) if better.any() else choices.index(usual)
    if plan.verbose:
        news = f"held-out loss {means[best]:.4g}, and {means[0]:.4g} with no learning"
        print(f"{__name__} check: {name} {choices[best]}, {news}", file=sys.stderr)
    if best == 0:
        message = "learning did not help on held-out rows, so the starting metric is returned"
        _warn(f"{message}; pass strength=1 to learn all the same", UserWarning)
    return choices[best]


def _raised(metric: _Metric, start: _Metric, *strengths: float) -> Iterator[_Metric]:
    """Raise a metric to each of some powers, relative to its start."""
    L = _root(start.F[: len(metric.F), : len(metric.F)])  # if only the metric has a U, this is I
    inverse = np.linalg.inv(L)
    values, vectors = np.linalg.eigh(inverse @ metric.F @ inverse.T)
    axes, logs = L @ vectors, np.log(values.clip(_NEGLIGIBLE))
    for t in strengths:
        scale = start.scale * np.exp(np.clip(t * np.log(metric.scale / start.scale), *_LOG_RANGE))
        yield _Metric(scale, axes * np.exp(np.clip(t * logs, *_LOG_RANGE)) @ axes.T, metric.U)


def _dense_result(start: _Metric, strength: float | None, metric: _Metric) -> _Array:
    if strength is not None and strength != 1:
        (metric,) = _raised(metric, start, float(strength))
    return np.asarray(metric.result())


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


# ---- The default basis; regression targets and label sets, of which each cycle makes classes

_PARTING = 3.0  # times its mean that a class is moved
_BINS = (3, 8)  # a cycle cuts the target into between this many classes


def _parted(labels: _Array, parting: float, rows: _Array) -> _Array:
    """Centre rows that are sorted by class, and move each class farther out along its mean.

    The principal directions then favour those in which the classes differ.
    """
    rows = rows - rows.mean(axis=0)
    _, starts, sizes = np.unique(labels, return_index=True, return_counts=True)
    means = np.add.reduceat(rows, starts) / sizes[:, None]
    return rows + parting * np.repeat(means, sizes, axis=0)


def _places(target: _Array) -> _Array:
    """Place each target between 0 and 1, by its rank among the rows and among the values.

    The second rank gives room to rare values beside one that most rows share, such as 0.
    """
    values, value_of, counts = np.unique(target, return_inverse=True, return_counts=True)
    if len(values) < 2:
        raise ValueError(f"y needs at least 2 different values; all are {target[0]}")
    among_rows = (np.cumsum(counts) - counts / 2) / len(target)
    return ((among_rows + np.linspace(0, 1, len(values))) / 2)[value_of]


def _random_label_sets(Y: Any, rng: np.random.Generator) -> _Array:
    """Draw some of the labels, and return their combinations as classes.

    Labels come with chances in proportion to their variances, until there is one a row on average.
    That is a few common labels, many rare ones, or all of a one-hot Y.
    """
    n, counts = Y.shape[0], Y.sum(axis=0)
    order = np.argsort(rng.exponential(size=len(counts)) / (counts * (n - counts) + _NEGLIGIBLE))
    drawn = np.cumsum(counts[order])[np.argsort(order)] <= n
    return _encode(Y @ (drawn * rng.random(len(counts))))[0]  # equal sums mean equal sets


# ---- Given triplets

_HELD_OUT_SHARE = 0.2  # of the rows
_RIVALS = 1000  # rows among which a held-out anchor's similar row is ranked
_PATIENCE = 3  # steps without a gain after which the held-out run ends


def _given_steps(
    start: _Metric, X: _Array, triplets: _Array, plan: _Plan
) -> Iterator[tuple[_Metric, int]]:
    """Take block steps on the same triplets; yield each metric, and the margins missed."""
    rows, renumbered = np.unique(triplets.ravel(), return_inverse=True)
    anchors, near = renumbered[::3].copy(), renumbered.reshape(-1, 3, 1)[:, 1:].copy()
    metric = _reweighed(start, X[rows], start.scale)
    E = metric.coordinates(X[rows])[1] @ _root(metric.F)
    steps = _block_steps(metric, E, anchors, near, np.zeros(near.shape), plan.alpha or _ALPHA)
    return islice(steps, plan.max_iter)


def _held_out_steps(start: _Metric, X: _Array, triplets: _Array, plan: _Plan) -> int:
    """Learn without some rows, and see after how many steps their similar rows come nearest.

    The given dissimilar rows cannot judge that. They are often mined as hard under the
    starting metric, so that any change looks good.
    """
    held = plan.rng.random(len(X)) < _HELD_OUT_SHARE
    learning = triplets[~held[triplets[:, :2]].any(axis=1)]  # a pair may return reversed
    i, j, _ = _some_rows(triplets[held[triplets[:, 0]]], _RIVALS, plan.rng).T
    if min(len(i), len(learning)) < _CHECKED_ROWS[0] / _FOLDS:
        return plan.max_iter
    rows = np.r_[j, _some_rows(np.unique(triplets), _RIVALS, plan.rng), i]
    sample = _Sample(rows, np.zeros_like(rows), rows, np.arange(len(rows))[-len(i) :])
    losses = []
    for metric, _ in chain([(start, 0)], _given_steps(start, X, learning, plan)):
        D = metric.space(X, sample, 1).distances(sample.anchors)[:, : -len(i)]
        losses.append(np.log1p(np.sum(D[:, len(i) :] < D.diagonal()[:, None], axis=1)))
        if len(losses) > np.mean(losses, axis=1).argmin() + _PATIENCE:
            break
    return _choose("steps", range(len(losses)), len(losses) - 1, np.array(losses), plan)


# ---- Streams

_RESERVOIR = 3072  # earlier rows that a stream remembers
_ROWS_PER_CYCLE = 4096  # a larger chunk gets several cycles
_LEAST_BATCH = 256  # rows; smaller chunks are joined, once the stream is 16 times as long
_RESUMED_WEIGHT = 1024  # `init` counts as this many anchors, or given triplets


def _stream_cycles(
    start: _Metric, samples: Iterable[tuple[Any, _Sample, Any]], init: Any, plan: _Plan
) -> _Metric:
    """Make a block cycle on each sample, and return the plain mean of the cycles.

    A mean of inverses would never forget what a few first rows had crushed.
    """
    metric = mean = start
    total = 1 if init is None else _RESUMED_WEIGHT
    for cycle, (X, sample, scale) in enumerate(samples, 1):
        if scale is not None:
            scale = scale if init is None else _resumed_scale(init, scale)[0]
            start, metric = start._replace(scale=scale), metric._replace(scale=scale)
        if cycle > _CYCLES:
            (metric,) = _raised(metric, start, _MEMORY)
        metric, updates = _block_cycle(metric, X, sample, plan)
        total += len(sample.anchors)
        mean = metric._replace(F=mean.F + (metric.F - mean.F) * len(sample.anchors) / total)
        if plan.report(cycle, mean.result, updates):
            break
    return mean


def _stream_samples(
    chunks: Iterable[tuple[Any, _Array]], rescale: bool, rng: np.random.Generator
) -> Iterator[tuple[Any, _Sample, _Array | None]]:
    """Yield for each cycle a batch and a reservoir of earlier rows, a sample, and their scale."""
    reservoir: list[tuple[Any, _Array]] = []
    keys = np.empty(0)
    learnable = warned = False
    batches = _batches(chunks)
    for batch, scale in _with_scales(batches, rng) if rescale else zip(batches, repeat(None)):
        X, y = _join([*reservoir, batch])
        labels, names = _encode(y)
        if _are_measurements(labels, names):
            _check_classes(y, len(y))  # refuses them
        learnable |= 1 < len(names) < len(y)
        warned = warned or (learnable and _warn_of_odd_labels(names))
        classes = _Classes(labels)
        for _ in range(0, len(batch[1]), _ROWS_PER_CYCLE):
            yield X, classes.draw(_SAMPLE_ROWS, rng), scale
        keys = np.append(keys, rng.random(len(batch[1])))
        kept = _evenly_by_class(labels, keys, _RESERVOIR)
        reservoir, keys = [(X[kept], y[kept])], keys[kept]
    if not learnable:
        _check_classes(y, len(y))


def _with_scales(batches: Iterable[Any], rng: np.random.Generator) -> Iterator[tuple[Any, _Array]]:
    """Yield each batch with the starting scale of all the rows so far."""
    keys = np.empty(0)  # the rows with the lowest keys are an even sample
    for X, y in batches:
        if not len(keys):
            sample = extremes = X[:0]
        keys, extremes = np.append(keys, rng.random(len(X))), np.vstack([extremes, X])
        kept = np.argsort(keys)[:_SCALE_ROWS]
        sample, keys = np.vstack([sample, X])[kept], keys[kept]
        extremes = np.array([extremes.min(axis=0), extremes.max(axis=0)])
        yield (X, y), _starting_scale(sample, extremes)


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


class _Metric(NamedTuple):
    """A metric while it is learned: F on ``Z = X / scale``, or equation (8) if there is a U."""

    scale: _Array
    F: _Array
    U: _Array | None = None

    def coordinates(self, rows: Any) -> tuple[Any, _Array]:
        """Return the rescaled rows, and Z."""
        X = _rescaled(rows, self.scale)
        X /= max(X.max(), -X.min()) or 1.0  # all alike, so that float32 holds them
        return X, X if self.U is None else _centred(X @ self.U)

    def space(self, X: Any, sample: _Sample, n_jobs: int) -> _Space:
        """Return a sample of X under this metric."""
        rows, Z = self.coordinates(X[sample.rows])
        if self.U is None:
            return _Space(Z @ _root(self.F), sample, n_jobs)
        return _CompressedSpace(Z @ _root(self.F), sample, n_jobs, rows, Z)

    def result(self) -> Any:
        """Express it in the caller's units."""
        if self.U is None:
            return _symmetric(self.F) / self.F.diagonal().mean() / np.outer(self.scale, self.scale)
        return CompressedMetric(self.U.copy(), _symmetric(self.F), self.scale.copy())


def _start(X: Any, init: Any, standardize: bool, plan: _Plan) -> _Metric:
    """Choose where a dense fit starts."""
    scale, F = _scale(X, standardize or init is not None, plan), np.eye(X.shape[1])
    if init is not None:
        F = _power(_check_metric(init, "init", len(F))[0], 1) + _RIDGE * F
        scale, _ = _resumed_scale(init, scale)
    return _Metric(scale, F)


def _scale(X: Any, standardize: bool, plan: _Plan) -> _Array:
    """Return what each column is divided by before learning."""
    by_column = _by_sparse_column if sparse.issparse(X) else _by_column
    if standardize and plan.strategy == "nearest":
        return _starting_scale(_some_rows(X, _SCALE_ROWS, plan.rng), X, by_column)
    return by_column(_standard_deviation, X) if standardize else np.ones(X.shape[1])


def _start_compressed(d: int, basis: Any, init: Any) -> _Metric:
    """Start from a caller's basis, or from an earlier result."""
    U = None if basis is None else _check_basis(basis, "basis", d)
    if init is None and U is not None:
        return _Metric(np.ones(d), np.eye(U.shape[1]), U)
    if not isinstance(init, CompressedMetric):
        raise TypeError(f"init must be a CompressedMetric here; got {type(init).__name__}")
    start = _check_compressed(init, d)
    if U is not None and (U.shape != start.U.shape or not np.allclose(U, start.U, atol=_SLACK)):
        raise ValueError("basis differs from init.U; pass init alone, which holds its basis")
    return _Metric(start.scale, _power(start.F, 1) + _RIDGE * np.eye(len(start.F)), start.U)


def _symmetric(A: _Array) -> _Array:
    return (A + A.T) / 2


def _power(F: _Array, exponent: float) -> _Array:
    """Raise F to a power, dropping the negative eigenvalues that rounding may have left."""
    values, vectors = np.linalg.eigh(F)
    return _symmetric((vectors * values.clip(0) ** exponent) @ vectors.T)


def _root(F: _Array) -> _Array:
    """Return L with ``L @ L.T == F``."""
    return np.linalg.cholesky(F + _NUDGE * np.diag(F.diagonal() + _NEGLIGIBLE))


def _inverse(F: _Array) -> _Array:
    """Invert F, in a way that rounding cannot make indefinite."""
    R = np.linalg.inv(_root(F))
    return R.T @ R


def _is_between(M: _Array, top: float) -> bool:
    """Tell whether 0 < M < top * I."""
    return all(_cholesky(A).diagonal().min() > 0 for A in (M, top * np.eye(len(M)) - M))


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


# ---- Wide rows, which may be sparse


class _CompressedSpace(_Space):
    """Rows X whose distance is that of E inside U, where they are Z, and Euclidean outside."""

    def __init__(self, E: _Array, sample: _Sample, n_jobs: int, X: Any, Z: _Array) -> None:
        super().__init__(E, sample, n_jobs)
        self.X, self.Z = X, Z

    def distances(self, rows: _Array) -> _Array:
        outside = _wide_pairwise(self.X[rows], self.X) - _pairwise(self.Z[rows], self.Z)
        D = super().distances(rows)
        D += outside.clip(0)
        return D


def _wide_pairwise(A: Any, B: Any) -> _Array:
    if not sparse.issparse(A):
        return _pairwise(A, B)
    return (A * A).sum(axis=1)[:, None] + (B * B).sum(axis=1) - 2 * (A @ B.T).toarray()


def _rescaled(rows: Any, scale: _Array) -> Any:
    """Divide the columns by `scale`. Dense rows are centred too."""
    if not sparse.issparse(rows):
        return _centred(rows) / scale
    return rows @ sparse.dia_array((1 / scale, 0), (len(scale),) * 2)


def _stack(parts: list[Any]) -> Any:
    """Stack rows, sparse if any part is."""
    if any(map(sparse.issparse, parts)):
        return sparse.csr_array(sparse.vstack([sparse.csr_array(part) for part in parts]))
    return np.concatenate(parts)


def _by_sparse_column(spread_of: Callable[[_Array, int], _Array], X: Any) -> _Array:
    """Do as `_by_column` on the stored entries, and just so many zeros that 0 stays the median."""
    n, packed = X.shape[0], X.tocsc()
    counts, scale = np.diff(packed.indptr), np.empty(X.shape[1])
    packed.indices[:] = np.arange(packed.nnz) - np.repeat(packed.indptr[:-1], counts)  # to the top
    heights = np.minimum(2 ** np.ceil(np.log2(2 * counts + 1)), n).astype(int)
    for height in np.unique(heights):
        alike = np.flatnonzero(heights == height)
        scale[alike] = _by_column(spread_of, packed[:, alike][:height].toarray(), n)
    return scale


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
    """A friendly function's checked options."""

    def __init__(
        self,
        strategy: str,
        alpha: float | None,
        max_iter: int | None,
        tol: float | None,
        n_jobs: int | None,
        random_state: _Seed,
        verbose: bool = False,
        callback: _Callback = None,
    ) -> None:
        _check_choice(strategy, "strategy", "nearest", "dynamic", "static", "random")
        self.strategy, self.rng, self.verbose = strategy, _check_seed(random_state), verbose
        self.alpha = None if alpha is None else _check_number(alpha, "alpha", 0, 1)
        cycles = _CYCLES if strategy == "nearest" else _PAPER_CYCLES
        self.max_iter = _check_count(cycles if max_iter is None else max_iter, "max_iter")
        self.tol, self.n_jobs = _check_optional(tol, "tol"), _check_jobs(n_jobs)
        self.report = _reporter(verbose, callback)


def _check_supervision(y: Any, groups: Any, n: int, plan: _Plan) -> _Draw:
    """Return a function that draws samples, from class labels or from label sets."""
    rng, shape = plan.rng, getattr(y, "shape", None) or np.asarray(y, dtype=object).shape
    if len(shape) != 2 or shape[1] < 2:
        labels = _check_classes(y.toarray() if sparse.issparse(y) else y, n)
        classes = _Classes(labels, _check_groups(groups, labels, plan.strategy))
        return lambda size=_SAMPLE_ROWS: classes.draw(size, rng)
    _require(plan.strategy == "nearest", "strategy", "'nearest' for label sets", plan.strategy)
    try:
        Y = sparse.csr_array(_check_wide_rows(y, "y").astype(float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error}. {_LABEL_SETS}") from None
    if shape[0] != n or not np.isin(Y.data, (0, 1)).all():
        seen = f"shape {shape} and values such as {np.unique(Y.data)[[0, -1]] if Y.nnz else 0}"
        raise ValueError(f"y must have {n} rows of 0 and 1; got {seen}. {_LABEL_SETS}")
    if not any(1 < count < n for count in Y.sum(axis=0)):
        raise ValueError("y needs a label that two or more rows have, but not all")
    groups = _check_groups(groups, _random_label_sets(Y, rng), plan.strategy)
    return lambda size=_SAMPLE_ROWS: _Classes(_random_label_sets(Y, rng), groups).draw(size, rng)


def _check_wide_rows(X: Any, name: str = "X", least: int = 1) -> Any:
    """Return a dense table of samples, or a sparse one as a float CSR array of our own."""
    columns = _names(X)
    if hasattr(getattr(X, "sparse", None), "to_coo") and all(t.fill_value == 0 for t in X.dtypes):
        X = X.sparse.to_coo()  # a sparse DataFrame
    if not sparse.issparse(X):
        return _check_rows(X, name, least)
    _require(X.ndim == 2 and X.shape[0] >= least and X.shape[1], name, "2-D and not empty", X.shape)
    if X.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers; got {X.dtype}")
    data = sparse.csr_array(X.astype(float), copy=True)
    data.sum_duplicates()
    for at in np.flatnonzero(~(np.abs(data.data) < _MOST_VALUE))[:1]:
        row = int(np.searchsorted(data.indptr, at, side="right")) - 1
        raise ValueError(_cell(name, [row, data.indices[at]], data.data[at], columns) + _NOT_FINITE)
    return data


def _check_compressed(metric: CompressedMetric, d: int) -> CompressedMetric:
    U = _check_basis(metric.U, f"for {d} columns, the metric's U", d)
    _check_metric(metric.F, "the metric's F", U.shape[1])
    scale = np.array(_check_array(metric.scale, "the metric's scale", 1), dtype=float)
    if len(scale) != d or scale.min() <= 0:
        raise ValueError(f"the metric's scale must hold {d} positive numbers; got {scale}")
    return CompressedMetric(U, np.array(metric.F, dtype=float), scale)


def _check_chunks(
    chunks: Any, allow_sparse: bool, labelled: bool = True
) -> Iterator[tuple[Any, _Array]]:
    """Yield a stream's chunks as checked (X, y), passing over empty ones."""
    wanted = "(X, y) pairs" if labelled else "2-D blocks of rows"
    if not isinstance(chunks, Iterable) or getattr(chunks, "ndim", None) == 2:
        seen = f"got {type(chunks).__name__} (put a single chunk in a list)"
        raise TypeError(f"chunks must be an iterable of {wanted}; {seen}")
    check = _check_wide_rows if allow_sparse else _check_table
    names: list[Any] = []
    d = 0
    for number, chunk in enumerate(chunks):
        if labelled and not (isinstance(chunk, tuple | list) and len(chunk) == 2):
            raise TypeError(f"chunks must yield {wanted}; chunk {number} is {type(chunk).__name__}")
        try:
            rows = chunk[0] if labelled else chunk
            X = check(rows, least=0)
            y = _check_labels(chunk[1], X.shape[0]) if labelled else np.empty(0)
            if d and X.shape[1] != d:
                raise ValueError(f"X has {X.shape[1]} columns, but an earlier chunk has {d}")
            _check_names(**{"an earlier chunk": names, "X": _names(rows)})
        except (TypeError, ValueError) as error:
            raise type(error)(f"chunk {number}: {error}") from None
        if X.shape[0]:
            names, d = names or _names(rows), X.shape[1]
            yield X, y
    if not d:
        raise ValueError("chunks is empty: it gave no rows (a generator can be read only once)")
