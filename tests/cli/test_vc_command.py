import json
import math

import pytest
from typer.testing import CliRunner

from mitrain import InputError
from mitrain.cli.app import app


def run(arguments, *more):
    return CliRunner().invoke(app, ["vc", *arguments.split(), *map(str, more)], catch_exceptions=False).stdout


def test_the_default_output_is_short():
    text = run("thresholds --n 200 --noise 0.1 --supersamples 3")
    assert len(text.splitlines()) <= 25 and len(text.split()) <= 120
    assert all(name in text for name in ("I(W;S)", "CMI", "e-CMI"))


def test_details_show_every_theorem_beside_the_gap():
    text = run("thresholds --n 200 --noise 0.1 --supersamples 3 --details")
    for words in ("measured", "Gap ≤", "Rademacher", "Fast rate", "Un-expected", "(1.25, 1)"):
        assert words in text


def test_json_flags_the_leaky_erm():
    report = json.loads(run("intervals --k 1 --n 10 --erm leaky --masks all --supersamples 2 --json"))
    assert report["information"]["cmi"]["value"] == pytest.approx(10 * math.log(2))
    assert (report["verdict"], report["cap"]) == ("above", pytest.approx(math.log(1 + 20 + 190)))


def test_a_finite_class_comes_from_a_file(tmp_path, refused):
    (path := tmp_path / "class.csv").write_text("0,0,1\n0,1,1\n1,0,0\n1,1,0\n")
    assert json.loads(run("finite --n 4 --supersamples 2 --json --predictions", path))["setup"]["dimension"] == 2
    for text in ("", "a,b\n0,1\n"):
        path.write_text(text)
        with refused("bad_predictions"):
            run("finite --predictions", path)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("circles", "no_class_called"),
        ("thresholds --k 2", "stray_flag"),
        ("finite", "needs_predictions"),
        ("thresholds --n 40 --masks all", "too_many_fits"),
    ],
)
def test_bad_options_are_refused(arguments, code, refused):
    with refused(code):
        run(arguments)


def test_noise_that_leaves_no_signal_is_refused():
    with pytest.raises(InputError):
        run("thresholds --noise 0.5")
