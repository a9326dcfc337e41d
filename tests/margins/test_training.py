import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mitrain import InputError, Loss, audit
from mitrain.learners import TorchSGD
from mitrain.margins import AllLayerMarginLoss, JacobianLoss, jacobian_penalty, measure

NORMS = [nn.BatchNorm1d, nn.LayerNorm, lambda width: nn.GroupNorm(2, width)]


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(6, 4).double(), torch.randint(3, (6,))


def network(norm):
    parts = [nn.Linear(4, 6), norm(6), nn.ELU(inplace=True), nn.Linear(6, 8), norm(8), nn.Tanh(), nn.Linear(8, 3)]
    model = nn.Sequential(*parts).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def margin(logits, label):
    return logits[label] - max(logit for c, logit in enumerate(logits) if c != label)


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def looped_squares(model, x, y):
    """Squared margin gradients, one example at a time, with the batch's statistics written out."""
    first = model[:2](x)
    before = model[2:4](first.clone())
    squares = []
    for row, label in enumerate(y):
        a = first[row].clone()
        z = model[2:4](a.clone())
        if isinstance(model[4], nn.BatchNorm1d):
            b = (z - before.mean(0)) / (before.var(0, correction=0) + 1e-5).sqrt() * model[4].weight + model[4].bias
        else:
            b = model[4](z[None])[0]
        slopes = torch.autograd.grad(margin(model[5:](b), label), [a, b], create_graph=True)
        squares += [slope.square().sum() for slope in slopes]
    return torch.stack(squares)


@pytest.mark.parametrize("norm", NORMS)
def test_penalty_and_its_gradient_match_a_per_example_loop(norm, batch):
    model, (x, y) = network(norm), batch
    threshold = float(looped_squares(model, x, y).detach().quantile(0.4))

    def expected():
        squares = looped_squares(model, x, y)
        return cross_entropy(model(x), y) + 0.3 * squares[squares >= threshold].sum() / 6

    shared = JacobianLoss(strength=0.3, threshold=threshold)(model, x, y)
    added = cross_entropy(model(x), y) + jacobian_penalty(model, x, y, strength=0.3, threshold=threshold)
    for loss in shared, added:
        assert_close(loss, expected())
        assert_close(gradients(loss, model), gradients(expected(), model))


@pytest.mark.parametrize("norm", NORMS)
def test_penalty_is_per_example(norm, batch):
    model, (x, y) = network(norm), batch
    assert_close(jacobian_penalty(model, x.repeat(3, 1), y.repeat(3)), jacobian_penalty(model, x, y))
    squares = measure(model, x, y).margin_gradient_norm ** 2
    with torch.no_grad():
        penalty = jacobian_penalty(model.eval(), x, y, strength=1, threshold=0)
    assert penalty.item() == pytest.approx(squares.sum() / 6)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.ReLU6])
@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm])
def test_the_penaltys_gradient_through_piecewise_linear_layers(activation, norm, batch):
    model, (x, y) = network(norm), batch
    model[2], model[5] = activation(), activation()
    expected = looped_squares(model, x, y).sum() / 6
    penalty = jacobian_penalty(model, x, y, strength=1, threshold=0, layers=["1", "4"])
    found = gradients(penalty, model)
    assert_close(found, gradients(expected, model))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (nn.GroupNorm, (2, 4)),
        (nn.GroupNorm, (1, 4, 0.1, False)),
        (nn.LayerNorm, (3,)),
        (nn.LayerNorm, ((4, 3, 3),)),
        (nn.LayerNorm, ((3, 3), 0.1, False)),
    ],
)
def test_the_gradient_through_layer_norms_matches_finite_differences(kind, arguments, layout, batch):
    parts = [part for fan_in in (2, 4) for part in (nn.Conv2d(fan_in, 4, 1), kind(*arguments), nn.ELU(True))]
    model = nn.Sequential(*parts, nn.Flatten(), nn.Linear(36, 3)).double().to(memory_format=layout)
    x = torch.randn(6, 2, 3, 3).double()
    weights = [weight for weight in model.parameters() if weight.is_contiguous()]
    objective = JacobianLoss(strength=1, threshold=0)
    assert torch.autograd.gradcheck(lambda *_: objective(model, x, batch[1]), weights, fast_mode=True)


