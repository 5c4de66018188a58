"""LDMLT: learn a Mahalanobis metric from triplets with the LogDet divergence.

    J. Mei, M. Liu, H. R. Karimi and H. Gao, "LogDet Divergence-Based Metric
    Learning With Triplet Constraints and Its Applications", IEEE Transactions
    on Image Processing 23(11), 2014.

Version 0.4.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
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

The file has four parts. The default `fit` is `_fit_by_blocks`, at the top of part 3.

    1. The friendly functions.
    2. The paper: Algorithms 1, 2 and 3.
    3. Beyond the paper: the block step, which starts from (6) and takes many triplets at
       once; the check on held-out rows; other kinds of labels; streams.
    4. Plumbing: coordinates, neighbours, sampling and input checks.

Symbols
    X      (n, d) one sample a row      M      (d, d) the metric, L'L in `components`
    rho    the margin                   alpha  the learning rate, in (0, 1)
    eta    the size of one step         B      (I - M)^-1 M, which sets eta
    U      (d, l) orthonormal basis     Z      X rescaled, and times U if there is one
    F      the metric on Z              R, E   F = R R', and E = Z R is Euclidean
    D      squared distances            P, Q   those to similar and to dissimilar rows

    `rows` are row numbers of X, and `scale` is what its columns are divided by. A `block`
    is many triplets, and a `piece` is a slice that bounds the time or memory of one call.

Departures from the paper
    1. It starts at M = I, where eta divides by zero. `update` takes 0 < M < I, and
       `_algorithm_3` takes M = c F as c goes to 0. Then B tends to M, and c cancels from (7)
       and from the margin test, if rho shrinks alike. So it carries F alone, from F = I.
    2. B is carried along by equation (7), so no step inverts a matrix.
    3. A step is skipped if rounding could then break Theorem 1.
    4. `fit_compressed` takes U from a centred, randomised SVD of a sample of the rows.
    5. Algorithm 3 makes `max_iter` cycles. It asks whether tau converges only if given a `tol`.
    6. The strategies "nearest", the default, and "ranking" are part 3, not the paper.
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
from functools import cached_property, partial
from itertools import chain, combinations
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.4.0"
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
    """Equation (8): the metric ``I + U (F - I) U'`` on the columns ``X / scale``.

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
        M = _symmetric(U @ (F - np.eye(len(F))) @ U.T)
        M[np.diag_indices_from(M)] += 1
        M /= np.outer(scale, scale)
        return np.asarray(M, dtype)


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
        learning, and 1 the metric as learned. With "nearest" and "ranking" it is by default 1
        unless held-out rows speak against that. An `init` comes back unchanged unless they
        gain. A UserWarning says if they chose 0. If too few rows can be held out it is 0.4, or
        less with an `init`. With the other strategies the default is 1.
    strategy : {"nearest", "ranking", "dynamic", "static", "random"}
        How each cycle gets its triplets. "nearest" makes a row's few nearest rows right, for
        a neighbour vote. "ranking" puts its whole class before the others, for search,
        clustering and plots. Both step on many triplets at once, from samples of the rows.
        The others are Algorithm 3 on every row: "dynamic" is section III-E, "static" picks
        such triplets only once, and "random" ignores distances.
    alpha : float in (0, 1), optional
        The learning rate: 0.5 with "nearest" and "ranking", whose steps are few, and
        otherwise 2 / (5 n).
    max_iter : int, optional
        The number of cycles: 5 with "nearest" and "ranking", and otherwise 10.
    tol : float, optional
        Stop sooner, once a cycle changes the total disorder by at most this share.
    init : (d, d) array_like, optional
        A metric to start from, in the units of X. It replaces `standardize`.
    standardize : bool
        Start by rescaling the columns, which makes the result free of their units, rather
        than from the Euclidean distance. "nearest" and "ranking" then also weigh each
        column by how clearly it parts the classes.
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
        Above 384 columns, or with fewer rows than columns, "nearest" and "ranking" learn in at
        most 384 leading directions, and outside them only weigh the columns. With an `init`
        they learn in all directions.
    """
    data = _check_table(X)
    plan = _Plan(strategy, alpha, max_iter, tol, n_jobs, random_state, verbose, callback)
    supervision = _check_supervision(y, groups, len(data), strategy)
    _check_optional(strength, "strength")
    start = _dense_start(data, init, standardize, plan)
    if strategy in _BLOCK_STRATEGIES:
        return _fit_by_blocks(data, supervision, start, strength, plan)
    return _fit_by_algorithm_3(data, supervision, start, strength, plan)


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
    target = _check_array(_check_labels(y, len(data)), "y", 1)
    levels = _levels(target)
    plan = _Plan("nearest", alpha, max_iter, tol, n_jobs, random_state, verbose, callback)
    supervision = _Target(levels, _check_groups(groups, len(data), plan.strategy))
    thirds = np.digitize(levels, [1 / 3, 2 / 3])
    _check_spread(thirds, supervision.groups)
    _check_optional(strength, "strength")
    start = _dense_start(data, init, standardize, plan)
    return _fit_by_blocks(data, supervision, start, strength, plan)


def fit_triplets(
    X: ArrayLike,
    triplets: ArrayLike,
    *,
    strength: float | None = None,
    alpha: float | None = None,
    max_iter: int | None = None,
    init: ArrayLike | None = None,
    standardize: bool = True,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> _Array:
    """Learn a metric from judgements of the kind "a is more like b than like c".

    `triplets` is (m, 3), and holds row indices of X: the anchor, the similar row, the
    dissimilar row. The fit starts from a closed form, and takes `max_iter` block steps on all
    the triplets. By default held-out triplets choose that number, which may be 0 for mined ones.
    To go on as triplets arrive, pass the last result as `init`, which replaces the closed form;
    a few triplets then get a smaller `alpha`.

    `strength` is by default 1, or less if the similar rows lie farther from their anchors than
    random rows do. The rest is as in `fit`.
    """
    _refuse_sparse(X)
    data = _check_table(X)
    given = _check_indices(triplets, "triplets", 3, len(data))
    if not len(given):
        raise ValueError("triplets has no rows: there is nothing to learn from")
    if alpha is None and init is not None:  # lest a few new triplets undo what it has learned
        alpha = _ALPHA * min(len(given) / _RESUMED_WEIGHT, 1)
    plan = _Plan("nearest", alpha, max_iter, None, 1, random_state, verbose, callback)
    _check_optional(strength, "strength")
    start = _dense_start(data, init, standardize, plan)
    return _fit_given(data, given, start, strength, max_iter, plan)


def fit_compressed(
    X: Any,
    y: Any,
    *,
    groups: ArrayLike | None = None,
    strength: float | None = None,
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

    It learns in `rank` principal directions, or as many as the data have. "nearest" and
    "ranking" favour those that part the classes. Outside them the starting distance is kept,
    and `distances` counts it. `transform` with ``reduced=True`` drops it, and so needs a rank
    well above the number of classes. A `basis` of (d, l) orthonormal directions, in the units
    of X, replaces `rank` and `standardize`. So does `init`, an earlier result to go on from.

    A sparse X stays sparse. By default it is not rescaled, which would inflate rare words.
    The columns are not weighed, and held-out rows choose no `strength` above 1. The rest is
    as in `fit`.
    """
    data = _check_wide_rows(X)
    rank = _check_count(rank, "rank")
    plan = _Plan(strategy, alpha, max_iter, tol, n_jobs, random_state, verbose, callback)
    supervision = _check_supervision(y, groups, data.shape[0], strategy)
    _check_optional(strength, "strength")
    if basis is None and init is None:
        if standardize is None:
            standardize = not sparse.issparse(data)
        start = _Start(
            _scale(data, standardize, plan), rank=rank, is_compressed=True, most_strength=1
        )
    else:
        start = _compressed_start(data.shape[1], basis, init)
    if strategy in _BLOCK_STRATEGIES:
        return _fit_by_blocks(data, supervision, start, strength, plan)
    return _fit_by_algorithm_3(data, supervision, start, strength, plan)


