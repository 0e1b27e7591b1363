"""Every array of a model in training, and its part: trained, borrowed from the pretrained model, or just kept."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn

from jaxformer.adaptation.arrays import as_stored
from jaxformer.adaptation.config import AdaptConfig
from jaxformer.adaptation.methods import Full, Untrained
from jaxformer.core.errors import UserError
from jaxformer.layers.projection import updated_matrix
from jaxformer.models.config import ModelConfig
from jaxformer.models.params import ParamInfo, extra_head_infos, param_infos
from jaxformer.models.weights import check_patterns, matches

Shapes = Mapping[str, tuple[int, ...]]


def freezes(adapt: AdaptConfig) -> bool:
    return not isinstance(adapt.method, Full) or bool(adapt.freeze or adapt.freeze_layers)


@dataclass(frozen=True)
class Layout:
    plain: dict[str, ParamInfo]  # The architecture's weights.
    added: dict[str, ParamInfo]  # The method's.
    extra: dict[str, ParamInfo]  # The objective's. They are no part of the model.
    trained: frozenset[str]
    running: frozenset[str]  # Each `RunningState` that steps update. The patterns that freeze weights freeze these too.
    base_paths: frozenset[str]  # Frozen weights that are read from the pretrained model. No checkpoint holds them.
    model: ModelConfig
    num_layers: int  # In all stacks.

    @classmethod
    def of(
        cls,
        model: ModelConfig,
        adapt: AdaptConfig,
        supplied: Shapes | None,
        extra_head: tuple[nn.Module, Sequence[Any]] | None = None,
    ) -> "Layout":
        """`supplied` is what the pretrained model has, and `extra_head` an objective's module with example inputs."""
        plain = param_infos(model)
        num_layers = max((info.layer + 1 for info in plain.values() if info.layer is not None), default=0)
        added = adapt.method.added(plain)
        extra = extra_head_infos(*extra_head, model, num_layers + 1) if extra_head else {}
        infos = plain | added | extra
        check_patterns(adapt.train, infos, "adapt.train")
        check_patterns(adapt.freeze, infos, "adapt.freeze")
        if adapt.freeze_layers > num_layers:
            raise UserError(f"adapt.freeze_layers={adapt.freeze_layers} is more than the model's {num_layers} blocks.")
        whole = {path for path, info in plain.items() if supplied and supplied.get(path) == info.shape}

        def learns(path: str) -> bool:
            matrix = updated_matrix(path.rpartition("/")[0] + "/", plain) if path in added else path
            is_frozen = matches(path, adapt.freeze) or (not infos[path].in_linear and matches(matrix, adapt.freeze))
            if is_frozen or infos[path].depth <= (adapt.freeze_layers or -1):
                return False
            is_new = path in extra or (bool(supplied) and path not in whole)
            of_task = model.head != "vocabulary" and infos[path].part == "head"
            return is_new or of_task or matches(path, (*adapt.method.trains, *adapt.train))

        changing = set() if isinstance(adapt.method, Untrained) else set(filter(learns, infos))
        running = frozenset(path for path in changing if infos[path].role == "state")
        trained = changing - running
        if not trained and not isinstance(adapt.method, Untrained):
            raise UserError(
                f"adapt.method={adapt.method.option_name} leaves no weight of this model to train. Choose another,"
                " name some in adapt.train, or freeze less."
            )
        quantized = [path for path, info in plain.items() if model.quantization != "none" and info.is_quantizable]
        if packed := trained.intersection(quantized):
            raise UserError(
                f"model.quantization={model.quantization} cannot be trained, and {min(packed)} would be. Use"
                " adapt.method=qlora, or quantise the finished run when you evaluate it."
            )
        brought = [path for path in plain if adapt.method.disturbs and matches(path, adapt.method.brings)]
        if stuck := [path for path in brought if path not in trained | whole]:
            raise UserError(f"{stuck[0]} would be frozen at its random start, and only disturb the model. Freeze less.")
        moving = {path.rpartition("/")[0] for path in trained & added.keys()}
        added = {path: info for path, info in added.items() if path.rpartition("/")[0] in moving}
        return cls(plain, added, extra, frozenset(trained), running, frozenset(whole - changing), model, num_layers)

    @property
    def infos(self) -> dict[str, ParamInfo]:
        return self.plain | self.added | self.extra

    def stored(self, of_base: bool) -> dict[str, ParamInfo]:
        """The arrays as they lie in memory: the pretrained model's, or those that a checkpoint holds."""
        chosen = {path: info for path, info in self.infos.items() if (path in self.base_paths) == of_base}
        return as_stored(chosen, self.model.quantization)

    def count(self, trained_only: bool = False) -> int:
        """The number of the model's parameters."""
        infos = ((path, info) for path, info in (self.plain | self.added).items() if info.role != "state")
        return sum(math.prod(info.shape) for path, info in infos if path in self.trained or not trained_only)
