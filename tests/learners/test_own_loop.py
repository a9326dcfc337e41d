"""A hand-written loop gets the bounds of the built-in learner, and loses them where it breaks their conditions."""

import numpy as np
import pytest

import mitrain
from mitrain import NoisyGradient, Trained
from mitrain.learners import NoisyGD

N, STEPS, LR, STD = 12, 6, 0.3, 0.8
LOSS = mitrain.Loss(lambda w, z: np.minimum(np.square(z - np.asarray(w)).sum(axis=1) / 8, 1), range=(0, 1))
PATH = {"clipped_steps", "negrea", "haghifam", "trajectory_cmi_root", "trajectory_cmi_kl"}
WHOLE = {"pensia", "xu_raginsky"}


def normal(size, rng):
    return rng.normal(size=(size, 2))


def gradient(w, z):
    return w - z


def audited(fit, **options):
    sizes = {"n_supersamples": 0, "n_resamples": 20} | options
    return mitrain.audit(fit, normal, n=N, loss=LOSS, n_jobs=1, smoothing=False, **sizes)


def given(report):
    return {key: bound for key, bound in report.bounds.items() if bound.status != "unavailable"}


def loop(size=4, *, order="fixed", momentum=0.0):
    def fit(z, rng):
        noisy = NoisyGradient(gradient, z, rng, clip=1.5, rate=size / N if order == "poisson" else None)
        w = velocity = np.zeros(2)
        for step in range(STEPS):
            batches = {"fixed": (step * size + np.arange(size)) % N, "replacement": rng.integers(N, size=size)}
            velocity = momentum * velocity + noisy(w, batches.get(order), noise_std=STD)
            w = w - LR * velocity
        return Trained(w, path=noisy)

    return fit


@pytest.mark.parametrize(
    ("size", "order"),
    [(4, "fixed"), (1, "fixed"), (4, "replacement"), pytest.param(4, "poisson", marks=pytest.mark.slow)],
)
def test_a_loop_gets_the_bounds_of_the_built_in_learner(size, order):
    learner = NoisyGD(
        gradient, np.zeros(2), steps=STEPS, batch_size=size, order=order, lr=LR, step_noise=LR * STD, clip=1.5
    )
    theirs, mine = (given(audited(fit, n_resamples=40)) for fit in (learner, loop(size, order=order)))
    for key in (PATH | WHOLE | {"gradient_variance", "sgld_by_example"}) & theirs.keys():
        if theirs[key].low == theirs[key].high and order != "replacement":
            assert mine[key].value == pytest.approx(theirs[key].value), key
        assert mine[key].low <= theirs[key].high + 1e-9 and theirs[key].low <= mine[key].high + 1e-9, key
    assert mine.keys() >= PATH | WHOLE and ("sgld_by_example" in mine) == (size == 1)
    assert ("gradient_variance" in mine) == (order == "fixed")


def test_momentum_changes_nothing_where_the_gradients_ignore_the_weights():
    """The path is then the same, and one example's k uses shift the released gradients by k × clip/b at most."""

    def fit(z, rng, momentum):
        noisy, w, velocity = NoisyGradient(lambda w, rows: -rows, z, rng, clip=1.0), np.zeros(2), 0
        for step in range(1, 5):
            velocity = momentum * velocity + noisy(w, [0, 0, 1], noise_std=2.0)
            w = w - velocity
            yield step, Trained(w, path=noisy)

    plain, heavy = (audited(lambda z, rng, m=m: fit(z, rng, m)) for m in (0, 0.9))
    assert heavy.information["trajectory_cmi"].value == plain.information["trajectory_cmi"].value > 0
    for steps, report in enumerate(heavy.checkpoints, 1):
        cap = steps * ((2 / 3) ** 2 + (1 / 3) ** 2) / (2 * 2.0**2) / N
        assert report.bounds["clipped_steps"].value == pytest.approx(np.sqrt(cap / 2))
    assert heavy.bounds["gradient_variance"].reason.code == "batches_overlap"


