"""The files that sentence-transformers keeps beside a model, read and written.

Each key is honoured, listed here as changing nothing, or refused by name.
"""

import itertools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, get_args

from jaxformer import storage
from jaxformer.checkpoints.usage import Usage
from jaxformer.core.errors import UserError, warn_once
from jaxformer.core.validate import Flat
from jaxformer.models.config import EMBEDDING_DEFAULTS, ModelConfig, Similarity
from jaxformer.pretrained.hf.dense import dense_folders

logger = logging.getLogger(__name__)

MODULES, MODEL, TRANSFORMER = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
MODES = {"first": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "last": "lasttoken"}
SHORT_MODES = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
# The first versions named the Transformer's file after the model's type.
_OLDER_NAMES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# For each kind of model: its task, transformers' name for what is read, and the name that it is passed on by.
_TASKS = {
    "SentenceTransformer": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": ("sequence-classification", "logits", "scores"),
}
_READ = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim", "activation_fn")
_NO_EFFECT = ("__version__", "requirements", "keep_in_fp32_modules")  # They are about PyTorch and its packages.
_ACTIVATIONS = {"tanh": "torch.nn.modules.activation.Tanh", "none": "torch.nn.modules.linear.Identity"}
_OF_POOLED = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_UNLIMITED = 10**9  # transformers writes 1e30 for a tokenizer with no limit.


class SentenceModel(NamedTuple):
    """What a folder says beyond transformers' own files. All is empty if sentence-transformers did not save it."""

    fields: Flat  # Under `model`. Only an embedding model has any.
    max_seq_length: int | None = None
    tokenizer_limit: object = None  # Version 6 keeps the limit there, and so did every cross-encoder.
    passed_on: tuple[tuple[str, Any], ...] = ()  # For `Usage.sentence_settings`.
    dense: tuple[str, ...] = ()  # The folders of its Dense modules.

    def max_tokens(self, max_positions: int | None, otherwise: int | None = None) -> int | None:
        """None if only the model's positions limit a text. `otherwise` is for a model that it did not save."""
        if self.max_seq_length or not self.passed_on:
            return self.max_seq_length or otherwise
        return shorter_limit(self.tokenizer_limit, max_positions)


def shorter_limit(model_max_length: object, max_positions: int | None) -> int | None:
    """A tokenizer's limit, if it cuts a text before the model's positions end."""
    if isinstance(model_max_length, int | float) and 0 < model_max_length < (max_positions or _UNLIMITED):
        return int(model_max_length)
    return None


def read_sentence_model(folder: Path) -> SentenceModel:
    modules = storage.read_json(folder / MODULES, list) or []
    kinds = [_kind_of(module) for module in modules]
    supported = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense"), "Normalize"]
    if kinds != supported[: len(kinds)] or (kinds[1:] and modules[0].get("path")):
        raise UserError(
            f"{MODULES} has {', '.join(kinds)}. jaxformer supports a Transformer in the folder itself, then Pooling,"
            " any Dense modules and Normalize."
        )
    activation = _activation(storage.read_json(folder / "config.json") or {})
    kind, settings = "SentenceTransformer" if kinds[1:] else "CrossEncoder", storage.read_json(folder / MODEL) or {}
    names = TRANSFORMER, *(f"sentence_{name}_config.json" for name in _OLDER_NAMES)
    name = next((name for name in names if (folder / name).exists()), TRANSFORMER)
    transformer = storage.read_json(folder / name) or {}
    if not (kinds[1:] or activation or settings.get("model_type") == kind):
        return SentenceModel({}, _size(name, transformer, "max_seq_length"))

    task, output, passed_as = _TASKS[kind]
    # With a "message" among the modalities, every text would go through the chat template.
    usual = {"modality_config": {"text": {"method": "forward", "method_output_name": output}}}
    usual_names = {"transformer_task": task, "module_output_name": passed_as}
    _check(name, transformer, ("max_seq_length", "unpad_inputs"), usual | usual_names)
    _check(MODEL, settings, (*_READ, *_NO_EFFECT), {"model_type": kind})
    limits = _size(name, transformer, "max_seq_length"), tokenizer_limit(folder)
    prompts, default = _prompts(settings)
    if not kinds[1:]:
        if prompts.get(default):
            raise _unsupported(MODEL, "default_prompt_name", default, " in a cross-encoder")
        activation = settings.get("activation_fn") or activation
        return SentenceModel({}, *limits, (("activation_fn", activation), ("prompts", tuple(prompts.items()))))

    if (similarity := settings.get("similarity_fn_name") or "cosine") not in get_args(Similarity):
        raise _unsupported(MODEL, "similarity_fn_name", similarity)
    if not prompts.get("document") and (other := next(filter(prompts.get, ("passage", "corpus")), None)):
        warn_once(
            logger,
            f"As in sentence-transformers, documents do not get the prompt named {other}. To give it to them, set"
            f" model.document_prompt={prompts[other]!r}.",
        )
    dense = tuple(str(module.get("path", "")) for module in modules if _kind_of(module) == "Dense")
    for module in modules[2 + len(dense) :]:
        path = Path(module.get("path", ""), "config.json")
        _check(str(path), (module.get("path") and storage.read_json(folder / path)) or {}, (), _OF_POOLED)
    fields = _pooling(folder, Path(modules[1].get("path", ""), "config.json")) | {
        "unit_embeddings": "Normalize" in kinds,
        "query_prompt": prompts.get("query", ""),
        "document_prompt": prompts.get("document", ""),
        "default_prompt": prompts.get(default, ""),
        "embedding_dim": _size(MODEL, settings, "truncate_dim"),
        "similarity": similarity,
    }
    passed_on = ("prompts", tuple(prompts.items())), ("default_prompt_name", default)
    return SentenceModel(fields | _projection(folder, dense), *limits, passed_on, dense)


