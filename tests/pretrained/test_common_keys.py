"""The keys that any model may have, on folders that need no peer. test_saved.py has the models that libraries saved."""

import json
from pathlib import Path

import pytest

from jaxformer import UserError
from jaxformer.pretrained.opening import open_model

LLAMA = {"model_type": "llama", "num_hidden_layers": 2}
CLASSIFIER = LLAMA | {"architectures": ["LlamaForSequenceClassification"], "num_labels": 3}
WINDOWED = {"model_type": "mistral", "architectures": ["MistralModel"], "sliding_window": 5}
TABLES = {"lang_to_id": {"<|en|>": 5, "<|hi|>": 6}, "task_to_id": {"transcribe": 7, "translate": 8}}


def opened(config, generation=None, name="model"):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    Path(name, "generation_config.json").write_text(json.dumps(generation or {}))
    return open_model(name)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "t5", "bart", "vit", "mamba2"])
def test_what_training_tools_note_changes_no_field(model_type):
    noted = {"unsloth_version": "2025.3.19", "unsloth_fixed": True, "use_cache": False, "problem_type": None}
    config = {"model_type": model_type}
    assert opened(config | noted).fields == opened(config, name="plain").fields


@pytest.mark.parametrize(
    ("config", "generation", "message"),
    [
        (CLASSIFIER | {"problem_type": "regression"}, {}, "problem_type='regression' with 3 outputs"),
        (CLASSIFIER | {"problem_type": "ranking"}, {}, "problem_type='ranking'.*multi_label_classification"),
        (LLAMA | {"is_causal": False}, {}, "is_causal=False with a vocabulary head"),
        (WINDOWED | {"is_causal": False}, {}, "is_causal=False"),
        ({"model_type": "bert", "is_causal": True}, {}, "is_causal=True"),
        (LLAMA | {"quantization_config": {"load_in_4bit": True}}, {}, "quantization_config.*quantized from"),
        ({"model_type": "bart"}, {"guidance_scale": 2}, "generation_config.json has guidance_scale=2"),
        ({"model_type": "whisper"}, {"language": "klingon"}, "language='klingon'"),
    ],
)
def test_what_would_give_other_outputs_is_refused_by_name(config, generation, message):
    with pytest.raises(UserError, match=message):
        opened(config, generation)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"language": "Hindi", "task": "translate"}, ("hi", True)),
        ({"language": "hi"}, ("hi", False)),
        ({"forced_decoder_ids": [[1, 6], [2, 8]]}, ("hi", True)),
        ({"forced_decoder_ids": [[1, None], [2, 7]]}, (None, False)),
        ({"forced_decoder_ids": [[1, 6], [2, 8]], "language": "<|en|>"}, ("en", False)),
    ],
)
def test_a_whisper_keeps_the_language_that_it_was_saved_with(generation, expected):
    usage = opened({"model_type": "whisper"}, TABLES | generation).usage
    assert (usage.language, usage.translates) == expected
