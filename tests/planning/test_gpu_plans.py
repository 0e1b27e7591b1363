"""Real steps under XLA's GPU compiler: what they hold, what they exchange, and what `plan` makes of that."""

import json
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
from studies import STUDIES
from support import REAL_DATA, command, typed

import jaxformer
from jaxformer import UserError
from jaxformer.cli import main
from jaxformer.core import shipped
from jaxformer.planning.compiler import compiled_step, measure, traced_for
from jaxformer.planning.estimate import Estimator
from jaxformer.planning.hlo import Program
from jaxformer.planning.timing import score
from jaxformer.planning.topology import topology_named
from jaxformer.training.resolve import resolve

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.slow]
GIB = 2**30
results = pytest.mark.results

SMALL = {"model.num_layers": 3, "model.width": 512, "model.num_heads": 4, "model.mlp_dim": 1024}
SMALL |= {"model.vocab_size": 1024, "model.scan_layers": True, "model.activation": "relu"}
SMALL |= {"data.seq_len": 512, "data.mask_documents": False, "train.batch_size": 16, "data.train": ["unread.txt"]}


@cache
def measured(name, topology, **fields):
    overrides = {path.replace("__", "."): value for path, value in fields.items()}
    return measure(resolve(name, overrides)[0], topology_named(topology))


def exchanges_of(outcome, size):
    """How often each kind of collective moves at least so many bytes."""
    large = [each for each in outcome.collectives if each.size >= size]
    return {kind: sum(each.times for each in large if each.kind == kind) for kind in {each.kind for each in large}}


