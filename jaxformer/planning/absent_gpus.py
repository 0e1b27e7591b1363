"""GPUs that XLA can compile for with no GPU and no driver present. Nothing can run on them."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies
from jax.extend.mlir import ir

from jaxformer.core.errors import UserError
from jaxformer.parallel.runtime import Chip

GPUS_PER_HOST = 8

# Autotuning would time kernels on the device. Mocking lets through a call whose library needs a driver.
COMPILER_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_mock_custom_calls": True,
}

# By compute capability: KiB of shared memory and float32 units in a multiprocessor, MiB of L2 cache, and NVLinks.
_GENERATIONS = {8: (164, 64, 40, 12), 9: (228, 128, 50, 18), 10: (228, 128, 126, 18)}


def gpu_devices(chip: Chip, count: int) -> list[Any]:
    if not (plugins := installed_plugins()):
        raise UserError(
            f"Compiling for {chip.kind} GPUs needs XLA's GPU compiler, which runs on Linux and needs no GPU. In the"
            ' jaxformer folder, run: pip install ".[cuda]"'
        )
    shape = f"1x{max(count // GPUS_PER_HOST, 1)}x{min(count, GPUS_PER_HOST)}"

    def described() -> list[Any]:
        return topologies.get_topology_desc(chip.kind, "cuda", target_config=_target(chip), topology=shape).devices

    try:
        return described()
    except NotImplementedError:
        # JAX started before jaxformer was imported, and dropped the plugin for lack of a driver.
        importlib.import_module(plugins[0]).initialize()
        return described()


def compile_without_gpu(traced: Any, options: dict[str, Any] | None = None, device: Any = None) -> Any:
    """Compiles what `jax.jit(...).trace` gave for absent GPUs. Mosaic kernels are for `device`, or else for Hopper."""
    with _cudnn_as_opaque_call(), jax.default_device(device):
        lowered = traced.lower()
    if device is not None and float(device.compute_capability) != 9:
        lowered.compiler_ir().operation.walk(_mosaic_as_opaque_call)
    return lowered.compile((options or {}) | COMPILER_OPTIONS)


def _mosaic_as_opaque_call(operation: Any) -> ir.WalkResult:
    """With no driver, Mosaic assembles only for Hopper, and one try for another GPU spoils that for the process."""
    if operation.name == "stablehlo.custom_call":
        name = operation.attributes["call_target_name"].value
        if name.startswith("mosaic_gpu"):
            operation.attributes["call_target_name"] = ir.StringAttr.get(f"{name}_planned", operation.context)
    return ir.WalkResult.ADVANCE


@contextlib.contextmanager
def _cudnn_as_opaque_call() -> Iterator[None]:
    """cuDNN plans its attention with the driver. Under another name the call keeps all but cuDNN's own workspace."""
    from jax._src.cudnn.fused_attention_stablehlo import _custom_name_maps as names

    with mock.patch.dict(names, {kind: name.replace("__cudnn$", "planned_") for kind, name in names.items()}):
        yield


def installed_plugins() -> list[str]:
    names = ("jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12") if importlib.util.find_spec("jax_plugins") else ()
    return [name for name in names if importlib.util.find_spec(name)]


def _target(chip: Chip) -> str:
    """XLA's GpuTargetConfigProto, with the facts that its passes read."""
    major = int(chip.capability)
    shared, units, cache, links = _GENERATIONS[major]
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {chip.kind}"
        gpu_device_info {{
            name: "NVIDIA {chip.kind}"
            device_vendor: "NVIDIA Corporation"
            cuda_compute_capability {{ major: {major} {features} }}
            device_memory_size: {int(chip.memory)}
            memory_bandwidth: {int(chip.bandwidth)}
            device_interconnect_info {{ active_links: {links} }}
            core_count: {chip.multiprocessors}
            fpus_per_core: {units}
            clock_rate_ghz: {1.41 if major == 8 else 1.98}
            l2_cache_size: {cache * 2**20}
            shared_memory_per_core: {shared * 1024}
            shared_memory_per_block_optin: {(shared - 1) * 1024}
            shared_memory_per_block: 49152
            reserved_shared_memory_per_block: 1024
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            max_blocks_per_multiprocessor: 32
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: 2048
            thread_dim_limit_x: 1024
            thread_dim_limit_y: 1024
            thread_dim_limit_z: 64
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            runtime_version: "12.9.0"
            driver_version: "12.9.0"
            compile_time_toolkit_version: "12.9.0"
            dnn_version: "9.23.0"
        }}
    """
