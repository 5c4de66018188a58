"""examples/read_table.py, on files as people save them."""

from pathlib import Path

import pytest

pd = pytest.importorskip("pandas")

CLEAN = "id,town,kind\n0,Köln,oak\n1,New York,None\n2,NA,elm\n"


@pytest.fixture
def read(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parent / "examples")
    module = __import__("read_table")

    def read(text, saved_as="utf-8", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(saved_as))
        return module.read_table(path, **options)

    return read


def test_none_is_text_and_rows_are_numbered_as_in_a_spreadsheet(read):
    table = read(CLEAN)
    assert table["kind"].to_dict() == {2: "oak", 3: "None", 4: "elm"}
    assert table["town"].isna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        'id, town, kind\n0, Köln, oak\n1, "New York", None\n2, NA, elm\n',
        "id,town,kind\n0,Köln,oak,\n1,New York,None,\n2,NA,elm,\n",
        "id,town,kind\n0,Köln,oak,,\n1,New York,None,,\n2,NA,elm,,\n",
    ],
    ids=["spreadsheet", "tabs", "spaces", "last comma", "two last commas"],
)
def test_other_forms_give_the_clean_table(read, text):
    pd.testing.assert_frame_equal(read(text), read(CLEAN))


@pytest.mark.parametrize("names", ["123", "abc"])
def test_rs_row_names_are_not_a_column(read, names):
    header, *rows = CLEAN.splitlines()
    named = [f'"{name}",{row}' for name, row in zip(names, rows, strict=True)]
    table = read("\n".join([header, *named]))
    pd.testing.assert_frame_equal(table.set_axis([2, 3, 4]), read(CLEAN))


def test_an_empty_last_column_shifts_nothing(read):
    assert read("id,kind,note\n0,oak,\n1,elm,\n")["kind"].tolist() == ["oak", "elm"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for_and_read(read, encoding):
    with pytest.raises(ValueError, match=f"--encoding {encoding}"):
        read(CLEAN, encoding)
    pd.testing.assert_frame_equal(read(CLEAN, encoding, encoding=encoding), read(CLEAN))


def test_an_unknown_encoding_is_named(read):
    with pytest.raises(ValueError, match="cannot be read as ansii"):
        read(CLEAN, encoding="ansii")


def test_a_long_separator_is_read_once_it_is_escaped_as_advised(read):
    starred = CLEAN.replace(",", "**")
    with pytest.raises(ValueError, match=r"write \\\*\\\*$"):
        read(starred, sep="**")
    pd.testing.assert_frame_equal(read(starred, sep=r"\*\*"), read(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sep=;\na;b;c;d\n1;2;3;4\n", "'sep=' line"),
        ("Tree survey\nby the county, in May of last year\n" + CLEAN, "delete any title"),
        (CLEAN.replace("Köln", "Köln, Rhein"), "put quotes around"),
        (CLEAN.replace("New York", "New York, NY"), "line 3.*put quotes around"),
        ("", "is empty"),
    ],
    ids=["sep line", "title", "comma in first row", "comma in later row", "empty"],
)
def test_what_is_not_a_table_gets_a_remedy(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
