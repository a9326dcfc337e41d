import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from mitrain.cli.app import app

TASK = """
import numpy as np
from shift import SHIFT
print("chatter")
n, loss, n_masks = 5, "absolute", 9
def fit(sample, rng): return sample.mean() + SHIFT
def draw(size, rng): return rng.normal(size=size)
"""


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def in_a_process(*arguments):
    return subprocess.run([sys.executable, "-m", "mitrain", *arguments], capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_the_demo_fits_two_screens_and_shows_the_three_uses(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = invoke("demo")
    assert len(text.splitlines()) <= 50
    assert (
        text.count("I(W;S)") == 3 and text.count("I(W;Zi)") == text.count("recommended") == 2 and "Cap on CMI" in text
    )


def test_run_stores_what_report_reads(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "shift.py").write_text("SHIFT = 0")
    ran = in_a_process("run", tmp_path / "task.py", "--resamples", "0", "--n", "6", "--json", "--store", tmp_path / "s")
    report = json.loads(ran.stdout)
    assert (report["setup"]["n"], report["setup"]["n_masks"], ran.stderr) == (6, 9, "chatter\n")
    assert json.loads(invoke("report", tmp_path / "s", "--json")) == report


def test_refusals_and_interruptions_are_sentences(tmp_path):
    (tmp_path / "task.py").write_text("data, loss = [1., 2.], 'squared'\ndef fit(sample, rng): raise KeyboardInterrupt")
    stopped = in_a_process("run", tmp_path / "task.py", "--store", tmp_path / "s")
    assert (stopped.returncode, "Repeat the same call" in stopped.stderr) == (130, True)
    refused = in_a_process("report", tmp_path / "absent")
    assert (refused.returncode, refused.stderr.startswith("Error: "), refused.stderr.count("\n")) == (1, True, 1)


def test_plan_keeps_groups_together(tmp_path):
    (tmp_path / "groups.txt").write_bytes(b"\xef\xbb\xbf" + b"".join(b"g%d\r\n" % (row // 2) for row in range(20)))
    invoke("plan", tmp_path / "plan", "--rows", 20, "--groups", tmp_path / "groups.txt", "--n", 4)
    train = np.array(json.loads((tmp_path / "plan" / "jobs" / "supersample-0-mask-0.json").read_text())["train"])
    assert np.array_equal(train[1::2], train[::2] + 1)
    assert len(train) == 8
