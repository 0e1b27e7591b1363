"""The matmuls and attention calls of a forward pass, read from its trace. So they are known for any family."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jaxformer.kernels.call import AttentionCall
from jaxformer.kernels.dispatch import choosing_only
from jaxformer.models.network import Network
from jaxformer.training.compiled import CompiledSteps
from jaxformer.training.step import eval_step


class Matmul(NamedTuple):
    """One matmul, counted over the whole batch and over all passes of the loops around it."""

    flops: float
    input_bytes: int
    output_bytes: int
    axes: tuple[str | None, ...]  # The logical axes of its weight. Empty if it has none.
    in_model: bool  # False for a matmul of the loss.

    @property
    def writes_stream(self) -> bool:
        """Whether it ends a branch of a block, as attention's and a feed-forward's last projection do."""
        return self.axes[-1:] == ("width",)

    @property
    def of_experts(self) -> bool:
        return "experts" in self.axes


def forward_pass(compiled: CompiledSteps) -> tuple[list[Matmul], list[AttentionCall]]:
    """Layers are unrolled here, so that each matmul's scope is the path of its weight."""
    model = dataclasses.replace(compiled.static.model, scan_layers=False, remat="none")
    forward = partial(eval_step, dataclasses.replace(compiled.static, model=model))
    with compiled.tracing(), choosing_only() as calls:
        traced = jax.make_jaxpr(forward)(compiled.abstract_state.params, *compiled.abstract_inputs)
    axes = {path.rpartition("/")[0]: x.axes for path, x in compiled.layout.plain.items() if path.endswith("/kernel")}
    return list(_matmuls(traced.jaxpr, "", 1, axes)), calls


def _matmuls(jaxpr: Any, scope: str, times: int, axes: dict[str, tuple[str | None, ...]]) -> Iterator[Matmul]:
    for equation in jaxpr.eqns:
        path = f"{scope}/{equation.source_info.name_stack}".strip("/")
        if equation.primitive.name == "dot_general":
            x, y = equation.invars[0].aval, equation.outvars[0].aval
            inner = math.prod(x.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
            root, _, module = path.partition("/")
            sizes = (times * each.size * each.dtype.itemsize for each in (x, y))
            yield Matmul(2.0 * times * y.size * inner, *sizes, axes.get(module, ()), root == Network.__name__)  # type: ignore[call-arg,arg-type]
        passes = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner_jaxpr in jaxprs_in_params(equation.params):
            yield from _matmuls(inner_jaxpr, path, times * passes, axes)
