"""Seeded leaks fail a run before its first step, and nothing else does."""

import itertools
import logging
from pathlib import Path

import jax
import numpy as np
import pytest
from cluster import on_hosts
from leaks import register_all
from signals import sensing_fields
from stepping import start
from tasks import FAMILIES, task_fields
from test_covering import MESHES, OPTIONS, reason

import jaxformer
from jaxformer import UserError
from jaxformer.training.checks import check_run

LONG = {"data.seq_len": 160, "data.text_unit": "file", "data.mask_documents": False}
ENCODER = {"model.family": "encoder", "objective.name": "masked_lm"}
EXPERTS = {"model.num_experts": 4, "model.capacity_factor": 0.5}
BFLOAT16, UNMASKED = {"model.dtype": "bfloat16"}, {"data.mask_documents": False}
MESH = {"mesh.data": 2, "mesh.context": 2, "mesh.tensor": 2}
T5 = {"model.family": "encoder_decoder", "objective.name": "span_corruption"}
PREFIX = {"model.family": "prefix_decoder", "objective.name": "prefix_lm"}
IN_MIXER = "starts in decoder/layer_0/attention\\."
FUTURE, SHOWN = f"sees the future.*{IN_MIXER}", "shows the model what it has to predict"


@pytest.fixture(autouse=True)
def _seeded_options():
    register_all()


def part(field, name, how):
    return {field: name, f"{field.partition('.')[0]}.{name}.how": how}


def mixer(how):
    return part("model.attention", "seeded", how)


def block(how):
    return part("model.block", "seeded_block", how)


def family(how):
    return part("model.family", "seeded_family", how)


def objective(how):
    return part("objective.name", "seeded_lm", how)


def cases(table, quick):
    return [pytest.param(x, id=name, marks=[] if name in quick else [pytest.mark.slow]) for name, x in table.items()]


def checked(fields, **options):
    run, state = start(fields)
    check_run(run, state.params, **options)
    return run, state


LEAKS = {
    **{how: (mixer(how), FUTURE) for how in ("tiny", "closed gate", "closed relu", "packed", "stopped", "top-k")},
    **{how: (mixer(how) | LONG, FUTURE) for how in ("late", "chunk border")},
    "one place": (mixer("one place") | LONG, "inputs at positions 142-159 moves the output at position 141\\."),
    "zero outputs": (mixer("next") | {"model.init": "zero_outputs"}, FUTURE),
    "small beside fft": (mixer("small beside fft") | UNMASKED, FUTURE),
    "small in bfloat16": (mixer("small") | BFLOAT16, FUTURE),
    "in training": (mixer("in training"), "sees the future in training"),
    "in evaluation": (mixer("in evaluation"), "sees the future,"),
    "documents": (mixer("previous document"), f"lets packed documents see each other.*{IN_MIXER}"),
    "documents beside experts": (mixer("previous document") | EXPERTS, f"lets packed documents.*{IN_MIXER}"),
    "rows": (mixer("rows"), f"mixes the rows of a batch.*{IN_MIXER}"),
    "padding": (mixer("row mean") | ENCODER | {"data.packing": "none"}, "reads its padding.*encoder/layer_0/attention"),
    "source padding": (mixer("source mean") | T5, "reads its padding.*its source at.*encoder/layer_0/attention"),
    "after a prefix": (mixer("next") | PREFIX, FUTURE),
    "beside a source": (mixer("next") | T5, FUTURE),
    "on a mesh": (mixer("next") | MESH, FUTURE),
    "scanned": (mixer("next") | {"model.num_layers": 2, "model.scan_layers": True, "model.remat": "full"}, FUTURE),
    "behind a prompt": (mixer("next") | {"model.prompt_tokens": 3, "data.packing": "none"}, FUTURE),
    "mlp": (part("model.mlp", "seeded_mlp", "top-k"), "sees the future.*starts in decoder/layer_0/feed_forward\\."),
    "block": (block("next"), "sees the future.*starts in decoder/layer_0\\."),
    "carry": (block("carry") | {"model.num_layers": 2}, "sees the future.*starts in decoder/layer_0\\."),
    "scan": (block("name") | {"model.num_layers": 2, "model.scan_layers": True}, "model.scan_layers changes"),
    "norm": ({"model.norm": "seeded_norm"}, "sees the future.*starts in decoder/layer_0/attention_norm\\."),
    "position": ({"model.position": "seeded_position"}, "sees the future.*starts in decoder/position\\."),
    "family without mask": (family("no mask"), "sees the future.*your seeded_family"),
    "family without segments": (family("no segments"), "lets packed documents see each other"),
    "family with targets": (family("targets"), "reads its targets.*the family's own code"),
    **{how: (objective(how), SHOWN) for how in ("unshifted", "swapped", "second pass", "no weights")},
    "hint": (objective("hint") | {"model.token_types": 2}, SHOWN),
    "prediction": ({"objective.name": "peeking_lm"}, SHOWN),
    **{how: (objective(how), "meet in its term 'loss'") for how in ("no segments", "across documents")},
    "second target": (objective("multi-token across"), "meet in its term 'second'"),
    "unseeded": (objective("unseeded"), "makes another feature 'weights' each time"),
    "weighted padding": (objective("padding"), "depends on the tokens in the padding"),
    "micro-batches": (objective("batch variance") | {"train.microbatches": 2}, "micro-batches would change"),
    "unmasked diffusion": (
        ENCODER | {"objective.name": "seeded_diffusion", "objective.seeded_diffusion.masks": False},
        SHOWN,
    ),
}
HARMLESS = {
    "fft": mixer("fft") | UNMASKED,
    "fft in bfloat16 with experts": mixer("fft") | LONG | BFLOAT16 | EXPERTS,
    "running sum": mixer("running sum"),
    "capacity": mixer("previous") | EXPERTS | objective("plain"),
    "unmasked documents": mixer("previous document") | UNMASKED,
    "dropout": mixer("previous") | {"model.dropout": 0.1, "model.attention_dropout": 0.1} | objective("plain"),
    "soft prompt": mixer("previous") | {"model.prompt_tokens": 3, "data.packing": "none"},
    "encoder": mixer("next") | ENCODER,
    "prefix": mixer("previous") | PREFIX,
    "encoder-decoder": mixer("previous") | T5,
    "mesh": mixer("previous") | MESH | objective("plain") | {"train.microbatches": 2},
    "scanned": block("previous") | {"model.num_layers": 2, "model.scan_layers": True},
    "diffusion": ENCODER | {"objective.name": "seeded_diffusion"},
    **{how: objective(how) for how in ("multi-token", "batch variance")},
    **{how: objective(how) | UNMASKED for how in ("teacher pass", "other weights", "reversed")},
}


