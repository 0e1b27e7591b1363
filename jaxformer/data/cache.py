"""Cache entries: folders named by a hash of everything that decides their content, whole or absent.

An entry for a bucket is built on this host's disk and then uploaded, entry.json last. Hosts fetch its files one by one.
"""

import contextlib
import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import filelock

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.core.record import digest
from jaxformer.core.shipped import PACKAGE

logger = logging.getLogger(__name__)

Facts = dict[str, Any]
ENTRY = "entry.json"
# The code that is part of a key, so that an edited reader or tokenizer is never served what the old one made.
# Token shards take hours to build, so they depend on no more than what writes them.
_CODE = ("data/*.py", "tokenization/*.py", "rag/cited.py")
_CODE_OF = {"tokens": ("data/text.py", "data/tokens.py", "tokenization/*.py")}
REMEDY = "Choose another with --config.cache_dir or JAXFORMER_CACHE."


def entry_path(root: Path, kind: str, *inputs: Any) -> Path:
    return root / kind / digest([code_hash(*_CODE_OF.get(kind, _CODE)), *inputs])[:32]


def facts_of(folder: Path) -> Facts | None:
    """What an entry's builder returned, or None if the entry is absent or damaged."""
    try:
        if not (entry := _entry(folder)) or storage.unsound(folder, entry["files"]):
            return None
        if storage.in_bucket(folder):
            for name in storage.unsound(copies := storage.on_disk(folder), entry["files"]):
                _discard(copies / name, entry["files"][name])
    except OSError:
        return None
    return entry["facts"]


def ensure(folder: Path, build: Callable[[Path], Facts], wait: bool = True) -> Facts:
    """An entry's facts, after building it if need be. Of several processes on a disk, one builds and the rest wait."""
    if (facts := facts_of(folder)) is not None:
        return facts
    if storage.in_bucket(folder):
        facts = ensure(storage.on_disk(folder), build, wait)
        _upload(storage.on_disk(folder), folder)
        return facts
    storage.make_folder(folder.parent, REMEDY)
    with storage.writing(folder, REMEDY), filelock.FileLock(folder.with_suffix(".lock"), blocking=wait):
        if (facts := facts_of(folder)) is not None:
            return facts
        if folder.exists():
            logger.warning("The cache entry %s is damaged, and is being built again.", folder)
            shutil.rmtree(folder)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            facts = build(partial)
            _seal(partial, facts)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return facts


def ensure_unless_busy(folder: Path, build: Callable[[Path], Facts]) -> Facts | None:
    """Like `ensure`, but None if another process is building the entry."""
    try:
        return ensure(folder, build, wait=False)
    except filelock.Timeout:
        return None


def _seal(folder: Path, facts: Facts) -> None:
    """Writes the entry's hashes. They cover the facts too, since a wrong count or split harms like a wrong token."""
    files = {name: storage.sha256_of(folder / name) for name in storage.stamps_in(folder)}
    entry = json.loads(storage.to_json({"facts": facts, "files": files}))
    storage.vouch_for(folder, files)
    storage.write_json(folder / ENTRY, entry | {"sha256": digest(entry)})


def _entry(folder: Path) -> dict[str, Any]:
    """An entry's "facts" and the hashes of its "files". Empty if that record has changed since it was sealed."""
    try:
        entry = dict(json.loads(storage.read_bytes(folder / ENTRY)))
    except (ValueError, TypeError):
        return {}
    return entry if entry.pop("sha256", None) == digest(entry) else {}


def _discard(copy: Path, sha256: str) -> None:
    """A bucket's file is fetched again when it is needed. Another process may just have fetched one that was absent."""
    with contextlib.suppress(FileNotFoundError):
        if storage.sha256_of(copy) != sha256:
            logger.warning("The copy %s is damaged, and will be fetched again.", copy)
            copy.unlink()


def _upload(local: Path, folder: Path) -> None:
    files = _entry(local)["files"]
    try:
        for name in files:
            storage.upload(local / name, folder / name)
        storage.vouch_for(folder, files)
        storage.upload(local / ENTRY, folder / ENTRY)
    except OSError as error:
        raise UserError(f"The cache entry {folder} cannot be written: {error}. {REMEDY}") from None


@cache
def code_hash(*patterns: str) -> str:
    """A hash of the files of jaxformer that match these globs."""
    files = sorted(file for pattern in patterns for file in PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
