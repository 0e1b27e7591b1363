"""Plans beside published sizes, closed forms and each other."""

import json
import math
from pathlib import Path

import pytest
from support import typed
from tasks import FAMILIES, task_fields

import jaxformer
from jaxformer import UserError
from jaxformer.cli import main
from jaxformer.planning.estimate import Estimator
from jaxformer.planning.hlo import Program
from jaxformer.planning.topology import topology_named
from jaxformer.training.setup import Inputs, Setup

SMALL = {"model.num_layers": 3, "model.width": 512, "model.num_heads": 4, "model.hidden_dim": 1024}
SMALL |= {"model.vocab_size": 1024, "model.dtype": "bfloat16", "model.scan_layers": True, "model.activation": "relu"}
SMALL |= {"data.seq_len": 512, "data.mask_documents": False, "train.batch_size": 16, "data.train": ["unread.txt"]}


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("config", "topology", "devices", "parameters"),
    [
        ("llama_8b", "v5e-256", 256, 8_030_261_248),
        ("mixtral_8x7b", "v5p-128", 64, 46_702_792_704),
        ("llama_1b", "v6e-16", 16, 1_235_814_400),
        ("gpt2_124m", "v4-8", 4, 124_439_808),
    ],
)
def test_a_shipped_config_has_its_published_size_and_fits(config, topology, devices, parameters):
    plan = jaxformer.plan(config, topology)
    assert (plan["devices"], plan["parameters"], plan["fits"], plan["estimated"]) == (devices, parameters, True, [])
    assert plan["attention_backends"] == ["splash"]
    assert config != "mixtral_8x7b" or (round(plan["active_parameters"], -8), "all-to-all") in {
        (12.9e9, kind) for kind in plan["collectives"]
    }
    # The estimate that ranks a search, and that stands in for a GPU's compiler, on as many devices.
    guess = jaxformer.plan(config, f"h100-{devices}")
    assert 0.5 < guess["bytes_per_device"] / plan["bytes_per_device"] < 2
    assert guess["executed_flops_per_step"] == pytest.approx(plan["executed_flops_per_step"], rel=0.1)


@pytest.mark.tpu_compiler
def test_a_search_compiles_what_it_prints_and_counts_every_pass_of_every_loop():
    fixed = {"mesh.data": 1, "mesh.fsdp": 4, "mesh.tensor": 2, "train.microbatches": 2}
    plan = jaxformer.plan(SMALL, "v5e-8", overrides=fixed, search=True)
    assert plan["search"]["overrides"] == fixed | {"mesh.expert": 1, "mesh.context": 1, "model.remat": "none"}
    matrices = 3 * (4 * 512 * 512 + 2 * 512 * 1024) + 512 * 1024
    assert plan["executed_flops_per_step"] == pytest.approx(6 * matrices * 16 * 512, rel=0.01)
    assert plan["memory"]["weights"] == pytest.approx(4 * matrices / 8, rel=0.01)
    assert plan["memory"]["optimizer"] == pytest.approx(2 * plan["memory"]["weights"], rel=0.01)
    assert plan["min_step_seconds"] >= plan["flops_per_step"] / (8 * 197e12)


