"""examples/did_it_help.py, on tables as people hold them."""

import io
import os
import re
import shutil
import subprocess
import sys
import time
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pytest

import ldmlt
from conftest import hidden_classes

pd = pytest.importorskip("pandas")
joblib = pytest.importorskip("joblib")
neighbors = pytest.importorskip("sklearn.neighbors")
sklearn = pytest.importorskip("sklearn")
matplotlib = pytest.importorskip("matplotlib")

ROOT = Path(ldmlt.__file__).parent
COPIED = [  # the files that the manual says to copy
    *ROOT.glob("examples/table_*.py"),
    ROOT / "examples" / "did_it_help.py",
    ROOT / "examples" / "read_table.py",
    ROOT / "ldmlt.py",
    ROOT / "smml.py",
]

# NumPy 1.24.0 warns when `to_csv` writes a gap.
pytestmark = pytest.mark.filterwarnings(
    "ignore:invalid value encountered in cast:RuntimeWarning:pandas.core.internals.blocks"
)


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    module = __import__("did_it_help")
    monkeypatch.setattr("table_scores.REPEATS", 1)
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


@pytest.fixture
def noise(rng):
    """Nothing to learn, sorted by class."""
    table = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"])
    return table.assign(kind=np.repeat(["elm", "oak"], 100))


def printed_score(report, name):
    return float(re.search(rf"^{name} +(\S+)", report, re.M)[1])


# ---- The verdict


def test_with_no_arguments_it_reports_on_the_wines(run):
    out, err = run()
    assert "smml.fit" in out and "trying smml" in err and "metric helps" in out.splitlines()[-1]
    assert Path("did_it_help.png").stat().st_size


def test_it_finds_the_gain_and_the_columns_behind_it(script, table, capsys):
    before = table.copy()
    scores, importance = script.did_it_help(table, "kind")
    assert list(scores.index) == ["no learning", "ldmlt.fit", "smml.fit"]
    assert list(scores.columns) == ["score", "gain", "from", "to"]
    assert scores.loc["ldmlt.fit", "from"] > 20
    assert set(importance.index[:2]) == {"a", "b"} and importance["shop"] < 10
    report = capsys.readouterr().out
    assert report.splitlines()[-1].startswith("A learned metric helps")
    assert "nearly decides" not in report and "boosting leads" not in report
    pd.testing.assert_frame_equal(table, before)


def test_a_text_column_is_shuffled_whole_also_beside_pooled_categories(script, noise, rng):
    town = [f"town {number}" for number in rng.integers(60, size=200)]
    table = noise.assign(town=town, wood=noise["kind"], zone=rng.choice(["N", "S"], 200))
    _, importance = script.did_it_help(table, "kind")
    assert importance["wood"] > 35 and importance.drop("wood").max() < 10


def test_it_takes_a_number_among_which_none_is_a_gap(script, table, capsys):
    price = (table["b"] - table["a"]).astype(object)
    price[7] = "None"
    scores, _ = script.did_it_help(table.drop(columns="kind").assign(price=price), "price")
    assert scores.loc["ldmlt.fit_regression", "from"] > 20
    assert "Left out 1 of the rows, first row 7," in capsys.readouterr().out


def test_groups_stop_a_flattering_score(script, rng):
    subject = rng.permutation(400) // 4
    table = pd.DataFrame(20 * rng.normal(size=(100, 4))[subject] + rng.normal(size=(400, 4)))
    table["ill"] = subject % 2 == 0
    assert script.did_it_help(table, "ill")[0].loc["no learning", "score"] > 80
    assert script.did_it_help(table.assign(who=subject), "ill", "who")[0]["score"].max() < 70


def test_every_metric_is_fitted_with_its_rows_groups(script, noise, monkeypatch):
    calls = []

    def learn(Z, y, groups=None):
        calls.append((Z[:, 0], groups))
        return np.eye(1)

    monkeypatch.setattr(ldmlt, "fit", learn)
    monkeypatch.setitem(script.table_scores.LEARNERS, "classes", ["ldmlt.fit", "no learning"])
    subject = np.arange(200) % 25
    table = pd.DataFrame({"mass": subject + 0.5, "who": subject, "kind": noise["kind"]})
    script.did_it_help(table, "kind", "who", save="model.joblib")
    assert len(calls) == 6  # five folds, and the saved model
    for mass, groups in calls:
        assert groups is not None
        assert np.array_equal(pd.factorize(groups)[0], pd.factorize(mass)[0])