@pytest.mark.parametrize("case", cases(LEAKS, quick=("closed gate", "documents", "hint", "no segments")))
@pytest.mark.sampled(3)
def test_a_leak_is_found_and_named(tiny, case):
    with pytest.raises(UserError, match=case[1]):
        checked(tiny | case[0])


@pytest.mark.parametrize("fields", cases(HARMLESS, quick=("fft", "multi-token")))
@pytest.mark.sampled(3)
def test_what_only_looks_like_a_leak_passes(tiny, fields):
    checked(tiny | fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        ("seq2seq", {"objective.name": "unshifted_seq2seq"}, SHOWN),
        ("classify", {"objective.name": "telling_classify"}, SHOWN),
        ("classify", part("model.mlp", "seeded_mlp", "row mean"), "reads its padding.*encoder/layer_0/feed_forward"),
        ("vision_language", mixer("next"), "sees the future"),
        ("vit", mixer("rows") | {"model.num_layers": 2}, "mixes the rows"),
    ],
)
@pytest.mark.sampled(2)
def test_a_leak_is_found_in_rows_of_examples(task, fields, message):
    with pytest.raises(UserError, match=message):
        checked((task_fields(task) if task in FAMILIES else sensing_fields(task)) | fields)


def test_a_leak_fails_the_run_before_its_first_step(tiny):
    with pytest.raises(UserError, match=FUTURE):
        jaxformer.train(tiny | mixer("closed gate"), "run")
    assert not Path("run/metrics.jsonl").exists() or not Path("run/metrics.jsonl").read_text()


def test_later_checks_compile_nothing_and_find_what_training_has_opened(tiny, caplog):
    run, state = checked(tiny | mixer("opens at 3"))
    other_trial, other_state = start(tiny | mixer("opens at 3") | {"seed": 1, "optim.lr": 0.1})
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        check_run(run, state.params, step=5)
        check_run(other_trial, other_state.params)
    assert "Compiling" not in caplog.text
    opened = jax.tree.map(lambda x: x if x.ndim else jax.device_put(np.float32(4), x.sharding), state.params)
    with pytest.raises(UserError, match=FUTURE):
        check_run(run, opened, step=6)


def check_on_a_host(index, fields):
    register_all()
    checked(fields | mixer("previous") | objective("plain"))
    with pytest.raises(UserError, match=FUTURE) as caught:
        checked(fields | mixer("next"))
    return str(caught.value)


@pytest.mark.slow
def test_two_hosts_find_the_same_leak(tiny):
    first, second = on_hosts(check_on_a_host, tiny | {"mesh.fsdp": 2})
    assert first == second


def built_in_runs():
    """Each objective in each of its families, while the options and the meshes take turns."""
    options, meshes = itertools.cycle(OPTIONS), itertools.cycle(["one"] * 4 + [*MESHES])
    for name, families in FAMILIES.items():
        for its_family in families:
            rows = ((its_family, name, next(options), next(meshes)) for _ in itertools.count())
            yield next(row for row in rows if not reason(*row))
    yield from (("decoder", "causal_lm", option, "one") for option in OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(("its_family", "name", "option", "mesh"), list(built_in_runs()))
@pytest.mark.sampled(16)
def test_no_built_in_option_leaks(its_family, name, option, mesh):
    checked(task_fields(name) | {"model.family": its_family} | OPTIONS[option] | MESHES[mesh], built_in=True)


@pytest.mark.slow
@pytest.mark.parametrize("its_family", ["vit", "dual_encoder", "vision_language", "speech"])
@pytest.mark.sampled(4)
def test_no_built_in_model_of_images_or_speech_leaks(its_family):
    checked(sensing_fields(its_family), built_in=True)
