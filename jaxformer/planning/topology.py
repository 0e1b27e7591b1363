"""Hardware by name, and its devices, which can be compiled for in their absence."""

import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from jax.experimental import topologies

from jaxformer.core.errors import UserError, suggestion
from jaxformer.parallel.runtime import CHIPS, Chip
from jaxformer.parallel.target import Target
from jaxformer.planning.absent_gpus import GPUS_PER_HOST, gpu_devices

GPU_MEMORY_FRACTION = 0.75  # What JAX takes of a GPU's memory, unless one of these variables says otherwise.
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_BELOW_A_CUBE = ("2x2x1", "2x2x2", "2x2x4", "2x4x4")
_POD_CHIPS = {"v4": 4096, "v5p": 8960}  # These two are three-dimensional, and their names count cores: two a chip.


class Topology(NamedTuple):
    name: str
    family: str  # A key of CHIPS.
    shape: tuple[int, ...]  # A TPU slice's sides, or the number of GPUs.

    @property
    def chip(self) -> Chip:
        return CHIPS[self.family]

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def is_tpu(self) -> bool:
        return not self.chip.capability

    @property
    def bytes_available(self) -> int:
        return int(self.chip.memory * (1 if self.is_tpu else gpu_memory_fraction()))

    @property
    def target(self) -> Target:
        kind = self.chip.kind
        return Target("tpu", kind) if self.is_tpu else Target("gpu", f"NVIDIA {kind}", self.chip.capability)


def gpu_memory_fraction() -> float:
    """The share that a run gets under this process's environment."""
    for name in filter(os.environ.get, _FRACTION_VARIABLES):
        if not re.fullmatch(r"0?\.\d+|1(\.0*)?", os.environ[name]):
            raise UserError(f"{name}={os.environ[name]} must be a share of the GPU's memory, such as 0.9.")
        return float(os.environ[name])
    return GPU_MEMORY_FRACTION


def topology_named(name: str) -> Topology:
    """Google's name of a slice, such as v5e-256 or v5p-128, a slice by its sides (v5p-4x4x16), or GPUs (h100-8)."""
    parts = re.fullmatch(r"(.+?)(?:-([1-9]\d*(?:x[1-9]\d*)*))?", name.strip().lower().replace("v5litepod", "v5e"))
    family, size = parts.groups() if parts else ("", None)
    if family not in CHIPS:
        raise UserError(
            f"There is no topology {name!r}.{suggestion(family, CHIPS)} Give a chip and a size: v5e-256, h100-8."
            f" The chips are {', '.join(CHIPS)}."
        )
    if CHIPS[family].capability:
        if "x" in (size or ""):
            raise UserError(f"{name} must end in a number of GPUs, as in {family}-8.")
        if (count := int(size or 1)) > GPUS_PER_HOST and count % GPUS_PER_HOST:
            raise UserError(f"There is no {name}: beyond one host, GPUs come in hosts of {GPUS_PER_HOST}.")
        return Topology(f"{family}-{count}", family, (count,))
    shapes, cores = _slices(family), 2 if family in _POD_CHIPS else 1
    # Of the shapes with as many chips, the number names the one that is nearest a cube.
    by_number = {cores * math.prod(shape): shape for shape in sorted(shapes, key=sum, reverse=True)}
    known = {str(number): shape for number, shape in by_number.items()} | {_sides(shape): shape for shape in shapes}
    if size not in known:
        usual = ", ".join(f"{family}-{number}" for number in sorted(by_number) if number & (number - 1) == 0)
        raise UserError(f"There is no slice {name}. The usual ones are {usual}.")
    return Topology(f"{family}-{size}", family, known[size])


@cache
def devices_of(name: str) -> list[Any]:
    """Of a topology such as v5e-256 or h100-8. A mesh of them can be compiled for, and nothing can run on it."""
    topology = topology_named(name)
    if not topology.is_tpu:
        return gpu_devices(topology.chip, topology.chips)
    if not (importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise UserError(
            f'Compiling for {name} needs the TPU compiler, which runs on Linux x86-64: pip install "jax[tpu]".'
        )
    with _away_from_the_cloud():
        return topologies.get_topology_desc(
            f"{topology.family}:{_sides(topology.shape)}",
            "tpu",
            chip_config_name="megacore" if topology.family in _POD_CHIPS else "default",
            chips_per_host_bounds=(2, 2, 1) if topology.chips > 1 else (1, 1, 1),
            wrap=_wraps(topology.shape),
        ).devices


def _slices(family: str) -> list[tuple[int, ...]]:
    listed = [tuple(map(int, sides.split("x"))) for sides in (_BELOW_A_CUBE if family in _POD_CHIPS else _FLAT)]
    most = _POD_CHIPS.get(family, 0)  # Larger slices are made of cubes of 4x4x4.
    return listed + [
        (x, y, z)
        for x in range(4, most // 16 + 1, 4)
        for y in range(x, most // (4 * x) + 1, 4)
        for z in range(y, most // (x * y) + 1, 4)
    ]


def _sides(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _wraps(shape: tuple[int, ...]) -> tuple[bool, ...]:
    """Which sides close into rings: a flat pod's whole sides, and every side of a slice of cubes."""
    return (*(side == 16 for side in shape), False) if len(shape) == 2 else (min(shape) >= 4,) * 3


@contextlib.contextmanager
def _away_from_the_cloud() -> Iterator[None]:
    """Answers what libtpu would ask a metadata server as it loads. Later programs do not inherit the answers."""
    settings = {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-16",  # Of this host. It has no bearing on what is compiled for.
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Its lock file guards chips, and compiling uses none.
    }
    added = settings.keys() - os.environ.keys()
    os.environ.update({name: settings[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
