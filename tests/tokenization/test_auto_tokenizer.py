"""Ids, token types and text against AutoTokenizer's, on the way in and on the way out."""

import dataclasses
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from awkward_texts import SENTENCES, assert_same, edit
from tokenizers import normalizers, pre_tokenizers, processors

from jaxformer import UserError
from jaxformer.checkpoints.usage import Usage
from jaxformer.core import registry
from jaxformer.inference.loading import as_loaded
from jaxformer.models.fields import model_config
from jaxformer.parallel.mesh import one_device
from jaxformer.pretrained.hf import hub
from jaxformer.pretrained.opening import open_model
from jaxformer.tokenization.classes import GENERIC, OF_MODEL_TYPE
from jaxformer.tokenization.files import FromFile, read_folder
from jaxformer.tokenization.portable import PortableTokenizer


def stale(folder):
    """Gives tokenizer.json a pipeline that is not the class's, as an older transformers or an editor may."""
    inner = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.post_processor = processors.TemplateProcessing("X $A", "X $A $B", [("X", 1)])
    inner.save(f"{folder}/tokenizer.json")


@pytest.mark.parametrize(
    ("name", "model_type", "settings"),
    [
        ("BertTokenizer", "bert", {"do_lower_case": False}),
        ("BertTokenizer", "bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("BertTokenizer", "bert", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("BertTokenizer", "bert", {"model_input_names": ["input_ids", "attention_mask"]}),
        ("DistilBertTokenizer", "distilbert", {}),
        ("RobertaTokenizer", "roberta", {"add_prefix_space": True}),
        ("RobertaTokenizer", "bart", {"tokenizer_class": "BartTokenizerFast"}),
        ("RobertaTokenizer", "modernbert", {"add_prefix_space": True}),
        ("GPT2Tokenizer", "gpt2", {"add_prefix_space": True}),
        ("GPT2Tokenizer", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("GPT2Tokenizer", "qwen2", {}),
        ("GPT2Tokenizer", "qwen3", {}),
        ("GPT2Tokenizer", "olmo2", {"add_prefix_space": True}),
        ("GPTNeoXTokenizer", "gpt_neox", {"add_bos_token": True}),
        ("Qwen2Tokenizer", "qwen3_moe", {"tokenizer_class": None, "add_prefix_space": True}),
        ("LlamaTokenizer", "llama", {}),
        ("LlamaTokenizer", "llama", {"legacy": True}),
        ("LlamaTokenizer", "llama", {"add_prefix_space": False}),
        ("LlamaTokenizer", "llama", {"tokenizer_class": "CodeLlamaTokenizer"}),
        ("LlamaTokenizer", "mistral", {}),
        ("LlamaTokenizer", "phi3", {}),
        ("GemmaTokenizer", "gemma2", {}),
        ("T5Tokenizer", "t5", {}),
        ("XLMRobertaTokenizer", "xlm-roberta", {"add_prefix_space": False}),
        ("XLMRobertaTokenizer", "bert", {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}),
        ("CLIPTokenizer", "clip", {}),
    ],
    ids=str,
)
def test_a_saved_tokenizer_is_read_as_auto_tokenizer_reads_it(peer, name, model_type, settings):
    peer("peer_tokenizers.save", "saved", name, model_type, SENTENCES)
    for change in (lambda: None, lambda: edit("saved/tokenizer_config.json", **settings), lambda: stale("saved")):
        change()
        ours, theirs = assert_same(peer, PortableTokenizer(read_folder(Path("saved"))), "saved", model_type == "bert")
        assert ours == theirs or model_type == "clip"  # Its class mends the ends of words after decoding.


@pytest.mark.results
@pytest.mark.parametrize(
    "name",
    [
        *("sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
        *("intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"),
        *("google-bert/bert-base-cased", "google-bert/bert-base-multilingual-cased", "dslim/bert-base-NER"),
        *("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "facebook/bart-large-cnn", "openai-community/gpt2"),
        *("google-t5/t5-small", "google/flan-t5-small", "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_a_real_tokenizer_is_read_as_auto_tokenizer_reads_it(peer, name):
    folder = hub.fetch(name, None)
    has_types = json.loads((folder / "config.json").read_text())["model_type"] == "bert"
    ours, theirs = assert_same(peer, PortableTokenizer(read_folder(folder)), folder, has_types, "whisper" not in name)
    assert ours == theirs


def test_every_model_type_has_the_class_that_transformers_gives_it(peer):
    types = [name for name, kind in registry.options("hf_model").items() if registry.is_builtin(kind)]
    theirs = peer("peer_tokenizers.usual_classes", types)
    generic = dict.fromkeys(("TokenizersBackend", "MistralCommonBackend"), GENERIC)
    assert {name: generic.get(kind, kind) for name, kind in theirs.items() if kind} == OF_MODEL_TYPE


def test_added_tokens_follow_tokenizer_config(peer):
    peer("peer_tokenizers.save", "saved", "GPT2Tokenizer", "gpt2", SENTENCES)
    size = tokenizers.Tokenizer.from_file("saved/tokenizer.json").get_vocab_size()
    added = {
        0: {"content": "<|endoftext|>", "special": True, "lstrip": True},
        size: {"content": "don't", "rstrip": True},
    }
    edit("saved/tokenizer_config.json", added_tokens_decoder=added)
    ours = PortableTokenizer(read_folder(Path("saved")))
    assert ours.encode("don't ").tolist() == [size]
    assert_same(peer, ours, "saved")


def test_a_unigram_piece_does_not_let_text_spell_a_special_token(peer):
    peer("peer_tokenizers.save", "saved", "T5Tokenizer", "t5", [*SENTENCES, "< / > _ 0 x"])
    ours, text = PortableTokenizer(read_folder(Path("saved"))), "the </s> a<pad> <extra_id_0>"
    assert not ours.is_special(ours.encode(text)).any()
    assert ours.is_special(ours.encode_marked(text)).sum() == 3


def test_an_unknown_class_is_refused_by_name_unless_only_the_tokenizer_is_taken():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.save("tokenizer.json")
    Path("tokenizer_config.json").write_text('{"tokenizer_class": "HerbertTokenizerFast"}')
    with pytest.raises(UserError, match="tokenizer_class is HerbertTokenizer"):
        PortableTokenizer(read_folder(Path()))
    assert PortableTokenizer(FromFile(".").ready()).encode("b a").tolist() == [1, 0]


@pytest.mark.parametrize(
    ("model_type", "legacy"), [("llama", True), ("llama", False), ("mistral", True), ("mistral", False)]
)
def test_only_a_legacy_sentencepiece_model_puts_a_space_after_special_tokens(model_type, legacy):
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES), model_prefix="tokenizer", model_type="bpe", vocab_size=320, **plain
    )
    Path("config.json").write_text(json.dumps({"model_type": model_type}))
    Path("tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", "legacy": legacy}))
    ours, theirs = PortableTokenizer(read_folder(Path())), sentencepiece.SentencePieceProcessor("tokenizer.model")
    assert ours.encode("the dog ").tolist() == theirs.encode("the dog ")
    pieces = theirs.id_to_piece(ours.encode_marked("the</s>dog").tolist())
    assert "".join(pieces) == f"▁the</s>{'▁' * legacy}dog"


def test_a_named_class_that_does_not_fit_its_file_is_refused():
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a")).save("tokenizer.json")
    Path("tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(UserError, match="as a GPT2Tokenizer, which does not fit the WordLevel"):
        PortableTokenizer(read_folder(Path()))
    edit("tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert PortableTokenizer(read_folder(Path())).encode("b").tolist() == [1]


def test_add_bos_token_counts_only_without_a_tokenizer_json(peer):
    peer("peer_tokenizers.save", "saved", "GPT2Tokenizer", "gpt2", SENTENCES)
    tokenizers.Tokenizer.from_file("saved/tokenizer.json").model.save("saved")
    edit("saved/tokenizer_config.json", add_bos_token=True)
    for opening in (0, 1):
        assert_same(peer, ours := PortableTokenizer(read_folder(Path("saved"))), "saved")
        assert len(ours.template(False).before) == opening
        Path("saved/tokenizer.json").unlink(missing_ok=True)


def test_fix_mistral_regex_counts_where_transformers_applies_it(peer):
    peer("peer_tokenizers.save", "saved", "Qwen2Tokenizer", "mistral", [*SENTENCES, *["don't"] * 500])
    model = json.loads(Path("saved/tokenizer.json").read_text())["model"]
    spare = {f"spare{id_}": id_ for id_ in range(len(model["vocab"]), 100_001)}
    edit("saved/tokenizer.json", model=model | {"vocab": model["vocab"] | spare})
    edit("saved/tokenizer_config.json", fix_mistral_regex=True)
    counts = []
    for version in ("5.0.0", "4.57.1"):
        edit("saved/config.json", transformers_version=version)
        assert_same(peer, ours := PortableTokenizer(read_folder(Path("saved"))), "saved")
        counts.append(len(ours.portable().pre_tokenizer.pre_tokenize_str("theDog")))
    assert counts == [1, 2]


def test_a_language_model_gets_no_separator_that_auto_tokenizer_does_not_give(peer):
    peer("peer_tokenizers.save", "saved", "GPT2Tokenizer", "gpt2", SENTENCES)
    edit("saved/config.json", n_layer=1, n_embd=8, n_head=2)
    base = open_model("saved")
    model = as_loaded(base, model_config(base.fields, base.head), {}, one_device())
    single, pair = peer("peer_tokenizers.read", "saved", ["the cat"], [" sees"])["ids"]
    assert model.features("the cat")["inputs"][0].tolist() == single
    assert model.features("the cat", " sees")["inputs"][0].tolist() == pair
    of_run = dataclasses.replace(model, usage=Usage())  # Each document of its training began with one.
    assert of_run.features("the cat")["inputs"][0].tolist() == [model.text.eos, *single]
