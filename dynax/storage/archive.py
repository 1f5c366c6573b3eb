"""The file itself: a zip of one JSON description and the arrays that it numbers."""

import io
import json
import os
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dynax.core.errors import InputError

FORMAT = 1
_DESCRIPTION = "dynax.json"


class Archive(NamedTuple):
    """What a file holds."""

    content: Any
    """Plain data that JSON can hold."""
    arrays: list[np.ndarray]


def _pack(archive: Archive, file: BinaryIO) -> None:
    description = {"format": FORMAT, "arrays": len(archive.arrays), "content": archive.content}
    with zipfile.ZipFile(file, "w") as members:
        # A ZipInfo has no date, so equal models make equal files.
        members.writestr(zipfile.ZipInfo(_DESCRIPTION), json.dumps(description, indent=1))
        for number, array in enumerate(archive.arrays):
            with members.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def write(archive: Archive, path: Path) -> None:
    """Replace the file at `path` in one step, once the new one is whole and on the disk."""
    path = path.resolve()
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"Cannot save to {path}: it must name a file in a folder that exists.")
    draft = path.with_name(f".dynax-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            _pack(archive, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def damaged(error: Exception) -> InputError:
    """The error for a file that `error` showed to be other than its format says."""
    return InputError(
        f"It is damaged, cut short or not a file of dx.save ({type(error).__name__}: {error})."
    )


def read(path: Path) -> Archive:
    """What the file holds, with each member held to its checksum before it is parsed."""
    file = io.BytesIO(path.read_bytes())
    try:
        with zipfile.ZipFile(file) as members:
            description = json.loads(members.read(_DESCRIPTION))
            if (version := description["format"]) <= FORMAT:
                packed = (members.read(f"{i}.npy") for i in range(description["arrays"]))
                arrays = [np.load(io.BytesIO(array), allow_pickle=False) for array in packed]
                return Archive(description["content"], arrays)
    except Exception as error:  # zipfile raises a dozen kinds, by where the damage lies.
        raise damaged(error) from error
    raise InputError(f"It has format {version}, and this dynax reads up to {FORMAT}. Upgrade it.")
