import itertools
import os
import resource
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import all_rows, prose, typed

from jaxformer import UserError
from jaxformer.data import stream, tokens
from jaxformer.data.batches import TrainingBatches
from jaxformer.data.rows import Rows, whole_document_spans
from jaxformer.data.split import Split
from jaxformer.data.text import hash_of
from jaxformer.objectives.causal_lm import CausalLm
from jaxformer.tokenization.simple import ByteTokenizer
from jaxformer.training.corpus import prepare


def sources(files, **fields):
    for name, lines in (files | {"eval.txt": ["held out"]}).items():
        Path(name).write_text("\n".join(lines))
    data = {"train": list(files), "eval": "eval.txt", "text_unit": "line", "seq_len": 16} | fields
    return prepare(typed({"data": data, "cache_dir": "cache"})).train


@pytest.mark.parametrize("packing", ["concat", "whole", "none"])
def test_every_token_is_a_target_once_and_never_across_documents(packing, monkeypatch):
    monkeypatch.setattr(tokens, "SHARD_BYTES", 128)
    monkeypatch.setattr(tokens, "WINDOW_BYTES", 64)
    lines = [*prose(40), "a", "b", "c"]
    rows = all_rows(sources({"a.txt": lines}, packing=packing)[0])
    features = CausalLm().features(rows, None)
    counted = features["weights"] > 0
    pairs = list(zip(features["inputs"][counted], features["targets"][counted], strict=True))
    assert pairs == [pair for line in lines for pair in itertools.pairwise([256, *line.encode(), 256])]
    assert rows.isolated == (packing != "none") == (rows.documents.max() > 1)
    for documents, positions in zip(rows.documents, rows.positions, strict=True):
        for document in set(documents) - {0}:
            assert positions[documents == document].tolist() == list(range((documents == document).sum()))


