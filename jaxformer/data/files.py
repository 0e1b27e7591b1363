"""Finding a source's files, and knowing their content without reading them twice."""

import contextlib
import glob
import hashlib
import json
import time
from pathlib import Path
from typing import NamedTuple

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.core.record import digest
from jaxformer.data.cache import REMEDY

THREADED_BYTES = 2**26  # More than this is hashed in threads, which hashlib lets run on all cores.


class File(NamedTuple):
    path: Path
    stamp: storage.Stamp
    sha256: str

    @property
    def size(self) -> int:
        return self.stamp[0]


def expand(pattern: str) -> dict[Path, storage.Stamp]:
    """The files that a path, a folder or a glob names, in order of name. Hidden files in a folder are left out."""
    path = storage.path(pattern)
    try:
        found = storage.files_of(path) if pattern else None
    except OSError as error:
        raise UserError(f"The data source {pattern!r} cannot be listed: {error.strerror or error}.") from None
    if found is None:
        problem = "matches no file" if glob.has_magic(pattern) else "does not exist"
        start = "" if storage.in_bucket(path) else f" Relative paths start from {Path.cwd()}."
        raise UserError(f"The data source {pattern!r} {problem}.{start}")
    if not found:
        raise UserError(f"The data source {pattern} is an empty folder.")
    return dict(sorted(found.items()))


def identify(stamps: dict[Path, storage.Stamp], cache_root: Path) -> list[File]:
    """The files with their hashes. A file is read only if its stamp is not the one it was last hashed with."""
    remote = storage.in_bucket(next(iter(stamps)))
    names = {path: str(path if remote else path.absolute()) for path in stamps}
    # A local file's stamp means nothing to another host, so it stays on this one.
    home = cache_root if remote else storage.on_disk(cache_root)
    memo_path = home / "hashes" / f"{digest(next(iter(names.values())))[:32]}.json"
    memo = {}
    with contextlib.suppress(OSError, ValueError):
        memo = json.loads(storage.read_bytes(memo_path))
    if changed := [path for path, name in names.items() if name not in memo or memo[name][0] != stamps[path]]:
        is_large = sum(stamps[path][0] for path in changed) > THREADED_BYTES
        hashes = storage.each(lambda path: hash_of(path, stamps[path]), changed, remote or is_large)
        memo |= {names[path]: (stamps[path], sha256) for path, sha256 in zip(changed, hashes, strict=True)}
        storage.make_folder(memo_path.parent, REMEDY)
        storage.write_json(memo_path, memo)
    return [File(path, stamps[path], memo[name][1]) for path, name in names.items()]


def hash_of(path: Path, stamp: storage.Stamp) -> str:
    if not storage.in_bucket(path):
        # A second edit within one tick of the file system's clock would leave the stamp as it is, so let it pass.
        tick = 0.02 if stamp[2] % 10**9 else 2.0
        time.sleep(min(max(stamp[2] / 1e9 + tick - time.time(), 0), tick))
    try:
        with storage.reading(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None