def test_every_fold_of_groups_holds_the_rare_class(script, rng, monkeypatch, capsys):
    monkeypatch.setattr("table_scores.REPEATS", 2)
    subject = np.arange(160) // 4
    is_ill = np.isin(subject, [3, 8, 13, 21, 36])
    table = pd.DataFrame({"a": rng.normal(size=160), "who": subject, "ill": is_ill})
    script.did_it_help(table, "ill", "who")
    assert printed_score(capsys.readouterr().out, "always the commonest class") == 50


def test_the_interval_is_nadeau_and_bengios(script):
    scores = pd.DataFrame({script.NOTHING: 50.0, "a": [51.0, 52, 53, 54, 55]})
    row = script.table_scores.gains(scores, 5).loc["a"]
    assert row["to"] - row["gain"] == pytest.approx(2.7764 * np.sqrt(2.5 * (1 / 5 + 1 / 4)), 1e-4)


@pytest.mark.parametrize(
    ("low", "high", "words"), [(1, 3, "helps here"), (-1, 3, "do not show"), (-3, -1, "does harm")]
)
def test_the_verdict_follows_the_whole_interval(script, low, high, words):
    rows = pd.DataFrame([{"gain": (low + high) / 2, "from": low, "to": high}])
    assert words in script.conclusion("a", rows, decisive=pd.Series(dtype=float))


def test_row_numbers_and_names_do_not_give_the_label_away(run, noise):
    noise["subject"] = np.arange(200) // 4
    noise["newest first"] = np.arange(200)[::-1]
    noise["name"] = [f"tree {number}" for number in range(200)]
    noise.to_csv("sorted.csv")
    out = run("sorted.csv", "kind").out
    for name in ("Unnamed: 0", "subject", "newest first", "name"):
        assert re.search(f"Left out '{name}'.*--keep", out)
    assert printed_score(out, "ldmlt.fit") < 70


def test_saved_row_numbers_are_left_out_in_any_order(run, noise):
    noise.sample(frac=1, random_state=0).to_csv("shuffled.csv")
    assert "Left out 'Unnamed: 0'" in run("shuffled.csv", "kind").out


def test_unsorted_serial_numbers_are_left_out_and_amounts_are_not(script, noise, rng, capsys):
    table = noise.assign(
        account=10**7 + rng.choice(9 * 10**7, 200, replace=False),
        padded=rng.choice(10**8, 200, replace=False),  # some have lost a zero in front
        ticket=rng.permutation(200),
        income=10**4 + rng.choice(2 * 10**5, 200, replace=False),
        branch=rng.choice(10**7 + rng.choice(10**7, 40), 200),
    )
    _, importance = script.did_it_help(table, "kind")
    named = re.findall("Left out '(.*)': .*account numbers.*--keep", capsys.readouterr().out)
    assert named == ["account", "padded", "ticket"]
    assert set(importance.index) == {"a", "b", "income", "branch"}


def test_long_prices_are_kept_and_said_to_be_like_account_numbers(script, noise, rng, capsys):
    price = 3_000_000 + 400_000 * (noise["kind"] == "oak") + rng.normal(0, 100_000, 200).round()
    scores, _ = script.did_it_help(noise.assign(price=price), "kind")
    assert scores["score"].min() > 85
    assert re.search("Kept 'price'.*account numbers.*--drop", capsys.readouterr().out)


def test_a_kept_column_that_decides_alone_is_named_and_can_be_dropped(run, noise):
    noise.assign(id=np.arange(200), leaf=noise["kind"] + " leaf").to_csv("leaks.csv", index=False)
    out = run("leaks.csv", "kind", "--keep", "id").out
    assert set(re.findall("'(.*)' alone nearly decides", out)) == {"id", "leaf"}
    assert "holds only if 'leaf' is fair to use" in out.splitlines()[-1]
    out = run("leaks.csv", "kind", "--drop", "leaf", "a").out
    assert "nearly" not in out and printed_score(out, "ldmlt.fit") < 70


