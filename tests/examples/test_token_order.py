import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from stepping import copy, start, step
from support import ROOT

from jaxformer.objectives.model import Model


def test_packed_rows_give_the_ranking_loss_of_each_document_alone(tiny):
    fields = {"imports": [str(ROOT / "examples/token_order.py")], "objective.name": "token_order"}
    setup, state = start(tiny | fields | {"model.init": "fan_in", "data.mask_documents": True})
    params, rows = copy(state.params), setup.batches.at(0)
    readout, model = params.pop("extra_head")["kernel"], setup.compiled.static.model
    hidden_of = jax.jit(lambda tokens: Model.of(model, params).read({"inputs": tokens[None]}).hidden[0])
    texts = [row[ids == id_] for row, ids in zip(rows.tokens, rows.documents, strict=True) for id_ in set(ids) - {0}]
    assert len(texts) > len(rows.tokens)
    nats = []
    for text in texts:
        hidden = np.asarray(hidden_of(np.pad(text, (0, 17 - len(text)))[:16]), np.float64)
        for place in range(len(text) - 1):
            ranks = np.full(readout.shape[1], -np.inf)
            for distance, token in reversed(list(enumerate(text[place + 1 : place + 9]))):
                ranks[token] = 8 - distance
            nats.append(-softmax(ranks) @ log_softmax(hidden[place] @ readout))
    assert step(setup, state)[1]["train/order_loss"] == pytest.approx(np.mean(nats), rel=1e-5)


@pytest.mark.slow
def test_a_copy_of_the_example_before_it_still_trains(tiny):
    fields = {"imports": [str(ROOT / "tests/examples/former_multi_token.py")], "objective.name": "multi_token"}
    setup, state = start(tiny | fields | {"objective.multi_token.weight": 0.5})
    metrics = step(setup, state)[1]
    assert metrics["train/token_3_loss"] == pytest.approx(0.5 * np.log(257), rel=0.05)
