"""What each parameter of a model is for, found by watching where it is made. Its modules may have any names."""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from jaxformer.layers.init import ParamRole
from jaxformer.layers.linear import Annotated, Axes, Linear, default_axes
from jaxformer.layers.positions import Positions
from jaxformer.layers.running_state import RunningState, StateUpdate
from jaxformer.models.config import ModelConfig
from jaxformer.models.network import Network
from jaxformer.models.weights import EXTRA_HEAD
from jaxformer.parallel.mesh import weight_sharding

ModelPart = Literal["embedder", "body", "head", "objective"]
Names = tuple[str, ...]  # The path of a module or a parameter.


@dataclass(frozen=True)
class ParamInfo:
    """One parameter, before it has values. Optimizers, muP, decay, LoRA, quantisation and sharding read this."""

    role: ParamRole
    axes: Axes
    layer: int | None  # Counted from 0 through all stacks, in order of first use. None outside the layers.
    part: ModelPart
    shape: tuple[int, ...]
    depth: int  # 0 for the embeddings, n for the nth layer and what follows it, and one more than the last for a head.
    in_linear: bool = False  # A `Linear` made it, and so can apply a quantised form or a low-rank update of it.
    in_adapter: bool = False
    makes_logits: bool = False  # It is a readout or a router, or the bias of one.
    dtype: Any = jnp.float32
    sides: tuple[int, int] = (1, 1)  # How many of a matrix's last axes are inputs, then outputs. Others stack matrices.
    update: StateUpdate | None = dataclasses.field(default=None, compare=False)  # Of a `RunningState`.

    @property
    def is_projection(self) -> bool:
        """Whether activations are multiplied by it."""
        return self.role in ("hidden", "output", "readout", "router")

    @property
    def is_block_matrix(self) -> bool:
        """Whether it is a hidden or output matrix of the body or of an objective's head. Muon takes these."""
        return self.role in ("hidden", "output") and self.part in ("body", "objective")

    @property
    def is_lora_target(self) -> bool:
        """By default. A router is none, because it is small and a flip of its choice costs much."""
        return self.is_block_matrix and self.part == "body" and not self.in_adapter

    @property
    def is_quantizable(self) -> bool:
        return self.is_lora_target and self.in_linear

    @property
    def as_matrices(self) -> "ParamInfo":
        """With one axis for the inputs and one for the outputs, where a kernel has several for either."""
        middle = len(self.shape) - self.sides[1]
        first = middle - self.sides[0]
        sides = slice(first, middle), slice(middle, None)
        shape = (*self.shape[:first], *(math.prod(self.shape[side]) for side in sides))
        axes = (*self.axes[:first], *(next(filter(None, self.axes[side]), None) for side in sides))
        return dataclasses.replace(self, shape=shape, axes=axes, sides=(1, 1))

    def on(self, mesh: Mesh) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=weight_sharding(mesh, self.shape, self.axes))


def position_table(config: ModelConfig, positions: int) -> str | None:
    """The path of a weight that would have to grow for the model to take so many positions."""
    stretched = dataclasses.replace(config, max_positions=positions)
    for layer in stretched.layers:  # A scheme with no table, such as LongRoPE, may have a limit too.
        layer.position.check_model(layer)
    longer = param_infos(stretched)
    return next((path for path, info in param_infos(config).items() if longer[path].shape != info.shape), None)


def param_infos(config: ModelConfig) -> dict[str, ParamInfo]:
    """A model's parameters by path, unquantised."""
    infos: dict[str, ParamInfo] = {}
    layers: list[Names] = []
    for batch in config.family.dummy_inputs():
        infos = _watch_network(config, batch).describe(config, layers) | infos
    return {
        path: dataclasses.replace(info, depth=len(layers) + 1) if info.part == "head" else info
        for path, info in sorted(infos.items(), key=lambda item: item[0].split("/"))
    }


def extra_head_infos(module: nn.Module, inputs: Sequence[Any], config: ModelConfig, depth: int) -> dict[str, ParamInfo]:
    """The parameters of the module that an objective owns, by their paths beside the model's."""
    watcher = _Watcher()
    watcher.watch(lambda key: module.init(key, *inputs))
    return {
        "/".join((EXTRA_HEAD, *names)): watcher.info(names, config, "objective", None, depth)
        for names in sorted(watcher.params)
    }