def broken(fault):
    def fit(z, rng):
        seen, centre = [], z.mean(axis=0)

        def own(w, rows):
            seen.append(rows.mean(axis=0))
            return w - rows + {"closure": centre, "batch norm": rows.mean(axis=0)}.get(fault, 0)

        sample = {"centred": z - centre, "resampled": z[rng.integers(N, size=N)]}.get(fault, z)
        source = np.random.default_rng(0) if fault == "fixed seed" else rng
        noisy = NoisyGradient(own, sample, source, clip=abs(z).max() if fault == "clip" else 3)
        w = 1e-9 * z[0] if fault == "start" else np.zeros(2)
        for _ in range(STEPS + (fault == "steps" and z[0, 0] > 0)):
            batch = {"batches": np.argsort(z[:, 0])[:4], "adaptive": np.arange(4) + 4 * (w[0] > 0)}.get(fault)
            step = noisy(w, batch, noise_std=z.std() if fault == "noise" else STD)
            if fault == "subtracted noise":
                step = step - (step - gradient(w, z).mean(axis=0))
            w = w - LR * step * (z.std() if fault == "step size" else 1)
        if fault == "second object":
            w = w - NoisyGradient(gradient, z, rng)(w, noise_std=STD)
        w = w + {"second use": 1e-9 * centre, "rare use": 1.0 * (z[0, 0] > 1)}.get(fault, 0)
        w = w + seen[-1] if fault == "side effect" else w
        return Trained(w + centre if fault == "hidden" else w, weights=w, path=noisy)

    return fit


@pytest.mark.parametrize(
    ("fault", "code"),
    {
        "start": "loop_start",
        "steps": "loop_steps",
        "batches": "loop_batches",
        "adaptive": "loop_batches",
        "noise": "loop_noise",
        "clip": "loop_settings",
        "step size": "loop_weights",
        "subtracted noise": "loop_weights",
        "fixed seed": "loop_noise_fixed",
        "second object": "loop_not_one",
        "second use": "loop_output",
        "rare use": "loop_output",
        "side effect": "loop_output",
        "hidden": "loop_output",
    }.items(),
)
def test_a_loop_that_breaks_a_condition_loses_every_bound_from_its_noise(fault, code):
    report = audited(broken(fault))
    assert {report.bounds[key].reason.code for key in PATH | {"pensia", "gradient_variance"}} == {code}
    assert "xu_raginsky" not in given(report)


@pytest.mark.parametrize(
    ("fault", "code"),
    [(f, "gradient_not_a_mean") for f in ("closure", "batch norm")]
    + [(f, "loop_rows") for f in ("centred", "resampled")],
)
def test_gradients_that_mix_examples_keep_only_the_bounds_on_the_whole_sample(fault, code):
    report = audited(broken(fault))
    assert {report.bounds[key].reason.code for key in PATH | {"gradient_variance"}} == {code}
    assert given(report).keys() >= WHOLE


def test_a_loop_keeps_its_bounds_through_a_store(tmp_path):
    report = audited(loop(momentum=0.9), n_supersamples=2, n_masks=4, store=tmp_path / "runs")
    again = mitrain.load(tmp_path / "runs")
    assert all(again.bounds[key].value == report.bounds[key].value for key in PATH | WHOLE)


def test_a_mean_gradient_is_refused():
    noisy = NoisyGradient(lambda w, z: (w - z).mean(axis=0), np.ones((2, 2)), np.random.default_rng(0))
    with pytest.raises(mitrain.InputError):
        noisy(np.zeros(2), noise_std=1)


