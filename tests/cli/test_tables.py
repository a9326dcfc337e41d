import json

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

import mitrain
from mitrain.cli.app import app
from mitrain.cli.options import FileFormat
from mitrain.cli.tables import cells
from mitrain.cli.tables.columns import read_table

CLEAN = "size,region,weight,my label\n1.5,NA,1200,yes\n-0.25,São Paulo,,no\n3.125,None,7,yes\n"
EXPECTED = pd.DataFrame(
    {
        "size": [1.5, -0.25, 3.125],
        "region": ["NA", "São Paulo", "None"],
        "weight": [1200, np.nan, 7],
        "my label": ["yes", "no", "yes"],
    }
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
QUICK = ["--supersamples", "1", "--masks", "6", "--resamples", "0", "--json"]


def read(path, target="My_Label ", **reading):
    return read_table(path, [target], FileFormat(**reading), drop=[])


def written(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode(encoding))
    return path


def assert_expected(table):
    pd.testing.assert_frame_equal(table.frame.reset_index(drop=True), EXPECTED, check_dtype=False)
    assert list(table.kinds.values()) == ["number", "text", "number", "text"]


@pytest.mark.parametrize(
    ("text", "reading"),
    [
        (CLEAN, {}),
        (EUROPEAN, {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t"), {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\n\n,,,\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        ("my label\nExported, 2024\n\n" + CLEAN, {}),
        ("sep=;\n" + EUROPEAN, {}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("ã", "a\u0303"), {}),
        (CLEAN.replace(",,", ",N/A,").replace("-0.25", "−0.25"), {}),
        (CLEAN.replace(",,", ",?,"), {"missing": ["?"]}),
        (CLEAN.replace(",,", ",-999,"), {"missing": ["-999"]}),
        (EUROPEAN.replace(";;", ";-999,0;"), {"missing": ["-999"]}),
        (CLEAN.replace("1200", '"1,200"'), {"thousands": ","}),
        (EUROPEAN.replace("1200", "1.200"), {"thousands": "."}),
    ],
)
def test_saved_forms_read_alike(tmp_path, text, reading):
    assert_expected(read(written(tmp_path, text), **reading))


def test_every_format_reads_alike(tmp_path):
    EXPECTED.to_parquet(tmp_path / "t.parquet")
    EXPECTED.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    np.savez(tmp_path / "t.npz", **{name: np.array(column.tolist()) for name, column in EXPECTED.items()})
    for suffix in ("parquet", "xlsx", "npz"):
        assert_expected(read(tmp_path / f"t.{suffix}"))
    assert_expected(read(written(tmp_path, CLEAN, "cp1252"), encoding="cp1252"))


def test_a_class_named_like_the_target_is_no_header(tmp_path):
    assert read(written(tmp_path, ",a,spam\n0,1.5,ham\n1,2.5,spam\n"), "spam").frame["spam"].tolist() == ["ham", "spam"]


def test_a_sheets_numbers_stand_beside_text_with_decimal_commas(tmp_path):
    pd.DataFrame({"a": [0.3, None], "y": ["0,5", "1,5"]}).to_excel(tmp_path / "t.xlsx", index=False)
    assert read(tmp_path / "t.xlsx", "y").frame.sum().tolist() == [0.3, 2]


def test_codes_and_dates_keep_their_meaning(tmp_path):
    table = read(written(tmp_path, "zip,day,y\n01067,1970-01-02,TRUE\n1067,1970/01/03 12:00,False\n"), "y")
    assert table.frame.to_dict("list") == {"zip": ["01067", "1067"], "day": [1, 2.5], "y": ["true", "false"]}


@pytest.mark.parametrize(
    ("text", "encoding", "code", "fields"),
    [
        (CLEAN, "cp1252", "wrong_encoding", {}),
        (CLEAN, "utf-16", "wrong_encoding", {}),
        (CLEAN.replace(",,", ",?,"), "utf-8", "numbers_and_text", {"cell": "?", "at": 3}),
        (CLEAN.replace("1200", '"1,200"'), "utf-8", "unclear_marks", {"cell": "1,200", "at": 2}),
        (EUROPEAN.replace("1200", "1.200"), "utf-8", "unclear_marks", {"cell": "1.200", "at": 2}),
        (CLEAN.replace("1200", "$1200").replace(",7,", ",$7,"), "utf-8", "dressed_numbers", {}),
        (CLEAN.replace("1200", "01/02/2024").replace(",7,", ",03/04/2024,"), "utf-8", "unclear_dates", {}),
        (CLEAN.replace("1200", "inf"), "utf-8", "infinite_cells", {}),
        (CLEAN.replace("São Paulo", "São,Paulo"), "utf-8", "misfit_line", {"line": 3}),
        (CLEAN.replace("São Paulo", "a,b,c"), "utf-8", "misfit_line", {"line": 3}),
        ("a;my label\n950;x\n2.250;y\n", "utf-8", "unclear_marks", {"at": 3}),
        (CLEAN.replace("NA", '"NA').replace("None", '"None'), "utf-8", "open_quote", {"line": 2}),
        (CLEAN.replace("region", "size"), "utf-8", "repeated_column", {}),
        (CLEAN.replace("my label", "class"), "utf-8", "no_header", {}),
        (CLEAN.split("\n")[0], "utf-8", "no_rows", {}),
        ("", "utf-8", "empty_file", {}),
    ],
)
def test_what_cannot_be_read_is_explained(tmp_path, text, encoding, code, fields, refused):
    with refused(code, **fields):
        read(written(tmp_path, text, encoding))


def test_pickles_and_oversized_tables_are_refused(tmp_path, monkeypatch, refused):
    np.savez(tmp_path / "t.npz", y=np.array([{}, {}]))
    with pytest.raises(mitrain.MitrainError):
        read(tmp_path / "t.npz", "y")
    monkeypatch.setitem(cells.LIMITS, "cells", 10)
    with refused("table_too_large"):
        read(written(tmp_path, CLEAN))


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=60), "b": np.where(rng.random(60) < 0.2, np.nan, rng.random(60))})
    frame = frame.assign(colour=rng.choice(["red", "=1+1", None], 60), id=range(60), y=frame["a"] + rng.normal(size=60))
    frame["rare"] = ["=cmd"] + ["common"] * 59
    frame.to_csv(tmp_path / "t.csv", index=False)
    return frame, tmp_path / "t.csv"


