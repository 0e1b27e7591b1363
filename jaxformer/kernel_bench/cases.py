"""The calls that the benchmark makes, and how much work each one is."""

from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxformer.kernels.call import AttentionCall, Mask
from jaxformer.kernels.choice import kind_of

FEATURES = ("full", "causal", "window", "packed", "prefix", "cross", "alibi", "softcap", "sinks")
MIN_LENGTH, MAX_LENGTH, MOST_TOKENS = 32, 8192, 16384  # The last two bound the time and memory of a run's own case.


class Case(NamedTuple):
    mask: str  # Some of FEATURES, joined by "+".
    dim: int
    dtype: str
    length: int
    batch: int
    heads: int
    kv_heads: int
    window: int  # Also the mean length of a packed document.

    @classmethod
    def like(cls, call: AttentionCall) -> "Case":
        """A case with the call's mask, dtype and heads, and about its size."""
        (batch, queries, heads, dim), (_, keys, kv_heads, _) = call.q.shape, call.k.shape
        named = [feature for feature in kind_of(call).split() if feature in FEATURES]
        length = min(max(queries, keys) + -max(queries, keys) % MIN_LENGTH, MAX_LENGTH)
        # With a window of 1, or documents of one token, the gradient of the queries would be zero and check nothing.
        window = min(max(call.mask.window or min(length // 2, 1024), 8), length)
        batch = min(batch, MOST_TOKENS // length)
        return cls("+".join(named) or "full", dim, str(call.q.dtype), length, batch, heads, kv_heads, window)

    def has(self, feature: str) -> bool:
        return feature in self.mask.split("+")

    @property
    def queries(self) -> int:
        return self.length // 2 if self.has("cross") else self.length

    def small(self) -> "Case":
        """A version of this case that is cheap enough to check in full, and whose length no block size divides."""
        length, kv_heads = min(self.length, 1200) - 8, min(self.kv_heads, 2)
        heads = kv_heads * min(self.heads // self.kv_heads, 2)
        window = min(self.window, length // 4)
        return self._replace(length=length, batch=2, heads=heads, kv_heads=kv_heads, window=window)

    def call(self) -> AttentionCall:
        """The attention call, with NumPy inputs that are the same each time."""
        q = self._noise(0, self.queries, self.heads)
        k, v = (self._noise(seed, self.length, self.kv_heads) for seed in (1, 2))
        softcap = 2.0 if self.has("softcap") else None  # Low enough to matter to these logits.
        slopes = np.geomspace(0.5, 2**-8, self.heads, dtype=np.float32) if self.has("alibi") else None
        sinks = np.linspace(4, 0, self.heads, dtype=np.float32) if self.has("sinks") else None
        return AttentionCall(q, k, v, self._mask(), softcap=softcap, scale=self.dim**-0.5, slopes=slopes, sinks=sinks)  # type: ignore[arg-type]

    def d_out(self) -> np.ndarray:
        return self._noise(3, self.queries, self.heads)

    def flops(self) -> float:
        """Two matmuls forward and five backward, over only the pairs that the mask lets through."""
        mask, places = self._mask(), np.arange(self.length - self.queries, self.length)
        start, stop = np.zeros((self.batch, self.queries), int), np.full((self.batch, self.queries), self.length)
        if mask.causal:
            stop = np.minimum(stop, np.maximum(places + 1, 0 if mask.prefix is None else mask.prefix.sum(1)[:, None]))
        if mask.window is not None:
            start, stop = np.maximum(start, places - mask.window + 1), np.minimum(stop, places + mask.window)
        for row, ids in enumerate(() if mask.key_segments is None else np.asarray(mask.key_segments)):
            first, after = (np.searchsorted(ids[ids > 0], ids[places], side) for side in ("left", "right"))  # type: ignore[call-overload]
            start[row], stop[row] = np.maximum(start[row], first), np.minimum(stop[row], after)
        return 7 * 2 * self.dim * self.heads * float(np.maximum(stop - start, 0).sum())

    def _mask(self) -> Mask:
        rng, shape = np.random.default_rng(4), (self.batch, self.length)
        arrays: dict = {}
        if self.has("packed"):
            ids = 1 + (rng.random(shape) < 1 / self.window).cumsum(1, dtype=np.int32)
            ids[:, -max(1, self.length // 100) :] = 0
            arrays = {"query_segments": ids[:, -self.queries :], "key_segments": ids}
        if self.has("prefix"):
            arrays["prefix"] = np.arange(self.length) < rng.integers(1, self.length // 2, (self.batch, 1))
        return Mask(self.has("causal"), self.window if self.has("window") else None, **arrays)

    def _noise(self, seed: int, length: int, heads: int) -> np.ndarray:
        shape = self.batch, length, heads, self.dim
        return _normal(seed, int(np.prod(shape)), self.dtype).reshape(shape)


@lru_cache(maxsize=16)
def _normal(seed: int, size: int, dtype: str) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(size, np.float32).astype(jnp.dtype(dtype))
