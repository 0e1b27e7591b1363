import json
import os
from pathlib import Path

import pytest
from support import prose, sides, typed

from jaxformer import UserError
from jaxformer.data import files, ingest, text, tokens
from jaxformer.training.corpus import prepare


def write(name, lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(lines))
    return name


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(tokens, "SHARD_BYTES", 1024)
    monkeypatch.setattr(tokens, "WINDOW_BYTES", 256)
    monkeypatch.setattr(text, "_SEARCH_BYTES", 16)
    monkeypatch.setenv("JAXFORMER_CACHE", "cache")


@pytest.mark.usefixtures("small_shards")
def test_every_document_is_on_exactly_one_side_with_all_its_copies():
    lines = [*prose(400), "東京" * 700, "long " * 600]
    fields = {
        "data.train": [write("a.txt", lines + lines[:99]), write("b.txt", lines[50:150])],
        "data.text_unit": "line",
    }
    train, held_out = sides(fields)
    assert sorted(train + held_out) == sorted(lines + lines[:99] + lines[50:150])
    assert not set(train) & set(held_out)
    assert len("".join(held_out).encode()) / len("".join(train + held_out).encode()) == pytest.approx(0.1, abs=0.01)
    assert sides(fields | {"seed": 5})[1] == held_out
    assert len(set(sides(fields | {"data.split_seed": 5})[1]) & set(held_out)) < len(held_out) / 2


@pytest.mark.usefixtures("small_shards")
def test_one_document_is_cut_once_at_its_tail():
    content = "é" * 500 + "\n".join(prose(200))
    (train,), (held_out,) = sides({"data.train": write("a.txt", [content])})
    assert train + held_out == content
    assert len(train.encode()) == int(0.9 * len(content.encode()))


def test_a_few_documents_still_leave_both_sides_something():
    for index, size in enumerate((900, 500, 700)):
        write(f"texts/{index}.md", [str(index) * size])
    write("texts/.hidden", ["skipped"])
    assert (
        sides({"data.train": "texts"}) == sides({"data.train": "texts/*.md"}) == (["0" * 900, "2" * 700], ["1" * 500])
    )


@pytest.mark.parametrize(
    ("sizes", "held_out", "warned"),
    [((9000, 11), 11, True), ((900, 901), 900, True), ((11, 150, *range(200, 208)), 161, False)],
)
def test_a_held_out_share_that_is_far_off_is_warned_of(sizes, held_out, warned):
    for size in sizes:
        write(f"texts/{size}.txt", ["x" * size])
    ready = prepare(typed({"data.train": "texts"}))
    assert ready.counts["eval"]["bytes"] == pytest.approx(held_out, rel=0.35)
    assert ["far from data.holdout" in warning for warning in ready.warnings] == [True] * warned


def test_the_tokenizer_never_sees_held_out_text():
    ready = prepare(typed({"data.train": write("a.txt", ["ab" * 450 + "z" * 100]), "tokenizer.kind": "char"}))
    assert ready.tokenizer.characters == "ab"
    assert ready.held_out["eval"].stream.lost_bytes == 100


def test_overlap_with_named_evaluation_data_is_counted(caplog):
    fields = {"data.train": write("a.txt", prose(50)), "data.eval": write("b.txt", [*prose(3), "new"])}
    assert prepare(typed(fields | {"data.text_unit": "line"})).counts["eval"]["also_in_train"] == 3
    assert "3 of the 4 documents" in caplog.text


def test_the_same_records_hash_the_same_in_any_format():
    write("a.jsonl", [json.dumps({"text": line}) for line in ["", *prose(30)]])
    write("a.csv", ["text", *prose(30)])
    first, second = (prepare(typed({"data.train": name})) for name in ("a.jsonl", "a.csv"))
    assert first.hashes == second.hashes
    assert (first.counts["empty_records"], second.counts["empty_records"]) == (1, 0)


