"""Writing a folder that transformers loads. A model type fits if reading our own description back gives our model."""

import contextlib
import dataclasses
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from jaxformer import storage
from jaxformer.checkpoints.usage import Usage
from jaxformer.core import registry
from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat
from jaxformer.models.config import EMBEDDING_DEFAULTS, ModelConfig
from jaxformer.models.fields import model_config, model_fields
from jaxformer.models.transformers import Decoder
from jaxformer.parallel.config import Precision
from jaxformer.pretrained.hf.attention_direction import can_see_all
from jaxformer.pretrained.hf.classifiers import write_classifier
from jaxformer.pretrained.hf.common_keys import PASSED_ON, TOKEN_IDS
from jaxformer.pretrained.hf.decoding import write_generation
from jaxformer.pretrained.hf.dense import write_dense
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.importing import under_model
from jaxformer.pretrained.hf.keys import GENERATION, HfConfig
from jaxformer.pretrained.hf.sentence import sentence_files
from jaxformer.tokenization.portable import exported, set_template
from jaxformer.tokenization.rebuilding import check_export
from jaxformer.tokenization.tokenizer import Tokenizer

SHARD_BYTES = 2**32
# Where several types fit, these come first, since most tools read them. Then come the user's, and then our others.
_COMMON = (
    *("bert", "clip", "distilbert", "gpt2", "idefics3", "llama", "mistral", "mixtral", "qwen2", "roberta", "t5"),
    *("vit", "whisper", "xlm-roberta"),
)
_OF_TRAINING = ("pretrained", "labels", "dropout", "attention_dropout", "balance_loss", "router_z_loss")
_OF_EXPERTS = (
    *("experts_per_token", "capacity_factor", "normalize_gates", "routed_scale", "router", "expert_balancing"),
    *("shared_experts", "shared_expert_dim", "shared_expert_gate"),
)
_OF_HEADS = {
    "vocabulary": ("tie_embeddings", "scale_readout", "readout_transform", "readout_bias", "logit_softcap"),
    "sequence": ("pooling", "pooler"),
}
_ELSEWHERE = (
    *("layer_overrides", "full_attention_every", "no_position_every", "local_rotary_base"),
    *("start_token", "embedding_pooling", "unit_embeddings", *EMBEDDING_DEFAULTS, "multi_label"),
)
_MAY_DIFFER = (
    "dual_encoder.temperature",  # It is a first value.
    "longrope.short_factors",  # They are written as they are, unless the model does not use them.
)


def export(
    model: ModelConfig,
    weights: Mapping[str, Callable[[], np.ndarray]],
    tokenizer: Tokenizer | None,
    out: Path,
    preferred: str | None,
    usage: Usage,
) -> dict[str, Any]:
    """`weights` read each array when it is needed. `preferred` is the model type that the weights came from."""
    stop_tokens, came_with = usage.stop_tokens, json.loads(usage.hf_keys)
    inner, settings = tokenizer_files(tokenizer, model, usage.ends_source) if tokenizer else (None, {})
    ids = {
        f"{role}_token_id": inner and settings.get(f"{role}_token") and inner.token_to_id(settings[f"{role}_token"])
        for role in ("bos", "eos", "pad")
    }
    if inner and (ids["pad_token_id"] or 0) >= (rows := model.vocab_size or 0):
        model = dataclasses.replace(model, vocab_size=rows + 1)
        weights = {**weights, "embedding": lambda read=weights["embedding"]: np.pad(read(), ((0, 1), (0, 0)))}  # type: ignore[misc]
    if came_as := registry.options("hf_model").get(preferred or ""):
        preferred = came_as.exported_as or preferred
    hf_model, hf_config = choose(model, ids["pad_token_id"] if inner else 1, preferred)
    name = next(name for name, head in hf_model.classes.items() if head == model.head)
    if inner:
        hf_config |= ids
    elif not hf_model.skipped_positions(hf_config):  # Otherwise the table of positions depends on this id.
        hf_config["pad_token_id"] = came_with.get("pad_token_id")
    hf_config |= {"eos_token_id": stop_tokens[0]} if stop_tokens and not inner else {}
    hf_config |= {"architectures": [name], "dtype": "float32", "torch_dtype": "float32"}
    hf_config |= {key: came_with[key] for key in PASSED_ON if key in came_with}
    hf_config |= write_classifier(model, usage.regresses, came_with)
    # transformers has no key for the length that a head's texts, or sources, were cut to in training.
    if lengths := {name: size for name in ("max_tokens", "source_tokens") if (size := getattr(usage, name))}:
        settings = settings | {"jaxformer_lengths": lengths}
    # Not for a tagger or a span head, which reads a long text in windows here, and would lose its end there.
    if model.head == "sequence" and usage.max_tokens:
        settings = settings | {"model_max_length": usage.usual_tokens(model)}
    hf_config |= hf_model.extra_config(model, tokenizer, hf_config)
    files = {name: hf_config.pop(name) for name in list(hf_config) if name.endswith(".json")} | {
        "config.json": hf_config
    }
    files |= sentence_files(model, usage)
    if not inner:
        files.pop("tokenizer_config.json", None)
    generation = write_generation(files.pop(GENERATION, {}), hf_config, usage)
    if model.is_autoregressive and generation != {key: hf_config.get(key) for key in generation.keys() & TOKEN_IDS}:
        files[GENERATION] = generation  # transformers makes one with no more than these ids from config.json.

    if inner:
        check_export(inner, settings | files.get("tokenizer_config.json", {}), hf_config)
    with new_folder(out, "config.json") as (folder, written):
        weights = write_dense(model, weights, folder)
        files |= _write_weights(_hf_tensors(hf_model, model, hf_config, weights), folder)
        if inner:
            inner.save(str(folder / "tokenizer.json"))
            files["tokenizer_config.json"] = settings | files.get("tokenizer_config.json", {})
        for path, content in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            storage.write_json(folder / path, content)
    return {"folder": str(out), "model_type": hf_model.option_name, "class": name, "files": written}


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


