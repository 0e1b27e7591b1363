"""Files of a cache entry as arrays, for the time of one batch."""

import contextlib
import mmap
from pathlib import Path

import numpy as np

from jaxformer import storage


class MemoryMaps:
    """The files mapped for one batch. They are unmapped with it, so the pages that it touched do not stay resident."""

    MOST = 128  # Each holds a file descriptor.

    def __init__(self) -> None:
        self._arrays: dict[Path, np.ndarray] = {}

    def array(self, path: Path, dtype: str) -> np.ndarray:
        if (array := self._arrays.get(path)) is None:
            if len(self._arrays) >= self.MOST:
                self._arrays.clear()
            array = np.zeros(0, dtype)
            with storage.fetched(path).open("rb") as file, contextlib.suppress(ValueError):  # It may be empty.
                array = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
            self._arrays[path] = array
        return array