def test_llama_1b_on_eight_h100s_from_the_command_line():
    """As on a laptop, where nobody has told JAX to keep to the CPU."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    flags = command("plan", "--config=llama_1b", "--topology=h100-8", "--json")
    done = subprocess.run(flags, capture_output=True, text=True, timeout=900, env=environment, check=True)
    plan = json.loads(done.stdout)
    assert "Traceback" not in done.stderr
    assert (plan["estimated"], plan["fits"], plan["parameters"]) == ([], True, 1_235_814_400)
    assert (plan["dtype"], plan["attention_backends"]) == ("bfloat16", ["flash_gpu"])
    assert plan["bytes_per_device"] < 24 * GIB
    # A device receives seven eighths of an array, and has the rest.
    assert sum(each["bytes"] for each in plan["collectives"].values()) * 8 / 7 <= 10 * GIB


def test_an_online_update_with_a_reference_compiles_for_eight_h100s():
    fields = {"train.batch_size": 64, "decode.max_new_tokens": 192, "objective.grpo.kl_weight": 0.04}
    plan = jaxformer.plan("grpo", "h100-8", overrides=fields | {"model.num_layers": 4})
    assert (plan["estimated"], plan["fits"], plan["attention_backends"]) == ([], True, ["flash_gpu"])


def test_a_sigmoid_mixture_with_a_balancing_bias_compiles_for_eight_h100s():
    fields = {"model.num_layers": 4, "model.num_experts": 32, "model.experts_per_token": 4, "model.mlp_dim": 512}
    fields |= {"model.router": "sigmoid", "model.expert_balancing": "bias", "model.shared_experts": 1}
    plan = jaxformer.plan("llama_1b", "h100-8", overrides=fields | {"objective.causal_lm.mtp_depth": 1})
    assert (plan["estimated"], plan["fits"], plan["attention_backends"]) == ([], True, ["flash_gpu"])


@pytest.mark.parametrize("mesh", [{}, {"mesh__tensor": 2}])
@pytest.mark.sampled(2)
def test_the_loss_gathers_the_table_once_and_reduces_its_gradient_once(mesh):
    untied = measured("llama_1b", "h100-8", model__num_layers=1, model__tie_embeddings=False, **mesh)
    # The embedding's table is exchanged once too.
    assert exchanges_of(untied, 128_256 * 2048) == {"all-gather": 2, "reduce-scatter": 2}


@pytest.mark.parametrize("fsdp", [1, 2])
@pytest.mark.sampled(2)
def test_copies_of_the_model_reduce_gradients_once_a_step(fsdp):
    outcome = measured("gpt2_124m", "h100-8", mesh__fsdp=fsdp)
    assert outcome.config.train.microbatches == 8
    reduced = sum(each.times * each.size for each in outcome.collectives if each.kind == "all-reduce")
    assert reduced == pytest.approx(4 * 124_439_808 / fsdp, rel=0.05)


@pytest.mark.parametrize("name", ["soap", "normuon"])
def test_a_matrix_optimizer_compiles_and_the_estimate_knows_its_state(name):
    hardware, fields = topology_named("h100-8"), {"model.num_layers": 1, "mesh.fsdp": 8, "model.activation": "relu"}
    config = typed(SMALL | fields | {"optim.name": name})
    outcome = measure(config, hardware)
    assert (outcome.fits, outcome.estimated) == (True, ())
    matrices, table = [(512, 512)] * 4 + [(512, 1024)] * 2, 1024 * 512
    numbers = sum(2 * (m * n + m * m + n * n) if name == "soap" else m * n for m, n in matrices) + 2 * table
    for usage in (outcome, Estimator(config, hardware)(config, outcome.sizes)):
        assert usage.memory.optimizer == pytest.approx(4 * numbers / 8, rel=0.03)


def test_under_bfloat16_every_large_matmul_is_in_bfloat16():
    hardware = topology_named("h100-1")
    config = typed(SMALL | {"data.mask_documents": True, "model.attention_softcap": 30.0, "model.head_dim": 32})
    program = Program(compiled_step(traced_for(config, hardware), hardware).as_text(), 1)
    types = {
        re.match(r"\w+", computation[name].result)[0]
        for computation in program.computations.values()
        for each in computation.values()
        if "__cublas" in each.attributes
        for name in each.inputs[:2]
    }
    assert types == {"bf16"}


def test_scanned_layers_keep_no_more_than_unrolled_ones():
    shape = {"model__num_layers": 6, "model__vocab_size": 4096, "tokenizer__vocab_size": 4096, "train__batch_size": 4}
    scanned, unrolled = (measured("llama_1b", "h100-1", model__scan_layers=each, **shape) for each in (True, False))
    assert scanned.size <= unrolled.size


def test_float32_attention_needs_memory_in_proportion_to_the_length():
    fields = {"model__dtype": "float32", "train__batch_size": 2, "train__microbatches": 1}
    short, middle, long = (measured("gpt2_124m", "h100-1", data__seq_len=n, **fields).size for n in (2048, 8192, 32768))
    assert middle < 30 * GIB
    assert (long - middle) / (32768 - 8192) < 1.1 * (middle - short) / (8192 - 2048)


@results
@pytest.mark.parametrize(
    ("name", "topology", "fields"),
    [
        ("llama_1b", "h100-1", {"train__microbatches": 8}),
        ("llama_1b", "h100-1", {"train__batch_size": 4}),
        *(("llama_1b", f"{gpu}-8", {}) for gpu in ("h200", "a100", "a100-40gb", "b200")),
        *(("gpt2_124m", topology, {}) for topology in ("h100-1", "a100-40gb-1", "a100-40gb-8", "b200-8")),
        ("llama_8b", "h100-64", {}),
        ("mixtral_8x7b", "h100-64", {}),
    ],
)
def test_a_recipe_fits_where_the_manual_says(name, topology, fields):
    outcome = measured(name, topology, **fields)
    assert (outcome.fits, outcome.estimated) == (True, ())


@results
@pytest.mark.parametrize("name", STUDIES)
def test_a_studys_accelerator_size_fits_eight_h100s(name):
    takes_text = "data: str" in shipped.find("experiments", name).read_text()
    text = f",data={REAL_DATA / 'scifact/corpus.jsonl'}" * takes_text
    plan = jaxformer.plan_sweep(f"{name}:size=accelerator{text}", "h100-8")
    print(
        *(
            f"{run['bytes_per_device'] / GIB:.1f} GiB {run['attention_backends']} {run['label']}"
            for run in plan["runs"]
        ),
        sep="\n",
    )
    assert plan["fits"]
    assert not any(run["estimated"] for run in plan["runs"])


@pytest.mark.parametrize(
    ("name", "topology", "fields"),
    [
        ("gpt2_124m", "h100-8", {"mesh__fsdp": 1}),
        ("llama_1b", "h100-8", {"model__num_layers": 1, "model__tie_embeddings": False}),
        *(
            pytest.param(*case, marks=results)
            for case in [
                ("llama_1b", "h100-8", {"model__remat": "matmuls"}),
                ("llama_1b", "h100-8", {"model__remat": "full", "mesh__tensor": 2, "train__microbatches": 2}),
                ("llama_1b", "h100-8", {"mesh__context": 2}),
                ("llama_1b", "h100-8", {"model__scan_layers": False}),
                ("mixtral_8x7b", "h100-64", {}),
                ("translate_study:size=accelerator", "h100-1", {}),
            ]
        ),
    ],
)
def test_the_estimate_that_ranks_a_search_is_near_the_compilers_answer(name, topology, fields):
    real = measured(name, topology, **fields)
    guess = Estimator(real.config, real.topology)(real.config, real.sizes)
    assert guess.memory[:3] == real.memory[:3]
    assert 1 / 1.5 < guess.size / real.size < 1.5
    assert guess.flops == pytest.approx(real.flops, rel=0.1)
    assert score(guess) == pytest.approx(score(real), rel=0.25)


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("masked_lm", "a100-2"),
        ("lstm_lm", "b200-2"),
        *((name, "h200-2") for name in ("translate", "prefix_lm", "contrastive")),
        *((name, "h100-2") for name in ("vit_tiny", "dual_encoder", "captioner")),
        *((name, "h100-2") for name in ("whisper_lora", "distil", "dpo")),
    ],
)
@pytest.mark.sampled(6)
def test_every_family_is_searched_and_compiled(name, topology):
    plan = jaxformer.plan(name, topology, overrides={"mesh.fsdp": 2, "model.remat": "none"}, search=True)
    assert (plan["estimated"], plan["fits"], plan["mesh"]["fsdp"]) == ([], True, 2)
    assert "all-gather" in plan["collectives"]
    assert 0.4 < plan["executed_flops_per_step"] / plan["flops_per_step"] < 4


def test_a_search_finds_settings_that_fit_when_they_are_given_back():
    fields = SMALL | {"train.batch_size": 2048, "data.seq_len": 2048}
    assert not jaxformer.plan(fields, "a100-2")["fits"]
    found = jaxformer.plan(fields, "a100-2", search=True)
    again = jaxformer.plan(fields, "a100-2", overrides=found["search"]["overrides"])
    assert (again["fits"], again["bytes_per_device"]) == (True, found["bytes_per_device"])
    matrices = 3 * (4 * 512 * 512 + 2 * 512 * 1024) + 512 * 1024
    assert again["executed_flops_per_step"] == pytest.approx(6 * matrices * 2048 * 2048, rel=0.01)
    assert again["min_step_seconds"] >= again["flops_per_step"] / (2 * 312e12)


def test_weights_that_cannot_fit_are_not_compiled(capsys):
    assert main(["plan", "--config=llama_8b", "--topology=H100", "--config.train.batch_size=1"]) == 0
    printed = capsys.readouterr().out
    assert "Parameters: 8,030,261,248" in printed
    assert f"{4 * 8_030_261_248 / GIB:.2f} GiB" in printed
    assert "Memory per device (estimate)" in printed
    assert "It does not fit: each device needs" in printed


def test_a_table_that_is_too_small_for_the_tokenizer_is_explained():
    with pytest.raises(UserError, match=r"The tokenizer has 25. ids"):
        jaxformer.plan(SMALL, "h100-8", overrides={"model.vocab_size": 100})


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


def test_frozen_weights_shorten_the_least_time_as_they_do_the_work():
    fields = SMALL | {"model.tie_embeddings": False}
    full, head = (jaxformer.plan(fields | {"adapt.method": method}, "h100-1") for method in ("full", "head"))
    share = head["flops_per_step"] / full["flops_per_step"]
    assert share < 0.5
    assert head["bounds"]["compute"] == pytest.approx(share * full["bounds"]["compute"], rel=0.05)
