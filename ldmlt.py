"""LDMLT: learn a Mahalanobis metric from triplets with the LogDet divergence.

    J. Mei, M. Liu, H. R. Karimi and H. Gao, "LogDet Divergence-Based Metric
    Learning With Triplet Constraints and Its Applications", IEEE Transactions
    on Image Processing 23(11), 2014.

Version 0.5.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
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
    (7)  gamma = M - eta Mpp'M / (1 + eta p'Mp)        the same with no inverse: `_algorithm_1`
         M_new = gamma + eta gamma qq'gamma / (1 - eta q'gamma q)
    (8)  M = I + U (F - I) U'                          `CompressedMetric`
    (9)  equation (7) for F                            `update_compressed`

The file has four parts. The default `fit` is `_fit_by_blocks`, at the top of part 3.

    1. The public functions.
    2. The paper: Algorithms 1, 2 and 3, on plain arrays. It can be read, or copied, alone.
    3. Beyond the paper: the block step, which starts from (6) and takes many triplets at
       once; the check on held-out rows; other kinds of labels; given triplets; streams.
    4. Plumbing: coordinates, neighbours, sampling and input checks.

Symbols
    X      (n, d) one sample a row      M      (d, d) the metric, L'L in `components`
    rho    the margin                   alpha  the learning rate, in (0, 1)
    eta    the size of one step         B      (I - M)^-1 M, which sets eta
    U      (d, l) orthonormal basis     Z      X rescaled, and times U if there is one
    F      the metric on Z              R, E   F = R R', and E = Z R is Euclidean
    D      squared distances            P, Q   those to similar and to dissimilar rows
    Theta  (n,) each row's disorder     tau    its sum
    N      triplets in a cycle          y      class labels, in place of the paper's matrix S

    `rows` are row numbers of X, and `scale` is what its columns are divided by. A `block`
    is many triplets, and a `piece` is a slice that bounds the time or memory of one call.

Departures from the paper
    1. The paper starts at M = I, where eta divides by zero. `update` asks for 0 < M < I.
       `_algorithm_3` starts as if from c I with a tiny c, where B = (I - M)^-1 M equals M. That
       c cancels from (7), and from the margin test if rho shrinks alike, so it is left out.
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

__version__ = "0.5.0"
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
_Distances = Callable[[Any], tuple[_Array, _Array]]  # gives some rows' distances, and their noise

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
        The number of cycles: 10 with the paper's strategies. With "nearest" and "ranking" it is 4,
        or 3 on large data, where the fit goes on from the one that held-out rows have judged.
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
    _refuse_sparse(X)
    data = _check_table(X)
    target = _check_target(y, len(data))
    levels = _levels(target)
    plan = _Plan("nearest", alpha, max_iter, tol, n_jobs, random_state, verbose, callback)
    supervision = _Target(levels, _check_groups(groups, len(data), plan.strategy, True))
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

    `strength` is by default 1. It falls, as far as 0, if the similar rows lie farther from their
    anchors than random rows do, since such triplets would do harm. The rest is as in `fit`.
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
    return _fit_given(data, given, start, strength, plan)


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


# ---- The literal ones: each checks its input, and calls part 2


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
    margin = _check_number(rho, "rho")
    return _algorithm_2(start, basis, data, given, margin, _check_number(alpha, "alpha", 0, 1))


def incremental_svd(chunks: Iterable[Any], rank: int) -> _Array:
    """Find the leading right singular vectors of chunks of rows seen once (section III-D).

    The chunks may be dense or sparse, and as small as one row. They are not centred.
    Returns U, (d, rank) and orthonormal; `rank` is lowered to what the data have.
    """
    _check_count(rank, "rank")
    batches = _batches(_check_chunks(chunks, allow_sparse=True, labelled=False))
    return _incremental_svd((X for X, _ in batches), rank)


def disorder(
    X: ArrayLike, y: ArrayLike, M: ArrayLike | None = None, *, n_jobs: int | None = None
) -> _Array:
    """Count each row's disorder, Theta_i, under M or the Euclidean distance.

    That is the number of pairs (j in the row's class, k outside it) with k strictly
    nearer than j. Distances that agree to rounding are a tie, and a tie is no disorder.
    Returns (n,) int64. The time is quadratic in n, and shared among every core unless
    `n_jobs` says otherwise; the memory is linear.
    """
    order, labels, E = _sorted_rows(X, y, M)
    threads = _check_jobs(-1 if n_jobs is None else n_jobs)
    Theta = _disorder(partial(_distances_from, E), labels, threads)
    return Theta[np.argsort(order)]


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
    order, labels, E = _sorted_rows(X, y, M)
    threads = _check_jobs(-1 if n_jobs is None else n_jobs)
    N = _TRIPLETS_PER_ROW * len(E) if n_triplets is None else n_triplets
    _check_count(N, "n_triplets")

    D = partial(_distances_from, E)
    if strategy == "dynamic":
        triplets = _boundary_triplets(D, labels, _disorder(D, labels, threads), N, rng, threads)
    elif strategy == "nearest":
        similar, dissimilar = _choices(D, labels, _nearest_classmates, threads)
        triplets = _draw_triplets(np.ones(len(E)), similar, dissimilar, N, rng)
    else:
        triplets = _random_triplets(labels, N, rng)
    return order[triplets]


# ======== 2. The paper =====================================================================

# This part takes arrays and numbers. Of the rest of the file it needs only `_jit` and the small
# helpers at the top of part 4.

# ---- Algorithm 1 (sections III-B and III-C)

_MOST_TRACE = 1e10  # of B; M is then about 1e-10 from I
_MOST_CONDITION = 1e11  # of B, as `_is_safe` estimates it; five of sixteen digits are then left
_CLEAR_OF_ONE = 1 - 1e-13  # the most that an eigenvalue of M may be and still be trusted
_PIECE_WORK = 2**22  # entries of M that a kernel may visit before Ctrl-C must be heard


@_jit
def _algorithm_1(
    M: _Array,
    B: _Array,
    b_is_m: bool,
    X: _Array,
    triplets: _Array,
    rho: _Array,
    alpha: float,
    guard: _Array,
) -> int:
    """Algorithm 1, in place, with ``B = (I - M)^-1 M``. Returns how many triplets were applied.

    Each triplet has its own margin rho, as Algorithm 2 needs. `guard` serves departure 3.
    """
    applied = 0
    for t in range(len(triplets)):
        i, j, k = triplets[t]
        p = _difference(X[i], X[j])
        q = _difference(X[i], X[k])
        Mp, Mq = _multiply(M, p, q)
        if _dot(q, Mq) - _dot(p, Mp) < rho[t]:
            Bp, Bq = (Mp, Mq) if b_is_m else _multiply(B, p, q)  # see departure 1
            eta = alpha / _dot(q, Bq)  # q'Bq is the paper's tr(B qq')
            if _step_b_if_safe(B, b_is_m, eta, p, q, Bp, Bq, guard):
                u, v = _equation_7(eta, p, q, Mp, Mq)
                _take_step(M, u, v)
                applied += 1
    return applied


@_jit
def _equation_7(eta: float, p: _Array, q: _Array, Mp: _Array, Mq: _Array) -> tuple[_Array, _Array]:
    """Return u and v, such that ``gamma = M - uu'`` and ``M_new = gamma + vv'``."""
    shrink = np.sqrt(eta / (1 + eta * _dot(p, Mp)))
    uq = shrink * _dot(Mp, q)
    q_gamma_q = _dot(q, Mq) - uq * uq
    grow = np.sqrt(eta / (1 - eta * q_gamma_q))  # real, by Lemma 2
    u = np.empty(len(p))
    v = np.empty(len(p))
    for a in range(len(p)):
        u[a] = shrink * Mp[a]
        v[a] = grow * (Mq[a] - uq * u[a])  # a multiple of gamma q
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
def _difference(first: _Array, second: _Array) -> _Array:
    difference = np.empty(len(first))
    for a in range(len(first)):
        difference[a] = first[a] - second[a]
    return difference


@_jit
def _multiply(M: _Array, p: _Array, q: _Array) -> tuple[_Array, _Array]:
    """Return Mp and Mq, in one reading of M."""
    Mp = np.empty(len(M))
    Mq = np.empty(len(M))
    for a in range(len(M)):
        with_p = 0.0
        with_q = 0.0
        for b in range(len(M)):
            with_p += M[a, b] * p[b]
            with_q += M[a, b] * q[b]
        Mp[a] = with_p
        Mq[a] = with_q
    return Mp, Mq


@_jit
def _step_b_if_safe(
    B: _Array, b_is_m: bool, eta: float, p: _Array, q: _Array, Bp: _Array, Bq: _Array, guard: _Array
) -> bool:
    """Bring B and the guard up to date, unless the step is unsafe; tell whether to take it.

    As ``B^-1 = M^-1 - I``, equation (6) moves B as it does M, and so does equation (7).
    """
    u, v = _equation_7(eta, p, q, Bp, Bq)
    if not _is_safe(B, u, v, eta, p, q, guard):
        return False
    if not b_is_m:
        _take_step(B, u, v)
    inverse = guard[0]
    peak = guard[1]
    for a in range(len(p)):
        inverse[a] += eta * (p[a] * p[a] - q[a] * q[a])  # the diagonal of equation (6)
        peak[a] = max(inverse[a], peak[a])
    return True


@_jit
def _is_safe(
    B: _Array, u: _Array, v: _Array, eta: float, p: _Array, q: _Array, guard: _Array
) -> bool:
    """Tell whether Theorem 1 would survive rounding if B took this step.

    Two numbers have a limit, and a step that leaves one beyond it must lower it. The trace of B
    grows as M nears I. The condition, with which rounding errors grow, is here the sum of B_aa
    times the peak that M^-1_aa has had. `guard` holds that diagonal and its peak. A q of zero
    gives NaN, and is refused.
    """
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
    trace_is_safe = new_trace <= max(trace, _MOST_TRACE)
    condition_is_safe = new_condition <= max(condition, _MOST_CONDITION)
    return trace_is_safe and condition_is_safe


def _one_pass(
    M: _Array, X: _Array, triplets: _Array, rho: _Array, alpha: float, B: _Array | None = None
) -> int:
    """Call `_algorithm_1` on a piece of the triplets at a time. With no B, departure 1 holds."""
    b_is_m = B is None
    B = M if B is None else B
    inverse = np.linalg.inv(M).diagonal()
    guard = np.array([inverse, inverse])
    applied = 0
    with np.errstate(all="ignore"):
        for piece in _pieces(len(triplets), _PIECE_WORK // M.size):
            applied += _algorithm_1(M, B, b_is_m, X, triplets[piece], rho[piece], alpha, guard)
    return applied


def _pass_with_b(start: _Array, X: _Array, triplets: _Array, rho: _Array, alpha: float) -> _Array:
    """Carry a metric and its B through the triplets, and return an M between 0 and I."""
    identity = np.eye(len(start))
    M = start.copy()
    B = _symmetric(np.linalg.solve(identity - M, M))
    _one_pass(M, X, triplets, rho, alpha, B)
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
_SVD_PIECE = 64  # the fewest rows that the incremental SVD takes at a time; fewer are slow
_LEAST_SINGULAR_VALUE = 1e-9  # as a share of the largest; below it a direction is rounding


def _algorithm_2(
    F: _Array, U: _Array, X: Any, triplets: _Array, rho: float, alpha: float
) -> _Array:
    """Algorithm 2: return the new F of equation (8).

    By Theorem 2, M and F are equally far from their last values. So equation (9) is equation (7)
    on the coordinates ``X @ U``, with the part of the distances outside U moved into the margin.
    """
    Z = X @ U
    rho_bar = np.full(len(triplets), rho)
    entries_a_row = (X.size + Z.size) // len(Z)
    for piece in _pieces(len(triplets), _PIECE_ENTRIES // entries_a_row):
        rho_bar[piece] += _pp_less_qq(X, triplets[piece])
        rho_bar[piece] -= _pp_less_qq(Z, triplets[piece])
    return _pass_with_b(F, Z, triplets, rho_bar, alpha)  # equation (9)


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


def _incremental_svd(chunks: Iterable[Any], rank: int) -> _Array:
    """Return the leading right singular vectors of rows that are seen once, a chunk at a time."""
    size = rank + _SPARE_DIRECTIONS
    sketch = np.zeros((0, 0))  # a few rows, whose sketch' sketch is close to X'X so far
    for X in chunks:
        sketch = sketch.reshape(len(sketch), X.shape[1])  # the first chunk gives it its width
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


# ---- Algorithm 3 (section III-E)
#
# The rows are sorted by their labels y, as in figure 3. The paper's matrix of distances is too
# large to hold, so here D is a function. `D(piece)` gives those of its rows, and for each the noise
# below which a distance may be only rounding.

_SIMILAR_CHOICES = 5  # the paper leaves open among how many rows a triplet's are drawn
_DISSIMILAR_CHOICES = 4  # fewer, so that they stay at the boundary
_STRIDE_OFFSETS = (0.01, 0.99)  # clear of 0 and 1, so that rounding draws no anchor past the ends
_NO_ROW = -1  # fills a row's choices if it has fewer
_TIE = 1.5e-14  # distances that differ by a smaller share, beside their noise, are equal
_LEAST_PIECE = 32  # rows of D; a product of fewer is slow
_NUDGE = 1e-12  # the share by which a diagonal is raised, so that a singular M has a root

_Watch = Callable[[int, _Array, int], bool]  # is shown the cycle, M and the updates; True stops


def _algorithm_3(
    X: Any,
    y: _Array,
    M: _Array,
    U: _Array | None = None,
    *,
    N: int,
    rho: float,
    alpha: float,
    max_iter: int,
    tol: float | None,
    rng: np.random.Generator,
    n_jobs: int = 1,
    watch: _Watch | None = None,
) -> _Array:
    """Algorithm 3: pick triplets under the current M, apply them, and again; return the last M.

    With a basis U, M stands for Algorithm 2's F, and rho for its rho-bar.
    """
    M = M.copy()
    Z = _coordinates(X, U)
    D = _distance_matrix(X, M, U)
    Theta = _disorder(D, y, n_jobs)
    taus = []
    for cycle in range(1, max_iter + 1):
        triplets = _boundary_triplets(D, y, Theta, N, rng, n_jobs)
        updates = _one_pass(M, Z, triplets, np.full(N, rho), alpha)  # Algorithm 1, or 2
        D = _distance_matrix(X, M, U)
        Theta = _disorder(D, y, n_jobs)
        taus.append(Theta.sum())
        if watch and watch(cycle, M, updates):
            return M
        if _has_converged(taus, tol):
            return M
    _warn_of_no_settling(max_iter, tol)
    return M


def _has_converged(taus: list[int], tol: float | None) -> bool:
    """Tell whether the last cycle changed tau, the total disorder, by at most the share `tol`."""
    return tol is not None and len(taus) > 1 and abs(taus[-1] - taus[-2]) <= tol * taus[-2]


def _warn_of_no_settling(max_iter: int, tol: float | None) -> None:
    if tol is not None:
        message = f"the disorder has not settled in {max_iter} cycles"
        _warn(f"{message}: raise max_iter or tol", RuntimeWarning)


def _distance_matrix(X: Any, M: _Array, U: _Array | None) -> _Distances:
    """Return D under M or, if there is a U, under equation (8) with M for its F."""
    Z = _coordinates(X, U)
    E = Z @ _root(M)
    if U is None:
        return partial(_distances_from, E)
    return partial(_compressed_distances_from, E, X, Z)


def _coordinates(X: Any, U: _Array | None) -> _Array:
    """Return Z: the coordinates along U, or all of them if there is no U."""
    return X if U is None else _centred(X @ U)


def _root(F: _Array) -> _Array:
    """Return R with ``R @ R.T == F``."""
    return np.linalg.cholesky(F + _NUDGE * np.diag(F.diagonal() + _NEGLIGIBLE))


def _distances_from(E: _Array, piece: Any) -> tuple[_Array, _Array]:
    return _pairwise(E[piece], E), _noise(E[piece])


def _compressed_distances_from(E: _Array, X: Any, Z: _Array, piece: Any) -> tuple[_Array, _Array]:
    """Add to the distances inside U, which are those of E, the Euclidean ones outside it."""
    inside, noise = _distances_from(E, piece)
    distances = inside + _outside(X[piece], X, Z[piece], Z)
    return distances, noise + _outside_noise(X[piece], Z)


def _outside(X: Any, Y: Any, X_inside: _Array, Y_inside: _Array) -> _Array:
    """Return the part of the distances from X to Y that their coordinates along U leave out."""
    D = _wide_pairwise(X, Y)
    D -= _wide_pairwise(X_inside, Y_inside)
    return D.clip(0, out=D)


def _outside_noise(X: Any, Z: _Array) -> _Array:
    """Do as `_noise` for the part outside U."""
    columns = np.diff(X.indptr) if sparse.issparse(X) else X.shape[1]
    share = (_LEAST_ERROR[Z.dtype.itemsize] + columns + Z.shape[1]) * np.finfo(float).eps
    return share * (X * X).sum(axis=1)


def _wide_pairwise(X: Any, Y: Any) -> _Array:
    """Do as `_pairwise` without copying the rows, which may be sparse."""
    D = X @ Y.T
    D = -2 * (D.toarray() if sparse.issparse(D) else D)
    D += (X * X).sum(axis=1)[:, None]
    D += (Y * Y).sum(axis=1)
    return D


def _for_each_row(function: Callable[..., Any], D: _Distances, y: _Array, n_jobs: int) -> _Array:
    """Call ``function(i, distances, noise, own)`` for each row i; `own` slices its class."""
    rows = range(len(y))
    classes = [slice(low, high) for low, high in _bounds(y, y).tolist()]

    def for_piece(piece: slice) -> list[Any]:
        distances, noise = D(piece)
        return list(map(function, rows[piece], distances, noise, classes[piece]))

    pieces = _pieces(len(y), max(_PIECE_ENTRIES // len(y), _LEAST_PIECE))
    return np.concatenate(_map(for_piece, pieces, n_jobs))


def _disorder(D: _Distances, y: _Array, n_jobs: int = 1) -> _Array:
    """Return Theta_i for each row."""
    return _for_each_row(_disorder_of_row, D, y, n_jobs)


def _disorder_of_row(i: int, distances: _Array, noise: float, own: slice) -> int:
    """Sort a row's distances to its own class and to the others, and compare the two."""
    P = np.sort(distances[own]) * (1 - _TIE) - noise  # so that a classmate wins a tie
    Q = distances
    Q[own] = np.inf
    Q.sort()
    return _count_exchanges(P[1:], Q)  # the first of P is the row itself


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


def _boundary_triplets(
    D: _Distances, y: _Array, Theta: _Array, N: int, rng: np.random.Generator, n_jobs: int = 1
) -> _Array:
    """Select Theta_i / tau * N triplets for row i: a far classmate, and a near other row."""
    similar, dissimilar = _choices(D, y, _farthest_classmates, n_jobs)
    return _draw_triplets(Theta, similar, dissimilar, N, rng)


def _choices(
    D: _Distances, y: _Array, classmates_of: Callable[..., _Array], n_jobs: int
) -> list[_Array]:
    """Return the rows that each row may make a triplet with: similar ones, and dissimilar ones."""

    def of_row(i: int, distances: _Array, noise: float, own: slice) -> _Array:
        classmates = classmates_of(i, distances, noise, own)
        distances[own] = np.inf
        return np.concatenate([classmates, _least(distances, noise, _DISSIMILAR_CHOICES)])

    return np.hsplit(_for_each_row(of_row, D, y, n_jobs), [_SIMILAR_CHOICES])


def _farthest_classmates(i: int, distances: _Array, noise: float, own: slice) -> _Array:
    distances[i] = -np.inf  # a row is not its own classmate
    count = min(_SIMILAR_CHOICES, own.stop - own.start - 1)
    farthest = np.full(_SIMILAR_CHOICES, _NO_ROW)
    if count:
        farthest[:count] = own.start + np.argpartition(distances[own], -count)[-count:]
    return farthest


def _nearest_classmates(i: int, distances: _Array, noise: float, own: slice) -> _Array:
    """This is not the paper's choice, but that of `select_triplets` with "nearest"."""
    distances[i] = np.inf
    nearest = _least(distances[own], noise, _SIMILAR_CHOICES)
    return np.where(nearest == _NO_ROW, _NO_ROW, own.start + nearest)


@_jit
def _least(distances: _Array, noise: float, count: int) -> _Array:
    """Return where the least distances lie, in order. Copies, up to `noise`, are left out."""
    places = np.full(count, _NO_ROW)
    least = np.full(count, np.inf)
    for candidate in range(len(distances)):
        if noise < distances[candidate] < least[count - 1]:
            place = candidate
            distance = distances[candidate]
            for nth in range(count):  # each keeps the nearer, and hands on the other
                if distance < least[nth]:
                    least[nth], distance = distance, least[nth]
                    places[nth], place = place, places[nth]
    return places


def _draw_triplets(
    shares: _Array, similar: _Array, dissimilar: _Array, N: int, rng: np.random.Generator
) -> _Array:
    """Draw N triplets in random order. Each row anchors its share, from its own choices."""
    similar_counts = np.sum(similar != _NO_ROW, axis=1)
    dissimilar_counts = np.sum(dissimilar != _NO_ROW, axis=1)
    is_usable = (similar_counts > 0) & (dissimilar_counts > 0)
    if not is_usable.any():
        return np.empty((0, 3), np.int64)
    shares = shares * is_usable
    if not shares.any():  # with no disorder, all anchors count alike
        shares = is_usable
    edges = np.cumsum(shares, dtype=float)

    # Equal strides through the shares give each anchor its due, to within one.
    stride = edges[-1] / N
    order = rng.permutation(N)
    offset = rng.uniform(*_STRIDE_OFFSETS)
    i = np.searchsorted(edges, (order + offset) * stride)
    chances = rng.random((N, 2))
    j = similar[i, (chances[:, 0] * similar_counts[i]).astype(np.int64)]
    k = dissimilar[i, (chances[:, 1] * dissimilar_counts[i]).astype(np.int64)]
    return np.column_stack([i, j, k])


# ---- The experiments (section IV-A)

_PAPER_CYCLES = 10  # as many as the experiments make
_TRIPLETS_PER_ROW = 5  # the paper's N = 5n
_MARGIN_PERCENTILES = (10, 90)  # of all distances; rho is their difference


def _settings(
    X: Any, M: _Array, U: _Array | None, rng: np.random.Generator
) -> tuple[int, float, float]:
    """Return the experiments' N, rho and alpha. With a U they set rho-bar itself to zero."""
    N = _TRIPLETS_PER_ROW * X.shape[0]
    rho = 0.0
    if U is None:
        low, high = _distance_percentiles(X @ _root(M), _MARGIN_PERCENTILES, rng)
        rho = high - low
    return N, rho, 2 / N


def _without_feedback(
    X: Any,
    y: _Array,
    M: _Array,
    U: _Array | None = None,
    *,
    is_random: bool,
    N: int,
    rho: float,
    alpha: float,
    max_iter: int,
    tol: float | None,
    rng: np.random.Generator,
    n_jobs: int = 1,
    watch: _Watch | None = None,
) -> _Array:
    """Do as `_algorithm_3` with the triplets that it is compared to: random, or picked once."""
    M = M.copy()
    Z = _coordinates(X, U)
    taus = []
    for cycle in range(1, max_iter + 1):
        if is_random:
            triplets = _random_triplets(y, N, rng)
        elif cycle == 1:
            D = _distance_matrix(X, M, U)
            triplets = _boundary_triplets(D, y, _disorder(D, y, n_jobs), N, rng, n_jobs)
        updates = _one_pass(M, Z, triplets, np.full(N, rho), alpha)
        if tol is not None:
            taus.append(_disorder(_distance_matrix(X, M, U), y, n_jobs).sum())
        if watch and watch(cycle, M, updates):
            return M
        if _has_converged(taus, tol):
            return M
    _warn_of_no_settling(max_iter, tol)
    return M


# ======== 3. Beyond the paper ==============================================================

# ---- The default fit: cycles of block steps
#
# A `_Supervision` holds the labels, and draws samples of the rows with them in mind. A `_Start`
# says where the fit begins, and a `_Metric` holds the scale, R and U of the header.
# `_Learned(origin, metric).raised(t)` keeps the power t of what was learned: with R0 the
# origin's R, its F is R0 (R0^-1 F R0^-1')^t R0'. So t = 0 is the origin, and t = 1 the metric.

# One set of constants serves all data; docs/benchmarks.md says what they were chosen on.
_BLOCK_STRATEGIES = ("nearest", "ranking")
_CYCLES = 4  # a fifth gains a tenth of a point, and three let wrong labels pass the check
_CYCLES_AFTER_CHECK = 3  # on all rows, after the check's; two lose accuracy
_STEPS = 2  # on each cycle's triplets, since a step costs less than a search
_ALPHA = 0.5  # more fits the noise of a sample, and less stops short on small tables
_MEMORY = 0.5  # the power of the earlier cycles that a further one keeps, lest it fit noise
_COLUMN_RATE = 0.16  # times alpha; see `_weigh_columns`
_SAMPLE_ROWS = 1152  # of a large sample; its search costs their square
_ROWS_PER_DIRECTION = 4.5  # that it holds at least, or a step on embeddings is mostly noise
_COLUMN_ROWS = 1280  # of one that weighs the columns; with fewer, faint columns are missed
_SAMPLES_WORTH = 2  # several samples hold the rows of this many large ones, at about its cost
_MOST_SAMPLES = 64  # of a cycle, as each has a fixed cost
_RANKING_ROWS = 4  # of a small sample for each class, so that near classmates are typical ones


class _Run(NamedTuple):
    """How far a fit has come. Its metrics all have the same U."""

    origin: _Metric  # no learning
    weighed: _Metric  # the origin with its columns weighed, where the cycles began
    mean_inverse: _Array  # of the cycles' F
    cycles: int = 0

    def learned(self) -> _Learned:
        """Return the mean of the cycles: the metric that is least far from them all by (5)."""
        return _Learned(self.origin, self.weighed.with_inverse(self.mean_inverse))


def _fit_by_blocks(
    X: Any, supervision: _Supervision, start: _Start, strength: float | None, plan: _Plan
) -> Any:
    """The default fit: let held-out rows choose the strength, and then learn on all rows."""
    check_plan = plan.for_check()  # also if unused, so that `strength` leaves the seed alone
    runs: list[_Run] = []
    if strength is None:
        strength, runs = _check(X, supervision, start, check_plan)

    # Large data need only one fold, and a run without it has seen rows enough to go on from.
    run = runs[0] if len(runs) == 1 else _weigh_and_narrow(X, supervision, start, plan)
    if run.origin.U is not None:  # keep only U, since small samples overrate the part inside it
        run = run._replace(cycles=0)
    cycles = plan.max_iter or (_CYCLES_AFTER_CHECK if run.cycles else _CYCLES)
    tau_sample = None if plan.tol is None else supervision.draw(_SAMPLE_ROWS, plan.rng)
    taus = []
    each_cycle = _block_cycles(X, supervision, run, cycles, plan)
    for cycle, (run, block) in enumerate(each_cycle, 1):
        if plan.report.is_wanted:
            result = start.result(run.learned(), strength)
            if plan.report.stops(cycle, result, _count_missed(block)):
                break
        if tau_sample is not None:
            taus.append(_total_disorder(run.learned().metric, X, tau_sample, plan.n_jobs))
        if _has_converged(taus, plan.tol):
            break
    else:
        _warn_of_no_settling(cycles, plan.tol)
    return start.result(run.learned(), strength)


def _block_cycles(
    X: Any, supervision: _Supervision, run: _Run, cycles: int, plan: _Plan
) -> Iterator[tuple[_Run, _Block]]:
    """Draw fresh samples, step on their near triplets, and again; yield each cycle's run."""
    draw = _small_samples if plan.strategy == "ranking" else _large_samples
    metric = run.learned().metric if run.cycles else run.weighed
    size = int(plan.sample_share * max(_SAMPLE_ROWS, _ROWS_PER_DIRECTION * len(metric.R)))
    sum_of_inverses = np.zeros_like(metric.R)
    for cycle in range(1, cycles + 1):
        if run.cycles >= _CYCLES:  # so that more cycles average more samples, but move no farther
            metric = _Learned(run.weighed, metric).raised(_MEMORY)
        samples = draw(supervision, size, plan.rng)
        block = _near_triplets(metric, X, samples, plan.n_jobs)
        *_, metric = _block_steps(metric, block, _STEPS, plan.block_alpha)
        sum_of_inverses += metric.inverse()
        run = run._replace(mean_inverse=sum_of_inverses / cycle, cycles=run.cycles + 1)
        yield run, block


def _block_steps(metric: _Metric, block: _Block, steps: int, alpha: float) -> Iterator[_Metric]:
    """Take some steps, each on all the triplets of the block, and yield the metric after each."""
    E = block.E
    for number in range(steps):
        inside = _lengths(E, block.anchors, block.near)
        weights = _weigh_triplets(inside + block.outside, block)
        Sp, Sq = _scatters(E, block.anchors, block.near, weights)
        T = _block_step(Sp, Sq, alpha)
        if metric.U is not None:
            T *= _inside_gain(weights, inside, block.outside, alpha)
        metric = metric._replace(R=metric.R @ T)
        yield metric
        if number + 1 < steps:
            E = E @ T.astype(E.dtype)


def _weigh_and_narrow(X: Any, supervision: _Supervision, start: _Start, plan: _Plan) -> _Run:
    """Begin a run: weigh the columns, and choose the directions U, as far as `start` asks."""
    scale = start.scale
    if start.weighs_columns:
        rate = _COLUMN_RATE * plan.block_alpha
        for _ in range(_COLUMN_TESTS):
            samples = _large_samples(supervision, _COLUMN_ROWS, plan.rng)
            scale = _weigh_columns(X, samples, scale, rate, plan.n_jobs)

    U = None
    if start.rank is not None:
        sample = supervision.draw(_ENOUGH_ROWS, plan.rng)
        U = _parting_basis(_rescaled(X[sample.rows], scale), sample.labels, start.rank, plan.rng)
    origin = start.metric(U)
    weighed = origin._replace(scale=scale).rescaled_like(origin)
    return _Run(origin, weighed, weighed.inverse())


def _total_disorder(metric: _Metric, X: Any, sample: _Sample, n_jobs: int) -> int:
    D = _distance_matrix(_rescaled(X[sample.rows], metric.scale), metric.F, metric.U)
    return _disorder(D, sample.labels, n_jobs).sum()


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


# ---- The block step

_MARGIN = 0.3  # rho, in the anchor's own unit; more would turn away from the nearest rows
_SOFTNESS = 0.33  # the width over which a triplet fades from violated to met, in the same unit
_LEAST_UNIT = 0.2  # as a share of the mean Q, or a tight class would have no margin
_DOUBT = 0.003  # an anchor less likely than this to be classed right may have a wrong label
_PULL = 0.06  # the weight of drawing similar rows in, even where the margin is met
_FLOOR = 0.015  # added to every direction's scatter, so that a few anchors make a small step,
_FLOOR_SHARE = 0.08  # and this share of the mean scatter, so that a faint direction does too
_GIVEN_WEIGHT = 1 / 9  # a given triplet is less evidence than an anchor with nine rows a kind
_PARTS = 8  # small steps that stand for the exponential, to a few per cent
_OUTSIDE_RATE = 4.0  # of the change in the outside's weight; text needs it in a few steps


class _Block(NamedTuple):
    """Many triplets: an anchor makes one with each two of its near rows that differ in kind."""

    E: _Array  # its rows, in coordinates where F is I
    anchors: _Array  # (a,) places in E
    near: _Array  # (2, k, a) places in E: k similar rows, and k dissimilar ones
    found: _Array  # (2, k, a) False where an anchor has fewer than k
    outside: _Array  # (2, k, a) the part of each distance that lies outside U
    is_given: bool = False  # by the caller, and not found among neighbours

    def distances(self) -> _Array:
        """Return the distance from each anchor to each of its near rows."""
        return _lengths(self.E, self.anchors, self.near) + self.outside


def _near_triplets(metric: _Metric, X: Any, samples: list[_Sample], n_jobs: int) -> _Block:
    """Find each anchor's near rows within its own sample, and join all the samples in one block."""
    blocks = []
    offset = 0  # of this sample's rows in the joined E
    for sample in samples:
        E, neighbours = _neighbours_under(metric, X, sample, n_jobs)
        neighbours = neighbours.with_both_kinds()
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
        np.concatenate([block.near for block in blocks], axis=2),
        np.concatenate([block.found for block in blocks], axis=2),
        np.concatenate([block.outside for block in blocks], axis=2),
    )


