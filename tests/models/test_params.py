"""Roles and layers follow from where a parameter is made."""

import dataclasses
import re

import flax.linen as nn
import jax.numpy as jnp
import pytest
from support import typed

from jaxformer import register
from jaxformer.layers.linear import Linear, weight
from jaxformer.layers.positions import Position
from jaxformer.layers.scores import Scores
from jaxformer.layers.stack import Stack
from jaxformer.models import Family
from jaxformer.models.params import param_infos

SMALL = {"model.width": 16, "model.num_heads": 2, "model.num_layers": 2, "model.vocab_size": 23}


def infos_of(fields):
    return param_infos(dataclasses.replace(typed(SMALL | fields).model, max_positions=8))


def by_convention(path, shape):
    """The role and the layer that the built-in names stand for."""
    *modules, name = path.split("/")
    layer = (found := re.search(r"layer_(\d+)", path)) and int(found[1])
    if name != "kernel":
        return "vector" if len(shape) == 1 or name == "bias" else "embedding", layer
    roles = {"readout": "readout", "classifier": "readout", "router": "router", "down": "output"}
    return "output" if modules[-1] == "out" and found else roles.get(modules[-1], "hidden"), layer


@pytest.mark.parametrize(
    "fields",
    [
        {"model.num_experts": 4, "model.bias": True, "model.tie_embeddings": False, "model.ngram_length": 2},
        {"model.position": "relative", "model.prefix_tokens": 2, "model.prompt_tokens": 1, "model.adapter_size": 2},
        {"model.attention": "latent", "model.readout_transform": True, "model.remat": "full"},
        {"model.family": "lstm", "model.prefix_tokens": 2},
        {
            "model.family": "encoder",
            "model.token_types": 2,
            "model.attention": "low_rank",
            "objective.name": "masked_lm",
        },
    ],
)
def test_built_in_roles_and_layers(fields):
    infos = infos_of(fields)
    assert {path: (x.role, x.layer) for path, x in infos.items()} == {
        path: by_convention(path, x.shape) for path, x in infos.items()
    }
    assert all(x.is_block_matrix == ("layer_" in p and "kernel" in p and "router" not in p) for p, x in infos.items())
    assert {path for path, x in infos.items() if x.part == "head"} == {path for path in infos if "readout" in path}


def test_an_encoders_layers_count_before_its_decoders():
    infos = infos_of(
        {"model.family": "encoder_decoder", "objective.name": "span_corruption", "model.position": "learned"}
    )
    layers = {"/".join(path.split("/")[:2]): (x.layer, x.depth) for path, x in infos.items()}
    assert layers == {
        "embedding": (None, 0),
        "encoder/position": (None, 0),
        "encoder/layer_0": (0, 1),
        "encoder/layer_1": (1, 2),
        "encoder/final_norm": (None, 2),
        "decoder/position": (None, 2),
        "decoder/layer_0": (2, 3),
        "decoder/layer_1": (3, 4),
        "decoder/final_norm": (None, 4),
    }


class Unit(nn.Module):
    config: object

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16, name="narrow")(nn.Dense(40, name="widen")(x)) * self.param(
            "gain", nn.initializers.ones, (1, 1, 16)
        )
        x = (
            x @ self.param("mix", nn.initializers.normal(), (16, 16))
            + weight(self, "slots", (3, 16), role="embedding")[0]
        )
        return Linear(self.config, 16, 16, role="output", name="back")(x)


class Tower(nn.Module):
    config: object

    @nn.compact
    def __call__(self, x):
        for name in ("zebra", "mole", "ant"):
            x = Unit(self.config, name=name)(x)
        return nn.LayerNorm(name="last")(x)


@pytest.mark.parametrize("in_a_stack", [False, True])
def test_a_family_of_bare_parameters_with_any_names(in_a_stack):
    @register("model", "free")
    class Free(Family):
        def body(self, module, x, context, source, dropout):
            if in_a_stack:
                return Tower(module.config, name="tower")(x), Scores()
            units = [Unit(module.config, name=name) for name in ("zebra", "mole", "ant")]
            for unit in (*units, *units):
                x = unit(x)
            return x, Scores()

    infos = {path.removeprefix("tower/"): x for path, x in infos_of({"model.family": "free"}).items()}
    assert [infos[f"{name}/mix"].layer for name in ("zebra", "mole", "ant")] == [0, 1, 2]
    assert {path[5:]: (x.role, x.axes) for path, x in infos.items() if x.layer == 1} == {
        "widen/kernel": ("hidden", ("width", None)),
        "widen/bias": ("vector", (None,)),
        "narrow/kernel": ("hidden", (None, "width")),
        "narrow/bias": ("vector", (None,)),
        "gain": ("vector", (None, None, None)),
        "mix": ("hidden", ("width", None)),
        "slots": ("embedding", (None, None)),
        "back/kernel": ("output", ("width", None)),
    }
    assert {path for path, x in infos.items() if x.is_quantizable} == {
        f"{n}/back/kernel" for n in ("zebra", "mole", "ant")
    }
    assert (infos["embedding"].part, infos["ant/mix"].part) == ("embedder", "body")


def test_a_stack_that_runs_twice_counts_once_and_a_matrix_beside_it_is_hidden():
    @register("position", "table")
    class Table(Position):
        def embed(self, module, x, positions):
            return x + module.param("rows", nn.initializers.normal(), (8, 16))[positions]

    @register("model", "twice")
    class Twice(Family):
        def body(self, module, x, context, source, dropout):
            stack = Stack(module.config, module.max_length, name="core")
            between = module.param("between", nn.initializers.normal(), (16, 16))
            return stack(jnp.dot(stack(x, context, dropout)[0], between), context, dropout)

    infos = infos_of({"model.family": "twice", "model.position": "table"})
    assert {x.layer for x in infos.values()} == {None, 0, 1}
    assert infos["between"].is_block_matrix
    assert infos["between"].layer is None
    assert infos["core/position/rows"].role == "embedding"
