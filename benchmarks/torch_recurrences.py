"""The peer of recurrences.py: transformers' models at their best chunk size."""

import time
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch_peer import compiled_blocks, serve
from torch_worker import adamw, update
from transformers.models.qwen3_next import modeling_qwen3_next

CHUNKS = (16, 32, 64, 128, 256)
DELTA_RULE = modeling_qwen3_next.torch_chunk_gated_delta_rule


def built(mixer: str, layers: int, vocab: int) -> Any:
    shared = {"hidden_size": 256, "num_hidden_layers": layers, "vocab_size": vocab, "tie_word_embeddings": True}
    if mixer == "mamba2":
        return transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**shared, num_heads=8, head_dim=64, n_groups=1))
    config = transformers.Qwen3NextConfig(
        **shared,
        layer_types=["linear_attention"] * layers,
        mlp_only_layers=list(range(layers)),
        intermediate_size=512,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
    )
    return transformers.Qwen3NextForCausalLM(config)


@cache
def tuned(mixer: str, layers: int, vocab: int, rows: tuple[tuple[int, ...], ...]) -> tuple[Any, dict[str, int]]:
    """A step at the chunk size that is fastest without compiling, and facts about it."""
    model, ids = built(mixer, layers, vocab).train(), torch.tensor(rows)
    optimizer, delta_rules = adamw(model), {chunk: partial(DELTA_RULE, chunk_size=chunk) for chunk in CHUNKS}

    def seconds_with(chunk: int) -> float:
        modeling_qwen3_next.torch_chunk_gated_delta_rule = delta_rules[chunk]  # Its config has no chunk size.
        for module in model.modules():
            if hasattr(module, "chunk_size"):
                module.chunk_size = chunk
        started = time.perf_counter()
        update(model, optimizer, model(ids, labels=ids, use_cache=False).loss)
        return time.perf_counter() - started

    _, best = min((seconds_with(chunk), chunk) for chunk in 3 * CHUNKS)
    compiled_blocks(model)
    return partial(seconds_with, best), {"chunk": best, "parameters": sum(x.numel() for x in model.parameters())}


def step(mixer: str, layers: int, vocab: int, rows: list[list[int]]) -> dict[str, int]:
    work, facts = tuned(mixer, layers, vocab, tuple(map(tuple, rows)))
    work()
    return facts


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # As XLA does. Decays make many such numbers, and they are slow.
    transformers.logging.set_verbosity_error()
    serve(step)
