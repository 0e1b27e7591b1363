"""What the scripts that `racing.Peer` starts have in common: their mode, how they compile, and how they answer."""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch_modes import set_allocator

MODE = os.environ.get("PEER_MODE", "eager")


def compiled_blocks(network: Any) -> Any:
    """Blocks share their code, which takes a fraction of the whole model's time to compile."""
    lists = (module for module in network.modules() if isinstance(module, torch.nn.ModuleList))
    for block in (block for blocks in lists for block in blocks) if MODE == "compiled" else ():
        block.compile()
    return network


def compiled_decoding(network: Any) -> Any:
    """A compiled decode step needs a KV cache of fixed size. Prefill stays eager, even if the blocks are compiled."""
    if MODE != "compiled":
        return network
    network.generation_config.cache_implementation = "static"
    plain, step = network.forward, torch.compile(network.forward, fullgraph=True, dynamic=False)

    @functools.wraps(plain)
    def forward(**inputs: Any) -> Any:
        if inputs["input_ids"].shape[1] == 1:
            return step(**inputs)
        with torch.compiler.set_stance("default" if torch.is_grad_enabled() else "force_eager"):
            return plain(**inputs)

    network.forward = forward
    return network


def serve(*functions: Callable[..., Mapping[str, Any]]) -> None:
    """Answers each line of JSON, [function, *arguments], with the function's result and its seconds."""
    set_allocator(MODE)
    named = {function.__name__: function for function in functions}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        started = time.perf_counter()
        with contextlib.redirect_stdout(sys.stderr):
            answer = named[name](*arguments)
        print(json.dumps({**answer, "seconds": time.perf_counter() - started}), flush=True)
