"""The recipes of record.py in PyTorch, from the text file to one evaluation of its last tenth.

Takes RECIPE MODE FILE SEED.
"""

import json
import math
import sys
from pathlib import Path

import torch
from shapes import SHAPES
from torch import Tensor, nn
from torch.nn import functional
from torch_modes import set_allocator
from torch_worker import Model, adamw

CONTEXT = 64
NORM_EPS = 1e-5


class NanoGpt:
    """configs/nanogpt_cpu.py"""

    steps, batch, warmup = 2000, 12, 100

    def __init__(self, vocab: int) -> None:
        shape = SHAPES["S"]._replace(vocab=vocab)
        self.model = Model(shape)
        for block in self.model.stack[:-1]:
            for projection in (block.out, block.down):
                nn.init.normal_(projection.weight, std=0.02 / math.sqrt(2 * shape.layers))
        self.optimizers = [adamw(self.model)]

    def decayed_lr(self, progress: float) -> float:
        return 1e-4 + 9e-4 * (1 + math.cos(math.pi * progress)) / 2


class Tuned:
    """configs/shakespeare_record.py"""

    steps, batch, warmup = 600, 16, 5

    def __init__(self, vocab: int) -> None:
        self.model = model = OneBlock(vocab, width=48, heads=3, hidden=128)
        tables, gains = [model.embedding.weight, model.readout.weight], [w for w in model.parameters() if w.ndim == 1]
        groups = [{"params": tables, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
        parts = {model.qkv: 3, model.out: 1, model.gate_and_up: 2, model.down: 1}
        self.optimizers = [
            torch.optim.AdamW(groups, betas=(0.8, 0.95), fused=True),
            Muon([{"params": [layer.weight], "parts": count} for layer, count in parts.items()]),
        ]

    def decayed_lr(self, progress: float) -> float:
        return 0.03 * (1 - progress)


class OneBlock(nn.Module):
    """Rotary positions, QK-norm and SwiGLU."""

    def __init__(self, vocab: int, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads, size = heads, width // heads
        self.embedding, self.readout = nn.Embedding(vocab, width), nn.Linear(width, vocab, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate_and_up, self.down = nn.Linear(width, 2 * hidden, bias=False), nn.Linear(hidden, width, bias=False)
        self.norms = nn.ModuleList(nn.RMSNorm(width, NORM_EPS) for _ in range(3))
        self.qk_norms = nn.ModuleList(nn.RMSNorm(size, NORM_EPS) for _ in range(2))
        for layer in (self.embedding, self.qkv, self.gate_and_up):
            nn.init.normal_(layer.weight, std=width**-0.5)
        for layer in (self.out, self.down, self.readout):
            nn.init.zeros_(layer.weight)
        angles = torch.arange(CONTEXT)[:, None] * 10_000 ** (-torch.arange(0, size, 2) / size)
        self.cos, self.sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], -1)

    def rotated(self, x: Tensor) -> Tensor:
        return x * self.cos + x.roll(x.shape[-1] // 2, -1) * self.sin

    def forward(self, rows: Tensor) -> Tensor:
        x = self.embedding(rows[:, :-1])
        q, k, v = (y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in self.qkv(self.norms[0](x)).chunk(3, -1))
        q, k = self.rotated(self.qk_norms[0](q)), self.rotated(self.qk_norms[1](k))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.norms[1](x)).chunk(2, -1)
        x = x + self.down(functional.silu(gate) * up)
        return functional.cross_entropy(self.readout(self.norms[2](x)).flatten(0, 1), rows[:, 1:].flatten())


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon iterates in bfloat16, which most CPUs emulate. A weight holds `parts` matrices."""

    momentum, rms, weight_decay, iterations = 0.85, 0.3, 0.1, 3

    def __init__(self, groups: list[dict[str, object]]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            (weight,) = group["params"]
            average = self.state[weight].setdefault("average", torch.zeros_like(weight))
            average.lerp_(weight.grad, 1 - self.momentum)
            matrices = weight.grad.lerp(average, self.momentum).unflatten(0, (group["parts"], -1))
            weight.mul_(1 - group["lr"] * self.weight_decay)
            size = self.rms * math.sqrt(max(matrices.shape[1:]))
            weight.sub_(self.orthogonalised(matrices).flatten(0, 1), alpha=group["lr"] * size)

    def orthogonalised(self, x: Tensor) -> Tensor:
        if x.shape[1] > x.shape[2]:
            return self.orthogonalised(x.mT).mT
        x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-8)
        for _ in range(self.iterations):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return x


def main(name: str, mode: str, file: str, seed: str) -> None:
    set_allocator(mode)
    torch.manual_seed(int(seed))
    text = Path(file).read_text()
    ids = {char: index for index, char in enumerate(sorted(set(text)))}
    train, held_out = torch.tensor([ids[char] for char in text]).tensor_split([int(0.9 * len(text))])
    recipe = {"nanogpt_cpu": NanoGpt, "shakespeare_record": Tuned}[name](len(ids))
    model, warmup = recipe.model, recipe.warmup
    loss_of = torch.compile(model) if mode == "compiled" else model
    # As in jaxformer, an epoch visits each row once.
    rows = train.unfold(0, CONTEXT + 1, CONTEXT)
    order = torch.cat([torch.randperm(len(rows)) for _ in range(math.ceil(recipe.steps * recipe.batch / len(rows)))])
    for step, places in enumerate(order.split(recipe.batch)[: recipe.steps]):
        lr = recipe.decayed_lr(max(step - warmup, 0) / (recipe.steps - warmup)) * min((step + 1) / warmup, 1)
        loss_of(rows[places]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for optimizer in recipe.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        rows = held_out.unfold(0, CONTEXT + 1, CONTEXT)
        loss = sum(model(batch).item() * len(batch) for batch in rows.split(64)) / len(rows)
    print(json.dumps({"metrics": {"eval/loss": loss}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
