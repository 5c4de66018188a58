"""LDMLT: learn a Mahalanobis metric from triplets with the LogDet divergence.

    J. Mei, M. Liu, H. R. Karimi and H. Gao, "LogDet Divergence-Based Metric
    Learning With Triplet Constraints and Its Applications", IEEE Transactions
    on Image Processing 23(11), 2014.

Version 0.7.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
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
    3. Beyond the paper: the block step, which starts from (6) and takes many triplets at
       once; the check on held-out rows; other kinds of labels; given triplets; streams.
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
    3. A step is skipped if rounding could then break Theorem 1.
    4. `fit_compressed` takes U from a centred, randomised SVD of a sample of the rows.
    5. Algorithm 3's caller stops it: after `max_iter` cycles or, with a `tol`, once tau converges.
    6. The strategies "nearest", the default, and "ranking" are part 3, not the paper.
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

__version__ = "0.7.0"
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
_Cycles = Iterator[tuple[_Array, int]]  # after each cycle: the metric, and its number of updates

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
        The power to which all that was learned is raised, relative to the start: 0 is no
        learning, and 1 the metric as learned. That is the default with the paper's strategies.
        "nearest" and "ranking" by default keep the columns' weights whole, and let a check on
        held-out rows choose a power for the rest; a UserWarning says if that is 0. From 25 rows
        for each column on, the power lies between that choice and 1. An `init` comes back
        unchanged unless those rows gain. If the rows are too few to hold any out, the power is
        0.4, or less with an `init`.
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
        The number of cycles: 10 with the paper's strategies. With "nearest" and "ranking" it
        grows as the root of the rows for each column, from 4 to 32. Fewer save time, and more can
        gain on a large table. The check's own cycles are not counted.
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
    standardize: bool = True,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> _Array:
    """Learn a metric from judgements of the kind "a is more like b than like c".

    `triplets` is (m, 3), and holds row indices of X: the anchor, the similar row, the
    dissimilar row. Where one question has several answers, that of the majority counts, once.

    The fit starts from a closed form, which `init` replaces, and takes `max_iter` block steps on
    all the triplets. By default that number grows with the similar pairs for each column, up to
    12. Triplets that look mined for being hard get one step. If even the learned metric leaves
    their similar rows no nearer than random ones, they may be swapped: the start is returned with
    a UserWarning, unless you pass a `strength`. The rest is as in `fit`.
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
    weighs_columns = standardize is None or bool(standardize)
    if standardize is None:
        standardize = not sparse.issparse(data)
    if basis is None and init is None:
        scale = _scale(data, options) if standardize else np.ones(d)
        rank = _check_count(rank, "rank")
        start = _Start(scale, rank=rank, weighs_columns=weighs_columns, is_compressed=True)
    else:
        start = _compressed_start(d, basis, init)
    return _fit(data, labels, start, options)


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
            start = _compressed_start(X.shape[1], basis, init)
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
    bring M within about 1e-10 of I or make it nearly singular.
    """
    data = _floats(_check_table(X))
    given = _check_indices(triplets, "triplets", 3, len(data))
    start = _check_between(M, "M", data.shape[1])
    rho = _check_number(rho, "rho")
    return _one_pass(start, data, given, rho, _check_number(alpha, "alpha", 0, 1))[0]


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
    rho_bar = _rho_bar(basis, data, given, _check_number(rho, "rho"))
    return _algorithm_2(start, basis, data, given, rho_bar, _check_number(alpha, "alpha", 0, 1))[0]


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
    is_tiny: bool,
) -> int:
    """Algorithm 1, in place. Returns the number of updates.

    Eta needs ``B = (I - M)^-1 M``. As ``B^-1 = M^-1 - I``, equation (6) moves B just as it does
    M, and so does equation (7). If M `is_tiny`, B is the same array as M (departure 1). `inverse`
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

        Bp, Bq = (Mp, Mq) if is_tiny else _multiply(B, p, q)
        eta = alpha / _dot(q, Bq)  # q'Bq is the paper's tr(B qq')
        u, v = _equation_7(eta, p, q, Bp, Bq)
        change = eta * (p * p - q * q)  # the diagonal of equation (6)
        if _is_safe(B, u, v, inverse, inverse + change):
            _take_step(B, u, v)
            if not is_tiny:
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


def _one_pass(
    start: _Array, X: _Array, triplets: _Array, rho: Any, alpha: float, is_tiny: bool = False
) -> tuple[_Array, int]:
    """Run `_algorithm_1` from a start between 0 and I; return the new M, and the updates.

    If `is_tiny`, M stands for a tiny multiple of itself (departure 1), and may be of any size.
    """
    identity = np.eye(len(start))
    M = start.copy()
    B = M if is_tiny else _symmetric(np.linalg.solve(identity - M, M))
    inverse = np.linalg.inv(M).diagonal().copy()
    rho = np.full(len(triplets), rho)
    updates = 0
    for piece in _pieces(len(triplets), _PIECE_WORK // M.size):
        updates += _algorithm_1(M, B, inverse, X, triplets[piece], rho[piece], alpha, is_tiny)
    M = _symmetric(M)
    if is_tiny or _is_between(M):
        return M, updates

    # After very many steps at the bounds, rounding can part M from B. B is the sounder.
    M = _symmetric(np.linalg.inv(identity + np.linalg.inv(B)))
    return M if _is_between(M) else start, updates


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
    F: _Array,
    U: _Array,
    X: Any,
    triplets: _Array,
    rho_bar: Any,
    alpha: float,
    is_tiny: bool = False,
) -> tuple[_Array, int]:
    """Algorithm 2: return the new F of equation (8), and the updates.

    By Theorem 2, M and F are equally far from their last values. So equation (9) is equation (7)
    on the coordinates ``X @ U``, with rho-bar as the margin.
    """
    return _one_pass(F, X @ U, triplets, rho_bar, alpha, is_tiny)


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
_TIE = 1.5e-14  # distances that differ by a smaller share, beside their noise, are equal
_LEAST_ERROR = 64  # of a distance, in units of the last digit
_LEAST_PIECE = 32  # rows of D; a product of fewer is slow
_NUDGE = 1e-12  # the share by which a diagonal is raised, so that a singular M has a root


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
        tau = Theta.sum()
        shares = Theta / max(tau, 1)  # row i anchors Theta_i / tau * N triplets
        triplets = _draw_triplets(shares, boundary, N, rng)
        M, updates = _algorithm_1_or_2(X, M, U, triplets, rho, alpha)
        yield M, updates