def sentence_files(model: ModelConfig, usage: Usage) -> dict[str, Any]:
    """For an embedding model or a cross-encoder, in the layout that older versions read too."""
    passed_on = dict(usage.sentence_settings)
    scores_pairs = model.head == "sequence" and (not model.labels or "activation_fn" in passed_on)
    if model.family.modality or not (model.head == "embedding" or scores_pairs):
        return {}
    limit, prompts = usage.usual_tokens(model), dict(passed_on.get("prompts", ()))
    files: dict[str, Any] = {"tokenizer_config.json": {"model_max_length": limit}}
    kinds = {"": "Transformer"}  # By folder.
    if scores_pairs:
        # With none named, a lone score goes through a sigmoid. A model that was not trained here keeps what it had.
        is_quantity = usage.regresses and usage.hf_keys == Usage().hf_keys
        files[TRANSFORMER] = {"max_seq_length": limit, "transformer_task": _TASKS["CrossEncoder"][0]}
        files[MODEL] = {
            "model_type": "CrossEncoder",
            "prompts": prompts,
            "activation_fn": _ACTIVATIONS["none"] if is_quantity else passed_on.get("activation_fn"),
        }
    else:
        kinds |= {"1_Pooling": "Pooling"} | dict.fromkeys(dense_folders(model), "Dense")
        kinds |= {f"{len(kinds)}_Normalize": "Normalize"} if model.unit_embeddings else {}
        sizes = itertools.pairwise((model.width, *(model.projection_dims or ())))
        for path, (inputs, outputs) in zip(dense_folders(model), sizes, strict=True):
            files[f"{path}/config.json"] = {
                "in_features": inputs,
                "out_features": outputs,
                "bias": model.projection_bias,
                "activation_function": _ACTIVATIONS[model.projection_activation],
            }
        modes = {f"pooling_mode_{mode}": pooling == model.embedding_pooling for pooling, mode in MODES.items()}
        modes |= {} if model.pool_prompt else {"include_prompt": False}
        prompts |= {"query": model.query_prompt, "document": model.document_prompt}
        default = None
        if model.default_prompt:
            names = passed_on.get("default_prompt_name"), *prompts
            default = next((name for name in names if prompts.get(name) == model.default_prompt), "default")
            prompts[default] = model.default_prompt
        files["1_Pooling/config.json"] = {"word_embedding_dimension": model.width} | modes
        files[TRANSFORMER] = {"max_seq_length": limit, "do_lower_case": False}
        files[MODEL] = {"model_type": "SentenceTransformer", "prompts": prompts, "default_prompt_name": default}
        files[MODEL] |= {"similarity_fn_name": model.similarity, "truncate_dim": model.embedding_dim}
    files[MODULES] = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    return files


