"""The command line: parse, call one public function, print."""

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import TextIO

from jaxformer.checkpoints import trust
from jaxformer.cli import commands
from jaxformer.cli.parser import parse
from jaxformer.cli.supervisor import supervise
from jaxformer.core.errors import LESS_MEMORY, LESS_MEMORY_IN_USE, UserError, in_brief, remedy_for
from jaxformer.core.streams import outlasting_readers
from jaxformer.parallel import hosts
from jaxformer.storage import to_json
from jaxformer.sweeps import watch


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 for success, 2 for a mistake in the input, 1 for anything else."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal without ± must not lose the table.
    if argv is None:
        # Importing JAX makes very many objects that stay. Walking them as they come, and at the exit, takes 0.7 s.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    with outlasting_readers():
        return _run(argv)


def _run(argv: Sequence[str] | None) -> int:
    arguments = Namespace(command="")
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        if argv is None and _runs_trials_here(arguments) and not watch.folder():
            return supervise()
        command = commands.COMMANDS[arguments.command]
        with _messages_on_stderr(), _output_on_stderr() as arguments.stdout, trust.trusting(arguments.trust):
            result = command.run(arguments)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        resumes = "The same command goes on from what was saved."
        print("Interrupted.", "Nothing was written." if arguments.command == "predict" else resumes, file=sys.stderr)
        return 1
    except Exception as error:
        if remedy_for(error) != LESS_MEMORY or arguments.command not in ("generate", "eval", "predict"):
            raise
        print(f"Error: {in_brief(error)}. {LESS_MEMORY_IN_USE}", file=sys.stderr)
        return 1
    if hosts.is_first() and arguments.json:
        print(to_json(result), end="")
    elif hosts.is_first():
        command.show(result)
    return 0 if command.succeeded(result) else 1


def _runs_trials_here(arguments: Namespace) -> bool:
    """Whether this is a local sweep on one host. With several hosts, a supervisor could not restart just one."""
    alone = os.environ.get("JAXFORMER_HOSTS", "") in ("", "1")
    return alone and arguments.command == "sweep" and arguments.executor == "local" and not arguments.dry_run


@contextlib.contextmanager
def _output_on_stderr() -> Iterator[TextIO]:
    """What the user's own files or a library's native code print must not end up inside the JSON.

    It gives the real standard output.
    """
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with (
            open(stdout, "w", errors="backslashreplace", closefd=False) as real,
            contextlib.redirect_stdout(sys.stderr),
        ):
            yield real
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR and not hosts.is_first():
            return
        # sys.stderr is looked up each time, because the progress bar replaces it while it shows.
        print(("Warning: " if record.levelno == logging.WARNING else "") + self.format(record), file=sys.stderr)


@contextlib.contextmanager
def _messages_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("jaxformer"), _Handler()
    level, logger.propagate = logger.level, False
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True
