"""`export --adapter`: what of a model PEFT's format can hold, and the files that go beside it."""

import json
import logging
from typing import Any

import jax
import numpy as np

from jaxformer import storage
from jaxformer.checkpoints.folder import FORMAT
from jaxformer.checkpoints.stored import Arrays
from jaxformer.core.errors import UserError
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.adapted import Adapted
from jaxformer.pretrained.configured import PathLike, tokenizer_of
from jaxformer.pretrained.hf import hub, peft, peft_export
from jaxformer.pretrained.hf.importing import Imported
from jaxformer.pretrained.hf.sentence import sentence_files
from jaxformer.pretrained.hf.tokenizer_files import tokenizer_files
from jaxformer.pretrained.inherited import OF_EMBEDDERS
from jaxformer.pretrained.kept_models import original_address
from jaxformer.pretrained.model import Pretrained
from jaxformer.pretrained.weight_matching import VOCABULARY_AXIS, differences

logger = logging.getLogger(__name__)


def export_adapter(source: Pretrained, config: ModelConfig, arrays: Arrays, out: PathLike) -> dict[str, Any]:
    weights = source.weights
    if not (isinstance(weights, Adapted) and weights.constants and weights.base_paths):
        raise UserError(
            f"{source.spec} has no low-rank update of a pretrained model. --adapter is for adapt.method=lora or qlora."
        )
    if config.head == "embedding" and config.projection_dims:
        raise UserError("PEFT's format has no place for the layers of model.projection_dims. Leave out --adapter.")
    free: tuple[str, ...] = ("model.max_positions", "model.multi_label")
    free += ("model.vocab_size",) if config.family.option_name == "vit" else ()
    if config.head == "embedding" and not config.family.modality:  # sentence-transformers' files have these.
        free += ("model.embedding_pooling", "model.unit_embeddings", *OF_EMBEDDERS)
    if changed := [each for each in differences(weights.base, config) if not each.startswith(free)]:
        raise UserError(f"PEFT's format cannot change its base's settings: {', '.join(changed)}. Leave out --adapter.")
    notes: dict[str, Any] = {"sha256": weights.sha256, "quantization": weights.quantization, "labels": config.labels}
    notes |= {"usage": source.usage._asdict(), "multi_label": config.multi_label, "jaxformer_format": FORMAT}
    values, base = jax.device_get(weights.variables(arrays, weights.quantization)), weights.base
    if bare := weights.constants.keys() - values.keys():
        raise UserError(f"PEFT's format updates only a Linear, and has no place for {min(bare)}. Leave out --adapter.")
    assert base.weights
    addresses = original_address(base.weights, storage.cache_folder()), base.weights.address()
    if not isinstance(base.weights, Imported):
        logger.warning(
            "PEFT cannot open this adapter's base. Export %s too, and load the adapter onto that.", addresses[0]
        )
    trained, beside = sorted(arrays.keys() - weights.base_paths), _beside_adapter(source, weights, config)
    if isinstance(weights.trained, peft.PeftAdapter):  # peft saves the base's own lm_head beside an update of it.
        trained = [path for path in trained if not _is_of_base(base, path, arrays[path], values[path])]
    return peft_export.write(config, values, trained, *addresses, source.model_type, notes, beside, storage.path(out))


def _is_of_base(base: Pretrained, path: str, like: jax.ShapeDtypeStruct, value: np.ndarray) -> bool:
    fits = path in VOCABULARY_AXIS and base.weights is not None and base.weights.shapes.get(path) == like.shape
    return fits and np.array_equal(base.read({path: like})[path], value)


def _beside_adapter(source: Pretrained, weights: Adapted, config: ModelConfig) -> dict[str, bytes]:
    """The files that say how texts reach an adapter, and how its states become an embedding."""
    files, described = {}, {}
    if config.head == "embedding" or source.usage.sentence_settings:
        described = sentence_files(config, source.usage)
    elif config.head == "sequence" and source.usage.max_tokens and not isinstance(weights.trained, peft.PeftAdapter):
        described = {"tokenizer_config.json": {"model_max_length": source.usage.usual_tokens(config)}}
    if described:
        of_tokenizer = described.pop("tokenizer_config.json")
        if tokenizer := source.fields.get("tokenizer.kind") != "ids" and tokenizer_of(source):
            inner, settings = tokenizer_files(tokenizer, config, source.usage)
            files["tokenizer.json"] = inner.to_str().encode()
            described["tokenizer_config.json"] = settings | of_tokenizer
        files |= {name: json.dumps(content, indent=2).encode() for name, content in described.items()}
    elif isinstance(weights.trained, peft.PeftAdapter):
        folder = weights.trained.folder
        names = (file.relative_to(folder).as_posix() for pattern in hub.DESCRIPTION for file in folder.glob(pattern))
        files = {name: (folder / name).read_bytes() for name in names if name not in (peft.SETTINGS, "config.json")}
    template = source.fields.get("tokenizer.chat_template")
    return files | ({"chat_template.jinja": template.encode()} if template else {})
