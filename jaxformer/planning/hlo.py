"""Collectives and matmul FLOPs, read from a compiled program's text. XLA's own counts take each loop's body once."""

import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxformer.planning.usage import Collective

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_KINDS = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


class Instruction(NamedTuple):
    result: str
    operation: str
    operands: str
    attributes: str
    backend_config: str

    def get(self, name: str) -> str:
        found = re.search(rf"\b{name}=[%\"]?([\w.>-]+)", self.attributes)
        return found[1] if found else ""

    @property
    def inputs(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.operands)

    @property
    def shape(self) -> list[int]:
        return _numbers(_ARRAY.findall(self.result)[0][1])

    @property
    def bytes(self) -> float:
        return sum(math.prod(_numbers(sides)) * int(bits or 8) / 8 for bits, sides in _ARRAY.findall(self.result))


Computation = dict[str, Instruction]  # By name. The last is its result.


class Program:
    """What one device runs. A loop of unknown length counts once and a branch not at all, so totals are bounds."""

    def __init__(self, text: str, devices: int) -> None:
        self.devices, self.computations = devices, dict[str, Computation]()
        for line in text.splitlines():
            if opening := _COMPUTATION.match(line):
                current = self.computations[opening[2]] = {}
                if opening[1]:
                    self.entry = opening[2]
            elif self.computations:
                head, _, backend_config = line.partition(", backend_config=")
                if found := _INSTRUCTION.match(head):
                    current[found[1]] = Instruction(found[2], found[3], found[4], found[5] or "", backend_config)

    def flops(self) -> float:
        """The FLOPs of the matmuls. Those inside custom kernels cannot be seen."""
        walk = self._walk(self.entry, self.entry, 1)
        return sum(times * _flops(instruction, self.computations[name]) for instruction, name, _, times in walk)

    def collectives(self) -> list[Collective]:
        found, chains = [], set()
        for instruction, name, body, times in self._walk(self.entry, self.entry, 1):
            kind = instruction.operation.removesuffix("-start")
            # A collective that runs behind other work is repeated in each fusion that carries it along.
            chain = body, instruction.get("channel_id"), instruction.get("chain_id")
            if kind not in _KINDS or (chain[2] and chain in chains):
                continue
            chains.add(chain)
            size, group = sum(self.computations[name][x].bytes for x in instruction.inputs), self._group(instruction)
            if kind == "collective-permute":
                pairs = re.findall(r"\{(\d+),(\d+)\}", instruction.attributes)
                size *= sum(source != target for source, target in pairs) / self.devices
            kind = "reduce-scatter" if name.startswith("all-reduce-scatter") else kind
            found.append(Collective(kind, times, size * group if kind == "all-gather" else size, group))
        return found

    def _walk(self, name: str, body: str, times: int) -> Iterator[tuple[Instruction, str, str, int]]:
        """Each instruction with its computation, the loop body around that, and how often it runs."""
        for instruction in self.computations[name].values():
            yield instruction, name, body, times
            if instruction.operation == "while":
                inner = instruction.get("body")
                yield from self._walk(inner, inner, times * self._trips(instruction, self.computations[name]))
            elif instruction.operation in ("fusion", "call", "async-start"):
                yield from self._walk(instruction.get("calls") or instruction.get("to_apply"), body, times)

    def _trips(self, loop: Instruction, around: Computation) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.backend_config):
            return int(known[1])
        condition, body = (self.computations[loop.get(part)] for part in ("condition", "body"))
        *_, test = condition.values()
        *_, carried = body.values()
        if test.get("direction") != "LT" or not (index := condition[test.inputs[0]].get("index")):
            return 1
        start = _added(around, around[loop.inputs[0]].inputs[int(index)])
        stop, step = _added(condition, test.inputs[1]), _added(body, carried.inputs[int(index)])
        return max(len(range(start, stop, step)), 1) if step else 1

    def _group(self, collective: Instruction) -> int:
        """`replica_groups` has three spellings: lists, an array's shape, and a mesh's axes."""
        text = collective.attributes.partition("replica_groups=")[2]
        if listed := re.match(r"\{\{([\d,]+)\}", text):
            return len(_numbers(listed[1]))
        if shaped := re.match(r"\[\d+,(\d+)\]", text):
            return int(shaped[1])
        if named := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", text):
            sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
            axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
            return math.prod(int(part or sizes[axis]) for axis, part in axes)
        return self.devices


def _added(computation: Computation, name: str) -> int:
    """The sum of the constants in a counter."""
    instruction = computation[name]
    if instruction.operation == "constant":
        return int(instruction.operands)
    return sum(_added(computation, x) for x in instruction.inputs) if instruction.operation in ("add", "copy") else 0


def _flops(instruction: Instruction, computation: Computation) -> float:
    """For a TPU the compiler turns every matmul into a convolution, and for a GPU most into calls of cuBLAS."""
    if instruction.operation == "convolution":
        return _convolution_flops(instruction, computation)
    if instruction.operation == "dot":
        found = re.search(r"lhs_contracting_dims=\{(.*?)\}", instruction.attributes)
        summed = _numbers(found[1] if found else "")
    elif re.search(r'custom_call_target="__cublas(?!\$triangularSolve)', instruction.attributes):
        numbers = json.loads(instruction.backend_config)["gemm_backend_config"]["dot_dimension_numbers"]
        summed = [int(axis) for axis in numbers["lhs_contracting_dimensions"]]
    else:
        return 0
    left = computation[instruction.inputs[0]].shape
    return 2.0 * math.prod(instruction.shape) * math.prod(left[axis] for axis in summed)


def _convolution_flops(convolution: Instruction, computation: Computation) -> float:
    """A batch axis becomes a window that is mostly holes and padding, so only the places that meet data count."""
    shapes = [*(computation[x].shape for x in convolution.inputs), convolution.shape]
    labels = re.split("_|->", convolution.get("dim_labels"))
    data, kernel, out = (dict(zip(*pair, strict=True)) for pair in zip(labels, shapes, strict=True))
    products = out["b"] * out["f"] * kernel["i"]
    for axis in filter(str.isdigit, kernel):
        stride, pad, holes, spacing = (
            int(text.split("x")[int(axis)].partition("_")[0]) if (text := convolution.get(name)) else default
            for name, default in (("stride", 1), ("pad", 0), ("lhs_dilate", 1), ("rhs_dilate", 1))
        )
        places = stride * np.arange(out[axis])[:, None] + spacing * np.arange(kernel[axis]) - pad
        products *= int(((places >= 0) & (places % holes == 0) & (places < holes * data[axis])).sum())
    return 2.0 * products


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]
