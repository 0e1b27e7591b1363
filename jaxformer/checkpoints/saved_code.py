"""The copy of the user's Python files that a run or an evaluation keeps in its folder."""

import ast
import contextlib
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxformer import storage
from jaxformer.checkpoints import trust as record
from jaxformer.core.errors import UserError, warn_once
from jaxformer.core.record import digest
from jaxformer.core.references import References
from jaxformer.core.registry import NEWER_NAMES
from jaxformer.core.statements import Module
from jaxformer.core.used_code import Source
from jaxformer.core.validate import flatten

logger = logging.getLogger(__name__)

_LATER_VERSION = re.compile(r"[0-9a-f]{12}/")  # The folder of code that changed while the run was under way.
_versions: dict[str, Source] = {digest(()): ()}  # By hash, since a sweep's trials have the same.


@dataclass(frozen=True)
class SavedCode:
    owner: Path  # The run's or the evaluation's folder.
    folder: Path
    names: Sequence[str]  # Of the files that its config imports. The others are modules that these import.

    @cached_property
    def texts(self) -> dict[str, str]:
        found = _python_files(self.folder) if self.names else {}
        texts = {str(file).removeprefix(f"{self.folder}/"): text for file, text in found.items()}
        return {name: text for name, text in texts.items() if not _LATER_VERSION.match(name)}

    def imports(self, needed: bool = True) -> list[str]:
        """The files to run. Untrusted code is refused if it is `needed`, and otherwise left out."""
        if files := record.unknown(record.of_texts((f"{self.folder}/{x}", text) for x, text in self.texts.items())):
            listed = ", ".join(files)
            if needed or self._may_replace_a_builtin():
                raise record.Untrusted(
                    f"{self.owner} needs its own Python code for this, and you have not run or trusted {listed}. Once"
                    f" you have read the code, {record.remedy(self.owner)}"
                )
            warn_once(logger, f"{self.owner} is opened without its own code, {listed}. --trust runs that.")
            return []
        if lost := [name for name in self.names if name not in self.texts]:
            raise UserError(f"{self.owner} has lost {self.folder / lost[0]}, which its config imports. Restore it.")
        return [str(self._private_copy / name) for name in self.names]

    def only_defines(self) -> bool:
        """Whether running it would do no more than define names, and so leave built-in options as they are."""
        try:
            return all(_is_definition(node) for text in self.texts.values() for node in ast.parse(text).body)
        except (SyntaxError, ValueError, RecursionError):
            return False

    def _may_replace_a_builtin(self) -> bool:
        """Without the code, the built-in option of that name would silently stand in for the run's own."""
        try:
            code = References(Module(name, text) for name, text in self.texts.items())
            return not NEWER_NAMES.isdisjoint(code.possible_option_names())
        except (SyntaxError, ValueError, RecursionError):
            return True

    @cached_property
    def _private_copy(self) -> Path:
        """The checked texts and nothing else. In the run's folder, Python would also import bytecode and binaries."""
        copy = (storage.local_cache() / "code" / digest(self.texts)[:16]).resolve()
        for name, text in self.texts.items():
            if not (copy / name).exists() or (copy / name).read_bytes() != text.encode():
                storage.make_folder((copy / name).parent, "Name another folder with JAXFORMER_CACHE.")
                storage.write_atomically(copy / name, text.encode())
        return copy


def read_source(folder: Path, version: str) -> Source | None:
    """The `user_source` that has this hash, from its copy. None if that is lost or has been edited."""
    if version not in _versions:
        files = {str(file).removeprefix(f"{folder}/"): file for file in storage.files_of(folder) or ()}
        names = sorted(name for name in files if name.endswith((".py", ".txt")) and not _LATER_VERSION.match(name))
        texts = [(name, storage.read_bytes(files[name]).decode(errors="replace")) for name in names]
        inputs = [each for each in texts if each[0].endswith(".inputs.txt")]  # They come last, in the callbacks' order.
        for order in itertools.islice(itertools.permutations(inputs), 720):
            source = (*(each for each in texts if each not in inputs), *order)
            _versions[digest(source)] = source
    return _versions.get(version)


def trust(path: str | os.PathLike[str]) -> list[str]:
    """Trusts the code of a config in JSON, or of every run and evaluation in a folder. Returns the files.

    It runs nothing, and holds until the code changes.
    """
    place = storage.path(path)
    if not place.exists():
        raise UserError(f"{place} does not exist. Name a run, an evaluation, a folder of them, or a config in JSON.")
    if place.is_file():
        with record.trusting(True):
            fields = record.checked_config(place, flatten(storage.read_json(place)), {})
        return list(fields["imports"])
    files = _python_files(place)
    saved = {str(file): text for file, text in files.items() if "/source/" in f"/{str(file).removeprefix(str(place))}"}
    record.remember(record.of_texts(saved.items()))
    return list(saved)


@contextlib.contextmanager
def where_started(directory: str, cache_dir: str | None) -> Iterator[str]:
    """Works in the directory that a run's relative paths start from, and gives the cache to use there."""
    start = Path(directory) if os.path.isdir(directory) else Path()
    cache = storage.absolute(storage.cache_folder(record.checked_cache(cache_dir, start)))
    # In a notebook and under `python -c`, Python's path has the working directory, whichever it is at the time.
    relative = {os.path.abspath(entry): entry for entry in sys.path if not os.path.isabs(entry)}
    sys.path[:] = map(os.path.abspath, sys.path)
    try:
        with contextlib.chdir(start):
            yield str(cache)
    finally:
        sys.path[:] = [relative.pop(entry, entry) for entry in sys.path]


def _python_files(folder: Path) -> dict[Path, str]:
    files = [file for file in storage.files_of(folder) or () if file.suffix == ".py"]
    return {file: storage.read_bytes(file).decode("utf-8-sig", "replace") for file in files}


def _is_definition(node: ast.stmt) -> bool:
    match node:
        case ast.Import() | ast.ImportFrom() | ast.ClassDef() | ast.FunctionDef() | ast.Expr(value=ast.Constant()):
            return True
        case ast.Assign(targets=[ast.Name()]) | ast.AnnAssign(target=ast.Name()):
            return True
        case ast.If(orelse=[]):
            return ast.unparse(node.test) == "__name__ == '__main__'"
    return False