def test_a_second_start_reads_nothing_yet_notices_a_disguised_edit(monkeypatch):
    config = typed({"data.train": write("a.txt", prose(50))})
    first = prepare(config)
    with monkeypatch.context() as patch:
        for module, name in ((files, "hash_of"), (ingest, "write_text"), (tokens, "write_tokens")):
            patch.setattr(module, name, lambda *_: pytest.fail("it was read again"))
        assert prepare(config).hashes == first.hashes
    before = os.stat("a.txt")
    with open("a.txt", "r+") as file:
        file.write("X")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepare(config).hashes["data"] != first.hashes["data"]
    assert sides({"data.train": "a.txt"})[0][0].startswith("X")


@pytest.mark.usefixtures("small_shards")
def test_an_interrupted_or_damaged_cache_rebuilds_only_what_it_lacks(monkeypatch):
    fields, starts, real = {"data.train": write("a.txt", ["word " * 1000])}, [], tokens.write_tokens

    def interrupted_once(shard, windows, *rest):
        starts.append(windows.start // 1024)
        if len(starts) == 3:
            raise KeyboardInterrupt
        return real(shard, windows, *rest)

    monkeypatch.setattr(tokens, "write_tokens", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        prepare(typed(fields))
    os.truncate(prepare(typed(fields)).train[0].stream.shards[1] / tokens.TOKENS, 10)
    assert "".join(side[0] for side in sides(fields)) == "word " * 1000
    assert starts == [0, 1, 2, 2, 3, 4, 1]


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        ("text", {"data.train": "absent.txt"}, "'absent.txt' does not exist"),
        ("text", {"data.train": "*.none"}, "matches no file"),
        ("text", {"data.train": []}, "data.train is empty"),
        ("text", {"data.train": "ftp://server/a.txt"}, "is a URL, but neither"),
        (" \n", {}, "a.txt is empty"),
        ("x", {}, "too few to hold any out"),
        ("some text", {"model.vocab_size": 32}, "257 ids.*vocab_size=32"),
        ("1 2 32 4 " * 9, {"tokenizer.kind": "ids", "tokenizer.vocab_size": 32}, "id 32, outside the vocabulary of 32"),
        ("1 2 -1 4 " * 9, {"tokenizer.kind": "ids", "tokenizer.vocab_size": 32}, "id -1"),
        ("1 2.5 3 4 " * 9, {"tokenizer.kind": "ids", "tokenizer.vocab_size": 32}, "whole numbers.*2.5"),
    ],
)
def test_bad_data_is_explained(content, fields, message):
    with pytest.raises(UserError, match=message):
        prepare(typed({"data.train": write("a.txt", [content])} | fields))


def test_ids_beyond_16_bits_survive():
    write("a.jsonl", [json.dumps({"text": [70_000 + index, 1, 2]}) for index in range(20)])
    train, held_out = sides({"data.train": "a.jsonl", "tokenizer.kind": "ids", "tokenizer.vocab_size": 80_000})
    assert sorted(train + held_out) == [f"{70_000 + index} 1 2" for index in range(20)]


def test_tfds_sources():
    from jaxformer.data.sources import _import_tfds

    tfds = _import_tfds()

    class Little(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _manager):
            return {"train": self._generate_examples(prose(20)), "validation": self._generate_examples(["é held out"])}

        def _generate_examples(self, texts):
            return enumerate({"text": text} for text in texts)

    Little(data_dir="tfds", file_format="array_record").download_and_prepare()
    fields = {"data.train": "tfds:little", "data.eval": "tfds:little:validation", "data.tfds_dir": "tfds"}
    assert sides(fields) == (prose(20), ["é held out"])
    assert sides(fields | {"data.train": "tfds:little:1.0.0:train[:5]"})[0] == prose(5)
    with pytest.raises(UserError, match="no split test"):
        sides(fields | {"data.eval": "tfds:little:test"})
    with pytest.raises(UserError, match="tfds build absent"):
        sides(fields | {"data.train": "tfds:absent"})
