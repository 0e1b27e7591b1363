"""What `jaxformer bench attention` has found, kept for each kind of device."""

import contextlib
import hashlib
import logging
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from jaxformer import storage
from jaxformer.config.schema import Config
from jaxformer.errors import UserError, warn_once
from jaxformer.parallel import hosts

logger = logging.getLogger(__name__)

REMEDY = "Choose another with JAXFORMER_CACHE."
_LIBRARIES = ("jax", "jaxlib", "libtpu", "tokamax", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


class Choice(NamedTuple):
    backend: str
    blocks: tuple[int, int] | None = None


class Result(NamedTuple):
    """Of one kind of call."""

    ranking: tuple[Choice, ...] = ()  # The backends that passed, fastest first.
    wrong: tuple[str, ...] = ()  # Those that gave a wrong answer.


def path_for(device_kind: str) -> Path:
    key = hashlib.sha256(f"{device_kind} {fingerprint()}".encode()).hexdigest()
    return Config().cache / "attention" / f"{key[:32]}.json"


shared: dict[str, dict[str, Result]] = {}  # The first host's, by kind of device.


def share(device_kind: str) -> None:
    """All hosts call it together."""
    shared[device_kind] = _parsed(hosts.lead(load, device_kind))


def load(device_kind: str) -> dict[str, Result]:
    """By kind of call. A damaged file counts as none, since the defaults are always sound."""
    path = path_for(device_kind)
    try:
        return _parsed((storage.read_json(path) or {"kinds": {}})["kinds"])
    except (UserError, AttributeError, KeyError, TypeError, ValueError):
        warn_once(logger, f"{path} is damaged, and is ignored. `jaxformer bench attention` writes it again.")
        return {}


def save(device_kind: str, results: dict[str, Result]) -> Path:
    """Keeps what is known of other kinds of call. A wrong answer stays on record, as it may show only at one length."""
    path, kinds = path_for(device_kind), load(device_kind)
    for kind, result in results.items():
        wrong = tuple(dict.fromkeys(kinds.get(kind, Result()).wrong + result.wrong))
        kinds[kind] = Result(tuple(choice for choice in result.ranking if choice.backend not in wrong), wrong)
    storage.make_folder(path.parent, REMEDY)
    storage.write_json(path, {"device": device_kind, "kinds": kinds})
    return path


def _parsed(kinds: dict[str, Any]) -> dict[str, Result]:
    return {
        kind: Result(tuple(Choice(str(name), blocks and tuple(blocks)) for name, blocks in ranking), tuple(wrong))
        for kind, (ranking, wrong) in kinds.items()
    }


@cache
def fingerprint() -> str:
    """A result says nothing of an edited kernel, or of another compiler."""
    versions = []
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{library}=={metadata.version(library)}")
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return " ".join([*versions, hashlib.sha256(source).hexdigest()])
