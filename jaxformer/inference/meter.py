"""What using a model costs: time, tokens, FLOPs, memory and energy."""

import contextlib
import importlib
import resource
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxformer.inference.flops import forward_flops
from jaxformer.models.config import ModelConfig
from jaxformer.models.family import Lengths
from jaxformer.models.weights import Tree

RAPL = Path("/sys/class/powercap")


class Meter:
    """Measures from the moment it is made. Rates leave out the time spent compiling."""

    def __init__(self, devices: Sequence[Any] = ()) -> None:
        self.rows = Counter[Lengths]()  # How many rows of each length were run, without padding.
        self.compiling = self.running = self.generating = 0.0  # Seconds. Generating is a part of running.
        self.new_tokens = 0
        self.rounds = self.drafted = self.accepted = 0  # Of speculative decoding, summed over the rows.
        self._other_tokens, self._other_flops = 0, 0.0
        self.waits: list[float] = []  # Each batch's seconds to its first token.
        self._devices, self._started, self._energy = devices, time.perf_counter(), _joules(devices)

    def clock(self) -> float:
        return time.perf_counter() - self.compiling

    def include(self, other: "Meter", config: ModelConfig, params: Tree) -> None:
        """Adds the work of another model in the same pipeline."""
        self._other_tokens += other.tokens
        self._other_flops += forward_flops(config, params, other.rows)
        self.compiling += other.compiling
        self.running += other.running
        self.generating += other.generating
        self.new_tokens += other.new_tokens
        self.waits += other.waits
        self.rounds += other.rounds
        self.drafted += other.drafted
        self.accepted += other.accepted

    @property
    def tokens(self) -> int:
        return self._other_tokens + sum(count * lengths.tokens for lengths, count in self.rows.items())

    def report(self, config: ModelConfig, params: Tree) -> dict[str, Any]:
        spent = [after - before for before, after in zip(self._energy, _joules(self._devices), strict=False)]
        energy = sum(spent) if spent and min(spent) >= 0 else None  # A counter that wrapped says nothing.
        return {
            "device": f"{len(self._devices)} x {self._devices[0].device_kind}",
            "seconds": time.perf_counter() - self._started,
            "compile_seconds": self.compiling,
            "tokens": self.tokens,
            "tokens_per_second": self.tokens / self.running if self.running else None,
            "new_tokens": self.new_tokens,
            "new_tokens_per_second": self.new_tokens / self.generating if self.generating else None,
            "seconds_to_first_token": sum(self.waits) / len(self.waits) if self.waits else None,
            "flops": forward_flops(config, params, self.rows) + self._other_flops,
            "peak_memory_bytes": peak_memory(self._devices),
            "energy_joules": energy,
        } | self._speculation()

    def _speculation(self) -> dict[str, Any]:
        if not self.rounds:
            return {}
        rate = self.accepted / self.drafted if self.drafted else None
        return {"drafted_tokens": self.drafted, "accepted_tokens": self.accepted, "acceptance_rate": rate}


def peak_memory(devices: Sequence[Any]) -> int:
    """Since the process started: of the fullest accelerator, or else of the process."""
    peaks = [stats["peak_bytes_in_use"] for device in devices if (stats := device.memory_stats())]
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(peaks, default=process)


def _joules(devices: Sequence[Any]) -> list[float]:
    """The energy counters of whole chips, whatever else runs on them. None if the hardware shows none."""
    with contextlib.suppress(Exception):  # Most counters need a permission, and NVML has errors of its own.
        if devices[0].platform == "cpu":
            zones = [zone for zone in sorted(RAPL.glob("intel-rapl:?")) if "package" in (zone / "name").read_text()]
            return [int((zone / "energy_uj").read_text()) / 1e6 for zone in zones]
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        # With only some of a machine's GPUs in use, JAX's numbers need not be NVML's.
        if devices[0].platform == "gpu" and nvml.nvmlDeviceGetCount() == len(devices):
            handles = map(nvml.nvmlDeviceGetHandleByIndex, range(len(devices)))
            return [nvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3 for handle in handles]
    return []
