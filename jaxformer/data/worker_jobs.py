"""Sending the building of a cache entry to a worker process, with the user's code that it needs."""

import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxformer.core import registry, user_code
from jaxformer.core.errors import in_brief
from jaxformer.data import cache
from jaxformer.parallel.worker import Lost, Worker

# No accelerator, no part in a run of several hosts, and one core.
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "JAXFORMER_HOSTS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

Build = Callable[[Path], cache.Facts]
_serving = False


class CannotWork(Exception):
    """Why the parent must do a job itself."""


def build_in(worker: Worker, imports: Sequence[str], folder: Path | None, build: Build) -> cache.Facts | None:
    """The entry's facts, or None if another process is building it. With no folder, the worker only loads `build`."""
    _Pickler(message := io.BytesIO(), tuple(imports)).dump((folder, build))
    try:
        facts, failure = worker.call(None, _build, message.getvalue())
    except Lost as error:
        raise CannotWork(f"a worker was lost, as {error}") from None
    if failure:
        raise CannotWork(failure)
    return facts


def _build(message: bytes) -> tuple[cache.Facts | None, str | None]:
    """Runs in the worker, and gives the entry's facts or the reason for a failure."""
    global _serving
    _serving = True
    try:
        folder, build = pickle.loads(message)
        return folder and cache.ensure_unless_busy(folder, build), None
    except Exception as error:
        return None, str(error) if isinstance(error, CannotWork) else in_brief(error)


def refuse_in_worker() -> None:
    if _serving:
        raise CannotWork("a file that defines one of your options starts a run when it is imported")


class _Pickler(pickle.Pickler):
    """Sends the user's classes and functions with their source, so that a worker can tell if it has the same."""

    def __init__(self, file: io.BytesIO, imports: tuple[str, ...]) -> None:
        super().__init__(file)
        self._imports = imports

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | types.FunctionType) or registry.is_builtin(value):  # type: ignore[arg-type]
            return NotImplemented
        name, module = value.__qualname__, sys.modules.get(value.__module__)
        # A copy of such code would lack whatever else the script has set up, and might give other tokens unnoticed.
        if module is None or module.__name__ == "__main__" or "<" in name:
            raise CannotWork(
                f"{name} is defined in a script, a notebook or a function. To use all cores, define it at the top"
                " level of a file in the config's imports"
            )
        file = getattr(module, "__file__", None) if module.__spec__ is None else None  # If `run_file` made the module.
        if not (file or (isinstance(value, type) and issubclass(value, registry.Option))):
            return NotImplemented
        return _find, (self._imports, module.__name__, file, name, user_code.source_of(value))  # type: ignore[arg-type]


def _find(imports: tuple[str, ...], module: str, file: str | None, name: str, source: user_code.SourceCode) -> Any:
    _run_imports(imports)
    if file and module not in sys.modules:
        user_code.run_file(Path(file))
    found: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if user_code.source_of(found) != source:
        raise CannotWork(f"{name}, or its file, has changed since it was loaded")
    return found


_run_imports = functools.cache(user_code.run_imports)