def _algorithm_1_or_2(
    X: Any, M: _Array, U: _Array | None, triplets: _Array, rho: float, alpha: float
) -> tuple[_Array, int]:
    if U is None:
        return _one_pass(M, X, triplets, rho, alpha, is_tiny=True)  # Algorithm 1
    return _algorithm_2(M, U, X, triplets, rho, alpha, is_tiny=True)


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
        Theta_i = _disorder_of_row(i, distances.copy(), noise, own)
        return np.append(Theta_i, _boundary_choices(i, distances, noise, own))

    table = _for_each_row(both, D, y, n_jobs)
    return table[:, 0], table[:, 1:]


def _disorder_of_row(i: int, distances: _Array, noise: float, own: _Array) -> int:
    """Count the exchanges that would bring a row's own class to the front, as in figure 3.

    Each classmate must pass every row of another class that is nearer.
    """
    P = np.sort(distances[own])[1:]  # the first is the row itself
    Q = distances
    Q[own] = np.inf
    Q.sort()
    return Q.searchsorted(P * (1 - _TIE) - noise).sum()  # a classmate wins a tie


def _boundary_choices(i: int, distances: _Array, noise: float, own: _Array) -> _Array:
    """Return row i's farthest classmates, and then its nearest rows of other classes."""
    distances[i] = -np.inf  # a row is not its own classmate
    count = min(_SIMILAR_CHOICES, len(own) - 1)
    farthest = np.full(_SIMILAR_CHOICES, _NO_ROW)
    farthest[:count] = own[np.argpartition(distances[own], -count)[len(own) - count :]]
    distances[own] = np.inf
    return np.concatenate([farthest, _least(distances, noise, _DISSIMILAR_CHOICES)])


@_jit
def _least(distances: _Array, noise: float, count: int) -> _Array:
    """Return where the least distances lie, in order. Copies, up to `noise`, are left out."""
    places = np.full(count, _NO_ROW)
    least = np.full(count, np.inf)
    for place, distance in enumerate(distances):
        if noise < distance < least[-1]:
            for nth in range(count):  # each keeps the nearer, and hands on the other
                if distance < least[nth]:
                    least[nth], distance = distance, least[nth]
                    places[nth], place = place, places[nth]
    return places


def _draw_triplets(shares: _Array, choices: _Array, N: int, rng: _Rng) -> _Array:
    """Draw N triplets in random order. Each row anchors its share, from its own choices."""
    similar, dissimilar = np.hsplit(choices, [_SIMILAR_CHOICES])
    counts = np.column_stack([np.sum(rows != _NO_ROW, axis=1) for rows in (similar, dissimilar)])
    is_usable = counts.all(axis=1)
    if not is_usable.any():
        return np.empty((0, 3), np.int64)
    shares = np.where(is_usable, shares, 0)
    edges = np.cumsum(shares if shares.any() else is_usable, dtype=float)  # with no disorder, alike

    # Equal strides through the shares give each anchor its due, to within one.
    strides = rng.permutation(N) + rng.uniform(*_STRIDE_OFFSETS)
    i = np.searchsorted(edges, strides * (edges[-1] / N))
    nth_similar, nth_dissimilar = (rng.random((N, 2)) * counts[i]).astype(int).T
    return np.column_stack([i, similar[i, nth_similar], dissimilar[i, nth_dissimilar]])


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
    """Run Algorithm 3 as the experiments do. "static" and "random" are what they compare it to."""
    N = _TRIPLETS_PER_ROW * len(y)
    rho = 0.0  # with a U, they set rho-bar itself to zero
    if U is None:
        low, high = _distance_percentiles(X @ _root(M), _MARGIN_PERCENTILES, rng)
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


def _distance_percentiles(E: _Array, levels: tuple[int, int], rng: _Rng) -> _Array:
    """Return percentiles of the distances among the rows of E, or among a sample of them."""
    E = _centred(E[rng.permutation(len(E))[:_PERCENTILE_ROWS]])
    D = _pairwise(E, E)[np.triu_indices(len(E), 1)]
    return np.percentile(D.clip(0), levels)


# ---- Small helpers, the same in both modules

_PIECE_ENTRIES = 2**20  # of a temporary array, which then takes 8 MiB
_PIECE_WORK = 2**22  # entries of a matrix that a kernel may visit before Ctrl-C must be heard
_NEGLIGIBLE = 1e-100  # added to a sum that may be zero, before dividing by it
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


class _Start(NamedTuple):
    """The metric that a fit starts from: ``R R'`` on `X / scale`, or along U if there is one."""

    scale: _Array
    R: _Array | None = None  # the root of a caller's `init`; None stands for I
    U: _Array | None = None
    rank: int | None = None  # of the U that the fit is to find; None if it is to find none
    weighs_columns: bool = False
    is_compressed: bool = False  # the caller gets the metric along U, and nothing d x d

    def coordinates(self, Z: Any) -> _Array:
        """Map rescaled rows to where this metric is the Euclidean one."""
        for basis in self.U, self.R:
            if basis is not None:
                Z = _product(Z, basis)
        return Z


