"""The peer of a sweep: `lm_tiny` for 200 steps at each rate and seed, with its evaluations and a last checkpoint.

Its rows are ready in memory, its documents see each other, and it writes no report. All three are in its favour.
"""

import ctypes
import json
import math
import platform
import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, CONTEXT, VOCAB, BATCH, STEPS, WARMUP = 64, 2, 2, 32, 257, 16, 200, 20
ANGLES = torch.arange(CONTEXT)[:, None] * 10_000 ** -(torch.arange(0, WIDTH // HEADS, 2) / (WIDTH // HEADS))
TURNS = torch.polar(torch.ones_like(ANGLES), ANGLES)[:, None]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-5) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qk, v = self.qkv(self.norms[0](x)).unflatten(-1, (3 * HEADS, -1)).split((2 * HEADS, HEADS), 2)
        qk = torch.view_as_real(torch.view_as_complex(qk.unflatten(-1, (-1, 2))) * TURNS).flatten(3)
        q, k = qk.transpose(1, 2).chunk(2, 1)
        mixed = functional.scaled_dot_product_attention(q, k, v.transpose(1, 2), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.stack = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.RMSNorm(WIDTH, 1e-5))
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=weight.shape[1] ** -0.5)

    def forward(self, rows: Tensor) -> Tensor:
        logits = functional.linear(self.stack(self.embedding(rows[:, :-1])), self.embedding.weight)
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def trial(train: Tensor, held_out: Tensor, rate: float, seed: int, folder: Path) -> float:
    torch.manual_seed(seed)
    model = Model()
    weights = list(model.parameters())
    groups = [{"params": [w for w in weights if (w.ndim > 1) == on], "weight_decay": 0.1 * on} for on in (0, 1)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    for step, rows in enumerate(torch.randperm(len(train))[: STEPS * BATCH].split(BATCH), 1):
        height = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = rate * (step / WARMUP if step <= WARMUP else 0.1 + 0.9 * height)
        model(train[rows]).backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            with torch.inference_mode():
                loss = sum(model(part).item() * len(part) for part in held_out.split(64)) / len(held_out)
    torch.save([model.state_dict(), optimizer.state_dict()], folder / f"{rate}-{seed}.pt")
    return loss


def main(folder: Path, rates: list[float]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((-4, 0), (-1, -1), (-8, 1)):  # The allocator setting that jaxformer uses.
            ctypes.CDLL(None).mallopt(option, value)
    train, held_out = (torch.from_numpy(np.load(folder / f"{name}.npy")).long() for name in ("train", "eval"))
    means = [statistics.fmean(trial(train, held_out, rate, seed, folder) for seed in range(3)) for rate in rates]
    print(json.dumps({"best": min(means), "parameters": sum(weight.numel() for weight in Model().parameters())}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(float, sys.argv[2].split(","))))
