"""Files that claim more than they hold, or that are mangled, are refused before they cost memory or time."""

import io
import json
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import torch

from mitrain import InputError, files
from mitrain.certify import load_compressed, load_predictor
from mitrain.certify.coding import Writer, seal
from mitrain.certify.compressed.model import Start
from mitrain.certify.teachers.network import load_network


def module():
    return torch.nn.Linear(3, 2)


@pytest.mark.parametrize(
    ("descr", "shape"), [("<f8", (10**12,)), ("<f8", (10**12, 0)), ("<U0", (10**12,)), ("<U100000000", (100,))]
)
def test_an_npz_that_claims_terabytes_is_refused(tmp_path, descr, shape):
    np.lib.format.write_array_header_1_0(head := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("shift.npy", head.getvalue())
    with pytest.raises(InputError, match="the limit"):
        files.read_npz(tmp_path / "a.npz")
    with pytest.raises(InputError, match="the limit"):
        load_predictor(tmp_path / "a.npz", module)


def test_only_a_file_that_grows_when_unpacked_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_UNPACKED", 1000)
    np.savez(tmp_path / "plain.npz", a=np.zeros(10_000))
    np.savez_compressed(tmp_path / "packed.npz", a=np.zeros(10_000))
    assert files.read_npz(tmp_path / "plain.npz")["a"].shape == (10_000,)
    with pytest.raises(InputError, match="the limit"):
        files.read_npz(tmp_path / "packed.npz")


def coded(kind, *counts, rest=()):
    writer = Writer()
    writer.counts(*counts)
    writer.group(rest)
    return seal(kind, writer)


@pytest.mark.parametrize("counts", [(0, 0, 0, 1, 10**12), (0, 0, 0, 1, 0, 10**12), (0, 0, 10**12, 1, 0, 3)])
def test_a_compressed_model_of_absurd_size_is_refused(tmp_path, counts):
    (tmp_path / "m").write_bytes(coded("compressed module", *counts))
    with pytest.raises(InputError):
        load_compressed(tmp_path / "m", module)


class Attending(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 1)

    def forward(self, x):
        return super().forward(x).flatten(1) @ torch.ones(x[0].numel(), x[0].numel(), device=x.device)


def convolution(channels=512):
    return torch.nn.Sequential(torch.nn.Conv2d(1, channels, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())


@pytest.mark.parametrize(
    ("make", "side", "message"),
    [
        (convolution, 1400, "A layer would hold"),
        (Attending, 1000, "A layer would hold"),
        (convolution, 4096, "A row has"),
        (lambda: torch.nn.Conv2d(1, 4, 1), 1000, "A row's output"),
    ],
)
def test_rows_that_would_make_a_module_ask_for_gigabytes_are_refused(tmp_path, make, side, message):
    (tmp_path / "m").write_bytes(coded("compressed module", 0, 0, 0, 1, 2, 1, side, side))
    with pytest.raises(InputError, match=message):
        load_compressed(tmp_path / "m", make)
    header = json.dumps({"content": "mitrain certified predictor", "format": 2})
    np.savez(tmp_path / "p.npz", header=header, blank=np.zeros((1, 1, side, side), bool))
    with pytest.raises(InputError, match=message):
        load_predictor(tmp_path / "p.npz", make)


def test_trying_long_rows_for_size_leaves_the_start_as_it_is(monkeypatch):
    def lazy():
        return torch.nn.Sequential(convolution(3), torch.nn.LazyLinear(2))

    blank = torch.zeros(1, 1, 70, 70)
    tried = Start.build(lazy, 0, blank, classifies=True)
    monkeypatch.setattr("mitrain.certify.examples._SHORT_ROW", blank.numel())
    torch.testing.assert_close(tried.weights, Start.build(lazy, 0, blank, classifies=True).weights, rtol=0, atol=0)


@pytest.mark.parametrize("counts", [(2, 2, 3, 10**12, 0), (10**12, 2, 3, 0, 0), (2, 2, 3, 1, 1, 10**12)])
def test_a_teacher_of_absurd_size_is_refused(tmp_path, counts):
    (tmp_path / "t").write_bytes(coded("quantized network", *counts))
    with pytest.raises(InputError):
        load_network(tmp_path / "t")


@pytest.mark.parametrize("rescaling", [([10**30], [0], 0), ([0], [10**400], 0), ([0], [0], -(10**12))])
def test_a_teachers_rescaling_must_fit_floats(tmp_path, rescaling):
    network = {"format": 1, "prior": {"inputs": 1, "hidden": []}, "parameters": [1, 0, 1]}
    network["rescaling"] = dict(zip(["exponents", "offsets", "shrink"], rescaling, strict=True))
    (tmp_path / "t.json").write_text(json.dumps({"network": network}))
    with pytest.raises(InputError):
        load_network(tmp_path / "t.json")


class Mangled:
    """Stands in for a writer, so that a code with one changed byte still gets a valid checksum."""

    def __init__(self, file, rng):
        self.code = bytearray(file[2:-2])
        self.code[rng.integers(len(self.code))] = rng.integers(256)

    def finish(self):
        return bytes(self.code)


def test_mangled_codes_are_read_or_refused(tmp_path, rounds=40):
    rng, path = np.random.default_rng(0), tmp_path / "code"
    start = Start.build(module, 0, torch.zeros(1, 3), classifies=True)
    model = start.encode(start.layout(0, 0), rng.integers(-2, 3, size=12))
    teacher = coded("quantized network", 2, 2, 3, 1, 0, 2, rest=[1, 0, -1] * 4)
    for _ in range(rounds):
        path.write_bytes(seal("compressed module", Mangled(model, rng)))
        with suppress(InputError):
            load_compressed(path, module)
        path.write_bytes(seal("quantized network", Mangled(teacher, rng)))
        with suppress(InputError):
            network = load_network(path)
            network.predict(np.ones((1, network.prior.inputs)))
