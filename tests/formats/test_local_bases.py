"""A stored run knows its base by a hash, so a Hugging Face folder must hash as it did in format 1."""

import json

import pytest

from jaxformer.pretrained.hf.importing import Imported

# As commit 0527c5d gives them.
HASHES = [
    ("gpt2", "GPT2LMHeadModel", "69ecb604cb55"),
    ("llama", "LlamaForCausalLM", "51cde95cd45b"),
    ("mistral", "MistralForCausalLM", "70c6656cc253"),
    ("mixtral", "MixtralForCausalLM", "794c48480970"),
    ("qwen2", "Qwen2ForCausalLM", "ed39a97ba661"),
    ("bert", "BertForSequenceClassification", "6fb02f131ab8"),
    ("roberta", "RobertaForMaskedLM", "6b5bdb5c1e5d"),
    ("distilbert", "DistilBertModel", "f8552d0c5995"),
    ("t5", "T5ForConditionalGeneration", "6c72ce844ed4"),
    ("vit", "ViTForImageClassification", "b3823a65daa8"),
    ("clip", "CLIPModel", "35cbc1e6e827"),
    ("whisper", "WhisperForConditionalGeneration", "d4246438aae3"),
]


@pytest.mark.parametrize(("model_type", "name", "sha256"), HASHES)
def test_a_local_model_keeps_its_identity(model_type, name, sha256, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "architectures": [name]}))
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    assert Imported("base", tmp_path).identity(tmp_path / "cache")["sha256"].startswith(sha256)
