"""Texts that share a row come out as they do alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import loaded

from jaxformer.data.rows import share_rows
from jaxformer.inference.heads import head_outputs


@given(st.lists(st.integers(0, 40)))
def test_each_item_gets_one_row_and_no_shared_row_overflows(sizes):
    rows = list(share_rows(sizes, lambda size: 32))
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    assert all(len(row) == 1 or sum(sizes[index] for index in row) <= 32 for row in rows)


@pytest.mark.parametrize(
    ("head", "fields"),
    [
        ("sequence", {"model.family": "encoder", "model.position": "learned", "model.token_types": 2}),
        pytest.param("sequence", {"model.family": "decoder"}, marks=pytest.mark.slow),
        pytest.param("embedding", {"model.family": "lstm", "model.embedding_pooling": "max"}, marks=pytest.mark.slow),
        pytest.param("token", {"model.family": "encoder", "model.prompt_tokens": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_text_does_not_notice_its_neighbours(head, fields):
    model, texts = loaded(fields, head=head), ["a", "the old cat sees a dog", "birds", "a red river and then"]
    features = model.features(texts, texts[::-1])
    examples = [
        {name: features[name][row][features["padding_mask"][row]] for name in ("inputs", "types")} for row in range(4)
    ]
    for shared, alone in zip(head_outputs(model, examples, 2), model.run(features), strict=True):
        np.testing.assert_allclose(shared, alone[: len(shared)], atol=2e-5)
