"""What the meter counts for rows of many lengths, against closed forms."""

import jax
import pytest

from jaxformer.inference import flops
from jaxformer.models.family import Lengths
from jaxformer.models.fields import model_config
from jaxformer.models.params import param_infos
from jaxformer.models.weights import nested

WIDTH, VOCAB = 16, 50
FIELDS = {"model.width": WIDTH, "model.num_heads": 2, "model.num_layers": 2, "model.vocab_size": VOCAB}


def counted(fields, rows):
    config = model_config(FIELDS | {"model.max_positions": 200} | fields, "vocabulary")
    params = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in param_infos(config).items()}
    return flops.forward_flops(config, nested(params), rows)


def test_a_few_traces_give_every_length_of_a_windowed_decoder(monkeypatch):
    def closed_form(length):
        pairs = sum(min(place + 1, 64) for place in range(length))
        return 2 * (2 * (12 * WIDTH**2 * length + 2 * WIDTH * pairs) + WIDTH * VOCAB)

    traced, trace = [], flops.row_flops
    monkeypatch.setattr(flops, "row_flops", lambda *arguments: traced.append(1) or trace(*arguments))
    lengths = range(1, 129)
    total = counted({"model.window": 64}, {Lengths(length, predicted=1): 3 for length in lengths})
    assert total == 3 * sum(map(closed_form, lengths))
    assert counted({"model.window": 64}, {Lengths(77, predicted=1): 1}) == closed_form(77)
    assert len(traced) == 5


def test_an_encoder_decoder_counts_both_lengths():
    def closed_form(target, source):
        encoder = 12 * WIDTH**2 * source + 2 * WIDTH * source**2
        decoder = 12 * WIDTH**2 * target + WIDTH * target * (target + 1)
        cross = 2 * WIDTH**2 * (target + source) + 2 * WIDTH * target * source
        return 2 * (2 * (encoder + decoder + cross) + target * WIDTH * VOCAB)

    rows = {Lengths(3, 50): 1, Lengths(41, 7): 2}
    expected = closed_form(3, 50) + 2 * closed_form(41, 7)
    assert counted({"model.family": "encoder_decoder"}, rows) == pytest.approx(expected, rel=1e-9)
