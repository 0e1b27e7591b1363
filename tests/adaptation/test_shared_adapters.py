"""Adapters in the forms that people share. peft trains and saves each one, and we give the trained model's logits."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import tiny_fields
from tasks import write
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxformer
from jaxformer import UserError
from jaxformer.tokenization.templates import ChatOptions, template_of

pytestmark = pytest.mark.slow

TOKENS = 40
IDS = np.random.default_rng(0).integers(3, 36, (2, 9), dtype=np.int32)
IDS[0, 2:4] = 5, 7
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": TOKENS, "max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 2}
LLAMA = TEXT | {"num_key_value_heads": 1}
OF_T5 = {"vocab_size": TOKENS, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}
BASES = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "tied": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    "gemma": ("Gemma2ForCausalLM", LLAMA | {"head_dim": 8}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": TOKENS, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}),
    "neox": ("GPTNeoXForCausalLM", TEXT),
    "bert": ("BertForPreTraining", TEXT),
    "masked": ("BertForMaskedLM", TEXT),
    "roberta": ("RobertaForMaskedLM", TEXT),
    "t5": ("T5ForConditionalGeneration", OF_T5 | {"decoder_start_token_id": 0}),
}
Q, QUERY, BOTH = {"target_modules": ["q_proj"]}, {"target_modules": ["query"]}, ["embed_tokens", "lm_head"]
ON_BOTH, DENSE = {"target_modules": ["q_proj", *BOTH]}, {"target_modules": ["query", "dense"]}
MASKED, BODY, MORE = {"name": "BertForMaskedLM"}, {"name": "BertModel"}, {"tokens": TOKENS + 2}
SEQUENCE, TOKEN = ({"name": f"BertFor{kind}Classification", "num_labels": 3} for kind in ("Sequence", "Token"))
CONVERTED = {"saving": {"path_initial_model_for_weight_conversion": "start"}}
# The base, the LoraConfig, and how the base is loaded and the adapter saved.
FORMS = {
    "eva": ("llama", {"target_modules": "all-linear", "init_lora_weights": "eva", "eva_config": {"tau": 0.5}}, {}),
    "mica": ("llama", Q | {"init_lora_weights": "mica", "layers_to_transform": [1], "use_rslora": True}, {}),
    "converted_pissa": ("llama", Q | {"init_lora_weights": "pissa"}, CONVERTED),
    "regex": ("llama", {"target_modules": r".*\.1\..*_proj", "alpha_pattern": {"^model.layers.1.mlp.up_proj": 9}}, {}),
    "lora_bias": ("llama", {"target_modules": ["v_proj", "lm_head"], "lora_bias": True}, {}),
    "fused_lora_bias": ("gpt2", {"lora_bias": True, "bias": "lora_only"}, {}),
    "all_biases": ("bert", QUERY | {"bias": "all", "task_type": "SEQ_CLS"}, SEQUENCE),
    "all_biases_masked": ("masked", {"target_modules": ["query", "decoder"], "bias": "all"}, {}),
    "all_biases_body": ("bert", DENSE | {"bias": "all", "task_type": "FEATURE_EXTRACTION"}, BODY),
    "no_task_body": ("bert", DENSE, BODY),
    "pooler": ("bert", DENSE | {"task_type": "SEQ_CLS"}, SEQUENCE),
    "roberta_head": (
        "roberta",
        DENSE | {"task_type": "SEQ_CLS", "bias": "all"},
        {"name": "RobertaForSequenceClassification"},
    ),
    "no_task": ("bert", QUERY | {"modules_to_save": ["classifier"]}, SEQUENCE),
    "no_task_tokens": ("masked", QUERY | {"modules_to_save": ["classifier", "LayerNorm"]}, TOKEN),
    "tied_readout": ("tied", {"target_modules": ["lm_head"], "use_dora": True}, {}),
    "tied_embedding": ("gemma", {"target_modules": ["embed_tokens"]}, {}),
    "tied_both": ("tied", ON_BOTH | {"use_dora": True}, MORE),
    "kept_tied": ("tied", ON_BOTH | {"ensure_weight_tying": True}, {}),
    "untied_both": ("llama", ON_BOTH, MORE),
    "neox_readout": ("neox", {"target_modules": r"lm_head|.*query_key_value"}, {}),
    "tables": ("roberta", {"target_modules": r".*_embeddings"}, {}),
    "saved_readout": ("tied", Q | {"modules_to_save": ["lm_head"]}, MORE),
    "saved_embedding": ("tied", Q | {"modules_to_save": ["embed_tokens"]}, {}),
    "saved_both": ("tied", Q | {"modules_to_save": BOTH}, MORE),
    "saved_and_tied": ("tied", Q | {"modules_to_save": BOTH, "ensure_weight_tying": True}, MORE),
    "saved_masked_head": ("masked", QUERY | {"modules_to_save": ["decoder"], "bias": "all"}, {}),
    "resized": ("tied", Q, MORE),
    "resized_masked": ("masked", QUERY, MORE),
    "shrunk": ("llama", {"target_modules": ["embed_tokens"]}, {"tokens": TOKENS - 2}),
    "tokens": ("llama", Q | {"trainable_token_indices": {"embed_tokens": [7, 5], "lm_head": [4]}}, {}),
    "tied_tokens": ("tied", Q | {"trainable_token_indices": [41, 5]}, MORE),
    "only_new_tokens": (
        "tied",
        Q | {"trainable_token_indices": [40, 41]},
        MORE | {"saving": {"save_embedding_layers": False}},
    ),
    "t5_readout": ("t5", {"target_modules": ["q", "lm_head"]}, MORE),
    "t5_tokens": ("t5", {"trainable_token_indices": [5, 7]}, {}),
}
STAY_TIED = ("saved_and_tied", "resized", "tied_tokens", "only_new_tokens")
EXPORTED_AGAIN = ("eva", "mica", "converted_pissa", "regex", "pooler", "no_task", "neox_readout")


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def trained(peer, base, settings, how):
    """The folders `base` and `adapter`. Returns our features, their inputs, and the trained model's outputs."""
    name, config = BASES[base]
    peer("make", "base", name, config)
    ids = np.where(IDS == 7, how["tokens"] - 1, IDS) if "tokens" in how else IDS
    ours, theirs = {"inputs": ids}, {"input_ids": ids}
    if base == "t5":
        ours, theirs = ours | {"source": ids[::-1].copy()}, {"decoder_input_ids": ids, "input_ids": ids[::-1].copy()}
    arguments = {"model": "base", "name": name, "out": "adapter", "inputs": theirs, "settings": settings}
    return ours, theirs, peer("peer_peft.train", **arguments | how)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(6)
