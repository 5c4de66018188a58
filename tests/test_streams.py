"""`ldmlt.fit_stream`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import ldmlt
from conftest import (
    chunked,
    hidden_classes,
    log_det_divergence,
    nn_error,
    peak_bytes,
)


@pytest.mark.parametrize("size", [1, 100, 9000])
@pytest.mark.parametrize("by_class", [False, True])
def test_a_stream_learns_in_any_order_and_chunk_size(size, by_class):
    X, y = hidden_classes(n=9000 if size > 100 else 1500)
    X = X * 10.0 ** np.arange(-4, 4)
    order = np.argsort(y) if by_class else np.arange(len(y))
    M = ldmlt.fit_stream(chunked(X[order], y[order].astype(str), size))
    X, y = X[:600], y[:600]
    assert nn_error(X, y, M) < nn_error(X / X.std(axis=0), y) / 2


def test_a_streams_scale_comes_from_all_of_it(rng):
    X, y = rng.normal(size=(20_000, 4)), np.arange(20_000) % 2
    X[:15_000, 1] *= 5
    X[19_000:19_300, 2] = -9999
    X[:, 3] = np.arange(20_000) == 7
    weights = ldmlt.fit_stream(chunked(X, y, 1000), strength=0).diagonal()
    assert_allclose(weights[1:3] / weights[0], [1 / X[:, 1].var(), 1], rtol=0.2)
    assert 0.5 < weights[3] / weights[0] < 3


def test_a_flag_that_the_pool_has_lost_keeps_its_weight(rng):
    X = np.c_[rng.normal(size=200_000), np.eye(200_000, 10)]
    weights = ldmlt.fit_stream(chunked(X, np.arange(200_000) % 2, 4000), strength=0).diagonal()
    assert weights.min() > weights.max() / 3


def test_a_rare_class_gets_an_even_share_of_the_pool(rng):
    """The rare rows spread more in column 1, so its scale tells what share of the pool they are."""
    y = np.arange(500_000) % 20 == 0
    X = rng.normal(size=(500_000, 2))
    X[:, 1] *= np.where(y, 3, 1)
    weights = ldmlt.fit_stream(chunked(X, y, 4000), strength=0).diagonal()
    assert weights[0] / weights[1] > 3  # 1.4 with a twentieth, and 4 with all 25,000 of 65,536


def test_a_long_stream_lets_no_rare_flag_take_all_the_weight(rng):
    flags, numbers = rng.random((40_000, 10)) < 0.001, rng.normal(size=(40_000, 2))
    y = (numbers[:, 0] > 0) ^ flags.any(axis=1)
    weights = ldmlt.fit_stream(chunked(np.c_[numbers, flags], y, 1000)).diagonal()
    assert weights[2:].min() > 1e-3 * weights.max() and weights[0] > 1e-4 * weights.max()


def test_a_stream_may_reuse_its_buffer():
    X, y = hidden_classes()

    def reused():
        rows, labels = np.empty((5, X.shape[1])), np.empty(5, int)
        for rows[:], labels[:] in chunked(X, y, 5):
            yield rows, labels

    assert_array_equal(ldmlt.fit_stream(reused()), ldmlt.fit_stream(chunked(X, y, 5)))


def test_a_stream_resumes_from_init():
    X, y = hidden_classes(n=1000)
    M = ldmlt.fit(X, y)
    resumed = ldmlt.fit_stream([(X[:20], y[:20])], init=M)
    assert 0 < log_det_divergence(resumed, M) < 0.05 * log_det_divergence(np.eye(8), M)


def test_a_sparse_stream_learns_the_compressed_form():
    X, y = hidden_classes(n=2000)
    basis = ldmlt.incremental_svd([X], 8)
    metric = ldmlt.fit_stream(chunked(sparse.csr_matrix(X), y, 200), basis=basis)
    assert nn_error(X, y, metric) < nn_error(X, y) / 2
    assert isinstance(ldmlt.fit_stream(chunked(X, y, 500), init=metric), ldmlt.CompressedMetric)


def test_a_long_stream_with_ever_new_classes_keeps_its_size_and_health(monkeypatch, rng):
    monkeypatch.setattr(ldmlt, "_BATCH_CELLS", 2**14)  # so that both runs reach this bound

    def chunks(count):
        for at in range(count):
            y = np.arange(4096) // 4
            X = rng.normal(size=(4096, 3)) * [0.01, 1, 0]
            X[:, 0] += rng.normal(size=1024)[y]
            yield X, y + 1024 * at

    ldmlt.fit_stream(chunks(1))  # compiles every kernel that the runs below need
    found = []
    short, long = (
        peak_bytes(lambda n=n: found.append(ldmlt.fit_stream(chunks(n)))) for n in (30, 90)
    )
    assert long < 1.2 * short
    assert found[1][0, 0] > 100 * found[1][1, 1] > 1e-6


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([], "empty"),
        ([(np.eye(3), [0, 0, 0])] * 2, "one class"),
        ([(np.eye(3), [0, 1, 2]), (np.eye(3), [3, 4, 5])], "own class"),
        ([(np.eye(3), [0, 0, 1]), (np.eye(2), [0, 1])], "chunk 1.*2 columns"),
        ([(np.eye(3), [0, 0, 1]), (np.eye(3), [0, None, 1])], r"chunk 1.*y\[1\]"),
        ([(np.eye(40), np.arange(40).clip(1) / 7)], "regression"),
        ([np.eye(3)], r"\(X, y\)"),
    ],
)
def test_bad_streams(chunks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ldmlt.fit_stream(iter(chunks))


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_column_may_begin_to_vary_late(unit, resumed, rng):
    X, y = hidden_classes(n=4000)
    X = np.c_[X, unit * rng.normal(size=(4000, 2))]
    X[:3600, -2:] = 0
    init = ldmlt.fit(X[:500], y[:500]) if resumed else None
    M = ldmlt.fit_stream(chunked(X, y, 250), init=init)
    X, y = X[3600:], y[3600:]
    assert nn_error(X, y, M) < nn_error(X / X.std(axis=0), y) / 2


@pytest.mark.parametrize("names", [list("hgfedcba"), list("abcdefgz")], ids=["order", "name"])
def test_columns_may_not_change_between_chunks(names):
    pd = pytest.importorskip("pandas")
    X, y = hidden_classes()
    tables = [X, pd.DataFrame(X, columns=list("abcdefgh")), X, pd.DataFrame(X, columns=names)]
    for call in (
        lambda: ldmlt.fit_stream((table, y) for table in tables),
        lambda: ldmlt.fit_stream(((table, y) for table in tables), basis=np.eye(8)),
        lambda: ldmlt.incremental_svd(tables, 2),
    ):
        with pytest.raises(ValueError, match="chunk 3.*'h'"):
            call()


@pytest.mark.parametrize("kind", [int, float])
def test_labels_that_turn_into_text_get_one_warning(kind):
    X, y = hidden_classes()
    with pytest.warns(UserWarning, match=r"\(str\)") as caught:
        ldmlt.fit_stream([(X, y.astype(kind)), *[(X, y.astype(str))] * 3])
    assert [warning.filename for warning in caught] == [__file__]
