"""Which files are documents, and which YAML files describe each."""

import contextlib
import os
import re
import stat
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jaxformer import storage
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.data import files, public
from jaxformer.data.config import DataSections
from jaxformer.data.textfile import format_of
from jaxformer.rag import marks
from jaxformer.rag.metadata import MAX_FRONT_MATTER

FORMATS = (".md", ".markdown", ".txt", ".html", ".htm", ".pdf", ".docx", ".xlsx", ".xlsm", ".csv", ".tsv", ".jsonl")
FOLDER_FILES = ("_folder.yaml", "_folder.yml")
MAX_BYTES = 2**27
_LITTER = re.compile(r"~\$.*|~.*\.tmp|thumbs\.db|desktop\.ini", re.IGNORECASE)  # Of Office and Windows.


class DocumentFile(NamedTuple):
    """A file to index, with the YAML files that hold its metadata."""

    name: str  # Within the indexed folder.
    top: str  # That folder's own name.
    file: files.File
    sidecar: files.File | None
    folder_files: dict[int, files.File]  # By level: 1 is its own folder's, and 2 that of the folder above.

    @property
    def inputs(self) -> dict[int, files.File]:
        """As `Companions.inputs` numbers them."""
        return {-1: self.file} | ({0: self.sidecar} if self.sidecar else {}) | self.folder_files

    @property
    def own_hashes(self) -> list[str]:
        return [each.sha256 for each in (self.file, self.sidecar) if each]

    @property
    def hashes(self) -> list[str]:
        """Of all that decides how it is read, but for its name."""
        above = [f"{level}:{each.sha256}" for level, each in self.folder_files.items()]
        return self.own_hashes + above + [each.words for each in marks.in_name(self.top, "", is_file=True)]


class Companions:
    """Finds YAML files on the disk, because a glob for *.pdf would leave them out, and with them the groups."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._yaml_in, self._above = cache(_yaml_in), cache(self._folder_files)

    def inputs(self, name: str) -> dict[int, Path]:
        """A document's file as -1, its sidecar as 0, and from 1 on the files of the folders above it."""
        within, _, file = name.rpartition("/")
        folder, above = self._above(within)
        beside, plain = self._yaml_in(folder), file.casefold()
        found = beside.get(plain, []) + beside.get(plain.rpartition(".")[0], [])
        if found[1:]:
            raise UserError(f"{found[0]} and {found[1]} both describe {file}. Keep one.")
        return {-1: folder / file} | dict(enumerate(found)) | above

    def _folder_files(self, within: str) -> tuple[Path, dict[int, Path]]:
        """Those above the indexed folder count too, or indexing a part of a drive would open that part."""
        folder, found = self._root / within, dict[int, Path]()
        depth = len(within.split("/")) if within else 0
        for level, each in enumerate((folder, *folder.parents), 1):
            if level > depth + 1 and (str(each).endswith("://") or _is_public(each)):
                break
            named = [each / name for name in FOLDER_FILES if storage.occupied(each / name)]
            if named[1:]:
                raise UserError(f"{named[0]} and {named[1]} both describe their folder. Keep one.")
            found |= dict(enumerate(named, level))
        return folder, found


def _is_public(folder: Path) -> bool:
    """Anyone can put a file in a folder such as /tmp."""
    return not storage.in_bucket(folder) and folder.exists() and bool(folder.stat().st_mode & stat.S_ISVTX)


def _yaml_in(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in storage.children(folder):
        if path.name.casefold().endswith((".yaml", ".yml")) and path.name not in FOLDER_FILES:
            found[path.stem.casefold()].append(path)
    return found


def root_of(place: Path) -> Path:
    """The folder that the names of a folder's, a file's or a glob's documents start from."""
    return next(each for each in (place, *place.parents) if each.is_dir())


def sources_of(docs: str, config: DataSections, skip: Path | None = None) -> tuple[list[DocumentFile], list[str]]:
    """The documents in a file, a folder or a glob, and the names of other files. `skip` is the index's folder."""
    root = root_of(place := storage.path(public.locate(docs, config)))
    found = {
        path.relative_to(root).as_posix(): stamp
        for path, stamp in files.expand(str(place)).items()
        if not _is_aside(path, skip)
    }
    readable = {name: stamp for name, stamp in found.items() if format_of(Path(name)) in FORMATS}
    if not readable:
        raise UserError(f"{docs} has no document. Their names end in {', '.join(FORMATS)}.")
    sources = described(root := storage.absolute(root), readable, config)
    used = {file.path for source in sources for file in source.inputs.values()}
    skipped = [name for name in found if root / name not in used and Path(name).name not in FOLDER_FILES]
    for name in skipped:
        if format_of(Path(name)) in (".yaml", ".yml", ".json") and found[name][0] <= MAX_FRONT_MATTER:
            _check_stray(root / name)
    return sources, skipped


def _check_stray(path: Path) -> None:
    text = b""
    with contextlib.suppress(OSError):
        text = storage.read_bytes(path).replace(b"\0", b"")  # UTF-16 has those between its letters.
    if re.search(rb"(?i)\bgroups?\W{0,2}:", text):
        raise UserError(
            f"{path} names groups, and belongs to no document. Name it after one, as in leave.pdf.yaml, or"
            f" {FOLDER_FILES[0]} for the whole folder."
        )


def described(root: Path, stamps: dict[str, storage.Stamp], config: DataSections) -> list[DocumentFile]:
    """The files of these names, hashed. One that is too large or closed to us is known by its stamp instead."""
    companions = Companions(root)
    inputs = {name: companions.inputs(name) for name in stamps}
    yaml = {path for paths in inputs.values() for level, path in paths.items() if level >= 0}
    listed = {root / name: stamp for name, stamp in stamps.items()}
    known = {
        path: files.File(path, stamp, record.digest(stamp))
        for path, stamp in listed.items()
        if is_too_large(path, stamp[0]) or not (storage.in_bucket(path) or os.access(path, os.R_OK))
    }
    try:
        listed |= {path: storage.stamp_of(path) for path in sorted(yaml)}
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if unknown := {path: stamp for path, stamp in listed.items() if path not in known}:
        known |= {file.path: file for file in files.identify(unknown, config.cache)}
    found = {name: {level: known[path] for level, path in paths.items()} for name, paths in inputs.items()}
    return [DocumentFile(name, root.name, each.pop(-1), each.pop(0, None), each) for name, each in found.items()]


def is_too_large(path: Path, size: int) -> bool:
    return size > MAX_BYTES and format_of(path) != ".jsonl"


def _is_aside(path: Path, index: Path | None) -> bool:
    if _LITTER.fullmatch(path.name):
        return True
    if path.name == "queries.jsonl" or path.parent.name == "qrels":
        return any((folder / "corpus.jsonl").exists() for folder in path.parents[:2])
    return index is not None and not storage.in_bucket(path) and path.resolve().parent == index.resolve()