def fit_stream(
    chunks: Iterable[tuple[Any, ArrayLike]],
    *,
    strength: float | None = None,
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
    `init` is one; the chunks may then be sparse.

    If the reservoir still holds every row at the end, and there is no `init`, `strength` is
    then chosen as in `fit`, up to 1; a callback sees the metric before that. Otherwise it is 1
    by default. The columns are not weighed. The rest is as in `fit`.
    """
    plan = _Plan("nearest", alpha, None, None, n_jobs, random_state, verbose, callback)
    _check_optional(strength, "strength")
    is_compressed = basis is not None or isinstance(init, CompressedMetric)
    rescale = not is_compressed and (standardize or init is not None)
    tables = _stream_tables(_check_chunks(chunks, allow_sparse=is_compressed), rescale, plan.rng)
    first = next(tables)
    if is_compressed:
        start = _compressed_start(first.X.shape[1], basis, init)
    else:
        start = _dense_start(first.X, init, standardize, plan)
        start = start._replace(rank=None, weighs_columns=False)
    return _fit_stream(chain([first], tables), start, init, strength, plan)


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


def transform(X: Any, M: ArrayLike | CompressedMetric, *, reduced: bool = False) -> _Array:
    """Map rows to where Euclidean distance is the distance under M: equation (2).

    For a matrix this is ``X @ components(M).T``. A `CompressedMetric` costs O(n d l)
    and gives d columns. With ``reduced=True`` it gives only the l learned ones, which
    leave out the distance outside U; X may then be sparse.
    """
    if not isinstance(M, CompressedMetric):
        if reduced:
            raise ValueError("reduced=True needs a CompressedMetric; cut a matrix with components")
        data = _floats(_check_rows(X))
        C, norms = _check_metric(M, "M", data.shape[1])
        _check_names(M=_names(M), X=_names(X))
        return data @ _components(C, norms).T

    data = _check_wide_rows(X) if reduced else _check_rows(X)
    data = data.astype(float, copy=False)
    U, F, scale = _check_compressed(M, data.shape[1])
    Z = data @ (U / scale[:, None])  # (n, l)
    E = Z @ _power(F, 0.5)
    if reduced:
        return E
    return data / scale + (E - Z) @ U.T


def distances(X: Any, Y: Any, M: ArrayLike | CompressedMetric) -> _Array:
    """Return the squared distance from each row of X to each row of Y: equation (1).

    The result is (n, m) and never negative; if Y equals X, it is symmetric with a zero diagonal.
    With a `CompressedMetric` it is exact, the part outside U included, and X and Y may be sparse.
    """
    check = _check_wide_rows if isinstance(M, CompressedMetric) else _check_rows
    queries = check(X)
    candidates = check(Y, "Y")
    n, d = queries.shape
    if candidates.shape[1] != d:
        raise ValueError(f"Y has {candidates.shape[1]} columns, but X has {d}")
    _check_names(M=_names(M), X=_names(X), Y=_names(Y))

    both = _stack([queries, candidates]).astype(float, copy=False)
    D = _accurate_distances(both, n, _terms(M, d))
    is_same_table = queries.shape == candidates.shape and (both[:n] != both[n:]).sum() == 0
    if is_same_table:  # rounding must not break the symmetry
        for row in range(n):
            D[row:, row] = D[row, row:]
    return D


def _fit_by_algorithm_3(
    X: Any, supervision: _Supervision, start: _Start, strength: float | None, plan: _Plan
) -> Any:
    """Bring the rows into the form that `_algorithm_3` takes, and its F back into M."""
    strength = 1 if strength is None else strength
    U = start.U
    if start.is_compressed and start.rank is not None:
        sample = supervision.draw(_SVD_ROWS, plan.rng)
        some = _rescaled(X[sample.rows], start.scale)
        U = _truncated_svd(some, start.rank, _less_its_mean, _SVD_PASSES, plan.rng)
    origin = start.metric(U)
    everything = supervision.draw(X.shape[0], plan.rng)
    rescaled = _rescaled(X[everything.rows], start.scale)

    F = origin.F  # which each cycle changes
    for cycle, updates in enumerate(_algorithm_3(rescaled, everything.labels, U, F, plan), 1):
        if plan.report.is_wanted:
            result = start.result(_Learned(origin, origin._replace(R=_root(F))), strength)
            if plan.report.stops(cycle, result, updates):
                break
    return start.result(_Learned(origin, origin._replace(R=_root(F))), strength)


# ======== 2. The paper =====================================================================

# ---- Algorithm 1 (sections III-B and III-C)

_MOST_TRACE = 1e10  # of B; M is then about 1e-10 from I
_MOST_CONDITION = 1e11  # of B, as `_is_safe` estimates it
_CLEAR_OF_ONE = 1 - 1e-13  # the most that an eigenvalue of M may be and still be trusted
_PIECE_WORK = 2**26  # entries of M that a kernel may visit before Ctrl-C must be heard
_TRIPLET_WORK = 256  # what a triplet costs besides, in such entries


def update(M: ArrayLike, X: ArrayLike, triplets: ArrayLike, *, rho: float, alpha: float) -> _Array:
    """Make one pass of Algorithm 1 over the triplets, in order, and return the new M.

    M must lie strictly between 0 and I, and so does the result (Theorem 1). A triplet
    is applied if ``q'Mq - p'Mp < rho``. It is skipped if q is zero, or if the step would
    bring M within about 1e-10 of I or make it nearly singular.
    """
    data = _floats(_check_table(X))
    given = _check_indices(triplets, "triplets", 3, len(data))
    margins = np.full(len(given), _check_number(rho, "rho"))
    start = _check_between(M, "M", data.shape[1])
    return _pass_with_b(start, data, given, margins, _check_number(alpha, "alpha", 0, 1))


@_jit
def _algorithm_1(
    M: _Array,
    B: _Array,
    b_equals_m: bool,
    X: _Array,
    triplets: _Array,
    rho: _Array,
    alpha: float,
    guard: _Array,
) -> int:
    """Algorithm 1, in place, with ``B = (I - M)^-1 M``. Returns how many triplets were applied."""
    d = len(M)
    p = np.empty(d)
    q = np.empty(d)
    Mp = np.empty(d)
    Mq = np.empty(d)
    Bp = Mp if b_equals_m else np.empty(d)  # see departure 1
    Bq = Mq if b_equals_m else np.empty(d)
    M_step = np.empty((2, d))
    B_step = M_step if b_equals_m else np.empty((2, d))
    applied = 0

    for t in range(len(triplets)):
        # The paper's box.
        i, j, k = triplets[t]
        for a in range(d):
            p[a] = X[i, a] - X[j, a]
            q[a] = X[i, a] - X[k, a]
        pMp, qMq = _multiply(M, p, q, Mp, Mq)
        if qMq - pMp < rho[t]:
            if not b_equals_m:
                _multiply(B, p, q, Bp, Bq)
            eta = alpha / _dot(q, Bq)
            _equation_7(eta, p, q, Mp, Mq, M_step)

            # The upkeep. As B^-1 = M^-1 - I, equation (6) moves B as it does M, and so does (7).
            if not b_equals_m:
                _equation_7(eta, p, q, Bp, Bq, B_step)
            if _is_safe(B, B_step, eta, p, q, guard):
                _take_step(M, M_step)
                if not b_equals_m:
                    _take_step(B, B_step)
                _update_guard(guard, eta, p, q)
                applied += 1
    return applied


@_jit
def _equation_7(eta: float, p: _Array, q: _Array, Mp: _Array, Mq: _Array, step: _Array) -> None:
    """Fill `step` with u and v, such that ``gamma = M - uu'`` and ``M_new = gamma + vv'``."""
    shrink = np.sqrt(eta / (1 + eta * _dot(p, Mp)))
    uq = shrink * _dot(Mp, q)
    q_gamma_q = _dot(q, Mq) - uq * uq
    grow = np.sqrt(eta / (1 - eta * q_gamma_q))  # real, by Lemma 2
    u = step[0]
    v = step[1]
    for a in range(len(p)):
        u[a] = shrink * Mp[a]
        v[a] = grow * (Mq[a] - uq * u[a])  # a multiple of gamma q


@_jit
def _take_step(M: _Array, step: _Array) -> None:
    """Turn M into ``M - uu' + vv'``."""
    u = step[0]
    v = step[1]
    for a in range(len(M)):
        u_a = u[a]
        v_a = v[a]
        for b in range(len(M)):
            M[a, b] += v_a * v[b] - u_a * u[b]


@_jit
def _multiply(M: _Array, p: _Array, q: _Array, Mp: _Array, Mq: _Array) -> tuple[float, float]:
    """Fill Mp and Mq, in one reading of M, and return p'Mp and q'Mq."""
    for a in range(len(M)):
        with_p = 0.0
        with_q = 0.0
        for b in range(len(M)):
            with_p += M[a, b] * p[b]
            with_q += M[a, b] * q[b]
        Mp[a] = with_p
        Mq[a] = with_q
    return _dot(p, Mp), _dot(q, Mq)


@_jit
def _is_safe(B: _Array, step: _Array, eta: float, p: _Array, q: _Array, guard: _Array) -> bool:
    """Tell whether Theorem 1 would survive rounding if B took this step.

    The trace of B grows as M nears I. Rounding errors grow with the condition, here the sum of
    B_aa times the peak that M^-1_aa has had; `guard` holds that diagonal and its peak. A step
    that leaves either beyond its limit must lower it. A q of zero gives NaN, and is refused.
    """
    u = step[0]
    v = step[1]
    inverse = guard[0]
    peak = guard[1]
    trace = 0.0
    new_trace = 0.0
    condition = 0.0
    new_condition = 0.0
    for a in range(len(p)):
        new_B = B[a, a] - u[a] * u[a] + v[a] * v[a]
        if new_B < B[a, a] / _MOST_CONDITION:  # what is left would be mostly rounding
            return False
        new_inverse = inverse[a] + eta * (p[a] * p[a] - q[a] * q[a])
        trace += B[a, a]
        new_trace += new_B
        condition += (B[a, a] + _NEGLIGIBLE) * peak[a]  # the addition keeps M from underflow
        new_condition += (new_B + _NEGLIGIBLE) * max(new_inverse, peak[a])
    return new_trace <= max(trace, _MOST_TRACE) and new_condition <= max(condition, _MOST_CONDITION)


@_jit
def _update_guard(guard: _Array, eta: float, p: _Array, q: _Array) -> None:
    inverse = guard[0]
    peak = guard[1]
    for a in range(len(p)):
        inverse[a] += eta * (p[a] * p[a] - q[a] * q[a])  # the diagonal of equation (6)
        peak[a] = max(inverse[a], peak[a])


def _one_pass(
    M: _Array, B: _Array | None, X: _Array, triplets: _Array, rho: _Array, alpha: float
) -> int:
    """Call `_algorithm_1` on a piece of the triplets at a time. With no B, it equals M."""
    b_equals_m = B is None
    B = M if B is None else B
    inverse = np.linalg.inv(M).diagonal()
    guard = np.array([inverse, inverse])
    applied = 0
    with np.errstate(all="ignore"):
        for piece in _pieces(len(triplets), _PIECE_WORK // (M.size + _TRIPLET_WORK)):
            applied += _algorithm_1(M, B, b_equals_m, X, triplets[piece], rho[piece], alpha, guard)
    return applied


def _pass_with_b(start: _Array, X: _Array, triplets: _Array, rho: _Array, alpha: float) -> _Array:
    """Carry a metric and its B through the triplets, and return an M between 0 and I."""
    identity = np.eye(len(start))
    M = start.copy()
    B = _symmetric(np.linalg.solve(identity - M, M))
    _one_pass(M, B, X, triplets, rho, alpha)
    M = _symmetric(M)
    if _is_between(M, _CLEAR_OF_ONE):
        return M
    # After very many steps at the bounds, rounding can part M from B. B is the sounder.
    M = _symmetric(np.linalg.inv(identity + np.linalg.inv(B)))
    return M if _is_between(M, 1.0) else start


def _is_between(M: _Array, top: float) -> bool:
    """Tell whether 0 < M < top * I."""
    return _is_definite(M) and _is_definite(top * np.eye(len(M)) - M)


# ---- Algorithm 2 (section III-D)

_SPARE_DIRECTIONS = 10  # carried by both SVDs, so that a slow starter can join the leaders
_SVD_ROWS = 4096  # that a fit takes its basis from
_SVD_PASSES = 5  # of the randomised SVD over those rows
_SVD_PIECE = 64  # the fewest rows of a large chunk that the incremental SVD takes at a time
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
    given = _check_indices(triplets, "triplets", 3, data.shape[0])
    rho_bar = np.full(len(given), _check_number(rho, "rho"))
    start = _check_between(F, "F", basis.shape[1])

    Z = data @ basis
    entries_a_row = (data.size + Z.size) // len(Z)
    for piece in _pieces(len(given), _PIECE_ENTRIES // entries_a_row):
        rho_bar[piece] += _pp_less_qq(data, given[piece])
        rho_bar[piece] -= _pp_less_qq(Z, given[piece])
    return _pass_with_b(start, Z, given, rho_bar, _check_number(alpha, "alpha", 0, 1))  # (9)


def _pp_less_qq(X: Any, triplets: _Array) -> _Array:
    """Return p'p - q'q for each triplet."""
    i, j, k = triplets.T
    p = X[i] - X[j]
    q = X[i] - X[k]
    return (p * p).sum(axis=1) - (q * q).sum(axis=1)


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


def _less_its_mean(X: _Array) -> _Array:
    return X - X.mean(axis=0)


def incremental_svd(chunks: Iterable[Any], rank: int) -> _Array:
    """Find the leading right singular vectors of chunks of rows seen once (section III-D).

    The chunks may be dense or sparse, and as small as one row. They are not centred.
    Returns U, (d, rank) and orthonormal; `rank` is lowered to what the data have.
    """
    size = _check_count(rank, "rank") + _SPARE_DIRECTIONS
    batches = _batches(_check_chunks(chunks, allow_sparse=True, labelled=False))
    first_batch = next(batches)
    d = first_batch[0].shape[1]
    sketch = np.zeros((0, d))  # a few rows, whose sketch' sketch is close to X'X so far
    for X, _ in chain([first_batch], batches):
        for piece in _pieces(X.shape[0], max(size, _SVD_PIECE)):
            sketch = _absorb(sketch, X[piece], size)
    return _leading_directions(sketch, rank)


def _absorb(sketch: _Array, new: Any, size: int) -> _Array:
    """Stack new rows under the sketch, and return the `size` mixes of them that hold the most."""
    cross = new @ sketch.T
    own = new @ new.T
    if sparse.issparse(own):
        own = own.toarray()
    gram = np.block([[sketch @ sketch.T, cross.T], [cross, own]])
    mix = _rotate_into_first_rows(gram, size)
    return mix[:, : len(sketch)] @ sketch + mix[:, len(sketch) :] @ new


@_jit
def _rotate_into_first_rows(gram: _Array, size: int) -> _Array:
    """The incremental SVD's update: turn a stack of rows so that its first `size` hold the most.

    Turning two rows in their plane leaves the stack's X'X as it is. Each row is turned against
    each kept row before it, until the two are orthogonal and the kept one is the longer. What
    is left of the later rows is small, and is dropped. Only the rows' inner products are
    needed: `gram`, which is overwritten. Returns the kept rows as mixes of the given ones.
    """
    mix = np.eye(len(gram))
    products = gram  # mix @ gram throughout, so rows i and j have products[i] @ mix[j]
    for j in range(len(gram)):
        for i in range(min(j, size)):
            mix_i = mix[i, : j + 1]  # no later row has been mixed in yet
            mix_j = mix[j, : j + 1]
            ii = _dot(mix_i, products[i])
            jj = _dot(mix_j, products[j])
            ij = _dot(mix_j, products[i])
            angle = np.arctan2(2 * ij, ii - jj) / 2
            cos = np.cos(angle)
            sin = np.sin(angle)
            _turn(mix_i, mix_j, cos, sin)
            _turn(products[i], products[j], cos, sin)
    return mix[:size]


@_jit
def _turn(first: _Array, second: _Array, cos: float, sin: float) -> None:
    for a in range(len(first)):
        old_first = first[a]
        first[a] = cos * old_first + sin * second[a]
        second[a] = cos * second[a] - sin * old_first


def _leading_directions(sketch: _Array, rank: int) -> _Array:
    """Return at most `rank` right singular vectors as columns, with fixed signs."""
    U, values, _ = np.linalg.svd(sketch.T, full_matrices=False)
    real_rank = np.count_nonzero(values > _LEAST_SINGULAR_VALUE * values[0])
    U = U[:, : min(rank, real_rank)]
    largest = np.abs(U).argmax(axis=0)  # each column's largest entry is to be positive
    return U * np.sign(U[largest, np.arange(U.shape[1])])


# ---- Algorithm 3 (section III-E), with the settings of section IV-A
#
# This section borrows the following from part 4.
#
# `plan` holds the caller's keywords, and the random generator `rng`. `_coordinates(X, U)` is Z, and
# `_root(F)` is R.
#
# `_space_under` makes a `space`. It stands for the paper's matrix of distances D, which may be
# too large to hold. Its rows are sorted by their `labels`. Those that have a classmate are its
# `anchors`, and anchor a's class is the rows from `bounds[a, 0]` up to `bounds[a, 1]`.
# `space.map_pieces(f)` calls f on every piece of the anchors, and `anchor_distances(piece)` gives
# their D. A distance may be off by the `noise` that comes with it, plus its share `rounding`.
#
# `_neighbours(space, k)` lists as `near` each anchor's k nearest similar and dissimilar rows.
# `found` is False where it has fewer.

_PAPER_CYCLES = 10
_TRIPLETS_PER_ROW = 5  # N = 5n
_MARGIN_PERCENTILES = (10, 90)  # of all distances; rho is their difference
_SIMILAR_CHOICES = 5  # the paper leaves open among how many rows a triplet's are drawn
_DISSIMILAR_CHOICES = 4
_EXACT_IN_FLOAT32 = 2**16  # whole rows of a smaller squared norm have exact distances


def _algorithm_3(X: Any, labels: _Array, U: _Array | None, F: _Array, plan: _Plan) -> Iterator[int]:
    """Algorithm 3: pick triplets under the current metric, apply them, and again.

    X is sorted by class. With no U, F is the paper's M. It changes in place, and each cycle
    yields how many triplets were applied.
    """
    Z = _coordinates(X, U)
    N = _TRIPLETS_PER_ROW * len(Z)
    alpha = plan.alpha or 2 / N
    if U is None:
        low, high = _distance_percentiles(Z @ _root(F), _MARGIN_PERCENTILES, plan.rng)
        rho = high - low
    else:
        rho = 0.0  # the paper's experiments set rho-bar itself to zero

    taus = []
    for cycle in range(1, plan.max_iter + 1):
        if plan.strategy == "random":
            triplets = _random_triplets(labels, N, plan.rng)
        elif plan.strategy == "dynamic" or cycle == 1:
            space = _space_under(F, U, X, labels, plan.n_jobs)
            theta = _disorder(space)
            triplets = _boundary_triplets(space, theta, N, plan.rng)
        margins = np.full(len(triplets), rho)
        yield _one_pass(F, None, Z, triplets, margins, alpha)  # Algorithm 1, or 2 if there is a U

        if plan.tol is not None:
            taus.append(_disorder(_space_under(F, U, X, labels, plan.n_jobs)).sum())
            if _has_converged(taus, plan.tol, plan.max_iter):
                break


def _has_converged(taus: list[int], tol: float, max_iter: int) -> bool:
    """Tell whether the last cycle changed tau, the total disorder, by at most the share `tol`."""
    if len(taus) > 1 and abs(taus[-1] - taus[-2]) <= tol * taus[-2]:
        return True
    if len(taus) == max_iter:
        message = f"the disorder has not settled in {max_iter} cycles"
        _warn(f"{message}: raise max_iter or tol", RuntimeWarning)
    return False


def disorder(
    X: ArrayLike, y: ArrayLike, M: ArrayLike | None = None, *, n_jobs: int | None = None
) -> _Array:
    """Count each row's disorder, Theta_i, under M or the Euclidean distance.

    That is the number of pairs (j in the row's class, k outside it) with k strictly
    nearer than j. Distances that agree to rounding are a tie, and a tie is no disorder.
    Returns (n,) int64. The time is quadratic in n, and shared among every core unless
    `n_jobs` says otherwise; the memory is linear.
    """
    rows, space = _sorted_space(X, y, M, n_jobs)
    theta = np.zeros(len(rows), np.int64)  # a row with no classmate has no disorder
    theta[rows[space.anchors]] = _disorder(space)
    return theta


def _disorder(space: _Space) -> _Array:
    """Count Theta_i for each anchor."""
    if not len(space.anchors):
        return np.empty(0, np.int64)
    return np.concatenate(space.map_pieces(_disorder_of_piece))


def _disorder_of_piece(space: _Space, piece: slice) -> _Array:
    """Sort each anchor's distances to its own class and to the others, and compare the two."""
    D, noise = space.anchor_distances(piece)
    theta = np.empty(len(D), np.int64)
    for a, (low, high) in enumerate(space.bounds[piece].tolist()):
        P = np.sort(D[a, low:high])
        P = P * (1 - space.rounding) - noise[a]  # so that a classmate wins a tie
        Q = D[a]
        Q[low:high] = np.inf
        Q.sort()
        theta[a] = _count_exchanges(P, Q)
    return theta


@_jit
def _count_exchanges(P: _Array, Q: _Array) -> int:
    """Count the exchanges that would bring the own class to the front, as in figure 3.

    P and Q are ascending. Each classmate must pass every other row that is nearer.
    """
    exchanges = 0
    nearer = 0
    for distance in P:
        while nearer < len(Q) and Q[nearer] < distance:
            nearer += 1
        exchanges += nearer
    return exchanges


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
    rng = _check_seed(random_state)
    rows, space = _sorted_space(X, y, M, n_jobs)
    N = _TRIPLETS_PER_ROW * len(rows) if n_triplets is None else n_triplets
    _check_count(N, "n_triplets")

    if strategy == "dynamic":
        triplets = _boundary_triplets(space, _disorder(space), N, rng)
    elif strategy == "nearest":
        similar = _nearest_choices(space, _SIMILAR, _SIMILAR_CHOICES)
        dissimilar = _nearest_choices(space, _DISSIMILAR, _DISSIMILAR_CHOICES)
        equal_shares = np.ones(len(space.anchors))
        triplets = _draw_triplets(space.anchors, equal_shares, similar, dissimilar, N, rng)
    else:
        triplets = _random_triplets(space.labels, N, rng)
    return rows[triplets]


class _Choices(NamedTuple):
    """The rows of one kind that each anchor may make a triplet with."""

    places: _Array  # (anchors, most); only the first `counts` of each line are filled
    counts: _Array  # (anchors,)


def _boundary_triplets(space: _Space, theta: _Array, N: int, rng: np.random.Generator) -> _Array:
    """Select Theta_i / tau * N triplets for row i: a far classmate, and a near other row."""
    classmates = space.bounds[:, 1] - space.bounds[:, 0] - 1
    farthest = np.concatenate(space.map_pieces(_farthest_classmates))
    similar = _Choices(farthest, np.minimum(classmates, _SIMILAR_CHOICES))
    dissimilar = _nearest_choices(space, _DISSIMILAR, _DISSIMILAR_CHOICES)
    return _draw_triplets(space.anchors, theta, similar, dissimilar, N, rng)


def _farthest_classmates(space: _Space, piece: slice) -> _Array:
    D, _ = space.anchor_distances(piece)
    D[np.arange(len(D)), space.anchors[piece]] = -np.inf  # a row is not its own classmate
    farthest = np.empty((len(D), _SIMILAR_CHOICES), np.int64)
    for a, (low, high) in enumerate(space.bounds[piece].tolist()):
        count = min(_SIMILAR_CHOICES, high - low - 1)
        farthest[a, :count] = low + np.argpartition(D[a, low:high], -count)[-count:]
    return farthest


def _nearest_choices(space: _Space, kind: int, most: int) -> _Choices:
    neighbours = _neighbours(space, most)
    return _Choices(neighbours.near[:, kind], neighbours.found[:, kind].sum(axis=1))


def _draw_triplets(
    anchors: _Array,
    shares: _Array,
    similar: _Choices,
    dissimilar: _Choices,
    N: int,
    rng: np.random.Generator,
) -> _Array:
    """Draw N triplets in random order. Each anchor gets its share, from its own choices."""
    is_usable = (similar.counts > 0) & (dissimilar.counts > 0)
    if not is_usable.any():
        return np.empty((0, 3), np.int64)
    shares = shares * is_usable
    edges = np.cumsum(shares if shares.any() else is_usable, dtype=float)

    # Equal strides through the shares give each anchor its due, to within one.
    strides = (rng.permutation(N) + rng.uniform(0.01, 0.99)) * (edges[-1] / N)
    a = np.searchsorted(edges, strides)
    chances = rng.random((N, 2))
    j = similar.places[a, (chances[:, 0] * similar.counts[a]).astype(np.int64)]
    k = dissimilar.places[a, (chances[:, 1] * dissimilar.counts[a]).astype(np.int64)]
    return np.column_stack([anchors[a], j, k])


def _sorted_space(
    X: ArrayLike, y: ArrayLike, M: ArrayLike | None, n_jobs: int | None
) -> tuple[_Array, _Space]:
    """Check a literal function's input; return its rows in order of class, and their space."""
    data = _check_rows(X)
    labels = _check_classes(y, len(data))
    threads = _check_jobs(-1 if n_jobs is None else n_jobs)
    rows = np.argsort(labels, kind="stable")
    sample = _sample_of(rows, labels[rows], rows)
    E = _centred(data[rows])
    if M is not None:
        C, norms = _check_metric(M, "M", E.shape[1])
        return rows, _Space(E @ _factor(C, norms).T, sample, threads)
    if _squared_norms(E).max() < _EXACT_IN_FLOAT32 and not (E % 1).any():
        return rows, _Space(E.astype(np.float32), sample, threads, is_exact=True)  # sorts faster
    return rows, _Space(E, sample, threads)


# ======== 3. Beyond the paper ==============================================================

# ---- The default fit: cycles of block steps
#
# A `_Supervision` holds the labels, and draws samples of the rows with them in mind. A `_Start`
# says where the fit begins, and a `_Metric` holds the scale, R and U of the header.
# `_Learned(origin, metric).raised(t)` keeps the power t of what was learned: with R0 the
# origin's R, its F is R0 (R0^-1 F R0^-1')^t R0'. So t = 0 is the origin, and t = 1 the metric.

# One set of constants serves all data; docs/benchmarks.md says what they were chosen on.
_BLOCK_STRATEGIES = ("nearest", "ranking")
_CYCLES = 5
_STEPS = 2  # on each cycle's triplets
_ALPHA = 0.5
_MEMORY = 0.5  # beyond the usual cycles, each keeps this power of what the earlier ones learned
_COLUMN_LIMIT = 0.6  # times alpha; see `_weigh_columns`
_SAMPLE_ROWS = 1280  # of a large sample
_SAMPLES_WORTH = 2  # where a cycle has several samples, they hold the rows of this many large ones
_MOST_SAMPLES = 64  # of a cycle
_RANKING_ROWS = 4  # of a small sample, for each class


def _fit_by_blocks(
    X: Any, supervision: _Supervision, start: _Start, strength: float | None, plan: _Plan
) -> Any:
    """The default fit: let held-out rows choose the strength, and then learn on all rows."""
    check_plan = plan.for_check()  # also if unused, so that a seed learns the same
    if strength is None:
        strength = _checked_strength(X, supervision, start, check_plan)
    learned = _learn(X, supervision, start, strength, plan)
    return start.result(learned, strength)


def _learn(
    X: Any, supervision: _Supervision, start: _Start, strength: float, plan: _Plan
) -> _Learned:
    """Algorithm 3, with fresh samples and block steps; return the mean of the cycles.

    That is the metric that is least far from them all by (5): its inverse is the mean of
    their inverses. `strength` enters only what a callback sees.
    """
    origin, weighed = _weigh_and_narrow(X, supervision, start, plan)
    metric = weighed
    sum_of_inverses = np.zeros_like(metric.R)
    convergence = None if plan.tol is None else _Convergence(X, supervision, plan.tol, plan)

    for cycle in range(1, plan.max_iter + 1):
        if cycle > _CYCLES:  # so that more cycles average more samples, but move no farther
            metric = _Learned(weighed, metric).raised(_MEMORY)
        if plan.strategy == "ranking":
            samples = _small_samples(supervision, plan.sample_rows, plan.rng)
        else:
            samples = _large_samples(supervision, plan.sample_rows, plan.rng)
        block = _near_triplets(metric, X, samples, plan.n_jobs)
        metric = _block_steps(metric, block, _STEPS, plan.block_alpha)
        sum_of_inverses += metric.inverse()

        if plan.report.is_wanted:
            mean = metric.with_inverse(sum_of_inverses / cycle)
            result = start.result(_Learned(origin, mean), strength)
            if plan.report.stops(cycle, result, _count_missed(block)):
                break
        if convergence and convergence.is_reached(metric.with_inverse(sum_of_inverses / cycle)):
            break
    return _Learned(origin, metric.with_inverse(sum_of_inverses / cycle))


def _block_steps(metric: _Metric, block: _Block, steps: int, alpha: float) -> _Metric:
    for _ in range(steps):
        metric, block = _step(metric, block, alpha)
    return metric


def _step(metric: _Metric, block: _Block, alpha: float) -> tuple[_Metric, _Block]:
    """Step on all the triplets of the block; return the new metric, and the block under it."""
    inside = _lengths(block.E, block.anchors, block.near)
    weights = _weigh_triplets(inside + block.outside, block)
    Sp, Sq = _scatters(block.E, block.anchors, block.near, weights)
    T = _block_step(Sp, Sq, alpha)
    if metric.U is not None:
        T *= _inside_gain(weights, inside, block.outside, alpha)
    return metric._replace(R=metric.R @ T), block._replace(E=block.E @ T.astype(block.E.dtype))


def _weigh_and_narrow(
    X: Any, supervision: _Supervision, start: _Start, plan: _Plan
) -> tuple[_Metric, _Metric]:
    """Weigh the columns, and choose the directions U to learn in, as far as `start` asks.

    Returns the starting metric before and after the weighing, both with that U.
    """
    scale = start.scale
    if start.weighs_columns:
        limit = _COLUMN_LIMIT * plan.block_alpha
        for _ in range(_COLUMN_TESTS):  # at full size in the check too, or faint columns are missed
            samples = _large_samples(supervision, _SAMPLE_ROWS, plan.rng)
            scale = _weigh_columns(X, samples, scale, limit, plan.n_jobs)

    U = None
    if start.rank is not None:
        U = _parting_basis(X, supervision.draw(_SVD_ROWS, plan.rng), scale, start.rank, plan.rng)
    origin = start.metric(U)
    return origin, origin._replace(scale=scale).rescaled_like(origin)


def _large_samples(supervision: _Supervision, size: int, rng: np.random.Generator) -> list[_Sample]:
    """Draw for "nearest": one large sample, or smaller ones if label sets need several."""
    partitions = supervision.partitions(rng)
    size = min(size, _SAMPLES_WORTH * size // len(partitions))
    return [classes.draw(size, rng) for classes in partitions]


def _small_samples(supervision: _Supervision, size: int, rng: np.random.Generator) -> list[_Sample]:
    """Draw for "ranking": many samples of a few rows a class. `size` is that of a large one.

    An anchor's nearest classmates among so few are typical ones. So the same step learns to
    bring its whole class before the other classes.
    """
    partitions = supervision.partitions(rng)
    samples = []
    room = _SAMPLES_WORTH * size
    for number in range(_MOST_SAMPLES):
        classes = partitions[number % len(partitions)]
        small_size = min(_RANKING_ROWS * len(classes.sizes), size)
        samples.append(classes.draw(small_size, rng))
        room -= small_size
        if room <= 0:
            break
    return samples


class _Convergence:
    """Algorithm 3's stopping rule, on the total disorder of one sample."""

    def __init__(self, X: Any, supervision: _Supervision, tol: float, plan: _Plan) -> None:
        self.X = X
        self.sample = supervision.draw(_SAMPLE_ROWS, plan.rng)
        self.tol = tol
        self.plan = plan
        self.taus: list[int] = []

    def is_reached(self, metric: _Metric) -> bool:
        self.taus.append(_disorder(metric.space(self.X, self.sample, self.plan.n_jobs)).sum())
        return _has_converged(self.taus, self.tol, self.plan.max_iter)


# ---- The block step

_MARGIN = 0.3  # rho, in the anchor's own unit of distance
_SOFTNESS = 0.33  # the width over which a triplet fades from violated to met, in the same unit
_LEAST_UNIT = 0.2  # of an anchor, as a share of the mean distance to its dissimilar rows
_DOUBT = 0.003  # an anchor less likely than this to be classed right may have a wrong label
_PULL = 0.06  # the weight of drawing similar rows in, even where the margin is met
_FLOOR = 0.015  # added to every direction's scatter, so that a few anchors make a small step,
_FLOOR_SHARE = 0.08  # and this share of the mean scatter, so that a faint direction does too
_PARTS = 8  # small steps that stand for the exponential
_OUTSIDE_RATE = 4.0  # how fast the part outside U changes its weight


class _Block(NamedTuple):
    """Many triplets: an anchor makes one with each two of its near rows that differ in kind."""

    E: _Array  # its rows, in coordinates where F is I
    anchors: _Array  # (a,) places in E
    near: _Array  # (a, 2, k) places in E: k similar rows, and k dissimilar ones
    found: _Array  # (a, 2, k) False where an anchor has fewer than k
    outside: _Array  # (a, 2, k) the part of each distance that lies outside U
    is_given: bool = False  # by the caller, and not found among neighbours

    def distances(self) -> _Array:
        """Return the distance from each anchor to each of its near rows."""
        return _lengths(self.E, self.anchors, self.near) + self.outside


def _near_triplets(metric: _Metric, X: Any, samples: list[_Sample], n_jobs: int) -> _Block:
    """Find each anchor's near rows within its own sample, and join all the samples in one block."""
    blocks = []
    offset = 0  # of this sample's rows in the joined E
    for sample in samples:
        E, neighbours = _search(metric.space(X, sample, n_jobs))
        outside = np.zeros(neighbours.near.shape)
        if metric.U is not None:
            inside = _lengths(E, neighbours.anchors, neighbours.near)
            outside = np.where(neighbours.found, neighbours.distances - inside, 0).clip(0)
        anchors = offset + neighbours.anchors
        near = offset + neighbours.near
        blocks.append(_Block(E, anchors, near, neighbours.found, outside))
        offset += len(E)
    return _Block(
        np.concatenate([block.E for block in blocks]),
        np.concatenate([block.anchors for block in blocks]),
        np.concatenate([block.near for block in blocks]),
        np.concatenate([block.found for block in blocks]),
        np.concatenate([block.outside for block in blocks]),
    )


def _block_step(Sp: _Array, Sq: _Array, alpha: float) -> _Array:
    """Step on many triplets, in coordinates where M is I. The new M is T T'; return T.

    Summed over the triplets, equation (6) reads ``M^-1 = I + eta (Sp - Sq)``. The rest is not
    in the paper. One eta would be too large for a direction that many triplets share, and too
    small for the others. So each direction is measured against its own scatter in
    ``S = (Sp + Sq) / 2``, which turns Sp - Sq into a G with eigenvalues between -2 and 2. Many
    small steps (6) on G then multiply up to ``M = exp(-2 alpha G)``, which is always definite.
    """
    d = len(Sp)
    Sp = Sp * (np.trace(Sq) / (np.trace(Sp) + _NEGLIGIBLE))  # only the shapes count
    scatter, axes = np.linalg.eigh((Sp + Sq) / 2)
    scatter = scatter.clip(0)  # rounding may have left one below
    scatter += _FLOOR + _FLOOR_SHARE * scatter.mean()

    # G and T are written along the axes of S. The last line turns T back.
    whitening = axes / np.sqrt(scatter)
    G = whitening.T @ (Sp - Sq) @ whitening
    T = np.linalg.matrix_power(np.eye(d) - alpha * G / _PARTS, _PARTS)  # near exp(-alpha G)
    T *= np.sqrt(scatter.sum() / (scatter @ _squared_norms(T)))  # near rows stay as near
    return axes @ T


def _weigh_triplets(D: _Array, block: _Block) -> _Array:
    """Return the size of the loss's slope in each of the distances D.

    Algorithm 1 tests ``q'Mq - p'Mp < rho``. Here that test is soft: near rows vote for an
    anchor's class or against it, and `right` is the share that votes for it. The loss is
    ``-log(right + _DOUBT)``, so an anchor counts for nothing once its margin is met, and
    for little if it is hopeless. A second term, ``-log(all_pro)`` with the fixed weight
    ``_PULL * right``, goes on drawing similar rows in.
    """
    unit = _anchor_units(D, block)
    P = D[:, _SIMILAR] / unit
    Q = D[:, _DISSIMILAR] / unit
    pro = np.exp(-P / _SOFTNESS) * block.found[:, _SIMILAR]
    contra = np.exp((_MARGIN - Q) / _SOFTNESS) * block.found[:, _DISSIMILAR]
    all_pro = _totals(pro) + _NEGLIGIBLE
    all_contra = _totals(contra) + _NEGLIGIBLE
    right = all_pro / (all_pro + all_contra)
    slope = right * (1 - right) / (right + _DOUBT)

    weights = np.empty(D.shape)
    weights[:, _SIMILAR] = (slope + _PULL * right) / unit * (pro / all_pro)
    weights[:, _DISSIMILAR] = slope / unit * (contra / all_contra)
    return weights * (D.shape[2] / _NEIGHBOURS)  # so a given triplet is a ninth of an anchor


def _anchor_units(D: _Array, block: _Block) -> _Array:
    """Return each anchor's unit of distance, as (a, 1).

    It is the mean distance to the nearer kind of rows, so an anchor that lies far from its
    class looks hopeless. A caller's triplet is meant, however far from met it starts. Its
    unit lies between its two distances, which bounds how badly it can miss, unless they are
    wild, as a code such as -9999 makes them.
    """
    means = _totals(D * block.found) / _totals(block.found)
    mean_P = means[:, _SIMILAR]
    mean_Q = means[:, _DISSIMILAR]
    if block.is_given:
        between = (mean_P + mean_Q) / 2 + _NEGLIGIBLE
        return np.minimum(between, _WILD**2 * np.median(between))
    return np.clip(mean_P, _LEAST_UNIT * mean_Q, mean_Q) + _NEGLIGIBLE


def _totals(values: _Array) -> _Array:
    """Sum over each anchor's near rows, and keep that axis. A product is quickest for so few."""
    count = values.shape[-1]
    return (values.reshape(-1, count) @ np.ones(count)).reshape(*values.shape[:-1], 1)


def _count_missed(block: _Block) -> int:
    """Count the triplets that miss their margin."""
    D = block.distances()
    rho = _MARGIN * _anchor_units(D, block)
    P = np.where(block.found[:, _SIMILAR], D[:, _SIMILAR], -np.inf)
    Q = np.where(block.found[:, _DISSIMILAR], D[:, _DISSIMILAR], np.inf)
    return int(np.count_nonzero(Q[:, None, :] < (P + rho)[:, :, None]))


def _inside_gain(weights: _Array, inside: _Array, outside: _Array, alpha: float) -> float:
    """Take the block step for two directions, inside U and outside it; return their ratio in T.

    Each direction has one number for Sp and one for Sq, and so one G. The ratio would be
    ``exp(alpha (G_outside - G_inside))``. But the more the part outside drowns the part inside,
    the less the two G can differ, so their difference is multiplied by those odds. The clip
    bounds the step.
    """
    weighed = weights * np.array([inside, outside])  # (direction, anchor, kind, k)
    Sp = weighed[:, :, _SIMILAR].sum(axis=(1, 2))
    Sq = weighed[:, :, _DISSIMILAR].sum(axis=(1, 2))
    Sq_inside, Sq_outside = Sq
    Sp *= Sq.sum() / (Sp.sum() + _NEGLIGIBLE)
    G_inside, G_outside = (Sp - Sq) / ((Sp + Sq) / 2 + _FLOOR)
    odds = Sq_outside / (Sq_inside + _FLOOR)
    return np.exp(alpha * np.clip(_OUTSIDE_RATE * odds * (G_outside - G_inside), -1, 1))


@_jit
def _lengths(E: _Array, anchors: _Array, near: _Array) -> _Array:
    """Return the squared distance from each anchor to each of its near rows."""
    D = np.empty(near.shape)
    for a in range(len(anchors)):
        i = anchors[a]
        for kind in range(2):
            for nth in range(near.shape[2]):
                j = near[a, kind, nth]
                total = E.dtype.type(0)
                for column in range(E.shape[1]):
                    difference = E[i, column] - E[j, column]
                    total += difference * difference
                D[a, kind, nth] = total
    return D


def _scatters(E: _Array, anchors: _Array, near: _Array, weights: _Array) -> _Array:
    """Return Sp and Sq: the weighted sums of pp' and of qq'."""
    return (E.T @ _sum_differences(E, anchors, near, weights)).astype(float)


@_jit
def _sum_differences(E: _Array, anchors: _Array, near: _Array, weights: _Array) -> _Array:
    """Return for each kind an array that E' turns into ``sum(weight (e_i - e_j)(e_i - e_j)')``."""
    sums = np.zeros((2, len(E), E.shape[1]), E.dtype)
    for a in range(len(anchors)):
        i = anchors[a]
        for kind in range(2):
            for nth in range(near.shape[2]):
                j = near[a, kind, nth]
                weight = E.dtype.type(weights[a, kind, nth])
                for column in range(E.shape[1]):
                    difference = weight * (E[i, column] - E[j, column])
                    sums[kind, i, column] += difference
                    sums[kind, j, column] -= difference
    return sums


# ---- The check: hold rows out, learn, score, choose

_STRENGTHS = (0, 0.4, 0.7, 1, 1.4)
_UNCHECKED_STRENGTH = 0.4  # where too little can be held out
_RESUMED_WEIGHT = 1024  # an `init` counts as this many anchors, or given triplets
_FOLDS = 4
_LARGEST_CARD = 0.4  # if a group is more than this share of the rows, groups are not kept whole
_LEAST_QUERIES = 40  # fewer cannot tell one strength from another
_ONE_FOLD_ROWS = 1024  # with more rows than this, one fold is enough, if it has the queries
_TINY_CLASS = 2  # rows; where most classmates are in classes so small, whole ones are held out
_CHECK_SAMPLE_ROWS = 640  # of a large sample in the check's own fits, which so cost half
_ERRORS_FOR_LESS = 1  # standard errors by which a lower strength must beat the usual one
_ERRORS_FOR_MORE = 2  # the same for a higher one


class _Fold(NamedTuple):
    """One way to hold rows out."""

    is_held_out: _Array  # (n,) True for the rows that are not learned from
    queries: _Array  # held-out rows, which will search
    candidates: _Array  # among these rows


def _checked_strength(X: Any, supervision: _Supervision, start: _Start, plan: _Plan) -> float:
    """Learn without each fold in turn, and see at which strength its rows find their like."""
    classes = supervision.partitions(plan.rng)[0]
    sample = classes.draw(_SAMPLE_ROWS, plan.rng)
    by_class = _are_mostly_tiny(classes.sizes)
    folds = _folds(classes, sample, by_class, plan.rng)
    if _count_queries(folds) < _LEAST_QUERIES:
        part = _UNCHECKED_STRENGTH
        if start.is_resumed:
            part = min(part, len(sample.anchors) / _RESUMED_WEIGHT)
        if plan.verbose:
            print(f"{__name__} check: strength {part:.2g}, too few to hold out", file=sys.stderr)
        return part

    # A vote of several neighbours cannot tell where a row has only one or two classmates.
    loss = _missed_precision if by_class or plan.strategy == "ranking" else _lost_votes
    strengths = [strength for strength in _STRENGTHS if strength <= start.most_strength]
    losses = []
    for fold in folds:
        learned = _learn(X, supervision.without(fold.is_held_out), start, 1, plan)
        metrics = [learned.raised(strength) for strength in strengths]
        losses.append(_score(metrics, X, supervision, fold, loss))

    usual = 0 if start.is_resumed else 1  # or a chain of warm starts would drift by chance
    return _choose(strengths, usual, np.hstack(losses), plan.verbose)


def _are_mostly_tiny(sizes: _Array) -> bool:
    """Tell whether most rows that have a classmate are in tiny classes, as matching pairs are."""
    sizes = sizes[sizes > 1]
    return bool(sizes[sizes <= _TINY_CLASS].sum() > sizes.sum() / 2)


def _folds(
    classes: _Classes, sample: _Sample, by_class: bool, rng: np.random.Generator
) -> list[_Fold]:
    """Deal the sample into folds like cards. A card is a whole class, a whole group, or a row.

    Held-out rows search among the rows that were learned from. If their whole classes are held
    out, they search among each other.
    """
    n = len(classes.labels)
    largest_group = np.unique(sample.groups, return_counts=True)[1].max()
    if by_class:
        card_of_row = classes.labels
    elif classes.groups is not None and largest_group <= _LARGEST_CARD * len(sample.rows):
        card_of_row = classes.groups
    else:
        card_of_row = np.arange(n)
    cards, first_place = np.unique(card_of_row[sample.rows], return_index=True)
    order = rng.permutation(len(cards))
    if not by_class:  # deal class by class, so that each fold gets its share of each
        label_of_card = sample.labels[first_place]
        order = _sorted_by(label_of_card, order)
    deck = cards[order]

    anchor_rows = sample.rows[sample.anchors]
    folds: list[_Fold] = []
    for number in range(_FOLDS):
        if n > _ONE_FOLD_ROWS and _count_queries(folds) >= _LEAST_QUERIES:
            break
        is_held_out = np.isin(card_of_row, deck[number::_FOLDS])
        is_candidate = is_held_out if by_class else ~is_held_out
        queries = anchor_rows[is_held_out[anchor_rows]]
        candidates = sample.rows[is_candidate[sample.rows]]
        if len(queries):
            folds.append(_Fold(is_held_out, queries, candidates))
    return folds


def _count_queries(folds: list[_Fold]) -> int:
    return sum(len(fold.queries) for fold in folds)


def _score(
    metrics: list[_Metric],
    X: Any,
    supervision: _Supervision,
    fold: _Fold,
    loss: Callable[[_Array, _Array], _Array],
) -> _Array:
    """Return the loss of each query under each metric, as (metrics, queries)."""
    is_barred = supervision.same_group(fold.queries, fold.candidates)
    likeness = supervision.likeness(fold.queries, fold.candidates)
    likeness[is_barred] = 0
    losses = []
    for metric in metrics:
        D = metric.distances(X, fold.queries, fold.candidates)
        D[is_barred] = np.inf
        losses.append(loss(D, likeness))
    return np.array(losses)


def _lost_votes(D: _Array, likeness: _Array) -> _Array:
    """Return for each query the squared share of its nearest rows that are unlike it."""
    count = min(_NEIGHBOURS, D.shape[1])
    voters = np.argpartition(D, count - 1, axis=1)[:, :count]
    votes = np.take_along_axis(likeness, voters, axis=1)
    return (1 - votes.mean(axis=1)) ** 2


def _missed_precision(D: _Array, likeness: _Array) -> _Array:
    """Return for each query 1 less the average precision of its whole ranking."""
    hits = np.take_along_axis(likeness, np.argsort(D, axis=1), axis=1)
    precision = hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)
    return 1 - (hits * precision).sum(axis=1) / (hits.sum(axis=1) + _NEGLIGIBLE)


def _choose(strengths: list[float], usual: float, losses: _Array, verbose: bool) -> float:
    """Keep the usual strength unless the queries speak against it; then take the best.

    `losses` is (strengths, queries), and the first strength is 0.
    """
    best = strengths.index(usual)
    gains = losses[best] - losses
    mean_gain = gains.mean(axis=1)
    standard_error = gains.std(axis=1) / np.sqrt(gains.shape[1])
    errors_needed = np.where(np.array(strengths) > usual, _ERRORS_FOR_MORE, _ERRORS_FOR_LESS)
    is_clear = mean_gain > errors_needed * standard_error
    if is_clear.any():
        best = int(np.argmax(np.where(is_clear, mean_gain, 0)))

    if verbose:
        print(
            f"{__name__} check: strength {strengths[best]}, held-out loss "
            f"{losses[best].mean():.4g}, and {losses[0].mean():.4g} with no learning, "
            f"on {losses.shape[1]} rows",
            file=sys.stderr,
        )
    if strengths[best] == 0:
        message = "learning did not help on held-out rows, so the starting metric is returned"
        _warn(f"{message}; pass strength=1 to learn all the same", UserWarning)
    return strengths[best]


# ---- Weighing the columns, the same in both modules

_COLUMN_TESTS = 3  # rounds in which the columns are weighed
_CHANCE = 3.0  # standard errors of evidence that are put down to chance
_EVIDENCE_RATE = 0.08  # each further one changes a column's scale by this share


def _weigh_columns(
    X: _Array, samples: list[_Sample], scale: _Array, limit: float, n_jobs: int
) -> _Array:
    """Return a scale that gives more weight to the columns that clearly part the classes.

    A useful column makes up more of the distance to an anchor's near dissimilar rows than
    of that to its similar ones. A t-test over the anchors tells that from chance. With one
    number a column to learn, it finds a few real columns among many, where a full matrix
    would fit the noise first. The logarithm of a scale changes by at most `limit`.
    """
    gains = []
    for sample in samples:
        E, neighbours = _search(_Space(_standardized(X[sample.rows], scale), sample, n_jobs))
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
    return scale / np.exp(np.clip(_EVIDENCE_RATE * evidence, -limit, limit))


@_jit
def _add_squares(E: _Array, anchors: _Array, near: _Array, sums: _Array) -> None:
    """Add each anchor's squared differences from its near rows to sums[anchor, kind, column]."""
    for a in range(len(anchors)):
        i = anchors[a]
        for kind in range(2):
            for nth in range(near.shape[2]):
                j = near[a, kind, nth]
                for column in range(E.shape[1]):
                    difference = E[i, column] - E[j, column]
                    sums[a, kind, column] += difference * difference


# ---- The directions that wide rows are learned in

_MOST_DIRECTIONS = 384  # that a dense fit learns in
_PARTING = 3.0  # times its mean that a class is moved
_LEADING_PASSES = 2  # of the randomised SVD


def _parting_basis(
    X: Any, sample: _Sample, scale: _Array, rank: int, rng: np.random.Generator
) -> _Array:
    """Return the leading directions of a sample whose classes have been moved apart.

    They favour the directions in which the classes differ. If the rows number no more than
    `rank`, they span all the rows' differences.
    """
    rescaled = _rescaled(X[sample.rows], scale)
    return _truncated_svd(rescaled, rank, partial(_parted, sample.labels), _LEADING_PASSES, rng)


def _parted(labels: _Array, X: _Array) -> _Array:
    """Centre rows that are sorted by class, and move each class farther out along its mean."""
    X = _less_its_mean(X)
    _, starts, sizes = np.unique(labels, return_index=True, return_counts=True)
    means = np.add.reduceat(X, starts) / sizes[:, None]
    return X + _PARTING * np.repeat(means, sizes, axis=0)


# ---- Three kinds of labels

_BINS = (3, 8)  # a cycle cuts the target into between this many classes


class _Supervision:
    """What is known of the rows. Each kind makes classes to learn from, and judges neighbours."""

    def __init__(self, y: Any, groups: _Array | None, rows: _Array | None = None) -> None:
        self.y = y
        self.groups = groups
        self.rows = np.arange(y.shape[0]) if rows is None else rows  # those to learn from

    def partitions(self, rng: np.random.Generator) -> list[_Classes]:
        """Put the rows into classes, for one cycle: in one way, or in several."""
        raise NotImplementedError

    def likeness(self, queries: _Array, candidates: _Array) -> _Array:
        """Tell how right a neighbour each candidate is for each query, from 0 to 1."""
        raise NotImplementedError

    def draw(self, size: int, rng: np.random.Generator) -> _Sample:
        return self.partitions(rng)[0].draw(size, rng)

    def without(self, is_held_out: _Array) -> _Supervision:
        return type(self)(self.y, self.groups, np.flatnonzero(~is_held_out))

    def same_group(self, queries: _Array, candidates: _Array) -> _Array:
        """Tell which candidates are of each query's group. With no groups, a row is its own."""
        if self.groups is None:
            return queries[:, None] == candidates
        return self.groups[queries, None] == self.groups[candidates]


class _ClassLabels(_Supervision):
    """y holds each row's class number."""

    def __init__(self, y: _Array, groups: _Array | None, rows: _Array | None = None) -> None:
        super().__init__(y, groups, rows)
        self.classes = _Classes(y, groups, self.rows)

    def partitions(self, rng: np.random.Generator) -> list[_Classes]:
        return [self.classes]

    def likeness(self, queries: _Array, candidates: _Array) -> _Array:
        return (self.y[queries, None] == self.y[candidates]).astype(float)


class _Target(_Supervision):
    """y holds the level of each row's regression target, between 0 and 1."""

    def partitions(self, rng: np.random.Generator) -> list[_Classes]:
        """Cut the target at new places."""
        bins = self.y * rng.uniform(*_BINS) + rng.random()
        return [_Classes(bins.astype(np.int64), self.groups, self.rows)]

    def likeness(self, queries: _Array, candidates: _Array) -> _Array:
        return 1 - np.abs(self.y[queries, None] - self.y[candidates])


class _LabelSets(_Supervision):
    """y is a sparse (n, labels) matrix of 0 and 1."""

    def partitions(self, rng: np.random.Generator) -> list[_Classes]:
        """Shuffle the labels and cut them into runs; a run's combinations are classes.

        A run ends where it holds one label a row on average. That is a few common labels,
        many rare ones, or all of a one-hot y. A longer run would leave few rows a classmate.
        """
        n, label_count = self.y.shape
        shuffled = self.y.tocsc()[:, rng.permutation(label_count)]
        ones_so_far = np.cumsum(shuffled.sum(axis=0))
        run_of_label = np.maximum(ones_so_far - 1, 0) // n
        partitions = []
        for run in np.unique(run_of_label)[:_MOST_SAMPLES]:
            labels = _combinations(shuffled[:, np.flatnonzero(run_of_label == run)])
            partitions.append(_Classes(labels, self.groups, self.rows))
        return partitions

    def likeness(self, queries: _Array, candidates: _Array) -> _Array:
        """Return the share of two rows' labels that both have; 1 if neither has any."""
        first = self.y[queries]
        second = self.y[candidates]
        both = (first @ second.T).toarray()
        either = first.sum(axis=1)[:, None] + second.sum(axis=1) - both
        return np.where(either > 0, both / np.maximum(either, 1), 1)


def _combinations(Y: Any) -> _Array:
    """Number the different rows of a 0/1 matrix."""
    keys = np.random.default_rng(0).random(Y.shape[1])  # equal sums of these mean equal rows
    return _encode(Y @ keys)[0]


def _levels(target: _Array) -> _Array:
    """Give each target a level between 0 and 1, by its rank among the rows and among the values.

    The second rank gives room to rare values beside one that most rows share, such as 0.
    """
    values, value_of_row, counts = np.unique(target, return_inverse=True, return_counts=True)
    if len(values) < 2:
        raise ValueError(f"y needs at least 2 different values; all are {target[0]}")
    among_rows = (np.cumsum(counts) - counts / 2) / len(target)
    among_values = np.linspace(0, 1, len(values))
    return ((among_rows + among_values) / 2)[value_of_row]


# ---- The start from given pairs, the same in both modules

_LEAST_DIFFERENCE = 0.01  # squared and as a share of the mean, lest one column take all the weight
_SHRINKAGES = np.geomspace(1e-4, 1, 13)  # tried on the similar pairs' scatter
_EUCLIDEAN_SHARE = 0.05  # the weight that every direction keeps, whatever the pairs say
_HALF_POWER_COLUMNS = 60  # more columns fit more noise, so at this many only the root is kept
_MOST_EXCESS = 0.2  # the share of pairs that must be too near before no trust is left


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

    F is the metric on `X / scale` or, if there is a `rank`, along that many directions U.
    """
    rows = _centred(_at_most(X, _SCALE_ROWS, rng)) / scale
    lengths = _squared_norms(rows)
    typical = np.sqrt(np.median(lengths[lengths > 0])) if lengths.any() else 1.0
    rows /= typical
    strangers = np.sqrt(2) * _less_its_mean(rows[_are_tame(rows)])  # differ as random rows do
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
    independent = np.unique(first_entries // 2)
    power = _HALF_POWER_COLUMNS / (_HALF_POWER_COLUMNS + X.shape[1])
    return scale, U, _power(_contrast(P, independent, strangers), power)


def _differences(X: _Array, pairs: _Array) -> _Array:
    return _floats(X[pairs[:, 0]]) - _floats(X[pairs[:, 1]])


def _tame_differences(
    X: _Array, pairs: _Array, scale: _Array, rng: np.random.Generator
) -> tuple[_Array, _Array]:
    """Return some of the pairs that are tame, in random order, and their rescaled differences."""
    pairs = rng.permutation(_at_most(pairs, _SCALE_ROWS, rng))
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
    L = whitening @ directions * np.sqrt(1 - 1 / spread.clip(1))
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
    similar = _at_most(similar, _SCALE_ROWS, rng)
    dissimilar = _at_most(dissimilar, _SCALE_ROWS, rng)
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


# ---- Given triplets

_GIVEN_STEPS = (1, 2, 4, 8, 16)  # among which held-out triplets choose
_MINED_STEPS = (0, 1)  # the same if the dissimilar rows look mined
_MOST_JUDGES = 10_000  # held-out triplets, which then tell a gain of one in a hundred
_ERRORS_FOR_STEPS = 1.5  # standard errors by which more steps must beat fewer


def _fit_given(
    X: _Array,
    triplets: _Array,
    start: _Start,
    strength: float | None,
    steps: int | None,
    plan: _Plan,
) -> _Array:
    """Start from what the triplets' pairs say, and take block steps on all the triplets."""
    similar = triplets[:, :2]
    dissimilar = triplets[:, ::2]
    in_similar, in_dissimilar = _trust_in_pairs(
        X, similar, dissimilar, start.scale, start.R, plan.rng
    )
    if strength is None:
        strength = in_similar

    if start.is_resumed:
        origin = metric = start.metric()
    else:
        scale, U, F = _start_from_pairs(
            X, similar, dissimilar, start.scale, start.weighs_columns, start.rank, plan.rng
        )
        origin = start.metric(U)
        metric = _Metric(scale, _root(F), U).rescaled_like(origin)

    if steps is None:
        steps = _held_out_steps(metric, X, triplets, in_dissimilar < 1, plan)
    block = _given_block(metric, X, triplets)
    for number in range(1, steps + 1):
        missed = _count_missed(block) if plan.report.is_wanted else 0
        metric, block = _step(metric, block, plan.block_alpha)
        if plan.report.is_wanted:
            result = start.result(_Learned(origin, metric), strength)
            if plan.report.stops(number, result, missed):
                break
    return start.result(_Learned(origin, metric), strength)


def _given_block(metric: _Metric, X: _Array, triplets: _Array) -> _Block:
    """Make each triplet an anchor with one row of each kind."""
    rows, places = np.unique(triplets, return_inverse=True)
    places = places.reshape(-1, 3)  # of each triplet's three in `rows`
    anchors = places[:, 0].copy()
    near = places[:, 1:, None].copy()
    rescaled = _rescaled(X[rows], metric.scale)
    Z = _coordinates(rescaled, metric.U)
    outside = np.zeros(near.shape)
    if metric.U is not None:
        outside = (_lengths(rescaled, anchors, near) - _lengths(Z, anchors, near)).clip(0)
    return _Block(Z @ metric.R, anchors, near, np.ones(near.shape, bool), outside, is_given=True)


def _held_out_steps(
    metric: _Metric, X: _Array, triplets: _Array, is_mined: bool, plan: _Plan
) -> int:
    """Step without some rows' triplets; return the fewest steps that serve those about the best.

    Each held-out triplet also judges with the dissimilar row of another. If its own was mined it
    judges only so, as any step away from the metric that did the mining would look good.
    """
    choices = _MINED_STEPS if is_mined else _GIVEN_STEPS
    is_held_out = (plan.rng.random(len(X)) < 1 / _FOLDS)[triplets]
    taught = triplets[~is_held_out[:, 0] & ~is_held_out[:, 1]]
    own = _at_most(triplets[is_held_out[:, 0]], _MOST_JUDGES, plan.rng)
    if min(len(taught), len(own)) < _LEAST_QUERIES:
        return choices[0]
    shuffled = np.column_stack([own[:, :2], plan.rng.permutation(own[:, 2])])
    judges = shuffled if is_mined else np.vstack([own, shuffled])

    block = _given_block(metric, X, taught)
    met = []
    for number in range(choices[-1] + 1):
        if number > 0:
            metric, block = _step(metric, block, plan.block_alpha)
        if number in choices:
            D = _given_block(metric, X, judges).distances()
            met.append(D[:, _SIMILAR, 0] < D[:, _DISSIMILAR, 0])
    best = np.argmax(np.mean(met, axis=1))
    shortfall = met[best] - np.array(met, float)
    standard_error = shortfall.std(axis=1) / np.sqrt(len(judges))
    return choices[np.argmax(shortfall.mean(axis=1) <= _ERRORS_FOR_STEPS * standard_error)]


# ---- Streams

_RESERVOIR = 3072  # earlier rows that a stream remembers
_ROWS_PER_CYCLE = 4096  # a larger chunk gets several cycles
_LEAST_BATCH = 256  # rows; smaller chunks are joined,
_BATCH_DIVISOR = 16  # but only until they hold the rows so far over this


class _StreamTable(NamedTuple):
    """What one cycle of a stream learns from: a batch of new rows, and the reservoir."""

    X: Any
    supervision: _ClassLabels
    scale: _Array | None  # of all the rows so far; None unless the columns are rescaled
    is_whole: bool  # no row of the stream has been forgotten yet


def _fit_stream(
    tables: Iterable[_StreamTable], start: _Start, init: Any, strength: float | None, plan: _Plan
) -> Any:
    """Make a cycle on each table, and return the plain mean of the cycles.

    A mean of inverses would never forget what a few first rows had crushed.
    """
    kept_strength = 1 if strength is None else strength
    origin = start.metric()
    metric = origin
    mean_F = origin.F
    weight = _RESUMED_WEIGHT if start.is_resumed else 1  # of that mean, in anchors

    for cycle, table in enumerate(tables, 1):
        if table.scale is not None:
            scale = table.scale if init is None else _resumed_scale(init, table.scale)[0]
            origin = origin._replace(scale=scale)
            metric = metric._replace(scale=scale)
        if cycle > _CYCLES:
            metric = _Learned(origin, metric).raised(_MEMORY)
        sample = table.supervision.draw(_SAMPLE_ROWS, plan.rng)
        block = _near_triplets(metric, table.X, [sample], plan.n_jobs)
        metric = _block_steps(metric, block, _STEPS, plan.block_alpha)
        weight += len(sample.anchors)
        mean_F = mean_F + (metric.F - mean_F) * len(sample.anchors) / weight

        if plan.report.is_wanted:
            mean = metric._replace(R=_root(mean_F))
            result = start.result(_Learned(origin, mean), kept_strength)
            if plan.report.stops(cycle, result, _count_missed(block)):
                return result

    # A fit to the reservoir says little of a longer stream, whose mean holds far more rows.
    if strength is None and table.is_whole and not start.is_resumed:
        start = start._replace(scale=origin.scale, most_strength=1)
        kept_strength = _checked_strength(table.X, table.supervision, start, plan.for_check())
    mean = metric._replace(R=_root(mean_F))
    return start.result(_Learned(origin, mean), kept_strength)


def _stream_tables(
    chunks: Iterable[tuple[Any, _Array]], rescale: bool, rng: np.random.Generator
) -> Iterator[_StreamTable]:
    """Join each batch to a reservoir of earlier rows, and yield that once for each cycle."""
    reservoir: list[tuple[Any, _Array]] = []
    keys = np.empty(0)  # a random number for each row, which decides whether it stays
    running_scale = _RunningScale()
    rows_seen = 0
    is_learnable = False
    has_warned = False

    for batch_X, batch_y in _batches(chunks):
        X, y = _join([*reservoir, (batch_X, batch_y)])
        labels, names = _encode(y)
        if _are_measurements(labels, names):
            _check_classes(y, len(y))  # refuses them
        if 1 < len(names) < len(y):
            is_learnable = True
        if is_learnable and not has_warned:
            has_warned = _warn_of_odd_labels(names)

        rows_seen += len(batch_y)
        scale = running_scale.add(batch_X, rng) if rescale else None
        table = _StreamTable(X, _ClassLabels(labels, None), scale, is_whole=rows_seen == len(y))
        for _ in range(0, len(batch_y), _ROWS_PER_CYCLE):
            yield table

        keys = np.append(keys, rng.random(len(batch_y)))
        kept = _evenly_by_class(labels, keys, _RESERVOIR)
        reservoir = [(X[kept], y[kept])]
        keys = keys[kept]

    if not is_learnable:
        _check_classes(y, len(y))  # says why


class _RunningScale:
    """The starting scale of all the rows so far, from an even sample and the columns' extremes."""

    def __init__(self) -> None:
        self.keys = np.empty(0)  # the rows with the lowest of these random numbers are the sample
        self.sample: list[_Array] = []
        self.extremes: list[_Array] = []

    def add(self, X: _Array, rng: np.random.Generator) -> _Array:
        """Take in more rows, and return the scale."""
        keys = np.append(self.keys, rng.random(len(X)))
        kept = np.argsort(keys)[:_SCALE_ROWS]
        sample = np.vstack([*self.sample, X])[kept]
        self.keys = keys[kept]
        self.sample = [sample]
        joined = np.vstack([*self.extremes, X])
        self.extremes = [joined.min(axis=0), joined.max(axis=0)]
        return _starting_scale(sample, np.array(self.extremes))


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
    seen = 0
    waiting = 0
    for X, y in chunks:
        pending.append((X.astype(float), y.copy()))  # a producer may reuse its buffer
        waiting += X.shape[0]
        if waiting >= min(seen // _BATCH_DIVISOR, _LEAST_BATCH):
            yield _join(pending)
            seen += waiting
            waiting = 0
            pending = []
    if pending:
        yield _join(pending)


def _join(parts: list[tuple[Any, _Array]]) -> tuple[Any, _Array]:
    """Stack labelled parts; labels of differing kinds keep their own types."""
    labels = [y for _, y in parts]
    if len({y.dtype.kind for y in labels}) > 1:
        labels = [y.astype(object) for y in labels]
    return _stack([X for X, _ in parts]), np.concatenate(labels)


# ======== 4. Plumbing ======================================================================

# The types of this part, and what each promises:
#
#   _Plan        A friendly function's keywords, checked.
#   _Start       Where a fit begins, and the form of its result. Nothing in it depends on labels.
#   _Metric      A definite metric during a fit. Nothing changes one in place.
#   _Learned     A metric with its origin, so that it can be raised to any strength.
#   _Classes     Rows grouped by class. Its samples keep rare classes, and give rows a classmate.
#   _Sample      Row numbers sorted by class. A "place" is a position in it, and not a row of X.
#   _Space       A sample under one metric. It gives distances in pieces, and bounds their error.
#   _Neighbours  Each anchor's nearest rows of both kinds; never its copies or its own group.

# ---- The coordinates that learning runs in

_RIDGE = 1e-9  # added to an F of mean diagonal 1, so that no direction is lost for good
_NUDGE = 1e-12  # the share by which a diagonal is raised, so that a singular F has a root
_LOG_RANGE = (-14, 14)  # of a raised eigenvalue, so that rounding leaves M definite


class _Metric(NamedTuple):
    """A metric while it is learned: ``F = R R'`` on ``X / scale``, or (8) if there is a U."""

    scale: _Array
    R: _Array
    U: _Array | None = None

    @property
    def F(self) -> _Array:
        return self.R @ self.R.T

    def inverse(self) -> _Array:
        """Return the inverse of F, in a way that rounding cannot make indefinite."""
        R_inverse = np.linalg.inv(self.R)
        return R_inverse.T @ R_inverse

    def with_inverse(self, inverse: _Array) -> _Metric:
        """Return the metric whose F has this inverse."""
        return self._replace(R=np.linalg.inv(_root(inverse)).T)

    def rescaled_like(self, origin: _Metric) -> _Metric:
        """Move the columns' weights into F, so that a strength is an exact power. A U bars that."""
        if self.U is not None:
            return self
        return _Metric(origin.scale, self.R * (origin.scale / self.scale)[:, None])

    def space(self, X: Any, sample: _Sample, n_jobs: int) -> _Space:
        """Return a sample of X under this metric."""
        return _space(_rescaled(X[sample.rows], self.scale), self.U, self.R, sample, n_jobs)

    def distances(self, X: Any, queries: _Array, candidates: _Array) -> _Array:
        """Return the distances between two lists of rows, up to one common factor."""
        count = len(queries)
        rescaled = _rescaled(X[np.concatenate([queries, candidates])], self.scale)
        Z = _coordinates(rescaled, self.U)
        E = Z @ self.R
        D = _pairwise(E[:count], E[count:])
        if self.U is not None:
            D += _wide_pairwise(rescaled[:count], rescaled[count:])
            D -= _pairwise(Z[:count], Z[count:])
        return D

    def in_callers_units(self) -> Any:
        """Return M, or a `CompressedMetric` if there is a U."""
        F = _symmetric(self.F)
        if self.U is None:
            return F / F.diagonal().mean() / np.outer(self.scale, self.scale)
        return CompressedMetric(self.U.copy(), F, self.scale.copy())


def _coordinates(rescaled: Any, U: _Array | None) -> _Array:
    """Return Z: the coordinates along U, or all of them if there is no U."""
    return rescaled if U is None else _centred(rescaled @ U)


def _space(rescaled: Any, U: _Array | None, R: _Array, sample: _Sample, n_jobs: int) -> _Space:
    Z = _coordinates(rescaled, U)
    if U is None:
        return _Space(Z @ R, sample, n_jobs)
    return _CompressedSpace(Z @ R, sample, n_jobs, rescaled, Z)


def _space_under(F: _Array, U: _Array | None, X: Any, labels: _Array, n_jobs: int) -> _Space:
    """Return the space of all the rows of an X that is rescaled and sorted by class."""
    rows = np.arange(len(labels))
    return _space(X, U, _root(F), _sample_of(rows, labels, rows), n_jobs)


class _Learned:
    """A learned metric and its origin, both with the same U."""

    def __init__(self, origin: _Metric, metric: _Metric) -> None:
        self.origin = origin
        self.metric = metric

    @cached_property
    def change(self) -> tuple[_Array, _Array]:
        """The axes along which learning only stretched, and the logarithms of the stretches."""
        relative = np.linalg.solve(self.origin.R, self.metric.R)
        values, vectors = np.linalg.eigh(relative @ relative.T)
        return self.origin.R @ vectors, np.log(values.clip(_NEGLIGIBLE))

    def raised(self, strength: float) -> _Metric:
        """Raise the metric to a power, relative to its origin."""
        if strength == 1:
            return self.metric
        axes, logs = self.change
        stretch = np.exp(np.clip(float(strength) * logs, *_LOG_RANGE))
        scale_logs = np.log(self.metric.scale / self.origin.scale)
        scale = self.origin.scale * np.exp(np.clip(float(strength) * scale_logs, *_LOG_RANGE))
        return _Metric(scale, axes * np.sqrt(stretch), self.metric.U)


class _Start(NamedTuple):
    """Where a fit starts, and which form its result takes."""

    scale: _Array
    R: _Array | None = None  # from a caller's `init`; otherwise F starts at I
    U: _Array | None = None  # from a caller's `basis` or `init`
    rank: int | None = None  # of the U that the fit is to find; None if it is to find none
    weighs_columns: bool = False
    is_compressed: bool = False
    # What the check may choose. Compressed, a strength above 1 drowns the part outside U, and
    # the check's few candidates make that look better than it is among all the rows.
    most_strength: float = np.inf

    @property
    def is_resumed(self) -> bool:
        return self.R is not None

    def metric(self, found_U: _Array | None = None) -> _Metric:
        """Return the starting metric, with the U that the fit has found, if any."""
        U = self.U if found_U is None else found_U
        if self.R is not None:
            return _Metric(self.scale, self.R, U)
        size = len(self.scale) if U is None else U.shape[1]
        return _Metric(self.scale, np.eye(size), U)

    def result(self, learned: _Learned, strength: float) -> Any:
        """Return what the caller gets."""
        result = learned.raised(strength).in_callers_units()
        return result if self.is_compressed else np.asarray(result)


def _dense_start(X: _Array, init: Any, standardize: bool, plan: _Plan) -> _Start:
    """Start from `init`, or from the columns' scale."""
    n, d = X.shape
    scale = _scale(X, standardize or init is not None, plan)
    if init is not None:
        C, _ = _check_metric(init, "init", d)
        scale, _ = _resumed_scale(init, scale)
        return _Start(scale, _definite_root(C))
    is_wide = d > min(n, _MOST_DIRECTIONS)
    return _Start(scale, rank=_MOST_DIRECTIONS if is_wide else None, weighs_columns=standardize)


def _compressed_start(d: int, basis: Any, init: Any) -> _Start:
    """Start from a caller's basis, or from an earlier result."""
    U = None if basis is None else _check_basis(basis, "basis", d)
    if init is None:
        return _Start(np.ones(d), U=U, is_compressed=True, most_strength=1)
    if not isinstance(init, CompressedMetric):
        raise TypeError(f"init must be a CompressedMetric here; got {type(init).__name__}")
    init = _check_compressed(init, d)
    if U is not None and (U.shape != init.U.shape or not np.allclose(U, init.U, atol=_SLACK)):
        raise ValueError("basis differs from init.U; pass init alone, which holds its basis")
    return _Start(init.scale, _definite_root(init.F), init.U, is_compressed=True, most_strength=1)


def _scale(X: Any, standardize: bool, plan: _Plan) -> _Array:
    """Return what each column is divided by before learning."""
    if not standardize:
        return np.ones(X.shape[1])
    by_column = _by_sparse_column if sparse.issparse(X) else _by_column
    if plan.strategy in _BLOCK_STRATEGIES:
        return _starting_scale(_at_most(X, _SCALE_ROWS, plan.rng), X, by_column)
    return by_column(_standard_deviation, X)


def _symmetric(A: _Array) -> _Array:
    return (A + A.T) / 2


def _power(F: _Array, exponent: float) -> _Array:
    """Raise F to a power, dropping the negative eigenvalues that rounding may have left."""
    values, vectors = np.linalg.eigh(F)
    return _symmetric((vectors * values.clip(0) ** exponent) @ vectors.T)


def _root(F: _Array) -> _Array:
    """Return R with ``R @ R.T == F``."""
    return np.linalg.cholesky(F + _NUDGE * np.diag(F.diagonal() + _NEGLIGIBLE))


def _definite_root(F: _Array) -> _Array:
    """Return the root of a caller's F, which may be singular, after making it definite."""
    return _root(_power(F, 1) + _RIDGE * np.eye(len(F)))


# ---- The starting scale, the same in both modules

_SCALE_ROWS = 4096  # that the columns' scales are measured on
_SUSPECT_SHARE = 0.05  # of a column's values, the farthest from its median, may be codes
_WILD = 10  # such as -9999, if they lie this many times as far out as the next value
_CONSTANT = 1e-13  # a column that varies by less than this share of its size is constant
_CONSTANT_SCALE = 1e100  # given to such a column: its unit is unknown, so it must not count
_UNSEEN = _CONSTANT_SCALE**-0.5  # of the heaviest column; a lighter one was constant for `init`
_NEGLIGIBLE = 1e-100  # added to a sum that may be zero, before dividing by it
_CENTRE_ROWS = 16  # whose median is taken for the centre

_Spread = Callable[[_Array, int], _Array]  # of (columns, rows) sorted deviations, and the true n


def _by_column(spread_of: _Spread, X: _Array, n: int | None = None) -> _Array:
    """Measure the spread of the columns, a few at a time, from their sorted deviations.

    If there are n rows in all, those that X leaves out hold the median.
    """
    n = len(X) if n is None else n
    scale = np.empty(X.shape[1])
    for piece in _pieces(X.shape[1], _PIECE_ENTRIES // len(X)):
        columns = np.sort(_floats(X.T[piece]))
        medians = columns[:, [len(X) // 2]]
        spread = spread_of(columns - medians, n)
        least_spread = _CONSTANT * np.abs(columns).min(axis=1) + 1 / _MOST_VALUE
        scale[piece] = np.where(spread > least_spread, spread, _CONSTANT_SCALE)
    return scale


def _starting_scale(some: Any, X: Any, by_column: Callable[..., _Array] = _by_column) -> _Array:
    """Return how much two of some rows of X typically differ in each column, if they differ.

    For a continuous column that is its standard deviation. Every 0/1 column gets the same
    scale, however rare its ones, where z-scores would inflate the rare ones.
    """
    scale = by_column(_typical_difference, some)
    looks_constant = scale == _CONSTANT_SCALE  # but the rest of X may hold a rare value
    scale[looks_constant] = by_column(_two_valued_difference, X[:, looks_constant])
    return scale


def _typical_difference(deviations: _Array, n: int) -> _Array:
    """Return the root of each column's variance over the chance that two rows differ in it."""
    is_code = _are_codes(deviations, n)
    spread = _standard_deviation(deviations * ~is_code, n - is_code.sum(axis=1))
    return spread / np.sqrt(_chance_to_differ(deviations, n) + _NEGLIGIBLE)


def _two_valued_difference(deviations: _Array, n: int) -> _Array:
    """Return what `_typical_difference` gives for a column that holds only its two extremes."""
    return np.ptp(deviations, axis=1) / np.sqrt(2)


def _chance_to_differ(deviations: _Array, n: int) -> _Array:
    given = deviations.shape[1]
    is_new_value = np.diff(deviations, prepend=-np.inf) > 0
    smaller_values = np.maximum.accumulate(is_new_value * np.arange(given), axis=1)
    differing_pairs = smaller_values.sum(axis=1)
    differing_pairs += (n - given) * np.count_nonzero(deviations, axis=1)  # with the rows left out
    return 2 * differing_pairs / max(n * (n - 1), 1)


def _are_codes(deviations: _Array, n: int) -> _Array:
    """Mark the values that lie beyond the first wide jump among a column's farthest ones."""
    sizes = np.sort(np.abs(deviations))
    nonzero = np.count_nonzero(deviations, axis=1)
    suspects = np.minimum(np.ceil(_SUSPECT_SHARE * n), nonzero // 2)
    rank_from_top = np.arange(sizes.shape[1] - 1, 0, -1)
    is_suspect = rank_from_top <= suspects[:, None]
    is_jump = sizes[:, 1:] > _WILD * sizes[:, :-1]
    least_code = sizes[:, 1:].min(axis=1, where=is_suspect & is_jump, initial=np.inf)
    return np.abs(deviations) >= least_code[:, None]


def _standard_deviation(deviations: _Array, n: Any) -> _Array:
    return np.sqrt(_squared_norms(deviations) / n - (deviations.sum(axis=1) / n) ** 2)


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


def _centred(X: _Array) -> _Array:
    """Shift X to near the origin, where distances from a product are accurate.

    The shift is a median of a few rows, so outliers do not move it and whole numbers stay whole.
    """
    few = np.sort(X[:: len(X) // _CENTRE_ROWS + 1], axis=0)
    return np.subtract(X, few[len(few) // 2], dtype=float, order="C")


# ---- Neighbours, the same in both modules

_SIMILAR = 0  # the two kinds of neighbour, in the order of a triplet's last two rows
_DISSIMILAR = 1
_NEIGHBOURS = 9  # of each kind
_NEAR_COPY = 0.03  # a classmate within this share of the distance to other classes is a copy
_PIECE_ENTRIES = 2**20  # of a temporary array
_LEAST_PIECE = 32  # anchors
_LEAST_ERROR = {4: 8, 8: 64}  # of a distance, in units of the last digit, by the bytes of a float


class _Space:
    """A sample's rows E, whose Euclidean distances from its anchors come a piece at a time."""

    def __init__(self, E: _Array, sample: _Sample, n_jobs: int, is_exact: bool = False) -> None:
        self.E = E
        self.sample = sample
        self.n_jobs = n_jobs
        self.labels = sample.labels
        self.anchors = sample.anchors
        self.bounds = _bounds(self.labels, self.labels[self.anchors])  # of each one's class
        self.rounding = 0.0 if is_exact else _rounding_of_distances(E.dtype, E.shape[1])

    def in_float32(self) -> _Space:
        return _Space(self.E.astype(np.float32), self.sample, self.n_jobs)

    def anchor_distances(self, piece: slice) -> tuple[_Array, _Array]:
        """Return the distances from a piece of the anchors to all rows, and each anchor's noise.

        A distance below the noise may be only rounding.
        """
        own = self.E[self.anchors[piece]]
        underflow = np.finfo(own.dtype).tiny / np.finfo(own.dtype).eps
        return _pairwise(own, self.E), self.rounding * _squared_norms(own) + underflow

    def map_pieces(self, function: Callable[[_Space, slice], Any]) -> list[Any]:
        """Return ``function(space, piece)`` for each piece of the anchors, on `n_jobs` threads."""
        pieces = _pieces(len(self.anchors), max(_PIECE_ENTRIES // len(self.E), _LEAST_PIECE))
        if self.n_jobs == 1 or len(pieces) == 1:
            return [function(self, piece) for piece in pieces]
        with ThreadPoolExecutor(self.n_jobs) as pool:
            return list(pool.map(partial(function, self), pieces))


def _rounding_of_distances(dtype: np.dtype, columns: Any) -> Any:
    """Bound the error of `_pairwise` for two near rows, as a share of a squared norm.

    It grows with the number of columns, since the errors of equal entries do not cancel.
    """
    return (_LEAST_ERROR[dtype.itemsize] + columns) * float(np.finfo(dtype).eps)


class _Neighbours(NamedTuple):
    """Each anchor's nearest rows: k similar ones and k dissimilar ones, the nearest first."""

    anchors: _Array  # (a,) places in the sample
    near: _Array  # (a, 2, k) places in the sample; the anchor's own where none was found
    distances: _Array  # (a, 2, k); infinite where none was found
    found: _Array  # (a, 2, k)
    copies: int  # how many dissimilar rows were passed over as copies of an anchor


def _search(space: _Space) -> tuple[_Array, _Neighbours]:
    """Return E as it was searched, and the neighbours of the anchors that have both kinds.

    The search runs in float32, unless that takes many different rows for copies, as it does
    in clusters far from the origin.
    """
    searched = space.in_float32()
    neighbours = _neighbours(searched, _NEIGHBOURS, _NEAR_COPY)
    if neighbours.copies > len(neighbours.anchors):
        searched = space
        neighbours = _neighbours(searched, _NEIGHBOURS, _NEAR_COPY)
    anchors, near, D, found, copies = neighbours
    kept = found[:, _SIMILAR, 0] & found[:, _DISSIMILAR, 0]
    return searched.E, _Neighbours(anchors[kept], near[kept], D[kept], found[kept], copies)


def _neighbours(space: _Space, count: int, near_copy: float = 0.0) -> _Neighbours:
    """Find each anchor's nearest rows of both kinds, passing over its group and its copies."""
    near = np.tile(space.anchors[:, None, None], (1, 2, count))
    least = np.full(near.shape, np.inf, space.E.dtype)
    copies = space.map_pieces(partial(_fill_piece, near_copy, near, least))
    return _Neighbours(space.anchors, near, least.astype(float), least < np.inf, sum(copies))


def _fill_piece(near_copy: float, near: _Array, least: _Array, space: _Space, piece: slice) -> int:
    D, noise = space.anchor_distances(piece)
    groups = space.sample.groups
    own_groups = groups[space.anchors[piece]]
    bounds = space.bounds[piece]
    return _fill_nearest(D, noise, near_copy, bounds, groups, own_groups, near[piece], least[piece])


@_jit
def _fill_nearest(
    D: _Array,
    noise: _Array,
    near_copy: float,
    bounds: _Array,
    groups: _Array,
    own_groups: _Array,
    near: _Array,
    least: _Array,
) -> int:
    """Fill `near` and `least` for the anchors whose distances are D; count the copies."""
    copies = 0
    for a in range(len(D)):
        low = bounds[a, 0]  # the anchor's class lies from here
        high = bounds[a, 1]  # to here, and the other classes on either side
        others = near[a, _DISSIMILAR]
        Q = least[a, _DISSIMILAR]
        floor = np.float64(noise[a])
        copies += _insert(D[a], np.int64(0), low, groups, own_groups[a], floor, others, Q)
        copies += _insert(D[a], high, len(groups), groups, own_groups[a], floor, others, Q)

        # A near copy in the anchor's class would meet every margin, and teach nothing.
        total = 0.0
        count = 0
        for distance in Q:
            if distance < np.inf:
                total += distance
                count += 1
        floor += near_copy * total / max(count, 1)
        classmates = near[a, _SIMILAR]
        P = least[a, _SIMILAR]
        _insert(D[a], low, high, groups, own_groups[a], floor, classmates, P)
    return copies


@_jit
def _insert(
    line: _Array,
    start: int,
    stop: int,
    groups: _Array,
    own_group: int,
    floor: float,
    near: _Array,
    least: _Array,
) -> int:
    """Keep the least of ``line[start:stop]`` in `least`, ascending, and their places in `near`.

    The anchor's own group is passed over, and so are copies, up to `floor`. Counts the copies.
    """
    copies = 0
    span = line[start:stop]
    worst = least[-1]
    for j in range(len(span)):
        if span[j] < worst and groups[start + j] != own_group:
            if span[j] <= floor:
                copies += 1
                continue
            place = start + j
            distance = span[j]
            for nth in range(len(least)):  # each keeps the nearer, and hands on the other
                kept_place = near[nth]
                kept_distance = least[nth]
                is_nearer = distance < kept_distance
                near[nth] = place if is_nearer else kept_place
                least[nth] = min(distance, kept_distance)
                place = kept_place if is_nearer else place
                distance = max(distance, kept_distance)
            worst = least[-1]
    return copies


def _pairwise(X: _Array, Y: _Array) -> _Array:
    """Return the squared distances |x|^2 + |y|^2 - 2 x'y, as one product."""
    xx = _squared_norms(X)
    yy = _squared_norms(Y)
    left = np.column_stack([-2 * X, xx, np.ones_like(xx)])
    right = np.column_stack([Y, np.ones_like(yy), yy])
    return left @ right.T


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
        self.X = X
        self.Z = Z

    def in_float32(self) -> _Space:
        E = self.E.astype(np.float32)
        X = self.X.astype(np.float32)
        Z = self.Z.astype(np.float32)
        return _CompressedSpace(E, self.sample, self.n_jobs, X, Z)

    def anchor_distances(self, piece: slice) -> tuple[_Array, _Array]:
        D, noise = super().anchor_distances(piece)
        own = self.X[self.anchors[piece]]
        outside = _wide_pairwise(own, self.X)
        outside -= _pairwise(self.Z[self.anchors[piece]], self.Z)
        D += outside.clip(0)

        columns = np.diff(own.indptr) if sparse.issparse(own) else own.shape[1]
        rounding = _rounding_of_distances(D.dtype, columns + self.Z.shape[1])
        noise += rounding * (own * own).sum(axis=1)
        return D, noise


def _wide_pairwise(X: Any, Y: Any) -> _Array:
    if not sparse.issparse(X):
        return _pairwise(X, Y)
    xx = (X * X).sum(axis=1)
    yy = (Y * Y).sum(axis=1)
    return xx[:, None] + yy - 2 * (X @ Y.T).toarray()


def _rescaled(X: Any, scale: _Array) -> Any:
    """Do as `_standardized`, but leave a sparse X uncentred, and so sparse."""
    if not sparse.issparse(X):
        return _standardized(X, scale)
    Z = X @ _sparse_diagonal(1 / scale)
    return Z / _largest_size(Z)


def _sparse_diagonal(entries: _Array) -> Any:
    return sparse.dia_array((entries, 0), (len(entries), len(entries)))


def _stack(parts: list[Any]) -> Any:
    """Stack rows, sparse if any part is."""
    if any(map(sparse.issparse, parts)):
        return sparse.csr_array(sparse.vstack([sparse.csr_array(part) for part in parts]))
    return np.concatenate(parts)


def _by_sparse_column(spread_of: _Spread, X: Any) -> _Array:
    """Do as `_by_column` on the stored entries, and just so many zeros that 0 stays the median."""
    n, d = X.shape
    packed = X.tocsc()
    counts = np.diff(packed.indptr)
    # Move each column's entries to its top, so that a few dense rows hold them.
    packed.indices[:] = np.arange(packed.nnz) - np.repeat(packed.indptr[:-1], counts)
    heights = np.minimum(2 ** np.ceil(np.log2(2 * counts + 1)), n).astype(int)
    scale = np.empty(d)
    for height in np.unique(heights):
        columns = np.flatnonzero(heights == height)
        scale[columns] = _by_column(spread_of, packed[:, columns][:height].toarray(), n)
    return scale


# ---- Distances for the caller

_Term = tuple[int, Any]  # a sign and a (d, k) matrix; it adds sign * |z @ matrix|^2 to a distance


def _terms(M: Any, d: int) -> list[_Term]:
    """Write a caller's metric as a sum of terms: one for a matrix, and three for equation (8)."""
    if not isinstance(M, CompressedMetric):
        C, norms = _check_metric(M, "M", d)
        return [(1, _factor(C, norms).T)]
    U, F, scale = _check_compressed(M, d)
    rescale = _sparse_diagonal(1 / scale)
    return [(1, rescale), (1, rescale @ U @ _power(F, 0.5)), (-1, rescale @ U)]


def _accurate_distances(both: Any, n: int, terms: list[_Term]) -> _Array:
    """Return the distances from the first n rows of `both` to the others."""
    m = both.shape[0] - n
    D = np.zeros((n, m))
    norms = np.zeros(n)
    pieces = _pieces(n, _PIECE_ENTRIES // m)
    for sign, matrix in terms:
        E = (both if sparse.issparse(both) else _centred(both)) @ matrix
        queries = E[:n]
        candidates = E[n:]
        norms += (queries * queries).sum(axis=1)
        for piece in pieces:
            D[piece] += sign * _wide_pairwise(queries[piece], candidates)

    # A distance far below the rows' norms is mostly rounding. Take it anew, from the difference.
    pairs_at_a_time = _PIECE_ENTRIES * both.shape[0] // (both.size + 1)
    for piece in pieces:
        doubtful = np.flatnonzero(D[piece] <= _SLACK * norms[piece, None])
        for some in _pieces(len(doubtful), pairs_at_a_time):
            i = piece.start + doubtful[some] // m
            j = doubtful[some] % m
            differences = both[i] - both[n + j]
            parts = [sign * ((differences @ matrix) ** 2).sum(axis=1) for sign, matrix in terms]
            D[i, j] = np.sum(parts, axis=0).clip(0)
    return D


# ---- Sampling, the same in both modules

_EVEN_SHARE = 0.25  # of a sample's room goes to all classes alike, so that a rare one stays
_LEAST_QUOTA = 4  # a class comes with this many rows or not at all, so that rows keep a classmate
_PERCENTILE_ROWS = 1000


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


def _with_a_classmate(labels: _Array) -> _Array:
    return np.flatnonzero(np.bincount(labels)[labels] > 1)


def _bounds(ordered: _Array, values: _Array) -> _Array:
    """Return where each of some whole values starts and stops in a sorted array."""
    return np.searchsorted(ordered, np.column_stack([values, values + 1]))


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


# ---- Small helpers, the same in both modules


def _pieces(n: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(start, start + size) for start in range(0, n, size)]


def _floats(X: Any) -> _Array:
    """Return checked rows as C-ordered float64, which may be the caller's own array."""
    return np.ascontiguousarray(X, dtype=float)


def _at_most(X: Any, count: int, rng: np.random.Generator) -> Any:
    """Return X, or `count` of its rows at random if it has more."""
    n = X.shape[0]
    return X if n <= count else X[rng.choice(n, count, replace=False)]


def _is_definite(A: _Array) -> bool:
    try:
        return bool(np.linalg.cholesky(A).diagonal().min() > 0)
    except np.linalg.LinAlgError:
        return False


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


def _warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called this module."""
    frame = sys._getframe()
    level = 1
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


# ---- Input checks, the same in both modules

_MOST_VALUE = 1e140  # sums of squares stay finite below this
_NOT_FINITE = f", but must be finite (no NaN, no infinity, below {_MOST_VALUE:g})"
_MOST_COLUMNS = 12_000
_PEAK_MATRICES = 12  # d x d, of a fit in all directions
_MOST_FRACTIONAL_CLASSES = 10  # more than this look like measurements
_LABEL_SETS = (
    "For several labels a row, give ldmlt.fit (in ldmlt.py) an (n, labels) matrix of 0 and 1, "
    "as scikit-learn's MultiLabelBinarizer makes of lists of tags"
)
_FROM_OTHER_GROUPS = "but a row's similar neighbours must come from other groups"
_SLACK = 1e-6  # the error allowed in a caller's matrix, which may have passed through float32
_ROUNDING_ROW = 1e-11  # a row of M this much smaller than the largest may be only rounding


def _refuse_sparse(X: Any) -> None:
    """Tell a caller who has triplets or pairs what to do with sparse rows."""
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
        if ndim == 2:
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
            message += f". {_LABEL_SETS}"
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


def _check_groups(groups: Any, n: int, strategy: str) -> _Array | None:
    """Return group codes, if there are groups."""
    if groups is None:
        return None
    if strategy not in ("nearest", "ranking"):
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
        _check_choice(strategy, "strategy", *_BLOCK_STRATEGIES, "dynamic", "static", "random")
        if max_iter is None:
            max_iter = _CYCLES if strategy in _BLOCK_STRATEGIES else _PAPER_CYCLES
        self.strategy = strategy
        self.alpha = None if alpha is None else _check_number(alpha, "alpha", 0, 1)
        self.block_alpha = self.alpha or _ALPHA  # Algorithm 3's default depends on the data
        self.max_iter = _check_count(max_iter, "max_iter")
        self.tol = _check_optional(tol, "tol")
        self.n_jobs = _check_jobs(n_jobs)
        self.rng = _check_seed(random_state)
        self.report = _Reporter(verbose, callback)
        self.verbose = verbose  # for the check's own line, also where its cycles are unreported
        self.sample_rows = _SAMPLE_ROWS  # of a large sample

    def for_check(self) -> _Plan:
        """Return the plan for the check, whose fits are short and unreported, on its own seed."""
        seed = int(self.rng.integers(2**63))
        cycles = min(self.max_iter, _CYCLES)
        plan = _Plan(self.strategy, self.alpha, cycles, None, self.n_jobs, seed)
        plan.verbose = self.verbose
        plan.sample_rows = _CHECK_SAMPLE_ROWS
        return plan


def _check_supervision(y: Any, groups: Any, n: int, strategy: str) -> _Supervision:
    """Read y as class labels or, if it has several columns, as label sets."""
    codes = _check_groups(groups, n, strategy)
    shape = getattr(y, "shape", None) or np.asarray(y, dtype=object).shape
    if len(shape) != 2 or shape[1] < 2:
        labels = _check_classes(y.toarray() if sparse.issparse(y) else y, n)
        _check_spread(labels, codes)
        return _ClassLabels(labels, codes)

    allowed = "'nearest' or 'ranking' for label sets"
    _require(strategy in _BLOCK_STRATEGIES, "strategy", allowed, strategy)
    Y = _check_label_sets(y, n)
    if codes is not None:
        rows, columns = Y.nonzero()
        _check_spread(columns, codes[rows])
    return _LabelSets(Y, codes)


def _check_label_sets(y: Any, n: int) -> Any:
    """Return a sparse matrix of 0 and 1."""
    try:
        Y = sparse.csr_array(_check_wide_rows(y, "y").astype(float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error}. {_LABEL_SETS}") from None
    if Y.shape[0] != n or not np.isin(Y.data, (0, 1)).all():
        extremes = np.unique(Y.data)[[0, -1]] if Y.nnz else 0
        seen = f"shape {Y.shape} and values such as {extremes}"
        raise ValueError(f"y must have {n} rows of 0 and 1; got {seen}. {_LABEL_SETS}")
    if not any(1 < count < n for count in Y.sum(axis=0)):
        raise ValueError("y needs a label that two or more rows have, but not all")
    return Y


def _check_between(M: Any, name: str, d: int) -> _Array:
    """Return a symmetric copy of a metric that lies strictly between 0 and I."""
    _check_metric(M, name, d)
    matrix = _symmetric(_floats(M))
    if not _is_between(matrix, 1.0):
        seen = f"its eigenvalues span {np.linalg.eigvalsh(matrix)[[0, -1]]}"
        raise ValueError(f"{name} must lie strictly between 0 and I, as 0.5 * I does; {seen}")
    return matrix


def _check_wide_rows(X: Any, name: str = "X", least: int = 1) -> Any:
    """Return a dense table of samples, or a sparse one as a float CSR array of our own."""
    columns = _names(X)
    is_sparse_dataframe = hasattr(getattr(X, "sparse", None), "to_coo")
    if is_sparse_dataframe and all(dtype.fill_value == 0 for dtype in X.dtypes):
        X = X.sparse.to_coo()
    if not sparse.issparse(X):
        return _check_rows(X, name, least)
    _require(X.ndim == 2 and X.shape[0] >= least and X.shape[1], name, "2-D and not empty", X.shape)
    if X.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers; got {X.dtype}")

    data = sparse.csr_array(X.astype(float), copy=True)
    data.sum_duplicates()
    is_finite = np.abs(data.data) < _MOST_VALUE
    if not is_finite.all():
        entry = is_finite.argmin()
        row = np.searchsorted(data.indptr, entry, side="right") - 1
        seen = _cell(name, [row, data.indices[entry]], data.data[entry], columns)
        raise ValueError(seen + _NOT_FINITE)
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
    wanted = "(X, y) pairs" if labelled else "2-D arrays"
    if not isinstance(chunks, Iterable) or getattr(chunks, "ndim", None) == 2:
        seen = f"got {type(chunks).__name__} (put a single chunk in a list)"
        raise TypeError(f"chunks must be an iterable of {wanted}; {seen}")
    check = _check_wide_rows if allow_sparse else _check_table
    names: list[Any] = []  # of the columns, from the first chunk that has any
    d = None
    for number, chunk in enumerate(chunks):
        if labelled and not (isinstance(chunk, tuple | list) and len(chunk) == 2):
            raise TypeError(f"chunks must yield {wanted}; chunk {number} is {type(chunk).__name__}")
        table = chunk[0] if labelled else chunk
        try:
            X = check(table, least=0)
            y = _check_labels(chunk[1], X.shape[0]) if labelled else np.empty(0)
            if d is not None and X.shape[1] != d:
                raise ValueError(f"X has {X.shape[1]} columns, but an earlier chunk has {d}")
            _check_names(**{"an earlier chunk": names, "X": _names(table)})
        except (TypeError, ValueError) as error:
            raise type(error)(f"chunk {number}: {error}") from None
        if X.shape[0]:
            names = names or _names(table)
            d = X.shape[1]
            yield X, y
    if d is None:
        raise ValueError("chunks is empty: it gave no rows (a generator can be read only once)")
