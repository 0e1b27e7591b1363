"""Every array of a model in training, and its part: trained, borrowed from the pretrained model, or just kept."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from jaxformer.adaptation.arrays import Declared, as_stored, declared_by, levels, stored_paths
from jaxformer.adaptation.config import AdaptConfig
from jaxformer.adaptation.methods import Full, Untrained
from jaxformer.core.errors import UserError
from jaxformer.models import heads
from jaxformer.models.config import ModelConfig
from jaxformer.models.weights import check_patterns, matches

Shapes = Mapping[str, tuple[int, ...]]


def freezes(adapt: AdaptConfig) -> bool:
    return not isinstance(adapt.method, Full) or bool(adapt.freeze or adapt.freeze_layers)


@dataclass(frozen=True)
class Layout:
    plain: dict[str, Declared]  # The architecture's weights.
    added: dict[str, Declared]  # The method's.
    trained: frozenset[str]
    borrowed: frozenset[str]  # Of the plain ones. They are the pretrained model's, so no checkpoint holds them.
    model: ModelConfig

    @classmethod
    def of(cls, model: ModelConfig, adapt: AdaptConfig, supplied: Shapes | None) -> "Layout":
        """`supplied` is what the pretrained model has, if there is one."""
        plain = declared_by(model)
        added = adapt.method.added(plain)
        paths = dict.fromkeys(plain | added, 0)
        check_patterns(adapt.train, paths, "adapt.train")
        check_patterns(adapt.freeze, paths, "adapt.freeze")
        level = levels(paths)
        if adapt.freeze_layers > (blocks := max(level[path] for path in paths if not heads.is_head(path))):
            raise UserError(f"adapt.freeze_layers={adapt.freeze_layers} is more than the model's {blocks} blocks.")
        whole = {path for path, own in plain.items() if supplied and supplied.get(path) == own.shape}

        def learns(path: str) -> bool:
            if matches(path, adapt.freeze) or level[path] <= (adapt.freeze_layers or -1):
                return False
            is_new, of_task = bool(supplied) and path not in whole, model.head != "vocabulary" and heads.is_head(path)
            return is_new or of_task or matches(path, (*adapt.method.trains, *adapt.train))

        trained = set() if isinstance(adapt.method, Untrained) else set(filter(learns, paths))
        if not trained and not isinstance(adapt.method, Untrained):
            raise UserError(
                f"adapt.method={adapt.method.option_name} leaves no weight of this model to train. Choose another,"
                " name some in adapt.train, or freeze less."
            )
        if packed := [path for path in sorted(trained) if stored_paths(path, model.quantization) != [path]]:
            raise UserError(
                f"model.quantization={model.quantization} cannot be trained, and {packed[0]} would be. Use"
                " adapt.method=qlora, or quantise the finished run when you evaluate it."
            )
        brought = [path for path in plain if adapt.method.disturbs and matches(path, adapt.method.brings)]
        if stuck := [path for path in brought if path not in trained | whole]:
            raise UserError(f"{stuck[0]} would be frozen at its random start, and only disturb the model. Freeze less.")
        moving = {path.rpartition("/")[0] for path in trained & added.keys()}
        added = {path: own for path, own in added.items() if path.rpartition("/")[0] in moving}
        return cls(plain, added, frozenset(trained), frozenset(whole - trained), model)

    def stored(self, borrowed: bool) -> dict[str, Declared]:
        """The arrays as they lie in memory: the borrowed ones, or those that a checkpoint holds."""
        own = {path: each for path, each in (self.plain | self.added).items() if (path in self.borrowed) == borrowed}
        return as_stored(own, self.model.quantization)

    def count(self, trained_only: bool = False) -> int:
        every = self.plain | self.added
        return sum(math.prod(every[path].shape) for path in (self.trained if trained_only else every))

    def share_of_flops(self) -> float:
        """About what share of full training's work is done. Gradients stop at the lowest trained weight."""
        level = levels(self.plain | self.added)
        matrices = {path: math.prod(own.shape) for path, own in self.plain.items() if path.endswith("/kernel")}
        if self.model.tie_embeddings and self.model.head == "vocabulary":
            matrices["embedding"] = math.prod(self.plain["embedding"].shape)
        lowest = min((level[path] for path in self.trained), default=math.inf)
        passes = {
            path: 1 + (level[path] >= lowest or path == "embedding") + (path in self.trained) for path in matrices
        }
        return sum(passes[path] * size for path, size in matrices.items()) / (3 * sum(matrices.values()) or 1) or 1.0
