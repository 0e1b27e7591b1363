"""The keys of a config.json that describe rotary positions."""

import dataclasses

from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.keys import HfConfig, unsupported

_TURNS = {"llama3": ("low_freq_factor", "high_freq_factor", 4.0), "yarn": ("beta_slow", "beta_fast", 32.0)}


@dataclasses.dataclass(frozen=True)
class Rope:
    """Export writes the keys of transformers 4 and of 5, since each would take defaults if it missed its own."""

    base: float = 10_000.0  # The default of rope_theta.
    keys = ("rope_theta", "rope_scaling", "rope_parameters")

    def read(self, hf_config: HfConfig) -> Flat:
        rope: HfConfig = {}
        for form in (
            {"rope_theta": hf_config.get("rope_theta")},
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
        parameters = {"rope_type": "default", "rope_theta": base} | scaling
        # transformers 5 lets the old key replace the new one, even with None.
        return {"rope_theta": base, "rope_parameters": parameters} | ({"rope_scaling": scaling} if scaling else {})
