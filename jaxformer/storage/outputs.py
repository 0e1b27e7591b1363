"""Files that a command writes where the user has files too. Only our own, unchanged, are ever written over.

Before each write, an empty file named by the content's hash is left as a receipt. Receipts are never rewritten or
deleted, so neither a kill nor a second writer can make our own file look like the user's.
"""

import contextlib
import hashlib
import itertools
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from jaxformer.core.errors import UserError
from jaxformer.storage.checksums import sha256_of
from jaxformer.storage.files import partial_of, read_bytes, synced, upload, write_atomically, writing
from jaxformer.storage.folders import make_folder
from jaxformer.storage.listing import stamp_of
from jaxformer.storage.paths import in_bucket, local_cache

logger = logging.getLogger(__name__)

RECEIPTS = ".written"


def occupied(place: Path) -> bool:
    """Whether anything has this name, even a broken link."""
    return place.exists() if in_bucket(place) else os.path.lexists(place)


@dataclass
class Stream:
    opened: IO[bytes]
    file: Path  # Where the content lies, once it is complete.


@dataclass(frozen=True)
class Output:
    file: Path
    remedy: str  # A sentence on how to have it written elsewhere.
    in_our_folder: bool = False  # That of a run, a sweep or an evaluation.
    may_set_aside: bool = False  # Instead of a refusal, what may be the user's becomes NAME.old1.html.

    def check(self) -> None:
        """Refuses a file of the user's. Call it before the work that makes the content."""
        if not self.may_set_aside and (obstacle := self._obstacle()):
            raise UserError(f"{self.file} {obstacle}. {self.remedy} To replace it, delete it first.")

    def write(self, content: bytes) -> None:
        self.check()
        if self.may_set_aside and self._obstacle():
            self._set_aside()
        make_folder(self.file.parent, self.remedy)
        self._leave_receipt(hashlib.sha256(content).hexdigest())
        write_atomically(self.file, content)

    @contextlib.contextmanager
    def streaming(self) -> Iterator[Stream]:
        """For content that is too large for memory. The file appears whole when the block ends, or not at all."""
        self.check()
        make_folder(self.file.parent, self.remedy)
        with (
            tempfile.TemporaryDirectory(prefix="jaxformer-") as scratch,
            partial_of(Path(scratch, "output") if in_bucket(self.file) else self.file) as partial,
        ):
            with writing(self.file, self.remedy), synced(partial) as opened:
                yield (stream := Stream(opened, self.file))
            final = self.or_beside()  # The user may have saved a file of that name in the meantime.
            final._leave_receipt(sha256_of(partial))
            if in_bucket(final.file):
                upload(partial, final.file)
            else:
                partial.replace(final.file)
            stream.file = final.file

    def _leave_receipt(self, sha256: str) -> None:
        with contextlib.suppress(UserError):  # A read-only cache only makes a later write ask the user.
            make_folder(self._receipts, self.remedy)
            write_atomically(self._receipts / sha256, b"")

    def or_beside(self) -> "Output":
        """For work that is done and must not be refused: NAME.1.html, if NAME.html is the user's."""
        if self.may_set_aside or not (obstacle := self._obstacle()):
            return self
        others = (replace(self, file=file) for file in self._numbered(""))
        other = next(each for each in others if not each._obstacle())
        logger.warning("%s %s, so it stays as it is. The new one is %s.", self.file, obstacle, other.file)
        return other

    def has_receipts(self) -> bool:
        """Whether we have ever written a file of this name."""
        return self._receipts.exists()

    def _set_aside(self) -> None:
        kept = next(file for file in self._numbered("old") if not occupied(file))
        if in_bucket(kept):
            write_atomically(kept, read_bytes(self.file))
            self.file.unlink()
        else:
            self.file.rename(kept)
        logger.warning("%s may hold your edits, so it is kept as %s.", self.file, kept)

    @property
    def _receipts(self) -> Path:
        # They travel with our own folders, and a bucket is used from many machines. The user's folders stay clean.
        is_beside = self.in_our_folder or in_bucket(self.file)
        home = self.file.parent / RECEIPTS if is_beside else local_cache() / "written"
        return home / hashlib.sha256(os.fsencode(self.file.name)).hexdigest()[:16]

    def _obstacle(self) -> str | None:
        if not occupied(self.file):
            return None
        if not in_bucket(self.file) and self.file.is_symlink():
            return "is a link"
        if self.file.is_dir() or not (in_bucket(self.file) or self.file.is_file()):
            return "is no ordinary file"
        is_empty = stamp_of(self.file)[0] == 0  # As mktemp leaves it.
        if is_empty or (self._receipts / sha256_of(self.file)).exists():
            return None
        return "was edited, or jaxformer did not write it"

    def _numbered(self, word: str) -> Iterator[Path]:
        return (self.file.parent / f"{self.file.stem}.{word}{n}{self.file.suffix}" for n in itertools.count(1))
