"""`export`: a trained model as transformers reads it, or its low-rank updates as PEFT does."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxformer import storage
from jaxformer.objectives.seq2seq import start_token
from jaxformer.pretrained.adapter_export import export_adapter
from jaxformer.pretrained.configured import PathLike, configured_model, tokenizer_of
from jaxformer.pretrained.hf import exporting
from jaxformer.pretrained.hf.choosing import choose


def export(
    model: PathLike, out: PathLike, overrides: Mapping[str, Any] | None = None, *, adapter: bool = False
) -> dict[str, Any]:
    """Writes a folder that transformers loads, with any update merged, or says which options have no counterpart.

    With `adapter` it writes only the low-rank update, and the result's `code` is the Python that loads it with PEFT.
    """
    source, config, arrays = configured_model(model, overrides)
    if adapter:
        return export_adapter(source, config, arrays, storage.path(out))
    has_text = config.family.option_name != "vit" and source.fields.get("tokenizer.kind") != "ids"
    tokenizer = tokenizer_of(source) if has_text else None
    if config.family.has_source and tokenizer:
        config = dataclasses.replace(config, start_token=start_token(config, tokenizer))

    def read(path: str) -> np.ndarray:
        return np.asarray(source.read({path: arrays[path]})[path])

    readers: dict[str, Callable[[], np.ndarray]] = {path: partial(read, path) for path in arrays}
    adapts = config.family.option_name == "vit" and choose(config, 1, source.model_type)[0].resizes_positions
    for path in set() if adapts else arrays.keys() & {"patches/positions", "frames/positions"}:
        family, table = config.family.with_own_table(jnp.asarray(read(path)))  # type: ignore[attr-defined]
        config, readers[path] = dataclasses.replace(config, family=family), partial(np.asarray, table)
    return exporting.export(config, readers, tokenizer, storage.path(out), source.model_type, source.usage)
