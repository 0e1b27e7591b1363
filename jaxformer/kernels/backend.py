"""What the dispatcher needs to know of an attention implementation."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxtyping import Array

from jaxformer.kernels.call import AttentionCall
from jaxformer.kernels.flash import Flash
from jaxformer.parallel.target import Target


class Backend(NamedTuple):
    run: Callable[[AttentionCall], Array]
    # Why it cannot serve a call on a device, or None if it can.
    objection: Callable[[AttentionCall, Target], str | None] = lambda call, device: None
    flash: Flash | None = None  # Its two passes, if they can run apart, as a ring needs.
    platform: str | None = None  # Set for a kernel. XLA cannot split one, so each device runs its own part.
    block_sizes: tuple[tuple[int, int], ...] = ()  # The values of `AttentionCall.blocks` that are worth timing.
    # Whether it loops over this call's blocks. Like a kernel, it then runs on each device apart.
    loops: Callable[[AttentionCall], bool] = lambda call: False
    # Whether it skips the blocks between packed documents. If not, `auto` gives it no call that has segments.
    skips_documents: bool = True


def first_objection(objections: Mapping[str, object]) -> str | None:
    return next((reason for reason, applies in objections.items() if applies), None)
