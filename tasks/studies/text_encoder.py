"""A linear probe, LoRA and full fine-tuning of a pretrained text encoder: what does each reveal of 64 examples?

python -m tasks.studies.text_encoder              # needs transformers and peft
python -m tasks.studies.text_encoder --speed      # the probe with its features computed once, and at every step
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import peft
import torch
import transformers
from torch import Tensor, nn

import mitrain
from mitrain.learners import TorchSGD
from tasks.data import wordnet
from tasks.output import print_table

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
N, TOKENS = 64, 16


def pretrained() -> nn.Module:
    return transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)


class Classifier(nn.Module):
    def __init__(self, method: str, load: Callable[[], nn.Module] = pretrained) -> None:
        super().__init__()
        encoder = load()
        if method == "linear probe":
            self.encoder = encoder.requires_grad_(False).eval()
        elif method == "LoRA":
            self.encoder = peft.get_peft_model(encoder, peft.LoraConfig(r=4, target_modules=["query", "value"]))
        else:
            self.encoder = encoder
        self.head = nn.Linear(encoder.config.hidden_size, len(wordnet.KINDS))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return self.head((states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))


def adam(weights: list[Tensor], *, encoder_lr: float) -> torch.optim.Optimizer:
    """The head's two tensors come last, and learn at one rate under every method."""
    groups = [{"params": weights[-2:], "lr": 1e-2}, {"params": weights[:-2], "lr": encoder_lr}]
    return torch.optim.Adam([group for group in groups if group["params"]])


def learner(method: str, encoder_lr: float) -> TorchSGD:
    optimizer = partial(adam, encoder_lr=encoder_lr)
    return TorchSGD(partial(Classifier, method), epochs=4, batch_size=16, optimizer=optimizer)


def whole_module(module: nn.Module, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
    """The default loss as an objective, under which no features are kept."""
    return nn.functional.cross_entropy(module(**inputs), targets)


def speed(data: dict[str, Tensor]) -> None:
    probe, rows = learner("linear probe", 0.0), []
    loaded_once = replace(probe, make_module=partial(Classifier, "linear probe", cache(pretrained)))
    for name, one, supersamples, masks in (
        ("at every step", replace(loaded_once, objective=whole_module), 1, 6),
        ("once", loaded_once, 5, 30),
        ("once, but the encoder is loaded for every run", probe, 5, 30),
    ):
        start = time.process_time()
        mitrain.rerun(one, data, n=N, n_supersamples=supersamples, n_masks=masks, n_resamples=0, n_jobs=1)
        rows.append((name, supersamples * masks, (time.process_time() - start) / (supersamples * masks)))
    print_table(["Features computed", "Runs", "CPU seconds a run, with scoring"], rows)


def main() -> None:
    parser = wordnet.parser(__doc__, masks=10)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    texts, labels = wordnet.definitions(options.wordnet, 250)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    settings = {"padding": "max_length", "truncation": True, "max_length": TOKENS, "return_token_type_ids": False}
    data = {**tokenizer(texts, return_tensors="pt", **settings), "labels": torch.tensor(labels)}
    if options.speed:
        speed(data)
        return
    rows = []
    for method, encoder_lr in (("linear probe", 0.0), ("LoRA", 3e-3), ("full", 1e-4)):
        store = options.store and options.store / method
        design = {"n_supersamples": 2, "n_masks": options.masks, "n_resamples": 0, "n_jobs": options.jobs}
        report = mitrain.audit(learner(method, encoder_lr), data, n=N, store=store, **design)
        weights = sum(weight.numel() for weight in Classifier(method).parameters() if weight.requires_grad)
        measured, information = report.designs["supersample"], report.information["e_cmi"]
        rows.append((method, f"{weights:,}", measured.train, measured.test, measured.gap, information))
    print_table(["Method", "Weights", "Training error", "Held-out error", "Gap", "e-CMI"], rows)


if __name__ == "__main__":
    main()
