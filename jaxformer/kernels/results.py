"""What checking and timing the attention backends has found, kept for each kind of device."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxformer import storage
from jaxformer.core.errors import UserError, warn_once
from jaxformer.parallel import hosts

logger = logging.getLogger(__name__)

REMEDY = "Choose another with JAXFORMER_CACHE."
SECONDS_FOR_LOCK = 600  # Longer than a run's check takes. Whoever holds it still has been suspended.
_LIBRARIES = ("jax", "jaxlib", "tokamax", "libtpu", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


class Choice(NamedTuple):
    backend: str
    blocks: tuple[int, int] | None = None

    @classmethod
    def parsed(cls, stored: Any) -> "Choice":
        """From the lists that JSON makes of one."""
        name, blocks = stored
        return cls(str(name), blocks and tuple(blocks))


class RaceResult(NamedTuple):
    """How the backends did on one kind of call."""

    ranking: tuple[Choice, ...] = ()  # The backends that passed, fastest first.
    wrong: tuple[str, ...] = ()  # Those that gave a wrong answer.
    crashed: tuple[str, ...] = ()  # Those that crashed or hung, and have not passed since.

    @property
    def barred(self) -> tuple[str, ...]:
        return self.wrong + self.crashed


RaceResults = Mapping[str, RaceResult]  # By kind of call.

_shared: dict[str, RaceResults] = {}  # The first host's, by kind of device.
_fixed: ContextVar[tuple[str, RaceResults] | None] = ContextVar("fixed", default=None)


def path_for(device_kind: str) -> Path:
    key = hashlib.sha256(f"{device_kind} {fingerprint()}".encode()).hexdigest()
    return storage.cache_folder() / "attention" / key[:32] / "results.json"


def in_force(device_kind: str) -> RaceResults:
    """The results that `auto` follows."""
    if (held := _fixed.get()) and held[0] == device_kind:
        return held[1]
    # Hosts that chose differently would run different programs, so none of several reads its own results here.
    return load(device_kind) if jax.process_count() == 1 else _shared.get(device_kind, {})


@contextlib.contextmanager
def fixed(device_kind: str, results: RaceResults) -> Iterator[None]:
    """Within this context, `auto` follows these results instead of the stored ones."""
    token = _fixed.set((device_kind, results))
    try:
        yield
    finally:
        _fixed.reset(token)


def share(device_kind: str) -> dict[str, RaceResult]:
    """Gives every host what the first has stored. All call it together."""
    _shared[device_kind] = results = _parsed(hosts.run_on_main(load, device_kind))
    return results


def load(device_kind: str) -> dict[str, RaceResult]:
    """The stored results. A damaged file counts as empty, since the default backends are always correct."""
    path = path_for(device_kind)
    try:
        return _parsed((storage.read_json(path) or {"kinds": {}})["kinds"])
    except (UserError, AttributeError, KeyError, TypeError, ValueError):
        warn_once(logger, f"{path} is damaged, and is ignored. `jaxformer bench attention` writes it again.")
        return {}


def locked(device_kind: str) -> contextlib.AbstractContextManager[None]:
    """A lock to hold around `save`, and around measuring what another process might be measuring too."""
    storage.make_folder(folder := path_for(device_kind).parent, REMEDY)
    return storage.owning_when_free(folder, seconds=SECONDS_FOR_LOCK)


def save(device_kind: str, results: RaceResults) -> Path:
    path = path_for(device_kind)
    storage.make_folder(path.parent, REMEDY)
    storage.write_json(path, {"device": device_kind, "kinds": merged(load(device_kind), results)})
    return path


def merged(earlier: RaceResults, later: RaceResults) -> dict[str, RaceResult]:
    """A wrong answer stays on record, as it may show only at one length. A crash stays until the backend passes."""
    kinds = dict(earlier)
    for kind, new in later.items():
        old, passed = kinds.get(kind, RaceResult()), {choice.backend for choice in new.ranking}
        wrong = tuple(dict.fromkeys(old.wrong + new.wrong))
        crashed = tuple(name for name in dict.fromkeys(old.crashed + new.crashed) if name not in passed)
        ranking = tuple(choice for choice in new.ranking or old.ranking if choice.backend not in wrong + crashed)
        kinds[kind] = RaceResult(ranking, wrong, crashed)
    return kinds


def _parsed(kinds: dict[str, Any]) -> dict[str, RaceResult]:
    return {
        kind: RaceResult(tuple(map(Choice.parsed, ranking)), tuple(wrong), tuple(crashed))
        for kind, (ranking, wrong, crashed) in kinds.items()
    }


@cache
def fingerprint() -> str:
    """Identifies the kernels' code and the compiler, since a result holds only while both are unchanged."""
    versions = []
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{library}=={metadata.version(library)}")
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return " ".join([*versions, hashlib.sha256(source).hexdigest()])
