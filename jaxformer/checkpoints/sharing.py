"""A work folder that several hosts use: the first owns it, and all must see it."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.parallel import hosts

_owned: set[tuple[int, Path]] = set()  # With the thread.


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Raises InUse unless the folder is free, or this thread owns it already."""
    if (claim := (threading.get_ident(), folder)) in _owned:
        yield
        return
    with contextlib.ExitStack() as held:
        hosts.run_on_main(held.enter_context, storage.owning(folder))
        _owned.add(claim)
        held.callback(_owned.remove, claim)
        with hosts.together("the use of a folder"):
            if hosts.count() > 1:
                _check_shared(folder)
            yield


def owning_when_free(folder: Path) -> contextlib.AbstractContextManager[None]:
    """For a folder that no process holds for long."""
    return storage.owning_when_free(folder, owning)


def _check_shared(folder: Path) -> None:
    """Each host writes its own part of a checkpoint, so with a folder on each disk, none would be whole."""
    probe = folder / hosts.run_on_main(lambda: f".seen-{uuid.uuid4().hex}")
    hosts.run_on_main(storage.write_atomically, probe, b"probe")
    try:
        sees = hosts.gather(_appears(probe), "looking for the folder")
    finally:
        if hosts.is_first():
            probe.unlink()
    if blind := [str(index) for index, seen in enumerate(sees) if not seen]:
        raise UserError(
            f"Host {', '.join(blind)} cannot see what host 0 writes in {folder}. Choose a --workdir that all hosts"
            " share: a bucket (gs://, s3://) or a network file system."
        )
    storage.make_folder(folder, "Every host writes its part of each checkpoint there.")


def _appears(file: Path) -> bool:
    # NFS may remember for a while that a folder was not there.
    deadline = time.monotonic() + storage.patience()
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    return file.exists()
