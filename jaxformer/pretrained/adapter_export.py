"""`export --adapter`: what of a model PEFT's format can hold, and the files that go beside it."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxformer import storage
from jaxformer.checkpoints.folder import FORMAT
from jaxformer.checkpoints.stored import Arrays
from jaxformer.core.errors import UserError
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.adapted import Adapted
from jaxformer.pretrained.configured import tokenizer_of
from jaxformer.pretrained.hf import hub, peft_export
from jaxformer.pretrained.hf.choosing import choose
from jaxformer.pretrained.hf.importing import Imported
from jaxformer.pretrained.hf.keys import HfConfig
from jaxformer.pretrained.hf.peft import PeftAdapter
from jaxformer.pretrained.hf.peft_files import SETTINGS
from jaxformer.pretrained.hf.peft_loading import LoadingCode, readme
from jaxformer.pretrained.hf.sentence import sentence_files
from jaxformer.pretrained.hf.tokenizer_files import token_ids, tokenizer_files
from jaxformer.pretrained.inherited import OF_EMBEDDERS
from jaxformer.pretrained.kept_models import original_address
from jaxformer.pretrained.model import Pretrained
from jaxformer.pretrained.weight_matching import VOCABULARY_AXIS, differences

logger = logging.getLogger(__name__)


def export_adapter(source: Pretrained, config: ModelConfig, arrays: Arrays, out: Path) -> dict[str, Any]:
    weights = _adapted(source, config)
    values, base = jax.device_get(weights.variables(arrays, weights.quantization)), weights.base
    if bare := weights.constants.keys() - values.keys():
        raise UserError(f"PEFT's format updates only a Linear, and has no place for {min(bare)}. Leave out --adapter.")
    assert base.weights
    address, base_is_run = (
        original_address(base.weights, storage.cache_folder()),
        not isinstance(base.weights, Imported),
    )
    if base_is_run:
        logger.warning("PEFT cannot open this adapter's base. Export %s too, and load the adapter onto that.", address)
    trained = sorted(arrays.keys() - weights.base_paths)
    if isinstance(weights.trained, PeftAdapter):  # peft saves the base's own lm_head beside an update of it.
        trained = [path for path in trained if not _is_of_base(base, path, arrays[path], values[path])]

    beside, ids = _files_beside(source, weights, config)
    hf_model = choose(dataclasses.replace(config, quantization="none"), 1, source.model_type)[0]
    classifier = "classifier/kernel"
    code = LoadingCode(
        config,
        source.usage,
        out.name if storage.in_bucket(out) else str(out),  # transformers reads no bucket.
        address,
        base_is_run,
        hf_model.class_with(config.head),
        has_tokenizer=any(name in beside for name in ("tokenizer.json", "tokenizer_config.json")),
        pad=ids.get("pad_token_id"),
        eos=ids.get("eos_token_id"),
        resizes_classifier=classifier in arrays
        and base.weights.shapes.get(classifier) not in (None, arrays[classifier].shape),
        quantization=weights.quantization,
    ).text()
    beside["README.md"] = readme(code).encode()
    notes: dict[str, Any] = {"sha256": weights.sha256, "quantization": weights.quantization, "labels": config.labels}
    notes |= {"usage": source.usage._asdict(), "multi_label": config.multi_label, "jaxformer_format": FORMAT}
    notes["tokenizer_of_base"] = not _has_own_tokenizer(weights)
    copy = base.weights.address()
    return peft_export.write(config, values, trained, address, copy, source.model_type, notes, beside, out) | {
        "code": code
    }


def _adapted(source: Pretrained, config: ModelConfig) -> Adapted:
    """The model's weights, if they are a low-rank update of an unchanged architecture."""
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
    return weights


def _is_of_base(base: Pretrained, path: str, like: jax.ShapeDtypeStruct, value: np.ndarray) -> bool:
    fits = path in VOCABULARY_AXIS and base.weights is not None and base.weights.shapes.get(path) == like.shape
    return fits and np.array_equal(base.read({path: like})[path], value)


def _has_own_tokenizer(weights: Adapted) -> bool:
    return isinstance(weights.trained, PeftAdapter) and weights.trained.tokenizer_model() is not None


def _files_beside(source: Pretrained, weights: Adapted, config: ModelConfig) -> tuple[dict[str, bytes], HfConfig]:
    """The files that say how texts reach an adapter and how it pools, and the ids of a tokenizer written here."""
    files: dict[str, bytes] = {}
    described: dict[str, Any] = {}
    ids: HfConfig = {}
    if config.head == "embedding" or source.usage.sentence_settings:
        described = sentence_files(config, source.usage)
    if isinstance(weights.trained, PeftAdapter) and not described:
        folder = weights.trained.folder
        names = (file.relative_to(folder).as_posix() for pattern in hub.DESCRIPTION for file in folder.glob(pattern))
        files = {name: (folder / name).read_bytes() for name in names if name not in (SETTINGS, "config.json")}
    of_tokenizer = described.pop("tokenizer_config.json", {})
    is_copied = not described and _has_own_tokenizer(weights)
    has_text = config.family.option_name != "vit" and source.fields.get("tokenizer.kind") != "ids"
    if has_text and not is_copied and (tokenizer := tokenizer_of(source)):
        try:
            inner, settings = tokenizer_files(tokenizer, config, source.usage)
        except UserError as error:  # jaxformer can still load the adapter.
            logger.warning("The adapter gets no tokenizer. %s", error)
        else:
            files["tokenizer.json"] = inner.to_str().encode()
            described["tokenizer_config.json"] = settings | of_tokenizer
            ids = token_ids(inner, settings)
    files |= {name: json.dumps(content, indent=2).encode() for name, content in described.items()}
    if template := source.fields.get("tokenizer.chat_template"):
        files["chat_template.jinja"] = template.encode()
    return files, ids
