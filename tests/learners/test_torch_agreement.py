"""Batched runs, separate runs and a plain torch loop train the same weights."""

import copy
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from mitrain.errors import InputError
from mitrain.learners import TorchSGD
from mitrain.learners.batches import NO_ROW
from mitrain.learners.networks import training
from mitrain.learners.networks.dense import ACTIVATIONS
from mitrain.learners.networks.optimizers import ELEMENTWISE
from mitrain.learners.networks.selection import route_for

slow = partial(pytest.param, marks=pytest.mark.slow)


def samples(tokens=False):
    """Token 0 comes only in the middle batch, which no trial sees."""
    rng, found = np.random.default_rng(0), []
    for _ in range(3):
        inputs = rng.integers(1, 5, size=(12, 8)) if tokens else rng.normal(size=(12, 8))
        inputs[4:8, -2:] = 0
        found.append((torch.tensor(inputs), torch.tensor(rng.permutation(12) % 3)))
    return found


def fit(learner, data):
    return [out for _, _, out in learner.fit_many(data, [np.random.default_rng(i) for i in range(len(data))])]


def plain_loop(start, sample, optimizer, criterion=functional.cross_entropy):
    module = copy.deepcopy(start).train()
    steps = optimizer([weight for weight in module.parameters() if weight.requires_grad])
    for rows in torch.arange(12).split(4):
        steps.zero_grad()
        criterion(module(sample[0][rows]), sample[1][rows]).backward()
        steps.step()
    return module.eval()


def assert_all_agree(start, data, optimizer=None, **options):
    optimizer = optimizer or partial(torch.optim.SGD, lr=0.3)
    criterion = options.get("criterion", functional.cross_entropy)
    expected = [plain_loop(start, sample, optimizer, criterion) for sample in data]
    learner = TorchSGD(lambda: start, epochs=1, batch_size=4, order="fixed", optimizer=optimizer, **options)
    for size in (1, 3):
        for trained, module, (X, _) in zip(fit(replace(learner, chunk_size=size), data), expected, data, strict=True):
            np.testing.assert_allclose(trained.weights, parameters_to_vector(module.parameters()).detach(), atol=1e-6)
            torch.testing.assert_close(trained.hypothesis(X), copy.deepcopy(module)(X), atol=1e-6, rtol=0)


def around(layer, shape=(8,), tokens=False):
    torch.manual_seed(0)
    stem = [] if tokens else [nn.Linear(8, 8), nn.Unflatten(1, shape)]
    module = nn.Sequential(*stem, layer(), nn.Flatten(), nn.LazyLinear(3)).double().eval()
    with torch.no_grad():
        module(samples(tokens)[0][0])
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_are_picked_from_images_of_any_type_and_layout(dtype):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Flatten(), nn.Linear(8, 3)).to(dtype)
    data = [(X.view(12, 2, 2, 2).to(dtype, memory_format=torch.channels_last), y) for X, y in samples()]
    learner = TorchSGD(lambda: start, epochs=1, batch_size=4, order="fixed", lr=0.3)
    for trained, sample in zip(fit(learner, data), data, strict=True):
        expected = parameters_to_vector(plain_loop(start, sample, partial(torch.optim.SGD, lr=0.3)).parameters())
        np.testing.assert_allclose(trained.weights, expected.detach().float(), atol=2 * torch.finfo(dtype).eps)


class First(nn.Module):
    def __init__(self, layer, copies=1):
        super().__init__()
        self.layer, self.copies = layer, copies

    def forward(self, inputs):
        outputs = self.layer(*[inputs] * self.copies)
        return outputs[0] if isinstance(outputs, tuple) else outputs


class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, inputs):
        return inputs


class Sometimes(Spare):
    def forward(self, inputs):
        return inputs * self.unused.sum() if inputs[0, 0] > 0 else inputs


