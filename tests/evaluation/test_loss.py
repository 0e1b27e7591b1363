import math
from pathlib import Path

import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from reference_decoder import reference_logits
from scipy.special import log_softmax
from support import saved, typed

import jaxformer
from jaxformer.evaluation.loss import total
from jaxformer.layers.scores import Term


def test_batches_count_by_their_tokens():
    assert total([{"loss": Term(4.0, 1.0)}, {"loss": Term(9.0, 9.0)}]) == {"loss": [13.0, 10.0]}


def test_held_out_metrics_match_a_float64_reference_and_leave_out_auxiliary_terms(tiny):
    lines = ["the cat", "é", "a red bird sees"] * 3 + ["dog"]
    Path("eval.txt").write_text("\n".join(lines))
    Path("test.txt").write_text(lines[0])
    fields = tiny | {"data.eval": "eval.txt", "data.test": "test.txt", "data.packing": "whole", "model.dropout": 0.5}
    fields |= {"objective.causal_lm.z_loss": 0.1, "train.batch_size": 4}
    metrics = jaxformer.train(fields, "run")["metrics"]

    params = unflatten_dict(saved("run", 6), sep=".")["params"]
    nats = []
    for line in lines:
        ids = np.array([256, *line.encode(), 256])
        nats.append(
            -log_softmax(reference_logits(typed(fields).model, params, ids[:-1]), 1)[range(len(ids) - 1), ids[1:]]
        )
    each = np.concatenate(nats)
    assert metrics["eval/tokens"] == len(each)
    assert metrics["eval/loss"] == pytest.approx(each.mean(), abs=1e-5)
    assert metrics["eval/perplexity"] == pytest.approx(math.exp(each.mean()), rel=1e-5)
    assert metrics["eval/bits_per_byte"] == pytest.approx(
        each.sum() / math.log(2) / len("".join(lines).encode()), rel=1e-5
    )
    assert metrics["test/loss"] == pytest.approx(nats[0].mean(), abs=1e-5)
    assert metrics["train/z_loss"] > 1