def _fit_by_blocks(X: Any, labels: _Labels, start: _Start, options: _Options) -> Any:
    """The default fit: prepare a pool of rows, check that learning helps, and learn."""
    rng = options.rng
    pool = _pool(X, labels.partitions(rng)[0], labels.groups, rng)
    labels = labels.of(pool)
    Z = _tame(_rescaled(X, pool, start.scale))
    weights = np.ones(X.shape[1], np.float32)
    if start.weighs_columns:
        weigh = _diagonal_steps if start.is_compressed else _column_weights
        weights = weigh(Z, labels, options)
        Z = _times_columns(Z, weights)
    classes = labels.partitions(rng)[0]
    start = _with_directions(start, Z, classes, rng)
    Y = _centred(start.coordinates(Z)).astype(np.float32)  # a sparse Z was not centred

    # From here on the start is the identity, and a metric is a plain matrix F on Y.
    due = _cycle_count(classes, X.shape[1])  # all columns count: U was fitted to these rows too
    power = 1.0  # of F alone; a caller's strength raises the columns' weights too
    if options.strength is None:
        power = _checked_power(Y, labels, due, start.R is not None, options)
    cycles = islice(_cycles(Y, labels, due, options), options.max_iter or due)

    def result(F: _Array) -> Any:
        if start.U is not None and start.R is None:  # a new F must outweigh the part outside U
            F = F * _inside_gain(Z, Y, F)
        return _in_callers_units(start, weights, _raised(F, power), options.strength)

    def tau(F: _Array) -> int:
        sample = labels.samples(_SAMPLE_ROWS, np.random.default_rng(0))[0]  # always the same
        return _total_disorder(_Distances(Y[sample.rows], F), sample.classes, options)

    return result(_run(cycles, result, options, tau))


def _cycles(Y: _Array, labels: _Labels, due: int, options: _Options, share: float = 1) -> _Cycles:
    """Draw fresh samples, step on their near triplets, and again; yield the mean metric so far.

    The cycles start from I, and go on for as long as the caller asks. Their samples have a
    `share` of the usual size, and later ones grow. Each starts from the last one's metric, but only
    for about n / 4d moves, after which that would fit the noise of the rows. Any further cycles
    all start from one metric, the mean before the last move.
    """
    rng = options.rng
    F = mean = last_start = np.eye(Y.shape[1])
    size = int(share * max(_SAMPLE_ROWS, _ROWS_PER_DIRECTION * len(F)))
    most_moves = due**2 // _LEAST_CYCLES  # as `due`, the default count, is the root of n / d
    for cycle in itertools.count(1):
        if cycle == most_moves:
            last_start = mean
        R = np.linalg.cholesky(F if cycle <= most_moves else last_start)
        blocks = []
        for sample in labels.samples(size, rng, options.strategy, _growth(cycle)):
            E = _product(Y[sample.rows], R)
            anchors = _draw(sample.classes, size, rng)
            blocks.append(_near_triplets(E, sample, options.n_jobs, anchors))
        T, updates = _after(_STEPS, _block_steps(blocks, options.alpha or _ALPHA))
        F = _definite_square(R @ T)
        mean = _running_mean(mean, F, cycle)
        yield mean, updates


def _after(count: int, rounds: _Cycles) -> tuple[_Array, int]:
    """Run `count` cycles or steps, and return what the last one yields."""
    return next(islice(rounds, count - 1, None))


# ---- The length of a fit, the same in both modules

_LEAST_CYCLES = 4  # fewer stop short even on a small table
_MOST_CYCLES = 32  # by default; more still gain on some large tables, but slowly
_MOST_GROWTH = 8  # of a sample, whose search takes time in proportion
_LEAST_WEIGHT = 1e-8  # of a direction, as a share of all; rounding would lose a lighter one
_RECENCY = 4  # the last cycle counts about this many times as much as in a plain mean


def _cycle_count(classes: _Array, d: int) -> int:
    """Return how many cycles some rows can bear before the metric fits their noise.

    That grows as the root of the rows for each column. A row with no classmate does not count.
    """
    sizes = np.bincount(classes)
    rows = sizes[sizes > 1].sum()
    return int(np.clip(np.sqrt(rows / d), _LEAST_CYCLES, _MOST_CYCLES))


def _growth(cycle: int) -> float:
    """Return how many times its first size a sample has. A denser one shows finer detail."""
    return np.clip(cycle / _LEAST_CYCLES, 1, _MOST_GROWTH)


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
    unit[unit == 0] = np.inf  # copies teach nothing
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
    Y: _Array, labels: _Labels, due: int, is_resumed: bool, options: _Options
) -> float:
    """Return the power to which F is raised after its `due` cycles; warn if that is 0.

    The columns' weights and U have seen the held-out rows, so only F is judged.
    """
    losses = _held_out_losses(Y, labels, options)
    if len(losses) < _LEAST_QUERIES:
        power = _UNCHECKED_POWER
        if is_resumed:  # an `init` counts as a sample's worth of rows, which a few must not undo
            power = min(power, len(Y) / _SAMPLE_ROWS)
        _say(options.verbose, f"check: power {power:.2g}, too few rows to hold out")
        return power

    # An `init` stays unless the queries gain, or a chain of warm starts would drift by chance.
    best = _best_power(losses, usual=0 if is_resumed else 1)
    power = _POWERS[best]

    # The check has made only the first cycles, which on a large table can lose before later ones
    # gain. So its choice holds only for their part of the fit, and the other part keeps power 1.
    if not is_resumed:
        part = _LEAST_CYCLES / due
        power = part * power + (1 - part)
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


def _held_out_losses(Y: _Array, labels: _Labels, options: _Options) -> _Array:
    """Learn without one fold, and then without others, until enough queries have been scored."""
    losses = np.empty((0, len(_POWERS)))  # a row for each query
    for taught, queries, candidates in _folds(labels, options.rng):
        cycles = _cycles(Y[taught], labels.of(taught), _LEAST_CYCLES, options, _CHECK_SHARE)
        F, _ = _after(_LEAST_CYCLES, cycles)
        losses = np.vstack([losses, _losses(Y, F, labels, queries, candidates, options)])
        if len(losses) >= (_ENOUGH_QUERIES if len(Y) > _SAMPLE_ROWS else _ENOUGH_OF_FEW):
            break
    return losses


def _best_power(losses: _Array, usual: float) -> int:
    """Return the place in `_POWERS` of the best one that clearly beats the usual, or of that."""
    place = _POWERS.tolist().index(usual)
    gains = losses[:, [place]] - losses
    errors = np.where(usual > _POWERS, _ERRORS_FOR_LESS, _ERRORS_FOR_MORE)
    is_eligible = gains.mean(axis=0) > errors * _standard_error(gains)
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
        samples = []
        for number in range(count):
            classes = partitions[number % len(partitions)]
            rows = _draw(classes, int(each * growth), rng)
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


# ---- Preparing the rows, the same in both modules