def invoke(*arguments):
    return json.loads(CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout)


def test_preparation_happens_inside_each_run(table):
    frame, path = table
    dropped = ["--drop", "colour,ID", "--drop", "rare"]
    report = invoke("audit", path, "--target", "Y", "--model", "ridge", "--param", "alpha=5", *dropped, *QUICK)
    pipeline = make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), Ridge(alpha=5))
    direct = mitrain.audit(pipeline, (frame[["a", "b"]], frame["y"]), n_supersamples=1, n_masks=6, n_resamples=0)
    assert report["designs"]["supersample"]["gap"]["value"] == pytest.approx(direct.designs["supersample"].gap.value)
    assert report["setup"]["loss"]["name"] == "squared"
    assert not report["warnings"]


@pytest.mark.filterwarnings("ignore:Id-like", "ignore:.*duplicates")
def test_a_missing_class_ids_duplicates_and_formulas(table, tmp_path):
    frame, path = table
    pd.concat([frame, frame[5:7].assign(id=[60, 61])]).to_csv(path, index=False)
    rows = tmp_path / "rows.csv"
    report = invoke("audit", path, "--target", "rare", "--model", "logistic", "--rows", rows, *QUICK)
    assert "id_columns" in report["warning_codes"] and "62 rows in 60 groups" in report["setup"]["data"]
    assert set(pd.read_csv(rows)["label"]) == {"'=cmd", "common"}


@pytest.mark.filterwarnings("ignore:Id-like")
@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--target", "b"], "empty_cells"),
        (["--target", "y", "--model", "logistic"], "wrong_task"),
        (["--target", "y", "--model", "os.system"], "not_an_estimator"),
        (["--target", "y", "--model", "absent.Model"], "model_not_imported"),
        (["--target", "y", "--param", "max_depth=__import__('os')"], "bad_param"),
        (["--target", "y", "--param", "depth=3"], "unknown_param"),
        (["--target", "y", "--groups", "nobody"], "not_a_column"),
        (["--target", "y", "--drop", "y"], "dropped_but_needed"),
        (["--target", "y", "--groups", "y"], "target_is_groups"),
        (["--target", "y", "--masks", "many"], "bad_masks_flag"),
    ],
)
def test_bad_options_are_refused(table, arguments, code, refused):
    with refused(code):
        invoke("audit", table[1], *arguments)


@pytest.mark.filterwarnings("ignore:.*(left out|merged|classes of their own|Id-like)")
def test_long_group_ids_stay_apart_while_spellings_merge(tmp_path):
    lines = [f"{10**20 + i},{'Pp'[i % 2]}{i // 2},{i / 7},{('yes', 'no', 'Yes', 'NA')[i % 4]}" for i in range(30)]
    path = written(tmp_path, "\n".join(["g,patient,a,y", *lines, "Total,,9.5,"]))
    for name, count in (("g", 30), ("patient", 15)):
        report = invoke("audit", path, "--target", "y", "--groups", name, "--text", "g", "--model", "dummy", *QUICK)
        assert f"30 rows in {count} groups" in report["setup"]["data"]
        assert "spellings_merged" in report["warning_codes"]


@pytest.mark.filterwarnings("ignore:.*merged")
def test_mi_counts_each_label_once_however_it_is_spelt(tmp_path):
    spellings = [("high", "High"), ("low", "low.")]
    rows = [f"{spellings[i % 2][i // 2 % 2]},{spellings[i % 2][i // 2 % 2]}" for i in range(400)]
    found = invoke("mi", written(tmp_path, "\n".join(["a,b", *rows])), "--x", "a", "--y", "b", "--json")
    assert found["value"] == pytest.approx(np.log(2), abs=0.01)


def test_the_table_is_never_overwritten(table, refused):
    with refused("would_overwrite"):
        invoke("audit", table[1], "--target", "y", "--out", table[1])


def test_mi_equals_the_estimator(table, refused):
    frame, path = table
    found = invoke("mi", path, "--x", "A, id", "--y", "y", "--json")
    assert found["value"] == pytest.approx(mitrain.estimators.ksg(frame[["a", "id"]], frame["y"]).value)
    with refused("empty_cells"):
        invoke("mi", path, "--x", "b", "--y", "y")


def test_mi_takes_text_and_declared_codes_for_categories(tmp_path):
    rng = np.random.default_rng(0)
    site = rng.integers(40, size=2000)
    # Each site has one of two narrow, distant ranges of y, so the information is that of a fair coin.
    frame = pd.DataFrame({"code": site, "name": [f"s{code}" for code in site], "y": site % 2 * 9 + rng.random(2000)})
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    named = invoke("mi", path, "--x", "name", "--y", "y", "--json")
    declared = invoke("mi", path, "--x", "code", "--y", "y", "--text", "code", "--json")
    assert named["value"] == pytest.approx(np.log(2), abs=0.05)
    assert (declared["value"], declared["categories"]) == (pytest.approx(named["value"]), ["code"])
    assert "--text COLUMN" in " ".join(invoke("mi", path, "--x", "code", "--y", "y", "--json")["warnings"])
