"""A run's data.encoding is suggested, and never assumed: cp1252 would read a UTF-8 file too, and garble it."""

import codecs
import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxformer.checkpoints.folder import RunFolder
from jaxformer.core.errors import UserError
from jaxformer.data.textfile import Undecodable


@contextlib.contextmanager
def suggesting_trained_encoding(run: Path | None) -> Iterator[None]:
    try:
        yield
    except Undecodable as error:
        trained = ((RunFolder(run).config() if run else None) or {}).get("data.encoding")
        if not trained or _codec(trained) in ("utf-8", _codec(error.encoding)):
            raise
        raise UserError(
            f"{error.fault} The run was trained on {trained} files. If this is one too, set"
            f" --config.data.encoding={trained}."
        ) from None


def _codec(encoding: str) -> str:
    return codecs.lookup(encoding).name.removesuffix("-sig")