def test_we_give_the_logits_of_what_peft_trained(peer, form):
    base, settings, how = FORMS[form]
    ours, theirs, expected = trained(peer, base, settings, how)
    model = jaxformer.load("adapter")
    if how.get("name") == "BertModel":
        pooled = {"model.embedding_pooling": "mean", "model.unit_embeddings": False}
        return close(jaxformer.load("adapter", pooled).run(ours), expected.mean(1))
    close(model.run(ours), expected)
    assert form not in STAY_TIED or model.config.tie_embeddings
    if form in EXPORTED_AGAIN:
        jaxformer.export("adapter", "again", adapter=True)
        loading = {"name": BASES[base][0]} | {key: x for key, x in how.items() if key != "saving"}
        close(peer("peer_peft.outputs", "base", adapter="again", inputs=theirs, **loading), expected)
    elif form not in ("lora_bias", "t5_readout"):  # No Llama has a readout's bias, and no untied T5 a scaled readout.
        jaxformer.export("adapter", "merged")
        close(peer("outputs", "merged", theirs), expected)


@pytest.mark.parametrize(
    ("base", "settings", "how", "cause"),
    [
        ("llama", Q | {"init_lora_weights": "olora"}, {}, "'olora'.* changes the base's weights"),
        ("llama", Q | {"layer_replication": [[0, 2], [1, 2]]}, {}, "layer_replication="),
        ("llama", {"target_modules": ["embed_tokens"]}, MORE, "neither has row 40 of lm_head"),
        ("masked", DENSE | {"task_type": "SEQ_CLS"}, SEQUENCE, "pooler/kernel, which .* started at random"),
        ("t5", {"target_modules": ["embed_tokens"]}, {}, "one table for both"),
        ("t5", {"modules_to_save": ["shared"]}, {}, "one table for both"),
    ],
)
@pytest.mark.sampled(2)
def test_a_sound_adapter_that_we_cannot_follow_is_refused_with_the_cause(peer, base, settings, how, cause):
    trained(peer, base, settings, how)
    with pytest.raises(UserError, match=cause):
        jaxformer.load("adapter")


