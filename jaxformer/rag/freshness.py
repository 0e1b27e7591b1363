"""Whether an index's files are still as they were indexed. A file is read only if its stamp has changed."""

import glob
import os
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.data.files import hash_of
from jaxformer.rag.sources import Companions
from jaxformer.rag.store import Content

NOTICE = "Some documents have changed or gone since they were indexed, and were not used. The index needs an update."


def whereabouts(root: Path, index: Path) -> dict[str, str]:
    """What an index records of its documents' folder, so that the two can be moved together."""
    return {"root": str(root)} | ({} if storage.in_bucket(root) else {"beside": os.path.relpath(root, index.resolve())})


def root_of(index: Path, facts: dict[str, Any], names: Collection[str]) -> Path:
    """The first of the likely folders that has one of the files."""
    if "root" in facts:
        places = [index.resolve() / facts["beside"]] if "beside" in facts else []
        places.append(storage.path(facts["root"]))
    else:  # Format 1 records only a folder, a file or a glob.
        named = storage.path(facts["docs"])
        base = next(each for each in (named, *named.parents) if each.exists() or not glob.has_magic(str(each)))
        places = [base.parent if base.name in names else base]
        places.append(index.resolve().parent / ("" if base.name in names else base.name))
    found = (place for place in places if any(storage.occupied(place / name) for name in names))
    return storage.absolute(next(found, places[-1]))


class Freshness:
    def __init__(self, index: Path, content: Content) -> None:
        self._index, self._content = index, content
        self._hashes = dict[Path, tuple[storage.Stamp, str]]()  # Of files that have another stamp now.
        self._ids = np.unique([each.id.casefold() for each in content.documents], return_inverse=True)[1]
        self._names, self._file_of = np.unique(content.files, return_inverse=True)

    def stale(self) -> np.ndarray:
        """For each document. A change to one version may move its dates, so it counts against all of them."""
        origins = self._content.origins
        root = root_of(self._index, self._content.facts, origins)
        companions = Companions(root)
        listed = (storage.files_of(root) or {}) if storage.in_bucket(root) else {}  # One request, not one a file.

        @cache
        def stamp_of(path: Path) -> storage.Stamp:
            return listed.get(path) or storage.stamp_of(path)

        def state(name: str) -> str:
            try:
                inputs, origin = companions.inputs(name), origins[name] or {}
                stamps = {level: stamp_of(path) for level, path in inputs.items()}
                if stamps.keys() != origin.keys():
                    return "changed"
                same = all(self._is_same(path, stamps[level], *origin[level]) for level, path in inputs.items())
            except (OSError, UserError) as error:
                return "gone" if isinstance(error, FileNotFoundError) else "changed"
            return "same" if same else "changed"

        states = np.array([state(str(name)) for name in self._names], str)[self._file_of]
        return (states != "same") | np.isin(self._ids, self._ids[states == "changed"])

    def _is_same(self, path: Path, stamp: storage.Stamp, indexed: storage.Stamp, sha256: str) -> bool:
        if stamp == indexed or stamp[0] != indexed[0]:
            return stamp == indexed
        if path not in self._hashes or self._hashes[path][0] != stamp:
            self._hashes[path] = stamp, hash_of(path, stamp)
        return self._hashes[path][1] == sha256
