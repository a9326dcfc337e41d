"""Files as users save them give the clean table, with each row's line."""

import bz2
import csv
import gzip
import io
import zipfile
from contextlib import suppress
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mitrain import InputError
from mitrain.cli.options import FileFormat
from mitrain.cli.tables import cells
from mitrain.cli.tables.columns import read_table

HEADER = ["income", "weight", "label"]
ROWS = [[980, 82, "no"], [1250, 64, "yes"], [1700, 71, "yes"], [640, 90, "no"]]
NAMED = [[f"{at}", *row] for at, row in enumerate(ROWS, start=1)]
ARFF = "% Notes\n@RELATION r\n@attribute 'income' real\n@attribute weight numeric\n@attribute label {no, yes}\n@data\n"


def text_of(rows, sep=",", **style):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=sep, lineterminator="\n", **style).writerows(rows)
    return buffer.getvalue()


CLEAN = text_of([HEADER, *ROWS])
DOTTED = text_of([HEADER, *([f"{income:,}".replace(",", "."), *rest] for income, *rest in ROWS)], "\t")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, name="t.csv", target="label", drop=(), **reading):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(folder / name, [target], FileFormat(**reading), drop=drop)

    return read


@pytest.mark.parametrize(
    ("content", "how", "first_line"),
    [
        (CLEAN, {"name": "t.data"}, 2),
        (CLEAN.replace("\n", "\r"), {}, 2),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, 2),
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "t.csv.gz"}, 2),
        (bz2.compress((ARFF + text_of(ROWS)).encode()), {"name": "t.arff.bz2"}, 7),
        (ARFF + "% It's a comment\n" + text_of(ROWS).replace("yes", "'yes'") + "%\n", {"name": "t.arff"}, 8),
        (ARFF + text_of(ROWS, "\t").replace("\n", " % it's checked\n"), {"name": "t.arff"}, 7),
        (ARFF + text_of(ROWS).replace("no", '"no"', 1).replace("yes", "'yes'", 1), {"name": "t.arff"}, 7),
        ("\r" + CLEAN, {}, 3),
        (CLEAN + "Total,307\n", {}, 2),
        (CLEAN + "4570,307,\n", {}, 2),
        (CLEAN + "4570,76.75,\n", {}, 2),
        (CLEAN + "1142.5,76.75,Average\n\nSource: survey, 2024\n", {}, 2),
        (text_of([HEADER, [4570, 307, "Gesamt"], *ROWS]), {}, 3),
        (CLEAN.replace("71,yes", "71, Yes.").replace("90,no", "90,N O"), {}, 2),
        (DOTTED, {"thousands": "."}, 2),
        (text_of(ROWS), {"header": 0, "target": "3"}, 1),
        (text_of(ROWS).replace(",", "   "), {"header": 0, "target": "3"}, 1),
        (text_of([[f"{a},0", f"{b},0", c] for a, b, c in ROWS], ";"), {"header": 0, "target": "3"}, 1),
        ("\n" * 40 + CLEAN, {"header": 41}, 42),
        ('"A title\non two lines"\n' + CLEAN, {}, 4),
        (text_of([["", *HEADER], *NAMED], quoting=csv.QUOTE_NONNUMERIC), {}, 2),
        (text_of([["", *HEADER], *NAMED]), {"drop": ["column 1"]}, 2),
        (text_of([HEADER, *NAMED], "\t"), {}, 2),
        (text_of([HEADER, *NAMED], " ", quoting=csv.QUOTE_NONNUMERIC), {}, 2),
        (CLEAN + "Source: survey\n(4 rows)\n", {}, 2),
        (CLEAN + "\nSource: survey, 2024\n", {}, 2),
        (text_of([HEADER, *([a, f"{b} kg", c] for a, b, c in ROWS)]), {}, 2),
        (text_of([HEADER, *([a, f"{b},0°C", c] for a, b, c in ROWS)], ";"), {"decimal": ","}, 2),
    ],
)
def test_saved_forms_give_the_clean_table(read, content, how, first_line):
    frame = read(content, **how).frame
    assert frame.to_numpy().tolist() == ROWS
    assert frame.index.tolist() == list(range(first_line, first_line + 4))


