"""Finding, downloading and reading the Fashion-MNIST data set, by Zalando Research (MIT licence)."""

import gzip
import hashlib
import http.client
import io
import math
import os
import struct
import sys
import tempfile
import urllib.request
import zlib
from pathlib import Path
from typing import NamedTuple

import platformdirs
import torch
from rich.console import Console
from rich.progress import Progress

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
MIRRORS = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
)
# Of the unpacked files, because distributors compress them again.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CLASSES, SIDE = 10, 28
MEAN, DEVIATION = 72.94, 90.02  # of the training set's pixels
_MOST_BYTES = 256 << 20  # five times the largest file


class DataError(Exception):
    """The data set is missing or damaged. The message says what to do."""


class Split(NamedTuple):
    images: torch.Tensor  # float32 (N, 1, 28, 28), scaled so that the training set has mean 0 and variance 1
    labels: torch.Tensor  # int64 (N,)


def load(folder: Path | None = None) -> tuple[Split, Split]:
    """The training and test sets. Files that `folder` lacks are downloaded into it.

    Without a folder, this uses Debian's package `dataset-fashion-mnist`, or else the user's cache.
    """
    if folder is None:
        is_installed = all(_find(DEBIAN_FOLDER, name) for name in SHA256)
        folder = DEBIAN_FOLDER if is_installed else platformdirs.user_cache_path("opwright") / "fashion-mnist"
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise DataError(f"{folder} is not a folder. Name the folder that holds the four idx files.")
    return _split(folder, "train"), _split(folder, "t10k")


def _split(folder: Path, prefix: str) -> Split:
    names = f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"
    images_path, labels_path = (_find(folder, name) or _download(folder, name) for name in names)
    images, labels = _read_idx(images_path, dimensions=3), _read_idx(labels_path, dimensions=1)
    if images.shape[1:] != (SIDE, SIDE):
        raise DataError(f"{images_path} has images of {images.shape[1]} x {images.shape[2]}, not {SIDE} x {SIDE}.")
    if len(images) != len(labels):
        raise DataError(f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels.")
    if labels.max() >= CLASSES:
        raise DataError(f"{labels_path} has the label {labels.max()}, but there are only {CLASSES} classes.")
    return Split(images[:, None].float().sub_(MEAN).div_(DEVIATION), labels.long())


def _find(folder: Path, name: str) -> Path | None:
    """Also where torchvision puts it, and under the dotted name that some archives unpack to."""
    places = folder, folder / "raw", folder / "FashionMNIST" / "raw"
    paths = (
        place / (stem + suffix)
        for place in places
        for stem in (name, name.replace("-idx", ".idx"))
        for suffix in ("", ".gz")
    )
    return next((path for path in paths if os.path.isfile(path)), None)


def _unpacked(data: bytes) -> bytes:
    """By content and not by name, since browsers unpack a download and keep its suffix."""
    return gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_BYTES) if data.startswith(b"\x1f\x8b") else data


def _read_idx(path: Path, dimensions: int) -> torch.Tensor:
    """An idx file of bytes is 0, 0, 8, the number of dimensions, each one's size as a big-endian uint32, the data."""

    def damaged(reason: object) -> DataError:
        return DataError(f"{path} is damaged: {reason}. Delete it, and it will be downloaded again.")

    try:
        data = _unpacked(path.read_bytes())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise damaged(error) from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    start = 4 + 4 * dimensions
    if len(data) < start or data[:4] != bytes([0, 0, 8, dimensions]):
        raise damaged(f"it does not begin as a {dimensions}-dimensional idx file does")
    shape = struct.unpack(f">{dimensions}I", data[4:start])
    if len(data) - start != math.prod(shape):
        raise damaged(f"its header promises {math.prod(shape):,} bytes of data, but it has {len(data) - start:,}")
    if not math.prod(shape):
        raise damaged("it is empty")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=start).reshape(shape)


def _download(folder: Path, name: str) -> Path:
    failures = []
    for url in (f"{mirror}{name}.gz" for mirror in MIRRORS):
        try:
            data = _fetch(url, name)
            if hashlib.sha256(_unpacked(data)).hexdigest() == SHA256[name]:
                return _save(folder / f"{name}.gz", data)
            failures.append(f"{url}: the checksum is wrong")
        except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
            failures.append(f"{url}: {error}")
    raise DataError(
        f"{name}.gz is not in {folder}, and could not be downloaded ({'; '.join(failures)}). "
        "Install Debian's dataset-fashion-mnist, or name a folder that holds the four idx files with --data."
    )


def _fetch(url: str, name: str) -> bytes:
    data = bytearray()
    with urllib.request.urlopen(url, timeout=30) as response, Progress(console=Console(file=sys.stderr)) as progress:
        task = progress.add_task(f"downloading {name}", total=response.length)
        while len(data) < _MOST_BYTES and (chunk := response.read(1 << 16)):
            data += chunk
            progress.advance(task, len(chunk))
    return bytes(data)


def _save(path: Path, data: bytes) -> Path:
    """The file appears whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=path.parent) as scratch:
            unfinished = Path(scratch, path.name)
            unfinished.write_bytes(data)
            unfinished.replace(path)
    except OSError as error:
        raise DataError(f"{path} cannot be written: {error.strerror}. Name another folder with --data.") from None
    return path
