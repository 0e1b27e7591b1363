"""Our Hopper kernel: interpreted with the race detector on, lowered for CUDA, and on a GPU if there is one."""

import math

import jax
import numpy as np
import pytest
from hopper_support import H100, assert_matches_float64, detecting_races, random_call, with_gradients
from jax.experimental.pallas import mosaic_gpu as plgpu
from support import typed

from jaxformer import Trainer, UserError
from jaxformer.kernels import dispatch, hopper
from jaxformer.kernels.choice import Choice, ranking
from jaxformer.kernels.hopper import pipeline
from jaxformer.kernels.hopper.visits import Visits, plan_visits
from jaxformer.parallel.target import Target, targeting

slow = pytest.mark.slow
interpreted = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="older JAX cannot interpret wgmma")
EVERYTHING = {"causal": True, "window": 150, "segments": "sorted", "prefix": 70, "alibi": True, "softcap": 2.0}


def drawn_call(seed, lengths=(1, 70, 128, 200, 257)):
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    keys = pick(*lengths[1:])
    return random_call(
        pick(keys, keys, pick(*lengths)),
        keys,
        batch=pick(1, 1, 2),
        heads=pick((1, 1), (2, 1), (2, 2)),
        dim=pick(64, 128),
        dtype=pick("bfloat16", "bfloat16", "float16"),
        seed=seed,
        causal=pick(True, True, False),
        window=pick(None, None, 1, 65, 129),
        segments=pick(None, "sorted", "shuffled"),
        prefix=pick(None, None, 90),
        alibi=pick(False, True),
        softcap=pick(None, None, 2.0),
        blocks=pick(*hopper.BLOCK_SIZES),
    )


def assert_right_and_free_of_races(call):
    with detecting_races() as reads:
        assert_matches_float64(hopper.BACKEND.run, call)
    assert reads


@interpreted
def test_every_mask_at_once():
    assert_right_and_free_of_races(random_call(120, 200, heads=(2, 1), blocks=(64, 64), **EVERYTHING))


@slow
@interpreted
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled(4)
def test_random_calls(seed):
    assert_right_and_free_of_races(drawn_call(seed))


@slow
@interpreted
@pytest.mark.parametrize(("queries", "keys"), [(64, 700), (700, 64)])
def test_rows_so_long_that_slots_are_used_again(queries, keys):
    assert_right_and_free_of_races(random_call(queries, keys, blocks=(64, 64)))


@slow
@interpreted
def test_under_the_vmap_of_a_stack():
    first, second = (random_call(130, causal=True, segments="sorted", seed=seed) for seed in (0, 1))

    def as_second_of_two(call):
        return jax.vmap(hopper.BACKEND.run)(jax.tree.map(lambda *each: jax.numpy.stack(each), first, call))[1]

    assert_matches_float64(as_second_of_two, second)


@slow
@interpreted
def test_the_detector_sees_a_slot_that_is_filled_too_early(monkeypatch):
    def fill(self, step, sources):
        for name, buffer in self.at(step).items():
            plgpu.copy_gmem_to_smem(sources[name], buffer, self.filled.at[self._slot(step)])

    monkeypatch.setattr(pipeline.OperandRing, "fill", fill)
    with pytest.raises(Exception, match=r"(?i)race|barrier"), detecting_races():
        jax.block_until_ready(hopper.FLASH.forward(random_call(64, 450, blocks=(64, 64))))


@pytest.mark.parametrize("seed", range(4))
def test_each_needed_block_is_visited_once_and_only_whole_ones_without_a_mask(seed):
    rng = np.random.default_rng(seed)
    needed = rng.random((1, 40, 6)) < 0.6
    whole = needed & (rng.random(needed.shape) < 0.7)
    for plan, wanted, plain in zip(np.asarray(plan_visits(needed, whole))[0], needed[0], whole[0], strict=True):
        visits = Visits(*plan)
        blocks = np.asarray(visits.block(np.arange(6)))[: visits.blocks]
        assert len(set(blocks)) == len(blocks) > visits.whole
        assert set(np.flatnonzero(wanted)) <= set(blocks)
        assert plain[blocks[visits.blocks - visits.whole :]].all()


def traced(call):
    with targeting(H100):
        return jax.jit(with_gradients, static_argnums=0).trace(hopper.BACKEND.run, call, call.q)


@pytest.mark.parametrize(
    ("dim", "blocks", "options"),
    [
        (128, (128, 128), EVERYTHING),
        pytest.param(64, (128, 128), {}, marks=slow),
        pytest.param(64, (64, 64), {"window": 100, "segments": "sorted"}, marks=slow),
        pytest.param(128, (64, 128), {"causal": True, "dtype": "float16"}, marks=slow),
    ],
)
def test_it_lowers_for_cuda(dim, blocks, options):
    call = random_call(300, 500, heads=(4, 2), dim=dim, blocks=blocks, **options)
    assert traced(call).lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 3


@slow
def test_it_lowers_inside_the_sharded_train_step(tiny):
    model = {"model.width": 256, "model.num_heads": 4, "model.num_kv_heads": 2, "model.dtype": "bfloat16"}
    fields = {"model.attention_backend": "flash_gpu", "data.seq_len": 256, "mesh.fsdp": 2, "mesh.tensor": 2}
    with targeting(H100):
        compiled = Trainer(typed(tiny | model | fields | {"mesh.context": 2})).compiled
    text = compiled.traced_step.lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @mosaic_gpu" in text
    assert "collective_permute" in text


@slow
def test_what_it_keeps_in_device_memory_grows_linearly():
    def numbers(jaxpr):
        total = 0
        for equation in jaxpr.eqns:
            inner = equation.params.get("jaxpr") if equation.primitive.name == "jit" else None
            total += numbers(inner) if inner else sum(math.prod(x.aval.shape) for x in equation.outvars)
        return total

    calls = (random_call(length, heads=(4, 2), causal=True, segments="sorted") for length in (2048, 32768))
    short, long = (numbers(traced(call).jaxpr) for call in calls)
    assert long / short == pytest.approx(16, rel=0.1)


@pytest.mark.parametrize(
    ("call", "device", "reason"),
    [
        (random_call(8), Target("gpu", "NVIDIA A100", 8.0), "Hopper"),
        (random_call(8, dtype="float32"), H100, "bfloat16"),
        (random_call(8, dim=96), H100, "64 or 128"),
        (random_call(8, bias=np.zeros((1, 1, 8, 8))), H100, "dense bias"),
    ],
)
def test_objections(call, device, reason):
    with targeting(device), pytest.raises(UserError, match=reason):
        dispatch.run(call, "flash_gpu")


def test_auto_does_not_take_it_unproven():
    assert ranking(random_call(8), H100) == [Choice("cudnn"), Choice("blockwise")]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_on_a_gpu(seed):
    assert_matches_float64(hopper.BACKEND.run, drawn_call(seed, (1, 200, 1024, 1500, 2049)))