@pytest.mark.parametrize(
    ("content", "how", "code", "fields"),
    [
        (DOTTED, {}, "unclear_marks", {"cell": "1.250", "at": 3}),
        ("a|label\n" + "980|x\n" * 2100 + "1.250|y\n", {}, "unclear_marks", {"at": 2102}),
        (text_of(ROWS), {"target": "yes"}, "header_like_data", {}),
        (text_of(ROWS), {"target": "82"}, "header_like_data", {}),
        (text_of(ROWS), {"target": "3"}, "no_header", {}),
        (
            "w,label\n" + "".join(f"{50 + i} {'kg' if i % 3 else 'lb'},x\n" for i in range(12)),
            {},
            "mixed_units",
            {"units": "kg, lb"},
        ),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {"name": "t.csv.gz"}, "broken_file", {}),
        (ARFF + "{0 980, 2 no}\n", {"name": "t.arff"}, "sparse_arff", {}),
        (CLEAN.replace("1700,", ""), {}, "misfit_line", {"line": 4}),
        (CLEAN.replace("\n", ",\n").replace("1700,", ""), {}, "misfit_line", {"line": 4}),
        ("id," + CLEAN, {}, "misfit_line", {"line": 2}),
        (ARFF + "1,2,no\n3,yes\n", {"name": "t.arff"}, "misfit_line", {"line": 8}),
        (ARFF + "1,2,no\n3,4,'yes\n", {"name": "t.arff"}, "misfit_line", {"line": 8}),
        ("a,label\n1,Aa\n2,aa\n", {}, "cased_codes", {}),
        ('a,label\n"1,3",x\n2,y\n', {}, "dressed_numbers", {}),
        ("a,label\n1.5,x,9\n2.5,y,8\n", {}, "misfit_line", {}),
    ],
)
def test_doubts_are_put_to_the_user(read, content, how, code, fields, refused):
    with refused(code, **fields):
        read(content, **how)


def test_what_only_resembles_a_special_form_is_left_alone(read):
    assert read("a\tb\tlabel\n1.250\t0.5\tx\n980\t2\ty\n").frame["a"].tolist() == [1.25, 980]
    assert read("0,1,2\n5,7,2\n6,8,1\n", target="2").frame["2"].tolist() == [2, 1]
    assert len(read("label,a\nyes,1\nno,2\nyes,\n").frame) == 3
    assert read(",label\n0.5,x\n1.5,y\n").kinds["column 1"] == "number"
    assert read("seat,place,label\n12A,1st,x\n14B,2nd,y\n3C,3rd,y\n").kinds == dict.fromkeys(
        ["seat", "place", "label"], "text"
    )


def test_what_is_left_out_is_said(read):
    assert read(CLEAN + "Source: survey\n").warnings[0].fields == {"place": "line", "first": 6}
    assert read('a,b,label\n1,",x\n2,",y\n3,c,x\n').warnings[0].code == "quoted_cell_spans_rows"
    assert read(text_of([HEADER, *([f"0{name}", *row] for name, *row in NAMED)])).row_names.tolist()[:2] == ["01", "02"]


def test_arff_declares_its_categories_and_missing_values(read):
    head = "@relation r\n@attribute 'the code' {1,2}\n@attribute n real\n@attribute label string\n@data\n"
    table = read(head + "1,?,'it\\'s, café'\n2,3,b\n", "t.arff")
    assert table.frame.fillna(-1).to_dict("list") == {
        "the code": ["1", "2"],
        "n": [-1, 3],
        "label": ["it's, café", "b"],
    }


def test_parquet_declares_its_categories(read):
    content = pd.DataFrame({"site": pd.Categorical([3, 1]), "n": [3, 1], "label": [True, False]}).to_parquet()
    assert read(content, "t.parquet").kinds == {"site": "text", "n": "number", "label": "text"}


def test_dates_of_any_year_count_days(read):
    days = [date(9999, 12, 31), date(1, 1, 1), date(2024, 2, 29)]
    table = read(text_of([["day", "label"], *([day, "x"] for day in days)]))
    assert table.frame["day"].tolist() == pytest.approx([(day - date(1970, 1, 1)).days for day in days], abs=1e-6)


def test_a_packed_file_is_held_to_the_limit_unpacked(read, monkeypatch, refused):
    monkeypatch.setitem(cells.LIMITS, "bytes", 1000)
    with refused("table_too_large"):
        read(gzip.compress(CLEAN.encode() * 100), "t.csv.gz")