LINE, SQUARE, CUBE = (2, 4), (2, 2, 2), (1, 2, 2, 2)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_a_perceptron_with_any_activation_is_batched_by_hand(kind):
    torch.manual_seed(0)
    first, second = (kind(0.1, -1) if kind is nn.Threshold else kind() for _ in range(2))
    second.inplace = hasattr(second, "inplace")
    start = nn.Sequential(nn.Linear(8, 6), first, nn.Linear(6, 5, bias=False), second, nn.Linear(5, 3)).double()
    assert_all_agree(start, samples(), engine="dense")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(2, 2, 3, padding=1, groups=2, padding_mode="circular"), LINE),
        (lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True), LINE),
        (lambda: nn.BatchNorm1d(2, momentum=None), LINE),
        (lambda: First(nn.GRU(4, 3, batch_first=True)), LINE),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4)), (8,)),
        slow(nn.GLU, (8,)),
        slow(nn.PReLU, (8,)),
        slow(lambda: nn.Softmax(1), (8,)),
        slow(lambda: nn.Conv2d(2, 3, 2, padding=1, padding_mode="reflect"), SQUARE),
        slow(lambda: nn.Conv3d(1, 2, 2), CUBE),
        slow(lambda: nn.ConvTranspose1d(2, 2, 2, stride=2), LINE),
        slow(lambda: nn.ConvTranspose2d(2, 2, 2, groups=2), SQUARE),
        slow(lambda: nn.BatchNorm2d(2), SQUARE),
        slow(lambda: nn.BatchNorm3d(1), CUBE),
        slow(lambda: nn.GroupNorm(1, 2), LINE),
        slow(lambda: nn.LayerNorm(4), LINE),
        slow(lambda: nn.RMSNorm(4), LINE),
        slow(lambda: nn.LocalResponseNorm(2), LINE),
        slow(lambda: nn.MaxPool1d(2), LINE),
        slow(lambda: nn.MaxPool2d(2), SQUARE),
        slow(lambda: nn.AvgPool2d(2, padding=1), SQUARE),
        slow(lambda: nn.AdaptiveAvgPool1d(3), LINE),
        slow(lambda: nn.AdaptiveMaxPool2d(1), SQUARE),
        slow(lambda: nn.Upsample(scale_factor=2, mode="bilinear"), SQUARE),
        slow(lambda: nn.PixelUnshuffle(2), SQUARE),
        slow(lambda: nn.Unfold(2, padding=1), SQUARE),
        slow(lambda: First(nn.Bilinear(8, 8, 3), copies=2), (8,)),
        slow(lambda: First(nn.RNN(4, 3, batch_first=True, bidirectional=True)), LINE),
        slow(lambda: First(nn.LSTM(4, 3, 2, batch_first=True)), LINE),
        slow(lambda: First(nn.LSTMCell(8, 3)), (8,)),
        slow(lambda: nn.GRUCell(8, 3), (8,)),
        slow(lambda: First(nn.MultiheadAttention(4, 2, batch_first=True), copies=3), LINE),
        slow(lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True), LINE),
        slow(lambda: First(nn.TransformerDecoderLayer(4, 2, 8, dropout=0, batch_first=True), copies=2), LINE),
        slow(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)), (8,)),
        slow(lambda: nn.utils.parametrizations.orthogonal(nn.Linear(8, 4)), (8,)),
    ],
)
def test_standard_layers(layer, shape):
    assert_all_agree(around(layer, shape), samples())


@pytest.mark.parametrize(
    ("layer", "clip"),
    [
        (partial(nn.Embedding, padding_idx=0), None),
        (partial(nn.Embedding, padding_idx=-5), 1e6),
        (partial(nn.Embedding, scale_grad_by_freq=True), None),
        (partial(nn.Embedding, max_norm=1.0), None),
        (partial(nn.Embedding, sparse=True), 1e6),
        (partial(nn.EmbeddingBag, padding_idx=0), None),
        (partial(nn.EmbeddingBag, sparse=True), 1e6),
    ],
)
def test_embeddings(layer, clip):
    assert_all_agree(around(lambda: layer(5, 2), tokens=True), samples(tokens=True), clip=clip)


def test_a_padding_row_does_not_stop_batching():
    start = around(lambda: nn.Embedding(5, 2, padding_idx=0), tokens=True)
    assert TorchSGD(lambda: start, steps=1, lr=0.1).runs_per_batch(samples(tokens=True)[0]) > 1


@pytest.mark.parametrize("layer", [Spare, slow(Sometimes), slow(nn.Tanh)])
@pytest.mark.parametrize(
    "kind", [kind if kind is torch.optim.AdamW else slow(kind) for kind in (*ELEMENTWISE, torch.optim.Adafactor)]
)
def test_optimizers_leave_unused_weights_alone(kind, layer):
    decay = {} if kind is torch.optim.Rprop else {"weight_decay": 0.5}
    assert_all_agree(around(layer), samples(), partial(kind, lr=0.05, **decay))


