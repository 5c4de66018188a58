"""LDMLT: learn a Mahalanobis metric from triplets with the LogDet divergence.

    J. Mei, M. Liu, H. R. Karimi and H. Gao, "LogDet Divergence-Based Metric
    Learning With Triplet Constraints and Its Applications", IEEE Transactions
    on Image Processing 23(11), 2014.

Version 0.8.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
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
    (3)  M_new = argmin div(M, M_t) + eta loss(M)      lower the loss, but stay near M_t
    (4)  div(M, M_t) = phi(M) - phi(M_t) - tr(grad phi(M_t)' (M - M_t))
    (5)  div(M, M_t) = tr(M M_t^-1) - log det(M M_t^-1) - d     (4) with phi = -log det
    (6)  M_new^-1 = M_t^-1 + eta (pp' - qq')           solves (3) for a violated triplet
    (7)  gamma = M - eta Mpp'M / (1 + eta p'Mp)        the same with no inverse: `_equation_7`
         M_new = gamma + eta gamma qq'gamma / (1 - eta q'gamma q)
    (8)  M = I + U (F - I) U'                          `CompressedMetric`
    (9)  equation (7) for F                            `_algorithm_2`

The file has four parts. ``fit(X, y, **PAPER)`` runs part 2. The default `fit` does not: it is
`_fit_by_blocks`, at the top of part 3.

    1. The public functions.
    2. The paper: Algorithms 1, 2 and 3, on plain arrays. It needs only what stands above part 1.
    3. Beyond the paper: the block step, which starts from (6) and takes many triplets at once;
       a fit's length, check and start; other kinds of labels; given triplets; streams.
    4. Plumbing: scales, samples, neighbours and input checks.

A section marked "both modules" stands word for word in smml.py too.

Symbols
    X      (n, d) one sample a row      M      (d, d) the metric, L'L in `components`
    rho    the margin                   alpha  the learning rate, in (0, 1)
    eta    the size of one step         B      (I - M)^-1 M, which sets eta
    U      (d, l) orthonormal basis     Z      X rescaled
    Y      Z where the start is I       F      the metric on Y, or along U
    R      a root: a metric is R R'     E      rows in which the metric so far is Euclidean
    D      squared distances            P, Q   those to similar and to dissimilar rows
    Theta  (n,) each row's disorder     tau    its sum
    N      triplets in a cycle          y      class labels, in place of the paper's matrix S
    Sp, Sq sums of pp' and of qq'       T      the root of what block steps make of I

    `rows` are row numbers, and `scale` is what the columns of X are divided by. A `block`
    is many triplets, and a `piece` is a slice that bounds the time or memory of one call.

Departures from the paper
    1. The paper starts at M = I, where eta divides by zero. `update` asks for 0 < M < I.
       `_algorithm_3` starts as if from c I with a tiny c, where B = (I - M)^-1 M equals M. That
       c cancels from (7), and from the margin test if rho shrinks alike, so it is left out.
    2. B is carried along by equation (7), so no step inverts a matrix.
    3. A step is skipped if rounding could then break Theorem 1. If rounding breaks it all the
       same, `update` warns and returns its start.
    4. `fit_compressed` takes U from a centred, randomised SVD of a sample of the rows.
    5. Algorithm 3's caller stops it: after `max_iter` cycles or, with a `tol`, once tau converges.
    6. A triplet's rows are drawn among the 5 farthest classmates and the 4 nearest others.
    7. `PAPER` starts from z-scores, and takes rho's percentiles from at most 1,000 rows.
    8. The strategies "nearest", the default, and "ranking" are part 3, not the paper.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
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
_Rng = np.random.Generator
_Seed = int | _Rng | None
_Callback = Callable[["_Progress"], object] | None
_Cycles = Iterator[tuple[Any, int]]  # after each cycle: the metric, and its number of updates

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
        U, F, scale = map(np.asarray, self)
        M = _symmetric(U @ (F - np.eye(len(F))) @ U.T)
        M[np.diag_indices_from(M)] += 1
        M /= np.outer(scale, scale)
        return np.asarray(M, dtype)


class _Progress(NamedTuple):
    """What a callback receives after each cycle."""

    iteration: int  # counted from 1
    metric: Any  # what the function would return if it stopped now
    updates: int  # triplets, or in a block step anchors, that missed their margin in this cycle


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
    y: Any,
    *,
    groups: ArrayLike | None = None,
    strength: float | None = None,
    strategy: str = "nearest",
    alpha: float | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    init: ArrayLike | None = None,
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
    y : (n,) array_like, or (n, labels) matrix
        Class labels of any type, or 0 and 1 where a row may have several labels.
    groups : (n,) array_like, optional
        The subject, track or document that each row came from. Rows of one group are not
        each other's neighbours, so the metric serves new groups.
    strength : float, optional
        The power to which all that was learned is raised, relative to the start: 0 is the start,
        and 1 the metric as learned. That is the default with the paper's strategies. "nearest" and
        "ranking" by default keep the columns' weights whole, and choose a power for the rest: on
        a large table by how well the cycles agree, and otherwise on held-out rows. A UserWarning
        says if little or nothing is kept. At any size, an `init` stays unless held-out rows
        gain. If the rows are too few to hold any out, the power is 0.4, or less with an `init`.
    strategy : {"nearest", "ranking", "dynamic", "static", "random"}
        How each cycle gets its triplets. "nearest" makes a row's few nearest rows right, for
        a neighbour vote. "ranking" puts its whole class before the others, for search,
        clustering and plots. Both step on many triplets at once, from samples of the rows.
        The others use every row. "dynamic" is Algorithm 3, "random" ignores distances as table II
        does, and "static" picks the triplets of "dynamic" only once, as earlier work did.
    alpha : float in (0, 1), optional
        The learning rate: 0.5 with "nearest" and "ranking", whose steps are few, and
        otherwise 2 / (5 n).
    max_iter : int, optional
        The paper's strategies make this many cycles, 10 by default. For "nearest" and "ranking"
        it is an upper limit, 32 by default: they end sooner once their cycles stop agreeing, or
        if the rows are too few to bear more. The check's own cycles are not counted.
    tol : float, optional
        Stop sooner, once a cycle changes the total disorder by at most this share.
    init : (d, d) array_like, optional
        A metric to start from, in the units of X. It replaces `standardize`.
    standardize : bool, optional
        By default the fit starts from the columns rescaled, as they are, or whitened, whichever
        gives clearly the best neighbours. It also weighs each column by how clearly it parts the
        classes. True never starts from the columns as they are, so the result is exactly free of
        their units. False starts from the Euclidean distance, and weighs nothing. The paper's
        strategies start from z-scores unless it is False.
    n_jobs : int, optional
        Threads for the neighbour search; -1 is every core. It never changes the result.
    random_state : int, numpy.random.Generator or None
        The seed; None takes a fresh one.
    verbose : bool
        Write to stderr the start that was chosen, a line a cycle, and the power that is kept.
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
    _refuse_sparse(X, "X", _FOR_SPARSE_CLASSES)
    data = _check_table(X)
    options = _check_options(
        strategy, strength, alpha, max_iter, tol, n_jobs, random_state, verbose, callback
    )
    labels = _check_y(y, groups, len(data), strategy)
    start = _dense_start(data, init, standardize, options)
    return _fit(data, labels, start, options)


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
    standardize: bool | None = None,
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
    _refuse_sparse(X, "X", ", or its TruncatedSVD if it is wide")
    data = _check_table(X)
    options = _check_options(
        "nearest", strength, alpha, max_iter, tol, n_jobs, random_state, verbose, callback
    )
    labels = _check_target(y, groups, len(data))
    start = _dense_start(data, init, standardize, options)
    return _fit(data, labels, start, options)


def fit_triplets(
    X: ArrayLike,
    triplets: ArrayLike,
    *,
    strength: float | None = None,
    alpha: float | None = None,
    max_iter: int | None = None,
    init: ArrayLike | None = None,
    standardize: bool | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> _Array:
    """Learn a metric from judgements of the kind "a is more like b than like c".

    `triplets` is (m, 3), and holds row indices of X: the anchor, the similar row, the
    dissimilar row. Where one question has several answers, that of the majority counts, once.

    The fit starts from a closed form, which `init` replaces, and takes `max_iter` block steps. By
    default that number grows with the similar pairs for each column, up to 12.

    Triplets that look mined for being hard get one step. If their similar pairs join up into
    classes, all the triplets are drawn anew from those, as `verbose` says; `update` takes yours
    exactly as given. If even the learned metric leaves their similar rows no nearer than random
    ones, they may be swapped: the start is returned with a UserWarning, unless you pass a
    `strength`. The rest is as in `fit`.
    """
    _refuse_sparse(X, "X", _FOR_SPARSE_JUDGEMENTS)
    data = _check_table(X)
    given = _check_indices(triplets, "triplets", 3, len(data))
    _require(len(given), "triplets", "some judgements to learn from", "no rows")
    options = _check_options(
        "nearest", strength, alpha, max_iter, None, 1, random_state, verbose, callback
    )
    start = _dense_start(data, init, standardize, options)
    return _fit_given(data, given, start, options)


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
    "nearest" and "ranking" weigh the columns of either kind of X, unless you pass a `basis`, an
    `init` or ``standardize=False``. The result's `scale` holds those weights. The rest is as in
    `fit`.
    """
    data = _check_wide_rows(X)
    n, d = data.shape
    options = _check_options(
        strategy, strength, alpha, max_iter, tol, n_jobs, random_state, verbose, callback
    )
    labels = _check_y(y, groups, n, strategy)
    if basis is not None or init is not None:
        start = _compressed_start(data, basis, init, options)
    elif sparse.issparse(data):
        scale = _sparse_scale(data, options) if standardize else np.ones(d)
        start = _Start(scale, weighs_columns=standardize is None or bool(standardize))
    else:
        start = _standardized(_rescaled_start(data, options), standardize)
    if start.U is None:
        start = start._replace(rank=_check_count(rank, "rank"), is_compressed=True)
    return _fit(data, labels, start, options)


