"""Reading safetensors files a slice at a time. No other format is opened, since a pickle can run code."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.pretrained.hf.names import HfTensor

Shape = tuple[int, ...]
FLOATS = ("F64", "F32", "F16", "BF16")
BLOCK = 2**20  # Numbers that are read at a time.


def weight_files(folder: Path) -> list[Path]:
    index = storage.read_json(folder / "model.safetensors.index.json")
    single = folder / "model.safetensors"
    if single.exists():
        return [single]
    if not index:
        pickles = [path.name for path in storage.children(folder) if path.suffix in (".bin", ".pt", ".pth", ".ckpt")]
        only = f", only {pickles[0]}" if pickles else ""
        raise UserError(
            f"It has no model.safetensors{only}. Pickled weights can run code, so"
            " jaxformer never opens them. If you trust them, load the model in transformers and call save_pretrained."
        )
    names = sorted(set(map(str, dict(index.get("weight_map") or {}).values())))
    if absent := [name for name in names if Path(name).name != name or not (folder / name).exists()]:
        raise UserError(f"model.safetensors.index.json lists {absent[0]}, which is not beside it. Download it again.")
    return [folder / name for name in names]


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(storage.fetched(file), "numpy") as tensors:
            yield tensors
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{file} is truncated or damaged ({error}). Delete it and download it again.") from None


class TensorFiles:
    """The tensors of some files, by names without the body's prefix. Those in `modules` are named FOLDER/NAME."""

    def __init__(self, files: list[Path], prefixes: tuple[str, str], modules: Collection[str] = ()) -> None:
        self.places: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, str] = {}
        self.metadata: dict[str, str] = {}
        self._within: dict[str, tuple[int, int]] = {}  # A matrix's expert and its first row, in a stack of experts.
        for file in files:
            with _opened(file) as tensors:
                self.metadata |= tensors.metadata() or {}
                for key in tensors.keys():  # noqa: SIM118 (it is no dict)
                    name = key.removeprefix(prefixes[0]).removeprefix(prefixes[1])
                    name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
                    name = f"{file.parent.name}/{name}" if file.parent.name in modules else name
                    if name in self.places:
                        raise UserError(f"It stores {name} twice.")
                    self.places[name], described = (file, key), tensors.get_slice(key)
                    self.shapes[name], self.dtypes[name] = _flattened(described.get_shape()), described.get_dtype()

    def alias(self, name: str, of: str) -> None:
        self.places[name], self.shapes[name], self.dtypes[name] = self.places[of], self.shapes[of], self.dtypes[of]

    def as_vector(self, name: str, size: int) -> None:
        """Takes a tensor as one of a single axis, and as so many zeros if it is absent."""
        self.shapes[name] = (math.prod(self.shapes.get(name, (size,))),)
        self.dtypes.setdefault(name, "F32")

    def unstack(self, stacked: Mapping[str, tuple[str, ...]]) -> None:
        """Shows each tensor that holds all of a layer's experts as the matrices of single experts."""
        for name in [name for name in self.places if name.rpartition(".experts.")[2] in stacked]:
            module, _, leaf = name.rpartition(".")
            (file, key), parts = self.places[name], stacked[leaf]
            with _opened(file) as tensors:
                shape = tensors.get_slice(key).get_shape()
            if len(shape) != 3 or shape[1] % len(parts):
                raise UserError(f"{name} has the shape {shape}, which is no stack of experts.")
            rows = shape[1] // len(parts)
            for expert, (index, part) in itertools.product(range(shape[0]), enumerate(parts)):
                if (single := f"{module}.{expert}.{part}.weight") in self.places:
                    raise UserError(f"It stores {single} twice: also in {name}.")
                self.alias(single, name)
                self.shapes[single], self._within[single] = (rows, shape[2]), (expert, index * rows)
            del self.shapes[name]

    def shape_of(self, tensor: HfTensor) -> Shape:
        shapes = {self.shapes[name] for name in tensor.names}
        if len(shapes) > 1 or not min(shapes) or any(self.dtypes[name] not in FLOATS for name in tensor.names):
            name = tensor.names[0]
            raise UserError(f"{name} holds {self.dtypes[name]} of {self.shapes[name]}, which is not a plain weight.")
        shape = list(shapes.pop())[:: -1 if tensor.transposed else 1]
        shape[0] -= tensor.skipped
        if not tensor.part.divides(shape[-1]):
            raise UserError(f"{tensor.names[0]} has {shape[-1]} outputs, which do not divide as config.json says.")
        shape[-1] = len(tensor.part.columns(shape[-1]))
        return (len(tensor.names), *shape) if tensor.stacked else tuple(shape)

    def read(self, tensor: HfTensor, index: tuple[slice, ...]) -> np.ndarray:
        """Part of our array, in float32."""
        shape = self.shape_of(tensor)
        spans = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        out = _aligned(tuple(map(len, spans)))
        names = [tensor.names[expert] for expert in spans.pop(0)] if tensor.stacked else tensor.names
        spans[0] = _shifted(spans[0], tensor.skipped)
        columns = tensor.part.columns(self.shapes[names[0]][0 if tensor.transposed else -1])[spans[-1]]
        breaks = np.flatnonzero(np.diff(columns) != 1) + 1  # Between the groups of a fused matrix.
        for stored, piece in zip(np.split(columns, breaks), np.split(out, breaks, axis=-1), strict=True):
            spans[-1] = range(stored[0], stored[-1] + 1)
            for name, into in zip(names, piece if tensor.stacked else [piece], strict=True):
                start, as_stored = 0, into.T if tensor.transposed else into
                for block in self._blocks(name, spans[:: -1 if tensor.transposed else 1]):
                    as_stored[start : (start := start + len(block))] = block
        return out

    def on_devices(self, tensors: dict[str, HfTensor], shapes: dict[str, Any]) -> dict[str, jax.Array]:
        """Each device's part of each array is read on its own."""
        return {
            path: jax.make_array_from_callback(like.shape, like.sharding, partial(self.read, tensors[path]))
            for path, like in shapes.items()
        }

    def equal(self, first: str, second: str) -> bool:
        spans = [range(size) for size in self.shapes[first]]
        blocks = zip(self._blocks(first, spans), self._blocks(second, spans), strict=True)
        return self.shapes[first] == self.shapes[second] and all(np.array_equal(*pair) for pair in blocks)

    def _blocks(self, name: str, spans: list[range]) -> Iterator[np.ndarray]:
        if name not in self.places:
            yield np.zeros(tuple(map(len, spans)), np.float32)
            return
        (file, key), rows = self.places[name], max(BLOCK // max(int(np.prod(self.shapes[name][1:])), 1), 1)
        for start in range(0, len(spans[0]), rows):
            with _opened(file) as tensors:  # Anew each time, because the pages that it has touched stay resident.
                block = spans[0][start : start + rows], *spans[1:]
                index, part = tuple(slice(span.start, span.stop) for span in block), tensors.get_slice(key)
                if name in self._within:
                    expert, first = self._within[name]
                    yield part[expert, first + block[0].start : first + block[0].stop, index[1]]
                    continue
                is_plain = tuple(part.get_shape()) == self.shapes[name]
                yield (part if is_plain else tensors.get_tensor(key).reshape(self.shapes[name]))[index]


def _flattened(shape: list[int]) -> Shape:
    """As a vector or a matrix: without the axes that only broadcast, and with a convolution's inputs in one."""
    if len(shape) in (1, 2):
        return tuple(shape)
    first, *rest = list(itertools.dropwhile((1).__eq__, shape)) or [1]
    return (first, math.prod(rest)) if rest else (first,)


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _aligned(shape: Shape) -> np.ndarray:
    """A CPU device takes such an array over without copying it."""
    size = 4 * int(np.prod(shape))
    space = np.empty(size + 64, np.uint8)
    start = -space.ctypes.data % 64
    return space[start : start + size].view(np.float32).reshape(shape)
