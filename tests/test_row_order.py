"""examples/did_it_help.py, on tables whose rows are in some order."""

import re

import numpy as np
import pytest
from scipy.signal import lfilter

from conftest import ROOT, hidden_classes

pd = pytest.importorskip("pandas")
pytest.importorskip("sklearn")
pytest.importorskip("matplotlib")

SHUFFLED = "shuffled rows"
STRETCHES = "whole stretches"
SEEDS = range(5)

each_kind = pytest.mark.parametrize("kind", ["classes", "number"])


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    module = __import__("did_it_help")
    monkeypatch.setattr("table_scores.REPEATS", 1)
    return module


@pytest.fixture
def alarms(script):
    def alarms(tables):
        """Count the tables that would be scored both ways."""
        tasks = [script.task_of(table, "y", None, None, (), ()) for table in tables]
        return sum(list(script.ways_of(task, None)) == [SHUFFLED, STRETCHES] for task in tasks)

    return alarms


def plain_scores(report):
    """Return the score of no learning under each way that was printed."""
    found = re.findall(r"^Holding out (.*):\n.*\nno learning +(\S+)", report, re.M)
    return {way: float(score) for way, score in found}


# ---- Tables, in which the label is "y"


def drift(rng, rows, columns):
    """Each row keeps most of the one before it."""
    return lfilter([1], [1, -0.9], rng.normal(size=(rows, columns)), axis=0)


def table_of(X, amounts, kind):
    return pd.DataFrame(X).assign(y=amounts if kind == "number" else amounts > 0)


def independent(rng, kind, rows=600):
    X = rng.normal(size=(rows, 3))
    return table_of(X, X[:, 0] + 0.7 * rng.normal(size=rows), kind)


def sorted_by_a_useful_column(rng, kind):
    return independent(rng, kind).sort_values(0)


def log(rng, kind):
    return table_of(drift(rng, 600, 8), drift(rng, 600, 1)[:, 0], kind)


def one_recording_a_class(rng, kind):
    amounts = np.repeat([-1, 1], 300) + 0.1 * rng.normal(size=600)
    return table_of(drift(rng, 600, 8), amounts, kind)


def one_class_in_order(rng, kind):
    table = one_recording_a_class(rng, kind)
    return pd.concat([table[:300], table[300:].sample(frac=1, random_state=0)])


def sensors_in_turn(rng, kind, sensors=4):
    times = 1200 // sensors
    X = drift(rng, times, 8 * sensors).reshape(-1, 8)
    return table_of(X, drift(rng, times, sensors).ravel(), kind)


def many_sensors_in_turn(rng, kind):
    return sensors_in_turn(rng, kind, sensors=30)


