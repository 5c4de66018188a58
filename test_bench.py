"""The benchmark harness, on small data. Nothing here judges a time."""

from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("sklearn")

import bench  # noqa: E402
import ldmlt  # noqa: E402
from benchmarks import data, measure, papers, speed  # noqa: E402
from conftest import hidden_classes  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    X, y = hidden_classes(n=240)
    rows = np.arange(240)
    np.savez(tmp_path / "mine.npz", X=X, y=y, split=rows >= 180, group=rows % 2)
    return tmp_path


def test_the_default_table_takes_a_folder(folder, capsys):
    bench.main(["--data", str(folder), "--sets", "mine"])
    cells = capsys.readouterr().out.splitlines()[-1].split("|")
    plain, _, *ours = (float(cell.split()[0]) for cell in cells[3:-1])
    assert cells[1].strip() == "mine" and max(ours) < plain / 2


def test_peers_reports_a_missing_peer_and_draws(folder, capsys):
    pytest.importorskip("matplotlib")
    (folder / "mine.npz").rename(folder / "letter.npz")
    options = ["--sets", "letter", "--metric-learn", str(folder / "none"), "--plot"]
    bench.main(["peers", "--data", str(folder), *options, str(folder / "plot.png")])
    assert "| metric-learn ITML | missing" in capsys.readouterr().out
    assert (folder / "plot.png").stat().st_size


def test_a_slow_or_broken_peer_is_reported_as_that():
    X, y = hidden_classes(n=3000)
    settings = measure.Settings(0.001, None, None)
    slow = measure.apart("scikit-learn NCA", [data.Fold(X, y, X, y)], settings)
    assert slow.failure == "over 0.001 s"
    broken = [data.Fold(X * np.nan, y, X, y)]
    assert measure.apart("scikit-learn NCA", broken, settings._replace(cap=60)).failure == "broken"


def test_download_fetches_only_what_is_lacking(folder, monkeypatch, capsys):
    asked = []

    def fetch_openml(*, data_id, as_frame):
        asked.append(data_id)
        if data_id == 40:
            raise OSError("no route")
        return SimpleNamespace(data=np.ones((4, 2), np.uint8), target=np.array(list("baba")))

    monkeypatch.setattr(data.datasets, "fetch_openml", fetch_openml)
    (folder / "mine.npz").rename(folder / "seeds.npz")
    names = ["iris", "seeds", "sonar", "mfeat"]
    assert len(list(data.Catalog(folder, False, None).each(names))) == 2 and not asked
    *_, mfeat = data.Catalog(folder, True, None).each(names)
    assert asked == [40, *data.OPENML["mfeat"]]
    assert mfeat.X.shape == (4, 12) and mfeat.X.dtype == float and list(mfeat.y) == [1, 0, 1, 0]
    assert "sonar: the download failed" in capsys.readouterr().err


def test_any_set_with_groups_gets_the_expression_study(folder, capsys):
    papers.tables_2_and_3(data.Catalog(folder, False, None))
    assert capsys.readouterr().out.count("Confusion in %: mine") == 3


def test_retrieval_scores_agree_with_scikit_learn(rng):
    from sklearn.metrics import average_precision_score

    E, y = rng.normal(size=(60, 2)), np.arange(60) % 3
    others = [np.arange(60) != i for i in range(60)]
    scores = [
        average_precision_score(y[rest] == y[i], -np.linalg.norm(E[rest] - E[i], axis=1))
        for i, rest in enumerate(others)
    ]
    assert papers.retrieval_scores(E, y)[0] == pytest.approx(100 * np.mean(scores))


def test_the_numpy_baseline_counts_the_same_disorder(rng):
    X, y = rng.integers(5, size=(300, 3)).astype(float), rng.integers(4, size=300)
    assert np.array_equal(speed.sorted_disorder(X, y), ldmlt.disorder(X, y))


@pytest.mark.parametrize(
    "arguments", [["--sets", "nothing"], ["--data", "nowhere"], ["--cap", "0"]]
)
def test_bad_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        bench.main(arguments)