_POOL_ROWS = 2**16  # that a fit learns from; its samples could not make use of more
_POOL_CELLS = 2**23  # which bound the memory of a wide pool, unless too few rows would be left
_MOST_LEAD = 4  # times the rest of its class that one group may have in the pool
_ENOUGH_ROWS = 4096  # to stand for all in a scale, a scatter or a basis, to a few per cent
_WILD = 30  # a value this many times a typical row's length may be a code, such as -9999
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
    n = len(classes)
    _, part, sizes = np.unique(classes * n + groups, return_inverse=True, return_counts=True)
    own = sizes[part]  # the rows that share each row's class and group
    rest = np.bincount(classes)[classes] - own
    chance_to_stay = np.where(rest == 0, 1, _MOST_LEAD * rest / own)
    rows = np.flatnonzero(rng.random(n) < chance_to_stay)
    return rows[_draw(classes[rows], _pool_size(X), rng)]


def _pool_size(X: Any) -> int:
    """Return how many rows like these a pool holds. Of sparse ones, only stored cells count."""
    return int(np.clip(_POOL_CELLS * X.shape[0] / (X.size + 1), _ENOUGH_ROWS, _POOL_ROWS))


def _tame(Z: Any) -> Any:
    """Return rescaled rows as float32, at a typical length of 1 and with wild values at the centre.

    Nothing later need then guard against a huge cell. Z itself is overwritten.
    """
    Z /= _typical_length(Z) or 1
    Z[Z > _WILD] = 0
    Z[Z < -_WILD] = 0
    return Z.astype(np.float32)


def _column_weights(Z: _Array, labels: _Labels, options: _Options) -> _Array:
    """Give more weight to the columns that clearly part the classes, and less to others.

    A useful column makes up more of the distance to an anchor's near dissimilar rows than
    of that to its similar ones. A t-test over the anchors tells that from chance. With one
    number a column to learn, it finds a few real columns among many, where a full matrix
    would fit the noise first.
    """
    weights = np.ones(Z.shape[1], np.float32)
    for _ in range(_COLUMN_ROUNDS):
        gains = []
        for sample in labels.samples(_COLUMN_ROWS, options.rng):
            E, anchors, near = _near_triplets(Z[sample.rows] * weights, sample, options.n_jobs)
            own = E[anchors]
            shares = np.zeros((2, *own.shape), np.float32)  # (kind, anchor, column)
            for nth in range(_NEIGHBOURS):
                shares += (E[near[:, nth]] - own) ** 2
            shares /= shares.sum(axis=2, keepdims=True)
            gains.append(shares[_DISSIMILAR] - shares[_SIMILAR])
        gain = np.concatenate(gains)  # (anchors, columns)
        if len(gain):
            t = gain.mean(axis=0) / (_standard_error(gain) + _NEGLIGIBLE)
            change = _COLUMN_RATE * _beyond(t, _CHANCE)
            weights *= np.exp(change.clip(-_COLUMN_LIMIT, _COLUMN_LIMIT))
    return weights


def _standard_error(values: _Array) -> _Array:
    """Return the standard error of each column's mean."""
    return values.std(axis=0, dtype=float) / np.sqrt(len(values))


def _beyond(evidence: _Array, chance: float) -> _Array:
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
    that. The t-test of `_column_weights` will not do, as most such columns are too rare to pass.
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
    return weights


def _diagonal_sums(E: Any, sample: _Sample, n_jobs: int) -> _Array:
    """Return the diagonals of Sp and Sq, for the near triplets among a sample's rows E."""
    D = _wide_pairwise(E, E)
    noise = _PRODUCT_ROUNDING * (E * E).sum(axis=1)
    anchors, near = _search(partial(D.take, axis=1), noise, sample, np.arange(len(D)), n_jobs)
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


def _fit_given(X: _Array, triplets: _Array, start: _Start, options: _Options) -> Any:
    """Start from what the triplets' pairs say, and take block steps on all the triplets."""
    rng = options.rng
    i, j, k = triplets.T
    questions = np.column_stack([i, np.minimum(j, k), np.maximum(j, k)])
    triplets = np.unique(triplets[_is_majority(questions, np.sign(k - j))], axis=0)
    pool, triplets = _pool_of_given(triplets, len(X), rng)
    Z = _tame(_rescaled(X, pool, start.scale))
    similar = triplets[:, :2]
    dissimilar = triplets[:, ::2]
    E = start.coordinates(Z)
    is_mined = _share_nearer(E, similar, dissimilar, rng) < _MINED
    classes = _joined_classes(similar, dissimilar, len(Z)) if is_mined else None
    if classes is not None:
        triplets = _random_triplets(classes, len(triplets), rng)
        similar = triplets[:, :2]

    weights = np.ones(X.shape[1], np.float32)
    R = np.eye(E.shape[1])
    if start.R is None:  # an `init` takes the place of the closed form
        weights, start, R = _closed_form(Z, similar, dissimilar, start, rng)
        E = _product(start.coordinates(Z * weights), R)
    alpha = options.alpha or _ALPHA * min(len(triplets) / _FULL_STEP_TRIPLETS, 1)
    count = options.max_iter or (1 if is_mined else _step_count(similar, E.shape[1]))
    _say(options.verbose, f"triplets: {'mined' if is_mined else 'not mined'}, steps {count}")
    steps = islice(_block_steps([_given_block(E, triplets)], alpha), count)

    def result(T: _Array, strength: float | None = options.strength) -> Any:
        return _in_callers_units(start, weights, R @ T @ T.T @ R.T, strength)

    T = _run(steps, result, options)
    is_trusted = options.strength is not None or not is_mined
    if is_trusted or _is_sound(_product(E, T), similar, dissimilar, classes, rng):
        return result(T)
    return result(T, strength=0)


def _given_block(E: _Array, triplets: _Array) -> _Block:
    """Make each triplet an anchor with one row of each kind."""
    places = triplets.T.copy()
    return _Block(E, places[0], places[1:, None])


def _step_count(similar: _Array, d: int) -> int:
    """Return how many steps triplets can bear. Those that share a similar pair count as one."""
    pair_count = len(np.unique(similar, axis=0))
    return int(np.clip(np.sqrt(pair_count / (_PAIRS_PER_COLUMN * d)), 1, _MOST_STEPS))


