import math
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mitrain.catalog.bibliography import SOURCES
from mitrain.cli.app import app
from mitrain.comparison import Comparison, Sweep
from mitrain.estimate import Interval
from mitrain.render import paper as typesetting

PAPER = r"""\documentclass[11pt,twocolumn]{article}\usepackage{booktabs,natbib}
\setlength{\textwidth}{16cm}\setlength{\columnsep}{0.6cm}
\begin{document}%s\nocite{*}\bibliographystyle{plainnat}\bibliography{mitrain}\end{document}"""


def usable(report):
    return [key for key, bound in report.bounds.items() if bound.status != "unavailable"]


def numbers(source):
    found = re.findall(r"(-?[\d.]+)(?:\{\\times\}10\^\{(-?\d+)\})?", source.replace("{,}", ""))
    return [float(f"{digits}e{power or 0}") for digits, power in found]


def rows(path):
    """Each row's name and the rest, between the rules of the first panel."""
    body = path.read_text().split(r"\midrule")[1].split(r"\bottomrule")[0]
    return [line.split(" & ") for line in body.strip().splitlines()]


SIZES = st.builds(lambda digits, power: digits * 10.0**power, st.floats(1, 10), st.integers(-12, 12))


@given(SIZES, SIZES, SIZES, st.sampled_from([-1, 0, 1]))
def test_rounding_never_shrinks_an_interval(size, below, above, sign):
    found = Interval(sign * size, sign * size - below, sign * size + above)
    value, margin = [*numbers(typesetting.measurement(found)), 0][:2]
    slack = 1e-12 * (size + margin)
    assert margin == 0 or (value - margin <= found.low + slack and value + margin >= found.high - slack)
    assert abs(value - found.value) <= max(0.0051 * size, 0.1 * margin)


def test_each_picked_bound_follows_the_measurement_of_its_design(table_report, tmp_path):
    path = table_report.save_paper(tmp_path / "my table.tex", ["xu_raginsky", "ld_mi_root", "e_cmi_kl"])
    bounds, own, other = table_report.bounds, table_report.designs["supersample"], table_report.designs["resample"]
    expected = [own.train.value, own.test.value, bounds["e_cmi_kl"].high, own.gap.value, bounds["ld_mi_root"].high]
    expected += [other.gap.value, bounds["xu_raginsky"].high]
    assert [numbers(value)[0] for _, value in rows(path)] == pytest.approx(expected, abs=0.0051)
    assert "Gap, resample" in rows(path)[-2][0]
    assert r"\ast" in rows(path)[4][1] and "pooled" in path.read_text()
    assert r"\label{tab:my-table}" in path.read_text()
    cited = re.findall(r"\\cite\{(.*?)\}", path.read_text())
    assert cited == ["hellstrom2022", "wang2023", "xu2017"]
    assert sorted(re.findall(r"@\w+\{(\w+),", (tmp_path / "mitrain.bib").read_text())) == cited


def test_tables_share_their_references_and_keep_the_users_edits(table_report, tmp_path):
    (tmp_path / "mitrain.bib").write_text("@misc{xu2017, note = {mine}}")
    for name in ("a.tex", "b.tex"):
        table_report.save_paper(tmp_path / name, ["xu_raginsky", "e_cmi_root"])
    held = (tmp_path / "mitrain.bib").read_text()
    assert re.findall(r"@\w+\{(\w+),", held) == ["xu2017", "hellstrom2022"] and "mine" in held


def test_a_sweep_has_a_row_for_each_value_and_marks_a_contradicted_audit(table_report, tmp_path):
    first, second, third = table_report.checkpoints
    sweep = Sweep(over="size", values=(5, 5, 20), reports=(first, replace(second, contradicted=True), third))
    found = rows(sweep.save_paper(tmp_path / "sweep.tex", "e_cmi_root"))
    for row, report in zip(found, sweep.reports, strict=True):
        assert 0 <= numbers(row[-1])[0] - report.bounds["e_cmi_root"].high < 0.01
        assert ("!" in row[-1]) == report.contradicted


def test_a_bound_that_cannot_be_shown_is_refused(table_report, tmp_path, refused):
    with refused("no_such_bound", key="ecmi"):
        table_report.save_paper(tmp_path / "a.tex", ["ecmi"])
    with refused("bound_not_shown", reason=table_report.bounds["interpolating"].reason):
        table_report.save_paper(tmp_path / "a.tex", ["interpolating"])
    assert not list(tmp_path.iterdir())


def test_the_command_line_picks_bounds_and_checks_them_first(tmp_path):
    def run(*more):
        command = ["vc", "thresholds", "--n", 6, "--supersamples", 2, "--jobs", 1, *more]
        return CliRunner().invoke(app, list(map(str, command)))

    assert run("--bounds", "vc").exception.code == "bounds_without_paper"
    refused = run("--paper", tmp_path / "a.tex", "--bounds", "vc,typo")
    assert refused.exception.code == "no_such_bound" and not refused.stdout
    assert run("--paper", tmp_path / "a.tex", "--bounds", "vc,cmi_root").exit_code == 0
    assert re.findall(r"\\cite\{(.*?)\}", (tmp_path / "a.tex").read_text()) == ["mohri2018", "steinke2020"]


def test_a_citation_leads_back_to_one_source():
    assert len({source.cited for source in SOURCES.values()}) == len(SOURCES)
    assert all(source.bibtex(key).isascii() for key, source in SOURCES.items())


def has_latex():
    programs = all(map(shutil.which, ("pdflatex", "bibtex", "kpsewhich")))
    return programs and subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode == 0


@pytest.mark.skipif(not has_latex(), reason="LaTeX with booktabs is not installed")
def test_latex_sets_every_table_within_a_narrow_column(table_report, erm_report, text, tmp_path):
    extreme = replace(table_report.risks.gap, value=-1.234e-11, low=-3e-11, high=math.inf)
    odd = replace(table_report, designs={"supersample": replace(table_report.risks, gap=extreme)})
    names = {text: table_report, "HistGradientBoostingClassifier(max_depth=3)": odd, "[WWWWWWWWWWWW]": table_report}
    results = [
        table_report,
        erm_report,
        Sweep(over="learning_rate_init", values=tuple(range(30)), reports=table_report.checkpoints * 10),
        Comparison(reports=names, differences=(), conclusion=""),
    ]
    (tmp_path / "mitrain.bib").write_text("\n".join(source.bibtex(key) for key, source in SOURCES.items()))
    body = ""
    for place, result in enumerate(results):
        every = usable(erm_report if result is erm_report else table_report)
        for name, bounds in ((f"usual_{place}", None), (f"every_{place}", every)):
            result.save_paper(tmp_path / f"{name}.tex", bounds)
            body += rf"\input{{{name}}}\ref{{tab:{name}}}\clearpage"
    (tmp_path / "paper.tex").write_text(PAPER % body)
    latex = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "paper"]
    for command in (latex, ["bibtex", "paper"], latex, latex):
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
        assert run.returncode == 0 and "Warning--" not in run.stdout, run.stdout
    assert not re.findall("Overfull.*|.*undefined.*|.*too large.*|.*multiply.*", run.stdout.split("paper.bbl")[0])
