"""LDMLT: learn a Mahalanobis metric from triplets with the LogDet divergence.

    J. Mei, M. Liu, H. R. Karimi and H. Gao, "LogDet Divergence-Based Metric
    Learning With Triplet Constraints and Its Applications", IEEE Transactions
    on Image Processing 23(11), 2014.

Version 0.1.0 of ldmlt-smml. Copyright (c) 2026 the ldmlt-smml authors, under the
MIT licence (SPDX-License-Identifier: MIT). This file works alone; it needs NumPy,
SciPy and Numba.

    import numpy as np, ldmlt
    X = np.random.default_rng(0).normal(size=(300, 10))
    y = X[:, 0] + X[:, 1] > 0
    M = ldmlt.fit(X, y)          # (a - b) @ M @ (a - b) is the squared distance
    E = ldmlt.transform(X, M)    # the same distances, now Euclidean

Reading route: `fit`; `update` and `_step` (Algorithm 1); `update_compressed`
(Algorithm 2); `disorder`, `select_triplets` and `_cycles` (Algorithm 3). What
follows the kernels is plumbing.

Symbols
    X      (n, d) rows are samples      M      (d, d) the metric
    p      anchor minus similar row     q      anchor minus dissimilar row
    rho    the margin                   alpha  the learning rate, in (0, 1)
    eta    one triplet's step           B      (I - M)^-1 M, which sets eta
    U      (d, l) orthonormal basis     F      (l, l) the metric inside U
    Z      the rows that F acts on      c      the metric's weight outside U

Departures from the paper
    1. It starts at M = I, where eta divides by zero. `update` takes 0 < M < I. The
       `fit` functions start at a vanishing multiple of I, where B equals M.
    2. B is carried along by equation (7), so no step inverts a matrix.
    3. A step is skipped if rounding could then break Theorem 1.
    4. The default strategy, "nearest", is not the paper's: it samples the rows, takes
       near positives, adds a second loss and averages the cycles. `PAPER` does none of it.
"""

from __future__ import annotations

