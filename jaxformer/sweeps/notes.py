"""trial.json: what a sweep knows of a trial beyond its run. Each has its own, so launchers share no file."""

from pathlib import Path
from typing import Any

from jaxformer import storage

NOTE = "trial.json"


def read(folder: Path) -> dict[str, Any]:
    """Any of: the last "error", the folders of its "benchmarks" and of its "untrained" base's, and "compilations"."""
    return storage.read_json(folder / NOTE) or {}


def update(folder: Path, **facts: Any) -> None:
    """None removes a fact."""
    old = read(folder)
    if (new := {key: value for key, value in (old | facts).items() if value is not None}) != old:
        storage.make_folder(folder, "Choose another --workdir.")
        storage.write_json(folder / NOTE, new)
