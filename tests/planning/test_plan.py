"""Plans beside published sizes, closed forms and each other."""

import json
import math

import pytest
from support import typed
from tasks import FAMILIES, task_fields

import jaxformer
from jaxformer import Trainer, UserError
from jaxformer.cli import main
from jaxformer.planning import absent_gpus
from jaxformer.planning.estimate import Estimator
from jaxformer.planning.hlo import Program
from jaxformer.planning.search import candidates
from jaxformer.planning.topology import topology_named

SMALL = {"model.num_layers": 3, "model.width": 512, "model.num_heads": 4, "model.mlp_dim": 1024}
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
    assert plan["attention_backends"] == ["blockwise"]  # splash would compute the blocks between documents.
    assert config != "mixtral_8x7b" or (round(plan["active_parameters"], -8), "all-to-all") in {
        (12.9e9, kind) for kind in plan["collectives"]
    }
    guess = Estimator(typed(config), topology_named(topology))(typed(config), plan["mesh"])
    assert 0.5 < guess.size / plan["bytes_per_device"] < 2
    assert guess.flops * devices == pytest.approx(plan["executed_flops_per_step"], rel=0.1)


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


@pytest.mark.parametrize("flags", [[], ["--search"]])
def test_without_the_gpu_compiler_the_install_command_is_named(flags, monkeypatch, capsys):
    monkeypatch.setattr(absent_gpus, "installed_plugins", list)
    assert main(["plan", "--config=llama_1b", "--topology=h200-4", *flags]) == 2
    assert 'pip install ".[cuda]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "share"),
    [
        ({}, 0.75),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".9"}, 0.9),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, 0.5),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 0.75),  # The pool then grows, up to the same limit.
    ],
)
def test_a_run_gets_only_jaxs_share_of_a_gpu(variables, share, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    # What CUDA reports of an H100.
    assert topology_named("h100").bytes_available == pytest.approx(share * 84_942_979_072, rel=1e-3)


def ranked(fields, topology, **kept):
    config = typed(fields)
    return candidates(config, Estimator(config, topology_named(topology)), kept)


def test_a_search_keeps_a_ring_that_it_would_not_have_tried():
    assert {each.sizes["context"] for each in ranked(SMALL, "h100-4")} == {1}
    assert {each.sizes["context"] for each in ranked(SMALL, "h100-4", **{"mesh.context": 4})} == {4}


def test_a_search_offers_no_micro_batches_to_an_objective_that_refuses_them():
    assert {each.config.train.microbatches for each in ranked(task_fields("contrastive"), "h100-2")} == {1}


def test_the_estimate_counts_a_decoders_matmuls_as_by_hand():
    matrices = 3 * (4 * 512 * 512 + 2 * 512 * 1024) + 512 * 1024
    flops = {each.config.model.remat: each.flops for each in ranked(SMALL, "h100-1")}
    assert flops["none"] == flops["matmuls"] == 6 * matrices * 16 * 512
    assert flops["full"] - flops["none"] == 2 * 3 * (4 * 512 * 512 + 512 * 1024) * 16 * 512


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
        ("h100-12", {}, "hosts of 8"),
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

GPU_PROGRAM = """
%pass (t: (bf16[8,16], bf16[8,32])) -> f32[16,4] {
  %t = (bf16[8,16], bf16[8,32]) parameter(0)
  %x = bf16[8,16]{1,0} get-tuple-element(%t), index=0
  %w = bf16[8,32]{1,0} get-tuple-element(%t), index=1
  %y = (f32[16,32]{1,0}, s8[4096]{0}) custom-call(%x, %w), custom_call_target="__cublas$lt$matmul", backend_config=GEMM
  %z = f32[16,32] get-tuple-element(%y), index=0
  %start = ((f32[16,32]), f32[16,4]) reduce-scatter-start(%z), replica_groups=mesh['a'=8] {'a'}, to_apply=%add
  ROOT %done = f32[16,4] reduce-scatter-done(%start)
}
ENTRY %main (t: (bf16[8,16], bf16[8,32]), a: f32[3,4,7], b: f32[3,7,6]) -> f32[3,4,6] {
  %t = (bf16[8,16], bf16[8,32]) parameter(0)
  %a = f32[3,4,7] parameter(1)
  %b = f32[3,7,6] parameter(2)
  %loop = f32[16,4] while(%t), condition=%test, body=%pass, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %c = f32[3,4,6] dot(%a, %b), lhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={1}
}
""".replace("GEMM", '{"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["0"]}}}')


def test_a_programs_text_is_counted_as_by_hand():
    program = Program(PROGRAM, 8)
    assert program.flops() == 3 * 2 * (2 * 8 * 8) + 2 * (4 * 5 * 7 * 3)
    received = [(each.kind, each.times, each.received) for each in program.collectives()]
    assert received == [("all-gather", 3, 3 * 6 * 8 * 2), ("all-reduce", 1, 4 * 5 * 3 * 4)]


def test_a_gpu_programs_text_is_counted_as_by_hand():
    program = Program(GPU_PROGRAM, 8)
    assert program.flops() == 5 * 2 * (16 * 32 * 8) + 2 * (3 * 4 * 6 * 7)
    received = [(each.kind, each.times, each.received) for each in program.collectives()]
    assert received == [("reduce-scatter", 5, 5 * 16 * 32 * 4 * 7 / 8)]


@pytest.mark.parametrize("objective", FAMILIES)
def test_the_step_that_is_planned_without_data_is_the_one_that_trains(objective):
    config = typed(task_fields(objective) | {"tokenizer.kind": "byte"})
    planned, real = Estimator(config, topology_named("v5e-8")), Trainer(config)
    assert str(planned.compiled.traced_step.in_avals) == str(real.compiled.traced_step.in_avals)
    assert planned(config, dict(real.mesh.shape)).size > 0