# ---- What given pairs say, the same in both modules
#
# `similar` and `dissimilar` are (m, 2) row numbers. The rows of P and Q are their differences.

_MINED = 0.47  # if the start meets a smaller share of them, judgements were picked for being hard
_CONFLICTS = 0.05  # the share of dissimilar pairs that may lie within what is taken for a class
_LARGE_CLASSES = 0.15  # hold this share of shuffled pairs, which is far above `_CONFLICTS`
_SOUND = 0.6  # the least share in which similar pairs must beat random ones, once learned,
_MOST_CHANCE = 0.3  # and the most that is added to it for chance
_LEAST_SPREAD = 0.1  # as a share of the mean, lest a column where pairs agree take all the weight
_ROWS_PER_VARIANCE = 8  # of the similar pairs; fewer make a direction look narrow by chance
_LEAST_VARIANCE = 1e-3  # as a share of the mean, for a direction in which they agree exactly
_EUCLIDEAN_SHARE = 0.05  # that every direction keeps, or weak pairs would only inflate noise
_HALF_POWER_COLUMNS = 60  # more columns fit more noise, so at this many only the root is kept


def _is_majority(questions: _Array, answers: _Array) -> _Array:
    """Mark the answers, each +1 or -1, that are not outvoted by others to the same question."""
    _, question = np.unique(questions, axis=0, return_inverse=True)
    question = question.ravel()
    lead = np.bincount(question, answers)
    return answers * lead[question] >= 0


def _pool_of_given(given: _Array, n: int, rng: _Rng) -> tuple[_Array, _Array]:
    """Return the rows that were judged and some others, and the judgements as places among them."""
    pool = np.union1d(given, _enough_of(np.arange(n), rng))
    return pool, np.searchsorted(pool, given)


def _differences(E: _Array, pairs: _Array) -> _Array:
    return E[pairs[:, 0]] - E[pairs[:, 1]]


def _share_nearer(E: _Array, first: _Array, second: _Array, rng: _Rng) -> Any:
    """Return the chance that one of the first pairs is no farther than one of the second."""
    P, Q = (_differences(E, rng.choice(pairs, _ENOUGH_ROWS)) for pairs in (first, second))
    return np.mean(_squared_norms(P) <= _squared_norms(Q))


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


def _is_sound(
    E: _Array, similar: _Array, dissimilar: _Array, classes: _Array | None, rng: _Rng
) -> bool:
    """Tell mined judgements from swapped ones, which look the same at the start; warn of those.

    They are sound if they join up into a few large `classes`, which swapped ones would deny.
    Otherwise learning must have brought the similar pairs nearer than random ones, in E.
    """
    if classes is not None:
        first, second = classes[dissimilar.T]
        if np.mean(first == rng.permutation(second)) > _LARGE_CLASSES:
            return True

    # Random pairs are made by shuffling the partners, of each kind in turn. Similar pairs then
    # mostly stay similar if one class holds most rows, and mined dissimilar ones stay near.
    share = max(
        _share_nearer(E, similar, rng.permuted(kind, axis=0), rng) for kind in (similar, dissimilar)
    )
    by_chance = min(2 * E.shape[1] / len(dissimilar), _MOST_CHANCE)  # a few are easily met
    if share >= _SOUND + by_chance:
        return True
    _warn(
        "even after learning, the similar rows are hardly nearer than random ones, so the starting "
        "metric is returned. Similar and dissimilar may be swapped, or many may be wrong answers; "
        "to learn all the same, pass strength=1 to ldmlt or a gamma to smml"
    )
    return False


def _closed_form(
    Z: _Array, similar: _Array, dissimilar: _Array, start: _Start, rng: _Rng
) -> tuple[_Array, _Start, _Array]:
    """Return the columns' weights, the start with its U, and a metric's root R on its coordinates.

    Small steps cannot turn the axes on a few judgements, so the steps begin from these.
    """
    similar = _enough_of(similar, rng)
    P = _differences(Z, similar)
    Q = _differences(Z, _enough_of(dissimilar, rng))
    weights = _pair_weights(P, Q) if start.weighs_columns else np.ones(Z.shape[1], np.float32)
    Z = _less_its_mean(_enough_of(Z, rng))
    start = _with_directions(start, Z * weights, np.zeros(len(Z), int), rng)
    P, Q, Y = (start.coordinates(rows * weights) for rows in (P, Q, Z))
    values, axes = np.linalg.eigh(_contrast(P, Q, np.sqrt(2) * Y, len(np.unique(similar))))
    power = _HALF_POWER_COLUMNS / (_HALF_POWER_COLUMNS + len(weights))
    return weights, start, axes * values ** (power / 2)


def _pair_weights(P: _Array, Q: _Array) -> _Array:
    """Weigh each column by how much more the differences Q spread in it than the differences P."""
    spreads = np.array([np.mean(P**2, axis=0), np.mean(Q**2, axis=0)], float)
    in_P, in_Q = spreads + _LEAST_SPREAD * spreads.mean() + _NEGLIGIBLE
    standard_error = np.sqrt(2 / len(P) + 2 / len(Q))
    evidence = _beyond(np.log(in_Q / in_P), _CHANCE * standard_error)
    return np.exp(evidence / 2, dtype=np.float32)


