"""The rules that keep tokens out of an output, and a model's own settings for them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxformer.core.errors import UserError
from jaxformer.inference import search
from jaxformer.inference.config import DecodeConfig

VOCAB, STEPS = 40, 12


@pytest.mark.parametrize("size", [1, 2, 3])
def test_greedy_decoding_takes_the_likeliest_token_that_repeats_no_ngram(size):
    rng = np.random.default_rng(size)
    prompts, lengths = rng.integers(3, size=(3, 6)), [6, 3, 1]
    logits = (rng.normal(size=(STEPS, 3, VOCAB)) - 3 * np.arange(VOCAB)).astype(np.float32)
    params = search.SearchParams(
        jnp.full(3, STEPS), jnp.zeros(VOCAB, bool), jnp.zeros((3, 2), jnp.uint32), ngram_offsets=jnp.arange(size)
    )

    def step(state, logits):
        return search.pick_step(lambda row, *_: row.argmax(), state, logits, params, None), None

    start = search.start(params, jnp.asarray(prompts), jnp.arange(6) < jnp.array(lengths)[:, None], 1, STEPS)
    outputs = jax.lax.scan(step, start, logits)[0].output
    for index, length in enumerate(lengths):
        row = prompts[index, :length].tolist()
        for ranking in np.argsort(-logits[:, index]).tolist():
            seen = {tuple(row[at : at + size]) for at in range(len(row) - size + 1)}
            row.append(next(token for token in ranking if (*row, token)[-size:] not in seen))
        assert outputs[index].tolist() == row[length:]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (4, 3)),
        ({"beams": 1}, (1, 3)),
        ({"no_repeat_ngram_size": 0}, (4, 0)),
        ({"top_p": 0.9}, (1, 3)),
        ({"temperature": 0.0}, (1, 3)),
        ({"regex": "a"}, (1, 0)),
    ],
)
def test_a_models_own_settings_give_way_to_the_users(given, expected):
    of_model = {"beams": 4, "no_repeat_ngram_size": 3}
    filled = DecodeConfig(**given).filled_from(of_model, [f"decode.{name}" for name in given])
    filled.check()
    assert (filled.beams, filled.no_repeat_ngram_size) == expected


def test_a_rule_beside_a_constraint_is_refused():
    with pytest.raises(UserError, match=r"decode\.min_new_tokens could leave no token"):
        DecodeConfig(regex="a", min_new_tokens=2).check()
