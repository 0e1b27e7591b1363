"""Attention and its gradients by their formulas, in float64 NumPy. It shares no code with any backend."""

from typing import Any, NamedTuple

import numpy as np

from jaxformer.kernels.call import MASKED, AttentionCall

TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}


class Expected(NamedTuple):
    out: np.ndarray
    dq: np.ndarray
    dk: np.ndarray
    dv: np.ndarray
    log_sum: np.ndarray  # [batch, heads, queries]


def expected(call: AttentionCall, d_out: Any, query_mask: np.ndarray | None = None) -> Expected:
    """The reference output and gradients, for a call without a dense bias, dropout or global tokens.

    `query_mask` is [batch, queries, heads]. Any query that it leaves out counts as one that sees no key.
    """
    q, k, v, d_out = (np.asarray(x).astype(np.float64) for x in (call.q, call.k, call.v, d_out))
    (batch, queries, heads, _), group = q.shape, q.shape[2] // k.shape[2]
    result = Expected(
        np.zeros(d_out.shape),
        np.zeros(q.shape),
        np.zeros(k.shape),
        np.zeros(v.shape),
        np.full((batch, heads, queries), MASKED),
    )
    for row, head in np.ndindex(batch, heads):
        chosen = np.arange(queries) if query_mask is None else np.flatnonzero(query_mask[row, :, head])
        of_queries, of_keys = (row, chosen, head), (row, slice(None), head // group)
        logits, slope = call.scale * q[of_queries] @ k[of_keys].T, call.scale
        if call.softcap is not None:
            squashed = np.tanh(logits / call.softcap)
            logits, slope = call.softcap * squashed, call.scale * (1 - squashed**2)
        if call.slopes is not None:
            logits -= float(np.asarray(call.slopes)[head]) * abs(_distances(call, chosen))
        logits = np.where(visible(call, row, chosen), logits, -np.inf)
        sink = -np.inf if call.sinks is None else float(np.asarray(call.sinks)[head])
        peak = logits.max(-1, keepdims=True, initial=max(sink, MASKED))
        odds = np.exp(logits - peak)
        total = np.maximum(odds.sum(-1, keepdims=True) + np.exp(sink - peak), 1)  # It is 0 with no key.
        weights = odds / total
        d_weights = d_out[of_queries] @ v[of_keys].T
        d_products = slope * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        result.out[of_queries] = weights @ v[of_keys]
        result.dq[of_queries] = d_products @ k[of_keys]
        result.dk[of_keys] += d_products.T @ q[of_queries]
        result.dv[of_keys] += weights.T @ d_out[of_queries]
        result.log_sum[row, head, chosen] = (peak + np.log(total))[:, 0]
    return result


def visible(call: AttentionCall, row: int, queries: np.ndarray) -> np.ndarray:
    """[queries, keys]: which keys these queries of one row see."""
    mask, distance = call.mask, _distances(call, queries)
    seen = np.ones(distance.shape, bool)
    if mask.causal:
        seen = (distance >= 0) | (mask.prefix is not None and np.asarray(mask.prefix)[row])
    if mask.window is not None:
        seen &= abs(distance) < mask.window
    if mask.query_segments is not None:
        of_query = np.asarray(mask.query_segments)[row, queries, None]
        seen &= (of_query == np.asarray(mask.key_segments)[row]) & (of_query != 0)
    return seen


def _distances(call: AttentionCall, queries: np.ndarray) -> np.ndarray:
    return queries[:, None] + call.shift - np.arange(call.k.shape[1])
