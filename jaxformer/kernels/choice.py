"""The backends, and the order in which `auto` tries them."""

import jax

from jaxformer.errors import UserError
from jaxformer.kernels import blockwise, cudnn, hopper, results, splash, tpu
from jaxformer.kernels.backend import Backend
from jaxformer.kernels.call import AttentionCall
from jaxformer.kernels.results import Choice, Result
from jaxformer.parallel.target import Target

BACKENDS: dict[str, Backend] = {
    "cudnn": cudnn.BACKEND,
    "splash": splash.BACKEND,
    "flash_gpu": hopper.BACKEND,
    "flash_tpu": tpu.BACKEND,
    "blockwise": blockwise.BACKEND,
    "reference": blockwise.REFERENCE,
}
# Their makers run these on that hardware. Our own kernels must first pass `jaxformer bench attention` there.
PROVEN = {"gpu": "cudnn", "tpu": "splash"}
FALLBACK = "blockwise"  # It serves every call.


def kind_of(call: AttentionCall) -> str:
    """Calls of one kind get one choice."""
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
        "dropout": call.drops,
    }
    return " ".join([str(call.q.dtype), f"dim={call.q.shape[3]}", *(name for name, has in features.items() if has)])


def choose(call: AttentionCall, backend: str, device: Target, ring: bool, earlier: Choice | None = None) -> Choice:
    if backend != "auto" and backend not in BACKENDS:
        raise UserError(f"There is no attention backend {backend!r}. Choose from auto, {', '.join(BACKENDS)}.")
    candidates = ([earlier] if earlier else []) + ranking(call, device)
    if backend == "auto":
        able = [choice for choice in candidates if not _objection(BACKENDS[choice.backend], call, device)]
        # A backend that cannot join a ring would gather the whole row on every device.
        return min(able, key=lambda choice: ring and not BACKENDS[choice.backend].flash)
    if objection := _objection(BACKENDS[backend], call, device):
        raise UserError(f"The {backend} attention backend cannot serve this call: {objection}. Use auto.")
    return next((choice for choice in candidates if choice.backend == backend), Choice(backend))


def _objection(backend: Backend, call: AttentionCall, device: Target) -> str | None:
    if call.mask.shared and backend.platform:
        return "it has no keys that all documents share, as those of a trained prompt or prefix are"
    return backend.objection(call, device)


def ranking(call: AttentionCall, device: Target) -> list[Choice]:
    """What `auto` may take, best first."""
    result = _results(device).get(kind_of(call), Result())
    proven = [Choice(name) for platform, name in PROVEN.items() if platform == device.platform]
    last = Choice("reference" if FALLBACK in result.wrong else FALLBACK)
    return [*result.ranking, *(choice for choice in proven if choice.backend not in result.wrong), last]


def _results(device: Target) -> dict[str, Result]:
    def possible(choice: Choice) -> bool:
        backend = BACKENDS.get(choice.backend)
        return bool(
            backend and backend.platform in (None, device.platform) and choice.blocks in (None, *backend.block_sizes)
        )

    # Hosts that chose differently would run different programs, so none of several reads its own results here.
    stored = results.load(device.kind) if jax.process_count() == 1 else results.shared.get(device.kind, {})
    return {kind: result._replace(ranking=tuple(filter(possible, result.ranking))) for kind, result in stored.items()}