class Signs(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.sub_(0.1 * weight.grad.sign())


class Clipped(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


def clipped_by_a_hook(weights):
    def clip(*_):
        nn.utils.clip_grad_norm_(weights, 0.1)

    optimizer = torch.optim.SGD(weights, lr=0.3)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def without_a_rate(weights):
    optimizer = Signs(weights)
    optimizer.param_groups[0]["lr"] = None
    return optimizer


@pytest.mark.parametrize("optimizer", [Signs, partial(Clipped, lr=0.3), clipped_by_a_hook, without_a_rate])
def test_an_optimizer_finds_the_gradients_in_place(optimizer):
    assert_all_agree(around(nn.Tanh), samples(), optimizer)


def test_a_sharpness_aware_step_gets_the_gradients_and_a_closure():
    class Sharp(torch.optim.SGD):
        def step(self, closure=None):
            (weight,) = self.param_groups[0]["params"]
            ascent = 0.5 * weight.grad
            weight.data += ascent
            closure()
            weight.data -= ascent
            super().step()

    start = nn.Linear(1, 1, bias=False)
    nn.init.ones_(start.weight)
    # The loss is w², so the ascent leads from 1 to 2, where the gradient is 4.
    trained = fit(TorchSGD(lambda: start, steps=1, lr=0.1, optimizer=Sharp), [(np.ones((1, 1)), [0.0])])[0]
    assert trained.weights == pytest.approx([0.6])


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
def test_every_run_resumes_from_the_same_optimizer_state(kind):
    start, data = around(nn.Tanh), samples()
    earlier = kind(copy.deepcopy(start).parameters(), lr=0.05)
    for weight in earlier.param_groups[0]["params"]:
        weight.grad = torch.ones_like(weight)
    earlier.step()

    def resumed(weights, read=lambda state: state):
        optimizer = kind(weights)
        optimizer.load_state_dict(read(earlier.state_dict()))
        return optimizer

    expected = [plain_loop(start, sample, partial(resumed, read=copy.deepcopy)) for sample in data]
    learner = TorchSGD(lambda: start, epochs=1, batch_size=4, order="fixed", optimizer=resumed)
    for trained, module in zip(fit(learner, data), expected, strict=True):
        np.testing.assert_allclose(trained.weights, parameters_to_vector(module.parameters()).detach())


def test_unused_weights_under_clip_and_weight_decay():
    start, data = around(Spare), samples()
    assert_all_agree(start, data, partial(torch.optim.AdamW, lr=0.05, weight_decay=0.5), clip=1e6)
    learner = TorchSGD(lambda: start, steps=2, lr=0.5, weight_decay=0.2)
    assert fit(learner, data)[0].hypothesis.module[2].unused.tolist() == [1, 1, 1]
    # Which weights a batch uses may depend on its data, and the bounds on noisy steps count only the gradient.
    noisy = fit(replace(learner, step_noise=1e-9), data)[0]
    np.testing.assert_allclose(noisy.hypothesis.module[2].unused.detach(), 0.9**2, atol=1e-7)


WEIGHTS = torch.tensor([0.1, 0.0, 3.0]).double()


@pytest.mark.parametrize("layer", [nn.Tanh, Sometimes])
@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(WEIGHTS),
        slow(nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)),
        slow(nn.CrossEntropyLoss(ignore_index=1)),
        type("Balanced", (nn.CrossEntropyLoss,), {})(WEIGHTS),
        slow(nn.NLLLoss(WEIGHTS)),
        slow(nn.MultiMarginLoss(weight=WEIGHTS, reduction="sum")),
    ],
)
def test_clip_applies_to_each_examples_share_of_a_weighted_loss(criterion, layer):
    start, (X, y) = around(layer), samples()[0]
    X[:, :] = X.abs() * torch.sign(start[0].weight[0].detach()) * 3  # `Sometimes` then takes one branch throughout.
    outputs, weights = start(X), list(start.parameters())
    (signals,) = torch.autograd.grad(criterion(outputs, y), outputs)
    shares = torch.stack(
        [
            parameters_to_vector(torch.autograd.grad(row @ (12 * signal), weights, retain_graph=True))
            for row, signal in zip(outputs, signals, strict=True)
        ]
    )
    norms = shares.norm(dim=1, keepdim=True)
    clip = float(norms.mean())
    expected = parameters_to_vector(weights) - (shares * (clip / norms).clamp(max=1)).mean(0)
    trained = fit(TorchSGD(lambda: start, steps=1, lr=1.0, criterion=criterion, clip=clip), [(X, y)])[0]
    np.testing.assert_allclose(trained.weights, expected.detach(), atol=1e-10)