import numbers
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.1.0"
__all__ = [
    "PAPER",
    "CompressedMetric",
    "components",
    "disorder",
    "fit",
    "fit_compressed",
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

#: ``fit(X, y, **PAPER)`` is the setting of section IV-A.
PAPER: dict[str, Any] = {"strategy": "dynamic", "max_iter": 10}

# The defaults' constants, chosen together on the fourteen benchmark sets.
_CANDIDATES = 4096  # rows among which a cycle looks for neighbours
_ANCHORS = 2048  # rows that a cycle builds triplets for
_RESERVOIR = 3072  # earlier rows that a stream remembers
_PER_ANCHOR = 5  # N = 5n triplets a cycle, as in section IV-A
_RATE = 3.5  # alpha is _RATE * d / N
_MARGIN = 0.55  # rho at d = 1, as a share of the distance to the anchor's nearest other class
_PULL = 0.15  # how much a cycle draws neighbours together; see _pull

_MAX_COLUMNS = 12_000  # a d x d matrix then takes over 1 GiB


class CompressedMetric(NamedTuple):
    """The metric ``S (I + U (F - I) U') S`` of equation (8), with ``S = diag(1 / scale)``.

    `transform` applies it with nothing d x d; ``np.asarray(metric)`` is the dense M.
    Store it with ``np.savez(path, **metric._asdict())`` and rebuild it with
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
    updates: int  # triplets of this cycle that moved the metric


# ---- Friendly functions --------------------------------------------------------------


def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    strategy: str = "nearest",
    alpha: float | None = None,
    max_iter: int = 10,
    tol: float | None = None,
    init: ArrayLike | None = None,
    standardize: bool = True,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> _Array:
    """Learn a metric that brings rows of one class together (Algorithm 3).

    Parameters
    ----------
    X : (n, d) array_like
        Numbers, one sample a row.
    y : (n,) array_like
        Class labels of any type.
    strategy : {"nearest", "dynamic", "static", "random"}
        How each cycle gets its triplets. "nearest" takes them from near neighbours in
        a sample of the rows, and returns the average of the cycles' metrics. The others
        are the paper's and use every row: "dynamic" is section III-E, "static" picks
        such triplets only once, and "random" ignores distances.
    alpha : float in (0, 1), optional
        The learning rate. By default it follows from d and the number of triplets.
    max_iter : int
        The number of cycles.
    tol : float, optional
        Stop sooner, once a cycle changes the total disorder by at most this share.
    init : (d, d) array_like, optional
        A metric to start from, in the units of X. It replaces `standardize`.
    standardize : bool
        Start from the z-scored distance, which makes the result free of the columns'
        units, rather than from the Euclidean one.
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
        Symmetric and positive definite, in the units of X.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    labels = _check_classes(y, len(data))
    plan = _check_plan(strategy, alpha, max_iter, tol, n_jobs, random_state)
    report = _reporter(verbose, callback)
    frame, F = _start(data, standardize, init)
    return _fit_labelled(data, labels, frame, F, plan, report)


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

    `triplets` is (m, 3), and holds rows of X: the anchor, the similar one, the
    dissimilar one. A cycle is Algorithm 1 on all of them in a new order. To go on as
    triplets arrive, pass the last result as `init`. The rest is as in `fit`.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    given = _check_indices(triplets, "triplets", 3, len(data))
    if not len(given):
        raise ValueError("triplets has no rows: there is nothing to learn from")
    plan = _check_plan("nearest", alpha, max_iter, None, 1, random_state)
    report = _reporter(verbose, callback)
    frame, F = _start(data, standardize, init)
    used, inverse = np.unique(given.ravel(), return_inverse=True)
    Z, given = frame.standardized(data[used]), inverse.reshape(-1, 3)
    # A few new triplets must not undo what `init` has learned from many.
    rate = plan.alpha or min(_RATE * len(F) / len(given), 0.1 if init is None else 0.02)

    def teach(_: object, F: _Array, c: float) -> _Lesson:
        shuffled = plan.rng.permutation(given)
        pp, qq = _lengths(Z @ _root(F), shuffled)
        return _Lesson(frame, Z, shuffled, 0.3 * (pp + qq) / 2, _damped(rate, pp, qq), weight=1)

    return _cycles(range(max_iter), teach, F, report)


def fit_compressed(
    X: Any,
    y: ArrayLike,
    *,
    rank: int = 30,
    basis: ArrayLike | None = None,
    strategy: str = "nearest",
    alpha: float | None = None,
    max_iter: int = 10,
    tol: float | None = None,
    init: CompressedMetric | None = None,
    standardize: bool = True,
    n_jobs: int | None = None,
    random_state: _Seed = 0,
    verbose: bool = False,
    callback: _Callback = None,
) -> CompressedMetric:
    """Learn a metric for wide data, with nothing d x d (Algorithms 2 and 3).

    Parameters
    ----------
    X : (n, d) array_like or SciPy sparse matrix
        Sparse data stay sparse.
    rank : int
        How many principal directions to learn in; lowered to what the data have.
        Outside them the starting distance is kept.
    basis : (d, l) array_like, optional
        Orthonormal directions to learn in instead, in the units of X. It replaces
        `rank` and `standardize`.
    init : CompressedMetric, optional
        An earlier result to go on from; its basis and scale are kept.

    The rest is as in `fit`.
    """
    data = _check_wide_rows(X)
    labels = _check_classes(y, data.shape[0])
    _check_count(rank, "rank")
    plan = _check_plan(strategy, alpha, max_iter, tol, n_jobs, random_state)
    report = _reporter(verbose, callback)
    if basis is not None or init is not None:
        frame, F = _start_compressed(data, basis, init)
    else:
        frame = _measure(data, standardize)
        rows = _Classes(labels).sample(_CANDIDATES, plan.rng)
        U = _truncated_svd(frame.standardized(data[rows]), rank, plan.rng)
        frame, F = frame._replace(U=U), np.eye(U.shape[1])
    return _fit_labelled(data, labels, frame, F, plan, report)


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

    Each chunk is a cycle of Algorithm 3 on its own rows and a reservoir of earlier
    ones, so a chunk may hold a single class. Very small chunks are joined and very
    large ones split. `standardize` uses the spread of the rows seen so far.

    Returns M, or a `CompressedMetric` if there is a `basis` (see `fit_compressed`) or
    `init` is one; the chunks may then be sparse. The rest is as in `fit`.
    """
    plan = _check_plan("nearest", alpha, 1, None, n_jobs, random_state)
    report = _reporter(verbose, callback)
    compressed = basis is not None or isinstance(init, CompressedMetric)
    batches = _rebatch(_check_chunks(chunks, allow_sparse=compressed))
    first = next(batches)
    if compressed:
        frame, F = _start_compressed(first[0], basis, init)
    else:
        frame, F = _start(first[0], standardize, init)
    rescale = standardize and init is None and not compressed
    samples = _stream_samples(chain([first], batches), frame, rescale, init is not None, plan.rng)
    return _cycles(samples, _nearest_teacher(plan), F, report)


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
    """Map rows to where Euclidean distance is the distance under M.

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
    root = _clipped(F, power=0.5)
    Z = data @ (U / scale[:, None])  # (n, l)
    return Z @ root if reduced else data / scale + (Z @ root - Z) @ U.T


# ---- Algorithm 1 (sections III-B and III-C) ------------------------------------------


def update(M: ArrayLike, X: ArrayLike, triplets: ArrayLike, *, rho: float, alpha: float) -> _Array:
    """Make one pass of Algorithm 1 over the triplets, in order, and return the new M.

    M must lie strictly between 0 and I, and so does the result (Theorem 1). A triplet
    is applied if ``q'Mq - p'Mp < rho``. It is skipped if q is zero, or if the step would
    bring M within about 1e-10 of I or make it nearly singular.
    """
    data = _check_rows(X)
    _check_width(data.shape[1])
    rows = _check_indices(triplets, "triplets", 3, len(data))
    margins = np.full(len(rows), _check_number(rho, "rho"))
    return _algorithm_1(M, "M", _floats(data), rows, margins, alpha)


def _algorithm_1(
    M: ArrayLike, name: str, Z: _Array, triplets: _Array, rho: _Array, alpha: float
) -> _Array:
    """Check 0 < M < I, and carry M and B through the triplets."""
    rates = np.full(len(triplets), _check_number(alpha, "alpha", 0, 1))
    start = _check_between(M, name, Z.shape[1])
    identity = np.eye(len(start))
    stack = np.stack([start, _symmetric(np.linalg.solve(identity - start, start))])
    with np.errstate(all="ignore"):
        _sweep(stack, Z, triplets, rho, rates)
    result = _symmetric(stack[0])
    if _is_between(result, 1 - 1e-13):
        return result
    # After very many steps at the bounds, rounding can part M from B. B is the sounder.
    result = _symmetric(np.linalg.inv(identity + np.linalg.inv(stack[1])))
    return result if _is_between(result, 1.0) else start


def _is_between(M: _Array, top: float) -> bool:
    """Tell whether 0 < M < top * I."""
    try:
        return bool(np.isfinite(np.linalg.cholesky([M, top * np.eye(len(M)) - M])).all())
    except np.linalg.LinAlgError:
        return False


def _sweep(stack: _Array, Z: _Array, triplets: _Array, rho: _Array, alpha: _Array) -> int:
    """Run Algorithm 1 in place, and count the triplets applied.

    `stack` holds M and B, or M alone where B equals M. As ``B^-1 = M^-1 - I``,
    equation (6) moves both alike. Each triplet has its own `rho` and `alpha`.
    """
    Z, triplets, d = _floats(Z), np.ascontiguousarray(triplets), Z.shape[1]
    inverse = np.linalg.inv(stack[0]).diagonal()
    guard = np.array([stack[-1].diagonal(), inverse, inverse])  # see _is_safe
    if d < 80:  # in slabs, between which Ctrl-C is heard
        slabs = _blocks(len(triplets), 2**14)
        return sum(_steps(stack, Z, triplets[t], rho[t], alpha[t], guard) for t in slabs)
    applied = 0  # wider, the same steps run faster through matrix products
    for t in _blocks(len(triplets), min(d // 4, 64)):
        V = Z[triplets[t, :1]] - Z[triplets[t, 1:]]  # (block, 2, d): p and q
        W = V.reshape(-1, d) @ stack  # Mp, Mq, Bp and Bq as the block starts
        count = _delayed_steps(W, V, rho[t], alpha[t], guard)
        for matrix, uv in zip(stack, W[:, : 2 * count], strict=True):
            _add_steps(matrix, uv)
        applied += count
    return applied


def _add_steps(M: _Array, uv: _Array) -> None:
    """Add every ``vv' - uu'`` to M, given rows u, v, u, v, ...; compute half, mirror the rest."""
    signed = uv.copy()
    signed[::2] *= -1
    for strip in _blocks(len(M), 128):
        M[strip, strip.start :] += signed[:, strip].T @ uv[:, strip.start :]
        M[strip.stop :, strip] = M[strip, strip.stop :].T


# ---- Algorithm 2 (section III-D) -----------------------------------------------------


def update_compressed(
    F: ArrayLike, U: ArrayLike, X: Any, triplets: ArrayLike, *, rho: float, alpha: float
) -> _Array:
    """Make one pass of Algorithm 2 for ``M = I + U (F - I) U'``, and return the new F.

    By Theorem 2, equation (9) is equation (7) on the coordinates ``X @ U``, with the
    part of the distances outside U moved into each triplet's margin. F must lie
    strictly between 0 and I. X may be sparse.
    """
    data = _floats(_check_wide_rows(X))
    basis = _check_basis(U, "U", data.shape[1])
    rows = _check_indices(triplets, "triplets", 3, data.shape[0])
    Z = data @ basis
    pp, qq = _lengths(data, rows) - _lengths(Z, rows)  # outside U
    return _algorithm_1(F, "F", Z, rows, _check_number(rho, "rho") + pp - qq, alpha)


def incremental_svd(chunks: Iterable[Any], rank: int) -> _Array:
    """Find the leading right singular vectors of row blocks seen once (section III-D).

    The blocks may be dense or sparse, and as small as one row. They are not centred.
    Returns U, (d, rank) and orthonormal; `rank` is lowered to what the data have.
    """
    _check_count(rank, "rank")
    keep = rank + 10  # spare directions let a slow starter into the first `rank`
    unlabelled = _check_chunks(chunks, allow_sparse=True, labelled=False)
    sketch = None  # rows S with S'S close to X'X so far
    for block in _row_blocks((X for X, _ in unlabelled), max(64, keep)):
        if sketch is None:
            sketch = np.zeros((0, block.shape[1]))
        cross = block @ sketch.T
        gram = np.block([[sketch @ sketch.T, cross.T], [cross, _dense(block @ block.T)]])
        mix = np.linalg.eigh(gram)[1][:, ::-1][:, :keep]  # rotate the rows, drop the shortest
        sketch = mix[: len(sketch)].T @ sketch + (block.T @ mix[len(sketch) :]).T
    assert sketch is not None  # _check_chunks refuses an empty stream
    return _leading_directions(sketch, rank)


def _truncated_svd(X: Any, rank: int, rng: np.random.Generator) -> _Array:
    """Find the principal directions of X by subspace iteration, centring it implicitly."""
    size = min(rank + 10, *X.shape)
    sketch = rng.standard_normal((size, X.shape[1]))
    for _ in range(3):
        scores = X @ sketch.T
        left = np.linalg.qr(scores - scores.mean(axis=0))[0]  # (n, size)
        sketch = (X.T @ (left - left.mean(axis=0))).T
    if not sketch.any():  # all rows are equal, so any direction will do
        return np.eye(X.shape[1], 1)
    return _leading_directions(sketch, rank)


def _leading_directions(rows: _Array, rank: int) -> _Array:
    """Return at most `rank` right singular vectors as columns, with fixed signs."""
    U, values, _ = np.linalg.svd(rows.T, full_matrices=False)
    U = U[:, : min(rank, int(np.sum(values > 1e-9 * values[0])))]
    return U * np.sign(U[np.abs(U).argmax(axis=0), np.arange(U.shape[1])])


# ---- Algorithm 3 (section III-E) -----------------------------------------------------


def disorder(
    X: ArrayLike, y: ArrayLike, M: ArrayLike | None = None, *, n_jobs: int | None = None
) -> _Array:
    """Count each row's disorder, Theta_i, under M or the Euclidean distance.

    That is the number of pairs (j in the row's class, k outside it) with k strictly
    nearer than j. Distances that agree to rounding are a tie, and a tie is no disorder.
    Returns (n,) int64. The time is quadratic in n, the memory linear.
    """
    space, order = _whole_space(X, y, M, n_jobs)
    counts = np.empty(len(order), np.int64)
    counts[order] = _disorder(space, np.arange(len(order)))
    return counts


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
    "random" takes any. `n_triplets` is 5n by default.
    """
    _check_choice(strategy, "strategy", ("dynamic", "nearest", "random"))
    if n_triplets is not None:
        _check_count(n_triplets, "n_triplets")
    rng = _check_seed(random_state)
    space, order = _whole_space(X, y, M, n_jobs)
    count = n_triplets or _PER_ANCHOR * len(order)
    anchors = np.flatnonzero(space.high - space.low > 1)
    if strategy == "random":
        return order[_random_triplets(space, anchors, count, rng)]
    return order[_boundary_triplets(space, anchors, count, strategy == "dynamic", rng)[0]]


class _Lesson(NamedTuple):
    """One cycle's input to Algorithm 1."""

    frame: _Frame
    Z: _Array
    triplets: _Array
    rho: _Array
    alpha: _Array
    weight: int | None = None  # of this cycle in the average; None keeps only the last
    pull: _Array | None = None  # added to F^-1 before the triplets


_Teacher = Callable[[Any, _Array, float], _Lesson]  # (sample, F, c) -> lesson


def _cycles(samples: Iterable[Any], teach: _Teacher, F: _Array, stop: Callable[..., bool]) -> Any:
    """Algorithm 3: pick triplets under the current metric, apply them, and again.

    The metric is F inside the basis and c times the identity outside it; a dense
    metric has no outside. Only ratios of distances matter, so F is kept at a mean
    eigenvalue of 1.
    """
    c, identity = 1.0, np.eye(len(F))
    mean_F, mean_c, total = F, c, 0
    for cycle, sample in enumerate(samples, 1):
        F = F + 1e-9 * identity  # no direction collapses for good
        lesson = teach(sample, F, c)
        if lesson.pull is not None:  # (F^-1 + pull)^-1, grown back to about its size
            step = identity + F @ lesson.pull
            F = _symmetric(np.linalg.solve(step, F)) * step.diagonal().mean()
        updates = _sweep(F[None], lesson.Z, lesson.triplets, lesson.rho, lesson.alpha)
        size = F.diagonal().mean()
        F, c = _symmetric(F) / size, min(max(c / size, 1e-30), 1e30)
        total += lesson.weight or 0
        share = 1.0 if lesson.weight is None else lesson.weight / max(total, 1)
        mean_F, mean_c = (1 - share) * mean_F + share * F, (1 - share) * mean_c + share * c
        if stop(_Progress(cycle, lesson.frame.metric(mean_F, mean_c), updates)):
            break
    return lesson.frame.metric(mean_F, mean_c)


def _fit_labelled(
    X: Any, labels: _Array, frame: _Frame, F: _Array, plan: _Plan, report: Callable[..., bool]
) -> Any:
    """Run Algorithm 3 on labelled rows, until the total disorder tau settles."""
    nearest = plan.strategy == "nearest"
    samples = _samples(X, labels, frame, plan.rng, sampled=nearest)
    probe = next(samples)  # tau is always counted on these rows
    taus: list[int] = []

    def settled() -> bool:
        return len(taus) > 1 and abs(taus[-1] - taus[-2]) <= (plan.tol or 0) * taus[-2]

    def stop(progress: _Progress) -> bool:
        if report(progress):
            return True
        if plan.tol is not None:
            space = probe.space(frame.inner(progress.metric), 1.0, plan.n_jobs)
            taus.append(int(_disorder(space, probe.anchors).sum()))
            if progress.iteration == plan.max_iter and not settled():
                message = f"the disorder has not settled in {plan.max_iter} cycles"
                warnings.warn(f"{message}: raise max_iter or tol", RuntimeWarning, stacklevel=5)
        return settled() or progress.iteration == plan.max_iter

    teach = _nearest_teacher(plan) if nearest else _paper_teacher(plan, probe, F)
    return _cycles(chain([probe], samples), teach, F, stop)


def _paper_teacher(plan: _Plan, sample: _Sample, start: _Array) -> _Teacher:
    """Set the lessons of section IV-A: N = 5n, alpha = 2 / N, and one margin.

    The margin is the 90th less the 10th percentile of the starting distances. In the
    compressed form the paper sets every triplet's margin, rho-bar, to zero.
    """
    n, rng = len(sample.Z), plan.rng
    count, rho = _PER_ANCHOR * n, 0.0
    if sample.frame.U is None:
        rho = float(np.ptp(_distance_percentiles(sample.Z @ _root(start), (10, 90), rng)))
    triplets = None

    def teach(_: _Sample, F: _Array, c: float) -> _Lesson:
        nonlocal triplets
        space = sample.space(F, c, plan.n_jobs)
        if plan.strategy == "random":
            triplets = _random_triplets(space, sample.anchors, count, rng)
        elif plan.strategy == "dynamic" or triplets is None:
            triplets = _boundary_triplets(space, sample.anchors, count, True, rng)[0]
        ones = np.ones(len(triplets))  # c is all the rescaling so far, so rho follows it
        alpha = plan.alpha or 2 / count
        return _Lesson(sample.frame, sample.Z, triplets, c * rho * ones, alpha * ones)

    return teach


def _nearest_teacher(plan: _Plan) -> _Teacher:
    """Set the default lessons: near neighbours, with a margin in each anchor's own scale."""

    def teach(sample: _Sample, F: _Array, c: float) -> _Lesson:
        space, anchors, Z = sample.space(F, c, plan.n_jobs), sample.anchors, sample.Z
        count = _PER_ANCHOR * len(anchors)
        triplets, (pp, qq, scale) = _boundary_triplets(space, anchors, count, False, plan.rng)
        weight, sizes = len(triplets), np.maximum(scale, pp / 10)  # no one anchor rules the pull
        pull = _pull(Z, F, triplets[:_ANCHORS], sizes[:_ANCHORS], len(anchors) / sample.pace)
        rho = _MARGIN * sample.X.shape[1] ** -0.12 * scale  # distances draw level as d grows
        close = qq - pp < 1.5 * rho  # the rest are too far from violation to be worth a test
        triplets, pp, qq, rho = triplets[close], pp[close], qq[close], rho[close]
        if sample.frame.U is not None:  # rho-bar: the part outside U joins the margin
            inside = _lengths(space.E, triplets)
            rho, (pp, qq) = rho + (pp - inside[0]) - (qq - inside[1]), inside
        rate = plan.alpha or min(_RATE * len(F) / (_PER_ANCHOR * sample.pace), 0.5)
        return _Lesson(sample.frame, Z, triplets, rho, _damped(rate, pp, qq), weight, pull)

    return teach


def _pull(Z: _Array, F: _Array, triplets: _Array, scale: _Array, share: float) -> _Array | None:
    """Return the gradient of a second loss, the sum of p'Mp, each in its anchor's scale.

    Triplets stop acting once they meet the margin; this loss goes on drawing neighbours
    together. Its step (6) shortens them by about `share * _PULL`. The ridge keeps
    directions in which no neighbours differ from growing without end.
    """
    P = (Z[triplets[:, 0]] - Z[triplets[:, 1]]) / np.sqrt(scale)[:, None]
    d = len(F)  # narrow products go in tiles, which leave BLAS's threads asleep: see _Space
    G = sum((P[rows].T @ P[rows] for rows in _blocks(len(P), 64 if d <= 64 else len(P))), 0 * F)
    G += 0.1 * G.diagonal().mean() * np.eye(d)
    loss = np.sum(F * G)
    return G * (share * _PULL * d / loss) if loss > 0 else None


def _damped(alpha: float, pp: _Array, qq: _Array) -> _Array:
    """Lower alpha where p is longer than q, so that a wrong label cannot crush a direction."""
    return alpha * np.divide(qq, pp, out=np.ones(len(pp)), where=pp > qq)


def _boundary_triplets(
    space: _Space, anchors: _Array, count: int, dynamic: bool, rng: np.random.Generator
) -> tuple[_Array, _Array]:
    """Draw about `count` triplets at the classes' boundaries, in random order.

    Also returns three distances for each: to its similar row, to its dissimilar row, and
    from its anchor to the nearest row of another class.
    """
    # How many rows of each kind to draw from: a small set has few true neighbours.
    choices = (5, 4) if len(space.E) >= 1000 or dynamic else (3, 3)
    rows, distances = space.neighbours(anchors, choices[0])
    if dynamic:
        rows[:, 0], distances[:, 0] = _farthest_in_class(space, anchors, choices[0])
    found = np.minimum((rows >= 0).sum(axis=2), choices)  # (anchors, 2)
    usable = found.all(axis=1)
    weights = usable * _disorder(space, anchors) if dynamic else usable
    edges = np.cumsum(weights if weights.any() else usable, dtype=float)
    if not usable.any():
        return np.empty((0, 3), np.int64), np.empty((3, 0))
    # Equal strides through the weights give each anchor its share, to within one.
    strides = (rng.permutation(count) + rng.uniform(0.01, 0.99)) * (edges[-1] / count)
    a = np.searchsorted(edges, strides)
    j, k = (rng.random((count, 2)) * found[a]).astype(np.int64).T
    triplets = np.column_stack([anchors[a], rows[a, 0, j], rows[a, 1, k]])
    return triplets, np.array([distances[a, 0, j], distances[a, 1, k], distances[a, 1, 0]])


def _farthest_in_class(space: _Space, anchors: _Array, k: int) -> tuple[_Array, _Array]:
    """Find each anchor's k farthest classmates, -1 where there are too few, and how far."""
    rows, distances = np.full((len(anchors), k), -1), np.zeros((len(anchors), k))

    def visit(block: slice, D: _Array, noise: _Array) -> None:
        for a, (i, row) in enumerate(zip(anchors[block], D, strict=True), block.start):
            row[i] = -1
            own = row[space.low[i] : space.high[i]]
            size = min(k, len(own) - 1)
            far = np.argpartition(own, -size)[-size:]
            rows[a, :size], distances[a, :size] = space.low[i] + far, own[far]

    space.scan(anchors, visit)
    return rows, distances * space.unit


def _random_triplets(
    space: _Space, anchors: _Array, count: int, rng: np.random.Generator
) -> _Array:
    """Draw triplets with no regard to distance: the paper's baseline."""
    i = rng.choice(anchors, count)
    return np.column_stack([i, *_random_partners(i, space.low, space.high, rng)])


def _disorder(space: _Space, anchors: _Array) -> _Array:
    """Count Theta_i for ascending `anchors`, a block of them at a time."""
    counts = np.empty(len(anchors), np.int64)
    n, low, high = len(space.low), space.low[anchors], space.high[anchors]

    def visit(block: slice, D: _Array, noise: _Array) -> None:
        starts = np.unique(low[block], return_index=True)[1]
        for a, b in pairwise([*starts, len(D)]):  # the block's anchors of one class
            lo, hi = low[block][a], high[block][a]
            own = np.sort(D[a:b, lo:hi]) * (1 - space.rounding) - noise[a:b, None]
            _count_disorder(D[a:b], own, lo, n, counts[block][a:b])

    space.scan(anchors, visit)
    return counts


def _whole_space(
    X: ArrayLike, y: ArrayLike, M: ArrayLike | None, n_jobs: int | None
) -> tuple[_Space, _Array]:
    """Check a literal function's input; return its rows sorted by class, and their order."""
    data = _check_rows(X)
    labels = _check_classes(y, len(data))
    order = np.argsort(labels, kind="stable")
    Z = _floats(data[order])
    Z -= np.quantile(Z, 0.5, axis=0, method="lower")  # whole numbers stay whole
    root = None if M is None else _factor(M, Z.shape[1]).T
    exact = M is None and _squared_norms(Z).max() < 2**16 and not (Z % 1).any()  # even in float32
    dtype = np.float32 if exact else np.float64
    return _Space(Z, root, labels[order], dtype, _check_jobs(n_jobs)), order


def _lengths(E: Any, triplets: _Array) -> _Array:
    """Return |p|^2 and |q|^2 for each triplet of rows of E, as (2, m)."""
    lengths = np.empty((2, len(triplets)))
    for block in _blocks(len(triplets), 2**20 * E.shape[0] // (E.size + 1)):
        i, j, k = triplets[block].T
        lengths[:, block] = _squared_norms(E[i] - E[j]), _squared_norms(E[i] - E[k])
    return lengths


# ---- The rows of a cycle -------------------------------------------------------------


class _Frame(NamedTuple):
    """The coordinates that learning runs in: ``(x - origin) / scale``, then ``@ U``."""

    origin: _Array
    scale: _Array
    U: _Array | None = None

    def standardized(self, X: Any) -> Any:
        """Shift and scale rows; sparse ones are not shifted, which changes no distance."""
        if sparse.issparse(X):
            return X @ sparse.diags(1 / self.scale)
        Z = _floats(X) - self.origin
        Z /= self.scale
        return Z

    def metric(self, F: _Array, c: float) -> Any:
        """Express the learned state in the caller's units."""
        if self.U is None:
            return F / np.outer(self.scale, self.scale)
        return CompressedMetric(self.U, F / c, self.scale)

    def inner(self, metric: Any) -> _Array:
        """Undo `metric`, with c = 1."""
        return metric * np.outer(self.scale, self.scale) if self.U is None else metric.F


class _Sample:
    """The rows that one cycle sees, sorted by class, and the anchors among them.

    `pace` is the number of anchors that the learning rate is shared among.
    """

    def __init__(self, frame: _Frame, X: Any, labels: _Array, anchors: _Array, pace: int) -> None:
        self.frame, self.labels, self.anchors, self.pace = frame, labels, anchors, pace
        self.X = frame.standardized(X)
        self.Z = self.X if frame.U is None else self.X @ frame.U
        self.outside = None if frame.U is None else _Outside(self.X, self.Z)

    def space(self, F: _Array, c: float, n_jobs: int | None) -> _Space:
        """Return the rows under the whole metric, the part outside U included."""
        if self.outside is None:
            return _Space(self.Z, _root(F), self.labels, np.float32, n_jobs)
        return _CompressedSpace(self.outside, _root(F), c, self.labels, n_jobs)


def _measure(X: Any, standardize: bool) -> _Frame:
    """Find the columns' means and scales in one pass over dense or sparse rows."""
    n, d = X.shape
    moments = _Moments(d)
    if sparse.issparse(X):
        mean, zeros = np.bincount(X.indices, X.data, d) / n, n - np.bincount(X.indices, None, d)
        mean += (np.bincount(X.indices, X.data - mean[X.indices], d) - zeros * mean) / n  # refined
        stored = np.bincount(X.indices, (X.data - mean[X.indices]) ** 2, d)
        moments.merge(n, mean, stored + zeros * mean**2)
    else:
        moments.add(X)
    return _Frame(moments.mean, moments.scale(standardize))


def _start(X: _Array, standardize: bool, init: Any) -> tuple[_Frame, _Array]:
    """Choose the frame and the first F of a dense fit."""
    frame = _measure(X, standardize)
    if init is None:
        return frame, np.eye(X.shape[1])
    C, root = _check_metric(init, "init", X.shape[1])
    if not C.any():
        raise ValueError("init is all zero; it must measure some distance")
    scale = np.where(C.diagonal() > 0, 1 / root, frame.scale)
    return frame._replace(scale=scale), _clipped(C)


def _start_compressed(X: Any, basis: Any, init: Any) -> tuple[_Frame, _Array]:
    """Choose the frame and the first F from a caller's basis or an earlier result."""
    frame = _measure(X, standardize=False)
    U = None if basis is None else _check_basis(basis, "basis", X.shape[1])
    if init is None and U is not None:
        return frame._replace(U=U), np.eye(U.shape[1])
    if not isinstance(init, CompressedMetric):
        raise TypeError(f"init must be a CompressedMetric here; got {type(init).__name__}")
    start = _check_compressed(init, X.shape[1])
    if U is not None and (U.shape != start.U.shape or not np.allclose(U, start.U, atol=1e-6)):
        raise ValueError("basis differs from init.U; pass init alone, which holds its basis")
    return _Frame(frame.origin, start.scale, start.U), _clipped(start.F)


def _samples(
    X: Any, labels: _Array, frame: _Frame, rng: np.random.Generator, sampled: bool
) -> Iterator[_Sample]:
    """Yield each cycle's rows: all of them, or a sample whose size is bounded."""
    classes = _Classes(labels)
    if not sampled or len(labels) <= _ANCHORS:
        anchors = _with_partner(labels[classes.order])
        rows = classes.order
        yield from repeat(_Sample(frame, X[rows], labels[rows], anchors, len(anchors)))
    while True:
        rows = classes.sample(_CANDIDATES, rng)
        anchors = _pick_anchors(labels[rows], _with_partner(labels[rows]), _ANCHORS, rng)
        sample = _Sample(frame, X[rows], labels[rows], anchors, max(len(anchors), 1))
        yield from repeat(sample, 1 if frame.U is None else 4)  # distances outside U are dear


def _stream_samples(
    batches: Iterable[tuple[Any, _Array]],
    frame: _Frame,
    rescale: bool,
    resumed: bool,
    rng: np.random.Generator,
) -> Iterator[_Sample]:
    """Yield each batch together with a reservoir that shares its room evenly among classes.

    Every row draws a key once, and a class keeps the rows with its lowest keys.
    """
    moments, seen = _Moments(len(frame.scale)), 0
    kept: list[tuple[Any, _Array]] = []
    keys = np.empty(0)
    learnable = False
    for batch in batches:
        seen += len(batch[1])
        if rescale:
            frame = _Frame(moments.add(batch[0]).mean, moments.scale(standardize=True))
        X, y = _join([*kept, batch])
        old, keys = len(keys), np.append(keys, rng.random(len(batch[1])))
        codes = _encode(y)
        order = np.lexsort((keys, codes))
        labels = codes[order]
        able = _with_partner(labels)
        learnable |= len(able) > 0 and labels[-1] > 0
        if y.dtype.kind == "f" and labels[-1] >= 20 and (y % 1).any():
            _check_classes(y, len(y))  # refuses a regression target now, not at the end
        # Old rows are anchors too, so that a chunk of one class does not take over.
        new = _pick_anchors(labels, able[order[able] >= old], _ANCHORS // 2, rng)
        replays = min(3 * len(new), _ANCHORS // 2)
        again = _pick_anchors(labels, able[order[able] < old], replays, rng)
        pace = _ANCHORS if resumed else min(seen, _ANCHORS)
        yield _Sample(frame, X[order], labels, np.union1d(new, again), pace)
        first = np.searchsorted(labels, labels)
        layer = (np.arange(len(labels)) - first) // 2  # in twos, so that rows keep a partner
        stay = order[np.lexsort((keys[order][first], layer))[:_RESERVOIR]]
        kept, keys = [(X[stay], y[stay])], keys[stay]
    if not learnable:
        _check_classes(y, len(y))


def _rebatch(chunks: Iterable[tuple[Any, _Array]]) -> Iterator[tuple[Any, _Array]]:
    """Join chunks too small to pay for a cycle, and split those too large for one."""
    pending: list[tuple[Any, _Array]] = []
    seen = waiting = 0
    for X, y in chunks:
        pieces = -(-len(y) // _CANDIDATES)
        order = np.argsort(_encode(y), kind="stable") if pieces > 1 else np.arange(len(y))
        runs = np.arange(0, len(y), 16 * pieces)[:, None] + np.arange(16)
        for piece in range(pieces):  # runs of classmates mix the classes, and keep tiny ones whole
            places = runs.ravel() + 16 * piece
            rows = order[places[places < len(y)]]
            pending.append((_floats(X[rows]), y[rows]))  # copies: a producer may reuse its buffer
            waiting += len(rows)
            if waiting >= min(seen // 16, 256):
                yield _join(pending)
                pending, seen, waiting = [], seen + waiting, 0
    if pending:
        yield _join(pending)


def _row_blocks(chunks: Iterable[Any], size: int) -> Iterator[Any]:
    """Regroup chunks into float blocks of `size` to twice `size` rows, and a last one."""
    pending: list[Any] = []
    waiting = 0
    for X in chunks:
        for block in _blocks(X.shape[0], size):
            pending.append(_floats(X[block]).copy())
            waiting += pending[-1].shape[0]
            if waiting >= size:
                yield _stack(pending)
                pending, waiting = [], 0
    if pending:
        yield _stack(pending)


def _join(parts: list[tuple[Any, _Array]]) -> tuple[Any, _Array]:
    """Stack labelled parts; labels of differing kinds keep their own types."""
    mixed = len({y.dtype.kind for _, y in parts}) > 1
    labels = [y.astype(object) if mixed else y for _, y in parts]
    return _stack([X for X, _ in parts]), np.concatenate(labels)


def _stack(parts: list[Any]) -> Any:
    """Stack rows, sparse if any part is."""
    if any(map(sparse.issparse, parts)):
        return sparse.vstack([sparse.csr_matrix(part) for part in parts], format="csr")
    return np.concatenate(parts)


def _dense(A: Any) -> _Array:
    return A.toarray() if sparse.issparse(A) else A


def _squared_norms(X: Any) -> _Array:
    if sparse.issparse(X):
        return np.asarray(X.multiply(X).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", X, X)


def _symmetric(A: _Array) -> _Array:
    return (A + A.T) / 2


def _clipped(F: _Array, power: float = 1.0) -> _Array:
    """Raise F to a power, dropping the negative eigenvalues that rounding may have left."""
    values, vectors = np.linalg.eigh(F)
    return _symmetric((vectors * values.clip(0) ** power) @ vectors.T)


def _root(F: _Array) -> _Array:
    """Return R with ``R @ R.T == F``, nudged so that a singular F has one too."""
    return np.linalg.cholesky(F + 1e-12 * np.diag(F.diagonal() + 1e-100))


# ---- Kernels -------------------------------------------------------------------------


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


@_jit
def _steps(
    stack: _Array, Z: _Array, triplets: _Array, rho: _Array, alpha: _Array, guard: _Array
) -> int:
    """Algorithm 1, a triplet at a time."""
    d = Z.shape[1]
    p, q, W = np.empty(d), np.empty(d), np.empty((len(stack), 2, d))
    applied = 0
    for t in range(len(triplets)):
        anchor, similar, dissimilar = triplets[t, 0], triplets[t, 1], triplets[t, 2]
        for i in range(d):
            p[i], q[i] = Z[anchor, i] - Z[similar, i], Z[anchor, i] - Z[dissimilar, i]
        for s in range(len(stack)):
            for i in range(d):
                Mp = Mq = 0.0
                for j in range(d):
                    Mp += stack[s, i, j] * p[j]
                    Mq += stack[s, i, j] * q[j]
                W[s, 0, i], W[s, 1, i] = Mp, Mq
        if _step(W, 0, p, q, rho[t], alpha[t], guard):
            applied += 1
            for s in range(len(stack)):
                for i in range(d):
                    u, v = W[s, 0, i], W[s, 1, i]
                    for j in range(d):
                        stack[s, i, j] += v * W[s, 1, j] - u * W[s, 0, j]  # equation (7)
    return applied


@_jit
def _step(
    W: _Array, at: int, p: _Array, q: _Array, rho: float, alpha: float, guard: _Array
) -> bool:
    """Decide on one triplet, and write equation (7) as ``M - uu' + vv'``.

    Rows `at` and `at + 1` of W[0] hold Mp and Mq, and those of W[-1] hold Bp and Bq. If
    the triplet is to be applied, they become each matrix's u and v.
    """
    qBq = _dot(q, W[len(W) - 1, at + 1])
    if _dot(q, W[0, at + 1]) - _dot(p, W[0, at]) >= rho or not qBq > 1e-300:
        return False
    eta = alpha / qBq  # section III-C
    for s in range(len(W)):
        u, v = W[s, at], W[s, at + 1]
        shrink = np.sqrt(eta / (1 + eta * _dot(p, u)))
        uq = shrink * _dot(q, u)
        for i in range(len(p)):
            u[i] *= shrink  # gamma = M - uu'
            v[i] -= uq * u[i]  # gamma q
        grow = np.sqrt(eta / (1 - eta * _dot(q, v)))  # real, by Lemma 2
        for i in range(len(p)):
            v[i] *= grow  # the new M is gamma + vv'
    return bool(_is_safe(guard, eta, p, q, W[len(W) - 1, at], W[len(W) - 1, at + 1]))


@_jit
def _is_safe(guard: _Array, eta: float, p: _Array, q: _Array, u: _Array, v: _Array) -> bool:
    """Tell whether Theorem 1 will survive this step's rounding; if so, record the step.

    `guard` holds the diagonals of B and of M^-1, and the peak of the latter. The trace
    of B grows as M nears I. Rounding errors grow with the strain, the sum of B_ii times
    that peak. A step that leaves either beyond its limit must lower it.
    """
    trace = strain = new_trace = new_strain = 0.0
    for i in range(len(p)):
        b = guard[0, i] - u[i] * u[i] + v[i] * v[i]
        inverse = guard[1, i] + eta * (p[i] * p[i] - q[i] * q[i])  # equation (6)
        trace += guard[0, i]
        new_trace += b
        strain += (guard[0, i] + 1e-100) * guard[2, i]  # the 1e-100 keeps M from underflow
        new_strain += (abs(b) + 1e-100) * max(inverse, guard[2, i])
    if not (new_trace <= max(trace, 1e10) and new_strain <= max(strain, 1e11)):
        return False
    for i in range(len(p)):
        guard[0, i] += v[i] * v[i] - u[i] * u[i]
        guard[1, i] += eta * (p[i] * p[i] - q[i] * q[i])
        guard[2, i] = max(guard[1, i], guard[2, i])
    return True


@_jit
def _delayed_steps(W: _Array, V: _Array, rho: _Array, alpha: _Array, guard: _Array) -> int:
    """Do as `_steps`, but leave the matrices to the caller's matrix products.

    W holds each matrix times each p and q, as of the block's start; a triplet corrects
    its rows for the steps before it. The u and v of the applied steps end up first in W.
    """
    done = 0  # rows of W that hold a u or a v
    for t in range(len(V)):
        p, q = V[t, 0], V[t, 1]
        for s in range(len(W)):
            Mp, Mq = W[s, done], W[s, done + 1]
            for i in range(len(p)):
                Mp[i], Mq[i] = W[s, 2 * t, i], W[s, 2 * t + 1, i]
            for r in range(0, done, 2):
                u, v = W[s, r], W[s, r + 1]
                up = uq = vp = vq = 0.0
                for i in range(len(p)):
                    up, uq = up + u[i] * p[i], uq + u[i] * q[i]
                    vp, vq = vp + v[i] * p[i], vq + v[i] * q[i]
                for i in range(len(p)):
                    ui, vi = u[i], v[i]
                    Mp[i] += vp * vi - up * ui
                    Mq[i] += vq * vi - uq * ui
        if _step(W, done, p, q, rho[t], alpha[t], guard):
            done += 2
    return done // 2


@_jit
def _count_disorder(D: _Array, own: _Array, low: int, n: int, counts: _Array) -> None:
    """For each row of D, count the pairs of a sorted `own` distance and a smaller other one.

    The row's class starts at column `low`. Distances fall into equal-width buckets. Most
    buckets hold at most one distinct own distance, their edge, so a table tells how many
    own distances exceed any other. In the rest, the mixed ones, it takes a bisection.
    """
    size = own.shape[1]
    buckets, top = 4 * size, 4.0 * size
    edge = np.zeros(buckets + 1)
    above = np.empty(2 * buckets + 2, np.int32)  # before a bucket's edge, and from it on
    ends = np.empty(buckets + 1, np.int32)  # where a mixed bucket ends in `own`; else 0
    place = np.empty(n, np.uint32)
    for a in range(len(D)):
        row, mine = D[a], own[a]
        per_unit = buckets / max(float(mine[size - 1]), 1e-290)
        j, any_mixed = 0, False
        for b in range(buckets + 1):
            first = j
            while j < size and (mine[j] * per_unit < b + 1 or b == buckets):
                j += 1
            mixed = j > first and mine[first] < mine[j - 1]
            edge[b] = mine[min(first, size - 1)]
            above[2 * b], above[2 * b + 1] = size - first, 0 if mixed else size - j
            ends[b], any_mixed = j * mixed, any_mixed or mixed
        for k in range(n):
            scaled = row[k] * per_unit
            scaled = scaled if scaled < top else top
            place[k] = np.int32(scaled if scaled > 0.0 else 0.0)
        total = np.int64(0)
        for start, stop in ((0, low), (low + size, n)):
            for k in range(np.uint64(start), np.uint64(stop)):
                at = place[k]
                total += above[np.uint64(at + at) + np.uint64(row[k] >= edge[at])]
            for k in range(np.uint64(start), np.uint64(stop if any_mixed else start)):
                at = place[k]
                if ends[at] and row[k] >= edge[at]:  # the table gave 0
                    i, j = size - above[at + at], ends[at]
                    while i < j:
                        middle = (i + j) // 2
                        i, j = (middle + 1, j) if mine[middle] <= row[k] else (i, middle)
                    total += size - i
        counts[a] = total


# ---- Neighbours and sampling, the same in both modules -------------------------------


@_jit
def _dot(a: _Array, b: _Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_jit
def _keep_nearest(D: _Array, spans: _Array, floor: _Array, rows: _Array, distances: _Array) -> int:
    """Keep each anchor's nearest columns of D inside its class and outside it, ascending.

    spans[a] is (0, its class's first column, the one past its last, n). Distances up to
    `floor` are the anchor and its copies, which are counted and passed over.
    """
    last, copies = rows.shape[2] - 1, 0
    for a in range(len(D)):
        for part in range(3):
            index, best = rows[a, 1 - part % 2], distances[a, 1 - part % 2]
            worst, end = best[last], spans[a, part + 1]
            for start in range(spans[a, part], end, 128):
                hit = np.int32(start + 128 > end)
                for j in range(0 if hit else 128):  # vectorises, and most runs end here
                    hit |= np.int32(D[a, np.uint64(start + j)] < worst)
                for j in range(start, min(start + 128, end) if hit else 0):
                    x = D[a, np.uint64(j)]  # an unsigned index skips the test for wrap-around
                    if x >= worst:
                        continue
                    if x <= floor[a]:
                        copies += 1
                    else:
                        k = last
                        while k > 0 and best[k - 1] > x:
                            best[k], index[k] = best[k - 1], index[k - 1]
                            k -= 1
                        best[k], index[k] = x, j
                        worst = best[last]
    return copies


class _Space:
    """Rows ``E = Z @ root``, sorted by class, whose distances come a block at a time.

    A block is one matrix product, as ``|a - b|^2 = [a, 1, |a|^2] . [-2b, |b|^2, 1]``.
    BLAS threads and ours slow each other down. So narrow products are cut into tiles
    too small for BLAS to split, and run on our threads; wide ones are left to BLAS.
    """

    def __init__(
        self, Z: _Array, root: _Array | None, labels: _Array, dtype: type, n_jobs: int | None
    ) -> None:
        n, d = Z.shape
        self.n_jobs = n_jobs or (_cores() if d <= 64 else 1)
        tiles = -(-n * (d + 2) // 4000) if d <= 64 else 1
        padded = np.zeros((tiles, -(-n // tiles), d))
        padded.reshape(-1, d)[:n] = Z
        self.tiled = padded if root is None else padded @ root
        self.E = self.tiled.reshape(padded.size // d, -1)[:n]
        sizes = np.bincount(labels)
        self.high = np.cumsum(sizes)[labels]  # row i's class is rows low[i]:high[i]
        self.low = self.high - sizes[labels]
        self.pack(dtype)

    def pack(self, dtype: type) -> None:
        """Lay out ``[-2b, |b|^2, 1]`` for every row b."""
        E, norms = self.tiled, np.einsum("tij,tij->ti", self.tiled, self.tiled)
        self.unit = 4.0 ** (np.frexp(norms.max())[1] // 2)  # keeps float32 in range, exactly
        self.tiles: _Array = np.ones((*norms.shape, E.shape[2] + 2), dtype)
        np.multiply(E, -2 / np.sqrt(self.unit), out=self.tiles[:, :, :-2], casting="same_kind")
        self.tiles[:, :, -2] = norms / self.unit
        self.rounding = (8 if dtype == np.float32 else 64) * float(np.finfo(dtype).eps)

    def distances(self, rows: _Array) -> tuple[_Array, _Array]:
        """Return D, with D[a, :n] in multiples of `unit`, and each row's rounding error."""
        A = self.tiles.reshape(-1, self.tiles.shape[2])[rows]
        A[:, :-2] *= -0.5
        A[:, -2], A[:, -1] = 1, A[:, -2].copy()
        D = np.empty((len(A), *self.tiles.shape[:2]), A.dtype)
        np.matmul(A, self.tiles.transpose(0, 2, 1), out=D.transpose(1, 0, 2))
        D = D.reshape(len(A), -1)
        D[np.arange(len(A)), rows] = 0
        return D, self.rounding * A[:, -1]

    def scan(self, anchors: _Array, visit: Callable[[slice, _Array, _Array], None]) -> None:
        """Call ``visit(block, D, noise)`` with the `distances` of each block of anchors."""
        n = len(self.E)
        size = min(2**22 // n, 256) if len(self.tiles) == 1 else 128 if n < 2**13 else 32
        blocks = _blocks(len(anchors), size)

        def work(block: slice) -> None:
            visit(block, *self.distances(anchors[block]))

        if self.n_jobs == 1 or len(anchors) * n < 2**22:  # too little to pay for threads
            for block in blocks:
                work(block)
        else:
            with ThreadPoolExecutor(self.n_jobs) as pool:
                list(pool.map(work, blocks))

    def neighbours(self, anchors: _Array, k: int) -> tuple[_Array, _Array]:
        """Find each anchor's k nearest rows in its class ([:, 0]) and outside it ([:, 1]).

        Returns the rows, -1 where there are too few, and their distances.
        """
        low, high = self.low[anchors], self.high[anchors]
        spans = np.column_stack([0 * low, low, high, np.full(len(low), len(self.E))])
        rows = np.full((len(anchors), 2, k), -1)
        distances = np.full(rows.shape, np.inf, self.tiles.dtype)
        copies = []

        def visit(block: slice, D: _Array, noise: _Array) -> None:
            copies.append(_keep_nearest(D, spans[block], noise, rows[block], distances[block]))

        self.scan(anchors, visit)
        if sum(copies) > 2 * len(anchors) and self.tiles.dtype == np.float32:
            self.pack(np.float64)  # far from the origin, float32 takes neighbours for copies
            return self.neighbours(anchors, k)
        return rows, distances.astype(float) * self.unit


class _Classes:
    """Rows grouped by class, to be sampled again and again."""

    def __init__(self, labels: _Array) -> None:
        self.order = np.argsort(labels, kind="stable")
        sizes = np.bincount(labels)
        self.sizes = sizes[sizes > 0]

    def sample(self, size: int, rng: np.random.Generator) -> _Array:
        """Draw about `size` rows, sorted by class.

        Classes get room in proportion, but a quarter of it is shared evenly, so a rare
        one stays. Tiny classes come in fours or not at all, so rows keep a partner.
        """
        sizes, n = self.sizes, len(self.order)
        if n <= size:
            return self.order
        sharers = np.where(sizes > 1, np.count_nonzero(sizes > 1), len(sizes))
        due = np.maximum(sizes * size / n, size / 4 / sharers)
        quota = np.minimum(sizes, np.maximum(due, 4)).astype(np.int64)
        quota *= rng.random(len(sizes)) * quota < due
        of = np.repeat(np.arange(len(sizes)), quota)  # the class of each draw
        nth = np.arange(len(of)) - (np.cumsum(quota) - quota)[of]
        low, high = (nth + [[0], [1]]) * sizes[of] // quota[of]  # one draw from each stretch
        return self.order[(np.cumsum(sizes) - sizes)[of] + rng.integers(low, high)]


def _with_partner(labels: _Array) -> _Array:
    """Return the rows that are not alone in their class."""
    return np.flatnonzero(np.bincount(labels)[labels] > 1)


def _pick_anchors(labels: _Array, rows: _Array, size: int, rng: np.random.Generator) -> _Array:
    """Draw about `size` of the ascending `rows`, sparing rare classes."""
    return rows[_Classes(labels[rows]).sample(size, rng)]


def _random_partners(
    rows: _Array, low: _Array, high: _Array, rng: np.random.Generator
) -> tuple[_Array, _Array]:
    """Draw for each row another of its class, which spans low:high, and one outside it."""
    start, size = low[rows], (high - low)[rows]
    similar = start + (rows - start + rng.integers(1, size)) % size
    return similar, (start + rng.integers(size, len(low))) % len(low)


def _distance_percentiles(E: _Array, levels: tuple[int, int], rng: np.random.Generator) -> _Array:
    """Return percentiles of the distances among the rows of E, or among 1,000 of them."""
    E = E[rng.permutation(len(E))[:1000]]
    E = E - E[0]
    norms = np.einsum("ij,ij->i", E, E)
    D = norms[:, None] + norms - 2 * E @ E.T
    return np.percentile(D[np.triu_indices(len(E), 1)].clip(0), levels)


class _Moments:
    """The columns' running mean and spread."""

    def __init__(self, d: int) -> None:
        self.count, self.mean, self.scatter = 0, np.zeros(d), np.zeros(d)

    def add(self, X: _Array) -> _Moments:
        """Take in dense rows, a block at a time so that X is never copied whole."""
        for block in _blocks(len(X), 2**16 // X.shape[1]):
            part = _floats(X[block])
            shifted = part - part[0]  # a constant column is now exactly zero
            offset = np.einsum("ij->j", shifted) / len(part)
            scatter = np.einsum("ij,ij->j", shifted, shifted) - len(part) * offset**2
            self.merge(len(part), part[0] + offset, scatter.clip(0))
        return self

    def merge(self, count: int, mean: _Array, scatter: _Array) -> None:
        gap, share = mean - self.mean, count / (self.count + count)
        self.scatter = self.scatter + scatter + gap**2 * self.count * share
        self.mean, self.count = self.mean + gap * share, self.count + count

    def scale(self, standardize: bool) -> _Array:
        """Return ones, or standard deviations; a constant column gets its own size, or 1."""
        spread, size = np.sqrt(self.scatter / self.count), np.abs(self.mean)
        scale = np.where(spread > 1e-13 * size, spread, size)
        return np.where(bool(standardize) & (scale > 1e-140), scale, 1.0)


def _blocks(n: int, size: int) -> list[slice]:
    return [slice(start, start + max(size, 1)) for start in range(0, n, max(size, 1))]


def _floats(X: Any) -> Any:
    """Return checked rows as C-ordered float64, which may be the caller's own array."""
    return X if sparse.issparse(X) else np.ascontiguousarray(X, dtype=float)


def _factor(M: Any, d: int) -> _Array:
    """Return `components` of a metric that must suit d columns."""
    _check_metric(M, "M", d, definite=False)
    return components(M)


def _cores() -> int:
    """Count the cores that this process may use, heeding the usual thread variables."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [os.environ.get(f"{name}_NUM_THREADS", "") for name in ("OMP", "NUMBA")]
    return max(1, min([cores or 1, *(int(limit) for limit in limits if limit.isdigit())]))


def _reporter(verbose: bool, callback: _Callback) -> Callable[[_Progress], bool]:
    """Return a function that reports a round, and tells whether the caller wants to stop."""
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function or None; got {callback!r}")
    began = time.perf_counter()

    def report(progress: _Progress) -> bool:
        if verbose:
            news = f"{progress._fields[2]} {progress[2]:.6g}, {time.perf_counter() - began:.2f} s"
            print(f"{__name__} round {progress.iteration}: {news}", file=sys.stderr)
        answer = None if callback is None else callback(progress)
        return isinstance(answer, bool | np.bool_) and bool(answer)

    return report


# ---- Neighbours under a compressed metric --------------------------------------------


class _Outside:
    """Distances outside U. Learning never changes them, so up to 64 MiB are remembered."""

    def __init__(self, X: Any, Z: _Array) -> None:
        self.X, self.Z, self.columns = X, Z, X.T.tocsr() if sparse.issparse(X) else X.T
        self.norms = _squared_norms(X)
        self.rest, self.unit = self.norms - _squared_norms(Z), self.norms.max() or 1.0
        self.known: dict[bytes, _Array] = {}

    def distances(self, rows: _Array) -> _Array:
        """Return those from `rows` to all, in multiples of `unit`."""
        if (key := rows.tobytes()) in self.known:
            return self.known[key]
        D = _dense(self.X[rows] @ self.columns)
        D -= self.Z[rows] @ self.Z.T
        D = (self.rest[rows, None] + self.rest - 2 * D) / self.unit
        D[1e-12 * self.norms[rows, None] / self.unit > D] = 0  # only rounding is left there
        D = D.astype(np.float32)
        if len(self.known) * D.size < 2**24:
            self.known[key] = D
        return D


class _CompressedSpace(_Space):
    """Distances under F inside U, plus c times the Euclidean distance outside it."""

    def __init__(
        self, outside: _Outside, root: _Array, c: float, labels: _Array, n_jobs: int | None
    ) -> None:
        super().__init__(outside.Z, root, labels, np.float32, n_jobs or 1)
        self.outside, self.weight = outside, np.float32(min(c * outside.unit / self.unit, 1e30))

    def distances(self, rows: _Array) -> tuple[_Array, _Array]:
        D, noise = super().distances(rows)
        D[:, : len(self.E)] += self.weight * self.outside.distances(rows)
        return D, noise


# ---- Input checks, the same in both modules ------------------------------------------


def _check_array(value: Any, name: str, ndim: int) -> _Array:
    """Return finite real numbers as an array, in their own dtype and uncopied if possible."""
    if sparse.issparse(value):
        raise TypeError(
            f"{name} is sparse, and must be dense here: pass {name}.toarray(), or for wide data "
            "use ldmlt.fit_compressed and ldmlt.transform(..., reduced=True)"
        )
    dtypes = list(value.dtypes) if hasattr(value, "columns") and hasattr(value, "iloc") else []
    if len(set(dtypes)) > 1 and all(dtype.kind in "biuf" for dtype in dtypes):
        value = value.to_numpy(float, na_value=np.nan)  # or a mixed DataFrame gives objects
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a {ndim}-D array of numbers: {error}") from None
    if array.ndim != ndim:
        hint = "; use reshape(1, -1) for one row, reshape(-1, 1) for one column"
        hint = hint if (ndim, array.ndim) == (2, 1) else ""
        raise ValueError(f"{name} must be {ndim}-D; got shape {array.shape}{hint}")
    if np.ma.is_masked(value) and isinstance(value, np.ma.MaskedArray):
        raise ValueError(f"{name}{np.argwhere(value.mask)[0].tolist()} is masked; fill or drop it")
    if array.dtype == object:
        array = _unbox(array, name)
    if array.dtype.kind not in "biuf":
        kind = {"c": "complex", "U": "text", "S": "text"}.get(array.dtype.kind, "other")
        seen = f"{kind} values ({array.dtype}) such as {array.ravel()[:3].tolist()}"
        raise TypeError(f"{name} must hold real numbers; got {seen}")
    if array.dtype.kind == "f" and array.size:
        for block in _blocks(len(array), 2**16 * len(array) // array.size):
            part = array[block]
            if not -1e140 < float(part.min()) <= float(part.max()) < 1e140:
                place = np.argwhere(~(np.abs(part.astype(float)) < 1e140))[0]
                place[0] += block.start
                raise _not_finite(name, place.tolist(), array[tuple(place)])
    return array


def _unbox(array: _Array, name: str) -> _Array:
    """Convert Python objects, as a table of mixed columns gives, to floats."""
    odd = {kind for kind in set(map(type, array.flat)) if not issubclass(kind, numbers.Real)}
    for place, item in np.ndenumerate(array) if odd - {np.bool_} else ():
        if _is_missing(item):
            raise _not_finite(name, list(place), item)
        if isinstance(item, str | bytes | complex) or not hasattr(item, "__float__"):
            seen = f"{name}{list(place)} is {item!r} ({type(item).__name__})"
            raise TypeError(f"{name} must hold real numbers, not text or other values; {seen}")
    return array.astype(float)


def _not_finite(name: str, place: list[int], value: Any) -> ValueError:
    where = f"row {place[0]}, column {place[1]}" if len(place) == 2 else f"row {place[0]}"
    return ValueError(
        f"{name} must be finite (no NaN, no infinity, below 1e140), "
        f"but {name}{place} is {value} ({where})"
    )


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
    if d > _MAX_COLUMNS:
        raise ValueError(
            f"{d:,} columns need {8 * d * d / 2**30:,.1f} GiB for each dense matrix, and the "
            f"limit is {_MAX_COLUMNS:,} columns: use ldmlt.fit_compressed"
        )


def _check_labels(y: Any, n: int, name: str = "y") -> _Array:
    """Return n labels, none of them missing."""
    labels = np.asarray(y)
    if labels.dtype.kind in "US" and not isinstance(y, np.ndarray):
        labels = np.asarray(y, dtype=object)  # or a NaN among strings would become "nan"
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.shape != (n,):
        raise ValueError(f"{name} must be 1-D with length {n}, one a row; got shape {labels.shape}")
    if labels.dtype.kind in "OT":
        missing = np.fromiter(map(_is_missing, labels), bool, n)
    else:
        missing = ~np.isfinite(labels) if labels.dtype.kind in "fcmM" else np.zeros(n, bool)
    if isinstance(y, np.ma.MaskedArray):
        missing |= np.ma.getmaskarray(y).ravel()
    for row in np.flatnonzero(missing)[:1]:
        raise ValueError(f"{name} has a missing label: {name}[{row}] is {labels[row]} (row {row})")
    return labels


def _encode(labels: _Array) -> _Array:
    """Number classes in order of appearance, so that their names cannot matter."""
    if labels.dtype == object:
        codes: dict[Any, int] = {}
        return np.array([codes.setdefault(label, len(codes)) for label in labels], np.int64)
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def _check_classes(y: Any, n: int) -> _Array:
    """Return class numbers for labels that a metric can be learned from."""
    labels = _check_labels(y, n)
    codes = _encode(labels)
    sizes = np.bincount(codes)
    if len(sizes) < 2:
        raise ValueError(f"y needs at least 2 classes; got one class, {labels[:1].tolist()[0]!r}")
    alone = np.count_nonzero(sizes == 1)
    if alone == n or (labels.dtype.kind == "f" and 2 * alone > n and (labels % 1).any()):
        raise ValueError(
            f"y must hold classes, but {alone} of {n} rows are each their own class, as with "
            f"a regression target or an id; it starts {labels[:3].tolist()}"
        )
    return codes


def _check_indices(value: Any, name: str, width: int, n: int) -> _Array:
    """Return (m, width) row numbers below n."""
    empty = isinstance(value, list | tuple) and not value
    rows = _check_array(np.empty((0, width)) if empty else value, name, 2)
    if rows.shape[1] != width or rows.dtype == bool:
        raise ValueError(f"{name} must be (m, {width}) row indices; got {rows.dtype} {rows.shape}")
    for place in np.argwhere((rows < 0) | (rows >= n) | (rows % 1 != 0))[:1]:
        seen = f"{name}{place.tolist()} is {rows[tuple(place)]}"
        raise ValueError(f"{name} must hold whole row indices from 0 to {n - 1}; {seen}")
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
    if np.abs(C - C.T).max() > 1e-6:
        i, j = np.argwhere(np.abs(C - C.T) > 1e-6)[0]
        fault = f"symmetric; [{i}, {j}] is {matrix[i, j]} and [{j}, {i}] is {matrix[j, i]}"
    elif definite and (lowest := np.linalg.eigvalsh(C)[0]) < -1e-6 * np.sqrt(d):
        fault = f"positive semidefinite; at a unit diagonal it has the eigenvalue {lowest:.3g}"
    else:
        return (C + C.T) / 2, root
    # A pseudo-inverse leaves rows of rounding noise, which the scaling has blown up.
    sizes = np.maximum(np.abs(matrix).max(axis=0), np.abs(matrix).max(axis=1))
    real = sizes > 1e-11 * sizes.max()
    if sizes[~real].any():
        return _check_metric(matrix * np.outer(real, real), name, d, definite)
    raise ValueError(f"{name} must be {fault}")


def _check_basis(basis: Any, name: str, d: int) -> _Array:
    """Return a copy of (d, l) orthonormal columns."""
    U = np.array(_check_array(basis, name, 2), dtype=float, order="C")
    if len(U) != d or not 1 <= U.shape[1] <= d:
        raise ValueError(f"{name} must have shape ({d}, l) with l from 1 to {d}; got {U.shape}")
    if (error := np.abs(U.T @ U - np.eye(U.shape[1])).max()) > 1e-5:
        raise ValueError(f"{name} must have orthonormal columns; U'U is {error:.3g} away from I")
    return U


def _check_number(value: Any, name: str, low: float = -np.inf, high: float = np.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not low < float(value) < high
    ):
        raise ValueError(
            f"{name} must be a number in the open range ({low}, {high}); got {value!r}"
        )
    return float(value)


def _check_count(value: Any, name: str, most: float = np.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= most:
        allowed = "of at least 1" if most == np.inf else f"from 1 to {most}"
        raise ValueError(f"{name} must be an integer {allowed}; got {value!r}")


def _check_choice(value: Any, name: str, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def _check_tol(tol: Any) -> None:
    if _check_number(tol, "tol") < 0:
        raise ValueError(f"tol must be at least 0; got {tol!r}")


def _check_jobs(n_jobs: Any) -> int | None:
    """Return a thread count, or None to choose one; -1 is every core, -2 all but one."""
    if n_jobs is None:
        return None
    if not isinstance(n_jobs, int | np.integer) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or an integer other than 0; got {n_jobs!r}")
    return int(n_jobs if n_jobs > 0 else max(_cores() + 1 + n_jobs, 1))


def _check_seed(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):  # as scikit-learn's users pass
        random_state = random_state.randint(2**31 - 1)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        allowed = "an integer of at least 0, a numpy.random.Generator or None"
        raise ValueError(f"random_state must be {allowed}; got {random_state!r}") from None


# ---- Input checks of this module alone -----------------------------------------------


class _Plan(NamedTuple):
    """A friendly function's checked options."""

    strategy: str
    alpha: float | None
    max_iter: int
    tol: float | None
    n_jobs: int | None
    rng: np.random.Generator


def _check_plan(
    strategy: str, alpha: Any, max_iter: int, tol: float | None, n_jobs: Any, random_state: _Seed
) -> _Plan:
    _check_choice(strategy, "strategy", ("nearest", "dynamic", "static", "random"))
    _check_count(max_iter, "max_iter")
    if tol is not None:
        _check_tol(tol)
    rate = None if alpha is None else _check_number(alpha, "alpha", 0, 1)
    return _Plan(strategy, rate, max_iter, tol, _check_jobs(n_jobs), _check_seed(random_state))


def _check_wide_rows(X: Any, least: int = 1) -> Any:
    """Return a dense table of samples, or a sparse one as a float CSR matrix of our own."""
    if hasattr(getattr(X, "sparse", None), "to_coo") and all(t.fill_value == 0 for t in X.dtypes):
        X = X.sparse.to_coo()  # a sparse DataFrame
    if not sparse.issparse(X):
        return _check_rows(X, least=least)
    if X.ndim != 2 or X.shape[0] < least or X.shape[1] == 0:
        raise ValueError(f"X must be 2-D and not empty; its shape is {X.shape}")
    if X.dtype.kind not in "biuf":
        raise TypeError(f"X must hold real numbers; got {X.dtype}")
    data = sparse.csr_matrix(X.astype(float), copy=True)
    data.sum_duplicates()
    for at in np.flatnonzero(~(np.abs(data.data) < 1e140))[:1]:
        row = int(np.searchsorted(data.indptr, at, side="right")) - 1
        raise _not_finite("X", [row, int(data.indices[at])], data.data[at])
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


def _check_chunks(
    chunks: Any, allow_sparse: bool, labelled: bool = True
) -> Iterator[tuple[Any, _Array]]:
    """Yield a stream's chunks as checked (X, y), passing over empty ones."""
    wanted = "(X, y) pairs" if labelled else "2-D blocks of rows"
    if not isinstance(chunks, Iterable) or getattr(chunks, "ndim", None) == 2:
        seen = f"got {type(chunks).__name__} (put a single chunk in a list)"
        raise TypeError(f"chunks must be an iterable of {wanted}; {seen}")
    width = None
    for number, chunk in enumerate(chunks):
        if labelled and not (isinstance(chunk, tuple | list) and len(chunk) == 2):
            raise TypeError(f"chunks must yield {wanted}; chunk {number} is {type(chunk).__name__}")
        try:
            X = chunk[0] if labelled else chunk
            X = _check_wide_rows(X, least=0) if allow_sparse else _check_rows(X, least=0)
            y = _check_labels(chunk[1], X.shape[0]) if labelled else np.empty(0)
            if not allow_sparse:
                _check_width(X.shape[1])
            if width not in (None, X.shape[1]):
                raise ValueError(f"X has {X.shape[1]} columns, and earlier chunks had {width}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"chunk {number}: {error}") from None
        if X.shape[0]:
            width = X.shape[1]
            yield X, y
    if width is None:
        raise ValueError("chunks is empty: it gave no rows (a generator can be read only once)")