@pytest.mark.parametrize("seed", range(6))
def test_any_span_of_either_side_holds_the_tokens_of_its_documents(seed, monkeypatch):
    """The cut of a lone document falls within a window, or at its edge."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(tokens, "SHARD_BYTES", 300)
    monkeypatch.setattr(tokens, "WINDOW_BYTES", 100)
    monkeypatch.setattr(stream, "BLOCK", 1 + seed)
    lines, lone = [f"{line} " * rng.integers(1, 9) for line in prose(40, seed)], "é23456789" * 100
    lone = lone.replace("é", " 1") if seed % 2 else lone
    Path("a.txt").write_text("\n".join(lines))
    Path("b.txt").write_text(f"{lone}\n{lone}")
    data = {"train": ["a.txt", "b.txt"], "text_unit": "line", "holdout": (0.3, 0.333)[seed % 3 == 0]}
    corpus = prepare(typed({"data": data | {"split_seed": seed}, "cache_dir": "cache"}))
    ((_, cut),) = corpus.split.cuts
    held = [line.encode() for line in lines if corpus.split.holds(hash_of(line))]
    kept = [line.encode() for line in lines if line.encode() not in held]
    expected = kept, [lone.encode()[:cut]] * 2, held + [lone.encode()[cut:]] * 2
    for packed, texts in zip([*corpus.train, corpus.held_out["eval"]], expected, strict=True):
        ids = [id_ for text in texts for id_ in (256, *text, 256)]
        opens = [place == 0 for text in texts for place in range(len(text) + 2)]
        assert packed.counts | {"rows": 0} == {
            "documents": len(texts),
            "bytes": sum(map(len, texts)),
            "tokens": len(ids),
            "rows": 0,
        }
        spans = np.array([(0, len(ids)), *(np.sort(rng.choice(len(ids) + 1, 2, replace=False)) for _ in range(50))])
        for (start, stop), *rows in zip(spans, *packed.stream.read(spans, len(ids)), strict=True):
            for row, whole in zip(rows, (ids, opens), strict=True):
                assert row.tolist() == whole[start:stop] + [0] * (len(ids) - stop + start)


def test_a_batch_from_more_shards_than_a_process_may_open_leaves_none_open(monkeypatch):
    monkeypatch.setattr(tokens, "SHARD_BYTES", 32)
    monkeypatch.setattr(tokens, "WINDOW_BYTES", 32)
    (packed,) = sources({"a.txt": prose(40)})
    assert len(packed.stream.shards) > 30
    expected, limits = all_rows(packed), resource.getrlimit(resource.RLIMIT_NOFILE)
    free = [os.open(os.devnull, os.O_RDONLY) for _ in range(4)]
    for descriptor in free:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(free) + 1, limits[1]))
    try:
        found = [all_rows(packed) for _ in range(5)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_equal(found[-1], expected)
    os.truncate(packed.stream.shards[3] / tokens.TOKENS, 2)
    with pytest.raises(UserError, match="cut short while in use"):
        all_rows(packed)


@given(lengths=st.lists(st.integers(1, 30), min_size=1), size=st.integers(2, 12))
def test_whole_packing_cuts_only_documents_longer_than_a_row(lengths, size):
    ends = list(itertools.accumulate(lengths))
    spans = list(whole_document_spans(ends, size, size - 1, True))
    assert all(0 < stop - start <= size for start, stop in spans)
    assert {place for span in spans for place in range(*span)} == set(range(ends[-1]))
    for end, length in zip(ends, lengths, strict=True):
        assert length > size or any(start <= end - length and end <= stop for start, stop in spans)


def test_an_end_token_that_doubles_as_padding_is_still_learnt():
    rows = Rows(np.array([[1, 5, 6, 2, 2, 2]]), np.array([[1, 1, 1, 1, 0, 0]]), None, False)
    features = CausalLm().features(rows, None)
    assert features["targets"][features["weights"] > 0].tolist() == [5, 6, 2]


def test_each_epoch_is_a_new_permutation_and_a_batch_depends_only_on_seed_and_place():
    packed = sources({"a.txt": "abcdefghijklmnopq"}, packing="none")

    def order(seed, first, count):
        return bytes(TrainingBatches(packed, (), seed, count).at(first).tokens[:, 1].tolist())

    epochs = [order(seed, 17 * epoch, 17) for seed in (0, 1) for epoch in range(3)]
    assert all(bytes(sorted(epoch)) == b"abcdefghijklmnopq" for epoch in epochs)
    assert len(set(epochs)) == 6
    assert order(0, 12, 10) == epochs[0][12:] + epochs[1][:5]


def test_a_mixture_follows_its_weights_beyond_the_end_of_a_small_source():
    packed = sources({"a.txt": "ab", "b.txt": "XYZ" * 50, "c.txt": "0"}, packing="none")
    seen = Counter(map(chr, TrainingBatches(packed, (3, 1, 0), 0, 400).at(0).tokens[:, 1]))
    assert (seen["a"], seen["b"], seen["X"] + seen["Y"] + seen["Z"]) == (150, 150, 100)


def test_offsets_beyond_32_bits(tmp_path):
    with open(tmp_path / tokens.TOKENS, "wb") as file:  # Sparse, so it takes no space.
        file.seek(2 * 2**32)
        file.write(np.arange(1, 9, dtype="<u2").tobytes())
    pieces = [(0, 0, 2**31, 1, 0), (0, 1, 2**31 + 3, 1, 0), (0, 0, 5, 1, 0)]
    np.array(pieces, tokens.PIECE).tofile(tmp_path / tokens.PIECES)
    (index := tmp_path / "index").mkdir()
    facts = stream.write_index([stream.TokenShard(tmp_path, "big", None, 0)], Split(), False, ByteTokenizer(), index)
    ids, opens = stream.TokenStream(index, [tmp_path], facts).read(np.array([[2**32 + 1, 2**32 + 6]]), 6)
    assert (ids.tolist(), np.flatnonzero(opens).tolist()) == ([[2, 3, 4, 5, 6, 0]], [2])
