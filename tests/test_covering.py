"""Families x objectives x block options x meshes. Each combination trains, or is refused before anything compiles."""

import itertools
import random
import re

import pytest
from descent import assert_descends
from stepping import start
from tasks import FAMILIES, task_fields

from jaxformer import UserError
from jaxformer.training.compiled import CompiledSteps

OPTIONS = {
    "learned": {"model.position": "learned", "model.embedding_norm": True, "model.token_types": 2},
    "relative": {"model.position": "relative"},
    "ngrams": {"model.ngram_length": 3, "model.ngram_buckets": 64},
    "alibi": {"model.position": "alibi"},
    "window": {"model.window": 6, "model.global_tokens": 1},
    "latent": {"model.attention": "latent"},
    "linear": {"model.attention": "linear"},
    "low_rank": {"model.attention": "low_rank"},
    "transformer_xl": {"model.attention": "transformer_xl", "model.transformer_xl.segment": 8},
    "experts": {"model.num_experts": 2},
    "grouped": {"model.num_kv_heads": 1, "model.qk_norm": True},
    "post_norm": {"model.norm_placement": "post", "model.norm": "layernorm", "model.bias": True},
    "gated": {"model.activation": "swiglu", "model.tie_embeddings": False, "model.readout_transform": True},
    "sinks": {"model.attention_sinks": True, "model.attention_gate": True, "model.norm_placement": "sandwich"},
    "residuals": {"model.value_residuals": True, "model.parallel_residual": True, "model.num_layers": 2},
    "dropout": {"model.dropout": 0.01, "model.attention_dropout": 0.01},
    "bfloat16": {"model.dtype": "bfloat16"},
    "scanned": {"model.num_layers": 2, "model.scan_layers": True, "model.remat": "full"},
    "parts": {"train.microbatches": 2, "optim.name": "muon"},
}
MESHES = {
    "one": {},
    "fsdp": {"mesh.data": 2, "mesh.fsdp": 2},
    "tensor": {"mesh.tensor": 2, "mesh.expert": 2},
    "context": {"mesh.context": 2},
}
AXES = (FAMILIES["classify"], tuple(FAMILIES), tuple(OPTIONS), tuple(MESHES))


def reason(family, objective, option, mesh):
    """Why a combination has no meaning, if it has none."""
    if family == "lstm" and option in (
        "learned",
        "window",
        "latent",
        "linear",
        "low_rank",
        "transformer_xl",
        "experts",
        "grouped",
        "sinks",
        "residuals",
        "dropout",
    ):
        return "an lstm does not have"
    if family == "prefix_decoder" and option in ("linear", "low_rank", "transformer_xl"):
        return "has no prefix"
    if (objective, option) == ("contrastive", "parts"):
        return "micro-batches would change its loss"
    if family not in FAMILIES[objective]:
        return f"model.family={family} is not one"
    return "token by token" if (family, mesh) == ("lstm", "context") else None


def covering():
    """Every pair of values but objective with option: in a row that trains if it can be, and else in a refused one."""

    def pairs(row):
        return {(a, row[a], b, row[b]) for a, b in itertools.combinations(range(4), 2) if (a, b) != (1, 2)}

    rows = list(itertools.product(*AXES))
    random.Random(0).shuffle(rows)
    covered = set()
    for candidates in ([row for row in rows if not reason(*row)], rows):
        candidates = {row: pairs(row) for row in candidates}
        while candidates := {row: new for row, own in candidates.items() if (new := own - covered)}:
            yield (best := max(candidates, key=lambda row: len(candidates[row])))
            covered |= candidates[best]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "objective", "option", "mesh"), list(covering()))
@pytest.mark.sampled(4)
def test_it_trains_or_is_refused_with_the_reason(family, objective, option, mesh):
    fields = task_fields(objective) | {"model.family": family, "model.init": "fan_in"} | OPTIONS[option] | MESHES[mesh]
    if why := reason(family, objective, option, mesh):
        before = CompiledSteps.compilations
        with pytest.raises(UserError, match=re.escape(why)):
            start(fields)
        assert CompiledSteps.compilations == before
        return
    assert_descends(fields)
