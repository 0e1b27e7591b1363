"""The keys of a config.json that describe rotary positions."""

import dataclasses
from collections.abc import Callable

from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.keys import HfConfig, unsupported

_TURNS = {"llama3": ("low_freq_factor", "high_freq_factor", 4.0), "yarn": ("beta_slow", "beta_fast", 32.0)}


@dataclasses.dataclass(frozen=True)
class Rope:
    """Export writes the keys of transformers 4 and of 5, since each would take defaults if it missed its own."""

    base: float = 10_000.0  # The default of rope_theta.
    fraction: float | None = None  # The default of partial_rotary_factor. None: the type rotates whole heads.
    base_key: str = "rope_theta"  # These two as transformers 4 spells them for the type.
    fraction_key: str = "partial_rotary_factor"

    @property
    def keys(self) -> tuple[str, ...]:
        return self.base_key, "rope_scaling", "rope_parameters", *([self.fraction_key] if self.fraction else [])

    def read(self, hf_config: HfConfig) -> Flat:
        rope: HfConfig = {}
        for form in (
            {"rope_theta": hf_config.get(self.base_key), "partial_rotary_factor": hf_config.get(self.fraction_key)},
            hf_config.get("rope_scaling"),
            hf_config.get("rope_parameters"),
        ):
            for key, value in (form or {}).items():
                if value is not None and rope.setdefault("rope_type" if key == "type" else key, value) != value:
                    raise unsupported(f"two values of {key}, one of them {key}", value)
        kind = rope.pop("rope_type", "default")
        if kind not in ("default", "linear", *_TURNS):
            raise unsupported("rope_type", kind, "default", "linear", *_TURNS)
        fields = {"rotary.base": rope.pop("rope_theta", self.base)}
        if self.fraction:
            fields["rotary.fraction"] = rope.pop("partial_rotary_factor", self.fraction)
        if kind != "default":
            fields |= {"rotary.scaling": kind, "rotary.factor": rope.pop("factor", None)}
        if kind in _TURNS:
            slow, fast, usual = _TURNS[kind]
            length = rope.pop("original_max_position_embeddings", hf_config.get("max_position_embeddings"))
            fields |= {"rotary.original_length": length, "rotary.slow_turns": rope.pop(slow, 1.0)}
            fields["rotary.fast_turns"] = None if (turns := rope.pop(fast, usual)) == usual else turns
        for key, value in rope.items():
            if (key, value) not in (("partial_rotary_factor", 1), ("truncate", True)):
                raise unsupported(f"the rotary setting {key}", value)
        return fields

    def write(self, fields: Flat) -> HfConfig:
        base, kind = fields.get("rotary.base", self.base), fields.get("rotary.scaling", "none")
        scaling = {} if kind == "none" else {"rope_type": kind, "type": kind, "factor": fields["rotary.factor"]}
        if kind in _TURNS:
            slow, fast, usual = _TURNS[kind]
            scaling |= {slow: fields["rotary.slow_turns"], fast: fields["rotary.fast_turns"] or usual}
            scaling["original_max_position_embeddings"] = fields["rotary.original_length"]
        written, parameters = {self.base_key: base}, {"rope_type": "default", "rope_theta": base} | scaling
        if self.fraction:
            written[self.fraction_key] = parameters["partial_rotary_factor"] = fields.get("rotary.fraction", 1.0)
        # transformers 5 lets the old key replace the new one, even with None.
        return written | {"rope_parameters": parameters} | ({"rope_scaling": scaling} if scaling else {})


@dataclasses.dataclass(frozen=True)
class RopeByLayer:
    """Layers with a window rotate otherwise than those without, whose settings become the model's."""

    kinds: Callable[[HfConfig], list[str]]  # Each layer's entry of layer_types.
    full: Rope
    sliding: Rope
    scales_sliding: bool = False  # Whether rope_scaling is for the layers with a window too.

    @property
    def keys(self) -> tuple[str, ...]:
        return *self.full.keys, *self.sliding.keys

    def read(self, hf_config: HfConfig) -> Flat:
        by_kind = hf_config.get("rope_parameters") or {}
        if by_kind.keys() - {"full_attention", "sliding_attention"}:
            raise unsupported("rope_parameters", by_kind)
        full = self.full.read(hf_config | {"rope_parameters": by_kind.get("full_attention")})
        scaling = hf_config.get("rope_scaling") if self.scales_sliding else None
        sliding = self.sliding.read(
            hf_config | {"rope_parameters": by_kind.get("sliding_attention"), "rope_scaling": scaling}
        )
        if sliding == full or "sliding_attention" not in self.kinds(hf_config):
            return full
        if "rotary.scaling" in sliding:
            raise unsupported("in its sliding_attention layers rope_type", sliding["rotary.scaling"], "default")
        return full | {"local_rotary_base": sliding["rotary.base"]}

    def write(self, fields: Flat) -> HfConfig:
        by_window = {bool(layer["window"]): layer for layer in fields["layers"]}
        full, sliding = self.full.write(by_window.get(False, fields)), self.sliding.write(by_window.get(True, fields))
        by_kind = {"full_attention": full["rope_parameters"], "sliding_attention": sliding["rope_parameters"]}
        return full | {self.sliding.base_key: sliding[self.sliding.base_key], "rope_parameters": by_kind}