def fit_stream(
    chunks: Iterable[tuple[Any, ArrayLike]],
    *,
    strength: float | None = None,
    basis: ArrayLike | None = None,
    alpha: float | None = None,
    init: ArrayLike | CompressedMetric | None = None,
    standardize: bool | None = None,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> Any:
    """Learn a metric in one pass over ``(X, y)`` chunks, in bounded memory.

    The chunks fill a pool of rows that the classes share evenly, and `fit` learns from that. So
    their order and size do not matter, and a chunk may hold a single class.

    Returns M, or a `CompressedMetric` if there is a `basis` (see `fit_compressed`) or
    `init` is one; the chunks may then be sparse.

    As rows arrive, `callback` is shown a short fit to the pool so far. That costs time, so small
    chunks share one. It then follows each cycle of the final fit. The rest is as in `fit`.
    """
    options = _check_options(
        "nearest", strength, alpha, None, None, n_jobs, random_state, verbose, callback
    )
    is_compressed = basis is not None or isinstance(init, CompressedMetric)

    def fit_pool(X: Any, classes: _Array, extremes: _Array, options: _Options) -> Any:
        if is_compressed:
            start = _compressed_start(X, basis, init, options)
        else:  # a column that is constant in the pool may have varied in other rows
            start = _dense_start(np.vstack([X, extremes]), init, standardize, options)
        return _fit(X, _Labels(classes, _cut_classes, np.arange(len(classes))), start, options)

    check = _check_wide_rows if is_compressed else _check_table
    return _fit_stream(_check_chunks(chunks, check, is_labelled=True), fit_pool, options)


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


def transform(X: Any, M: ArrayLike | CompressedMetric, *, reduced: bool = False) -> _Array:
    """Map rows to where Euclidean distance is the distance under M: equation (2).

    For a matrix this is ``X @ components(M).T``. A `CompressedMetric` costs O(n d l)
    and gives d columns. With ``reduced=True`` it gives only the l learned ones, which
    leave out the distance outside U; X may then be sparse.
    """
    data = _check_wide_rows(X) if reduced else _check_rows(X)
    if not isinstance(M, CompressedMetric):
        _require(not reduced, "reduced", "False, unless M is a CompressedMetric", reduced)
        _check_names(M=M, X=X)
        return data @ _components(M, data.shape[1]).T

    U, F, scale = _check_compressed(M, data.shape[1])
    Y = data @ (U / scale[:, None])  # (n, l)
    E = Y @ _power(F, 0.5)
    return E if reduced else data / scale + (E - Y) @ U.T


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
    _check_names(M=M, X=X, Y=Y)

    both = _stack([queries, candidates]).astype(float, copy=False)
    D = _accurate_distances(both, n, _terms(M, d))
    is_same_table = queries.shape == candidates.shape and (both[:n] != both[n:]).sum() == 0
    if is_same_table:  # rounding must not break the symmetry
        for row in range(n):
            D[row:, row] = D[row, row:]
    return D


# ---- The literal ones: each checks its input, and calls part 2


def update(M: ArrayLike, X: ArrayLike, triplets: ArrayLike, *, rho: float, alpha: float) -> _Array:
    """Make one pass of Algorithm 1 over the triplets, in order, and return the new M.

    M must lie strictly between 0 and I, and so does the result (Theorem 1). A triplet
    is applied if ``q'Mq - p'Mp < rho``. It is skipped if q is zero, or if the step would
    bring M within about 1e-10 of I or make it nearly singular. If rounding spoils the result all
    the same, the start is returned with a RuntimeWarning.
    """
    data = _floats(_check_table(X))
    given = _check_indices(triplets, "triplets", 3, len(data))
    start = _check_between(M, "M", data.shape[1])
    rho = _check_number(rho, "rho")
    return _one_pass(start, data, given, rho, _check_number(alpha, "alpha", 0, 1))


def update_compressed(
    F: ArrayLike, U: ArrayLike, X: Any, triplets: ArrayLike, *, rho: float, alpha: float
) -> _Array:
    """Make one pass of Algorithm 2 for ``M = I + U (F - I) U'``, and return the new F.

    F must lie strictly between 0 and I. X may be sparse.
    """
    data = _check_wide_rows(X).astype(float, copy=False)
    basis = _check_basis(U, "U", data.shape[1])
    given = _check_indices(triplets, "triplets", 3, data.shape[0])
    start = _check_between(F, "F", basis.shape[1])
    rho = _check_number(rho, "rho")
    return _algorithm_2(start, basis, data, given, rho, _check_number(alpha, "alpha", 0, 1))


def incremental_svd(chunks: Iterable[Any], rank: int) -> _Array:
    """Find the leading right singular vectors of chunks of rows seen once (section III-D).

    The chunks may be dense or sparse, and as small as one row. They are not centred.
    Returns U, (d, rank) and orthonormal; `rank` is lowered to what the data have.
    """
    batches = _batches(_check_chunks(chunks, _check_wide_rows, is_labelled=False))
    return _incremental_svd((X for X, _ in batches), _check_count(rank, "rank"))


def disorder(
    X: ArrayLike, y: ArrayLike, M: ArrayLike | None = None, *, n_jobs: int | None = None
) -> _Array:
    """Count each row's disorder, Theta_i, under M or the Euclidean distance.

    That is the number of pairs (j in the row's class, k outside it) with k strictly
    nearer than j. Distances that agree to rounding are a tie, and a tie is no disorder.
    Returns (n,) int64. The time is quadratic in n, and shared among every core unless
    `n_jobs` says otherwise; the memory is linear.
    """
    classes, D = _classes_and_distances(X, y, M)
    return _for_each_row(
        _disorder_of_row, D, classes, _check_jobs(-1 if n_jobs is None else n_jobs)
    )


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
    threads = _check_jobs(-1 if n_jobs is None else n_jobs)
    classes, D = _classes_and_distances(X, y, M)
    N = _TRIPLETS_PER_ROW * len(classes) if n_triplets is None else n_triplets
    _check_count(N, "n_triplets")
    if strategy == "random":
        return _random_triplets(classes, N, rng)
    if strategy == "nearest":
        return _nearest_triplets(D, classes, N, rng, threads)
    Theta, boundary = _disorder_and_boundary(D, classes, threads)
    return _draw_triplets(Theta, boundary, N, rng)


# ======== 2. The paper =====================================================================

# ---- Algorithm 1 (sections III-B and III-C)

_MOST_TRACE = 1e10  # of B; M is then about 1e-10 from I
_MOST_CONDITION = 1e11  # of B, as `_is_safe` estimates it; five of sixteen digits are then left


@_jit
def _algorithm_1(
    M: _Array,
    B: _Array,
    inverse: _Array,
    X: _Array,
    triplets: _Array,
    rho: _Array,
    alpha: float,
    B_is_M: bool,
) -> int:
    """Algorithm 1, in place. Returns the number of updates.

    Eta needs ``B = (I - M)^-1 M``. As ``B^-1 = M^-1 - I``, equation (6) moves B just as it does
    M, and so does equation (7). In Algorithm 3 the two are one array (departure 1). `inverse`
    is the diagonal of M^-1. Each triplet has its own margin rho, as Algorithm 2 needs.
    """
    updates = 0
    for t in range(len(triplets)):
        i, j, k = triplets[t]
        p = X[i] - X[j]
        q = X[i] - X[k]
        Mp, Mq = _multiply(M, p, q)
        if _dot(q, Mq) - _dot(p, Mp) >= rho[t]:
            continue

        Bp, Bq = (Mp, Mq) if B_is_M else _multiply(B, p, q)
        eta = alpha / _dot(q, Bq)  # q'Bq is the paper's tr(B qq')
        u, v = _equation_7(eta, p, q, Bp, Bq)
        change = eta * (p * p - q * q)  # the diagonal of equation (6)
        if _is_safe(B, u, v, inverse, inverse + change):
            _take_step(B, u, v)
            if not B_is_M:
                _take_step(M, *_equation_7(eta, p, q, Mp, Mq))
            inverse += change
            updates += 1
    return updates


@_jit
def _equation_7(eta: float, p: _Array, q: _Array, Mp: _Array, Mq: _Array) -> tuple[_Array, _Array]:
    """Return u and v, such that ``gamma = M - uu'`` and ``M_new = gamma + vv'``."""
    u = Mp * np.sqrt(eta / (1 + eta * _dot(p, Mp)))
    gamma_q = Mq - u * _dot(u, q)
    v = gamma_q * np.sqrt(eta / (1 - eta * _dot(q, gamma_q)))  # real, by Lemma 2
    return u, v


@_jit
def _take_step(M: _Array, u: _Array, v: _Array) -> None:
    """Turn M into ``M - uu' + vv'``."""
    for a in range(len(M)):
        u_a = u[a]
        v_a = v[a]
        for b in range(len(M)):
            M[a, b] += v_a * v[b] - u_a * u[b]


@_jit
def _multiply(M: _Array, p: _Array, q: _Array) -> tuple[_Array, _Array]:
    """Return Mp and Mq, in one reading of M."""
    Mp = np.empty(len(M))
    Mq = np.empty(len(M))
    for a in range(len(M)):
        Mp[a] = _dot(M[a], p)
        Mq[a] = _dot(M[a], q)
    return Mp, Mq


@_jit
def _dot(a: _Array, b: _Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_jit
def _is_safe(B: _Array, u: _Array, v: _Array, inverse: _Array, new_inverse: _Array) -> bool:
    """Tell whether Theorem 1 would survive rounding if B took this step (departure 3).

    Two numbers have a limit, and a step that leaves one beyond it must lower it. The trace of B
    grows as M nears I. The condition, with which rounding errors grow, is here the sum of B_aa
    times M^-1_aa. A q of zero gives NaN, and is refused.
    """
    trace = new_trace = condition = new_condition = 0.0
    for a in range(len(B)):
        new_B = B[a, a] - u[a] * u[a] + v[a] * v[a]
        if new_B < B[a, a] / _MOST_CONDITION:  # what is left would be mostly rounding
            return False
        trace += B[a, a]
        new_trace += new_B
        condition += (B[a, a] + _NEGLIGIBLE) * inverse[a]  # the addition keeps M from underflow
        new_condition += (new_B + _NEGLIGIBLE) * new_inverse[a]
    return new_trace <= max(trace, _MOST_TRACE) and new_condition <= max(condition, _MOST_CONDITION)


def _apply(M: _Array, B: _Array, X: _Array, triplets: _Array, rho: Any, alpha: float) -> int:
    """Call `_algorithm_1` on a few triplets at a time, so that Ctrl-C is heard."""
    inverse = np.linalg.inv(M).diagonal().copy()
    rho = np.full(len(triplets), rho)
    updates = 0
    for piece in _pieces(len(triplets), _PIECE_WORK // M.size):
        updates += _algorithm_1(M, B, inverse, X, triplets[piece], rho[piece], alpha, B is M)
    return updates


def _one_pass(start: _Array, X: _Array, triplets: _Array, rho: Any, alpha: float) -> _Array:
    """Run Algorithm 1 from a start between 0 and I, and return the new M."""
    identity = np.eye(len(start))
    M = start.copy()
    B = _symmetric(np.linalg.solve(identity - M, M))
    _apply(M, B, X, triplets, rho, alpha)
    M = _symmetric(M)
    if not _is_between(M):  # very many steps at the bounds can part M from B, which is the sounder
        M = _symmetric(np.linalg.inv(identity + np.linalg.inv(B)))
    if not _is_between(M):
        _warn("rounding spoiled the result, so the start is returned: lower alpha", RuntimeWarning)
        return start
    return M


def _is_between(M: _Array) -> Any:
    """Tell whether 0 < M < I."""
    try:
        return np.isfinite(np.linalg.cholesky([M, np.eye(len(M)) - M])).all()
    except np.linalg.LinAlgError:
        return False


def _symmetric(A: _Array) -> _Array:
    return (A + A.T) / 2


# ---- Algorithm 2 (section III-D)

_SVD_PIECE = 64  # the fewest rows that the incremental SVD takes at a time; fewer are slow


def _algorithm_2(
    F: _Array, U: _Array, X: Any, triplets: _Array, rho: float, alpha: float
) -> _Array:
    """Algorithm 2: return the new F of equation (8).

    By Theorem 2, M and F are equally far from their last values. So equation (9) is equation (7)
    on the coordinates ``X @ U``, with rho-bar as the margin.
    """
    return _one_pass(F, X @ U, triplets, _rho_bar(U, X, triplets, rho), alpha)


def _rho_bar(U: _Array, X: Any, triplets: _Array, rho: float) -> _Array:
    """Move into each triplet's margin the part of ``p'Mp - q'Mq`` that lies outside U."""
    rho_bar = np.full(len(triplets), rho)
    for sign, rows in (1, X), (-1, X @ U):
        for piece in _pieces(len(triplets), _PIECE_ENTRIES * X.shape[0] // (rows.size + 1)):
            i, j, k = triplets[piece].T
            p = rows[i] - rows[j]
            q = rows[i] - rows[k]
            rho_bar[piece] += sign * (p * p - q * q).sum(axis=1)
    return rho_bar


def _incremental_svd(chunks: Iterable[Any], rank: int) -> _Array:
    """Return the leading right singular vectors of rows that are seen once, a chunk at a time.

    New rows are stacked under a sketch of the earlier ones, and the stack's truncated SVD is the
    new sketch. That needs only the rows' inner products, so sparse rows stay sparse.
    """
    size = rank + _SPARE_DIRECTIONS
    sketch = np.zeros((0, 0))  # a few rows, whose sketch' sketch is close to X'X so far
    for X in chunks:
        sketch = sketch.reshape(len(sketch), X.shape[1])  # the first chunk gives it its width
        for piece in _pieces(X.shape[0], max(size, _SVD_PIECE)):
            new = X[piece]
            cross = new @ sketch.T
            gram = np.block([[sketch @ sketch.T, cross.T], [cross, _dense(new @ new.T)]])
            mix = np.linalg.eigh(gram)[1].T[-size:]  # the leading left singular vectors
            sketch = mix[:, : len(sketch)] @ sketch + mix[:, len(sketch) :] @ new
    return _singular_vectors(sketch, rank)


# ---- The truncated SVD (section III-D)

_SPARE_DIRECTIONS = 10  # carried beside the wanted ones, so that a slow starter can join them
_LEAST_SINGULAR_VALUE = {4: 1e-6, 8: 1e-9}  # as a share of the largest, by the bytes of a float


def _truncated_svd(
    X: Any, rank: int, centre: Callable[[_Array], _Array], passes: int, rng: _Rng
) -> _Array:
    """Find the principal directions of ``centre(X)`` by subspace iteration.

    Only narrow products are centred, so a sparse X stays sparse.
    """
    size = min(rank + _SPARE_DIRECTIONS, *X.shape)
    sketch = rng.standard_normal((size, X.shape[1])).astype(X.dtype)
    for _ in range(passes):
        narrow = (sketch @ X.T).T  # (n, size), stored by columns, in which order QR is quicker
        left, _ = np.linalg.qr(centre(narrow))
        sketch = centre(left).T @ X
    return _singular_vectors(sketch, rank)


def _singular_vectors(sketch: _Array, rank: int) -> _Array:
    """Return at most `rank` right singular vectors as columns, without those that are rounding."""
    U, values, _ = np.linalg.svd(sketch.T.astype(float), full_matrices=False)
    is_real = values > _LEAST_SINGULAR_VALUE[sketch.itemsize] * values[0]
    U = U[:, : is_real.sum().clip(1, rank)]  # if all rows are equal, any one direction will do
    return U * _leading_signs(U.T)


# ---- Algorithm 3 (section III-E)

_SIMILAR_CHOICES = 5  # the paper leaves open among how many rows a triplet's are drawn
_DISSIMILAR_CHOICES = 4  # fewer, so that they stay at the boundary
_STRIDE_OFFSETS = (0.01, 0.99)  # clear of 0 and 1, so that rounding draws no anchor past the ends
_NO_ROW = -1  # fills a row's choices if it has fewer


def _algorithm_3(
    X: Any,
    y: _Array,
    M: _Array,
    U: _Array | None,
    N: int,
    rho: float,
    alpha: float,
    rng: _Rng,
    n_jobs: int,
) -> _Cycles:
    """Algorithm 3: measure the disorder under M, select N triplets by it, apply them, and again.

    With a basis U, M stands for Algorithm 2's F, and rho for its rho-bar. Yields M and the number
    of updates after each cycle, for as long as the caller asks (departure 5).
    """
    while True:
        D = _Distances(X, M, U)
        Theta, boundary = _disorder_and_boundary(D, y, n_jobs)
        triplets = _draw_triplets(Theta, boundary, N, rng)
        M, updates = _algorithm_1_or_2(X, M, U, triplets, rho, alpha)
        yield M, updates


def _disorder_of_row(i: int, distances: _Array, noise: float, own: _Array) -> int:
    """Theta_i: count the exchanges that bring row i's `own` class to the front, as in figure 3.

    Each classmate must pass every row of another class that is nearer by more than `noise`.
    """
    P = np.sort(distances[own])[1:]  # the first is the row itself
    Q = distances.copy()
    Q[own] = np.inf
    Q.sort()
    return Q.searchsorted(P * (1 - _TIE) - noise).sum()


def _boundary_choices(i: int, distances: _Array, noise: float, own: _Array) -> _Array:
    """Return row i's farthest classmates, and then its nearest rows of other classes."""
    classmates = own[own != i]
    negated = np.full(len(distances), np.inf)
    negated[classmates] = -distances[classmates]
    farthest = _least(negated, -np.inf, noise, _SIMILAR_CHOICES)
    distances[own] = np.inf
    nearest = _least(distances, noise, noise, _DISSIMILAR_CHOICES)  # but no copy of row i
    return np.concatenate([farthest, nearest])


def _draw_triplets(Theta: _Array, choices: _Array, N: int, rng: _Rng) -> _Array:
    """Draw N triplets in random order. Row i anchors ``Theta_i / tau * N``, from its choices."""
    similar, dissimilar = np.hsplit(choices, [_SIMILAR_CHOICES])
    counts = np.column_stack([np.sum(rows != _NO_ROW, axis=1) for rows in (similar, dissimilar)])
    is_usable = counts.all(axis=1)
    if not is_usable.any():
        return np.empty((0, 3), np.int64)
    Theta = np.where(is_usable, Theta, 0)
    edges = np.cumsum(Theta if Theta.any() else is_usable)  # with no disorder, all rows are alike
    tau = edges[-1]

    # Equal strides from 0 to tau give each anchor its due, to within one.
    strides = rng.permutation(N) + rng.uniform(*_STRIDE_OFFSETS)
    i = np.searchsorted(edges, strides * (tau / N))
    nth_similar, nth_dissimilar = (rng.random((N, 2)) * counts[i]).astype(int).T
    return np.column_stack([i, similar[i, nth_similar], dissimilar[i, nth_dissimilar]])


def _algorithm_1_or_2(
    X: Any, M: _Array, U: _Array | None, triplets: _Array, rho: float, alpha: float
) -> tuple[_Array, int]:
    """Apply the triplets with M as its own B (departure 1); return the new M, and the updates."""
    M = M.copy()
    updates = _apply(M, M, X if U is None else X @ U, triplets, rho, alpha)
    return _symmetric(M), updates


# ---- Algorithm 3's matrix D: its memory, threads and rounding

_TIE = 1.5e-14  # distances that differ by a smaller share, beside their noise, are equal
_LEAST_ERROR = 64  # of a distance, in units of the last digit
_LEAST_PIECE = 32  # rows of D; a product of fewer is slow
_NUDGE = 1e-12  # the share by which a diagonal is raised, so that a singular M has a root


class _Distances:
    """The paper's matrix D of all distances: Euclidean, under M, or under (8) with M as its F.

    It is too large to hold, so `rows` computes a few at a time. Among row i's, a distance up to
    ``noise[i]`` may be only rounding.
    """

    def __init__(self, X: Any, M: _Array | None = None, U: _Array | None = None) -> None:
        self.X = X
        self.Y = X if U is None else _centred(X @ U)
        self.E = self.Y if M is None else self.Y @ _root(M)
        self.noise = _noise(self.E) + (0 if U is None else _noise(X))

    def rows(self, piece: slice) -> _Array:
        D = _pairwise(self.E[piece], self.E)
        if self.Y is not self.X:  # outside U the distance stays Euclidean
            outside = _wide_pairwise(self.X[piece], self.X) - _wide_pairwise(self.Y[piece], self.Y)
            D += outside.clip(0)
        return D


def _for_each_row(function: Callable[..., Any], D: _Distances, y: _Array, n_jobs: int) -> _Array:
    """Call ``function(i, distances, noise, own)`` for each row i, with `own` its class's rows."""
    members = {label: np.flatnonzero(y == label) for label in np.unique(y)}
    own = [members[label] for label in y]

    def for_piece(piece: slice) -> list[Any]:
        return list(map(function, range(len(y))[piece], D.rows(piece), D.noise[piece], own[piece]))

    pieces = _pieces(len(y), max(_PIECE_ENTRIES // len(y), _LEAST_PIECE))
    return np.concatenate(_map(for_piece, pieces, n_jobs))


def _disorder_and_boundary(D: _Distances, y: _Array, n_jobs: int) -> tuple[_Array, _Array]:
    """Return each row's Theta_i, and the rows among which its triplets are drawn."""

    def both(i: int, distances: _Array, noise: float, own: _Array) -> _Array:
        Theta_i = _disorder_of_row(i, distances, noise, own)
        return np.append(Theta_i, _boundary_choices(i, distances, noise, own))

    table = _for_each_row(both, D, y, n_jobs)
    return table[:, 0], table[:, 1:]


@_jit
def _least(values: _Array, floor: float, noise: float, count: int) -> _Array:
    """Return where the least values above a floor lie, in order. Rounding decides no tie."""
    places = np.full(count, _NO_ROW)
    least = np.full(count, np.inf)
    for place, value in enumerate(values):
        if floor < value < least[-1]:
            for nth in range(count):  # each keeps the lesser, and hands on the other
                if value + _TIE * abs(value) + noise < least[nth]:
                    least[nth], value = value, least[nth]
                    places[nth], place = place, places[nth]
    return places


def _noise(E: Any) -> _Array:
    """Bound the error of `_pairwise` between each row and those near it.

    It grows with the number of columns, since the errors of equal entries do not cancel.
    """
    precision = np.finfo(float)
    share = (_LEAST_ERROR + E.shape[1]) * precision.eps
    return share * (E * E).sum(axis=1) + precision.tiny / precision.eps


def _root(M: _Array) -> _Array:
    """Return R with ``R @ R.T == M``."""
    return np.linalg.cholesky(M + _NUDGE * np.diag(M.diagonal() + _NEGLIGIBLE))


def _wide_pairwise(A: Any, B: Any) -> _Array:
    """Do as `_pairwise` without copying the rows, which may be sparse."""
    D = -2 * _dense(A @ B.T)
    D += (A * A).sum(axis=1)[:, None]
    D += (B * B).sum(axis=1)
    return D


def _dense(A: Any) -> _Array:
    return A.toarray() if sparse.issparse(A) else A


# ---- The experiments (section IV-A)

_PAPER_CYCLES = 10  # as many as the experiments make
_TRIPLETS_PER_ROW = 5  # the paper's N = 5n
_MARGIN_PERCENTILES = (10, 90)  # of all distances; rho is their difference


def _experiment(
    X: Any,
    y: _Array,
    M: _Array,
    rng: _Rng,
    U: _Array | None = None,
    strategy: str = "dynamic",
    alpha: float | None = None,
    max_iter: int | None = None,
    n_jobs: int = 1,
) -> _Cycles:
    """Run Algorithm 3 as the experiments do, or with other triplets.

    "random" is what table II compares it to. "static" is the earlier practice that section III-E
    describes, and is in no experiment.
    """
    N = _TRIPLETS_PER_ROW * len(y)
    rho = 0.0  # with a U, they set rho-bar itself to zero
    if U is None:
        low, high = _distance_percentiles(X[_few_rows(X, rng)] @ _root(M), _MARGIN_PERCENTILES)
        rho = high - low
    alpha = alpha or 2 / N
    if strategy == "dynamic":
        cycles = _algorithm_3(X, y, M, U, N, rho, alpha, rng, n_jobs)
    elif strategy == "static":
        Theta, boundary = _disorder_and_boundary(_Distances(X, M, U), y, n_jobs)
        triplets = _draw_triplets(Theta, boundary, N, rng)
        cycles = _plain_cycles(X, M, U, lambda: triplets, rho, alpha)
    else:
        cycles = _plain_cycles(X, M, U, lambda: _random_triplets(y, N, rng), rho, alpha)
    return islice(cycles, max_iter or _PAPER_CYCLES)


def _plain_cycles(
    X: Any, M: _Array, U: _Array | None, triplets: Callable[[], _Array], rho: float, alpha: float
) -> _Cycles:
    """Do as Algorithm 3, with triplets that do not follow M."""
    while True:
        M, updates = _algorithm_1_or_2(X, M, U, triplets(), rho, alpha)
        yield M, updates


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

# ---- The default fit

# One set of constants serves all data; docs/benchmarks.md says what they were chosen on.
_BLOCK_STRATEGIES = ("nearest", "ranking")
_STEPS = 2  # on each cycle's triplets, since a step costs less than a search
_ALPHA = 0.5  # more fits the noise of a sample, and less stops short on small tables
_SAMPLE_ROWS = 1152  # of an early cycle, and the anchors of any,
_ROWS_PER_DIRECTION = 4.5  # or more, lest a step on wide rows be mostly noise
_STALL = 0.25  # a cycle that agrees less with the last one has stalled
_POWER_AT_0 = 0.5  # that a large table keeps if its cycles neither agree nor undo each other
_MOST_STALLS = 5  # which end a fit; three of them only bring the samples to their full size


class _Start(NamedTuple):
    """The metric that a fit starts from: ``R R'`` on `X / scale`, or along U if there is one."""

    scale: _Array
    columns: Any = None  # the `_Columns` of a dense X, with the default strategies
    R: _Array | None = None  # from an `init` or from whitening; None stands for I
    U: _Array | None = None
    rank: int | None = None  # of the U that the fit is to find; None if it is to find none
    weighs_columns: bool = False
    candidates: tuple[str, ...] = ()  # the starts that may replace it: see `_choose_start`
    is_compressed: bool = False  # the caller gets the metric along U, and nothing d x d

    def coordinates(self, Z: Any) -> _Array:
        """Map rescaled rows to where this metric is the Euclidean one."""
        for basis in self.U, self.R:
            if basis is not None:
                Z = _product(Z, basis)
        return Z


def _fit_by_blocks(X: Any, labels: _Labels, start: _Start, options: _Options) -> Any:
    """The default fit: prepare a pool of rows, learn from it, and keep as much as is safe."""
    rng = options.rng
    is_resumed = start.R is not None
    pool = _pool(X, labels.partitions(rng)[0], labels.groups, rng)
    labels = labels.of(pool)
    classes = labels.partitions(rng)[0]
    Z = (_tame_sparse if sparse.issparse(X) else _tame)(X, pool, start)
    share_met = partial(_share_met, samples=labels.samples(_TRIAL_ROWS, rng))
    weighing = _diagonal_steps if start.is_compressed else _weigh_columns
    weigh = partial(weighing, labels=labels, options=options)
    start, weights, Y = _choose_start(Z, classes, start, share_met, weigh, options)
    Y -= _centre(Y)  # a sparse Z was not centred

    # From here on the start is the identity, and a metric is a plain matrix F on Y. Its power is
    # set by the caller's strength, or by the agreement of the cycles, or by the check.
    limit = _cycle_limit(classes, X.shape[1])  # all columns count: U was fitted to these rows too
    count = min(limit, options.max_iter)
    is_large = _evidence(classes) > _LARGE * _sample_size(Y)
    goes_by_agreement = options.strength is None and is_large and not is_resumed
    power = 1.0
    if options.strength is None and not goes_by_agreement:
        power = _checked_power(Y, labels, count, is_resumed, options)

    def result(course: _Course) -> Any:
        F = course.mean
        if start.U is not None and start.R is None:  # an `init` or whitening has set that balance
            F = F * _inside_gain(Z, Y, F)
        F = _raised(F, course.power() if goes_by_agreement else power)
        return _in_callers_units(start, weights, F, options.strength)

    def tau(course: _Course) -> int:
        sample = labels.samples(_SAMPLE_ROWS, np.random.default_rng(0))[0]  # always the same
        return _total_disorder(_Distances(Y[sample.rows], course.mean), sample.classes, options)

    course = _run(_block_cycles(Y, labels, count, _sample_size(Y), options), result, options, tau)
    if goes_by_agreement and not options.is_draft:
        _say(options.verbose, f"agreement {course.agreement:.2f}: power {course.power():.2g}")
        _warn_if_never_agreed(course)
    return result(course)


def _sample_size(Y: _Array) -> int:
    return int(max(_SAMPLE_ROWS, _ROWS_PER_DIRECTION * Y.shape[1]))


def _block_cycles(Y: _Array, labels: _Labels, count: int, size: int, options: _Options) -> _Cycles:
    """Make at most `count` cycles, each of which steps on the near triplets of `size` anchors."""

    def move(R: _Array, growth: int) -> tuple[_Array, int]:
        blocks = []
        for sample in labels.samples(size, options.rng, options.strategy, growth):
            E = _product(Y[sample.rows], R)
            anchors = _draw(sample.classes, size, options.rng) if growth > 1 else None
            blocks.append(_near_triplets(E, sample, options.n_jobs, anchors))
        *_, last = islice(_block_steps(blocks, options.alpha or _ALPHA), _STEPS)
        return last

    return _cycles(move, Y.shape[1], count)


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


# ---- The block step

_MARGIN = 0.3  # rho, in the anchor's own unit; more would turn away from the nearest rows
_SOFTNESS = 0.33  # the width over which a triplet fades from violated to met, in the same unit
_LEAST_UNIT = 0.2  # as a share of the mean Q, or a tight class would have no margin
_DOUBT = 0.01  # an anchor less likely than this to be classed right may have a wrong label
_FLOOR = 0.015  # added to every direction's scatter, so that a few anchors make a small step,
_FLOOR_SHARE = 0.08  # and this share of the mean scatter, so that a faint direction does too
_PARTS = 8  # small steps that stand for the exponential, to a few per cent


def _block_steps(blocks: list[_Block], alpha: float) -> Iterator[tuple[_Array, int]]:
    """Step on all the triplets, again and again. Yield the root T so far, and the updates."""
    T = np.eye(blocks[0].E.shape[1])
    while True:
        sums = np.zeros((2, *T.shape))
        updates = 0
        for E, anchors, near in blocks:
            D = _squared_distances(E, anchors, near)
            weights, violated = _weigh_triplets(D, near != anchors)
            sums += E.T @ _sum_differences(E, anchors, near, weights)
            updates += violated
        Sp, Sq = sums
        step = _block_step(Sp, Sq, alpha)
        T = T @ step
        yield T, updates
        blocks = [block._replace(E=_product(block.E, step)) for block in blocks]


def _block_step(Sp: _Array, Sq: _Array, alpha: float) -> _Array:
    """Step on many triplets, in coordinates where M is I. The new M is T T'; return T.

    Sp and Sq are the weighted sums of pp' and of qq'. Summed over the triplets, equation (6) reads
    ``M^-1 = I + eta (Sp - Sq)``. The rest is not in the paper. One eta would be too large for a
    direction that many triplets share, and too small for the others. So each direction is
    measured against its own scatter in ``S = (Sp + Sq) / 2``, which turns Sp - Sq into a G with
    eigenvalues between -2 and 2. To first order a small step (6) is ``M = I - eta G``, and many
    of them multiply up to ``M = exp(-2 alpha G)``, which is always definite.
    """
    Sp = Sp * (np.trace(Sq) / (np.trace(Sp) + _NEGLIGIBLE))  # only the shapes count
    scatter, axes = np.linalg.eigh((Sp + Sq) / 2)
    scatter = scatter.clip(0)  # rounding may have left one below
    scatter += _FLOOR + _FLOOR_SHARE * scatter.mean()

    # G and T are written along the axes of S, and the last line turns T back. The whitening is
    # not undone: it only gives each direction its own eta.
    whitening = axes / np.sqrt(scatter)
    G = whitening.T @ (Sp - Sq) @ whitening
    T = np.linalg.matrix_power(np.eye(len(G)) - alpha * G / _PARTS, _PARTS)  # near exp(-alpha G)
    T *= np.sqrt(scatter.sum() / (scatter @ _squared_norms(T)))  # near rows stay as near
    return axes @ T


def _weigh_triplets(D: _Array, is_neighbour: _Array) -> tuple[_Array, Any]:
    """Return the size of the loss's slope in each distance, and how many anchors miss the margin.

    Algorithm 1 tests ``q'Mq - p'Mp < rho``. Here that test is soft. With P and Q an anchor's
    distances to its similar and dissimilar rows, in its own unit, these vote on its class:

        pro = exp(-P / _SOFTNESS)
        contra = exp((_MARGIN - Q) / _SOFTNESS)
        right = sum(pro) / (sum(pro) + sum(contra))
        loss = -log(right + _DOUBT)

    So an anchor counts for little once its margin is met, and for little if it is hopeless.

    The unit is the mean distance to the nearer kind of rows, but at least `_LEAST_UNIT`. So an
    anchor far from its class looks hopeless. But a caller's triplet, which has one row of each
    kind (k is 1), is meant however far from met it starts. Its unit lies between its two
    distances, and it is less evidence.
    """
    k = D.shape[1]
    mean_P, mean_Q = D.sum(axis=1) / is_neighbour.sum(axis=1).clip(1)
    unit = (mean_P + mean_Q) / 2 if k == 1 else mean_P.clip(_LEAST_UNIT * mean_Q, mean_Q)
    unit[unit < _TINY32] = np.inf  # copies teach nothing
    P, Q = np.where(is_neighbour, D / unit, np.inf)
    pro = np.exp(-P / _SOFTNESS)
    contra = np.exp((_MARGIN - Q) / _SOFTNESS)
    all_pro = pro.sum(axis=0) + _NEGLIGIBLE
    all_contra = contra.sum(axis=0) + _NEGLIGIBLE
    right = all_pro / (all_pro + all_contra)
    slope = right * (1 - right) / (right + _DOUBT)

    weights = slope * np.array([pro / all_pro, contra / all_contra])
    return weights * (k / _NEIGHBOURS / unit), np.count_nonzero(all_contra > all_pro)


@_jit
def _sum_differences(E: _Array, anchors: _Array, near: _Array, weights: _Array) -> _Array:
    """Return for each kind an array that E' turns into ``sum(weight (e_i - e_j)(e_i - e_j)')``."""
    sums = np.zeros((2, len(E), E.shape[1]), np.float32)
    for (kind, nth, a), j in np.ndenumerate(near):
        i = anchors[a]
        weight = np.float32(weights[kind, nth, a])
        for column in range(E.shape[1]):
            difference = weight * (E[i, column] - E[j, column])
            sums[kind, i, column] += difference
            sums[kind, j, column] -= difference
    return sums


# ---- The check: hold rows out, learn, score, choose

_POWERS = np.array([0, 0.4, 0.7, 1, 1.4])  # of F, to choose from; finer ones score too alike
_UNCHECKED_POWER = 0.4  # where too little can be held out: most of the gain, and little harm
_FOLDS = 4  # so that a run goes without a quarter of the rows
_CHECK_SHARE = 0.5  # of the usual size of a sample, which is a quarter of the search
_LEAST_QUERIES = 40  # fewer cannot tell one power from another
_ENOUGH_QUERIES = 240  # after which no further fold is run; a full sample has them in one
_ENOUGH_OF_FEW = 480  # the same with fewer rows, whose wrong labels are sooner fitted
_ERRORS_FOR_LESS = 0.75  # standard errors by which a lower power must beat the usual one
_ERRORS_FOR_MORE = 2  # the same for a higher power, which may fit wrong labels


def _checked_power(
    Y: _Array, labels: _Labels, count: int, is_resumed: bool, options: _Options
) -> float:
    """Return the power to which F is raised after at most `count` cycles; warn if that is 0.

    The columns' weights and U have seen the held-out rows, so only F is judged.
    """
    losses = _held_out_losses(Y, labels, min(count, _LEAST_CYCLES), options)
    if len(losses) < _LEAST_QUERIES:
        power = _UNCHECKED_POWER
        if is_resumed:  # an `init` counts as a sample's worth of rows, which a few must not undo
            power = min(power, len(Y) / _SAMPLE_ROWS)
        _say(options.verbose, f"check: power {power:.2g}, too few rows to hold out")
        return power

    # An `init` stays unless the queries gain, or a chain of warm starts would drift by chance.
    best = _best_power(losses, usual=0 if is_resumed else 1)
    power = _POWERS[best]

    loss = losses.mean(axis=0)
    _say(
        options.verbose,
        f"check: power {power:.2g}, held-out loss {loss[best]:.4g}, "
        f"and {loss[0]:.4g} with no learning, on {len(losses)} rows",
    )
    if power == 0 and not options.is_draft:
        _warn(
            "learning did not help on held-out rows, so the starting metric is returned, with any "
            "weights that its columns were given; pass strength=1 to learn all the same"
        )
    return power


def _held_out_losses(Y: _Array, labels: _Labels, count: int, options: _Options) -> _Array:
    """Learn without one fold, and then without others, until enough queries have been scored."""
    size = int(_CHECK_SHARE * _sample_size(Y))
    losses = np.empty((0, len(_POWERS)))  # a row for each query
    for taught, queries, candidates in _folds(labels, options.rng):
        *_, (course, _) = _block_cycles(Y[taught], labels.of(taught), count, size, options)
        losses = np.vstack([losses, _losses(Y, course.mean, labels, queries, candidates, options)])
        if len(losses) >= (_ENOUGH_QUERIES if len(Y) > _SAMPLE_ROWS else _ENOUGH_OF_FEW):
            break
    return losses


def _best_power(losses: _Array, usual: float) -> int:
    """Return the place in `_POWERS` of the best one that clearly beats the usual, or of that."""
    place = _POWERS.tolist().index(usual)
    gains = losses[:, [place]] - losses
    errors = np.where(usual > _POWERS, _ERRORS_FOR_LESS, _ERRORS_FOR_MORE)
    is_eligible = gains.mean(axis=0) > errors * gains.std(axis=0) / np.sqrt(len(gains))
    is_eligible[place] = True
    return int(np.argmin(np.where(is_eligible, losses.mean(axis=0), np.inf)))


def _folds(labels: _Labels, rng: _Rng) -> Iterator[tuple[_Array, _Array, _Array]]:
    """Deal the groups into folds. For each, yield the rows to learn from, queries and candidates.

    The queries are a sample's held-out rows, and search among its other rows.
    """
    sample = _draw(labels.partitions(rng)[0], _SAMPLE_ROWS, rng)

    # Each few groups in turn go to different folds. As the pool is sorted by class, all get some.
    deals = rng.random((len(labels.groups), _FOLDS)).argsort()
    folds = deals.ravel()[_encode(labels.groups)]
    for fold in np.unique(folds[sample]):
        is_out = folds[sample] == fold
        if len(set(labels.groups[sample[~is_out]])) > 1:  # or nothing could be learned
            yield np.flatnonzero(folds != fold), sample[is_out], sample[~is_out]


def _losses(
    Y: _Array, F: _Array, labels: _Labels, queries: _Array, candidates: _Array, options: _Options
) -> _Array:
    """For each query and power, return the squared share of its nearest rows that are wrong.

    "ranking" looks at as many rows as a query typically has classmates, and "nearest" at a few.
    """
    partitions = labels.partitions(options.rng)
    are_alike = [classes[queries, None] == classes[candidates] for classes in partitions]
    likeness = np.mean(are_alike, axis=0)
    most = len(candidates) if options.strategy == "ranking" else _NEIGHBOURS
    k = int(np.median(likeness.sum(axis=1)).clip(1, most))
    losses = []
    for R in _power(F, _POWERS[:, None, None] / 2):  # a root for each power
        D = _pairwise(_product(Y[queries], R), _product(Y[candidates], R))
        is_near = np.partition(D, k - 1)[:, [k - 1]] >= D
        losses.append((1 - np.average(likeness, 1, is_near)) ** 2)
    return np.transpose(losses)


# ---- Three kinds of labels, each a way to cut the rows into classes

_BINS = (3, 8)  # the range of how many classes a target's levels span: coarse and fine in turn
_SAMPLES_WORTH = 2  # several samples hold the rows of this many large ones, at about its cost
_MOST_SAMPLES = 64  # of a cycle, as each has a fixed cost


class _Labels(NamedTuple):
    """What is known of the rows."""

    y: Any
    cut: Callable[[Any, _Rng], list[_Array]]  # one of the three functions below
    groups: _Array  # with none given, each row is its own

    def partitions(self, rng: _Rng) -> list[_Array]:
        """Give each row a class: in one way, or for label sets in several."""
        return self.cut(self.y, rng)

    def of(self, rows: _Array) -> _Labels:
        return _Labels(self.y[rows], self.cut, self.groups[rows])

    def samples(
        self, size: int, rng: _Rng, strategy: str = "nearest", growth: float = 1
    ) -> list[_Sample]:
        """Draw a sample for each partition or, for "ranking", many of a few rows a class.

        An anchor's nearest classmates among so few are typical ones. So the same step learns to
        bring its whole class before the others. Such samples must stay small, and ignore `growth`.
        """
        partitions = self.partitions(rng)
        room = _SAMPLES_WORTH * size
        count = len(partitions)
        each = min(size, room // count)
        if strategy == "ranking":
            each = min(size, _HAND * len(np.unique(partitions[0])))
            count = min(room // each, _MOST_SAMPLES)
            growth = 1
        sources = [(classes, _draws(classes, int(each * growth), rng)) for classes in partitions]
        samples = []
        for classes, draws in islice(itertools.cycle(sources), count):
            rows = next(draws)
            samples.append(_Sample(rows, classes[rows], self.groups[rows]))
        return samples


def _cut_classes(classes: _Array, rng: _Rng) -> list[_Array]:
    return [classes]


def _cut_target(levels: _Array, rng: _Rng) -> list[_Array]:
    """Cut a regression target's levels at new places."""
    return [(levels * rng.uniform(*_BINS) + rng.random()).astype(int)]


def _cut_label_sets(y: Any, rng: _Rng) -> list[_Array]:
    """Shuffle the labels of a 0/1 matrix and cut them into runs; a run's combinations are classes.

    A run ends where it holds one label a row on average. That is a few common labels, many rare
    ones, or all of a one-hot y. A longer run would leave few rows a classmate.
    """
    n, label_count = y.shape
    shuffled = y[:, rng.permutation(label_count)]
    run_of_label = (np.cumsum(shuffled.sum(axis=0)) - 1).clip(0) // n
    keys = rng.random(label_count)  # equal sums of these mean equal combinations
    runs = np.unique(run_of_label)[:_MOST_SAMPLES]
    return [_encode(shuffled @ np.where(run_of_label == run, keys, 0)) for run in runs]


def _levels(target: _Array) -> _Array:
    """Give each target a level between 0 and 1, by its rank. Equal ones share their mean rank."""
    values, value_of_row, counts = np.unique(target, return_inverse=True, return_counts=True)
    _require(len(values) > 1, "y", "at least 2 different values", values.tolist())
    ranks = np.cumsum(counts) - counts / 2
    return ranks[value_of_row] / len(target)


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

_LEADING_PASSES = 2  # of the SVD that finds the directions to learn in; they need not be exact
_INSIDE = 2.0  # F grows at least this much, and until its distance is this many times the rest


def _with_directions(start: _Start, Z: Any, classes: _Array, rng: _Rng) -> _Start:
    """Give a start its U, if it needs one: the leading directions once classes are moved apart."""
    if start.rank is None:
        return start
    rows = _draw(classes, _ENOUGH_ROWS, rng)
    parted = partial(_parted, classes=classes[rows])
    return start._replace(U=_truncated_svd(Z[rows], start.rank, parted, _LEADING_PASSES, rng))


def _inside_gain(Z: Any, Y: _Array, F: _Array) -> float:
    """Return the factor by which F on Y must grow, lest the rest of Z, outside U, drown it."""
    inside = Y.T @ _less_its_mean(Y) / len(Y)
    outside = np.sum((Z * Z).mean(axis=0) - Z.mean(axis=0) ** 2) - np.trace(inside)
    return _INSIDE * max(outside / (np.sum(inside * F) + _NEGLIGIBLE), 1)


# ---- The columns' weights in the compressed form

_DIAGONAL_STEPS = 4  # each on a new sample, whose neighbours the earlier ones have improved
_DIAGONAL_FLOOR = 2  # times the mean scatter is added to each, so that a rare word moves little
_PRODUCT_ROUNDING = 1e-5  # of a distance between wide float32 rows, as a share of a row's own


def _diagonal_steps(Z: Any, labels: _Labels, options: _Options) -> _Array:
    """Weigh the columns by block steps that are kept to the diagonal; Z may be sparse.

    What tells records apart is which words or letters count, and a few directions cannot hold
    that. The t-test of `_weigh_columns` will not do, as most such columns are too rare to pass.
    """
    weights = np.ones(Z.shape[1], np.float32)
    for _ in range(_DIAGONAL_STEPS):
        sums = np.zeros((2, len(weights)))
        for sample in labels.samples(_COLUMN_ROWS, options.rng):
            sums += _diagonal_sums(_times_columns(Z[sample.rows], weights), sample, options.n_jobs)
        Sp, Sq = sums

        # As in `_block_step`, with the columns as the axes.
        Sp *= Sq.sum() / (Sp.sum() + _NEGLIGIBLE)
        scatter = (Sp + Sq) / 2
        mean_scatter = scatter.sum() / max(np.count_nonzero(scatter), 1)  # of the columns in use
        G = (Sp - Sq) / (scatter + _DIAGONAL_FLOOR * mean_scatter + _NEGLIGIBLE)
        weights *= np.exp(-_ALPHA * G / 2)  # they are the root of the metric
    _times_columns(Z, weights)
    return weights


def _diagonal_sums(E: Any, sample: _Sample, n_jobs: int) -> _Array:
    """Return the diagonals of Sp and Sq, for the near triplets among a sample's rows E."""
    D = _wide_pairwise(E, E)
    noise = _PRODUCT_ROUNDING * (E * E).sum(axis=1)
    anchors, near = _search(partial(D.take, axis=0), noise, sample, np.arange(len(D)), n_jobs)
    weights, _ = _weigh_triplets(_floats(D[anchors, near]), near != anchors)

    own = E[anchors]
    sums = np.zeros((2, E.shape[1]))
    for kind, nth in np.ndindex(2, _NEIGHBOURS):
        differences = own - E[near[kind, nth]]
        sums[kind] += _product((differences**2).T, weights[kind, nth])
    return sums


# ---- Given triplets

_PAIRS_PER_COLUMN = 4  # distinct similar ones, that bear one step; four times as many bear two
_MOST_STEPS = 12  # by default; more gain little
_FULL_STEP_TRIPLETS = 400  # fewer take a shorter step, since one wrong answer would rule it


def _fit_given(X: _Array, given: _Array, start: _Start, options: _Options) -> Any:
    """Start from what the triplets' pairs say, and take block steps on the triplets."""
    rng = options.rng
    pool, triplets = _pool_of_given(_kept_triplets(given), len(X), rng)
    Z = _tame(X, pool, start)
    E = start.coordinates(Z)
    judged = _judged(E, triplets[:, :2], triplets[:, ::2], rng)
    if judged.classes is not None:
        _say(options.verbose, "triplets: drawn anew from their classes; update takes them as given")
        triplets = _random_triplets(judged.classes, len(triplets), rng)
        judged = judged._replace(similar=_enough_of(triplets[:, :2], rng))

    weights = np.ones(X.shape[1], np.float32)
    R = np.eye(E.shape[1])
    if start.R is None:  # an `init` takes the place of the closed form
        start, weights, Y = _choose_given_start(Z, judged, start, options)
        R = _closed_form(Y, judged, X.shape[1], rng)
        E = _product(Y, R)
    alpha = options.alpha or _ALPHA * min(len(triplets) / _FULL_STEP_TRIPLETS, 1)
    count = options.max_iter or (1 if judged.is_mined else _step_count(triplets, E.shape[1]))
    _say(options.verbose, f"triplets: {'mined' if judged.is_mined else 'not mined'}, steps {count}")
    steps = islice(_block_steps([_given_block(E, triplets)], alpha), count)

    def result(T: _Array, strength: float | None = options.strength) -> Any:
        return _in_callers_units(start, weights, R @ T @ T.T @ R.T, strength)

    T = _run(steps, result, options)
    is_trusted = options.strength is not None or not judged.is_mined
    if is_trusted or _is_sound(_product(E, T), judged, rng):
        return result(T)
    return result(T, strength=0)


def _kept_triplets(triplets: _Array) -> _Array:
    """Return the majority's answer to each question, once."""
    i, j, k = triplets.T
    questions = _numbered(_numbered(i, np.minimum(j, k)), np.maximum(j, k))
    return triplets[_majority(questions, j < k, variants=questions)]


def _given_block(E: _Array, triplets: _Array) -> _Block:
    """Make each triplet an anchor with one row of each kind."""
    places = triplets.T.copy()
    return _Block(E, places[0], places[1:, None])


def _step_count(triplets: _Array, d: int) -> int:
    """Return how many steps triplets can bear. Those that share a similar pair count as one."""
    pair_count = _numbered(triplets[:, 0], triplets[:, 1]).max() + 1
    return int(np.clip(np.sqrt(pair_count / (_PAIRS_PER_COLUMN * d)), 1, _MOST_STEPS))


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


# ---- Streams

_BATCH_DIVISOR = 16  # small chunks are joined, up to the cells so far over this,
_BATCH_CELLS = 2**21  # but to no more than this


def _fit_stream(chunks: Iterable[Any], fit_pool: Callable[..., Any], options: _Options) -> Any:
    """Fill the pool, and fit it. A callback sees a draft after each batch, and then each cycle."""
    callback = options.callback
    for number, (X, y, extremes) in enumerate(_pools(chunks, options.rng), 1):
        _say(options.verbose, f"batch {number}: {len(y)} rows in the pool")
        if callback:
            cycles: list[_Progress] = []
            draft = options._replace(max_iter=_LEAST_CYCLES, rng=_check_seed(0), is_draft=True)
            draft = draft._replace(verbose=False, callback=cycles.append)
            metric = fit_pool(X, _encode(y), extremes, draft)
            if _asks_to_stop(callback, number, metric, cycles[-1].updates):
                return metric
    if callback:  # its iterations go on from the last batch's number
        options = options._replace(
            callback=lambda cycle: callback(cycle._replace(iteration=number + cycle.iteration))
        )
    return fit_pool(X, _check_classes(y, len(y)), extremes, options)


def _pools(chunks: Iterable[Any], rng: _Rng) -> Iterator[tuple[Any, _Array, _Array]]:
    """After each batch, yield the pool's X and y, and the extremes of each column so far."""
    pool = None
    keys = np.empty(0)  # a random one for each row of the pool
    extremes = np.empty(0)
    for batch in _batches(chunks):
        X, y = batch if pool is None else _join([pool, batch])
        if not sparse.issparse(X):
            rows = X if pool is None else np.vstack([extremes, batch[0]])
            extremes = np.array([rows.min(axis=0), rows.max(axis=0)])
        keys = np.append(keys, rng.random(len(y) - len(keys)))
        kept = _even_shares(_lone_rows_as_one(_encode(y)), keys, _pool_size(X))
        pool = X[kept], y[kept]
        keys = keys[kept]
        yield *pool, extremes


def _even_shares(classes: _Array, keys: _Array, size: int) -> _Array:
    """Deal `size` rows to the classes, a hand at a time. Low keys, in [0, 1), go first."""
    order = np.argsort(classes + keys)  # by class, and then by key
    firsts = np.searchsorted(classes[order], classes[order])  # of each row's class
    hand = (np.arange(len(order)) - firsts) // _HAND
    class_key = keys[order[firsts]]  # decides among the classes, if they are too many
    return np.sort(order[np.argsort(hand + class_key, kind="stable")[:size]])


def _batches(chunks: Iterable[Any]) -> Iterator[tuple[Any, _Array]]:
    """Join small chunks, since each batch has a fixed cost."""
    pending = []
    seen = waiting = 0
    for X, y in chunks:
        pending.append((X.astype(float), y.copy()))  # copies: a buffer may be reused
        waiting += X.size
        if waiting >= min(seen // _BATCH_DIVISOR, _BATCH_CELLS):
            yield _join(pending)
            seen += waiting
            waiting = 0
            pending = []
    if pending:
        yield _join(pending)


def _join(chunks: list[tuple[Any, _Array]]) -> tuple[Any, _Array]:
    tables, labels = zip(*chunks, strict=True)
    return _stack(tables), np.concatenate(labels)


# ======== 4. Plumbing ======================================================================

# ---- From the public functions to parts 2 and 3, and back

_SVD_PASSES = 5  # of the paper's truncated SVD, after which it is as good as the full one
_RIDGE = 1e-9  # added to an `init` of unit diagonal, so that no direction is lost for good


def _fit(X: Any, labels: _Labels, start: _Start, options: _Options) -> Any:
    is_default = options.strategy in _BLOCK_STRATEGIES
    if options.max_iter is None:
        options = options._replace(max_iter=_MOST_CYCLES if is_default else _PAPER_CYCLES)
    if is_default:
        return _fit_by_blocks(X, labels, start, options)
    return _fit_by_algorithm_3(X, labels.y, start, options)


def _fit_by_algorithm_3(X: Any, y: _Array, start: _Start, options: _Options) -> Any:
    """Rescale the rows, run the paper's experiment, and bring its result back to X's units."""
    rng = options.rng
    if start.is_compressed and start.rank:
        some = _at_most_1(_rescaled(X, _enough_of(np.arange(len(y)), rng), start.scale))
        start = start._replace(U=_truncated_svd(some, start.rank, _less_its_mean, _SVD_PASSES, rng))
    Z = _at_most_1(_rescaled(X, np.arange(len(y)), start.scale))
    U = start.U
    R = np.eye((Z if U is None else U).shape[1]) if start.R is None else start.R
    cycles = _experiment(
        Z, y, R @ R.T, rng, U, options.strategy, options.alpha, options.max_iter, options.n_jobs
    )

    def result(M: _Array) -> Any:
        F = np.linalg.solve(R, np.linalg.solve(R, M).T)  # M is R F R'
        return _in_callers_units(start, np.ones(X.shape[1]), F, options.strength)

    def tau(M: _Array) -> int:
        return _total_disorder(_Distances(Z, M, U), y, options)

    return result(_run(cycles, result, options, tau))


def _run(cycles: _Cycles, result: Callable[[Any], Any], options: _Options, tau: Any = None) -> Any:
    """The one loop that reports and stops. `result` makes of a cycle's metric what the caller gets.

    With a `tol`, it stops once `tau`, the total disorder, has changed by at most that share.
    """
    taus = []
    for iteration, (F, updates) in enumerate(cycles, 1):
        _say(options.verbose, f"round {iteration}: updates {updates}")
        if options.callback and _asks_to_stop(options.callback, iteration, result(F), updates):
            return F
        if options.tol is not None:
            taus.append(tau(F))
            if iteration > 1 and abs(taus[-1] - taus[-2]) <= options.tol * taus[-2]:
                return F
    if options.tol is not None and iteration == options.max_iter:  # or more would not be made
        _warn(
            f"disorder has not settled in {iteration} cycles: raise max_iter or tol", RuntimeWarning
        )
    return F


def _total_disorder(D: _Distances, y: _Array, options: _Options) -> int:
    return _for_each_row(_disorder_of_row, D, y, options.n_jobs).sum()


def _in_callers_units(start: _Start, weights: _Array, F: _Array, strength: float | None) -> Any:
    """Raise the columns' weights and F to a strength; return M, or a `CompressedMetric`."""
    if start.U is None:  # the weights can join F, which makes the power exact
        F = F * np.outer(_floats(weights), weights)
        weights = np.ones(len(F))
    if strength is not None:
        F = _raised(F, strength)
        weights = _bounded_power(weights, strength)
    if start.R is not None:
        F = start.R @ F @ start.R.T
    F = _symmetric(F)
    scale = start.scale / weights
    if start.U is None:
        return F / F.diagonal().mean() / np.outer(scale, scale)
    metric = CompressedMetric(start.U.copy(), F, scale)
    return metric if start.is_compressed else np.asarray(metric)


def _power(F: _Array, exponent: Any) -> _Array:
    """Raise F to a power, dropping the negative eigenvalues that rounding may have left."""
    values, vectors = np.linalg.eigh(F)
    return vectors * values.clip(0) ** exponent @ vectors.T


def _dense_start(X: _Array, init: Any, standardize: bool | None, options: _Options) -> _Start:
    """Start from `init`, or from the columns' scale."""
    start = _rescaled_start(X, options)
    if init is not None:
        scale, C = _check_init(init, start.scale)
        return start._replace(scale=scale, R=_definite_root(C))
    n, d = X.shape
    start = start._replace(rank=_MOST_DIRECTIONS if d > min(n, _MOST_DIRECTIONS) else None)
    return _standardized(start, standardize)


def _compressed_start(X: Any, basis: Any, init: Any, options: _Options) -> _Start:
    """Start from a caller's basis, or from an earlier result."""
    d = X.shape[1]
    columns = None if sparse.issparse(X) else _rescaled_start(X, options).columns
    U = None if basis is None else _check_basis(basis, "basis", d)
    if init is None:
        return _Start(np.ones(d), columns, U=U, is_compressed=True)
    if not isinstance(init, CompressedMetric):
        raise TypeError(f"init must be a CompressedMetric here; got {type(init).__name__}")
    init = _check_compressed(init, d)
    if U is not None and (U.shape != init.U.shape or not np.allclose(U, init.U, atol=_SLACK)):
        raise ValueError("basis differs from init.U; pass init alone, which holds its basis")
    return _Start(init.scale, columns, _definite_root(init.F), init.U, is_compressed=True)


def _definite_root(F: _Array) -> _Array:
    """Return the root of a caller's F, which may be singular, after making it definite."""
    return _root(_power(F, 1) + _RIDGE * np.eye(len(F)))


def _rescaled_start(X: _Array, options: _Options) -> _Start:
    """Measure the columns, and start from their spread."""
    if options.strategy not in _BLOCK_STRATEGIES:
        return _Start(_standard_deviations(X))
    columns = _measure(X, options.rng)
    return _Start(_as_scale(columns.spread), columns)


def _sparse_scale(X: Any, options: _Options) -> _Array:
    """Return the scale of `_rescaled_start`, making a few columns dense at a time."""
    X = X.tocsc()
    scale = np.full(X.shape[1], _CONSTANT_SCALE)
    filled = np.flatnonzero(np.diff(X.indptr))
    for piece in _pieces(len(filled), _PIECE_ENTRIES // X.shape[0]):
        scale[filled[piece]] = _rescaled_start(X[:, filled[piece]].toarray(), options).scale
    return scale


def _rescaled(X: Any, rows: _Array, scale: _Array) -> Any:
    """Return some rows of `X / scale` as a new array, centred unless it is sparse."""
    if sparse.issparse(X):
        return _times_columns(X[rows], 1 / scale)
    Z = _centred(X[rows])
    Z /= scale
    return Z


def _times_columns(Z: Any, factors: _Array) -> Any:
    """Multiply each column by its factor, in place, and return Z."""
    if sparse.issparse(Z):
        Z.data *= factors[Z.indices]
    else:
        Z *= factors
    return Z


def _tame_sparse(X: Any, rows: _Array, start: _Start) -> Any:
    """Do as `_tame` for sparse rows, which are not centred. Their cells count as one column."""
    Z = _rescaled(X, rows, start.scale)
    sizes = np.abs(Z.data)
    if sizes.any():
        Z.data[sizes > _code_limit(sizes[None, sizes > 0])] = 0
        squares = (Z * Z).sum(axis=1)
        Z /= np.sqrt(np.median(squares[squares > 0]))
    return Z.astype(np.float32)


def _at_most_1(Z: Any) -> Any:
    """Shrink all values alike, so that products of many stay finite."""
    return Z / (abs(Z).max() or 1)


def _stack(parts: Any) -> Any:
    """Stack rows, sparse if any part is."""
    if any(map(sparse.issparse, parts)):
        return sparse.csr_array(sparse.vstack(list(map(sparse.csr_array, parts))))
    return np.concatenate(parts)


def _classes_and_distances(X: Any, y: Any, M: Any) -> tuple[_Array, _Distances]:
    """Check a literal function's input, and return what part 2 takes."""
    E = _centred(_check_rows(X))
    classes = _check_classes(y, len(E))
    return classes, _Distances(E if M is None else transform(E, M))


def _nearest_triplets(D: _Distances, y: _Array, N: int, rng: _Rng, n_jobs: int) -> _Array:
    """Select triplets with all anchors alike, and with their nearest rows of both kinds."""

    def choices(i: int, distances: _Array, noise: float, own: _Array) -> _Array:
        to_classmates = np.full(len(y), np.inf)
        to_classmates[own] = distances[own]
        to_classmates[i] = distances[own] = np.inf
        similar = _least(to_classmates, noise, noise, _SIMILAR_CHOICES)
        return np.concatenate([similar, _least(distances, noise, noise, _DISSIMILAR_CHOICES)])

    return _draw_triplets(np.ones(len(y)), _for_each_row(choices, D, y, n_jobs), N, rng)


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


# ---- Distances for the caller


def _terms(M: Any, d: int) -> list[tuple[int, Any]]:
    """Write a metric as terms (sign, A), each of which adds ``sign * |z @ A|^2`` to a distance."""
    if not isinstance(M, CompressedMetric):
        return [(1, _any_factor(M, d)[0].T)]
    U, F, scale = _check_compressed(M, d)
    rescale = sparse.dia_array((1 / scale, 0), (d, d))
    return [(1, rescale), (1, rescale @ U @ _power(F, 0.5)), (-1, rescale @ U)]  # equation (8)


def _accurate_distances(both: Any, n: int, terms: list[tuple[int, Any]]) -> _Array:
    """Return the distances from the first n rows of `both` to the others."""
    m = both.shape[0] - n
    D = np.zeros((n, m))
    norms = np.zeros((n, 1))
    centred = both if sparse.issparse(both) else _centred(both)
    for sign, A in terms:
        E = centred @ A
        queries = E[:n]
        candidates = E[n:]
        norms[:, 0] += (queries * queries).sum(axis=1)
        for piece in _pieces(n, _PIECE_ENTRIES // m):
            D[piece] += sign * _wide_pairwise(queries[piece], candidates)

    # A distance far below the rows' norms is mostly rounding. Take it anew, from the difference.
    doubtful = np.flatnonzero(_SLACK * norms >= D)
    for piece in _pieces(len(doubtful), _PIECE_ENTRIES * (n + m) // (both.size + 1)):
        i, j = divmod(doubtful[piece], m)
        differences = both[i] - both[n + j]
        D[i, j] = sum(sign * ((differences @ A) ** 2).sum(axis=1) for sign, A in terms)
    return D.clip(0, out=D)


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


class _Options(NamedTuple):
    """A friendly function's keywords, checked."""

    strategy: str
    strength: float | None
    alpha: float | None
    max_iter: Any  # None until the fit has put in its default
    tol: float | None
    n_jobs: int
    rng: _Rng
    verbose: bool
    callback: _Callback
    is_draft: bool = False  # a fit to the beginning of a stream, which gives no warning


def _check_options(
    strategy: Any,
    strength: Any,
    alpha: Any,
    max_iter: Any,
    tol: Any,
    n_jobs: Any,
    random_state: Any,
    verbose: bool,
    callback: Any,
) -> _Options:
    _require(callback is None or callable(callback), "callback", "a function or None", callback)
    return _Options(
        _check_choice(strategy, "strategy", *_BLOCK_STRATEGIES, "dynamic", "static", "random"),
        _check_optional(strength, "strength"),
        None if alpha is None else _check_number(alpha, "alpha", 0, 1),
        None if max_iter is None else _check_count(max_iter, "max_iter"),
        _check_optional(tol, "tol"),
        _check_jobs(n_jobs),
        _check_seed(random_state),
        verbose,
        callback,
    )


def _check_y(y: Any, groups: Any, n: int, strategy: str) -> _Labels:
    """Read y as classes or, if it has several columns, as label sets."""
    shape = getattr(y, "shape", None) or np.array(y, object).shape
    are_sets = len(shape) == 2 and shape[1] > 1
    if strategy not in _BLOCK_STRATEGIES and (are_sets or groups is not None):
        raise ValueError(f"strategy={strategy!r} takes no groups or label sets: use 'nearest'")
    is_text = are_sets and not sparse.issparse(y) and isinstance(np.asarray(y[:1]).item(0), str)
    if is_text or not are_sets:  # text in several columns is refused there, with advice
        classes = _check_classes(_dense(y), n)
        return _Labels(classes, _cut_classes, _check_groups(groups, n, np.arange(n), classes))

    sets = sparse.csr_array(_check_wide_rows(y, "y").astype(float))
    _require(shape[0] == n, "y", f"of {n} rows", shape)
    odd = np.setdiff1d(sets.data, (0, 1))
    if len(odd):
        raise ValueError(f"a matrix y must hold only 0 and 1, but has {odd[0]:g}{_FOR_LEVELS}")
    if not any(1 < count < n for count in sets.sum(axis=0)):
        raise ValueError("y needs a label that two or more rows have, but not all")
    return _Labels(sets, _cut_label_sets, _check_groups(groups, n, *sets.nonzero()))


def _check_target(y: Any, groups: Any, n: int) -> _Labels:
    """Read y as one number for each row."""
    target = _check_array(y, "y")
    _require(target.shape[:1] == (n,), "y", f"of length {n}", target.shape)
    if target.size > n:
        raise ValueError(f"y must be 1-D, but y[0] holds several values{_FOR_TARGETS}")
    levels = _levels(target.ravel())
    thirds = np.digitize(levels, [1 / 3, 2 / 3])
    return _Labels(levels, _cut_target, _check_groups(groups, n, np.arange(n), thirds))


def _check_between(M: Any, name: str, d: int) -> _Array:
    """Return a symmetric copy of a metric that lies strictly between 0 and I."""
    _check_metric(M, name, d)
    matrix = _symmetric(_floats(M))
    if not _is_between(matrix):
        low, high = np.linalg.eigvalsh(matrix)[[0, -1]]
        raise ValueError(
            f"{name} must be strictly between 0 and I, as 0.5 * I is, but its eigenvalues run "
            f"from {low:.3g} to {high:.3g}"
        )
    return matrix


def _check_wide_rows(X: Any, name: str = "X") -> Any:
    """Return a dense table of samples, or a sparse one as a float CSR array of our own."""
    is_sparse_dataframe = hasattr(getattr(X, "sparse", None), "to_coo")
    if is_sparse_dataframe and all(dtype.fill_value == 0 for dtype in X.dtypes):
        X = X.sparse.to_coo()
    if not sparse.issparse(X):
        return _check_rows(X, name)
    is_table = X.ndim == 2 and all(X.shape) and X.dtype.kind in "biuf"
    _require(is_table, name, "2-D real numbers, and not empty", (X.shape, X.dtype.name))
    data = sparse.coo_array(X.astype(float))
    is_finite = np.abs(data.data) < _MOST_VALUE
    if not is_finite.all():
        entry = is_finite.argmin()
        place = f"{name}[{data.row[entry]}, {data.col[entry]}]"
        raise ValueError(f"{place} is {data.data[entry]}, but must be {_FINITE}")
    return data.tocsr()


def _check_compressed(metric: CompressedMetric, d: int) -> CompressedMetric:
    U = _check_basis(metric.U, "the metric's U", d)
    _check_metric(metric.F, "the metric's F", U.shape[1])
    scale = _floats(_check_array(metric.scale, "the metric's scale"))
    _require(scale.shape == (d,), "the metric's scale", f"{d} positive numbers", scale.shape)
    _require(scale.min() > 0, "the metric's scale", "positive", float(scale.min()))
    return CompressedMetric(U, _floats(metric.F), scale)


def _check_chunks(chunks: Any, check: Any, is_labelled: bool) -> Iterator[tuple[Any, _Array]]:
    """Yield a stream's chunks as checked (X, y), passing over empty ones."""
    first = None  # of the tables that have rows, and have names if any has
    for number, chunk in enumerate(chunks):
        is_pair = isinstance(chunk, tuple | list) and len(chunk) == 2
        _require(is_pair or not is_labelled, "chunks", "an iterable of (X, y) pairs", type(chunk))
        table, labels = chunk if is_labelled else (chunk, ())
        if np.shape(table)[:1] == (0,) and not len(labels):
            continue
        X = check(table, f"chunk {number}: X")
        y = _check_labels(labels, X.shape[0] if is_labelled else 0, f"chunk {number}: y", _FOR_TAGS)
        _check_names(**{"an earlier chunk": first, f"chunk {number}": table})
        if first is not None and X.shape[1] != np.shape(first)[1]:
            raise ValueError(f"chunk {number} has {X.shape[1]} columns, unlike an earlier chunk")
        first = first if _names(first) else table
        yield X, y
    _require(first is not None, "chunks", "some rows (a generator can be read only once)", "empty")
