"""Public data sets by name."""

import gzip
import hashlib
import os
import urllib.request
import zlib
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from spotsweep.errors import SweepError
from spotsweep.filesystem import home
from spotsweep.store import FolderStore


@dataclass(frozen=True)
class Download:
    url: str
    sha256: dict[str, str]
    classes: list[str]


DOWNLOADS = {
    # By Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research; MIT licence.
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        {
            "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        },
        ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"],
    ),
    # By Alex Krizhevsky, Vinod Nair and Geoffrey Hinton. The binary version holds no pickle.
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
    ),
}


def download(name: str) -> Path:
    """Return the data set's one file, or the folder of its files."""
    wanted = DOWNLOADS[name]
    folder = home("cache", "downloads", name)
    for file, checksum in wanted.sha256.items():
        if (folder / file).exists():
            continue
        url = f"{os.environ.get('SPOTSWEEP_DATA_MIRROR', wanted.url).rstrip('/')}/{file}"
        try:
            with urllib.request.urlopen(url, timeout=60) as reply:
                contents = reply.read()
            # Debian's copies of the IDX files have other gzip headers.
            checked = gzip.decompress(contents) if file.endswith("ubyte.gz") else contents
        except (OSError, HTTPException, EOFError, zlib.error) as error:
            raise SweepError(f"Could not download {url} ({error}). Try again, or set SPOTSWEEP_DATA_MIRROR.") from None
        if hashlib.sha256(checked).hexdigest() != checksum:
            raise SweepError(f"{url} does not have the checksum of {name}. Try again, or use another mirror.")
        FolderStore(folder).put(file, contents)
    return folder if len(wanted.sha256) > 1 else folder / next(iter(wanted.sha256))
