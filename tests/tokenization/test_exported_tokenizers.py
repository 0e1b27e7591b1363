"""An export gives our ids and text in transformers, and a stored run keeps the ids that it was trained with."""

import json
from pathlib import Path

import pytest
from awkward_texts import SENTENCES, assert_same, edit
from support import prose, tiny_fields, typed
from tasks import write

import jaxformer
from jaxformer import UserError
from jaxformer.checkpoints.migration import FORMER_DEFAULTS
from jaxformer.tokenization.classes import OF_MODEL_TYPE
from jaxformer.tokenization.files import FromFile, read_folder
from jaxformer.tokenization.portable import PortableTokenizer, exported
from jaxformer.tokenization.rebuilding import check_export
from jaxformer.training.inputs import corpus_of
from jaxformer.training.resolve import resolve

TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 340}


@pytest.mark.parametrize("kind", ["byte", "char", "bpe", "unigram", "byte_bpe", "wordpiece", "word"])
def test_each_kind_goes_out_under_each_model_type_or_is_refused(peer, kind):
    config = typed({"tokenizer.kind": kind, "tokenizer.vocab_size": 320}).tokenizer
    ours = config.kind.load(config.kind.train(config, lambda limit: iter(["\n".join(prose(500))])))
    inner, settings = exported(ours)
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    inner.save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="as a Qwen2Tokenizer"):
        check_export(inner, settings, {"model_type": "qwen2"})
    for model_type in sorted({*OF_MODEL_TYPE, "llama", "smollm3", "idefics3"} - {"qwen2"}):
        check_export(inner, settings, {"model_type": model_type})
        Path("config.json").write_text(json.dumps({"model_type": model_type}))
        text, theirs = assert_same(peer, ours, ".")
        assert text == theirs if kind != "char" else [x.replace("\ufffd", "<unk>") for x in text] == theirs


def test_a_qwen2_goes_out_only_with_a_tokenizer_of_its_class(peer):
    peer("peer_tokenizers.save", "theirs", "Qwen2Tokenizer", "qwen2", SENTENCES, add_prefix_space=True)
    peer("make", "theirs", "Qwen2ForCausalLM", TINY | {"num_key_value_heads": 2})
    jaxformer.export("theirs", "ours")
    ours, theirs = assert_same(peer, jaxformer.load("theirs").tokenizer, "ours")
    assert ours == theirs
    Path("theirs/tokenizer_config.json").unlink()
    words = {"tokenizer.kind": "word", "tokenizer.vocab_size": 50}
    jaxformer.train_tokenizer(tiny_fields(write("texts.jsonl", ({"text": x} for x in prose(60)))) | words, "words")
    Path("words/tokenizer.json").replace("theirs/tokenizer.json")
    with pytest.raises(UserError, match="as a Qwen2Tokenizer"):
        jaxformer.export("theirs", "refused")
    assert not Path("refused").exists()


def test_an_older_run_keeps_its_ids_and_types_and_each_export_gives_its_own(peer):
    peer("peer_tokenizers.save", "base", "BertTokenizer", "bert", SENTENCES)
    peer("make", "base", "BertForSequenceClassification", TINY)
    edit("base/tokenizer_config.json", do_lower_case=False, model_input_names=["input_ids", "attention_mask"])
    records = write("pairs.jsonl", ({"text": x, "label": n % 2} for n, x in enumerate(prose(60))))
    fields = {path: value for path, value in tiny_fields(records).items() if not path.startswith("model.")}
    fields |= {"model.pretrained": "base", "objective.name": "classify"}
    older, newer = (corpus_of(*resolve(fields, kept_defaults=kept)) for kept in (FORMER_DEFAULTS, None))
    assert json.loads(older.tokenizer_model).keys() == {"tokenizer", "settings"}
    assert older.tokenizer_model == FromFile("base", rebuild=False).ready()
    for corpus, folds, second in (older, True, 1), (newer, False, 0):
        ours = corpus.tokenizer
        assert (ours.encode("CAT").tolist() == ours.encode("cat").tolist()) == folds
        assert ours.frame([5], [6])[1].tolist() == [0, 0, 0, second, second]
    jaxformer.export("base", "out")
    assert_same(peer, newer.tokenizer, "out", has_types=True)
    assert_same(peer, PortableTokenizer(read_folder(Path("out"))), "base", has_types=True)


def test_further_tokens_and_templates_are_kept():
    inner, settings = exported(typed({}).tokenizer.kind.load(b""))
    inner.save("tokenizer.json")
    more = {"image_token": "<i>", "extra_special_tokens": {"audio_token": "<a>"}, "chat_template": "plain"}
    Path("tokenizer_config.json").write_text(json.dumps(settings | more))
    Path("additional_chat_templates").mkdir()
    Path("additional_chat_templates/tool_use.jinja").write_text("tools")
    kept = exported(PortableTokenizer(FromFile(".").ready()))[1]
    assert (kept["image_token"], kept["audio_token"]) == ("<i>", "<a>")
    assert kept["chat_template"] == [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "tools"},
    ]
