"""The benchmark harness, on small data. Nothing here judges a time."""

import re
from functools import partial
from http.client import IncompleteRead
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

pytest.importorskip("sklearn")

import bench  # noqa: E402
from benchmarks import (
    big,
    compare,
    convex,
    data,
    measure,
    methods,
    papers,
    search,
    spoiled,
    traps,
    ways,
)  # noqa: E402
from conftest import hidden_classes, nn_error  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    X, y = hidden_classes(n=240)
    rows = np.arange(240)
    np.savez(tmp_path / "mine.npz", X=X, y=y, split=rows >= 180, group=rows % 2)
    return tmp_path


def test_the_default_table_takes_a_folder(folder, capsys):
    bench.main(["--data", str(folder), "--sets", "mine"])
    _, caption, *_, row, _, conclusion = capsys.readouterr().out.splitlines()
    cells = row.split("|")
    plain, _, *ours = (float(cell.split()[0]) for cell in cells[3:-1])
    assert cells[1].strip() == "mine" and max(ours) < plain / 2
    assert "in %" in caption and f"Euclidean {plain:.2f}%. From set to set" in conclusion


def test_peers_reports_a_missing_peer_and_draws(folder, capsys):
    pytest.importorskip("matplotlib")
    (folder / "mine.npz").rename(folder / "letter.npz")
    options = ["--sets", "letter", "--metric-learn", str(folder / "none"), "--plot"]
    bench.main(["peers", "--data", str(folder), *options, str(folder / "plot.png")])
    assert re.search(r"\| metric-learn ITML +\| missing", capsys.readouterr().out)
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


@pytest.mark.parametrize("problem", [IncompleteRead(b""), EOFError(), ValueError("md5 checksum")])
def test_a_download_that_is_cut_short_leaves_no_partial_file(
    problem, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path))
    (cache := tmp_path / "openml").mkdir()
    (cache / "earlier.gz").touch()

    def fetch_openml(*, data_id, as_frame):
        (cache / "partial.gz").touch()
        raise problem

    monkeypatch.setattr(data.datasets, "fetch_openml", fetch_openml)
    assert data.fetch("sonar") is None and "cut short" in capsys.readouterr().err
    assert [path.name for path in cache.iterdir()] == ["earlier.gz"]


