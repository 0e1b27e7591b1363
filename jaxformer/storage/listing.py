"""Which files there are, and stamps that change when they do."""

import glob
from pathlib import Path
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.storage.paths import bucket_path, in_bucket, store_of

Stamp = list[Any]  # A file's size, then whatever else changes with its content.


def stamp_of(file: Path) -> Stamp:
    if in_bucket(file):
        return _object_stamp(store_of(file).info(str(file)))
    # The change time is there because no program can set it back, as `cp -p` and `touch` can the other.
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def files_of(pattern: Path) -> dict[Path, Stamp] | None:
    """The files that a path or a glob names, and those in the folders that it names. None if it names nothing.

    As in a shell, a hidden name counts only where the pattern spells out its dot.
    """
    if in_bucket(pattern):
        found = objects(pattern)
        if not found and glob.has_magic(str(pattern)):
            for inside in ("", "/**")[: 2 - (pattern.name == "**")]:
                found |= _stamped(pattern, store_of(pattern).glob(f"{pattern}{inside}", detail=True))
        dots = str(pattern).count("/.")
        return {file: stamp for file, stamp in found.items() if str(file).count("/.") <= dots} or None
    matches = [str(pattern)] if pattern.exists() else glob.glob(str(pattern), recursive=True)
    names = [name for match in matches for name in (match, *glob.glob(f"{glob.escape(match)}/**/*", recursive=True))]
    files = sorted({Path(name) for name in names if not Path(name).is_dir()})
    if odd := [file for file in files if not file.is_file()]:
        raise UserError(f"{odd[0]} is a pipe, a device or a broken link. Data must be in ordinary files.")
    return {file: stamp_of(file) for file in files} if matches else None


def stamps_in(folder: Path) -> dict[str, Stamp]:
    """Of the files in a folder, by name. Hidden ones are left out, since they come and go while it is read."""
    if in_bucket(folder):
        return {file.name: stamp for file, stamp in objects(folder).items() if not file.name.startswith(".")}
    return {file.name: stamp_of(file) for file in children(folder) if not file.name.startswith(".")}


def children(folder: Path) -> list[Path]:
    try:
        return [child for child in folder.iterdir() if child != folder]
    except (FileNotFoundError, NotADirectoryError):
        return []


def objects(place: Path) -> dict[Path, Stamp]:
    """Every object at or under a path in a bucket, from one listing."""
    return _stamped(place, store_of(place).find(str(place), detail=True))


def _stamped(place: Path, listing: dict[str, dict[str, Any]]) -> dict[Path, Stamp]:
    # Consoles and other tools mark a folder with an empty object whose name ends in a slash.
    files = {name: info for name, info in listing.items() if info["type"] == "file" and not name.endswith("/")}
    return {
        bucket_path(f"{str(place).partition(':')[0]}://{name}"): _object_stamp(info) for name, info in files.items()
    }


def _object_stamp(info: dict[str, Any]) -> Stamp:
    return [int(info["size"]), str(info.get("generation") or info["ETag"])]