def test_a_classifier_that_could_be_of_texts_or_of_tokens_must_say_which(peer):
    trained(peer, *FORMS["no_task"])
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_mapping": None}))
    with pytest.raises(UserError, match="task_type to SEQ_CLS or TOKEN_CLS"):
        jaxformer.load("adapter")


def test_a_vit_adapter_has_the_names_that_transformers_gives_the_modules(peer):
    name = "ViTForImageClassification"
    peer("make", "base", name, SIZES | {"image_size": 8, "patch_size": 4})
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), dtype=np.uint8)
    inputs = {"pixel_values": (pixels.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)}
    Path("base/preprocessor_config.json").write_text(json.dumps({"size": {"height": 8, "width": 8}}))
    settings = {"target_modules": r".*(_proj|fc\d|projection)", "modules_to_save": ["classifier"]}
    expected = peer("peer_peft.train", "base", name, "adapter", inputs, settings)
    for index, each in enumerate(pixels):
        Image.fromarray(each).save(f"{index}.png")
    close(jaxformer.load("adapter")(images=["0.png", "1.png"]), expected)
    settings["target_modules"] = r".*(_proj|fc\d)"
    expected = peer("peer_peft.train", "base", name, "blocks", inputs, settings)
    jaxformer.export("blocks", "again", adapter=True)
    close(peer("peer_peft.outputs", "base", name, "again", inputs), expected)


def test_an_adapter_with_new_tokens_reads_them_generates_and_is_trained_on(peer):
    name, config = BASES["tied"]
    peer("make", "base", name, config)
    tokenizer = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(TOKENS)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["w2"])
    tokenizer.save("base/tokenizer.json")
    Path("base/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"}')
    ids = np.where(IDS == 7, TOKENS + 1, IDS)
    expected = peer("peer_peft.train", "base", name, "adapter", {"input_ids": ids}, ON_BOTH, TOKENS + 2, ["<a>", "<b>"])
    model, text = jaxformer.load("adapter"), "w5 <b> w9 <a>"
    assert peer("peer_peft.ids", "adapter", text) == [5, 41, 9, 40] == list(model.tokenizer.encode(text))
    written = peer("peer_peft.generated", "base", name, "adapter", text, TOKENS + 2)
    assert jaxformer.generate(model, text, max_new_tokens=5)["outputs"][0]["text"].strip() == written

    Path("adapter/chat_template.jinja").write_text("plain")
    Path("adapter/additional_chat_templates").mkdir()
    Path("adapter/additional_chat_templates/tool_use.jinja").write_text("tools")
    chatting = jaxformer.load("adapter").tokenizer
    assert [template_of(chatting, ChatOptions({"tools": tools})) for tools in ([], [{}])] == ["plain", "tools"]

    fields = tiny_fields(write(Path("texts.jsonl"), [{"text": f"{text} w{id_} " * 4} for id_ in range(3, 40)]))
    fields = {path: x for path, x in fields.items() if not path.startswith(("model.", "tokenizer."))}
    fields |= {"model.pretrained": "adapter", "adapt.method": "lora", "data.seq_len": 8}
    jaxformer.train(fields | {"train.steps": 0}, "run")
    Path("adapter").rename("gone")  # The run has a copy.
    close(jaxformer.load("run").run({"inputs": ids}), expected)
