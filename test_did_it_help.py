"""examples/did_it_help.py, on tables as people hold them."""

from pathlib import Path

import numpy as np
import pytest

from conftest import hidden_classes

pd = pytest.importorskip("pandas")
pytest.importorskip("sklearn")
pytest.importorskip("matplotlib")


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parent / "examples")
    monkeypatch.chdir(tmp_path)
    module = __import__("did_it_help")
    monkeypatch.setattr(module, "REPEATS", 1)
    return module


@pytest.fixture
def run(script, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["did_it_help.py", *arguments])
        script.main()
        return capsys.readouterr()

    return run


@pytest.fixture
def table(rng):
    """Columns a and b hold the classes. There are gaps, and a category that means nothing."""
    X, y = hidden_classes(n=240, d=6)
    table = pd.DataFrame(X, columns=list("abcdef"))
    table["shop"] = rng.choice(list("ABCDEFGHIJ"), 240)
    table.loc[::20, ["c", "shop"]] = np.nan
    return table.assign(kind=np.array(["oak", "elm", "ash"])[y])


def test_with_no_arguments_it_reports_on_the_wines(run):
    out, err = run()
    assert "smml.fit" in out and "fold 5 of 5" in err and "metric helps" in out.splitlines()[-1]
    assert Path("did_it_help.png").stat().st_size


def test_it_finds_the_gain_and_the_columns_behind_it(script, table, capsys):
    before = table.copy()
    scores, importance = script.did_it_help(table, "kind")
    assert scores.loc["ldmlt.fit", "from"] > 20
    assert set(importance.index[:2]) == {"a", "b"} and importance["shop"] < 3
    assert capsys.readouterr().out.splitlines()[-1].startswith("A learned metric helps")
    pd.testing.assert_frame_equal(table, before)


def test_it_takes_a_number(script, table):
    table = table.drop(columns="kind").assign(price=table["b"] - table["a"])
    scores, _ = script.did_it_help(table, "price")
    assert scores.loc["ldmlt.fit_regression", "from"] > 20


def test_groups_stop_a_flattering_score(script, rng, capsys):
    subject = np.arange(200) // 5
    table = pd.DataFrame(5 * rng.normal(size=(40, 4))[subject] + rng.normal(size=(200, 4)))
    table["ill"] = subject % 2 == 0
    assert script.did_it_help(table, "ill")[0]["score"].min() > 80
    assert script.did_it_help(table.assign(who=subject), "ill", "who")[0]["score"].max() < 65
    assert "do not show" in capsys.readouterr().out.splitlines()[-1]


def test_the_interval_is_nadeau_and_bengios(script):
    scores = pd.DataFrame({script.NOTHING: 50.0, "a": [51.0, 52, 53, 54, 55]})
    row = script.gains(scores, 5).loc["a"]
    assert row["to"] - row["gain"] == pytest.approx(2.7764 * np.sqrt(2.5 * (1 / 5 + 1 / 4)), 1e-4)


def test_a_spreadsheets_csv_gives_the_same_report(run, table):
    table.to_csv("plain.csv", index=False)
    table.to_csv("saved.csv", index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    assert run("saved.csv", "kind").out == run("plain.csv", "kind").out


def test_bad_tables_get_a_message_that_names_the_cause(run, table):
    table.to_csv("plain.csv", index=False)
    table.to_csv("commas.csv", index=False, sep=";", decimal=",")
    table.assign(d=table["d"].astype(object).mask(table.index == 7, "?")).to_csv("stray.csv")
    for arguments, message in (
        (["plain.csv", "class"], "no column 'class'.*'shop', 'kind'"),
        (["plain.csv", "kind", "patient"], "no column 'patient'"),
        (["commas.csv", "kind"], "column 'a' looks like numbers"),
        (["stray.csv", "kind"], r"column 'd'.*row 9 holds '\?'"),
        (["absent.csv", "kind"], "absent.csv"),
    ):
        with pytest.raises(SystemExit, match=message):
            run(*arguments)
