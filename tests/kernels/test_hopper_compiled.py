"""Our Hopper kernel, compiled down to machine code for an absent H100."""

import ctypes
import itertools
import re

import jax
import pytest
from hopper_support import H100, random_call, with_gradients
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxformer.kernels import hopper
from jaxformer.parallel.target import targeting
from jaxformer.planning.topology import devices_of

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.slow]

MASKS = {"causal": {"causal": True}, "window": {"window": 500}, "packed": {"segments": "sorted"}}
JOINED = ["+".join(names) for count in (3, 2, 1) for names in itertools.combinations(MASKS, count)]
NO_SPILLS = {"forward": 0, "dq": 0, "dkv": 0}


@pytest.fixture
def spills(monkeypatch, capfd):
    """Compiles a function for an H100, and gives the bytes that ptxas says each kernel spills."""

    def compiled(function, call):
        gpu = NamedSharding(Mesh(devices_of("h100-1"), "gpu"), PartitionSpec())
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=gpu), call)
        with targeting(H100):
            jax.jit(function).lower(shapes).compile()
        ctypes.CDLL(None).fflush(None)
        report = re.findall(r"for flash_([a-z]+)\w*\n.* (\d+) bytes spill stores", "".join(capfd.readouterr()))
        return {kernel: int(stored) for kernel, stored in report}

    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    was_caching = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program never meets ptxas.
    compilation_cache.reset_cache()
    yield compiled
    jax.config.update("jax_enable_compilation_cache", was_caching)
    compilation_cache.reset_cache()


def both_passes(call):
    return with_gradients(hopper.BACKEND.run, call, call.q)


def masked(mask, length=4096, heads=(16, 4), **options):
    options |= {key: value for name in mask.split("+") for key, value in MASKS.get(name, {}).items()}
    return random_call(length, heads=heads, batch=2, **options)


@pytest.mark.sampled(27)
@pytest.mark.parametrize("blocks", hopper.BLOCK_SIZES, ids=str)
@pytest.mark.parametrize("mask", [*JOINED, "full"])
@pytest.mark.parametrize("dim", [128, 64])
def test_no_register_spills(spills, dim, mask, blocks):
    # Some block sizes share a kernel, and a process compiles a kernel only once. Another length makes it a new one.
    length = 4096 >> hopper.BLOCK_SIZES.index(blocks)
    assert spills(both_passes, masked(mask, length, dim=dim, blocks=blocks)) == NO_SPILLS


@pytest.mark.sampled(12)
@pytest.mark.parametrize("mask", ["causal+window+packed", "causal"])
@pytest.mark.parametrize(
    ("length", "heads", "dtype"),
    [(3000, (12, 4), "bfloat16"), (1024, (12, 12), "float16"), (8192, (28, 4), "bfloat16")],
    ids=str,
)
@pytest.mark.parametrize("dim", [128, 64])
def test_nor_do_sizes_that_are_no_powers_of_two(spills, dim, length, heads, dtype, mask):
    assert spills(both_passes, masked(mask, length, heads, dim=dim, dtype=dtype)) == NO_SPILLS


def test_nor_does_a_stack_of_trials(spills):
    stack = jax.tree.map(lambda x: x[None].repeat(3, 0), masked("causal+packed", 512))
    assert spills(jax.vmap(both_passes), stack) == NO_SPILLS


def test_spills_would_be_seen(spills, monkeypatch):
    monkeypatch.setattr("jaxformer.kernels.hopper.pipeline.WORKER_REGISTERS", 176)
    assert spills(both_passes, masked("causal", 640, dim=128))["dkv"] > 0
