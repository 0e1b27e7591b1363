import json
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import prose, typed

from jaxformer import UserError
from jaxformer.tokenization import load_tokenizer
from jaxformer.tokenization.files import FromFile, settings_of
from jaxformer.tokenization.portable import exported


def train(kind, vocab_size=None):
    config = typed({"tokenizer.kind": kind, "tokenizer.vocab_size": vocab_size}).tokenizer
    return config.kind, config.kind.train(config, lambda limit: iter(["\n".join(prose(500))]))


@cache
def tokenizer(kind, vocab_size=None):
    option, model = train(kind, vocab_size)
    return option.load(model)


@pytest.mark.parametrize("kind", ["byte", "bpe", "unigram", "byte_bpe"])
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from(" \n\t")))
def test_any_text_comes_back_unchanged(kind, text):
    ids = tokenizer(kind, 320).encode(text + "</s>")
    assert tokenizer(kind, 320).decode(ids) == text + "</s>"
    assert tokenizer(kind, 320).eos not in ids


@pytest.mark.parametrize("kind", ["bpe", "unigram", "byte_bpe"])
def test_learnt_pieces_have_the_size_asked_for_shorten_text_and_repeat(kind):
    assert tokenizer(kind, 320).vocab_size == 320
    assert len(tokenizer(kind, 320).encode("the cat follows the dog")) < 18
    assert train(kind, 320)[1] == train(kind, 320)[1]


def test_unknown_characters_are_counted_in_bytes():
    assert tokenizer("char").decode(tokenizer("char").encode("a 東")) == "a \N{REPLACEMENT CHARACTER}"
    assert tokenizer("char").lost_bytes("a 東é") == 5
    assert tokenizer("char", 10).vocab_size == 10


@pytest.mark.parametrize(
    ("kind", "size"), [("bpe", 50_000), ("unigram", 50_000), ("bpe", 100), ("byte", 100), ("wordpiece", 9)]
)
def test_an_impossible_size_is_explained(kind, size):
    with pytest.raises(UserError, match=rf"vocab_size.*{size}"):
        train(kind, size)


@pytest.mark.parametrize("kind", ["word", "wordpiece"])
def test_words_are_learnt_the_same_way_each_time_and_a_spelt_token_stays_text(kind):
    assert train(kind, 100)[1] == train(kind, 100)[1]
    words = tokenizer(kind, 100)
    assert words.show(words.frame(words.encode("the cat"), words.encode("東"))[0]) == "[CLS]the cat[SEP][UNK][SEP]"
    assert words.eos not in words.encode("a [SEP] dog")


@pytest.mark.parametrize("kind", ["byte", "char", "bpe", "unigram", "byte_bpe", "wordpiece", "word"])
@given(text=st.text("the cadog.é東🙂\n"))
def test_offsets_cover_the_text_and_the_exported_tokenizer_gives_the_same_ids(kind, text):
    own = tokenizer(kind, 320)
    spans = own.offsets(text).tolist()
    assert len(spans) == len(own.encode(text))
    assert spans == sorted(spans)
    covered = {place for start, stop in spans for place in range(start, stop)}
    assert covered >= {place for place, character in enumerate(text) if not character.isspace()}
    if kind != "unigram":  # Two cuts of equal score may be told apart by rounding.
        assert exported(own)[0].encode(text).ids == own.frame(own.encode(text))[0].tolist()


def test_files_load_and_lose_no_text_to_their_own_truncation():
    Path("pieces.model").write_bytes(train("unigram", 320)[1])
    inner = exported(tokenizer("wordpiece", 100))[0]
    inner.enable_truncation(3)
    inner.save("tokenizer.json")
    assert json.loads(Path("tokenizer.json").read_text())["truncation"]
    for name, source in ("pieces.model", tokenizer("unigram", 320)), ("tokenizer.json", tokenizer("wordpiece", 100)):
        loaded = load_tokenizer(FromFile(name), FromFile(name).ready())
        assert (
            loaded.frame(loaded.encode(prose(1)[0]))[0].tolist() == source.frame(source.encode(prose(1)[0]))[0].tolist()
        )
    Path("pieces.model").write_text("no model")
    with pytest.raises(UserError, match=r"neither a tokenizer.json nor a SentencePiece model"):
        FromFile("pieces.model").ready()


def test_a_vocabulary_from_an_editor_gives_the_clean_files_tokenizer():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "é", "a\u2028b", "cat", "##s"]
    Path("config.json").write_text('{"model_type": "bert"}')
    Path("vocab.txt").write_text("\n".join(pieces) + "\n", "utf-8")
    clean = FromFile(".").ready()
    assert load_tokenizer(FromFile("."), clean).encode("cats").tolist() == [7, 8]
    Path("vocab.txt").write_text("\n".join(pieces), "utf-8-sig", newline="\r\n")
    assert FromFile(".").ready() == clean


def test_a_chat_template_loses_its_byte_order_mark():
    Path("chat_template.jinja").write_text("é {{ messages }}", "utf-8-sig")
    assert settings_of(Path()) == {"chat_template": "é {{ messages }}"}
    Path("chat_template.jinja").write_text("é {{ messages }}", "cp1252")
    with pytest.raises(UserError, match=r"chat_template\.jinja is not valid UTF-8"):
        settings_of(Path())