def test_a_torch_loop_with_adam_agrees_with_numpy():
    torch = pytest.importorskip("torch")

    def fit(z, rng):
        w = {"a": torch.zeros(1, requires_grad=True), "b": torch.zeros(1, 1, requires_grad=True)}
        optimizer = torch.optim.Adam(w.values(), lr=0.1)
        rows = torch.tensor(z, dtype=torch.float32)
        noisy = NoisyGradient(lambda w, z: {"b": -z[:, 1:, None], "a": -z[:, :1]}, rows, rng, clip=1.5)
        for batch in torch.arange(N).split(4):
            for name, part in noisy(w, batch, noise_std=STD).items():
                w[name].grad = part
            optimizer.step()
        return Trained(np.array([part.item() for part in w.values()]), path=noisy)

    def plain(z, rng):
        noisy = NoisyGradient(lambda w, z: -z, z, rng, clip=1.5)
        return Trained(sum(noisy(np.zeros(2), slice(at, at + 4), noise_std=STD) for at in (0, 4, 8)), path=noisy)

    mine, theirs = audited(fit).bounds, audited(plain).bounds
    for key in PATH - {"trajectory_cmi_kl"} | WHOLE:
        assert mine[key].value == pytest.approx(theirs[key].value, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("leaks", [False, True])
def test_an_opacus_loop_gets_the_path_bounds_and_the_accountants_epsilon(leaks):
    opacus, torch = pytest.importorskip("opacus"), pytest.importorskip("torch")
    spent = []

    def fit(z, rng):
        rows, model = torch.tensor(z, dtype=torch.float32), torch.nn.Linear(1, 2, bias=False)
        engine, criterion = opacus.PrivacyEngine(accountant="rdp"), torch.nn.MSELoss()
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.Adam(model.parameters(), lr=0.1),
            data_loader=torch.utils.data.DataLoader(
                torch.utils.data.TensorDataset(rows[:, :1] ** 0, rows), batch_size=4
            ),
            noise_multiplier=2.0,
            max_grad_norm=1.0,
        )
        noisy = NoisyGradient.from_opacus(model, optimizer, loader, criterion, rng)
        for inputs, targets in loader:
            optimizer.zero_grad()
            criterion(model(inputs), targets).backward()
            optimizer.param_groups[0]["lr"] = 0.1 + leaks * len(inputs)
            optimizer.step()
        spent.append(engine.accountant.history)
        return Trained(optimizer.params[0].detach().numpy().ravel(), path=noisy)

    report = audited(fit, n_resamples=5)
    assert spent[0] == [(2.0, 1 / 3, 3)]
    if leaks:
        assert report.bounds["clipped_steps"].reason.code in ("loop_weights", "loop_output")
        return
    learner = NoisyGD(gradient, np.zeros(2), steps=3, batch_size=4, order="poisson", lr=1, step_noise=0.5, clip=1)
    theirs = audited(learner, n_resamples=5)
    assert given(report).keys() >= PATH
    assert report.bounds["clipped_steps"].value == pytest.approx(theirs.bounds["clipped_steps"].value)
    assert report.to_dict()["privacy"] == pytest.approx(theirs.to_dict()["privacy"])


@pytest.mark.parametrize("leaks", [False, True])
def test_with_groups_a_loop_gets_what_the_built_in_learner_gets(leaks):
    def fit(z, rng):
        noisy, w = NoisyGradient(gradient, z, rng, clip=1.5), np.zeros(2)
        for _ in range(STEPS):
            w = w - LR * noisy(w, rng.integers(len(z), size=4), noise_std=STD)
        return Trained(w + leaks * len(z), path=noisy)

    rng = np.random.default_rng(0)
    table, groups = normal(90, rng), rng.integers(30, size=90)
    options = {"n": N, "loss": LOSS, "groups": groups, "n_supersamples": 0, "n_resamples": 20, "n_jobs": 1}
    mine = mitrain.audit(fit, table, **options)
    if leaks:
        assert mine.bounds["pensia"].reason.code == "loop_output"
        return
    learner = NoisyGD(
        gradient, np.zeros(2), steps=STEPS, batch_size=4, order="replacement", lr=LR, step_noise=LR * STD, clip=1.5
    )
    theirs = mitrain.audit(learner, table, **options)
    assert given(mine).keys() == given(theirs).keys() >= WHOLE and not PATH & given(mine).keys()
    assert mine.bounds["pensia"].value == pytest.approx(np.sqrt(STEPS * np.log1p(1.5**2 / STD**2 / 2) / (2 * N)))
    assert mine.bounds["xu_raginsky"].value == pytest.approx(theirs.bounds["xu_raginsky"].value, rel=0.15)


@pytest.mark.parametrize("side_effect", [False, True])
def test_a_replay_computes_gradients_only_if_the_loop_needs_their_side_effects(side_effect):
    calls = []

    def fit(z, rng):
        def own(w, rows):
            calls.append(len(rows))
            rng.random(int(side_effect))
            return w - rows

        noisy, w = NoisyGradient(own, z, rng), np.zeros(2)
        for _ in range(STEPS):
            w = w - LR * noisy(w, rng.integers(N, size=N + 1), noise_std=STD)
        return Trained(w, path=noisy)

    runs = mitrain.rerun(fit, normal, n=N, loss=LOSS, n_supersamples=0, n_resamples=12, n_jobs=1)
    further = runs.resample.records["further_trainings"]
    assert further[-1] == side_effect and not runs.resample.records["loop_fault"][-1]
    if not side_effect:
        # Following a pair takes its gradients in smaller pieces. Two runs are repeated with another seed.
        assert calls.count(N + 1) == (12 + 2) * STEPS and not further.any()