def choose(model: ModelConfig, pad: int | None, preferred: str | None) -> tuple[HfModel, HfConfig]:
    """The model type that describes the model exactly, with its config."""
    if model.family.option_name == "prefix_decoder" and can_see_all(model):
        hf_model, hf_config = choose(dataclasses.replace(model, family=Decoder()), pad, preferred)
        return hf_model, hf_config | {"is_causal": False}
    fields, obstacles = _explicit(model) | {"layers": [_explicit(layer) for layer in model.layers]}, {}
    known = registry.options("hf_model")
    for name in sorted(
        known, key=lambda name: (name != preferred, name not in _COMMON, registry.is_builtin(known[name]))
    ):
        hf_model = known[name]()
        family = hf_model.fixed_fields.get("family", "decoder")
        is_candidate = name == preferred or not hf_model.exported_as  # An adapter must have its base's names.
        if is_candidate and family == fields["family"] and model.head in hf_model.classes.values():
            hf_config = hf_model.write(fields, pad)
            obstacles[name] = found = _differences(model, hf_model, hf_config)
            if not found:
                return hf_model, hf_config
    if not obstacles:
        raise UserError(f"transformers has no counterpart of model.family={fields['family']} with a {model.head} head.")
    nearest = min(obstacles, key=lambda name: len(obstacles[name]))
    raise UserError(
        f"transformers has no counterpart of this architecture. The nearest is {nearest}, which these options prevent:"
        + "".join(f"\n  {line}" for line in obstacles[nearest])
        + "\nIf jaxformer lacks the type that fits, register an hf_model, and name its file in --config.imports."
    )


def _explicit(model: ModelConfig) -> Flat:
    """The fields under `model`, with each default that depends on others worked out."""
    model = model.attention.explicit(dataclasses.replace(model, family=model.family.explicit(model)))
    flat = {path.removeprefix("model."): value for path, value in model_fields(model).items()}
    flat |= {"num_kv_heads": model.kv_heads, "head_dim": model.head_size, "mlp_dim": model.mlp_size}
    flat |= {"pooling": model.pooling or model.family.pooling, "qkv_bias": model.qkv_bias and not model.bias}
    flat |= {"readout_bias": model.has_readout_bias}
    flat |= {"shared_expert_dim": model.shared_expert_dim or model.mlp_size} if model.shared_experts else {}
    flat |= {"normalize_gates": model.normalize_gates and model.experts_per_token > 1}
    return flat | {"encoder_layers": model.encoder_layers or model.num_layers}


def _differences(model: ModelConfig, hf_model: HfModel, hf_config: HfConfig) -> list[str]:
    try:
        read_back = model_config(under_model(hf_model.read(hf_config)), model.head)
    except UserError as error:
        return [str(error)] * len(_explicit(model))  # Never the nearest, if there is another.
    ignored = {*_OF_TRAINING, *Precision._fields, *_ELSEWHERE, "init", model.init.option_name}
    ignored |= {name for head, names in _OF_HEADS.items() if head != model.head for name in names}
    ignored |= {"classifier_transform"} if model.head in ("vocabulary", "embedding") else set()
    if model.family.modality == "image":  # No other file says how these pool.
        ignored -= {"embedding_pooling"} if model.head == "embedding" else set()
        ignored |= set() if model.family.takes_text_alone else {"vocab_size"}
    lines = []
    for layer, other in zip(model.layers, read_back.layers, strict=False):
        fields, read = _explicit(layer), _explicit(other)
        skipped = ignored | set(_OF_EXPERTS if layer.num_experts == 1 else ())
        skipped |= {"mlp_dim", "activation"} if layer.mlp.option_name == "none" else set()
        if read["max_positions"] is None:
            skipped.add("max_positions")
        for path in (path for path in fields if read.get(path, fields[path]) != fields[path]):
            if path.partition(".")[0] not in skipped and path not in _MAY_DIFFER:
                lines.append(f"model.{path}={fields[path]}, where it has {read[path]}")
    if model.head == "vocabulary" and hf_model.head_activation not in (None, model.activation.option_name):
        lines.append(f"model.activation={model.activation.option_name}, where its head has {hf_model.head_activation}")
    if model.family.option_name == "encoder" and not model.token_types and "token_types" in hf_model.weights:
        lines.append("model.token_types=0, where it has at least 1")
    return list(dict.fromkeys(lines))


