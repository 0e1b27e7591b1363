"""The error that means "your input is wrong", as opposed to "jaxformer is", and remedies for what runs out."""

import difflib
import importlib
import logging
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

LESS_MEMORY = (
    "To need less memory, raise train.microbatches, set model.remat=full, or spread the weights over devices with"
    " mesh.fsdp: with these the run goes on in its folder. A lower train.batch_size or data.seq_len, a smaller"
    " model or model.dtype=bfloat16 needs a new folder. For eval.task lower eval.batch_size, and in a sweep give"
    " --parallel=1. `jaxformer plan` says what fits."
)
LESS_MEMORY_IN_USE = (
    "To need less memory, lower the batch size, --max_new_tokens or --beams, set model.quantization=int8, or spread the"
    " model over devices with mesh.tensor."
)
MORE_SPACE = "Free some space. The same command then goes on from what was saved."


class UserError(ValueError):
    """A mistake in a config, a file or a command. The message names the place, the cause and the remedy."""


class InUse(UserError):
    """A live process holds the folder."""


class CannotWrite(UserError, OSError):
    """A disk is full, or a folder is read-only."""


def remedy_for(error: BaseException) -> str | None:
    """Advice, if memory or disk space ran out. It goes by the message, since XLA and other hosts give no more."""
    text = f"{type(error).__name__}: {error}"
    if re.search("No space left on device|Disk quota exceeded|File too large", text):
        return MORE_SPACE
    if re.search("MemoryError|bad_alloc|[Oo]ut of memory|OUT_OF_MEMORY|RuntimeError: RESOURCE_EXHAUSTED", text):
        return LESS_MEMORY
    return remedy_for(error.__cause__) if error.__cause__ else None


def in_brief(error: BaseException) -> str:
    """The start of an error's message. XLA would go on to list every buffer, and TensorStore its whole spec."""
    return re.split(r"\n| \[(?:source|tensorstore|os_error)", f"{type(error).__name__}: {error}")[0].rstrip(".: ")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the known name nearest to a misspelt one, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def from_extra(module: str, extra: str) -> Any:
    """Imports an optional dependency, or says which of jaxformer's extras installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f'This needs {module}. In the jaxformer folder, run: pip install ".[{extra}]"') from None


@cache
def warn_once(logger: logging.Logger, message: str) -> None:
    """Logs a warning once in a process, so that a sweep does not repeat it for each trial."""
    logger.warning("%s", message)
