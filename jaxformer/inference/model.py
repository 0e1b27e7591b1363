"""A model with its weights on the devices, ready to run."""

import dataclasses
import math
import operator
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxformer.checkpoints.usage import Usage
from jaxformer.core.errors import UserError
from jaxformer.data import media
from jaxformer.data.examples import padded
from jaxformer.data.files import File
from jaxformer.data.images import pixels_of, read_image
from jaxformer.inference.meter import Meter
from jaxformer.models.checks import with_verified_bias
from jaxformer.models.config import ModelConfig
from jaxformer.models.family import Lengths
from jaxformer.models.network import Network
from jaxformer.models.precision import resolved
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features, Model
from jaxformer.objectives.pieces import present
from jaxformer.objectives.seq2seq import framed_source, laid_out, start_token
from jaxformer.parallel import spanning
from jaxformer.parallel.mesh import BATCH_AXES, one_device, sharding
from jaxformer.parallel.runtime import compiler_options
from jaxformer.parallel.target import target_of, tracing_on
from jaxformer.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class LoadedModel:
    config: ModelConfig
    params: Tree
    tokenizer: Tokenizer | None
    usage: Usage = Usage()
    name: str = "The model"
    mesh: jax.sharding.Mesh = field(default_factory=one_device)
    changes: tuple[tuple[str, str], ...] = ()  # The fields of its architecture that `load` overrode.
    meter: Meter = field(default_factory=Meter)
    compiled: dict[Any, Any] = field(default_factory=dict)  # Executables and shortcut verdicts. Copies share them.
    _derived: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", resolved(self.config, target_of(self.mesh)))

    @property
    def derived(self) -> dict[str, Any]:
        """What has been made from these weights. It is forgotten once they are replaced, here or in a copy."""
        leaves, known = jax.tree.leaves(self.params), self._derived.get("leaves", ())
        if len(leaves) != len(known) or any(map(operator.is_not, leaves, known)):
            self._derived.clear()
            self._derived["leaves"] = leaves
        return self._derived

    @property
    def labels(self) -> tuple[str, ...]:
        return self.config.labels

    @property
    def module(self) -> nn.Module:
        return Network(self.config)

    @property
    def text(self) -> Tokenizer:
        """The tokenizer, for work that needs one."""
        if self.tokenizer is None:
            raise UserError(f"{self.name} came without a tokenizer, so it takes ids alone.")
        return self.tokenizer

    @property
    def is_autoregressive(self) -> bool:
        return self.config.is_autoregressive

    @property
    def context(self) -> int:
        """Most tokens in a row. T5 names no limit."""
        return (self.config.max_positions or 2**31) - self.config.prompt_tokens

    @property
    def usual_tokens(self) -> int:
        """The length of the rows that the model was made for."""
        return min(self.usage.max_tokens or self.config.max_positions or 512, self.context)

    @property
    def row_multiple(self) -> int:
        """How many devices share a batch, whose rows must be a multiple of that."""
        return math.prod(self.mesh.shape[axis] for axis in BATCH_AXES)

    def tracing(self) -> AbstractContextManager[None]:
        """A context in which code is traced for the model's mesh and matmul precision."""
        return tracing_on(self.mesh, self.config.matmul_precision)

    def metered(self) -> "LoadedModel":
        """The same model, with a meter that starts now."""
        return dataclasses.replace(self, meter=Meter(self.mesh.local_devices))

    def __call__(
        self, texts: str | Sequence[str] | None = None, second: str | Sequence[str] | None = None, *, images: Any = None
    ) -> np.ndarray:
        """Logits, or embeddings: of texts, as in `features`, or of the images at some paths."""
        if (texts is None) == (images is None) or (texts is None and second is not None):
            raise UserError("Give texts or images. `generate` asks a question about an image.")
        if texts is None:
            return self.run(self.image_features(files := media.named(images), len(files)))
        return self.run(self.features(texts, second))

    def run(self, features: Features) -> np.ndarray:
        """Logits or embeddings for a batch: ids under "inputs", with any other features."""
        return spanning.whole(self.start(features))

    def start(self, features: Features) -> jax.Array:
        """`run` without waiting for the result."""
        return self.call(_forward, (), self.params, features)

    def image_features(self, files: Sequence[File], rows: int) -> Features:
        family: Any = self.config.family
        if family.modality != "image" or self.is_autoregressive:
            raise UserError(f"{self.name} does not classify or embed images.")
        pixels = np.stack(media.each(lambda file: pixels_of(read_image(file), family), files))
        return {"pixels": np.pad(pixels, [(0, rows - len(files))] + [(0, 0)] * 3)}

    def call(
        self, function: Callable[..., Any], static: tuple[Any, ...], *arrays: Any, donate: Any = (), options: Any = None
    ) -> Any:
        """function(config, *static, *arrays) on the mesh, compiled once for each shape. Every host makes the call."""
        leaves, layout = jax.tree.flatten(arrays)
        if self.mesh.size > 1:
            place = partial(spanning.from_each_host, sharding=sharding(self.mesh))
            leaves = [leaf if isinstance(leaf, jax.Array) else place(leaf) for leaf in leaves]
            arrays = jax.tree.unflatten(layout, leaves)
        shapes = tuple((x.shape, x.dtype, self.mesh.size > 1 and x.sharding) for x in leaves)
        key = self.config, function, static, layout, shapes
        if key not in self.compiled:
            started = time.perf_counter()
            # An expert's capacity depends on the row's length, and so would a result on its batch.
            config = dataclasses.replace(with_verified_bias(self.config), capacity_factor=None, remat="none")
            with self.tracing():
                lowered = jax.jit(partial(function, config, *static), donate_argnums=donate).lower(*arrays)
            usual = compiler_options(self.mesh.devices.flat[0].platform, False)
            self.compiled[key] = lowered.compile(usual | (options or {}))
            self.meter.compiling += time.perf_counter() - started
        return jax.block_until_ready(self.compiled[key](*arrays))  # Reading what could not be allocated may hang.

    def features(self, texts: str | Sequence[str], second: str | Sequence[str] | None = None) -> Features:
        """Rows padded on the right, and never cut. `second` has each text's pair, or its target."""
        if not self.config.family.takes_text_alone:
            raise UserError(f"{self.name} takes {self.config.family.modality}, and no text alone.")
        tokenizer, config = self.text, self.config
        firsts, seconds = (
            [tokenizer.encode(text) for text in ([each] if isinstance(each, str) else each)]
            for each in (texts, () if second is None else second)
        )
        if not firsts or (second is not None and len(firsts) != len(seconds)):
            raise UserError(
                f"There are {len(firsts)} texts and {len(seconds)} second texts. Give one of each for a row."
            )
        if self.is_autoregressive and (config.family.has_source or self.usage.ends_source or seconds):
            targets = [[*ids, *present(tokenizer.eos)] for ids in seconds or [firsts[0][:0]] * len(firsts)]
            pairs = [(framed_source(ids, tokenizer), target) for ids, target in zip(firsts, targets, strict=True)]
            source, target = (max(len(pair[side]) for pair in pairs) for side in range(2))
            lengths = (
                Lengths(target, source) if config.family.has_source else Lengths(source + target - 1, predicted=target)
            )
            return laid_out(pairs, config.family, start_token(config, tokenizer), lengths)
        rows: list[tuple[Any, Any]]
        if self.is_autoregressive:
            rows = [([*present(tokenizer.bos), *ids], []) for ids in firsts]
        else:
            rows = [tokenizer.frame(ids, seconds[place] if seconds else None) for place, ids in enumerate(firsts)]
        length = max(len(ids) for ids, _ in rows) or 1
        inputs, mask = padded([ids for ids, _ in rows], length)
        return {"inputs": inputs, "padding_mask": mask, "types": padded([types for _, types in rows], length)[0]}


def _forward(config: ModelConfig, params: Tree, features: Features) -> jax.Array:
    output = Model.of(config, params).read(features)
    return output.hidden if config.head == "embedding" else output.logits()
