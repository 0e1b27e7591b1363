import jax
import numpy as np
from scipy.special import expit, log_softmax
from stepping import copy, start, step
from support import ROOT

from jaxformer.objectives.model import Model


def test_packed_rows_give_the_losses_of_each_document_alone(tiny):
    fields = {"imports": [str(ROOT / "examples/multi_token.py")], "objective.name": "multi_token"}
    setup, state = start(tiny | fields | {"model.init": "fan_in", "data.mask_documents": True})
    params, rows = copy(state.params), setup.batches.at(0)
    heads, model = params.pop("extra_head"), setup.compiled.static.model
    hidden_of = jax.jit(lambda tokens: Model.of(model, params).read({"inputs": tokens[None]}).hidden[0])
    nats, boundaries = {1: [], 2: [], 3: []}, 0
    for tokens, documents in zip(rows.tokens, rows.documents, strict=True):
        boundaries += len(set(documents) - {0}) - 1
        for document in set(documents) - {0}:
            text = tokens[documents == document]
            last = np.asarray(hidden_of(np.pad(text, (0, 17 - len(text)))[:16]), np.float64)
            for distance, found in nats.items():
                hidden = last
                if distance > 1:
                    product = last @ heads[f"Linear_{distance - 2}"]["kernel"]
                    hidden = last + product * expit(product)
                chances = log_softmax(hidden @ params["embedding"].T, axis=-1)
                found += [-chances[place, target] for place, target in enumerate(text[distance:])]
    assert boundaries
    _, metrics = step(setup, state)
    ours = [metrics["train/loss"], metrics["train/token_2_loss"] / 0.3, metrics["train/token_3_loss"] / 0.3]
    np.testing.assert_allclose(ours, [np.mean(found) for found in nats.values()], rtol=1e-5)
