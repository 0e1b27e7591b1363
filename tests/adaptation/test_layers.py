"""Prompts, prefixes and quantised matrices against what they stand for."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import loaded

import jaxformer
from jaxformer import UserError
from jaxformer.kernels.quantization import LEVELS, dequantize, quantize, times_quantized
from jaxformer.models.weights import by_path, nested

slow = pytest.mark.slow
PROMPT, PREFIX = {"model.prompt_tokens": 3}, {"model.prefix_tokens": 3}


def test_the_levels_are_those_of_the_qlora_paper():
    published = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0, 0.0795803, 0.1609302]
    np.testing.assert_allclose(LEVELS, [*published, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1], atol=2e-6)


@pytest.mark.parametrize("shape", [(128, 5), (2, 48, 3), (344, 2)])
def test_each_weight_becomes_the_nearest_level_of_its_block(shape):
    matrix = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    matrix[..., 0] = 0
    packed = quantize(matrix, "nf4")
    blocks = matrix.reshape(*packed.scales.shape[:-1], -1, shape[-1]).astype(np.float64)
    options = abs(blocks).max(-2, keepdims=True)[..., None] * LEVELS
    nearest = np.take_along_axis(
        options + 0 * blocks[..., None], abs(options - blocks[..., None]).argmin(-1)[..., None], -1
    )
    np.testing.assert_allclose(dequantize(packed), nearest.reshape(shape), atol=1e-6)
    assert packed.codes.nbytes == matrix.size // 2
    error = abs(dequantize(quantize(matrix, "int8")) - matrix)
    assert (error <= abs(matrix).max(-2, keepdims=True) / 254 + 1e-7).all()


def test_a_quantised_product_has_the_gradient_of_the_unpacked_one_and_keeps_no_copy_of_it():
    x, matrix = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((3, 64), (64, 8)))
    packed = quantize(matrix, "nf4")
    ours, backward = jax.vjp(lambda x: times_quantized(jnp.matmul, x, packed), x)
    np.testing.assert_allclose(backward(ours)[0], x @ dequantize(packed) @ dequantize(packed).T, rtol=1e-4, atol=1e-4)
    assert sum(kept.nbytes for kept in jax.tree.leaves(backward)) < 0.2 * matrix.nbytes


@pytest.mark.parametrize("family", ["decoder", *(pytest.param(name, marks=slow) for name in ("encoder", "lstm"))])
def test_a_prompt_of_real_tokens_is_as_if_they_were_written(family):
    model = loaded(PROMPT | {"model.family": family, "model.position": "learned"})
    params = model.params | {"prompt": model.params["embedding"][np.array([5, 6, 7])]}
    plain = dataclasses.replace(model, config=dataclasses.replace(model.config, prompt_tokens=0), compiled={})
    text = np.array([[9, 8, 4, 3]], np.int32)
    written = plain.run({"inputs": np.c_[[[5, 6, 7]], text].astype(np.int32)})
    np.testing.assert_allclose(
        dataclasses.replace(model, params=params).run({"inputs": text}), written[:, 3:], atol=1e-5
    )


@pytest.mark.parametrize(
    "fields",
    [
        PROMPT | PREFIX | {"model.position": "learned"},
        pytest.param(PROMPT, marks=slow),
        pytest.param(PREFIX | {"model.position": "alibi", "model.window": 3, "model.num_kv_heads": 2}, marks=slow),
        pytest.param(PREFIX | {"model.position": "relative", "model.family": "encoder"}, marks=slow),
        pytest.param(PREFIX | {"model.family": "lstm"}, marks=slow),
    ],
)
def test_each_packed_document_sees_the_prompt_and_the_prefix_as_it_would_alone(fields):
    model, tokens = loaded(fields), np.arange(1, 12, dtype=np.int32)[None]
    packed = {
        "inputs": tokens,
        "segment_ids": np.int32([[1] * 4 + [2] * 7]),
        "positions": np.int32([[*range(4), *range(7)]]),
    }
    np.testing.assert_allclose(model.run(packed)[:, 4:], model.run({"inputs": tokens[:, 4:]}), atol=2e-5)


def test_a_prompt_that_later_documents_would_be_far_from_is_refused():
    ones = np.ones((1, 4), np.int32)
    with pytest.raises(UserError, match="packing=none"):
        loaded(PROMPT | {"model.position": "alibi"}).run({"inputs": ones, "segment_ids": ones})


def test_an_encoders_prefix_changes_its_output():
    model = loaded(PREFIX | {"model.family": "encoder_decoder"}, head="embedding")
    other = nested({path: x + ("prefix_values" in path) for path, x in by_path(model.params).items()})
    assert not np.allclose(model("a cat"), dataclasses.replace(model, params=other)("a cat"), atol=1e-3)


@slow
@pytest.mark.parametrize(
    "fields",
    [
        {"model.position": "learned", "model.adapter_size": 4},
        {"model.position": "alibi", "model.window": 4},
        {"model.family": "encoder_decoder", "model.position": "relative"},
        {"model.family": "prefix_decoder"},
        {"model.family": "lstm"},
        {"model.attention": "transformer_xl", "model.transformer_xl.segment": 4},
    ],
)
@pytest.mark.sampled(3)
def test_cached_generation_with_a_prompt_and_a_prefix_equals_uncached(fields, monkeypatch):
    model = loaded(PROMPT | PREFIX | fields)

    def written():
        outputs = jaxformer.generate(model, ["a cat sees", "the"], max_new_tokens=8)["outputs"]
        return [each["tokens"] for each in outputs], [each["score"] for each in outputs]

    tokens, scores = written()
    monkeypatch.setattr(type(model.config), "allows", lambda config, shortcut: shortcut != "kv_cache")
    model.compiled["kv_cache"] = 0, False
    assert written() == (tokens, pytest.approx(scores, abs=1e-3))
