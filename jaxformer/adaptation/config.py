"""The fields under `adapt`: which weights learn."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxformer.core.settings import choice, setting

if TYPE_CHECKING:
    from jaxformer.adaptation.methods import Method


@dataclass(frozen=True)
class AdaptConfig:
    method: "Method" = choice("method", "full", "Which weights are trained, and which are added for that.")
    train: tuple[str, ...] = setting((), "Path patterns of weights to train beside the method's, such as *_norm.")
    freeze: tuple[str, ...] = setting(
        (), "Path patterns of weights to freeze, whatever the method and adapt.train say."
    )
    freeze_layers: int = setting(0, "Freeze so many of the first blocks, and the embeddings under them.", minimum=0)
