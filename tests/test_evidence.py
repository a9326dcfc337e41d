"""The script that writes the evidence page, and the form of that page."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GOOD, BAD = 'python -c "print(6 * 7)"', 'python -c "print(6 * 7); 1 / 0"'


@pytest.fixture
def evidence(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("tasks.evidence")


def test_a_command_replaces_its_own_block_unless_it_fails(evidence, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evidence, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(evidence, "get_cpu_info", lambda: {"brand_raw": "Abacus"})
    monkeypatch.setattr(evidence, "_git", lambda *arguments: "abc1234" if arguments[0] == "rev-parse" else "")
    kept = f"Before\n<!-- run: {BAD} -->\nkept\n<!-- end -->\nBetween\n"
    evidence.PAGE.write_text(f"{kept}<!-- run: {GOOD} -->\nstale\n<!-- end -->\nAfter\n", "utf-8")

    assert evidence.main(["print"]) == 1
    page = evidence.PAGE.read_text("utf-8")
    assert page.startswith(f"{kept}<!-- run: {GOOD} -->\n\n42\n\n*`{GOOD}`: ")
    assert page.endswith("<!-- end -->\nAfter\n")
    assert "Abacus, commit abc1234." in page
    assert "stale" not in page
    assert "ZeroDivisionError" in capsys.readouterr().err

    assert evidence.main([]) == 0
    assert [line.split()[0].isdigit() for line in capsys.readouterr().out.splitlines()] == [False, True]


def test_every_entry_of_the_page_has_its_script_and_says_whether_it_was_tuned(evidence):
    page = evidence.PAGE.read_text("utf-8")
    assert not re.findall(r"^\|.*\d.*", evidence.BLOCK.sub("", page), re.MULTILINE), "a table that no script writes"
    for entry in page.split("\n### ")[1:]:
        commands = [shlex.split(block["command"]) for block in evidence.BLOCK.finditer(entry)]
        assert commands and "Tuned on these cases:" in entry, entry.splitlines()[0]
        for command in commands:
            words = command[command.index("python") :]
            script = f"{words[2].replace('.', '/')}.py" if words[1] == "-m" else words[1]
            assert (ROOT / script).exists()