def _neighbours_under(
    metric: _Metric, X: Any, sample: _Sample, n_jobs: int
) -> tuple[_Array, _Neighbours]:
    """Return a sample's E, and its anchors' neighbours. The part outside U counts too."""
    rescaled = _rescaled(X[sample.rows], metric.scale)
    Z = _coordinates(rescaled, metric.U)
    E = Z @ metric.R
    if metric.U is None:
        return _search(E, sample, n_jobs)

    def distances_to(anchors: _Array) -> tuple[_Array, _Array]:
        D, noise = _compressed_distances_from(E, rescaled, Z, anchors)
        return D.T, noise

    return E, _neighbours(distances_to, sample, n_jobs)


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

    Algorithm 1 tests ``q'Mq - p'Mp < rho``. Here that test is soft. With P and Q an anchor's
    distances to its similar and dissimilar rows, in its own unit, these vote on its class:

        pro = exp(-P / _SOFTNESS)
        contra = exp((_MARGIN - Q) / _SOFTNESS)
        right = sum(pro) / (sum(pro) + sum(contra))
        loss = -log(right + _DOUBT) - _PULL * right * log(sum(pro))

    So an anchor counts for little once its margin is met, and for little if it is hopeless.
    The second term goes on drawing similar rows in; its factor `right` is held fixed.
    """
    unit = _anchor_units(D, block)
    P, Q = D / unit
    pro = np.exp(-P / _SOFTNESS) * block.found[_SIMILAR]
    contra = np.exp((_MARGIN - Q) / _SOFTNESS) * block.found[_DISSIMILAR]
    all_pro = pro.sum(axis=0) + _NEGLIGIBLE
    all_contra = contra.sum(axis=0) + _NEGLIGIBLE
    right = all_pro / (all_pro + all_contra)
    slope = right * (1 - right) / (right + _DOUBT)

    weights = np.empty(D.shape)
    weights[_SIMILAR] = pro / all_pro * ((slope + _PULL * right) / unit)
    weights[_DISSIMILAR] = contra / all_contra * (slope / unit)
    return weights * _GIVEN_WEIGHT if block.is_given else weights


def _anchor_units(D: _Array, block: _Block) -> _Array:
    """Return each anchor's unit of distance.

    It is the mean distance to the nearer kind of rows, so an anchor that lies far from its
    class looks hopeless. A caller's triplet is meant, however far from met it starts. Its
    unit lies between its two distances, which bounds how badly it can miss, unless they are
    wild, as a code such as -9999 makes them.
    """
    mean_P, mean_Q = D.sum(axis=1, where=block.found) / block.found.sum(axis=1)
    if block.is_given:
        between = (mean_P + mean_Q) / 2 + _NEGLIGIBLE
        return np.minimum(between, _WILD**2 * np.median(between))
    return np.clip(mean_P, _LEAST_UNIT * mean_Q, mean_Q) + _NEGLIGIBLE


def _count_missed(block: _Block) -> int:
    """Count the triplets that miss their margin."""
    D = block.distances()
    rho = _MARGIN * _anchor_units(D, block)
    P = np.where(block.found[_SIMILAR], D[_SIMILAR], -np.inf)
    Q = np.where(block.found[_DISSIMILAR], D[_DISSIMILAR], np.inf)
    return int(np.count_nonzero(Q[:, None] < P + rho))


def _inside_gain(weights: _Array, inside: _Array, outside: _Array, alpha: float) -> float:
    """Take the block step for two directions, inside U and outside it; return their ratio in T.

    Each direction has one number for Sp and one for Sq, and so one G. The ratio would be
    ``exp(alpha (G_outside - G_inside))``. But the more the part outside drowns the part inside,
    the less the two G can differ, so their difference is multiplied by those odds. The clip
    bounds the step.
    """
    weighed = weights * np.array([inside, outside])  # (direction, kind, k, anchor)
    Sp, Sq = weighed.sum(axis=(2, 3)).T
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
            for nth in range(near.shape[1]):
                j = near[kind, nth, a]
                total = E.dtype.type(0)
                for column in range(E.shape[1]):
                    difference = E[i, column] - E[j, column]
                    total += difference * difference
                D[kind, nth, a] = total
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
            for nth in range(near.shape[1]):
                j = near[kind, nth, a]
                weight = E.dtype.type(weights[kind, nth, a])
                for column in range(E.shape[1]):
                    difference = weight * (E[i, column] - E[j, column])
                    sums[kind, i, column] += difference
                    sums[kind, j, column] -= difference
    return sums


# ---- The check: hold rows out, learn, score, choose

_STRENGTHS = (0, 0.4, 0.7, 1, 1.4)  # finer ones could not be told apart
_UNCHECKED_STRENGTH = 0.4  # where too little can be held out: most of the gain, and little harm
_RESUMED_WEIGHT = 1024  # anchors or triplets that an `init` counts as: about one cycle's
_FOLDS = 4  # so that a run goes without a quarter of the sample
_LARGEST_CARD = 0.4  # a group with a greater share of the rows would leave too few to learn from
_LEAST_QUERIES = 40  # fewer cannot tell one strength from another
_ONE_FOLD_ROWS = 1024  # above this, one fold has hundreds of queries, and is enough
_TINY_CLASS = 2  # rows; holding out one of so few would leave no classmate to learn from
_ERRORS_FOR_LESS = 0.5  # standard errors by which a lower strength must beat the usual one
_ERRORS_FOR_LESS_OF_A_GAIN = 1  # the same where that clearly helps, lest the seed decide
_ERRORS_FOR_MORE = 2  # the same for a higher strength, which may fit wrong labels


class _Fold(NamedTuple):
    """One way to hold rows out."""

    is_held_out: _Array  # (n,) True for the rows that are not learned from
    queries: _Array  # held-out rows, which will search
    candidates: _Array  # among these rows


def _check(
    X: Any, supervision: _Supervision, start: _Start, plan: _Plan
) -> tuple[float, list[_Run]]:
    """Make a run without each fold in turn; return the strength that serves them, and the runs."""
    classes = supervision.partitions(plan.rng)[0]
    sample = classes.draw(_COLUMN_ROWS, plan.rng)
    by_class = _are_mostly_tiny(classes.sizes)
    folds = _folds(classes, sample, by_class, plan.rng)
    if _count_queries(folds) < _LEAST_QUERIES:
        part = _UNCHECKED_STRENGTH
        if start.is_resumed:
            part = min(part, len(sample.anchors) / _RESUMED_WEIGHT)
        if plan.verbose:
            print(f"{__name__} check: strength {part:.2g}, too few to hold out", file=sys.stderr)
        return part, []

    # A vote of several neighbours says little where a row has only one classmate.
    loss = _missed_precision if by_class or plan.strategy == "ranking" else _lost_votes
    strengths = [strength for strength in _STRENGTHS if strength <= start.most_strength]
    runs = []
    losses = []
    for fold in folds:
        taught = supervision.without(fold.is_held_out)
        run = _weigh_and_narrow(X, taught, start, plan)
        *_, last_cycle = _block_cycles(X, taught, run, plan.max_iter or _CYCLES, plan)
        run, _ = last_cycle
        runs.append(run)
        learned = run.learned()
        ballot = _ballot(fold, supervision.groups)
        likeness = supervision.likeness(fold.queries, ballot.rows)
        losses.append([loss(learned.raised(t), X, ballot, likeness) for t in strengths])

    usual = 0 if start.is_resumed else 1  # or a chain of warm starts would drift by chance
    return _choose(strengths, usual, np.hstack(losses), plan.verbose), runs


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


def _ballot(fold: _Fold, groups: _Array | None) -> _Sample:
    """Make the queries the anchors of a sample in which the candidates are the other class."""
    rows = np.concatenate([fold.queries, fold.candidates])
    is_candidate = np.arange(len(rows)) >= len(fold.queries)
    own_groups = rows if groups is None else groups[rows]
    return _Sample(rows, is_candidate.astype(int), own_groups, np.flatnonzero(~is_candidate))


def _lost_votes(metric: _Metric, X: Any, ballot: _Sample, likeness: _Array) -> _Array:
    """Return for each query the squared share of its nearest candidates that are unlike it."""
    _, neighbours = _neighbours_under(metric, X, ballot, n_jobs=1)
    votes = likeness[ballot.anchors, neighbours.near[_DISSIMILAR]]
    voted = neighbours.found[_DISSIMILAR]
    return (1 - votes.sum(axis=0, where=voted) / voted.sum(axis=0).clip(1)) ** 2


def _missed_precision(metric: _Metric, X: Any, ballot: _Sample, likeness: _Array) -> _Array:
    """Return for each query 1 less the average precision of its ranking of the candidates."""
    count = len(ballot.anchors)  # the candidates come after the queries
    distances_from = _distance_matrix(_rescaled(X[ballot.rows], metric.scale), metric.F, metric.U)
    to_all_rows, _ = distances_from(slice(count))
    D = to_all_rows[:, count:]
    is_own_group = ballot.groups[:count, None] == ballot.groups[count:]
    D[is_own_group] = np.inf
    worth = likeness[:, count:] * ~is_own_group
    hits = np.take_along_axis(worth, np.argsort(D), axis=1)  # the nearest first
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
    usual_clearly_helps = -mean_gain[0] > _ERRORS_FOR_MORE * standard_error[0]
    for_less = _ERRORS_FOR_LESS_OF_A_GAIN if usual_clearly_helps else _ERRORS_FOR_LESS
    errors_needed = np.where(np.array(strengths) < usual, for_less, _ERRORS_FOR_MORE)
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


# ---- Three kinds of labels

_BINS = (3, 8)  # classes that a cycle cuts the target into: coarse and fine in turn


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


# ---- Given triplets

_GIVEN_STEPS = (1, 2, 4, 8, 16)  # among which held-out triplets choose; more gain little
_MINED_STEPS = (0, 1)  # the same for mined triplets, which a second step begins to overfit
_ERRORS_FOR_STEPS = 1.5  # standard errors by which more steps must beat fewer


def _fit_given(
    X: _Array,
    triplets: _Array,
    start: _Start,
    strength: float | None,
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

    steps = plan.max_iter or _held_out_steps(metric, X, triplets, in_dissimilar < 1, plan)
    stepped = _block_steps(metric, _given_block(metric, X, triplets), steps, plan.block_alpha)
    for number in range(1, steps + 1):
        before = metric
        metric = next(stepped)
        if plan.report.is_wanted:
            missed = _count_missed(_given_block(before, X, triplets))
            result = start.result(_Learned(origin, metric), strength)
            if plan.report.stops(number, result, missed):
                break
    return start.result(_Learned(origin, metric), strength)


def _given_block(metric: _Metric, X: _Array, triplets: _Array) -> _Block:
    """Make each triplet an anchor with one row of each kind."""
    rows, places = np.unique(triplets, return_inverse=True)
    places = places.reshape(-1, 3)  # of each triplet's three in `rows`
    anchors = places[:, 0].copy()
    near = places[:, 1:].T.reshape(2, 1, -1).copy()  # (kind, k, anchor), with k = 1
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
    judges only so, as any step away from the metric that did the mining would look good. The
    start has seen the judges, which favours few steps.
    """
    choices = _MINED_STEPS if is_mined else _GIVEN_STEPS
    row_is_held_out = plan.rng.random(len(X)) < 1 / _FOLDS
    is_held_out = row_is_held_out[triplets]
    taught = triplets[~is_held_out[:, 0] & ~is_held_out[:, 1]]
    own = _at_most(triplets[is_held_out[:, 0]], _ENOUGH_ROWS, plan.rng)
    if min(len(taught), len(own)) < _LEAST_QUERIES:
        return choices[0]
    shuffled = np.column_stack([own[:, :2], plan.rng.permutation(own[:, 2])])
    judges = shuffled if is_mined else np.vstack([own, shuffled])

    stepped = _block_steps(metric, _given_block(metric, X, taught), choices[-1], plan.block_alpha)
    met = []
    for number, candidate in enumerate(chain([metric], stepped)):
        if number in choices:
            D = _given_block(candidate, X, judges).distances()
            met.append(D[_SIMILAR, 0] < D[_DISSIMILAR, 0])
    best = np.argmax(np.mean(met, axis=1))
    shortfall = met[best] - np.array(met, float)
    standard_error = shortfall.std(axis=1) / np.sqrt(len(judges))
    is_about_best = shortfall.mean(axis=1) <= _ERRORS_FOR_STEPS * standard_error
    return choices[np.argmax(is_about_best)]  # the first such