def awkward(rng, kind, rows):
    """Independent rows, with the columns that most easily seem to be in order."""
    table = independent(rng, kind, rows)
    table[1] = table[1].mask(rng.random(rows) < 0.3)
    table["town"] = [f"town {number}" for number in rng.integers(rows // 3, size=rows)]
    table["rare"] = rng.permutation(rows) < 3
    table["label squared"] = table["y"].astype(float) ** 2 + 0.5
    return table


# ---- Which tables are scored both ways


@each_kind
@pytest.mark.parametrize(
    "make",
    [
        sorted_by_a_useful_column,
        log,
        one_recording_a_class,
        one_class_in_order,
        sensors_in_turn,
        many_sensors_in_turn,
    ],
)
def test_an_order_is_noticed_until_the_rows_are_shuffled(alarms, make, kind):
    tables = [make(np.random.default_rng(seed), kind) for seed in SEEDS]
    assert alarms(tables) == len(tables)
    shuffled = [table.sample(frac=1, random_state=0) for table in tables]
    assert alarms(shuffled) <= 1
    assert alarms(table.sort_values("y") for table in shuffled) <= 1


@each_kind
@pytest.mark.parametrize("rows", [30, 150, 600])
def test_false_alarms_are_rare_in_shuffled_and_label_sorted_tables(alarms, kind, rows):
    tables = [awkward(np.random.default_rng(seed), kind, rows) for seed in SEEDS]
    assert alarms(tables) <= 1
    assert alarms(table.sort_values("y") for table in tables) <= 1


def test_many_columns_raise_no_more_false_alarms(alarms, rng):
    tables = [pd.DataFrame(rng.normal(size=(300, 400))) for _ in SEEDS]
    assert alarms(table.assign(y=np.arange(300) % 2) for table in tables) <= 1


# ---- The report


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (sorted_by_a_useful_column, "classes"),
        (one_recording_a_class, "classes"),
        (sensors_in_turn, "classes"),
        (log, "number"),
    ],
)
def test_both_ways_are_printed_and_the_stretches_are_returned(script, make, kind, rng, capsys):
    table = make(rng, kind)
    before = table.copy()
    scores, _ = script.did_it_help(table, "y", save="model.joblib")
    report = capsys.readouterr().out
    printed = plain_scores(report)
    assert printed[SHUFFLED] > printed[STRETCHES] + 5
    assert list(scores.columns) == ["score", "gain", "from", "to"]
    assert scores.loc["no learning", "score"] == pytest.approx(printed[STRETCHES], abs=0.06)
    assert "Believe the stretches if" in report and "Believe the shuffled rows if" in report
    assert f"scored best on {STRETCHES}" in report
    pd.testing.assert_frame_equal(table, before)


def test_a_real_gain_shows_both_ways(script, capsys):
    X, y = hidden_classes(n=240, d=6)
    script.did_it_help(pd.DataFrame(X).assign(y=y).sort_values(5), "y")
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert re.match(f"A learned metric helps .* on {SHUFFLED}, and .* on {STRETCHES}", verdict)


@pytest.mark.parametrize("gains", [(5, 0), (0, 5), (5, -5), (-5, 0), (0, -5)])
def test_a_gain_or_a_loss_that_shows_one_way_is_no_verdict(script, gains):
    gain = pd.Series(gains, index=[SHUFFLED, STRETCHES])
    rows = pd.DataFrame({"gain": gain, "from": gain - 1, "to": gain + 1})
    assert "do not show" in script.conclusion("a", rows, decisive=pd.Series(dtype=float))


def test_a_single_episode_of_a_class_is_found_in_stretches(script, rng):
    table = log(rng, "classes").assign(y=np.abs(np.arange(600) - 300) < 30)
    table["heat"] = rng.normal(size=600) + 8 * table["y"]
    scores, _ = script.did_it_help(table, "y")
    assert scores["score"].max() > 75


# ---- What the user says


@pytest.mark.parametrize(
    ("make", "order", "way"), [(independent, "time", STRETCHES), (log, "independent", SHUFFLED)]
)
def test_a_given_order_runs_one_way_whatever_the_rows_show(
    script, make, order, way, rng, monkeypatch, capsys
):
    make(rng, "number").to_csv("table.csv", index=False)
    arguments = ["table.csv", "y", "--order", order, "--save", "model.joblib"]
    monkeypatch.setattr("sys.argv", ["did_it_help.py", *arguments])
    script.main()
    report = capsys.readouterr().out
    assert list(plain_scores(report)) == [way]
    assert f"scored best on {way}" in report and "Believe" not in report


def test_a_group_settles_the_way(script, rng, capsys):
    script.did_it_help(log(rng, "number").assign(day=np.arange(600) // 60), "y", "day")
    assert list(plain_scores(capsys.readouterr().out)) == ["whole groups"]


def test_an_unknown_order_or_one_beside_a_group_is_refused(script, rng):
    table = log(rng, "number").assign(day=np.arange(600) // 60)
    with pytest.raises(ValueError, match="'time', 'independent'.*'random'"):
        script.did_it_help(table, "y", order="random")
    with pytest.raises(ValueError, match="a group or an order, not both"):
        script.did_it_help(table, "y", "day", order="time")
