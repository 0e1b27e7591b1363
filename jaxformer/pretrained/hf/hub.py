"""Fetching a model from the Hugging Face hub: its small files at once, and its weights when they are needed."""

import contextlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from jaxformer.core.errors import UserError

DESCRIPTION = [
    *("config.json", "generation_config.json", "adapter_config.json"),
    *("preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "tokenizer.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("?_Pooling/config.json", "?_Dense/config.json", "?_Normalize/config.json"),
]
WEIGHTS = [
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
    *("adapter_model.safetensors", "?_Dense/model.safetensors"),
]


@cache
def fetch(name: str, revision: str | None, weights: bool = False) -> Path:
    """The folder in the hub's cache. Its name is the commit."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download, utils

    class Quiet(utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    spec = f"{name}@{revision}" if revision else name
    try:
        # The commit is that of config.json, as for transformers: a mirror may list one that it does not hold.
        with contextlib.suppress(errors.EntryNotFoundError):  # An adapter has no such file.
            revision = Path(hf_hub_download(name, "config.json", revision=revision, tqdm_class=Quiet)).parent.name
        patterns = WEIGHTS if weights else DESCRIPTION
        bar = None if weights and not _has_weights(name, revision) else Quiet
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=bar))
    except errors.HFValidationError:
        raise UserError(f"{spec} is neither a folder nor a hub id such as openai-community/gpt2.") from None
    except Exception as error:  # The client's transports have kinds of their own.
        causes = (each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError))
        status = next((cause.response.status_code for cause in causes), None)
        if status in (401, 403, 404):
            raise UserError(
                f"{spec} is no folder, and the Hugging Face hub has no such model for you (HTTP {status}). Check the"
                " spelling and the revision. A gated or private model needs `hf auth login`."
            ) from None
        cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{spec} is no folder, is not in the Hugging Face cache, and cannot be downloaded ({cause})."
            " Check the network and HF_HUB_OFFLINE, or download it elsewhere and name its folder."
        ) from None


def _has_weights(name: str, revision: str | None) -> bool:
    """Whether they are all in the cache, so that there is no download to show."""
    from huggingface_hub import try_to_load_from_cache

    def cached(file: str) -> Path | None:
        return Path(found) if isinstance(found := try_to_load_from_cache(name, file, revision=revision), str) else None

    if cached("model.safetensors") or cached("adapter_model.safetensors"):
        return True
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # Reading it will say what is wrong.
        if index := cached("model.safetensors.index.json"):
            return all(map(cached, set(json.loads(index.read_bytes())["weight_map"].values())))
    return False