def tokenizer_files(tokenizer: Tokenizer, model: ModelConfig, ends_source: bool) -> tuple[Any, HfConfig]:
    inner, settings = exported(tokenizer, with_types=model.token_types > 1)
    single, pair = tokenizer.template(False), tokenizer.template(True)
    alone = model.family.causal and not model.family.has_source
    if alone and ends_source:
        set_template(inner, tokenizer.separators(pair=False), tokenizer.separators(pair=True))
    elif alone and model.head == "vocabulary" and single.after:  # A prompt must not end as a document does.
        set_template(inner, single._replace(after=()), pair._replace(after=()))
    padding = settings.get("pad_token") or settings.get("eos_token")
    # Their decoders classify at the last token that is not padding, and know padding by its id.
    clashes = padding and alone and model.head == "sequence" and inner.token_to_id(padding) in single.after
    # A language model does without, since a new token would be one more that it predicts.
    if clashes or not (padding or (alone and model.head == "vocabulary")):
        inner.add_special_tokens([padding := "<pad>"])
    names = ["input_ids", *(["token_type_ids"] if model.token_types > 1 else []), "attention_mask"]
    if model.max_positions and model.position.acts_on_embeddings:
        settings = settings | {"model_max_length": model.max_positions}
    elif settings.get("model_max_length"):  # Short training rows are no reason to cut a text that the base would take.
        settings = settings | {"model_max_length": max(settings["model_max_length"], model.max_positions or 0)}
    return inner, settings | {
        "unk_token": settings.get("unk_token"),  # Or Qwen2's class would add its own.
        "pad_token": padding,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": names,
    }


def _hf_tensors(
    hf_model: HfModel, model: ModelConfig, hf_config: HfConfig, weights: Mapping[str, Callable[[], np.ndarray]]
) -> Iterator[tuple[str, np.ndarray]]:
    places = {path: place for path, place in hf_model.places(model, hf_config).items() if path in weights}
    if unnamed := weights.keys() - places.keys():
        raise UserError(f"The hf_model {hf_model.option_name!r} has no name for {min(unnamed)}. Add it to `weights`.")
    for (prefix, names), group in itertools.groupby(
        sorted(places, key=places.__getitem__), lambda path: (places[path][0], places[path][1].names)
    ):
        paths = list(group)
        tensor, array = places[paths[0]][1], np.concatenate([weights[path]() for path in paths], axis=-1)
        array = np.pad(tensor.part.in_stored_order(array), [(tensor.skipped, 0)] + [(0, 0)] * (array.ndim - 1))
        for name, each in zip(names, array if tensor.stacked else [array], strict=True):
            untied = [
                copy
                for copy, original in hf_model.copies.items()
                if original == name and ".bias" in name and not model.tie_embeddings
            ]
            stored = np.array(each.T if tensor.transposed else each, order="C")
            stored = stored.reshape(hf_model.stored_shape(paths[0], stored.shape, model))
            yield from ((prefix + one, stored) for one in (name, *untied))


def _write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: Path) -> dict[str, Any]:
    """Only one file's tensors are in memory at a time. Returns the index, if there are several files."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0
    for name, array in itertools.chain(tensors, [("", np.zeros(0))]):
        if held and (not name or sum(each.nbytes for each in held.values()) + array.nbytes > SHARD_BYTES):
            save_file(held, folder / str(len(shards)), {"format": "pt"})
            shards.append(list(held))
            held = {}
        held[name], total = array, total + array.nbytes
    names = [f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" for index in range(len(shards))]
    for index, name in enumerate(names):
        (folder / str(index)).rename(folder / (name if len(shards) > 1 else "model.safetensors"))
    places = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    return (
        {"model.safetensors.index.json": {"metadata": {"total_size": total}, "weight_map": places}}
        if len(shards) > 1
        else {}
    )
