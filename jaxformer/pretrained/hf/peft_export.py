"""Writing low-rank updates in PEFT's format."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from jaxformer import storage
from jaxformer.adaptation.arrays import Values
from jaxformer.adaptation.lora import updated
from jaxformer.checkpoints import bases
from jaxformer.core.errors import UserError
from jaxformer.layers.projection import Projection
from jaxformer.models import heads
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.choosing import choose
from jaxformer.pretrained.hf.exporting import new_folder
from jaxformer.pretrained.hf.names import Fused
from jaxformer.pretrained.hf.peft_files import ENDINGS, HEADS, NOTES, PREFIX, SETTINGS, WEIGHTS, split_revision


def write(
    model: ModelConfig,
    values: Values,
    added: Sequence[str],
    base: str,
    copy_of_base: str,
    model_type: str | None,
    notes: dict[str, Any],
    beside: Mapping[str, bytes],
    out: Path,
) -> dict[str, Any]:
    """`values` are all the model's variables, and `added` the paths of the plain weights that the base lacks.

    `beside` has further files by name, such as a chat template.
    """
    hf_model, hf_config = choose(dataclasses.replace(model, quantization="none"), 1, model_type)
    places, tensors, saved = hf_model.places(model, hf_config, renamed=True), {}, set()
    for path in added:
        if not heads.is_head(path) or model.head == "vocabulary" or f"{path.rpartition('/')[0]}/lora_a" in values:
            raise UserError(f"PEFT's format has no place for {path}, which was trained too. Leave out --adapter.")
        prefix, tensor = places[path]
        tensors[prefix + tensor.names[0]] = values[path].T if tensor.transposed else values[path]
        saved.add(tensor.names[0].rpartition(".")[0] if prefix else tensor.names[0].partition(".")[0])

    parts, ranks, alphas, moved = defaultdict(list), {}, {}, set(updated(values))
    for path, (prefix, tensor) in sorted(places.items(), key=lambda item: item[1][1].part.part):
        if tensor.stacked and path.removesuffix("kernel") in moved:
            raise UserError(
                "PEFT's format has no updates of single experts. Leave out --adapter to merge them, or train with"
                " adapt.lora.targets=attention."
            )
        if path.endswith("/kernel"):
            parts[prefix + tensor.names[0].removesuffix(".weight")].append(path.removesuffix("kernel"))
    for name, modules in parts.items():
        if moved.intersection(modules):
            if name.endswith(hf_model.peft_refuses):
                raise UserError(
                    f"PEFT takes no update of {name}. Leave out --adapter to merge it, or train with"
                    f" adapt.lora.targets that leave out {modules[0].split('/')[-2]}."
                )
            layout = places[f"{modules[0]}kernel"][1].part
            joined = _side_by_side([Projection.of(values, module) for module in modules], layout)
            arrays = {hf_leaf: getattr(joined, leaf) for leaf, hf_leaf in ENDINGS.items()}
            tensors |= {f"{name}.{ending}": x.T for ending, x in arrays.items() if x is not None}
            ranks[name] = len(joined.lora_b)
            alphas[name] = float(joined.lora_scale) * ranks[name]

    usual = min(ranks, key=ranks.__getitem__)
    name, revision = split_revision(base)
    task = next(task for task, head in HEADS.items() if head == model.head)
    if model.head == "vocabulary":
        task = "SEQ_2_SEQ_LM" if model.family.has_source else task if model.family.causal else ""
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": None if model.family.modality else task or None,  # PEFT's tasks all pass on input_ids.
        "base_model_name_or_path": name,
        "revision": revision,
    }
    settings |= {"r": ranks[usual], "rank_pattern": {key: x for key, x in ranks.items() if x != ranks[usual]}}
    settings |= {
        "lora_alpha": alphas[usual],
        "alpha_pattern": {key: x for key, x in alphas.items() if x != alphas[usual]},
    }
    settings |= {"target_modules": sorted(ranks), "modules_to_save": sorted(saved) or None}
    settings |= {"use_dora": any("magnitude" in key for key in tensors), "fan_in_fan_out": hf_model.inputs_first}
    with new_folder(out, SETTINGS) as (folder, written):
        contiguous = {PREFIX + key: np.array(x, np.float32, order="C") for key, x in tensors.items()}
        save_file(contiguous, folder / WEIGHTS, {"format": "pt", NOTES: json.dumps(notes)})
        storage.write_json(folder / SETTINGS, settings)
        if copy_of_base != base:
            bases.record(folder, "base", base, [copy_of_base])
        for file, content in beside.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(content)
    return {"folder": str(out), "model_type": hf_model.option_name, "class": "PeftModel", "files": written}


def _side_by_side(parts: Sequence[Projection], layout: Fused) -> Projection:
    """One update for the matrix that holds all these projections, with the sum of their ranks."""
    from scipy.linalg import block_diag

    moved = [part for part in parts if part.lora_a is not None]
    scale, lengths = moved[0].lora_scale, None
    blocks = [
        np.zeros((0, *jax.eval_shape(part.norms).shape))
        if part.lora_a is None
        else part.lora_b * (part.lora_scale / scale)
        for part in parts
    ]
    if moved[0].lora_magnitude is not None:
        each = [part.norms() if part.lora_a is None else part.lora_magnitude for part in parts]
        lengths = layout.in_stored_order(np.concatenate(each))
    a, b = np.hstack([part.lora_a for part in moved]), layout.in_stored_order(block_diag(*blocks))
    return Projection(moved[0].kernel, a, b, scale, lengths)