# ---- Streams

_RESERVOIR = 3072  # earlier rows that a stream remembers: a few samples' worth
_ROWS_PER_CYCLE = 4096  # a larger chunk gets several cycles, or most of it would go unseen
_LEAST_BATCH = 256  # rows that pay for a cycle; smaller chunks are joined,
_BATCH_DIVISOR = 16  # but only up to the rows so far over this, so that a short stream has cycles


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
        *_, metric = _block_steps(metric, block, _STEPS, plan.block_alpha)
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
        kept_strength, _ = _check(table.X, table.supervision, start, plan.for_check())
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
        kept = np.argsort(keys)[:_ENOUGH_ROWS]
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


# ---- From the public functions to part 2

_SVD_PASSES = 5  # of the randomised SVD, after which it is as good as the full one


def _fit_by_algorithm_3(
    X: Any, supervision: _Supervision, start: _Start, strength: float | None, plan: _Plan
) -> Any:
    """Sort and rescale the rows, run the paper's loop, and bring its result back to X's units."""
    U = start.U
    if start.is_compressed and start.rank is not None:
        some = _rescaled(X[supervision.draw(_ENOUGH_ROWS, plan.rng).rows], start.scale)
        U = _truncated_svd(some, start.rank, _less_its_mean, _SVD_PASSES, plan.rng)
    origin = start.metric(U)
    everything = supervision.draw(X.shape[0], plan.rng)
    rescaled = _rescaled(X[everything.rows], start.scale)

    def result(M: _Array) -> Any:
        learned = _Learned(origin, origin._replace(R=_root(M)))
        return start.result(learned, 1 if strength is None else strength)

    def watch(cycle: int, M: _Array, updates: int) -> bool:
        return plan.report.is_wanted and plan.report.stops(cycle, result(M), updates)

    loop: Callable[..., _Array] = _algorithm_3
    if plan.strategy != "dynamic":
        loop = partial(_without_feedback, is_random=plan.strategy == "random")
    N, rho, alpha = _settings(rescaled, origin.F, U, plan.rng)
    M = loop(
        rescaled,
        everything.labels,
        origin.F,
        U,
        N=N,
        rho=rho,
        alpha=plan.alpha or alpha,
        max_iter=plan.max_iter or _PAPER_CYCLES,
        tol=plan.tol,
        rng=plan.rng,
        n_jobs=plan.n_jobs,
        watch=watch,
    )
    return result(M)


