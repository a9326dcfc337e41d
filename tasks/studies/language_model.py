"""How much does DistilGPT2 memorize of 16 short texts as its last two blocks are tuned on them?

python -m tasks.studies.language_model        # needs transformers
"""

from __future__ import annotations

import torch
import transformers

import mitrain
from mitrain.learners import TorchSGD
from tasks.data import wordnet
from tasks.output import print_table

MODEL = "distilbert/distilgpt2"
N, TOKENS, EPOCHS = 16, 10, (1, 2, 4, 8)


def last_two_blocks() -> torch.nn.Module:
    without_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False, **without_dropout)
    model.requires_grad_(False).transformer.h[-2:].requires_grad_(True)
    return model


def main() -> None:
    options = wordnet.parser(__doc__, masks=8).parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(wordnet.definitions(options.wordnet, 250)[0])["input_ids"]
    data = torch.tensor([row[:TOKENS] for row in tokens if len(row) >= TOKENS])
    settings = {"epochs": EPOCHS[-1], "checkpoints": EPOCHS, "batch_size": 8, "lr": 1e-4}
    learner = TorchSGD(last_two_blocks, criterion="next_token", optimizer=torch.optim.AdamW, **settings)
    design = {"n_supersamples": 2, "n_masks": options.masks, "n_resamples": 0, "n_jobs": options.jobs}
    # The logarithm of the vocabulary's size is the loss of a uniform guess.
    loss = mitrain.Loss("next_token", clip=float(torch.tensor(len(tokenizer)).log()))
    report = mitrain.audit(learner, data, n=N, loss=loss, store=options.store, **design)
    rows = []
    for epochs, at in zip(EPOCHS, report.checkpoints, strict=True):
        measured, pairs = at.designs["supersample"], at.runs.supersample
        # In each pair, is the text that was trained on the one whose loss is further below its mean over the runs?
        surprise = pairs.losses - pairs.losses.mean(axis=1, keepdims=True)
        guessed = float((surprise.argmin(axis=-1) == pairs.masks).mean())
        rows.append((epochs, measured.train, measured.test, measured.gap, at.information["e_cmi"], guessed))
    print_table(["Epochs", "Training loss", "Held-out loss", "Gap", "e-CMI", "Members guessed"], rows)


if __name__ == "__main__":
    main()
