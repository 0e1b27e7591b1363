"""`layer_types`, the key of a config.json that says what kind each layer is."""

from dataclasses import dataclass
from typing import ClassVar

from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.keys import HfConfig, unsupported

FULL, SLIDING = "full_attention", "sliding_attention"
MAX_LAYERS = 10_000


@dataclass(frozen=True)
class LayerTypes:
    """Reads it as model.layer_overrides. As it stands, some layers have a window. A subclass may have other kinds."""

    num_layers: int  # transformers' default for num_hidden_layers.
    window: int | None = None  # And for sliding_window.
    keys: ClassVar[tuple[str, ...]] = ("layer_types", "sliding_window")

    def meanings(self, hf_config: HfConfig) -> dict[str, Flat]:
        """Each supported kind, with the fields in which such a layer differs from the model."""
        window = hf_config.get("sliding_window", self.window)
        return {FULL: {}, SLIDING: {"window": window} if window else {}}

    def default_kind(self, hf_config: HfConfig, index: int) -> str:
        """What transformers makes of a layer if config.json has no layer_types."""
        return FULL

    def kind_of(self, layer: Flat) -> str:
        return SLIDING if layer["window"] else FULL

    def kinds(self, hf_config: HfConfig) -> list[str]:
        count = layer_count(hf_config, self.num_layers)
        kinds = hf_config.get("layer_types") or [self.default_kind(hf_config, index) for index in range(count)]
        if len(kinds) != count:
            raise UserError(f"config.json has {len(kinds)} layer_types, but num_hidden_layers={count}.")
        meanings = self.meanings(hf_config)
        if unknown := [kind for kind in kinds if kind not in meanings]:
            raise unsupported("layer_types", unknown[0], *meanings)
        return kinds

    def read(self, hf_config: HfConfig) -> Flat:
        meanings = self.meanings(hf_config)
        changes = {str(index): meanings[kind] for index, kind in enumerate(self.kinds(hf_config)) if meanings[kind]}
        return {"layer_overrides": changes or None}

    def write(self, fields: Flat) -> HfConfig:
        written: HfConfig = {"layer_types": [self.kind_of(layer) for layer in fields["layers"]]}
        if "sliding_window" in self.keys:
            written["sliding_window"] = window_of(fields) or self.window
        return written


def window_of(fields: Flat) -> int | None:
    """The window of the first layer that has one."""
    return next((layer["window"] for layer in fields["layers"] if layer["window"]), None)


def layer_count(hf_config: HfConfig, default: int) -> int:
    count = hf_config.get("num_hidden_layers", default)
    if not isinstance(count, int) or not 0 < count <= MAX_LAYERS:
        raise unsupported("num_hidden_layers", count)
    return count