def changed_from_default(fields: Flat) -> Flat:
    """So that a model with none of the later settings has the fields, and the hashes, that it always had."""
    return {name: value for name, value in fields.items() if (name, value) not in EMBEDDING_DEFAULTS.items()}


def _kind_of(module: Any) -> str:
    """A class from another package keeps its whole name, since it only shares its last word with one that we know."""
    name = str(module.get("type") if isinstance(module, dict) else module)
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _activation(hf_config: dict[str, Any]) -> str | None:
    """Until version 5, a cross-encoder had no file of its own."""
    noted = hf_config.get("sentence_transformers")
    newer = noted.get("activation_fn") if isinstance(noted, dict) else None
    return newer or hf_config.get("sbert_ce_default_activation_function")


def _pooling(folder: Path, path: Path) -> Flat:
    settings = storage.read_json(folder / path) or {}
    flags = [key for key in settings if key.startswith("pooling_mode_")]
    widths = "embedding_dimension", "word_embedding_dimension"
    _check(str(path), settings, (*flags, *widths, "pooling_mode", "include_prompt"), {})
    chosen = settings.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flags if settings[key]]
    chosen = chosen if isinstance(chosen, list) else [chosen]
    known = SHORT_MODES | {mode: pooling for pooling, mode in MODES.items()}
    if len(chosen) != 1 or chosen[0] not in list(known):
        raise UserError(f"The pooling is by {chosen or 'nothing'}. jaxformer supports one of {', '.join(SHORT_MODES)}.")
    return {"embedding_pooling": known[chosen[0]], "pool_prompt": bool(settings.get("include_prompt", True))}


def _projection(folder: Path, modules: tuple[str, ...]) -> Flat:
    """The fields that the Dense modules in these folders mean."""
    if not modules:
        return {}
    if (folder / "adapter_config.json").exists():
        raise UserError("jaxformer reads no Dense module beside an adapter. Merge the adapter, and save the model.")
    sizes, kinds, known = [], set(), {theirs: ours for ours, theirs in _ACTIVATIONS.items()}
    for module in modules:
        settings = storage.read_json(folder / (file := f"{module}/config.json")) or {}
        if Path(module).name != module or not (size := _size(file, settings, "out_features")):
            raise UserError(f"{MODULES} has a Dense module in {module!r}, which is no such module's folder beside it.")
        _check(file, settings, ("in_features", "out_features", "bias", "activation_function"), _OF_POOLED)
        if (activation := settings.get("activation_function", _ACTIVATIONS["tanh"])) not in list(known):
            raise _unsupported(file, "activation_function", activation)
        sizes.append(size)
        kinds.add((known[activation], bool(settings.get("bias", True))))
    if len(kinds) > 1:
        raise UserError(f"{' and '.join(modules)} differ in bias or activation_function. jaxformer needs them alike.")
    [(activation, bias)] = kinds
    return {"projection_dims": sizes, "projection_activation": activation, "projection_bias": bias}


def _prompts(settings: dict[str, Any]) -> tuple[dict[Any, str], str | None]:
    prompts, default = settings.get("prompts") or {}, settings.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise _unsupported(MODEL, "prompts", prompts)
    if default not in [None, "query", "document", *prompts]:
        raise UserError(f"{MODEL} has default_prompt_name={default!r}, and no prompt of that name.")
    return {name: text or "" for name, text in prompts.items()}, default


def tokenizer_limit(folder: Path) -> object:
    return (storage.read_json(folder / "tokenizer_config.json") or {}).get("model_max_length")


def _size(file: str, settings: dict[str, Any], key: str) -> int | None:
    if (size := settings.get(key)) is not None and not (type(size) is int and size > 0):
        raise UserError(f"{file} has {key}={size!r}, which must be a whole number above 0.")
    return size


def _check(file: str, settings: dict[str, Any], understood: Iterable[str], usual: dict[str, Any]) -> None:
    """Any other key must be off, or have its `usual` value."""
    for key in sorted(settings.keys() - set(understood)):
        if settings[key] and settings[key] != usual.get(key):
            raise _unsupported(file, key, settings[key])


def _unsupported(file: str, key: str, value: Any, where: str = "") -> UserError:
    return UserError(f"{file} has {key}={value!r}, which jaxformer does not support{where}.")
