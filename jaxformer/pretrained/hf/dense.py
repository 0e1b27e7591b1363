"""The weights of sentence-transformers' Dense modules. Each module has a folder and a file of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxformer.core.errors import UserError
from jaxformer.models.config import ModelConfig
from jaxformer.models.heads import PROJECTION
from jaxformer.pretrained.hf.names import HfTensor

WEIGHTS = "model.safetensors"


def dense_folders(model: ModelConfig) -> list[str]:
    """Their names in an export, where the Transformer and the Pooling come first."""
    sizes = model.projection_dims if model.head == "embedding" else None
    return [f"{2 + index}_Dense" for index in range(len(sizes or ()))]


def dense_files(folder: Path, modules: Sequence[str]) -> Iterator[Path]:
    for module in modules:
        if not (folder / module / WEIGHTS).exists():
            raise UserError(
                f"It has no {module}/{WEIGHTS}, and jaxformer opens no pickled weights, since they can run code. If you"
                " trust them, load the model in sentence-transformers and call save."
            )
        yield folder / module / WEIGHTS


def dense_tensors(modules: Sequence[str]) -> dict[str, HfTensor]:
    """By our path, each array that the modules may have."""
    return {
        f"{PROJECTION}/dense_{index}/{leaf}": HfTensor((f"{module}/linear.{name}",), transposed=leaf == "kernel")
        for index, module in enumerate(modules)
        for leaf, name in (("kernel", "weight"), ("bias", "bias"))
    }


def write_dense(
    model: ModelConfig, weights: Mapping[str, Callable[[], np.ndarray]], folder: Path
) -> dict[str, Callable[[], np.ndarray]]:
    """Returns the other weights, which go into transformers' own file."""
    rest, files = dict(weights), {module: dict[str, np.ndarray]() for module in dense_folders(model)}
    for path, tensor in dense_tensors(list(files)).items():
        if path in rest:
            module, name = tensor.names[0].split("/")
            files[module][name] = np.ascontiguousarray(rest.pop(path)().T)
    for module, arrays in files.items():
        (folder / module).mkdir()
        save_file(arrays, folder / module / WEIGHTS, {"format": "pt"})
    return rest
