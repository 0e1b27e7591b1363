"""Writing our arrays as the safetensors files of a model type."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from jaxformer.core.errors import UserError
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.keys import HfConfig

SHARD_BYTES = 2**32


def hf_tensors(
    hf_model: HfModel, model: ModelConfig, hf_config: HfConfig, weights: Mapping[str, Callable[[], np.ndarray]]
) -> Iterator[tuple[str, np.ndarray]]:
    places = {path: place for path, place in hf_model.places(model, hf_config).items() if path in weights}
    if unnamed := weights.keys() - places.keys():
        raise UserError(f"The hf_model {hf_model.option_name!r} has no name for {min(unnamed)}. Add it to `weights`.")
    for (prefix, names), group in itertools.groupby(
        sorted(places, key=places.__getitem__), lambda path: (places[path][0], places[path][1].names)
    ):
        paths = list(group)
        tensor, array = places[paths[0]][1], np.concatenate([weights[path]() for path in paths], axis=-1)
        array = np.pad(tensor.part.in_stored_order(array), [(tensor.skipped, 0)] + [(0, 0)] * (array.ndim - 1))
        for name, each in zip(names, array if tensor.stacked else [array], strict=True):
            untied = [
                copy
                for copy, original in hf_model.copies.items()
                if original == name and ".bias" in name and not model.tie_embeddings
            ]
            stored = np.array(each.T if tensor.transposed else each, order="C")
            stored = stored.reshape(hf_model.stored_shape(paths[0], stored.shape, model))
            yield from ((prefix + one, stored) for one in (name, *untied))


def write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: Path) -> dict[str, Any]:
    """Only one file's tensors are in memory at a time. Returns the index, if there are several files."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0
    for name, array in itertools.chain(tensors, [("", np.zeros(0))]):
        if held and (not name or sum(each.nbytes for each in held.values()) + array.nbytes > SHARD_BYTES):
            save_file(held, folder / str(len(shards)), {"format": "pt"})
            shards.append(list(held))
            held = {}
        held[name], total = array, total + array.nbytes
    names = [f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" for index in range(len(shards))]
    for index, name in enumerate(names):
        (folder / str(index)).rename(folder / (name if len(shards) > 1 else "model.safetensors"))
    places = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    return (
        {"model.safetensors.index.json": {"metadata": {"total_size": total}, "weight_map": places}}
        if len(shards) > 1
        else {}
    )