def test_a_file_that_follows_drop_is_not_taken_for_a_column(run, capsys):
    with pytest.raises(SystemExit):
        run("--drop", "leaf", "leaks.csv", "kind")
    assert "before --drop" in capsys.readouterr().err


def test_sorted_measurements_and_years_are_features(script, noise):
    table = noise.assign(a=np.sort(noise["a"]), year=2000 + np.arange(200) // 40)
    assert set(script.did_it_help(table, "kind")[1].index) == {"a", "b", "year"}


def test_a_rare_class_counts_as_much_as_a_common_one(script, noise, capsys):
    script.did_it_help(noise.assign(kind=np.arange(200) % 10 == 0), "kind")
    out = capsys.readouterr().out
    assert "Always guessing 'False' is right in 90.0%" in out
    assert printed_score(out, "always the commonest class") == 50
    assert printed_score(out, "no learning") < 70


def test_a_rare_class_is_found_by_the_peers_and_by_the_saved_vote(script, rng, capsys):
    is_ill = np.arange(4000) % 20 == 0
    table = pd.DataFrame({"a": rng.normal(size=4000) + 1.3 * is_ill, "ill": is_ill})
    scores, _ = script.did_it_help(table[:2000], "ill", save="model.joblib")
    assert scores["score"].min() > 58
    assert printed_score(capsys.readouterr().out, "gradient boosting") > 56

    model = joblib.load("model.joblib")
    new = table[2000:]
    predicted = model.predict(new)
    assert predicted[new["ill"]].mean() > 0.35 and predicted[~new["ill"]].mean() < 0.3
    _, nearest = model[-1].kneighbors(model[:-1].transform(new))
    ill_neighbours = model.known_rows_["ill"].to_numpy()[nearest].sum(axis=1)
    chance = 19 * ill_neighbours / (19 * ill_neighbours + 5 - ill_neighbours)
    assert model.classes_.tolist() == [False, True]
    assert np.allclose(model.predict_proba(new)[:, 1], chance)
    assert np.array_equal(predicted, chance > 0.5)


def test_a_column_that_singles_out_a_rare_class_is_named(script, noise, capsys):
    rows = np.arange(200)
    script.did_it_help(noise.assign(kind=rows % 30 == 0, seen=rows % 30 < 3), "kind")
    assert "'seen' alone nearly decides" in capsys.readouterr().out


def test_it_says_when_boosting_leads(script, rng, capsys):
    table = pd.DataFrame(rng.normal(size=(300, 3)))
    table["kind"] = table[0] > 0
    table.loc[::10, 0] *= 1e6  # outliers squeeze the other rows' z-scores, but do not trouble trees
    scores, _ = script.did_it_help(table, "kind")
    out = capsys.readouterr().out
    assert printed_score(out, "gradient boosting") > scores["score"].max() + 10
    assert "Gradient boosting leads" in out


@pytest.mark.parametrize("linear", ["logistic regression", "ridge regression"])
def test_it_says_when_a_linear_model_leads(script, rng, capsys, linear):
    table = pd.DataFrame(rng.normal(size=(150, 20)))
    total = table.sum(axis="columns")
    label = total > 0 if linear == "logistic regression" else total
    scores, _ = script.did_it_help(table.assign(label=label), "label")
    out = capsys.readouterr().out
    lead = float(re.search(rf"{linear.capitalize()} leads the best .* by (\S+)", out)[1])
    assert lead == pytest.approx(printed_score(out, linear) - scores["score"].max(), abs=0.11)
    assert "boosting leads" not in out


def test_names_move_neither_the_scores_nor_the_predictions(script, rng):
    table = pd.DataFrame(rng.normal(size=(160, 3)), columns=list("xyz"))
    table["shop"] = rng.choice(list("abcd"), 160)
    table["kind"] = rng.permutation(list("abcd") * 40)  # of one size, so that votes are often tied
    backwards = dict(zip("abcdxyz", "dcbazyx", strict=True))
    renamed = table.replace(backwards).rename(columns=backwards)
    scores, _ = script.did_it_help(table, "kind", save="first.joblib")
    other_scores, _ = script.did_it_help(renamed, "kind", save="second.joblib")
    pd.testing.assert_frame_equal(other_scores, scores)
    predicted = pd.Series(joblib.load("first.joblib").predict(table)).map(backwards)
    assert joblib.load("second.joblib").predict(renamed).tolist() == predicted.tolist()


@pytest.mark.parametrize("sizes", [[5] * 32, [10] * 4 + [1] * 60], ids=["even", "mostly single"])
def test_many_classes_raise_no_warning(script, rng, capsys, sizes):
    kind = np.repeat(np.arange(len(sizes)), sizes)
    table = pd.DataFrame(rng.normal(size=(len(kind), 2))).assign(kind=kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        script.did_it_help(table, "kind", kind="classes", save="model.joblib")
        joblib.load("model.joblib").predict(table)
    assert [str(one.message) for one in caught if one.category is UserWarning] == []
    assert "Did not try gradient boosting" in capsys.readouterr().out


def test_dates_and_free_text_are_named_and_left_out(script, noise, rng, capsys):
    days = pd.Series(pd.to_datetime(rng.integers(19000, 19010, 200), unit="D"))
    dates = {"parsed": days, "span": days - days.min()}
    for form in ("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y %H:%M", "%d %b %Y", "%B %d, %Y"):
        dates[form] = days.dt.strftime(form)
    remark = [f"the customer rang us about order {number % 50}" for number in range(200)]
    street = [f"street {number % 150}" for number in range(200)]
    _, importance = script.did_it_help(noise.assign(**dates, remark=remark, street=street), "kind")
    out = capsys.readouterr().out
    assert set(importance.index) == {"a", "b"}
    assert set(re.findall("'(.*)': dates and times are not understood. Turn", out)) == set(dates)
    assert re.findall("'(.*)': .*free text.*not understood. Turn", out) == ["remark", "street"]


def test_a_long_table_is_scored_on_a_bounded_sample_of_every_class(
    script, rng, monkeypatch, capsys
):
    monkeypatch.setattr("table_scores.SCORED_ROWS", 40)
    monkeypatch.setattr("table_scores.SHUFFLED_ROWS", 20)
    sizes = []
    predict = neighbors.KNeighborsClassifier.predict_proba

    def counted(self, X):
        sizes.append(len(X))
        return predict(self, X)

    monkeypatch.setattr(neighbors.KNeighborsClassifier, "predict_proba", counted)
    table = pd.DataFrame(rng.normal(size=(1500, 2))).assign(kind=np.arange(1500) % 100 == 0)
    script.did_it_help(table, "kind")
    assert max(sizes) <= 40 and sizes[-1] <= 20
    assert printed_score(capsys.readouterr().out, "always the commonest class") == 50


# ---- Tables as people hold them


def test_untidy_tables_give_the_same_report(run, table):
    table["shop"] = table["shop"].replace("A", "É")
    table.to_csv("plain.csv", index=False)
    table.to_csv("saved.csv", index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    table.to_csv("europe.csv", index=False, sep=";", decimal=",")
    untidy = table.iloc[:, ::-1].assign(source="survey")
    untidy.loc[::2, ["shop", "kind"]] += " "
    untidy.loc[::3, "shop"] = untidy["shop"].replace("É", unicodedata.normalize("NFD", "É"))
    untidy = untidy.rename(columns={"kind": "Kind", "a": "a "})
    untidy.to_csv("untidy.csv", index=False, sep="x", encoding="utf-16")
    expected = run("plain.csv", "kind").out
    assert run("saved.csv", "kind").out == expected
    assert run("europe.csv", "kind").out == expected
    assert run("untidy.csv", "--sep", "x", "kind", "--encoding", "utf-16").out == expected


@pytest.mark.parametrize("sep", [",", ";"])
def test_commas_between_thousands_are_read_beside_decimal_points(run, table, sep):
    table["d"] = (1000 + 400 * table["d"]).round(1)
    table.to_csv("plain.csv", index=False)
    table.assign(d=table["d"].map("{:,g}".format)).to_csv("commas.csv", index=False, sep=sep)
    assert run("commas.csv", "kind").out == run("plain.csv", "kind").out


def test_a_table_of_another_library_is_refused_with_advice(script, model_of):
    class Other:
        def rename(self, mapping): ...

    for call in (lambda table: script.did_it_help(table, "a"), model_of(["F", "M"]).predict):
        with pytest.raises(TypeError, match="pass a pandas DataFrame"):
            call(Other())


def test_other_dtypes_give_the_same_scores(script, table):
    other = table.astype({"a": str, "c": "Float64", "shop": "category", "kind": "category"})
    other.index = np.arange(240) // 2
    expected = script.did_it_help(table, "kind")[0].loc["no learning", "score"]
    assert script.did_it_help(other, "kind")[0].loc["no learning", "score"] == expected


def test_pyarrows_strings_give_the_same_scores(script, table):
    pytest.importorskip("pyarrow")
    arrow = table.astype({"shop": "string[pyarrow]", "kind": "string[pyarrow]"})
    expected, _ = script.did_it_help(table, "kind")
    scores, _ = script.did_it_help(arrow, "kind", save="model.joblib")
    pd.testing.assert_frame_equal(scores, expected)
    assert joblib.load("model.joblib").score(arrow, table["kind"]) > 0.8


def test_spellings_that_differ_in_case_and_tiny_classes_get_a_warning(script, noise, capsys):
    noise["wing"] = ["Present", "present", "Absent", "Present "] * 50
    noise.loc[199, "kind"] = "Total"
    script.did_it_help(noise, "kind")
    err = capsys.readouterr().err
    assert "'wing', the spellings [['Present', 'present']]" in err and "['Total']" in err


@pytest.mark.parametrize("classes", [("None", "Mild", "Severe"), (0.5, 1, 1.5)])
def test_any_value_can_name_a_class(run, table, classes):
    table.assign(kind=classes * 80).to_csv("table.csv", index=False)
    out = run("table.csv", "kind").out
    assert "240 rows; 'kind' is read as 3 classes" in out and printed_score(out, "ldmlt.fit") > 80


@pytest.mark.parametrize(
    ("written", "predicted"),
    [
        (["250.1", "250.10", "401.90"], ["250.1", "250.10", "401.90"]),
        (["007", "7", "12"], ["007", "7", "12"]),
        (["1", "2", "2.0"], [1, 2, 2]),
        (["TRUE", "FALSE", "False"], [True, False, False]),
    ],
)
def test_classes_are_predicted_as_the_file_has_them(run, written, predicted):
    table = pd.DataFrame({"a": [0.5, 1.5, 2.5] * 10, " Kind ": written * 10})
    table.to_csv("table.csv", index=False)
    run("table.csv", "kind", "--save", "model.joblib")
    assert joblib.load("model.joblib").predict(table[:3]).tolist() == predicted


def test_subjects_stay_codes_and_a_number_to_predict_stays_a_number(run, noise):
    table = noise.drop(columns="kind").assign(who=["1.1", "1.10", "01.1", "2"] * 50)
    table.to_csv("table.csv", index=False, float_format="%.2f")
    run("table.csv", "a", "who", "--save", "model.joblib")
    known = joblib.load("model.joblib").known_rows_
    assert known["who"].tolist() == table["who"].tolist()
    assert known["a"].mean() == pytest.approx(table["a"].mean(), abs=0.01)


def test_an_option_is_not_guessed_from_an_ambiguous_start(run, capsys):
    with pytest.raises(SystemExit):
        run("--k", "classes")
    assert "--kind, --keep" in capsys.readouterr().err


def test_none_names_a_class_among_numbered_ones(run, table):
    table.assign(kind=["None", 2, 3, 4, 5, 6, 7, 8] * 30).to_csv("table.csv", index=False)
    assert "240 rows; 'kind' is read as 8 classes" in run("table.csv", "kind").out


def test_a_column_of_none_and_gaps_is_named(run, noise):
    noise.assign(history=["None", ""] * 100).to_csv("table.csv", index=False)
    assert "Left out 'history': it holds only gaps" in run("table.csv", "kind").out


def test_text_in_the_picture_stays_text(script, noise):
    table = noise.set_axis(["$a_$", "b", "$x^$"], axis="columns").replace("elm", "$1_$2")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        script.did_it_help(table.replace("oak", "_oak"), "$x^$", picture="text.svg")
    drawn = Path("text.svg").read_text("utf-8")
    for text in ("$a_$", "$x^$", "$1_$2", "_oak"):
        assert f"{text}</text>" in drawn


def test_a_file_that_cannot_be_written_does_not_cost_the_verdict(run, noise, capsys):
    noise.to_csv("noise.csv", index=False)
    with pytest.raises(SystemExit, match="absent"):
        run("noise.csv", "kind", "--save", "absent/model.joblib")
    assert "learned metric" in capsys.readouterr().out.splitlines()[-1]


def test_bad_tables_get_a_message_that_names_the_cause(run, table):
    table.to_csv("plain.csv", index=False)
    table.to_csv("commas.csv", index=False, decimal=",")
    table.assign(d=table["d"].astype(object).mask(table.index == 7, "?")).to_csv("stray.csv")
    table.assign(d=table["d"].mask(table.index == 7, np.inf)).to_csv("infinite.csv")
    table.assign(same=1).to_csv("same.csv")
    table.assign(**{"a ": 1}).to_csv("twice.csv")
    table.head(10).to_csv("short.csv")
    Path("title.csv").write_text("Trees,,,,,,,\n" + Path("plain.csv").read_text())
    Path("excel.csv").write_text("sep=;\n" + table[["a", "b", "kind"]].to_csv(sep=";", index=False))
    Path("total.csv").write_text(Path("plain.csv").read_text() + f"{table['a'].sum()},,,,,,,\n")
    for arguments, message in (
        (["plain.csv", "class"], "no column 'class'.*'shop', 'kind'"),
        (["plain.csv", "kind", "patient"], "no column 'patient'"),
        (["plain.csv", "kind", "--drop", "z"], "no column 'z'"),
        (["plain.csv", "kind", "--drop", *"abcdef", "shop"], "no column is left"),
        (["plain.csv", "kind", "--kind", "number"], "row 2 holds 'oak'.*--kind classes"),
        (["plain.csv", "a", "--kind", "classes"], "too small.*--kind number"),
        (["commas.csv", "kind"], "column 'a' is read as numbers"),
        (["stray.csv", "kind"], r"column 'd'.*row 9 holds '\?'"),
        (["stray.csv", "d"], r"column 'd'.*row 9 holds '\?'"),
        (["infinite.csv", "kind"], "column 'd'.*row 9 holds 'inf'"),
        (["same.csv", "same"], "the same in every row"),
        (["same.csv", "kind", "same"], "3 groups are needed"),
        (["twice.csv", "kind"], "two columns are called 'a'"),
        (["short.csv", "kind"], "20 rows"),
        (["title.csv", "kind"], "no column 'kind'.*delete any title"),
        (["excel.csv", "kind"], "delete any title or 'sep=' line"),
        (["total.csv", "a"], "row 242 holds the total"),
        (["absent.csv", "kind"], "absent.csv"),
    ):
        with pytest.raises(SystemExit, match=message):
            run(*arguments)


# ---- Something to keep

PAGE = (ROOT / "docs" / "did_it_help.md").read_text("utf-8")
RECIPE = re.findall(r"```python\n(.*?)```", PAGE, re.S)[-1]


@pytest.fixture
def model_of(script):
    def model_of(codes):
        """Return a saved model that predicts each code's place in the list, from that code."""
        table = pd.DataFrame({"code": codes * 10, "place": list(range(len(codes))) * 10})
        script.did_it_help(table, "place", keep="code", save="model.joblib")
        return joblib.load("model.joblib")

    return model_of


def read_by_pandas(*cells):
    return pd.read_csv(io.StringIO("code,other\n" + "".join(f"{cell},0\n" for cell in cells)))


def test_the_saved_model_predicts_raw_rows_without_the_project(run, table):
    table = table.rename(columns={"a": "a "})
    table.loc[3, "kind"] = np.nan
    table[:180].to_csv("known.csv")
    table[180:].iloc[:, ::-1].drop(columns="kind").to_csv("new.csv", index=False)
    run("known.csv", "kind", "--save", "model.joblib")
    program = [
        "import sys",
        f"sys.modules.update(dict.fromkeys({[path.stem for path in COPIED]}))",
        RECIPE,
        "joblib.dump((predicted, nearest, len(model.known_rows_)), 'found.joblib')",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(program)], check=True)
    predicted, nearest, known = joblib.load("found.joblib")
    truth = table["kind"][180:].to_numpy()
    assert known == 179
    assert np.mean(predicted == truth) > 0.8
    assert np.mean(nearest["kind"].to_numpy() == np.repeat(truth, 5)) > 0.8


def test_another_python_refuses_the_saved_model_before_it_reads_its_code(
    script, noise, monkeypatch
):
    script.did_it_help(noise, "kind", save="model.joblib")
    saved = Path("model.joblib").read_bytes()
    Path("model.joblib").write_bytes(saved.replace(b"CodeType", b"CodeTypo"))
    versions = rf"Python 3\.{sys.version_info.minor}, .*Python 3\.99: save it again"
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=versions):
        patch.setattr(sys, "version_info", (3, 99, 0))
        joblib.load("model.joblib")


def test_the_saved_model_reads_categories_as_the_script_did(script, noise):
    table = noise.assign(rooms=["1", "2", "3+", "None"] * 50, kind=[1, 2, 3, 0] * 50)
    script.did_it_help(table.rename(columns={"a": 400}), "kind", save="model.joblib")
    model = joblib.load("model.joblib")
    for rooms, kinds in (([1, 2, np.nan], [1, 2, 0]), ([" 3+", "2 ", None], [3, 2, 0])):
        new = pd.DataFrame({400: 0.0, "b": np.nan, "rooms": rooms})
        assert model.predict(new).tolist() == kinds
    assert model.predict(new.assign(rooms="never seen")).shape == (3,)


@pytest.mark.parametrize(
    ("codes", "cells"),
    [
        (["01", "02", "X9"], ["01", "02"]),
        (["01", "02", None, "X9"], ["01", "02", ""]),
        (["0.50", "-1.0", "+10", "0", "other"], ["0.50", "-1.0", "+10", "0"]),
        (["TRUE", "FALSE", "unsure"], ["TRUE", "FALSE"]),
        ([True, False], ["TRUE", "false "]),
        (["Straße", "New york", "None"], ["STRASSE", "nEW yORK", "NONE"]),
        (["NA", "EU", "AS"], ["NA", "eu"]),
        (["AA", "Aa", "aa", "", "none"], ["AA ", "Aa", "aa", "", "none"]),
        (["250.1", "250.10", "V45"], ["250.1", "250.10", "V45"]),
    ],
)
def test_the_saved_model_knows_a_category_in_another_form(model_of, codes, cells):
    predicted = model_of(codes).predict(read_by_pandas(*cells))
    assert predicted.tolist() == list(range(len(cells)))


@pytest.mark.parametrize("codes", [[True, False], ["TRUE", "FALSE"], ["yes", "no"], [1, 0]])
def test_truth_values_are_known_as_numbers_in_any_number_of_rows(model_of, codes):
    model = model_of(codes)
    for cells in ([1, 0], [1.0, 0.0], [True, False]):
        for rows in (1, 19, 40):
            new = pd.DataFrame({"code": np.resize(cells, rows)})
            assert model.predict(new).tolist() == np.resize([0, 1], rows).tolist()


def test_a_form_that_fits_two_categories_is_refused_by_name(model_of):
    model = model_of(["250.1", "250.10", "AA", "Aa"])
    for cell, shown in (("250.10", "250.1"), ("aA", "aA")):
        with pytest.raises(ValueError, match=f"{shown} in column 'code' fits several"):
            model.predict(read_by_pandas(cell))


def test_a_few_new_categories_are_predicted_and_a_column_of_them_is_refused(model_of):
    model = model_of(["F", "M"])
    assert model.predict(read_by_pandas(*["M"] * 60, *["X"] * 30))[:60].all()
    assert len(model.predict(read_by_pandas("X", "Y"))) == 2
    assert len(model.predict(read_by_pandas(*[""] * 30))) == 30
    with pytest.raises(ValueError, match=r"female in column 'code'.*\['F', 'M'\]"):
        model.predict(read_by_pandas(*["female", "male"] * 15))


def test_new_categories_are_expected_where_most_were_seen_once(script, noise):
    towns = [f"town {min(number, 160)}" for number in range(200)]
    script.did_it_help(noise.assign(town=towns), "kind", keep="town", save="model.joblib")
    new = noise.assign(town=towns[-40:] + [f"city {number}" for number in range(160)])
    assert len(joblib.load("model.joblib").predict(new)) == 200


def test_the_saved_model_reads_numbers_as_the_script_did(script, noise):
    script.did_it_help(noise, "b", drop="kind", save="model.joblib")
    model = joblib.load("model.joblib")
    expected = model.predict(pd.DataFrame({"a": [1.5, np.nan, np.nan, np.nan]}))
    for cells, dtype in (
        ([" 1.5", "None", " ", None], object),
        (["1.5", "None", pd.NA, pd.NaT], object),
        (["1.5", "None ", "", None], "string"),
        ([1.5, None, None, None], "Float64"),
    ):
        assert np.array_equal(model.predict(pd.DataFrame({"a": cells}, dtype=dtype)), expected)
    with pytest.raises(ValueError, match="column 'a'.*'1,5'"):
        model.predict(pd.DataFrame({"a": ["1,5"]}))
    with pytest.raises(ValueError, match="missing.*'a'"):
        model.predict(pd.DataFrame({"z": [1.5]}))


def test_the_saved_model_is_shown_at_once_and_can_be_refitted(script, table, rng):
    table["zone"] = rng.choice(["N", "S"], len(table))
    script.did_it_help(table, "kind", save="model.joblib")
    model = joblib.load("model.joblib")
    start = time.process_time()
    assert "BalancedVote" in repr(model) and "BalancedVote" in model._repr_html_()
    assert time.process_time() - start < 3

    same = sklearn.clone(model).fit(table, table["kind"])
    assert np.array_equal(same.predict(table), model.predict(table))
    fewer = sklearn.clone(model).fit(table[:180], table["kind"][:180].str.upper())
    assert fewer.score(table[180:], table["kind"][180:].str.upper()) > 0.8


def test_scikit_learns_pandas_output_changes_nothing(script, table):
    expected, _ = script.did_it_help(table, "kind", save="model.joblib")
    predicted = joblib.load("model.joblib").predict(table)
    with sklearn.config_context(transform_output="pandas"):
        scores, _ = script.did_it_help(table, "kind", save="model.joblib")
        assert np.array_equal(joblib.load("model.joblib").predict(table), predicted)
    pd.testing.assert_frame_equal(scores, expected)


def test_no_learning_is_saved_if_it_scores_best(script, table, monkeypatch, capsys):
    def blind(Z, y, groups):
        return np.diag(np.arange(Z.shape[1]) == 3).astype(float)

    monkeypatch.setattr(ldmlt, "fit_regression", blind)
    table = table.assign(price=table["a"])
    script.did_it_help(table, "price", save="model.joblib")
    assert "the neighbour vote with no learning" in capsys.readouterr().out
    assert joblib.load("model.joblib").score(table, table["price"]) > 0.5


def test_the_command_works_with_the_files_that_the_manual_names(noise, tmp_path):
    for path in COPIED:
        if path.parent != ROOT:  # a copied module would be compiled anew
            shutil.copy(path, tmp_path)
    noise.to_csv(tmp_path / "noise.csv", index=False)
    command = [sys.executable, "did_it_help.py", "noise.csv", "kind"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    report = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert "learned metric" in report


def test_a_saved_model_reads_one_new_amount_as_its_table_wrote_them(script, rng):
    import joblib

    amounts = rng.choice([250_000, 900_000, 1_400_000], 90) + rng.integers(50_000, size=90)
    table = pd.DataFrame(
        {"price": [f"{amount:,}" for amount in amounts], "size": amounts > 500_000}
    )
    script.did_it_help(table.assign(noise=rng.normal(size=90)), "size", save="model.joblib")
    new = pd.DataFrame({"price": ["260,000"], "noise": [0.0]})
    assert str(joblib.load("model.joblib").predict(new)[0]) == "False"
