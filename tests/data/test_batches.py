import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import all_rows, prose, typed

from jaxformer.data import tokens
from jaxformer.data.batches import TrainingBatches
from jaxformer.data.corpus import prepare
from jaxformer.data.rows import Rows, whole_document_spans
from jaxformer.objectives.causal_lm import CausalLm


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
    with open(tmp_path / "big.tokens", "wb") as file:  # Sparse, so it takes no space.
        file.seek(2 * 2**32)
        file.write(np.arange(1, 9, dtype="<u2").tobytes())
    np.array([0, 2**32 + 3], "<i8").tofile(tmp_path / "big.starts")
    stream = tokens.Stream([tokens.TokenShard(tmp_path / "big", "<u2", 2**32 + 8, 2, 0, 0)])
    ids, starts = stream.read(2**32 + 1, 2**32 + 6, tokens.Maps())
    assert (ids.tolist(), starts.tolist()) == ([2, 3, 4, 5, 6], [2])
