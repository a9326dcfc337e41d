"""Small results of every kind, which between them have every JSON key."""

import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from typer.testing import CliRunner

import mitrain
from mitrain import certify, margins
from mitrain.certify import teachers
from mitrain.cli.app import app
from mitrain.learners import TorchSGD

X = np.random.default_rng(0).normal(size=(120, 2))
DATA = X, (X[:, 0] + X[::-1, 1] / 2 > 0).astype(int)


def specimens() -> dict[str, list[Any]]:
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "table.csv"
        np.savetxt(file, np.column_stack(DATA), delimiter=",", header="a,b,label", comments="")
        return _audits(str(file)) | _models() | _teachers()


def _printed(*arguments: str) -> dict[str, Any]:
    return json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)


def _module() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 2))


def _audits(file: str) -> dict[str, list[Any]]:
    plain = mitrain.audit(RidgeClassifier(), DATA, n_supersamples=2, n_masks=10, n_resamples=40, n_jobs=1)
    private = TorchSGD(_module, steps=2, lr=0.1, clip=1, step_noise=0.1, checkpoints=[1, 2])
    table = file, "--target=label", "--model=naive-bayes", "--budget=4", "--fail-above=gap=1"
    sliced = _printed("audit", *table, "--n=0.9", "--by=label")
    calculated = _printed("bound", "hold-out", "--error=0.1", "--n=100")
    return {
        "Estimate": [plain.risks.gap],
        "Bound": [plain.bounds["e_cmi_root"]],
        "Audit": [plain, mitrain.audit(private, DATA, budget=10, n_jobs=1), sliced],
        "Comparison": [mitrain.compare({"a": GaussianNB(), "b": RidgeClassifier()}, DATA, budget=8)],
        "Sweep": [mitrain.sweep(GaussianNB(), DATA, over="n", values=[20, 40], budget=8)],
        "ERM audit": [mitrain.audit_erm("thresholds", erm="midpoint", n=6, n_supersamples=3)],
        "mitrain mi": [_printed("mi", file, "--x=a", "--y=b", "--given=label")],
        "mitrain bound": [calculated],
    }


def _models() -> dict[str, list[Any]]:
    posterior = certify.GaussianPosterior(steps=2)
    return {
        "Hold-out or compression certificate": [certify.hold_out(lambda rows: (rows[:, 0] > 0).astype(int), DATA)],
        "PAC-Bayes certificate": [certify.pac_bayes(_module, DATA, posterior=posterior, draws=1000).certificate],
        "Margins": [margins.measure(_module(), torch.tensor(X).float(), torch.tensor(DATA[1]))],
    }


def _teachers() -> dict[str, list[Any]]:
    prior = teachers.QuantizedPrior(inputs=2, hidden=(2,), levels=3)
    return {
        "Teacher's certificate": [teachers.fit_teacher(DATA, hidden=(2,), steps=10, restarts=1)],
        "Annealing": [teachers.anneal(prior, DATA, beta=1, steps=2)],
        "Data complexity": [teachers.data_complexity(DATA, hidden=[(1,), (2,), (3,)], steps=10, restarts=1)],
        "Growth": [teachers.fit_growth([10, 20, 40, 80], [0.2, 0.11, 0.05, 0.026])],
        "Curve evidence": [teachers.curve_evidence([1000, 4000, 16_000], [0.1, 0.076, 0.057])],
    }
