"""Paths on a disk or in a bucket."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from jaxformer.core.errors import UserError

T = TypeVar("T")

DEFAULT_CACHE = "~/.cache/jaxformer"
REQUESTS_AT_ONCE = 32
_BACKENDS = {"gs": ("gcsfs", "pip install gcsfs"), "s3": ("s3fs", 'in the jaxformer folder, pip install ".[s3]"')}


def path(spec: str | os.PathLike[str]) -> Path:
    """A local path, or for a URL the look-alike from etils. Use `absolute` on it, never `resolve`."""
    return _reachable(os.fspath(spec)) if in_bucket(spec) else Path(spec).expanduser()


def in_bucket(spec: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(spec)


def absolute(place: Path) -> Path:
    return place if in_bucket(place) else place.resolve()


def cache_folder(chosen: str | None = None) -> Path:
    """The folder of the caches: the one that a config's `cache_dir` chooses, or $JAXFORMER_CACHE, or the default."""
    return path(chosen or os.environ.get("JAXFORMER_CACHE") or DEFAULT_CACHE)


def local_cache() -> Path:
    chosen = os.environ.get("JAXFORMER_CACHE", "")
    return path(DEFAULT_CACHE) if in_bucket(chosen) else cache_folder()


def on_disk(place: Path) -> Path:
    """A local path itself, or where this host keeps its copy of one in a bucket."""
    return local_cache() / "buckets" / str(place).replace("://", "/") if in_bucket(place) else place


@cache
def _reachable(url: str) -> Path:
    scheme, _, rest = url.partition("://")
    if scheme not in _BACKENDS or not rest.partition("/")[0]:
        raise UserError(f"{url} is a URL, but neither gs://BUCKET/PATH nor s3://BUCKET/PATH. Mount or copy it.")
    if importlib.util.find_spec(_BACKENDS[scheme][0]) is None:
        raise UserError(f"{scheme}:// needs an extra. Run: {_BACKENDS[scheme][1]}")
    try:
        with contextlib.suppress(FileNotFoundError):
            store_of(url).info(url)
    except Exception as error:  # Each store's client has its own kinds.
        raise UserError(f"{url} cannot be reached: {error}. Check the address and this host's credentials.") from None
    return bucket_path(url)


def bucket_path(url: str) -> Path:
    from etils import epath

    return cast(Path, epath.Path(url))


def store_of(place: str | Path) -> Any:
    """The fsspec file system behind etils' paths, Orbax's among them."""
    os.environ.setdefault("EPATH_USE_TF", "0")  # Or etils would switch to TensorFlow's wherever that is installed.
    from etils.epath.backend import fsspec_backend

    store = fsspec_backend.fs(place)
    store.dircache.use_listings_cache = False  # A remembered listing hides what other processes have written since.
    return store


def each(function: Callable[[Any], T], items: Sequence[Any], remote: bool) -> list[T]:
    """function(item) for every item. Requests to a bucket mostly wait, so several go at once."""
    if not remote or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))
