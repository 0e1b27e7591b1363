"""The two files of a PEFT folder, in peft's own terms.

Each setting and each tensor is honoured, listed here as changing nothing, or refused by name.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxformer import storage
from jaxformer.adaptation.lora import scale_of
from jaxformer.core.errors import UserError
from jaxformer.models.config import Head
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.names import HfTensor
from jaxformer.pretrained.hf.tensors import TensorFiles

SETTINGS, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
NOTES = "jaxformer"  # In the weights' metadata: what PEFT has no setting for, such as the base's hash.
HEADS: dict[str, Head] = {
    "CAUSAL_LM": "vocabulary",
    "SEQ_2_SEQ_LM": "vocabulary",
    "SEQ_CLS": "sequence",
    "TOKEN_CLS": "token",
    "QUESTION_ANS": "span",
    "FEATURE_EXTRACTION": "embedding",
}
ENDINGS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "lora_magnitude": "lora_magnitude_vector"}
MERGE = "Merge it in peft with merge_and_unload(), and save the whole model."

_READ = (
    *("peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "modules_to_save"),
    "trainable_token_indices",
)
_SHOWN_BY_TENSORS = (
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "fan_in_fan_out", "ensure_weight_tying"),
)
_NO_EFFECT = (
    *("lora_dropout", "inference_mode", "peft_version", "runtime_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),  # See init_lora_weights.
    *("megatron_core", "qalora_group_size"),  # Of megatron_config and use_qalora, which are refused.
)
_STARTS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_CAUSES = {
    "peft_type": "It reads LoRA and DoRA.",
    "task_type": f"It knows {', '.join(HEADS)}.",
    "init_lora_weights": "That start changes the base's weights, and the adapter does not hold the change. Save it in"
    " peft with path_initial_model_for_weight_conversion, which makes it a plain LoRA, or merge it there.",
    "alora_invocation_tokens": "Such an update acts on a part of the text only.",
    "target_parameters": f"It reads updates of modules, and none of bare parameters such as experts. {MERGE}",
}


def split_revision(address: str) -> tuple[str, str | None]:
    """A base's address as peft's base_model_name_or_path and revision."""
    name, _, revision = (address, "", "") if address.startswith("/") else address.partition("@")
    return name, revision or None


def read_settings(spec: str, folder: Path) -> dict[str, Any]:
    """A setting that is not listed above must be off."""
    settings = storage.read_json(folder / SETTINGS) or {}
    usual: dict[str, Any] = {
        "peft_type": ["LORA"],
        "task_type": [None, "", *HEADS],
        "init_lora_weights": _STARTS_THAT_KEEP_THE_BASE,
    }
    odd = [key for key, values in usual.items() if settings.get(key) not in values]
    odd += sorted(key for key in settings.keys() - {*_READ, *_SHOWN_BY_TENSORS, *_NO_EFFECT} if settings[key])
    if odd:
        key = odd[0]
        raise UserError(
            f"{spec} has {key}={settings.get(key)!r}, which jaxformer does not support. {_CAUSES.get(key, MERGE)}"
        )
    return settings


class PeftFiles:
    """Tensors go by the names that the model has without peft's wrappers and without the body's prefix."""

    def __init__(self, spec: str, folder: Path) -> None:
        self.spec, self.settings = spec, read_settings(spec, folder)
        if not (folder / WEIGHTS).exists():
            raise UserError(f"{spec} has no {WEIGHTS}. Pickled weights can run code, so jaxformer never opens them.")
        self.stored = TensorFiles([folder / WEIGHTS], (PREFIX, ""))
        self.notes = json.loads(self.stored.metadata.get(NOTES, "{}"))
        self.keys: dict[str, str] = {}  # By name, the key in the file.
        self.originals: dict[str, str] = {}  # The same for the base's modules that modules_to_save has replaced.
        self._prefix = ""

    def head(self, hf_model: HfModel, of_base: Head) -> Head:
        """Without a task_type, peft notes the model's class. transformers does not, and then a saved head tells."""
        if task := self.settings.get("task_type"):
            return HEADS[task]
        if noted := hf_model.classes.get((self.settings.get("auto_mapping") or {}).get("base_model_class", "")):
            return noted
        tables = hf_model.head_weights.items()
        saved = [head for head, table in tables if f"{table.get('classifier')}.weight" in self.stored.shapes]
        if len(saved) > 1 and of_base not in saved:
            tasks = " or ".join(task for task, head in HEADS.items() if head in saved)
            raise UserError(
                f"{self.spec} holds a classifier, and does not say what it labels. Set task_type to {tasks} in its"
                f" {SETTINGS}."
            )
        return saved[0] if saved and of_base not in saved else of_base

    def name_tensors(self, hf_model: HfModel, head: Head) -> None:
        self._prefix = hf_model.prefix_under(head)
        for key in sorted(self.stored.shapes, key=len, reverse=True):
            # With biases or embedding layers, peft also saves its wrappers' insides, which repeat other tensors.
            if ".modules_to_save." in key or ".trainable_tokens_original" in key:
                continue
            name = re.sub(r"\.(base_layer|token_adapter|original_module)(?=\.)", "", key)
            name = name.replace("magnitude_vector.weight", "magnitude_vector")
            module, _, ending = name.removeprefix(self._prefix).removeprefix(f"{hf_model.prefix}.").rpartition(".")
            for copy, original in hf_model.copies.items():
                if copy.endswith(".weight") and f"{module}.".startswith(alias := copy.removesuffix("weight")):
                    module = f"{module}.".replace(alias, original.removesuffix("weight"), 1)[:-1]
            (self.originals if ".original_module." in key else self.keys)[f"{module}.{ending}".lstrip(".")] = key

    def is_replaced(self, name: str) -> bool:
        """Whether modules_to_save made a copy of this tensor, which is then tied to no other."""
        return any(f".{module}." in f".{name}" for module in self.settings.get("modules_to_save") or ())

    def scale(self, key_of_a: str) -> float:
        name, patterns = key_of_a.rpartition(".lora_")[0], (self.settings.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
        alpha = next(matching, self.settings.get("lora_alpha", 8))
        return scale_of(alpha, self.stored.shapes[key_of_a][0], bool(self.settings.get("use_rslora")))

    def token_indices(self, module: str, is_embedding: bool) -> tuple[int, ...]:
        """The rows of a module's table that were trained alone."""
        indices = self.settings.get("trainable_token_indices") or ()
        if not isinstance(indices, dict):
            return tuple(indices) if is_embedding else ()
        return next((tuple(x) for name, x in indices.items() if f".{self._prefix}{module}".endswith(f".{name}")), ())

    def array(self, key: str, how: HfTensor | None = None) -> np.ndarray:
        tensor = (how or HfTensor(()))._replace(names=(key,))
        return self.stored.read(tensor, (slice(None),) * len(self.stored.shape_of(tensor)))

    def needed(self, name: str) -> str:
        if name not in self.keys:
            raise UserError(f"{self.spec} is damaged: its settings or its other tensors need {name}, and it has none.")
        return self.keys[name]
