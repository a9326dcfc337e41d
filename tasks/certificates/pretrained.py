"""Pretrained image and text models, certified by compression and on held-out rows. Needs transformers.

python -m tasks.certificates.pretrained [--wordnet FOLDER]

The tasks are Fashion-MNIST, and WordNet's definitions (Princeton University; Debian's wordnet-base). Both certificates
of a task use the same rows: compression trains on all and counts all, and the hold-out bound is that of a logistic
regression on the same features, trained on four fifths.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from mitrain.certify import compress, hold_out
from tasks.data.mnist import load_fashion
from tasks.output import print_table, rounded_up

IMAGE_MODEL, TEXT_MODEL = "microsoft/resnet-18", "sentence-transformers/all-MiniLM-L6-v2"
# WordNet's lexicographer files for animals, artifacts, people and plants.
KINDS = (5, 6, 18, 20)
GLOSSES, TEST_GLOSSES, TOKENS = 12_000, 2000, 16


class SentenceEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(TEXT_MODEL)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != self.encoder.config.pad_token_id
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((states * mask[..., None]).sum(1))


class ImageEncoder(nn.Module):
    """The first three stages: after them, an image of 28 pixels is down to 2."""

    def __init__(self) -> None:
        super().__init__()
        network = AutoModel.from_pretrained(IMAGE_MODEL)
        self.layers = nn.Sequential(network.embedder, *network.encoder.stages[:3], nn.Flatten())

    def forward(self, images: Tensor) -> Tensor:
        colour = (images[:, None] / 64 - 2).expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        return nn.functional.normalize(self.layers(colour))


def glosses(folder: Path) -> list[tuple[Any, Any]]:
    """A noun's definition, and which kind of thing it is."""
    lines = [line for line in (folder / "data.noun").read_text().splitlines() if line[0] != " "]
    known = [(line.split("| ")[1], KINDS.index(kind)) for line in lines if (kind := int(line.split()[1])) in KINDS]
    drawn = np.random.default_rng(0).permutation(len(known))[: GLOSSES + TEST_GLOSSES]
    texts, kinds = zip(*(known[row] for row in drawn), strict=True)
    options = {"padding": "max_length", "truncation": True, "max_length": TOKENS, "return_tensors": "np"}
    tokens, labels = AutoTokenizer.from_pretrained(TEXT_MODEL)(list(texts), **options)["input_ids"], np.array(kinds)
    return [(tokens[:GLOSSES], labels[:GLOSSES]), (tokens[GLOSSES:], labels[GLOSSES:])]


def study(name: str, make_encoder: Callable[[], nn.Module], train: tuple[Any, Any], test: tuple[Any, Any]) -> list[str]:
    (rows, labels), encoder = train, make_encoder().eval().requires_grad_(False)
    with torch.no_grad():
        features = torch.cat([encoder(block) for block in torch.tensor(rows).split(256)]).numpy()
    cut = len(rows) * 4 // 5
    fitted = LogisticRegression(C=10, max_iter=200).fit(features[:cut], labels[:cut])
    held = hold_out(fitted, (features[cut:], labels[cut:]))
    start, shape = time.process_time(), (features.shape[1], int(labels.max()) + 1)
    model = compress(lambda: nn.Sequential(encoder, nn.Linear(*shape)), train)
    seconds = time.process_time() - start
    errors = model.certificate.sample_risk, hold_out(model, test).sample_risk
    return [
        name,
        f"{len(rows):,}",
        f"{model.bits // 8} B",
        *(f"{error:.4f}" for error in errors),
        f"**{rounded_up(model.risk_bound)}**",
        rounded_up(held.risk_bound),
        f"{seconds:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"), help="the folder of data.noun")
    texts = glosses(parser.parse_args().wordnet)
    fashion = [(images.astype(np.float32), labels) for images, labels in load_fashion()]
    print_table(
        ["Task and backbone", "Rows", "File", "Training error", "Test error", "Certificate", "Hold-out bound", "CPU s"],
        [
            study("Fashion-MNIST, three stages of ResNet-18", ImageEncoder, *fashion),
            study("WordNet definitions in four classes, MiniLM-L6", SentenceEncoder, *texts),
        ],
    )


if __name__ == "__main__":
    main()
