"""Workers give what one process gives, and leave nothing behind."""

import functools
import importlib
import os
import random
import subprocess
import sys
import time

import joblib
import numpy as np
import psutil
import pytest
import scipy.stats
import sklearn

import mitrain
from mitrain.runs import execution, workers
from mitrain.runs.workers import pickled

TABLE = np.linspace(0, 1, 20)
FEW = {"n": 5, "loss": "squared", "n_supersamples": 0, "n_resamples": 8}
SCRIPT = """
import os, sys, time
import mitrain
import numpy as np
from scipy.special import expit

def fit(sample, rng):
    if os.getpid() != MAIN:
        os.write(1, f"{os.getpid()}{os.linesep}".encode())
        time.sleep(60)
    return expit(sample.mean())

MAIN = os.getpid()
mitrain.rerun(fit, np.arange(20.0), loss="squared", n_jobs=2)
"""


def weights(fit, **options):
    return mitrain.rerun(fit, TABLE, **FEW | options).resample.weights


def test_workers_take_over_the_settings_of_each_audit(tmp_path, monkeypatch):
    def fit(sample, rng):
        found = sklearn.get_config()["assume_finite"], np.geterr()["over"] == "raise", os.path.exists("here")
        return np.dot([1, 2, 4, 8], [*found, "MITRAIN_TRIED" in os.environ])

    with monkeypatch.context() as changes, sklearn.config_context(assume_finite=True), np.errstate(over="raise"):
        (tmp_path / "here").touch()
        changes.chdir(tmp_path)
        changes.setenv("MITRAIN_TRIED", "1")
        assert (weights(fit, n_jobs=2) == 15).all()
    with joblib.parallel_config(backend="multiprocessing"):
        assert (weights(fit, n_jobs=2) == 0).all()


@pytest.mark.slow
def test_workers_take_over_the_default_dtype_of_torch():
    import torch

    torch.set_default_dtype(torch.float64)
    try:
        assert (weights(lambda sample, rng: torch.zeros(1).itemsize, n_jobs=2) == 8).all()
    finally:
        torch.set_default_dtype(torch.float32)


def test_workers_that_start_by_themselves_never_break_an_audit(monkeypatch):
    main = os.getpid()

    def fit(sample, rng):
        assert os.getpid() == main
        return sample.mean()

    monkeypatch.setattr(execution, "_WORTH_WORKERS_SECONDS", 0)
    monkeypatch.setattr(execution, "_TASK_SECONDS", 0)
    monkeypatch.setattr(execution, "effective_n_jobs", lambda n_jobs: 1 if n_jobs == 1 else 2)
    with joblib.parallel_config(backend="loky"), pytest.warns(UserWarning, match="went on in one process"):
        monkeypatch.setattr(execution, "Parallel", lambda n_jobs, **more: joblib.Parallel(2, **more))
        found = weights(fit)
    np.testing.assert_array_equal(found, weights(fit, n_jobs=1))


def test_a_scripts_ufunc_reaches_workers_that_end_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py"], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as main:
        try:
            worker = psutil.Process(int(main.stdout.readline()))
        finally:
            main.kill()
    for _ in range(300):
        if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.1)
    worker.kill()
    pytest.fail("The worker outlived its parent.")


@pytest.mark.parametrize("draw", [np.random.normal, random.random, scipy.stats.norm.rvs, scipy.stats.expon(2).rvs])
def test_a_global_generator_is_seeded_in_workers_under_any_name(draw):
    np.testing.assert_array_equal(*(weights(lambda sample, rng: draw(), n_jobs=count) for count in (1, 2)))


def test_compiled_code_draws_by_the_seed_of_the_run():
    import numba

    draw = numba.njit(lambda: np.random.random() - random.random())  # noqa: NPY002
    first, again = (weights(lambda sample, rng: draw(), n_jobs=count) for count in (1, 2))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(first)) == len(first)


def test_workers_do_not_repeat_the_draws_of_a_learners_own_generator():
    def learner():
        own = np.random.default_rng(0)
        return lambda sample, rng: own.normal()

    with pytest.warns(UserWarning, match="repeat the draws of learner.own"):
        np.testing.assert_array_equal(weights(learner(), n_jobs=2), weights(learner(), n_jobs=1))
    own = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="repeat the draws of sampling function.own"):
        mitrain.rerun(lambda sample, rng: sample.mean(), lambda size, rng: own.normal(size=size), **FEW, n_jobs=2)


def test_a_cached_function_reaches_workers():
    @functools.cache
    def factorial(k):
        return k * factorial(k - 1) if k else 1

    assert (weights(lambda sample, rng: factorial(4), n_jobs=2) == 24).all()


@pytest.mark.parametrize(("state", "travels"), [("threading.Lock()", True), ("threading.local()", False)])
def test_a_setting_changed_in_a_users_module_is_not_lost_silently(tmp_path, monkeypatch, state, travels):
    (tmp_path / "tuned.py").write_text(f"import threading\nS, W = {state}, 1\ndef fit(sample, rng): return S and W")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tuned", None)
    del sys.modules["tuned"]
    tuned = importlib.import_module("tuned")
    tuned.W = 3
    if travels:
        assert (weights(tuned.fit, n_jobs=2) == 3).all()
        return
    with pytest.warns(UserWarning) as caught:
        pickled(tuned.fit, {}, may_import=True)
    assert caught[0].message.args[0].code == "modules_imported_by_workers"
    monkeypatch.setattr(execution, "_WORTH_WORKERS_SECONDS", 0)
    monkeypatch.setattr(execution, "_TASK_SECONDS", 0)
    assert (weights(tuned.fit) == 3).all()


@pytest.mark.slow
def test_workers_keep_to_the_budget_of_a_learner_that_imports_torch(tmp_path):
    script = """
import mitrain, numpy as np
def fit(sample, rng):
    import torch
    with open("calls", "a") as calls:
        calls.write(".")
    return torch.rand(1).item()
mitrain.rerun(fit, np.arange(20.0), loss="squared", budget=20, n_jobs=2)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert len((tmp_path / "calls").read_text()) <= 20


def test_a_learner_that_exits_is_a_failed_run():
    with pytest.raises(mitrain.RunError, match="SystemExit"):
        weights(lambda sample, rng: sys.exit(0))
    with pytest.raises(mitrain.RunError, match="SystemExit"):
        mitrain.audit_erm("thresholds", erm=lambda sample, rng: sys.exit(0), n=4)


@pytest.mark.parametrize(
    "setting",
    [
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'ieee'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'; torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cuda.matmul.allow_tf32 = True; torch.backends.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('medium'); torch.backends.cudnn.benchmark = True",
        "torch.use_deterministic_algorithms(True, warn_only=True); torch.backends.cuda.enable_flash_sdp(False)",
    ],
)
def test_the_settings_of_torch_are_taken_over_and_put_back(setting):
    import torch

    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("an older torch")
    fresh = workers._torch_settings()
    assert fresh.keys() == workers._TORCH_SETTINGS.keys()
    try:
        exec(setting)
        wanted, sent = workers._torch_settings(), workers.ProcessSettings(local=False)
    finally:
        workers._set_torch(fresh)
    with sent.applied():
        assert workers._torch_settings() == wanted != fresh
    assert workers._torch_settings() == fresh
    assert workers.ProcessSettings(local=False).torch is None
