import pytest
from support import typed

from jaxformer.core.errors import UserError

STRETCHED = {"model.rotary.base": 1e6, "model.rotary.scaling": "linear", "model.rotary.factor": 8.0}


def test_the_local_base_follows_the_window_whatever_gives_a_layer_one():
    windows = {"model.window": 4, "model.full_attention_every": 2, "model.layer_overrides": {"3": {"window": 9}}}
    layers = typed(STRETCHED | windows | {"model.num_layers": 4, "model.local_rotary_base": 50.0}).model.layers
    local, stretched = (typed(fields).model.position for fields in ({"model.rotary.base": 50.0}, STRETCHED))
    assert [layer.position for layer in layers] == [local, stretched, local, local]


@pytest.mark.parametrize(
    ("fields", "message"), [({}, "needs model.window"), ({"model.window": 4, "model.position": "alibi"}, "alibi")]
)
def test_a_local_base_that_would_do_nothing_is_refused(fields, message):
    with pytest.raises(UserError, match=f"local_rotary_base.*{message}"):
        typed(fields | {"model.local_rotary_base": 50.0})