def _contrast(P: _Array, Q: _Array, strangers: _Array, row_count: int) -> _Array:
    """Return a metric that stresses where random pairs differ more than similar ones do.

    With Sp the scatter of P, and S that of random pairs, which the `strangers` have, it is I
    plus a multiple of the positive part of ``Sp^-1 - S^-1``. The `row_count` rows that make up P
    can measure only the largest variances of Sp, so the last of those is added to all.
    """
    if not P.any():  # copies say nothing
        return np.eye(P.shape[1])
    variances, axes = _scatter(P)
    last_measured = variances[-min(row_count // _ROWS_PER_VARIANCE + 1, len(variances))]
    variances += last_measured + _LEAST_VARIANCE * variances.mean()
    whitening = axes / np.sqrt(variances)  # after which Sp is I
    spread, axes = _scatter(strangers @ whitening)
    directions = whitening @ axes

    # Where the dissimilar pairs agree too, as all those of one site do, that says nothing.
    stretch = np.mean(strangers**2) / (np.mean(Q**2, dtype=float) + _NEGLIGIBLE)
    shown = stretch * np.mean((Q @ directions) ** 2, axis=0)
    positive_part = 1 - 1 / np.minimum(spread, shown).clip(1)
    stress = positive_part * variances.mean() / _EUCLIDEAN_SHARE
    return np.eye(len(axes)) + directions * stress @ directions.T


def _scatter(Z: _Array) -> tuple[_Array, _Array]:
    """Return the eigenvalues and eigenvectors of the mean of zz' over the rows of Z."""
    Z = _floats(Z)
    variances, axes = np.linalg.eigh(Z.T @ Z / len(Z))
    return variances.clip(0) + _NEGLIGIBLE, axes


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
_MOST_LOG = 14  # of a raised eigenvalue, either way, so that rounding leaves M definite


def _fit(X: Any, labels: _Labels, start: _Start, options: _Options) -> Any:
    if options.strategy in _BLOCK_STRATEGIES:
        return _fit_by_blocks(X, labels, start, options)
    return _fit_by_algorithm_3(X, labels.y, start, options)


def _fit_by_algorithm_3(X: Any, y: _Array, start: _Start, options: _Options) -> Any:
    """Rescale the rows, run the paper's experiment, and bring its result back to X's units."""
    rng = options.rng
    if start.is_compressed and start.rank:
        some = _at_most_1(_rescaled(X, _draw(y, _ENOUGH_ROWS, rng), start.scale))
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


def _run(
    cycles: _Cycles, result: Callable[[_Array], Any], options: _Options, tau: Any = None
) -> _Array:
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
    if options.tol is not None:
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


def _raised(F: _Array, exponent: float) -> _Array:
    """Do as `_power`, within bounds that keep the result definite at any exponent."""
    if exponent == 1:
        return F
    values, vectors = np.linalg.eigh(F)
    return vectors * _bounded_power(values, exponent) @ vectors.T


def _bounded_power(values: _Array, exponent: float) -> _Array:
    logs = np.log(np.maximum(values, _NEGLIGIBLE, dtype=float))
    return np.exp(np.clip(exponent * logs, -_MOST_LOG, _MOST_LOG))


def _dense_start(X: _Array, init: Any, standardize: bool, options: _Options) -> _Start:
    """Start from `init`, or from the columns' scale."""
    if init is not None:
        scale, C = _check_init(init, _scale(X, options))
        return _Start(scale, _definite_root(C))
    n, d = X.shape
    scale = _scale(X, options) if standardize else np.ones(d)
    rank = _MOST_DIRECTIONS if d > min(n, _MOST_DIRECTIONS) else None
    return _Start(scale, rank=rank, weighs_columns=bool(standardize))


def _compressed_start(d: int, basis: Any, init: Any) -> _Start:
    """Start from a caller's basis, or from an earlier result."""
    U = None if basis is None else _check_basis(basis, "basis", d)
    if init is None:
        return _Start(np.ones(d), U=U, is_compressed=True)
    if not isinstance(init, CompressedMetric):
        raise TypeError(f"init must be a CompressedMetric here; got {type(init).__name__}")
    init = _check_compressed(init, d)
    if U is not None and (U.shape != init.U.shape or not np.allclose(U, init.U, atol=_SLACK)):
        raise ValueError("basis differs from init.U; pass init alone, which holds its basis")
    return _Start(init.scale, _definite_root(init.F), init.U, is_compressed=True)


def _definite_root(F: _Array) -> _Array:
    """Return the root of a caller's F, which may be singular, after making it definite."""
    return _root(_power(F, 1) + _RIDGE * np.eye(len(F)))


def _scale(X: Any, options: _Options) -> _Array:
    """Return what the columns are divided by. Of a sparse X, a few are made dense at a time."""
    if sparse.issparse(X):
        X = X.tocsc()
        scale = np.full(X.shape[1], _CONSTANT_SCALE)
        filled = np.flatnonzero(np.diff(X.indptr))
        for piece in _pieces(len(filled), _PIECE_ENTRIES // X.shape[0]):
            scale[filled[piece]] = _scale(X[:, filled[piece]].toarray(), options)
        return scale
    if options.strategy in _BLOCK_STRATEGIES:
        return _starting_scale(X, options.rng)
    return _by_column(np.std, X)


def _rescaled(X: Any, rows: _Array, scale: _Array) -> Any:
    """Return some rows of `X / scale` as a new array, centred unless it is sparse."""
    if sparse.issparse(X):
        return X[rows] @ _sparse_diagonal(1 / scale)
    Z = _floats(X[rows])
    Z -= _centre(Z)
    Z /= scale
    return Z


def _times_columns(Z: Any, factors: _Array) -> Any:
    """Multiply each column by its factor. A dense Z is overwritten, to save memory."""
    if sparse.issparse(Z):
        return (Z @ _sparse_diagonal(factors)).sorted_indices()  # which subtract faster
    Z *= factors
    return Z


def _typical_length(Z: Any) -> float:
    """Return the size of a typical row. For sparse ones that is the median of those with cells."""
    if not sparse.issparse(Z):
        return _spread_of_rows(Z)
    squares = (Z * Z).sum(axis=1)
    return np.sqrt(np.median(squares[squares > 0])) if squares.any() else 0


def _at_most_1(Z: Any) -> Any:
    """Shrink all values alike, so that products of many stay finite."""
    return Z / (abs(Z).max() or 1)


def _sparse_diagonal(entries: _Array) -> Any:
    return sparse.dia_array((entries, 0), (len(entries), len(entries)))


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
        similar = _least(to_classmates, noise, _SIMILAR_CHOICES)
        return np.concatenate([similar, _least(distances, noise, _DISSIMILAR_CHOICES)])

    return _draw_triplets(np.ones(len(y)), _for_each_row(choices, D, y, n_jobs), N, rng)


# ---- The starting scale, the same in both modules

_SUSPECT_SHARE = 0.1  # of a column's values, the farthest from its median, may be codes
_JUMP = 10  # such as -9999, if they lie this many times as far out as the next value
_CONSTANT = 1e-13  # a column that varies by less than this share of its size is constant
_CONSTANT_SCALE = 1e100  # given to such a column: its unit is unknown, so it must not count
_UNSEEN = _CONSTANT_SCALE**-0.5  # of an ordinary weight; a lighter one was constant for `init`


def _starting_scale(X: _Array, rng: _Rng) -> _Array:
    """Return how much two rows typically differ in each column, if they differ.

    For a continuous column that is its standard deviation. Every 0/1 column gets the same
    scale, however rare its ones, where z-scores would inflate the rare ones.
    """
    scale = _by_column(_typical_difference, _enough_of(X, rng))
    is_flat = scale == _CONSTANT_SCALE  # but the other rows may hold a rare value
    scale[is_flat] = _by_column(_typical_difference, X[:, is_flat])
    return scale


def _by_column(spread_of: Callable[..., _Array], X: _Array) -> _Array:
    """Measure the spread of the columns, a few at a time, from their sorted deviations."""
    scale = np.empty(X.shape[1])
    for piece in _pieces(X.shape[1], _PIECE_ENTRIES // len(X)):
        columns = np.sort(_floats(X.T[piece]))
        medians = columns[:, len(X) // 2]
        spread = spread_of(columns - medians[:, None], axis=1)
        least_spread = _CONSTANT * np.abs(medians) + 1 / _MOST_VALUE
        scale[piece] = np.where(spread > least_spread, spread, _CONSTANT_SCALE)
    return scale


def _typical_difference(deviations: _Array, axis: int) -> _Array:
    """Return the root of each column's variance over the chance that two rows differ in it."""
    n = deviations.shape[axis]
    is_new_value = np.diff(deviations, prepend=-np.inf) > 0
    smaller_values = np.maximum.accumulate(np.where(is_new_value, np.arange(n), 0), axis)
    chance_to_differ = 2 * smaller_values.sum(axis) / max(n * (n - 1), 1)
    spread = deviations.std(axis, where=~_are_codes(deviations))
    return spread / np.sqrt(chance_to_differ + _NEGLIGIBLE)


def _are_codes(deviations: _Array) -> _Array:
    """Mark the values that lie beyond the first wide jump among a column's farthest ones."""
    sizes = np.abs(deviations)
    suspects = int(np.ceil(_SUSPECT_SHARE * sizes.shape[1]))
    farthest = np.sort(sizes)[:, -suspects - 1 :]
    is_jump = farthest[:, 1:] > _JUMP * farthest[:, :-1]

    # In a column of mostly one value, codes must be the fewer of the others.
    rank_from_top = np.arange(is_jump.shape[1], 0, -1)
    is_jump &= 2 * rank_from_top <= np.count_nonzero(sizes, axis=1, keepdims=True)
    return sizes >= farthest[:, 1:].min(axis=1, where=is_jump, initial=np.inf, keepdims=True)


def _spread_of_rows(Z: _Array) -> Any:
    """Return how far two rows typically lie apart: codes do not add to it, nor copies lower it."""
    spreads = _by_column(_typical_difference, Z[:: len(Z) // _ENOUGH_ROWS + 1])
    return np.linalg.norm(spreads[spreads != _CONSTANT_SCALE])


def _check_init(init: Any, scale: _Array) -> tuple[_Array, _Array]:
    """Return a scale, and a caller's `init` as a metric of unit diagonal on `X / scale`.

    A column that was constant when `init` was learned joins alone, at an ordinary weight.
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
_LANES = 128  # anchors that are searched side by side; their distances then stay in the cache
_HEATS = 512  # among which a search deals the rows; with so many, two near ones seldom share one
_INFINITE = np.float32(np.inf).view(np.int32)  # the key of an empty slot
_NEVER = np.int32(2**31 - 1)  # the key of a row that is passed over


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
    classes = _lone_rows_as_one(classes)
    small_codes = classes.astype(np.min_scalar_type(classes.max(initial=0)))  # which sort faster
    rows = np.argsort(small_codes, kind="stable")
    if len(rows) <= size:
        return rows
    sizes = np.bincount(classes)
    sizes = sizes[sizes > 0]
    due = size * np.maximum(sizes / len(rows), _EVEN_SHARE / len(sizes))
    quota = np.minimum(sizes, np.maximum(due, _HAND)).astype(int)
    quota[rng.random(len(sizes)) >= due / quota] = 0  # a class that is due less takes its chance

    # Cut each class into as many stretches as its quota, from any row on; draw a row from each.
    owner = np.repeat(np.arange(len(sizes)), quota)  # the class of each stretch
    stretch = np.arange(len(owner)) - np.searchsorted(owner, owner)
    low = stretch * sizes[owner] // quota[owner]
    high = (stretch + 1) * sizes[owner] // quota[owner]
    nth = (rng.integers(sizes)[owner] + rng.integers(low, high)) % sizes[owner]
    firsts = np.cumsum(sizes) - sizes
    return rows[firsts[owner] + nth]


def _lone_rows_as_one(classes: _Array) -> _Array:
    """Make one class of the rows that have no classmate, lest they crowd out those that teach."""
    is_lone = np.bincount(classes)[classes] == 1
    return np.where(is_lone, 0, classes + 1)


def _enough_of(X: _Array, rng: _Rng) -> _Array:
    """Return X, or enough of its rows at random to stand for all."""
    return X if len(X) <= _ENOUGH_ROWS else X[rng.choice(len(X), _ENOUGH_ROWS, replace=False)]


def _near_triplets(E: _Array, sample: _Sample, n_jobs: int, anchors: Any = None) -> _Block:
    """Find the anchors' nearest rows of both kinds, but not their copies or their own group.

    The result lists those rows, and so stands for all the triplets that they make. By default
    every row is an anchor. Those that can make no triplet are left out.
    """
    if anchors is None:
        anchors = np.arange(len(E))
    left, right = _factors(E, E)
    noise = _ROUNDING * E.shape[1] * _squared_norms(E)
    return _Block(E, *_search(lambda own: left @ right[own].T, noise, sample, anchors, n_jobs))


def _search(
    distances: Callable[[_Array], _Array],
    noise: _Array,
    sample: _Sample,
    anchors: _Array,
    n_jobs: int,
) -> tuple[_Array, _Array]:
    """Return a block's anchors and near rows, given the float32 `distances` to a few anchors."""
    tags = np.array([sample.classes, sample.groups], np.int32)

    def search(piece: slice) -> list[_Array]:
        own = anchors[piece]
        D = distances(own)
        dissimilar, Q = _nearest(D, noise[own], tags, own, _DISSIMILAR)

        # A near copy in the anchor's class would meet every margin, and teach nothing.
        floor = noise[own] + _NEAR_COPY * Q.sum(axis=0, where=np.isfinite(Q)) / _NEIGHBOURS
        similar, _ = _nearest(D, floor, tags, own, _SIMILAR)
        return [similar, dissimilar]

    near = np.dstack(_map(search, _pieces(len(anchors) or 1, _LANES), n_jobs))
    has_both = np.all(near[:, 0] != anchors, axis=0)
    return anchors[has_both], near.compress(has_both, axis=2)


def _nearest(
    D: _Array, floor: _Array, tags: _Array, anchors: _Array, kind: int
) -> tuple[_Array, _Array]:
    """Return the places and distances of each anchor's nearest rows of one kind, as (k, a).

    D is (rows, anchors), and `tags` holds the rows' classes and groups. Only the rows beyond an
    anchor's `floor` are tried.

    Floats above 0 are in the order of their bits. So a distance whose last bits give way to the
    row's place is one whole number, a key, that sorts by distance and says whose it is.
    """
    place_bits = np.int32(2 ** len(D).bit_length() - 1)
    slots = np.empty((_NEIGHBOURS, _LANES), np.int32)
    keys = slots[:, : len(anchors)]
    keys[:] = _INFINITE | anchors
    own_tags = tags.take(anchors, axis=1)
    _keep_least(D.view(np.int32), floor.view(np.int32), tags, own_tags, kind, ~place_bits, slots)
    return keys & place_bits, (keys & ~place_bits).view(np.float32)


@_jit
def _keep_least(
    D: _Array,
    floor: _Array,
    tags: _Array,
    own_tags: _Array,
    kind: int,
    distance_bits: int,
    slots: _Array,
) -> None:
    """Pass each row's key through each anchor's sorted slots; see `_nearest`.

    Nothing in the loop over the anchors branches, so it runs on many of them at once.
    """
    slots = slots.reshape((_NEIGHBOURS, _LANES))  # tells the compiler that they do not overlap
    winners = np.empty(len(floor), np.int32)
    for heat in range(min(_HEATS, len(D))):
        for a in range(len(floor)):
            winners[a] = _NEVER
        for place in range(heat, len(D), _HEATS):
            label = tags[0, place]
            group = tags[1, place]
            distances = D[place]
            for a in range(len(floor)):
                is_wanted = ((label != own_tags[0, a]) == kind) & (group != own_tags[1, a])
                key = np.int32((distances[a] & distance_bits) | place)
                key = key if is_wanted & (distances[a] > floor[a]) else _NEVER
                winners[a] = min(winners[a], key)
        for a in range(len(floor)):
            key = winners[a]
            for nth in range(_NEIGHBOURS):  # each slot keeps the lesser, and hands on the other
                kept = slots[nth, a]
                slots[nth, a] = min(kept, key)
                key = max(kept, key)


# ---- Distances for the caller


def _terms(M: Any, d: int) -> list[tuple[int, Any]]:
    """Write a metric as terms (sign, A), each of which adds ``sign * |z @ A|^2`` to a distance."""
    if not isinstance(M, CompressedMetric):
        return [(1, _components(M, d).T)]
    U, F, scale = _check_compressed(M, d)
    rescale = _sparse_diagonal(1 / scale)
    return [(1, rescale), (1, rescale @ U @ _power(F, 0.5)), (-1, rescale @ U)]  # equation (8)


def _accurate_distances(both: Any, n: int, terms: list[tuple[int, Any]]) -> _Array:
    """Return the distances from the first n rows of `both` to the others."""
    m = both.shape[0] - n
    D = np.zeros((n, m))
    norms = np.zeros((n, 1))
    for sign, A in terms:
        E = (both if sparse.issparse(both) else _centred(both)) @ A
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


def _components(M: Any, d: int | None, X: _Array | None = None) -> _Array:
    """Check a metric for d columns, and return its L, ordered as `components` says."""
    C, norms = _check_metric(M, "M", d)
    values, vectors = np.linalg.eigh(C)
    kept = values > _ROUNDING_VALUE * len(C) * values[-1]
    L = (vectors[:, kept] * np.sqrt(values[kept])).T * norms

    # Among equal eigenvalues rounding would pick the axes, and differently on each machine.
    spread = L * np.linspace(1, 1 + _RAMP, len(C))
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


def _warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called this module."""
    frame = sys._getframe()
    level = 1
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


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
_FOR_TAGS = _FOR_TARGETS + "; for tags, give ldmlt.fit a matrix of 0 and 1"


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
    is_index = np.isin(_floats(rows), np.arange(n))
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
    max_iter: int | None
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
    if not are_sets:
        classes = _check_classes(_dense(y), n)
        return _Labels(classes, _cut_classes, _check_groups(groups, n, np.arange(n), classes))

    sets = sparse.csr_array(_check_wide_rows(y, "y").astype(float))
    _require(shape[0] == n, "y", f"of {n} rows", shape)
    odd = np.setdiff1d(sets.data, (0, 1))
    if len(odd):
        raise ValueError(f"a matrix y must hold only 0 and 1, but has {odd[0]:g}{_FOR_TARGETS}")
    if not any(1 < count < n for count in sets.sum(axis=0)):
        raise ValueError("y needs a label that two or more rows have, but not all")
    return _Labels(sets, _cut_label_sets, _check_groups(groups, n, *sets.nonzero()))


def _check_target(y: Any, groups: Any, n: int) -> _Labels:
    """Read y as one number for each row."""
    levels = _levels(_check_array(_check_labels(y, n, "y", _FOR_TARGETS), "y"))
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
