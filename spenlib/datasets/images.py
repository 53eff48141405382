"""MNIST, Fashion-MNIST and scikit-learn's bundled digits."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spenlib.datasets.download import Folder, locate
from spenlib.randomness import permutation, seeded

_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_SOURCES = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
}


class ImageSplits(NamedTuple):
    """Three pairs of images (N, 1, H, W), from 0 to 1, and labels (N,)."""

    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]


def _read_idx(path: Path, axes: int) -> Tensor:
    try:
        contents = gzip.decompress(path.read_bytes())
        magic, *shape = struct.unpack_from(f">{axes + 1}I", contents)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is truncated or not a gzipped IDX file: {error}") from None
    values = np.frombuffer(contents, np.uint8, offset=4 * (axes + 1))
    if magic != 0x800 + axes or len(values) != math.prod(shape):
        raise ValueError(f"{path} is truncated or not an IDX file of bytes with {axes} axes")
    return torch.tensor(values).view(shape)


def _load(collection: str, folder: Folder) -> ImageSplits:
    source, *hashes = _SOURCES[collection]
    paths = [
        locate(folder, name, source, f"md5:{md5}", collection)
        for name, md5 in zip(_FILES, hashes, strict=True)
    ]
    pairs = []
    for image_path, label_path in (paths[:2], paths[2:]):
        images, labels = _read_idx(image_path, 3), _read_idx(label_path, 1)
        if len(images) != len(labels):
            raise ValueError(
                f"{image_path} has {len(images)} images, but {label_path} has {len(labels)} labels"
            )
        pairs.append((images[:, None] / 255, labels.long()))
    (images, labels), test = pairs
    cut = len(images) * 11 // 12
    return ImageSplits((images[:cut], labels[:cut]), (images[cut:], labels[cut:]), test)


def load_mnist(folder: Folder = None) -> ImageSplits:
    """Load MNIST (LeCun, Cortes and Burges) in splits of 55,000, 5,000 and 10,000.

    Args:
        folder: A folder with the four gzipped IDX files. By default they are downloaded to the
            user's cache and checked.
    """
    return _load("mnist", folder)


def load_fashion_mnist(folder: Folder = None) -> ImageSplits:
    """Load Fashion-MNIST (Zalando Research), in the same way as :func:`load_mnist`."""
    return _load("fashion-mnist", folder)


def load_digits() -> ImageSplits:
    """Load scikit-learn's 8 x 8 digits in fixed splits of 1,197, 200 and 400, with no download."""
    from sklearn import datasets

    digits = datasets.load_digits()
    images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    parts = permutation(len(images), seeded(0)).split([len(images) - 600, 200, 400])
    return ImageSplits(*((images[rows], labels[rows]) for rows in parts))