def test_messy_scores_groups_label_sets_and_matching_pairs(tmp_path, capsys, rng):
    y, split = np.arange(400) % 4, np.arange(400) >= 300
    X = np.c_[np.eye(4)[y], np.zeros((400, 20))] + rng.normal(size=(400, 24)) * 0.25
    np.savez(tmp_path / "mice.npz", X=X, y=y, group=np.arange(400) // 20)
    np.savez(tmp_path / "scene.npz", X=X, y=np.c_[y % 2, y // 2], split=split)
    np.savez(tmp_path / "django.npz", X=X, y=y, split=split)
    bench.main(["messy", "--data", str(tmp_path), "--sets", "mice,scene,django"])
    rows = re.findall(r"\| (?:mice|scene|django) *\|(.*)\|", capsys.readouterr().out)
    assert len(rows) == 3
    for row in rows:
        nothing, ours, *_ = map(float, row.split("|"))
        assert ours < nothing


def test_judgements_scores_each_count_and_each_way_and_draws(tmp_path, capsys, rng):
    pytest.importorskip("matplotlib")
    y = np.arange(600) % 3
    X = rng.normal(size=(600, 20))
    X[:, 0] = y + 0.2 * X[:, 0]
    np.savez(tmp_path / "vehicle.npz", X=X, y=y)
    options = ["--metric-learn", str(tmp_path / "none"), "--plot", str(tmp_path / "plot.png")]
    bench.main(["judgements", "--data", str(tmp_path), "--sets", "vehicle", *options])
    out = capsys.readouterr().out

    def row(name):
        return np.array(re.search(rf"\| {name} *\|(.*)\|", out)[1].split("|"), float)

    for name in ("ldmlt.fit_triplets", "smml.fit_pairs"):
        assert row(name)[-1] < min(row(name)[0], row("No learning")[-1] / 2)
    for name in ways.WAYS.keys() - {"Kinds swapped"}:
        nothing, *ours = row(name)[:3]
        assert max(ours) < nothing
    nothing, *ours = row("Kinds swapped")[:3]
    assert max(ours) < nothing + 5
    assert (tmp_path / "plot.png").stat().st_size


def test_big_scores_each_size_and_draws(tmp_path, monkeypatch, capsys, rng):
    pytest.importorskip("matplotlib")
    for name, value in {"NCA_STEPS": (5, 20), "NCA_BATCH": 128, "SEEDS": 1, "CYCLES": (1,)}.items():
        monkeypatch.setattr(big, name, value)
    monkeypatch.setattr(big, "NAMES_TESTED", 200)
    X, y = hidden_classes(n=4500)
    np.savez(tmp_path / "flights.npz", X=X, y=y)
    places = np.repeat(rng.choice(list("abcdef"), (300, 8)), 2, axis=0)
    names = map("".join, np.c_[places, rng.choice(list("uvwxyz"), (600, 5))])
    text = np.frombuffer("\n".join(names).encode(), np.uint8)
    np.savez(tmp_path / "cities.npz", text=text, y=np.arange(600) // 2)
    bench.main(["big", "--data", str(tmp_path), "--plot", str(tmp_path / "plot.png")])
    out = capsys.readouterr().out

    def losses(method):
        return np.array(re.findall(rf"\| {method} *\|(.*?)\|(.*?)\|", out), float)

    assert losses("No learning").shape == losses("Minibatch NCA").shape == (3, 2)
    for method in ("ldmlt.fit", "smml.fit", "ldmlt.fit_stream"):
        assert np.all(losses(method) < losses("No learning") / 2)
    assert (tmp_path / "plot.png").stat().st_size


def test_matching_scores_records_and_queries_beside_cosine(tmp_path, monkeypatch, capsys, rng):
    monkeypatch.setattr("benchmarks.matching.DRAWS", 1)
    y = np.arange(1400) // 2
    X = rng.normal(size=(700, 20))[y] + np.repeat([0.2, 2], 10) * rng.normal(size=(1400, 20))
    rows = sparse.csr_array(X)
    stored = {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    is_document = np.arange(1400) % 2 == 0
    np.savez(tmp_path / "products.npz", y=y, embedded=X, is_document=is_document, **stored)
    bench.main(["matching", "--data", str(tmp_path)])
    out = capsys.readouterr().out
    losses = np.array(re.search(r"\| products *\|(.*)\|", out)[1].split("|"), float)
    assert np.all(losses[2:4] < losses[:2] / 2)
    rows = re.findall(r"\| (?:batch|mined|random) *\|(.*)\|", out)
    assert len(rows) == 4
    for cosine, *ours in (map(float, row.split("|")) for row in rows):
        assert max(ours) < cosine / 2


def test_the_solvers_race_to_one_objective():
    X, y = hidden_classes(n=150, d=6)
    cells = convex.race(X, y, 3, measure.Settings(60, None, None))
    objectives = [float(re.sub(r".*\(|[,)]", "", c)) for c in cells.values() if c != "missing"]
    assert len(objectives) >= 3 and max(objectives) < 1.1 * min(objectives)


def test_search_gives_a_peer_the_best_of_its_grid(folder, monkeypatch, capsys):
    grid = [lambda X, y, seed: np.eye(8)[2:], partial(methods.lda, shrinkage=0.001)]
    monkeypatch.setattr(search, "PEERS", {"LDA": grid, "Minibatch NCA": grid[:1]})
    (folder / "mine.npz").rename(folder / "vowel.npz")
    bench.main(["search", "--data", str(folder), "--sets", "vowel"])
    rows = re.findall(r"\| vowel *\|(.*)\|", capsys.readouterr().out)
    assert len(rows) == 2
    for row in rows:
        nothing, _, ranking, best, blind = map(float, row.split("|"))
        assert min(ranking, best) > max(nothing, blind) + 30


def test_any_set_with_groups_gets_the_expression_study(folder, capsys):
    np.savez(folder / "cities.npz", text=np.zeros(1, np.uint8), y=[0])  # records have no X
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
    assert measure.retrieval_scores(E, y)[0] == pytest.approx(100 * np.mean(scores))


def test_views_whose_labels_differ_are_not_joined(monkeypatch, capsys):
    def fetch_openml(*, data_id, as_frame):
        return SimpleNamespace(data=np.ones((2, 2)), target=list("ba" if data_id == 22 else "ab"))

    monkeypatch.setattr(data.datasets, "fetch_openml", fetch_openml)
    assert data.fetch("mfeat") is None
    assert "do not share their labels" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Minibatch NCA", "Shrinkage LDA"])
def test_a_practitioners_peer_learns(name):
    y = np.arange(300) % 3
    X = np.random.default_rng(0).normal(size=(300, 20))
    X[:, 0] = y + 0.2 * X[:, 0]
    L = methods.METHODS[name](X, y, 0)
    assert nn_error(X @ L.T, y) < 0.7 * nn_error(X, y)


def test_each_fault_spoils_what_it_says():
    X, y = hidden_classes()
    fold = data.Fold(X, y, X[:50], y[:50])
    wrong, junk = spoiled.with_wrong_labels(0.2, fold), spoiled.with_junk_columns(7, fold)
    assert np.sum(wrong.y != y) == 60 and wrong.y_test is fold.y_test
    assert junk.X.shape == (300, 15) and np.array_equal(junk.X_test[:, :8], X[:50])
    copies = spoiled.with_near_copies(fold)
    assert 0 < np.abs(copies.X[200:400] - X[:200]).max() < 0.1


def test_messy_spoils_scikit_learns_own_sets_and_draws(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(compare, "COLUMNS", [compare.NOTHING, "ldmlt.fit", "Shrinkage LDA"])
    bench.main(["messy", "--sets", "wine,diabetes", "--plot", str(tmp_path / "plot.png")])
    out = capsys.readouterr().out
    nothing, ours, _ = map(float, re.search(r"150 junk columns *\|(.*)\|", out)[1].split("|"))
    assert ours < nothing and "| diabetes" in out
    assert (tmp_path / "plot.png").stat().st_size


def test_messy_scores_the_traps_and_the_recipes(tmp_path, monkeypatch, capsys, rng):
    monkeypatch.setattr(traps, "DRAWS", 1)
    y = np.arange(2400) % 24
    X = rng.normal(size=(24, 20))[y] + rng.normal(size=(2400, 20)) * np.repeat([0.3, 3], 10)
    np.savez(tmp_path / "glyphs.npz", X=X, y=y, group=y // 6)
    np.savez(tmp_path / "letter.npz", X=X, y=y)
    bench.main(["messy", "--data", str(tmp_path), "--sets", "glyphs,letter,made_up"])
    out = capsys.readouterr().out

    def row(name):
        return np.array(re.search(rf"\| {name}[^|]*\|(.*)\|", out)[1].split("|"), float)

    assert row("Spectra")[1:].max() < row("Spectra")[0] / 2
    for name in ("Half of the labels", "Ten pictures", "Ten known cases", "A thousand classes"):
        assert row(name)[1:].max() < row(name)[0] + 10 < 70
    cosine, _, of_unit_length, *_ = row("glyphs")
    _, random_matches, _, near_matches, _ = row("letter")
    assert of_unit_length < cosine and near_matches > 3 * random_matches


def test_messy_scores_embeddings_and_text(tmp_path, monkeypatch, capsys, rng):
    monkeypatch.setattr(compare, "COLUMNS", [compare.NOTHING, "ldmlt.fit"])
    y = np.arange(600) % 6
    words = rng.integers(400, size=(600, 8))
    text = [f"topic{c} " + " ".join(f"w{w}" for w in row) for c, row in zip(y, words, strict=True)]
    X = rng.normal(size=(600, 10)) + 2 * np.eye(10)[y]
    np.savez(tmp_path / "banking77.npz", X=X, y=y, split=np.arange(600) >= 480, text=text)
    bench.main(["messy", "--data", str(tmp_path), "--sets", "banking77"])
    out = capsys.readouterr().out
    cosine, learned = (
        float(re.search(rf"{row} *\|(.*)\|", out)[1]) for row in ("cosine", "30, distances")
    )
    assert learned < cosine and "unseen classes" in out


@pytest.mark.parametrize(
    "arguments", [["--sets", "nothing"], ["--data", "nowhere"], ["--cap", "0"]]
)
def test_bad_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        bench.main(arguments)