def _watch_network(config: ModelConfig, batch: Mapping[str, Any]) -> "_Watcher":
    watcher, family = _Watcher(), copy.copy(config.family)

    def body(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = set(module.variables.get("params", ()))
        result = config.family.body(module, *args, **kwargs)
        watcher.made_by_body |= set(module.variables.get("params", ())) - before
        return result

    object.__setattr__(family, "body", body)
    network = Network(dataclasses.replace(config, family=family, attention_backend="auto"))
    watcher.watch(lambda key: network.init(key, jax.tree.map(jnp.asarray, batch)))
    return watcher


class _Watcher:
    """Records one abstract `init`."""

    def __init__(self) -> None:
        self.modules: dict[Names, type] = {}  # In order of first use.
        self.params: dict[Names, tuple[Any, jax.ShapeDtypeStruct]] = {}  # Box or array, and shape, in order of making.
        self.sides: dict[Names, tuple[int, int]] = {}  # Of the kernels of `nn.DenseGeneral`.
        self.updates: dict[Names, StateUpdate] = {}
        self.made_by_body: set[str] = set()  # The network's own parameters and submodules that `Family.body` made.

    def watch(self, init: Callable[[jax.Array], Any]) -> None:
        def note(method: Callable[..., Any], args: Any, kwargs: Any, call: Any) -> Any:
            if call.module.scope is not None:
                self.modules.setdefault(call.module.path, type(call.module))
                if isinstance(call.module, nn.DenseGeneral):
                    self.sides[call.module.path] = int(np.size(call.module.axis)), int(np.size(call.module.features))
                if isinstance(call.module, RunningState):
                    self.updates[call.module.path] = call.module.update
            return method(*args, **kwargs)

        def run(key: jax.Array) -> None:
            with nn.intercept_methods(note):
                params = init(key).get("params", {})
            for names, box in flatten_dict(params).items():
                value = box.value if isinstance(box, nn.Partitioned) else box
                self.params[names] = jax.tree.map(lambda _: None, box), jax.ShapeDtypeStruct(value.shape, value.dtype)

        jax.eval_shape(run, jax.random.key(0))

    def describe(self, config: ModelConfig, layers: list[Names]) -> dict[str, ParamInfo]:
        """Adds this pass's layers to `layers`, which has those of the passes before."""
        layers += [layer for layer in self._layers() if layer not in layers]
        layer_of = {
            names: next((index for index, layer in enumerate(layers) if names[: len(layer)] == layer), None)
            for names in self.params
        }
        first_layer: dict[str, int] = {}  # Of each stack.
        for names, layer in layer_of.items():
            if layer is not None:
                first_layer[names[0]] = min(layer, first_layer.get(names[0], layer))
        body = self.made_by_body | first_layer.keys()
        order = list(dict.fromkeys(names[0] for names in self.params))
        # A body with no parameters leaves no mark, and then all counts as the embedder's.
        head = order[max((order.index(name) for name in body), default=len(order)) + 1 :]

        infos, depth = {}, 0
        for names, layer in layer_of.items():
            part: ModelPart = "body" if names[0] in body else "head" if names[0] in head else "embedder"
            depth = max(depth, first_layer.get(names[0], 0)) if layer is None else layer + 1
            is_table = part == "embedder" and len(names) == 1  # A prompt is made late, and read first.
            infos["/".join(names)] = self.info(names, config, part, layer, 0 if is_table else depth)
        return infos

    def info(self, names: Names, config: ModelConfig, part: ModelPart, layer: int | None, depth: int) -> ParamInfo:
        (box, array), maker = self.params[names], self.modules.get(names[:-1], nn.Module)
        shape, axes = array.shape, getattr(box, "names", ())
        role = getattr(box, "role", None) or _default_role(names[-1], shape, maker, part, config)
        is_small = role in ("vector", "state") or (role == "embedding" and isinstance(box, Annotated))
        if not axes and not is_small:
            axes = default_axes(shape, config.width)
        in_adapter = any(getattr(self.modules.get(names[:end]), "is_adapter", False) for end in range(len(names)))
        axes = (*axes, *[None] * len(shape))[: len(shape)]
        in_linear = issubclass(maker, Linear)
        of_matrix = self.params[*names[:-1], "kernel"][0].role if in_linear else role
        makes_logits = of_matrix in ("readout", "router") or axes == ("vocab",)
        return ParamInfo(
            role,
            axes,
            layer,
            part,
            shape,
            depth,
            in_linear,
            in_adapter,
            makes_logits,
            array.dtype,
            self.sides.get(names[:-1], (1, 1)),
            self.updates.get(names[:-1]),
        )

    def _layers(self) -> list[Names]:
        """The outermost modules that say `is_layer`, in order of first use. Failing that, the body's repeated ones."""
        holders = {names[:end] for names in self.params for end in range(1, len(names))}
        marked = [path for path, cls in self.modules.items() if path in holders and getattr(cls, "is_layer", False)]
        if marked:
            return [path for path in marked if not any(path[:end] in marked for end in range(len(path)))]
        matrices = [names for names, (_, x) in self.params.items() if names[0] in self.made_by_body and x.ndim > 1]
        return list(self._repeated(matrices, 1))

    def _repeated(self, matrices: list[Names], level: int) -> Iterator[Names]:
        """Looks into a module only while it is the only one of its class, as a stack is and a block is not."""
        children = list(dict.fromkeys(names[:level] for names in matrices))
        classes = Counter(self.modules.get(child) for child in children)
        for child in children:
            inside = [names for names in matrices if names[:level] == child and len(names) > level + 1]
            kinds = Counter(self.modules.get(path) for path in {names[: level + 1] for names in inside})
            repeats = any(count > 1 and not _is_primitive(cls) for cls, count in kinds.items())
            if repeats and classes[self.modules.get(child)] == 1:
                yield from self._repeated(inside, level + 1)
            elif not issubclass(self.modules.get(child, nn.Module), Positions | nn.Embed):
                yield child


def _is_primitive(cls: type | None) -> bool:
    return cls is None or issubclass(cls, Linear | nn.Dense | nn.DenseGeneral)


def _default_role(name: str, shape: tuple[int, ...], maker: type, part: ModelPart, config: ModelConfig) -> ParamRole:
    """The role of a bare `module.param`, of Flax's own layers, and of a `weight` that names none."""
    is_table = issubclass(maker, Positions | nn.Embed) or (
        part == "embedder" and not issubclass(maker, nn.Dense | nn.Conv)
    )
    # A gain of [1, 1, width] is a vector, but a table may have one row, and a matrix one output.
    is_flax_gain = name == "scale" and maker.__module__.startswith("flax.")
    if name == "bias" or is_flax_gain or len(shape) < 2 or (not is_table and math.prod(shape[:-1]) == 1):
        return "vector"
    if is_table:
        return "embedding"
    has_classes = shape[-1] != config.width and shape[-1] in (config.vocab_size, len(config.labels) or 1)
    return "readout" if part in ("head", "objective") and has_classes else "hidden"
