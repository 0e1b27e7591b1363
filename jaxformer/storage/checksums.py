"""Telling whether a folder's files are as they were written, without reading them at every start.

A hidden file notes the stamp with which each last had its hash. Only a file whose stamp has moved is read again.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from jaxformer.storage.files import read_bytes, reading, write_json
from jaxformer.storage.listing import stamps_in

CHECKED = ".checked"


def sha256_of(file: Path) -> str:
    with reading(file) as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def unsound(folder: Path, hashes: Mapping[str, str]) -> list[str]:
    """The names in `hashes` whose files are missing or hold something else."""
    stamps, checked = stamps_in(folder), {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        checked = dict(json.loads(read_bytes(folder / CHECKED)))
    intact = {
        name: [sha256, stamps[name]]
        for name, sha256 in hashes.items()
        if name in stamps and (checked.get(name) == [sha256, stamps[name]] or sha256_of(folder / name) == sha256)
    }
    if intact != checked:
        with contextlib.suppress(OSError):  # A folder that cannot be written is only slower.
            write_json(folder / CHECKED, intact)
    return [name for name in hashes if name not in intact]


def vouch_for(folder: Path, hashes: Mapping[str, str]) -> None:
    """Spares the next `unsound` the reading of files that have just been written with these hashes."""
    stamps = stamps_in(folder)
    write_json(folder / CHECKED, {name: [sha256, stamps[name]] for name, sha256 in hashes.items()})
