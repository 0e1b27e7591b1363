"""Calls of every kind, and ways to look at what a backend makes of them."""

import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxformer.kernel_bench.reference import TOLERANCE, expected
from jaxformer.kernels.call import AttentionCall, DistanceBias, Mask
from jaxformer.parallel.target import Target

CPU, TPU = Target("cpu", "cpu"), Target("tpu", "TPU v5 lite")
A100, H100, B200 = (Target("gpu", f"NVIDIA {name}", x) for name, x in (("A100", 8.0), ("H100", 9.0), ("B200", 10.0)))


def abstract_call(features, dtype="bfloat16", length=4096, dim=64, batch=1, heads=(2, 1)):
    has, shape = features.split(), jax.ShapeDtypeStruct
    keys = length + 256 * ("cross" in has)

    def of_both(feature, dtype):
        return [shape((batch, count), dtype) if feature in has else None for count in (length, keys)]

    window, prefix = 1000 if "window" in has else None, of_both("prefix", bool)[1]
    mask = Mask("causal" in has, window, *of_both("packed", jnp.int32), prefix, *of_both("global", bool))
    kv = shape((batch, keys, heads[1], dim), dtype)
    return AttentionCall(
        *(shape((batch, length, heads[0], dim), dtype), kv, kv, mask.replace(shared=8 * ("shared" in has))),
        bias=DistanceBias(shape((heads[0], length + keys - 1), jnp.float32)) if "relative" in has else None,
        dropout_keys=shape((batch,), jax.random.key(0).dtype) if "dropout" in has else None,
        dropout_rate=0.1,
        softcap=30.0 if "softcap" in has else None,
        slopes=shape(heads[:1], jnp.float32) if "alibi" in has else None,
    )


def both_passes(run):
    """(call, d_out) -> the output and the gradients of q, k, v and the bias. d_out is q by default."""

    def passes(call, d_out=None):
        inputs = call.q, call.k, call.v, call.bias
        out, pull = jax.vjp(lambda q, k, v, bias: run(call.replace(q=q, k=k, v=v, bias=bias)), *inputs)
        return out, *jax.tree.leaves(pull(call.q if d_out is None else d_out))

    return passes


def largest_array(function, *arguments):
    """The most elements in any array of the traced function, those within its loops and kernels included."""

    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (math.prod(getattr(x.aval, "shape", ())) for x in equation.outvars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from sizes(inner)

    return max(sizes(jax.make_jaxpr(function)(*arguments).jaxpr))


def packed_trials(ids, dtype, dim, **mask):
    """A stack of calls with segment ids [trials, batch, length], and a gradient for their outputs."""
    rng = np.random.default_rng(0)
    q, k, v, d_out = (rng.normal(size=(*ids.shape, heads, dim)).astype(jnp.dtype(dtype)) for heads in (2, 1, 1, 2))
    return AttentionCall(q, k, v, Mask(query_segments=ids, key_segments=ids, **mask), scale=dim**-0.5), d_out


def assert_right(found, call, d_out):
    right = expected(call, d_out)
    for name, actual, wanted in zip(right._fields, found, right, strict=False):
        atol = TOLERANCE[str(call.q.dtype)] * max(1, abs(wanted).max())
        np.testing.assert_allclose(np.asarray(actual, np.float64), wanted, rtol=0, atol=atol, err_msg=name)


def assert_right_when_stacked(run, calls, d_out):
    found = jax.jit(jax.vmap(both_passes(run)))(calls, d_out)
    for trial in range(len(d_out)):
        assert_right(*jax.tree.map(lambda x, trial=trial: np.asarray(x)[trial], (found, calls, d_out)))


def stacked(call, trials=3):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((trials, *x.shape), x.dtype), call)