def _sorted_rows(X: ArrayLike, y: ArrayLike, M: ArrayLike | None) -> tuple[_Array, _Array, _Array]:
    """Check a literal function's input; return the order by class, and the labels and E in it."""
    data = _check_rows(X)
    labels = _check_classes(y, len(data))
    order = np.argsort(labels, kind="stable")
    E = _centred(data[order])
    if M is not None:
        E = E @ _factor(*_check_metric(M, "M", E.shape[1])).T
    return order, labels[order], E


# ---- The coordinates that learning runs in

_RIDGE = 1e-9  # added to an F of mean diagonal 1, so that no direction is lost for good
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

    def in_callers_units(self) -> Any:
        """Return M, or a `CompressedMetric` if there is a U."""
        F = _symmetric(self.F)
        if self.U is None:
            return F / F.diagonal().mean() / np.outer(self.scale, self.scale)
        return CompressedMetric(self.U.copy(), F, self.scale.copy())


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
    scale = _scale(X, standardize or init is not None, plan)
    if init is not None:
        C, _ = _check_metric(init, "init", X.shape[1])
        scale, _ = _resumed_scale(init, scale)
        return _Start(scale, _definite_root(C))
    return _Start(scale, rank=_direction_count(X, _MOST_DIRECTIONS), weighs_columns=standardize)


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
    if sparse.issparse(X):
        return _sparse_scale(X, plan)
    if plan.strategy in _BLOCK_STRATEGIES:
        return _starting_scale(_at_most(X, _ENOUGH_ROWS, plan.rng), X)
    return _by_column(_standard_deviation, X)


