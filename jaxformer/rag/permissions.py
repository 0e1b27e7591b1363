"""Who may open an index's files. They hold the text of every document, and every question."""

import contextlib
from pathlib import Path

from jaxformer import storage
from jaxformer.rag import embedder_copy, store

LOG = "audit.sqlite"
# Of files, and of folders. Whoever asks writes to the log, and a folder's files take its group.
MODES = {"owner": (0o600, 0o700), "group": (0o660, 0o2770)}


def restrict(folder: Path, whom: str) -> None:
    """The embedder's files may be links to a run's own, so only their folder is closed. A folder that also holds the
    user's files keeps its mode."""
    of_files, of_folders = MODES[whom]
    modes = {folder / name: of_files for name in (store.FILE, LOG, store.LOCK)} | {
        folder / embedder_copy.FOLDER: of_folders
    }
    if all(each in modes or each.name.endswith(".sqlite-journal") for each in storage.children(folder)):
        modes[folder] = of_folders
    for path, mode in modes.items():
        with contextlib.suppress(FileNotFoundError, PermissionError):  # Only a file's owner can change its mode.
            if path.stat().st_mode & 0o7777 != mode:
                path.chmod(mode)
