"""MNIST (Yann LeCun, Corinna Cortes and Christopher Burges; CC BY-SA 3.0) and Fashion-MNIST (Han Xiao, Kashif Rasul
and Roland Vollgraf; MIT). Each loader returns (images, labels) for training and for testing.
"""

from __future__ import annotations

import gzip
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import fetch_openml

Split = tuple[NDArray[np.uint8], NDArray[np.int64]]


def load_mnist(path: str | Path | None = None) -> tuple[Split, Split]:
    """Read an .npz in Keras's layout, which is `path` or else $MNIST. With neither, fetch the data from OpenML."""
    path = path or os.environ.get("MNIST")
    if not path:
        pixels, names = fetch_openml("mnist_784", version=1, return_X_y=True, as_frame=False)
        images, labels = pixels.astype(np.uint8).reshape(-1, 28, 28), names.astype(np.int64)
        return (images[:60_000], labels[:60_000]), (images[60_000:], labels[60_000:])
    with np.load(path) as file:
        return (file["x_train"], file["y_train"].astype(np.int64)), (file["x_test"], file["y_test"].astype(np.int64))


def load_fashion() -> tuple[Split, Split]:
    """Read the four published .gz files from the folder $FASHION_MNIST, or else from Debian's dataset-fashion-mnist."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    train, test = (
        (read(f"{part}-images-idx3", 16).reshape(-1, 28, 28).copy(), read(f"{part}-labels-idx1", 8).astype(np.int64))
        for part in ("train", "t10k")
    )
    return train, test