def _sparse_scale(X: Any, plan: _Plan) -> _Array:
    """Do as `_scale`, making only a few columns dense at a time."""
    is_paper = plan.strategy not in _BLOCK_STRATEGIES
    some = (X if is_paper else _at_most(X, _ENOUGH_ROWS, plan.rng)).tocsc()
    extremes = np.vstack([X.min(axis=0).toarray(), X.max(axis=0).toarray()])
    scale = _by_column(_two_valued_difference, extremes)  # stays where `some` is all zeros
    filled = np.flatnonzero(np.diff(some.indptr))
    for piece in _pieces(len(filled), _PIECE_ENTRIES // some.shape[0]):
        columns = filled[piece]
        dense = some[:, columns].toarray()
        if is_paper:
            scale[columns] = _by_column(_standard_deviation, dense)
        else:
            scale[columns] = _starting_scale(dense, extremes[:, columns])
    return scale


def _power(F: _Array, exponent: float) -> _Array:
    """Raise F to a power, dropping the negative eigenvalues that rounding may have left."""
    values, vectors = np.linalg.eigh(F)
    return _symmetric((vectors * values.clip(0) ** exponent) @ vectors.T)


def _definite_root(F: _Array) -> _Array:
    """Return the root of a caller's F, which may be singular, after making it definite."""
    return _root(_power(F, 1) + _RIDGE * np.eye(len(F)))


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


# ---- Wide rows, which may be sparse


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
        self.strategy = strategy
        self.alpha = None if alpha is None else _check_number(alpha, "alpha", 0, 1)
        self.block_alpha = self.alpha or _ALPHA  # Algorithm 3's default depends on the data
        self.max_iter = None if max_iter is None else _check_count(max_iter, "max_iter")
        self.tol = _check_optional(tol, "tol")
        self.n_jobs = _check_jobs(n_jobs)
        self.rng = _check_seed(random_state)
        self.report = _Reporter(verbose, callback)
        self.verbose = verbose  # for the check's own line, also where its cycles are unreported
        self.sample_share = 1.0  # of a sample's usual size

    def for_check(self) -> _Plan:
        """Return the plan for the check, whose fits are short and unreported, on its own seed."""
        seed = int(self.rng.integers(2**63))
        cycles = min(self.max_iter or _CYCLES, _CYCLES)
        plan = _Plan(self.strategy, self.alpha, cycles, None, self.n_jobs, seed)
        plan.verbose = self.verbose
        plan.sample_share = 0.5  # a quarter of the search
        return plan


def _check_supervision(y: Any, groups: Any, n: int, strategy: str) -> _Supervision:
    """Read y as class labels or, if it has several columns, as label sets."""
    codes = _check_groups(groups, n, strategy, strategy in _BLOCK_STRATEGIES)
    shape = _shape(y)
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


def _check_target(y: Any, n: int) -> _Array:
    """Return one number for each row."""
    shape = _shape(y)
    if len(shape) == 2 and shape[1] > 1:
        raise ValueError(f"y must be 1-D, one number a row; got shape {shape}. {_SEVERAL_TARGETS}")
    return _check_array(_check_labels(y, n), "y", 1)


def _shape(y: Any) -> tuple[int, ...]:
    return getattr(y, "shape", None) or np.asarray(y, dtype=object).shape


def _check_label_sets(y: Any, n: int) -> Any:
    """Return a sparse matrix of 0 and 1."""
    try:
        Y = sparse.csr_array(_check_wide_rows(y, "y").astype(float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error}. {_LABEL_SETS}") from None
    if Y.shape[0] != n or not np.isin(Y.data, (0, 1)).all():
        extremes = np.unique(Y.data)[[0, -1]] if Y.nnz else 0
        seen = f"shape {Y.shape} and values such as {extremes}"
        advice = _advice_for_columns(Y.data)
        raise ValueError(f"y must have {n} rows of 0 and 1; got {seen}. {advice}")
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
