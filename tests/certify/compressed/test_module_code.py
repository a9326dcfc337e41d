import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mitrain.certify import load_compressed
from mitrain.certify.compressed.model import Parameterization
from mitrain.errors import InputError

FIXTURE = Path(__file__).with_name("compressed_format_1.code")


def make(activation=nn.ReLU, width=12, after=nn.Identity):
    return nn.Sequential(nn.Linear(4, width), activation(), nn.Linear(width, 3), after())


def test_format_1_still_opens():
    """The fixture uses adapters within a subspace, and is never regenerated."""
    expected = json.loads(FIXTURE.with_suffix(".json").read_text())
    model = load_compressed(FIXTURE, make)
    assert model(expected["rows"]).numpy() == pytest.approx(np.array(expected["outputs"]), rel=1e-4, abs=1e-4)
    assert model.bits == 8 * FIXTURE.stat().st_size


def reseeded():
    torch.manual_seed(7)
    return make()


def partly_frozen():
    module = make()
    module[0].bias.requires_grad_(False)
    return module


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: make(width=13), "other shapes or other weights"),
        (reseeded, "other shapes or other weights"),
        (partly_frozen, "other shapes or other weights"),
        (lambda: make(nn.Tanh), "another function"),
        (lambda: make(nn.ELU), "another function"),
        (lambda: make(after=lambda: nn.Softmax(1)), "another function"),
        (lambda: nn.Linear(5, 3), r"rows of shape \(4,\)"),
    ],
)
def test_another_factory_is_refused(other, message):
    with pytest.raises(InputError, match=f"compressed_format_1.*{message}"):
        load_compressed(FIXTURE, other)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Check the path"),
        (b"", "holds no code"),
        (b"{}", "holds no code"),
        (FIXTURE.read_bytes()[:-1], "damaged"),
    ],
)
def test_other_files_are_refused(content, message, tmp_path):
    if content is not None:
        (tmp_path / "model").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_compressed(tmp_path / "model", make)


@settings(max_examples=25)
@given(st.integers(0, 3), st.integers(0, 9), st.integers(0, 2**64))
def test_changes_have_the_stated_rank_and_dimension(rank, subspace, seed):
    rng = np.random.default_rng(seed)
    start = [torch.tensor(rng.normal(size=shape)) for shape in ((12, 2, 5), (12,))]
    layout = Parameterization(start, rank=rank, subspace=subspace, seed=seed)
    assert all(map(torch.equal, layout.weights(torch.zeros(layout.changes + 4))[0], start))
    codes = np.hstack([rng.integers(-9, 9, size=(20, layout.changes)), np.zeros((20, 4))])
    changes = torch.stack([layout.weights(torch.tensor(code))[0][0] - start[0] for code in codes])
    if rank:
        assert torch.linalg.matrix_rank(changes.flatten(2), rtol=1e-9).max() <= rank
    elif subspace:
        assert 0 < torch.linalg.matrix_rank(changes.flatten(1), rtol=1e-9) <= subspace


@pytest.mark.parametrize(("rank", "subspace"), [(0, 0), (2, 0), (0, 5), (2, 5)])
def test_the_gradient_by_the_numbers_is_that_of_autograd(rank, subspace):
    rng = np.random.default_rng(0)
    start, slopes = ([torch.tensor(rng.normal(size=shape)) for shape in ((12, 2, 5), (12,), ())] for _ in range(2))
    layout = Parameterization(start, rank=rank, subspace=subspace, seed=0)
    numbers = torch.tensor(rng.normal(size=layout.changes + 6), requires_grad=True)
    weights, backward = layout.weights(numbers)
    torch.testing.assert_close(backward(slopes), torch.autograd.grad(weights, numbers, slopes)[0])
