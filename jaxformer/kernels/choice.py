"""The backends, and the order in which `auto` tries them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from jaxformer.core.errors import UserError
from jaxformer.kernels import blockwise, cudnn, hopper, results, splash, tokamax, tpu
from jaxformer.kernels.backend import Backend
from jaxformer.kernels.call import AttentionCall
from jaxformer.kernels.results import Choice, RaceResult
from jaxformer.parallel.target import Target

BACKENDS: dict[str, Backend] = {
    "cudnn": cudnn.BACKEND,
    "splash": splash.BACKEND,
    "flash_gpu": hopper.BACKEND,
    "flash_tpu": tpu.BACKEND,
    "tokamax": tokamax.BACKEND,
    "blockwise": blockwise.BACKEND,
    "reference": blockwise.REFERENCE,
}
# Their makers test these on that hardware. Our own kernels must first pass a check there (see `kernel_bench`).
PROVEN = {"gpu": "cudnn", "tpu": "splash"}
FALLBACK = "blockwise"  # It serves every call.

_expecting_checks: ContextVar[bool] = ContextVar("expecting_checks", default=False)


def kind_of(call: AttentionCall) -> str:
    """The key by which calls are grouped. All calls of one kind use the same backend."""
    mask = call.mask
    features = {
        "causal": mask.causal,
        "window": mask.window is not None,
        "packed": mask.query_segments is not None,
        "prefix": mask.prefix is not None,
        "global": mask.global_keys is not None,
        "shared": mask.shared,
        "cross": call.q.shape[1] != call.k.shape[1],
        "alibi": call.slopes is not None,
        "bias": call.bias is not None,
        "softcap": call.softcap is not None,
        "sinks": call.sinks is not None,
        "dropout": call.drops,
    }
    return " ".join([str(call.q.dtype), f"dim={call.q.shape[3]}", *(name for name, has in features.items() if has)])


def choose(call: AttentionCall, backend: str, device: Target, ring: bool, earlier: Choice | None = None) -> Choice:
    if backend != "auto" and backend not in BACKENDS:
        raise UserError(f"There is no attention backend {backend!r}. Choose from auto, {', '.join(BACKENDS)}.")
    recorded = [earlier] if earlier else []
    if backend == "auto":
        candidates = recorded + ranking(call, device)
        able = [choice for choice in candidates if not _objection(BACKENDS[choice.backend], call, device)]
        if not able:
            raise UserError(
                f"On {device.kind}, the {FALLBACK} attention backend gave a wrong answer for `{kind_of(call)}`, and no"
                f" other can serve it. Change the version of JAX, or delete {results.path_for(device.kind)} and run"
                " `jaxformer bench attention` again. model.attention_backend=reference also serves, with memory that"
                " grows with the square of the length."
            )
        # A backend that cannot join a ring would gather the whole row on every device.
        return min(able, key=lambda choice: ring and not BACKENDS[choice.backend].flash)
    if objection := _objection(BACKENDS[backend], call, device):
        raise UserError(f"The {backend} attention backend cannot serve this call: {objection}. Use auto.")
    candidates = [*recorded, *_results(device).get(kind_of(call), RaceResult()).ranking]
    return next((choice for choice in candidates if choice.backend == backend), Choice(backend))


def _objection(backend: Backend, call: AttentionCall, device: Target) -> str | None:
    if call.mask.shared and backend.platform:
        return "it has no keys that all documents share, as those of a trained prompt or prefix are"
    return backend.objection(call, device)


def ranking(call: AttentionCall, device: Target) -> list[Choice]:
    """What `auto` may take, best first."""
    result = _results(device).get(kind_of(call), RaceResult())
    defaults = [name for platform, name in PROVEN.items() if platform == device.platform]
    if _expecting_checks.get() and device.platform == "gpu":  # Where they cannot serve, they object.
        defaults += ["flash_gpu", "tokamax"]
    defaults = [name for name in defaults if name not in result.crashed]
    ranked = [*result.ranking, *(Choice(name) for name in [*defaults, FALLBACK] if name not in result.wrong)]
    packed = call.mask.query_segments is not None
    return [choice for choice in ranked if BACKENDS[choice.backend].skips_documents or not packed]


@contextlib.contextmanager
def expecting_checks() -> Iterator[None]:
    """For an absent GPU: `auto` takes what it will most likely take there, once the kernels have passed their check."""
    token = _expecting_checks.set(True)
    try:
        yield
    finally:
        _expecting_checks.reset(token)


def _results(device: Target) -> dict[str, RaceResult]:
    def possible(choice: Choice) -> bool:
        backend = BACKENDS.get(choice.backend)
        return bool(
            backend and backend.platform in (None, device.platform) and choice.blocks in (None, *backend.block_sizes)
        )

    stored = results.in_force(device.kind)
    return {kind: result._replace(ranking=tuple(filter(possible, result.ranking))) for kind, result in stored.items()}
