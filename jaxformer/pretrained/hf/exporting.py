"""Writing a folder that transformers loads."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxformer import storage
from jaxformer.checkpoints.usage import Usage
from jaxformer.core import registry
from jaxformer.core.errors import UserError
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.choosing import choose
from jaxformer.pretrained.hf.classifiers import write_classifier
from jaxformer.pretrained.hf.common_keys import PASSED_ON
from jaxformer.pretrained.hf.decoding import write_generation
from jaxformer.pretrained.hf.dense import write_dense
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.keys import GENERATION, HfConfig
from jaxformer.pretrained.hf.sentence import sentence_files
from jaxformer.pretrained.hf.tokenizer_files import token_ids, tokenizer_files
from jaxformer.pretrained.hf.weight_files import hf_tensors, write_weights
from jaxformer.tokenization.rebuilding import check_export
from jaxformer.tokenization.tokenizer import Tokenizer


def export(
    model: ModelConfig,
    weights: Mapping[str, Callable[[], np.ndarray]],
    tokenizer: Tokenizer | None,
    out: Path,
    preferred: str | None,
    usage: Usage,
) -> dict[str, Any]:
    """`weights` read each array when it is needed. `preferred` is the model type that the weights came from."""
    inner, settings = tokenizer_files(tokenizer, model, usage) if tokenizer else (None, {})
    ids = token_ids(inner, settings) if inner else {}
    if inner and (ids["pad_token_id"] or 0) >= (rows := model.vocab_size or 0):
        model = dataclasses.replace(model, vocab_size=rows + 1)
        weights = {**weights, "embedding": lambda read=weights["embedding"]: np.pad(read(), ((0, 1), (0, 0)))}  # type: ignore[misc]
    if came_as := registry.options("hf_model").get(preferred or ""):
        preferred = came_as.exported_as or preferred
    hf_model, hf_config = choose(model, ids.get("pad_token_id", 1), preferred)
    files = _json_files(model, hf_model, hf_config | ids, tokenizer, usage)
    hf_config, of_tokenizer = files["config.json"], files.pop("tokenizer_config.json", {})
    if inner:
        files["tokenizer_config.json"] = settings | of_tokenizer
        check_export(inner, files["tokenizer_config.json"], hf_config)
    with new_folder(out, "config.json") as (folder, written):
        weights = write_dense(model, weights, folder)
        files |= write_weights(hf_tensors(hf_model, model, hf_config, weights), folder)
        if inner:
            inner.save(str(folder / "tokenizer.json"))
        for path, content in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            storage.write_json(folder / path, content)
    name = hf_model.class_with(model.head)
    return {"folder": str(out), "model_type": hf_model.option_name, "class": name, "files": written}


def _json_files(
    model: ModelConfig, hf_model: HfModel, architecture: HfConfig, tokenizer: Tokenizer | None, usage: Usage
) -> dict[str, Any]:
    """By name: config.json, and the files that say how the model reads its inputs and generates."""
    hf_config, came_with = dict(architecture), json.loads(usage.hf_keys)
    if not tokenizer:
        if not hf_model.skipped_positions(hf_config):  # Otherwise the table of positions depends on this id.
            hf_config["pad_token_id"] = came_with.get("pad_token_id")
        hf_config |= {"eos_token_id": usage.stop_tokens[0]} if usage.stop_tokens else {}
    hf_config |= {"architectures": [hf_model.class_with(model.head)], "dtype": "float32", "torch_dtype": "float32"}
    hf_config |= {key: came_with[key] for key in PASSED_ON if key in came_with}
    hf_config |= write_classifier(model, usage.regresses, came_with)
    hf_config |= hf_model.extra_config(model, tokenizer, hf_config)
    files = {name: hf_config.pop(name) for name in list(hf_config) if name.endswith(".json")}
    files |= {"config.json": hf_config} | sentence_files(model, usage)
    generation = write_generation(files.pop(GENERATION, {}), hf_config, usage)
    return files | ({GENERATION: generation} if model.is_autoregressive and generation else {})


@contextlib.contextmanager
def new_folder(out: Path, last: str) -> Iterator[tuple[Path, list[str]]]:
    """A folder to fill, which becomes `out` once it is whole, and a list that then has its files."""
    if out.exists() and (not out.is_dir() or storage.children(out)):
        raise UserError(f"{out} exists already. Name a new or an empty folder.")
    out = storage.absolute(out)  # A folder cannot be renamed onto a link to one.
    storage.make_folder(out.parent, "Export to another folder.")
    with tempfile.TemporaryDirectory(prefix=".export-", dir=None if storage.in_bucket(out) else out.parent) as scratch:
        folder, written = Path(scratch, "model"), list[str]()
        folder.mkdir()
        yield folder, written
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private.
            written.append(file.relative_to(folder).as_posix())
        if storage.in_bucket(out):
            for path in sorted(written, key=last.__eq__):
                storage.upload(folder / path, out / path)
        else:
            folder.rename(out)