def test_formulas_need_saved_values(read, refused):
    book, saved, calculated = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in [["Title"], HEADER, *ROWS[:2], ['=IF(1,"",2)', 71, "yes"], [], ["Source: survey"]]:
        book.active.append(row)
    book.save(saved)
    with refused("unsaved_formulas", name="income", at=5):
        read(saved.getvalue(), "t.xlsx")
    assert read(saved.getvalue(), "t.xlsx", drop=["income"]).frame["weight"].tolist() == [82, 64, 71]
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(calculated, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'<c r="A5">', b'<c r="A5" t="str">'))
    np.testing.assert_array_equal(read(calculated.getvalue(), "t.xlsx").frame["income"], [980, 1250, np.nan])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.text('ab ,;\t"\n', max_size=8), st.booleans()), min_size=2, max_size=6),
    st.sampled_from(",;\t"),
)
def test_any_quoted_text_is_read_back_with_its_line(read, rows, sep):
    content, lines = text_of([["note", "n", "label"]], sep), []
    for at, (note, gap) in enumerate(rows):
        content += "\n" * gap
        lines.append(content.count("\n") + 1)
        content += text_of([[f"<{note}>", at, "x"]], sep)
    expected = pd.Series([f"<{note}>" for note, _ in rows], lines)
    assert read(content).frame["note"].to_dict() == expected.to_dict()


@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize(
    ("words", "values"),
    [
        (["1,866.84", "12.5", "1,000"], [1866.84, 12.5, 1000]),
        (["1.866,84", "12,5", "1.000"], [1866.84, 12.5, 1000]),
        (["1.234.567", "1.250", "-7"], [1234567, 1250, -7]),
        (["1\u202f866,84", "0,5", "#DIV/0!"], [1866.84, 0.5, np.nan]),
        (["1'866.84", "#VALUE!", "3"], [1866.84, np.nan, 3]),
        (["6 May 1970", "31 January 1970", "N/A"], [125, 30, np.nan]),
        (["May 6, 1970", "Jan 31, 1970", "Feb 1, 1970"], [125, 30, 31]),
        (["06/05/1970", "31/01/1970", "01/02/1970"], [125, 30, 31]),
        (["5/6/1970 12:00", "1/31/1970 06:00", "2/1/1970 00:00"], [125.5, 30.25, 31]),
    ],
)
def test_a_column_that_leaves_no_doubt_is_read(read, words, values, sep):
    table = read(text_of([["a", "label"], *([word, "x"] for word in words)], sep))
    np.testing.assert_array_equal(table.frame["a"], values)


def test_subtotals_go_with_their_total_and_data_that_resemble_totals_stay(read):
    table = read("area,label\nn,1\nn,2\nNorth Total,3\ns,5\ns,7\ns,1\nSouth Total,13\nGrand Total,16\n")
    assert table.frame["label"].tolist() == [1, 2, 5, 7, 1]
    assert table.warnings[0].fields == {"place": "line", "where": "4, 8, 9"}
    assert len(read("op,label\ntotal,1\npartial,0\ntotal,1\n").frame) == 3
    assert len(read("label\n1\n-1\n1\n1\n-1\n1\n").frame) == 6
    assert len(read(text_of([["size", "label"], *([2**k, k % 3 + 1] for k in range(15))])).frame) == 15


@pytest.mark.parametrize(
    "labels",
    [
        ["partial", "total", "subtotal", "partial", "total", "near total", "partial"],
        ["Good", "Poor", "Good", "Poor", "Good", "Poor", "Average"],
        ["1 12", "11 2", "a", "b", "c", "d", "e"],
    ],
)
def test_real_classes_are_neither_left_out_nor_merged(read, labels):
    table = read(text_of([["age", "label"], *zip([61, 25, 70, 48, 36, 82, 19], labels, strict=True)]))
    assert table.frame["label"].tolist() == labels


@pytest.mark.parametrize("pair", [("AaBb", "aabb"), ("C1CCCCC1", "c1ccccc1"), ("Aa Bb", "aa bb")])
def test_longer_codes_keep_their_case_or_are_refused_as_classes(read, pair):
    assert read("code,label\n{},x\n{},y\n".format(*pair)).frame["code"].tolist() == [*pair]
    with pytest.raises(InputError):
        read("a,label\n1,{}\n2,{}\n".format(*pair))