@pytest.mark.tpu_compiler
def test_the_compiler_says_by_how_much_a_step_is_too_large(capsys):
    flags = ["--config=gpt2_124m", "--topology=v5e-8", "--config.model.num_layers=4", "--config.train.microbatches=1"]
    assert main(["plan", *flags, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["fits"], plan["estimated"]) == (False, ["work"])
    assert plan["bytes_over"] == plan["bytes_per_device"] - plan["bytes_available"] > 2**30


def test_a_gpu_gets_an_estimate_that_says_so(capsys):
    assert main(["plan", "--config=llama_8b", "--topology=H100", "--config.train.batch_size=1"]) == 0
    printed = capsys.readouterr().out
    assert "Parameters: 8,030,261,248" in printed
    assert f"{4 * 8_030_261_248 / 2**30:.2f} GiB" in printed
    assert "By this estimate it does not fit: each device needs" in printed


@pytest.mark.slow
def test_a_search_finds_settings_that_fit_when_they_are_given_back():
    fields = SMALL | {"train.batch_size": 16384, "data.seq_len": 2048}
    assert not jaxformer.plan(fields, "a100-2")["fits"]
    found = jaxformer.plan(fields, "a100-2", search=True)
    again = jaxformer.plan(fields, "a100-2", overrides=found["search"]["overrides"])
    assert (again["fits"], again["bytes_per_device"]) == (True, found["bytes_per_device"])


@pytest.mark.slow
def test_an_estimate_follows_how_each_layer_attends():
    def planned(**fields):
        long = SMALL | {"data.seq_len": 8192, "train.batch_size": 4}
        return jaxformer.plan(long | {path.replace("__", "."): value for path, value in fields.items()}, "h100-4")

    plain, packed = planned(), planned(data__mask_documents=True)
    assert plain["attention_backends"] == ["cudnn"]
    assert packed["attention_backends"] == ["blockwise"]
    ring, short = planned(mesh__context=4), planned(mesh__context=4, model__window=128)
    assert ring["attention_backends"] == ["blockwise"]
    assert [plan["collectives"]["collective-permute"]["count"] for plan in (ring, short)] == [3 * 3, 3]
    assert "collective-permute" not in planned(mesh__context=4, model__attention="linear")["collectives"]
    assert planned(model__layer_overrides={"0": {"attention_dropout": 0.1}})["attention_backends"] == [
        "blockwise",
        "cudnn",
    ]


def test_a_search_keeps_a_ring_that_it_would_not_have_tried():
    assert jaxformer.plan(SMALL, "h100-4", overrides={"mesh.context": 4}, search=True)["mesh"]["context"] == 4


@pytest.mark.parametrize(
    ("name", "chips"), [("v5e-256", 256), ("V5LitePod-16", 16), ("v4-32", 16), ("v5p-4x4x8", 128), ("a100-40gb-8", 8)]
)
def test_topologies_go_by_their_makers_names(name, chips):
    assert math.prod(topology_named(name).shape) == chips


@pytest.mark.parametrize(
    ("topology", "overrides", "message"),
    [
        ("v5e-7", {}, "The usual ones are v5e-1, v5e-4"),
        ("h10-8", {}, "Did you mean h100"),
        ("h100-8", {"mesh.tensor": 3}, "does not divide the 8 devices"),
        ("h100-32", {}, "Use a multiple of 32"),
        ("h100-8", {"model.vocab_size": 100}, "The tokenizer has 25. ids"),
    ],
)
def test_mistakes_are_explained(topology, overrides, message):
    with pytest.raises(UserError, match=message):
        jaxformer.plan(SMALL, topology, overrides=overrides)


PROGRAM = """
%gathering (p: bf16[2,8]) -> bf16[8,8] {
  %p = bf16[2,8]{1,0:T(8,128)(2,1)} parameter(0)
  ROOT %g = bf16[8,8] all-gather(%p), channel_id=1, replica_groups=[2,4]<=[8], frontend_attributes={chain_id="0"}
}
%test (t: (s32[], bf16[2,8])) -> pred[] {
  %t = (s32[], bf16[2,8]) parameter(0)
  %stop = s32[] constant(6)
  %i = s32[] get-tuple-element(%t), index=0
  ROOT %less = pred[] compare(%i, %stop), direction=LT
}
%pass (t: (s32[], bf16[2,8])) -> (s32[], bf16[2,8]) {
  %t = (s32[], bf16[2,8]) parameter(0)
  %i = s32[] get-tuple-element(%t), index=0
  %two = s32[] constant(2)
  %next = s32[] add(%i, %two)
  %x = bf16[2,8] get-tuple-element(%t), index=1
  %started = bf16[8,8] fusion(%x), kind=kCustom, calls=%gathering
  %w = bf16[8,8] fusion(%x), kind=kCustom, calls=%gathering
  %y = bf16[2,8] convolution(%x, %w), dim_labels=bf_io->bf
  ROOT %out = (s32[], bf16[2,8]) tuple(%next, %y)
}
ENTRY %main (x: bf16[2,8], a: f32[4,5,7], b: f32[4,7,3]) -> f32[4,5,3] {
  %x = bf16[2,8] parameter(0)
  %a = f32[4,5,7] parameter(1)
  %b = f32[4,7,3] parameter(2)
  %zero = s32[] constant(0)
  %first = (s32[], bf16[2,8]) tuple(%zero, %x)
  %loop = (s32[], bf16[2,8]) while(%first), condition=%test, body=%pass
  %c = f32[4,5,3] convolution(%a, %b), window={size=4 stride=3 lhs_dilate=4}, dim_labels=0bf_0io->0bf
  ROOT %sum = f32[4,5,3] all-reduce(%c), replica_groups=mesh['a'=4,'b'=2] {'b'}, to_apply=%add
}
"""


def test_a_programs_text_is_counted_as_by_hand():
    program = Program(PROGRAM, 8)
    assert program.flops() == 3 * 2 * (2 * 8 * 8) + 2 * (4 * 5 * 7 * 3)
    received = [(each.kind, each.times, each.received) for each in program.collectives()]
    assert received == [("all-gather", 3, 3 * 6 * 8 * 2), ("all-reduce", 1, 4 * 5 * 3 * 4)]


ENCODER = SMALL | {"model.family": "encoder", "objective.name": "masked_lm"}


@pytest.mark.parametrize(("fields", "search"), [({}, True), ({"mesh.tensor": 2}, False)])
def test_formulas_for_a_decoder_are_not_applied_to_another_family(fields, search):
    with pytest.raises(UserError, match="rests on formulas for a decoder"):
        jaxformer.plan(ENCODER | fields, "h100-8", search=search)


@pytest.mark.slow
def test_another_family_is_planned_for_gpus_by_one_devices_rows():
    many = jaxformer.plan(ENCODER | {"mesh.fsdp": 8, "mesh.data": 1}, "h100-8")
    one = jaxformer.plan(ENCODER | {"train.batch_size": 2}, "h100-1")
    assert many["memory"]["temporaries"] == one["memory"]["temporaries"] > 2 * 512 * 3 * 1024 * 2  # The hidden units.
    assert many["memory"]["weights"] == pytest.approx(4 * many["parameters"] / 8, rel=0.01)
    assert (many["estimate"], many["executed_flops_per_step"]) == (True, many["flops_per_step"])


def test_an_experiment_is_planned_once_for_each_shape_that_trains(tiny, capsys):
    Path("study.py").write_text(
        "from jaxformer import Experiment, grid\n"
        "def get_experiment(rows=8):\n"
        "    arms = grid({'model.width': [16, 2**15], 'optim.lr': [0.1, 0.2]})\n"
        f"    return Experiment({tiny!r} | {{'train.batch_size': rows}}, arms, tuned=['optim.lr'])\n"
    )
    small, large = jaxformer.plan_sweep("study.py:rows=4", "h100-1")["runs"]
    assert small == small | jaxformer.plan(tiny | {"train.batch_size": 4}, "h100-1")
    assert (small["fits"], large["fits"]) == (True, False)  # 13 billion weights, with Adam's two copies.
    assert main(["plan", "study.py", "--topology=h100-1"]) == 0
    assert capsys.readouterr().out.endswith("these do not fit: model.width=32768.\n")
    assert main(["plan", "study.py:row=4", "--topology=h100-1"]) == 2
    assert "get_experiment() has no argument row. It takes: rows" in capsys.readouterr().err


@pytest.mark.parametrize("objective", FAMILIES)
def test_the_step_that_is_planned_without_data_is_the_one_that_trains(objective):
    config = typed(task_fields(objective) | {"tokenizer.kind": "byte"})
    planned, real = Estimator(config, topology_named("v5e-8")), Setup(Inputs.of(config))
    assert str(planned.programs.traced_step.in_avals) == str(real.programs.traced_step.in_avals)
    assert planned(config, dict(real.mesh.shape)).size > 0


def test_frozen_weights_shorten_the_least_time_as_they_do_the_work():
    fields = SMALL | {"model.tie_embeddings": False}
    full, head = (jaxformer.plan(fields | {"adapt.method": method}, "h100-1") for method in ("full", "head"))
    share = head["flops_per_step"] / full["flops_per_step"]
    assert share < 0.5
    assert head["bounds"]["compute"] == pytest.approx(share * full["bounds"]["compute"])
