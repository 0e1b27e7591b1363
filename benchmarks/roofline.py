"""Each operation of a workload on one CPU core: its shape, its time, and the least time that the core would need.

That bound is the larger of its FLOPs at the rate of a large matmul and its bytes at the rate of an addition in cache.
On one core no two operations overlap, so their times add up to the step's.
"""

import argparse
import math
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from workloads import Work, cases

from jaxformer.parallel import runtime

WARM_UP = 3  # Calls. The first compiles, and the next ones still grow the heap.
SECONDS = 2.0  # A short workload is repeated for so long.
IN_CACHE = 2**16  # Floats that fit in any core's own cache.
_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\w+\[[\d,]*\]")
_FREE = ("parameter", "constant", "bitcast", "broadcast")


class Operation(NamedTuple):
    name: str
    flops: int  # Of its matmuls.
    size: int  # Bytes read and written.


def _sides(shape: str) -> list[int]:
    return [int(side) for side in re.findall(r"\d+", shape.partition("[")[2].partition("]")[0])]


def _bytes(shapes: str) -> int:
    found = re.findall(r"[a-z]+(\d*)(\[[\d,]*\])", shapes)
    return sum(math.prod(_sides(sides)) * int(bits or 8) // 8 for bits, sides in found)


def operations(hlo: str) -> Iterator[tuple[str, Operation]]:
    """The instructions of an optimised HLO module, by name. A fusion is described by what it holds."""
    bodies = {name: _INSTRUCTION.findall(body) for name, body in _COMPUTATION.findall(hlo)}
    shapes = {name: shape for body in bodies.values() for name, shape, *_ in body}
    # A loop's state is a tuple, whose element 3 is written `%name#3`.
    shapes |= {f"{name}#{i}": part for name, shape in shapes.items() for i, part in enumerate(_ARRAY.findall(shape))}
    for instruction in (each for body in bodies.values() for each in body):
        name, shape, kind, operands, rest = instruction
        if kind in ("while", "call", "conditional"):  # They only wrap others.
            continue
        parts = bodies[re.findall(r"calls=%([^\s,]+)", rest)[0]] if kind == "fusion" else [instruction]
        flops, products = 0, []
        for _, result, _, factors, attributes in (part for part in parts if part[2] == "dot"):
            left = _sides(shapes[re.findall(r"%([^\s,]+)", factors)[0]])
            inner = int(re.findall(r"lhs_contracting_dims=\{(\d+)", attributes)[0])
            *batch, rows, columns = [1, 1, *_sides(result)]
            flops += 2 * math.prod(batch) * rows * columns * left[inner]
            count = f"{math.prod(batch)} of " if math.prod(batch) > 1 else ""
            order = "" if inner == len(left) - 1 else ", left side transposed"
            products.append(f"matmul, {count}{rows} x {left[inner]} x {columns}{order}")
        kinds = list(dict.fromkeys(part[2] for part in parts if part[2] not in _FREE)) or ["fill"]
        label = "; ".join(products) or f"{', '.join(kinds[:4])}{', ...' * (len(kinds) > 4)}: {_sides(shape)}"
        read = sum(_bytes(shapes.get(each, "")) for each in re.findall(r"%([^\s,]+)", operands))
        # A slice touches only a part of its operand, and an update in place only a part of its result.
        partial = {"slice", "dynamic-slice", "gather", "dynamic-update-slice", "scatter"} & set(kinds)
        yield name, Operation(label, flops, 0 if partial else read + _bytes(shape))


def least_seconds(function: Callable[[], object]) -> float:
    def once() -> float:
        started = time.perf_counter()
        jax.block_until_ready(function())
        return time.perf_counter() - started

    return min(once() for _ in range(5))


def bytes_per_second(passes: int = 2000) -> float:
    add = jax.jit(lambda x, y: jax.lax.fori_loop(0, passes, lambda _, x: x + y, x))
    vector = jnp.ones(IN_CACHE // 2)
    return 3 * vector.nbytes * passes / least_seconds(lambda: add(vector, vector))


def traced(work: Work, folder: Path, dumps: Path) -> tuple[float, list[tuple[Operation, float]], int]:
    """The seconds of one call, each operation that ran with its seconds, and the number of calls."""
    for _ in range(WARM_UP):
        work()
    options, calls = jax.profiler.ProfileOptions(), 0
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        started = time.perf_counter()
        while (seconds := time.perf_counter() - started) < SECONDS:
            work()
            calls += 1
    trace = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    programs, found = dict[int, dict[str, Operation]](), []
    for event in (event for plane in trace.planes for line in plane.lines for event in line.events):
        if "hlo_op" in (stats := dict(event.stats)):
            if (program := int(stats["program_id"])) not in programs:
                [dump] = dumps.glob(f"module_{program:04}.*cpu_after_optimizations.txt")
                programs[program] = dict(operations(dump.read_text()))
            if operation := programs[program].get(event.name):
                found.append((operation, event.duration_ns / 1e9))
    return seconds / calls, found, calls


def show(name: str, work: Work, scratch: Path, most: int) -> None:
    whole, found, calls = traced(work, scratch / "traces" / name, scratch / "hlo")
    peak, bandwidth = runtime.peak_flops(jax.devices(), "float32"), bytes_per_second()
    groups = defaultdict[str, np.ndarray](lambda: np.zeros(3))
    for each, seconds in found:
        figures = np.array([1, seconds, max(each.flops / peak, each.size / bandwidth)]) / calls
        for group in (each.name, "All matmuls" if each.flops else "All other operations"):
            groups[group] += figures
    print(f"\n{name}: {1000 * whole:,.1f} ms, at {peak / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s at best\n")
    print("| Operation | Calls | ms | Of the time | Of the roofline |\n|---|---|---|---|---|")
    for group, (count, seconds, bound) in sorted(groups.items(), key=lambda item: -item[1][1])[: most + 2]:
        share = f"{bound / seconds:.0%}" if bound else "-"
        print(f"| {group} | {count:.0f} | {1000 * seconds:,.2f} | {seconds / whole:.1%} | {share} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        known = cases(Path(scratch))
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("names", nargs="*", default=list(known), help=", ".join(known))
        parser.add_argument("--most", type=int, default=15, help="rows of each table")
        arguments = parser.parse_args()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={scratch}/hlo"
        jax.config.update("jax_enable_compilation_cache", False)  # A cached program is not dumped.
        runtime.keep_freed_memory()
        for name in arguments.names:
            show(name, known[name](), Path(scratch), arguments.most)


if __name__ == "__main__":
    main()