@pytest.mark.parametrize("norm", NORMS)
def test_gradient_checkpointing_leaves_the_penalty_as_it_is(norm, batch):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model, objective = network(norm), JacobianLoss(strength=1, threshold=0)
    assert_close(gradients(objective(Checkpointed(*model), *batch), model), gradients(objective(model, *batch), model))


def test_a_linear_model_is_penalized_at_its_input(batch):
    model, (x, y) = nn.Linear(4, 1).double(), batch
    expected = binary_cross_entropy_with_logits(model(x)[:, 0], (y > 0).double()) + model.weight.square().sum()
    assert_close(JacobianLoss(strength=1, threshold=0)(model, x, y > 0), expected)


def test_attention_can_be_differentiated_twice(batch):
    encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True, norm_first=True)
    model = nn.Sequential(encoder, nn.Flatten(), nn.Linear(8, 3))
    jacobian_penalty(model, torch.randn(6, 2, 4), batch[1], threshold=0).backward()
    assert encoder.self_attn.in_proj_weight.grad.abs().sum() > 0


def test_all_layer_loss_matches_a_per_example_ascent(batch):
    model, (x, y) = network(nn.LayerNorm), batch

    def loss_at(d, h, label):
        for block, part in zip((model[:2], model[2:5], model[5:]), d.split([6, 8, 3]), strict=True):
            h = block(h.clone()) + part * h.norm()
        return cross_entropy(h, label)

    expected = 0
    for example in zip(x, y, strict=True):
        zero = torch.zeros(17, dtype=torch.float64, requires_grad=True)
        (slope,) = torch.autograd.grad(loss_at(zero, *example), zero)
        expected += loss_at(0.05 * slope / slope.norm(), *example) / 6
    loss = AllLayerMarginLoss(margin=0.05)(model, x, y)
    assert_close(loss, expected)
    assert_close(gradients(loss, model), gradients(expected, model))


@pytest.mark.parametrize(
    "objective",
    [
        JacobianLoss(strength=0),
        AllLayerMarginLoss(margin=0),
        lambda model, x, y: cross_entropy(model(x), y) + jacobian_penalty(model, x, y, strength=0),
    ],
)
def test_at_zero_a_step_is_a_plain_step(objective, batch):
    model, (x, y) = network(nn.BatchNorm1d).insert(3, nn.Dropout()), batch
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    objective(model, x, y).backward()
    torch.manual_seed(1)
    cross_entropy(twin(x), y).backward()
    assert_close(model.state_dict(), twin.state_dict())
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("objective", [JacobianLoss(threshold=0), AllLayerMarginLoss(), jacobian_penalty])
@pytest.mark.parametrize("hidden", [True, False])
def test_a_validation_loop_in_inference_mode_gets_the_same_value(objective, hidden, batch):
    model = network(nn.BatchNorm1d).eval() if hidden else nn.Linear(4, 3).double()
    with torch.inference_mode():
        value = objective(model, *(part.clone() for part in batch))
    assert value.item() == pytest.approx(objective(model, *batch).item())
    with pytest.raises(InputError, match="must be the tensor"):
        objective(model, batch[0].numpy(), batch[1])


def test_objectives_travel_to_workers_and_refuse_bad_settings():
    for objective in JacobianLoss(layers=["1"]), AllLayerMarginLoss():
        assert pickle.loads(pickle.dumps(objective)) == objective
    for kind, name in (JacobianLoss, "strength"), (JacobianLoss, "threshold"), (AllLayerMarginLoss, "margin"):
        with pytest.raises(InputError, match=f"{name} is -1"):
            kind(**{name: -1})


@pytest.mark.parametrize("objective", [JacobianLoss(strength=1.0), AllLayerMarginLoss(margin=0.2)])
def test_an_audit_trains_with_the_objective(objective):
    inputs = torch.randn(40, 4, generator=torch.Generator().manual_seed(0)).numpy()
    data = inputs, (inputs[:, 0] > 0).astype(int)

    def make():
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))

    def training_loss(objective):
        learner = TorchSGD(make, steps=15, lr=0.3, objective=objective)
        loss = Loss("log", clip=(0, 5))
        report = audit(learner, data, loss=loss, n_supersamples=2, n_masks=4, n_resamples=0, n_jobs=1)
        return report.to_dict()["designs"]["supersample"]["train"]["value"]

    assert training_loss(JacobianLoss(strength=0)) == pytest.approx(training_loss(None), rel=1e-3)
    assert training_loss(objective) != pytest.approx(training_loss(None), rel=0.05)