def test_short_codes_and_text_columns_keep_their_case(read):
    assert read("gene,label\nAa,x\naa,y\n").frame["gene"].tolist() == ["Aa", "aa"]
    assert read("a,label\n1,Bill\n2,bill\n", text=["label"]).frame["label"].tolist() == ["Bill", "bill"]


@pytest.mark.parametrize(("name", "how"), [("t.svm", {}), ("t.txt", {"header": 0, "target": "1"})])
def test_libsvm_text_is_numbers(read, name, how):
    table = read("# made by hand\n+1 1:0.5 3:2\n-1 2:7 # note\n", name, **how)
    assert table.frame.to_numpy().tolist() == [[1, 0.5, 0, 2], [-1, 0, 7, 0]]
    assert read("1 12:30 14:45\n0 9:15 10:00\n", "t.txt", header=0, target="1").kinds["column 2"] == "text"


def test_parquet_vectors_become_columns(read, refused):
    frame = read(pd.DataFrame({"v": [[1, 2], None], "label": [0, 1]}).to_parquet(), "t.parquet").frame
    assert frame.fillna(-1).to_dict("list") == {"label": [0, 1], "v_0": [1, -1], "v_1": [2, -1]}
    with refused("uneven_lists"):
        read(pd.DataFrame({"v": [[1, 2], [3]], "label": [0, 1]}).to_parquet(), "t.parquet")


def sheet_of(rows, **more):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for place, value in more.items():
        book.active[place] = value
    book.save(saved)
    return saved.getvalue()


def test_a_stray_cell_costs_one_row_and_one_column(read):
    assert read(sheet_of([HEADER, *ROWS], XFD20000="note"), "t.xlsx").frame.index.tolist() == [2, 3, 4, 5, 20000]


@pytest.mark.parametrize(
    ("content", "name", "limit"),
    [
        ("label" + "," * 2000 + "\n1\n", "t.csv", "columns"),
        ("a,label\n" + "1,1\n" * 50 + "," * 2000, "t.csv", "columns"),
        ("label\n" + "1" * 2000, "t.csv", "line"),
        ("label\n" + "\n" * 2000, "t.csv", "rows"),
        ("1 5000:1\n", "t.svm", "columns"),
        (sheet_of([HEADER, *ROWS], XFD2="note"), "t.xlsx", "cells"),
        (pd.DataFrame({"label": [np.zeros(2000)]}).to_parquet(), "t.parquet", "cells"),
    ],
    ids=range(7),
)
def test_each_limit_holds(read, monkeypatch, content, name, limit, refused):
    monkeypatch.setitem(cells.LIMITS, limit, 1000)
    with refused("table_too_large", limit=1000):
        read(content, name)


@pytest.mark.parametrize("style", [{}, {"use_dictionary": False, "column_encoding": {"label": "DELTA_BYTE_ARRAY"}}])
def test_parquet_text_is_held_to_the_limit_decoded(read, monkeypatch, style, refused):
    monkeypatch.setitem(cells.LIMITS, "bytes", 100_000)
    monkeypatch.setattr(pd, "read_parquet", None)
    with refused("table_too_large"):
        read(pd.DataFrame({"label": ["a" * 1000] * 1000}).to_parquet(**style), "t.parquet")


PIECES = [
    *"\n\r\t ,;|\"'%{}\\:.-0\x00é",
    "",
    "label",
    "Total",
    "NA",
    "1e999",
    "1,250",
    "6 May 2024",
    "@data\n",
    "9" * 30,
]
SAMPLES = {
    "t.csv": CLEAN,
    "t.tsv": DOTTED,
    "t.txt": 'day;w;label\n6 May 2024;"1,5 kg";x\n7 May 2024;2 kg;y\n',
    "t.arff": ARFF + text_of(ROWS),
    "t.svm": "1 1:0.5 3:2\n-1 2:7\n",
}


@pytest.mark.parametrize("name", SAMPLES)
def test_mangled_text_is_read_or_refused(read, name, rounds=30):
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        content = SAMPLES[name]
        for at in rng.integers(len(content), size=rng.integers(1, 5)):
            content = content[:at] + PIECES[rng.integers(len(PIECES))] + content[at + rng.choice([0, 1, 9]) :]
        with suppress(InputError):
            frame = read(content, name).frame
            assert frame.index.is_unique and 0 < len(frame) <= len(content.splitlines())
