"""examples/read_table.py, on files as people save them."""

import bz2
import gzip
import sys
from pathlib import Path

import pytest

import ldmlt

pd = pytest.importorskip("pandas")

CLEAN = "id,town,kind\n0,Köln,oak\n1,New York,None\n2,NA,elm\n"


@pytest.fixture
def read(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(ldmlt.__file__).parent / "examples")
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
        CLEAN.replace(",", "\x1f"),
        'id, town, kind\n0, Köln, oak\n1, "New York", None\n2, NA, elm\n',
        "id,town,kind\n0,Köln,oak,\n1,New York,None,\n2,NA,elm,\n",
        "id,town,kind\n0,Köln,oak,,\n1,New York,None,,\n2,NA,elm,,\n",
    ],
    ids=["spreadsheet", "tabs", "unit separators", "spaces", "last comma", "two last commas"],
)
def test_other_forms_give_the_clean_table(read, text):
    pd.testing.assert_frame_equal(read(text), read(CLEAN))


@pytest.mark.parametrize("names", ["123", "abc"])
def test_rs_row_names_are_not_a_column(read, names):
    header, *rows = CLEAN.splitlines()
    named = [f'"{name}",{row}' for name, row in zip(names, rows, strict=True)]
    table = read("\n".join([header, *named]))
    pd.testing.assert_frame_equal(table.set_axis([2, 3, 4]), read(CLEAN))


@pytest.mark.parametrize("name", ["mass, kg", "mass, net, kg", '"mass\nin kg"', '"mass; kg"'])
@pytest.mark.parametrize("sep", [";", "\t"])
def test_a_name_does_not_mislead_about_the_separator(read, name, sep):
    table = read(f"{name}{sep}height{sep}kind\n24,38{sep}4,69{sep}south\n")
    assert table.loc[2].to_dict() == {name.strip('"'): 24.38, "height": 4.69, "kind": "south"}


@pytest.mark.parametrize("name", ["mass; kg", '"mass\nin kg"'])
def test_nor_does_it_among_commas(read, name):
    assert list(read(f"{name},kind\n1,oak\n2,elm;ash\n3,elm\n4,elm\n")) == [name.strip('"'), "kind"]


def test_a_tab_can_be_given_as_it_is_typed(read):
    assert read('"a"\t"b"\n"x"\t1\n', sep=r"\t").loc[2].to_dict() == {"a": "x", "b": 1}
    with pytest.raises(ValueError, match="with quotes: give one character"):
        read('"a"::"b"\n"x"::1\n', sep="::")


def test_decimal_commas_give_the_clean_table(read):
    clean = 'a,b,c,d,e\n24.38,1.234,1234,250.1,"x, y"\n-1e-05,None,12,1.234,z\n1234.5,,7,3,z\n'
    saved = "a;b;c;d;e\n24,38;1,234;1.234;250.1;x, y\n-1,0E-05;None;12;1.234;z\n1.234,5;;7;3;z\n"
    pd.testing.assert_frame_equal(read(saved), read(clean))
    pd.testing.assert_frame_equal(read(saved.replace("1.234,5", "1\u00a0234,5")), read(clean))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_point_that_may_mark_thousands_is_named_unless_a_cell_settles_it(read):
    with pytest.warns(UserWarning, match=r"\['income'\].*decimals or thousands"):
        read("income;weight\n5.400;70\n950;\n")
    assert read("income;weight\n5.400;70,5\n").loc[2, "income"] == 5400
    assert read("income;weight\n5.400;70\n0.25;71\n").loc[2, "income"] == 5.4
    assert read("income,weight\n5.400,70\n").loc[2, "income"] == 5.4


@pytest.mark.filterwarnings("ignore:in .*decimals or thousands")
@pytest.mark.parametrize(("text", "cell"), [("a;b\n1,234;x\n", "1,234"), ('a,b\n"1,3",x\n', "1,3")])
def test_a_comma_that_may_mark_thousands_or_a_list_stays_text(read, text, cell):
    assert read(text).loc[2, "a"] == cell


def test_codes_stay_as_they_are_written(read):
    table = read("a,b,c\n007,007,7\n250.10,250.10,8.0\n", codes_among=lambda cells: ["b", "c"])
    assert table.to_dict("list") == {"a": [7, 250.1], "b": ["007", "250.10"], "c": [7, 8]}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the csv module refuses a NUL")
def test_cells_that_are_padded_with_nuls_give_the_clean_table(read):
    padded = "id,town,kind\n0\0,Köln\0\0\0\0,oak\0\n1\0,New York,None\n2\0,NA,elm\0\n"
    pd.testing.assert_frame_equal(read(padded), read(CLEAN))


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress)])
def test_a_compressed_file_is_read(read, tmp_path, suffix, compress):
    path = tmp_path / f"table.csv.{suffix}"
    path.write_bytes(compress(CLEAN.encode()))
    pd.testing.assert_frame_equal(__import__("read_table").read_table(path), read(CLEAN))


@pytest.mark.parametrize("sep", ",;")
def test_a_header_alone_gives_no_rows(read, sep):
    assert read(f"a{sep}b\n").shape == (0, 2)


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