def test_clip_refuses_to_change_a_loss():
    start = around(nn.Tanh)
    learner = TorchSGD(lambda: start, steps=1, lr=1.0, clip=1e6)
    with pytest.raises(InputError, match="class weights"):
        fit(replace(learner, criterion=partial(functional.cross_entropy, weight=WEIGHTS + 1)), samples())


def test_clipped_sparse_gradients_equal_dense_ones_and_stay_sparse():
    def learner(sparse, **options):
        return TorchSGD(
            lambda: nn.EmbeddingBag(5, 3, sparse=sparse), steps=3, batch_size=4, lr=0.1, clip=0.1, **options
        )

    data = samples(tokens=True)[:1]
    sparse, dense = (fit(learner(sparse, weight_decay=0.1), data)[0].weights for sparse in (True, False))
    np.testing.assert_allclose(sparse, dense, atol=1e-6)
    assert np.isfinite(fit(learner(True, optimizer=torch.optim.SparseAdam), data)[0].weights).all()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_layer_keeps_its_dropout_mask(reentrant):
    class Recomputed(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.drop = nn.Parameter(torch.ones(200)), nn.Dropout(0.5)

        def forward(self, inputs):
            return checkpoint(self.drop, self.scale * inputs, use_reentrant=reentrant)

    # The gradient is the output times the mask. Under a second mask, a quarter of the weights would move.
    learner = TorchSGD(Recomputed, steps=1, lr=1.0, criterion=lambda outputs, _: outputs.square().sum() / 8)
    assert np.mean(fit(learner, [(np.ones((1, 200)), [0.0])])[0].weights == 0) == pytest.approx(0.5, abs=0.11)


def test_runs_do_not_share_draws_from_pythons_generator():
    class Scaled(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs * random.random() if self.training else inputs)

    start, data = Scaled(8, 3).double(), samples()[:1] * 3
    together, alone = (fit(TorchSGD(lambda: start, steps=2, lr=0.1, chunk_size=size), data) for size in (3, 1))
    np.testing.assert_array_equal(together[2].weights, alone[2].weights)
    assert not np.allclose(together[0].weights, together[1].weights)


def test_a_change_to_the_module_is_noticed_by_the_same_learner():
    start, data = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 3)), samples()
    learner = TorchSGD(lambda: start, steps=1, lr=0.1)
    assert route_for(learner, data[0], learner._plan(12)).engine == "dense"
    start[1] = nn.Softmax(1)
    assert route_for(learner, data[0], learner._plan(12)).engine == "vmap"


@pytest.mark.parametrize(("activation", "clip"), [(nn.Tanh, None), (nn.Tanh, 0.5), (nn.GELU, None), (nn.GELU, 0.5)])
def test_a_poisson_step_is_the_sum_of_its_rows_over_the_expected_size(activation, clip, monkeypatch):
    start, data = nn.Sequential(nn.Linear(8, 4), activation(), nn.Linear(4, 3)).double(), samples()
    rows = np.array([[3, 5, 9], [7, NO_ROW, NO_ROW], [NO_ROW] * 3])
    drawn = iter(rows)
    monkeypatch.setattr(training, "batch_rows", lambda rngs, *_: iter([np.array([next(drawn) for _ in rngs])]))
    learner = TorchSGD(lambda: start, steps=1, batch_size=2, order="poisson", lr=1.0, clip=clip, weight_decay=0.1)
    for trained, (X, y), own in zip(fit(learner, data), data, rows, strict=True):
        expected = 0.9 * parameters_to_vector(start.parameters())
        for row in own[own != NO_ROW]:
            loss = functional.cross_entropy(start(X[row]), y[row])
            gradient = parameters_to_vector(torch.autograd.grad(loss, start.parameters()))
            expected = expected - gradient * (1 if clip is None else min(1, clip / gradient.norm())) / 2
        np.testing.assert_allclose(trained.weights, expected.detach(), atol=1e-12)


def test_hooks_on_all_modules_or_all_optimizers_apply_to_each_run():
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.05)

    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    with register_optimizer_step_pre_hook(clip):
        assert_all_agree(start, samples())
    with nn.modules.module.register_module_forward_hook(
        lambda layer, _, out: 2 * out if type(layer) is nn.Linear else None
    ):
        assert_all_agree(start, samples())
