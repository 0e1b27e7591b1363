"""A process that builds cache entries for its parent.

It is a new interpreter, since a fork would inherit JAX's locks and devices. Unlike one of `multiprocessing`, it never
runs the user's script again, so that needs no `if __name__ == "__main__"`.
"""

import functools
import importlib
import io
import os
import pickle
import subprocess
import sys
import threading
import types
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from jaxformer.core import registry, user_code
from jaxformer.core.errors import in_brief
from jaxformer.data import cache

# No accelerator, no part in a run of several hosts, and one core.
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "JAXFORMER_HOSTS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_START = "import sys; from jaxformer.data.worker import serve; serve(int(sys.argv[1]))"
_STDERR = 2

Build = Callable[[Path], cache.Facts]
_serving = False


class CannotWork(Exception):
    """Why the parent must do a job itself."""


class Worker:
    """The parent's end. One thread at a time may use it, and leaving its `with` block kills the process."""

    def __init__(self, imports: Sequence[str]) -> None:
        self._imports = tuple(imports)
        self._connection, other_end = Pipe()
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(other_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=_STDERR,  # What the user's code prints must not get into a command's JSON.
                pass_fds=[other_end.fileno()],
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # Ctrl-C is for the parent.
            )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._process.communicate()

    def kill(self) -> None:
        self._process.kill()

    def load(self, build: Build) -> None:
        """Returns once the process has imported all that such a job needs."""
        self.build(None, build)

    def build(self, folder: Path | None, build: Build) -> cache.Facts | None:
        """The entry's facts, or None if another process is building it."""
        _Pickler(message := io.BytesIO(), self._imports).dump((folder, build))
        try:
            self._connection.send_bytes(message.getvalue())
            facts, failure = self._connection.recv()
        except (EOFError, OSError):
            raise CannotWork(f"a worker ended with status {self._process.wait()}") from None
        if failure:
            raise CannotWork(failure)
        return facts


def serve(descriptor: int) -> None:
    global _serving
    _serving = True

    def end_with_parent() -> None:
        os.read(0, 1)  # The parent holds the other end, and never writes.
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    while True:
        try:
            message = connection.recv_bytes()
        except (EOFError, OSError):
            return
        try:
            folder, build = pickle.loads(message)
            connection.send((folder and cache.ensure_unless_busy(folder, build), None))
        except Exception as error:
            connection.send((None, str(error) if isinstance(error, CannotWork) else in_brief(error)))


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


def _find(imports: tuple[str, ...], module: str, file: str | None, name: str, source: user_code.Source) -> Any:
    _run_imports(imports)
    if file and module not in sys.modules:
        user_code.run_file(Path(file))
    found: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if user_code.source_of(found) != source:
        raise CannotWork(f"{name}, or its file, has changed since it was loaded")
    return found


_run_imports = functools.cache(user_code.run_imports)
