"""Nothing is lost by saving, a row leads back to the file, and remedies name flags."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

from mitrain import InputError, Notice, StoreError
from mitrain.cli.app import app, main
from mitrain.render.result import write_whole

FEW = "--supersamples 1 --masks 4 --resamples 0 --jobs 1"
AUDIT = f"audit t.csv --target y --model ridge {FEW}"
FORMATS = Path(__file__).parent / "formats"


def invoke(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """The target is 1000 plus the row's line, under a title and around two empty lines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    rows = [f"p{line},site {30 - line // 3},{line % 7},{1000.5 + line}" for line in range(3, 29)]
    rows[10:12] = ["", ",,,"]
    Path("t.csv").write_text("\n".join(["A title", "who,site,a,y", *rows]))
    return Path("t.csv").read_text()


@pytest.mark.parametrize(
    "line",
    [
        f"{AUDIT} --rows=~/t.csv",
        f"{AUDIT} --out link.csv",
        f"{AUDIT} --out hard.csv",
        f"{AUDIT} --out a.csv --rows ./a.csv",
        f"{AUDIT} --store empty --out empty/store.json",
        "vc finite --predictions t.csv --out t.csv",
        "run task.py --rows t.csv",
        "report store --out store/store.json",
        "report plan --out plan/plan.json",
        "report plan --out plan/results/new.json",
    ],
)
def test_no_input_is_overwritten(table, line):
    Path("link.csv").symlink_to("t.csv")
    Path("hard.csv").hardlink_to("t.csv")
    Path("task.py").write_text("data, learner = open('t.csv').read(), None")
    for folder in ("empty", "store/runs", "plan/jobs", "plan/results"):
        Path(folder).mkdir(parents=True)
    for manifest in ("store/store.json", "plan/plan.json"):
        Path(manifest).touch()
    with pytest.raises(InputError, check=lambda error: error.code in ("would_overwrite", "file_of_runs")):
        invoke(line)
    assert Path("t.csv").read_text() == table


def test_a_file_is_replaced_whole_or_not_at_all(monkeypatch, refused):
    real, link = Path("real.md"), Path("link.md")
    real.touch(0o600)
    link.symlink_to(real)
    write_whole(link, "first")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "first", 0o600)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with refused("not_saved", path="link.md"):
        write_whole(link, "second")
    assert (real.read_text(), sorted(os.listdir())) == ("first", ["link.md", "real.md", "t.csv"])


@pytest.mark.filterwarnings("ignore")
def test_a_narrow_encoding_prints_and_a_closed_pipe_still_saves(monkeypatch):
    def run(line, raw):
        monkeypatch.setattr(sys, "argv", ["mitrain", *line.split()])
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw, "cp1252", write_through=True))
        with pytest.raises(SystemExit):
            main()

    class Closed(io.BytesIO):
        def write(self, content):
            raise BrokenPipeError(32, "Broken pipe")

    monkeypatch.setattr(sys, "stderr", io.StringIO())
    run(f"{AUDIT} --id who", printed := io.BytesIO())
    assert b"Overfitting" in printed.getvalue()
    assert not re.search(rb"mitrain\.[a-zA-Z]|n_resamples|clip=|report\.\w+\(", printed.getvalue())
    run(f"{AUDIT} --id who --n 500", io.BytesIO())
    assert re.search(r"Error: .*--n \d", sys.stderr.getvalue())
    run(f"{AUDIT} --id who --json --out a.json", Closed())
    assert json.loads(Path("a.json").read_text())["conclusion"]


def test_a_page_gives_the_command_that_repeats_it_and_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("mitrain.render.drawing.svg", lambda *_: "")
    more = "--drop who --drop site --range 0 1e9 --no-smoothing --param alpha=2 --seed 0 --json --out a.html"
    first = invoke(f"{AUDIT.replace('t.csv', str(tmp_path / 't.csv'))} {more}")
    page = Path("a.html").read_text("utf-8")
    assert str(tmp_path) not in page and Notice("more_details") not in page
    command = re.sub("<.*?>", "", re.search("<dt>Command</dt><dd>(.*?)</dd>", page, re.DOTALL)[1])
    assert invoke(command.removeprefix("mitrain ")) == first


def test_rows_lead_to_their_lines_and_ids_from_a_store_too():
    invoke(f"{AUDIT} --id who --rows rows.csv --store runs")
    rows = pd.read_csv("rows.csv")
    assert rows.columns[:3].tolist() == ["row", "index", "label"]
    assert (rows["line"] == rows["label"] - 1000.5).all()
    assert rows["id"].tolist() == [f"p{line}" for line in rows["line"]]
    invoke("report runs --rows again.csv")
    assert Path("again.csv").read_text() == Path("rows.csv").read_text()


def test_a_group_leads_to_its_first_row(table):
    invoke(f"{AUDIT} --drop who --groups site --rows rows.csv")
    lines = table.splitlines()
    data = [line for line in lines if line.startswith("p")]
    for row in pd.read_csv("rows.csv").to_dict("records"):
        assert lines[row["line"] - 1] == data[row["row"]] == next(line for line in data if row["index"] in line)


@pytest.mark.filterwarnings("ignore:.*free text")
def test_free_text_is_learnt_from():
    rng = np.random.default_rng(0)
    moods = rng.choice(["good", "poor"], 80)
    reviews = [f"parcel {at}{rng.integers(99)} was {mood}" for at, mood in enumerate(moods)]
    pd.DataFrame({"review": reviews, "y": moods}).to_csv("t.csv")
    report = json.loads(invoke(f"{AUDIT} --json"))
    assert report["designs"]["supersample"]["test"]["value"] == 0
    assert report["warning_codes"][0] == "free_text"


@pytest.mark.skipif(
    LogisticRegression().get_params().get("penalty") == "l2",
    reason="the stores hold the settings of a later scikit-learn",
)
@pytest.mark.filterwarnings("ignore")
def test_a_store_of_the_first_release_resumes():
    shutil.copytree(FORMATS / "plain", "old")
    stored = {path: path.stat().st_mtime_ns for path in Path("old/store/runs").iterdir()}
    line = "audit old/table.csv --target y --model logistic --supersamples 1 --masks 3 --resamples 0 --store old/store"
    report = json.loads(invoke(f"{line} --json"))
    assert report["setup"]["n_masks"] == 3
    assert stored == {path: path.stat().st_mtime_ns for path in stored}
    with pytest.raises(StoreError):
        invoke(f"{line} --drop a")


def test_a_store_of_the_first_release_loads_even_if_its_table_is_now_read_otherwise():
    assert json.loads(invoke(f"report {FORMATS / 'row-names' / 'store'} --json"))["setup"]["n_masks"] == 2


def test_remedies_name_flags_and_leave_the_users_names_alone(table, monkeypatch, capsys):
    frame = pd.DataFrame({"n_jobs": [f"id{row}" for row in range(60)], "a": np.arange(60) % 7, "y": np.arange(60) % 2})
    frame.to_csv("named.csv", index=False)
    report = json.loads(invoke(f"audit named.csv --target y --model ridge {FEW} --intervals rerun --json"))
    assert "n_jobs" in report["warnings"][report["warning_codes"].index("id_columns")]
    assert any("Pass --supersamples 5" in note for note in report["notes"])
    monkeypatch.setattr(sys, "argv", ["mitrain", "vc", "thresholds", "--n", "40", "--masks", "all"])
    with pytest.raises(SystemExit):
        main()
    assert "with --masks 1000." in " ".join(capsys.readouterr().err.split())
