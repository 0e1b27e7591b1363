"""nanoGPT's CPU recipe in eager PyTorch, from the text file to one evaluation of its last tenth. Takes FILE SEED."""

import json
import math
import sys
from pathlib import Path

import torch
from shapes import SHAPES
from torch_worker import Model, adamw, update

STEPS, WARMUP, PEAK, FLOOR = 2000, 100, 1e-3, 1e-4


def rate(step: int) -> float:
    if step < WARMUP:
        return PEAK * (step + 1) / (WARMUP + 1)
    return FLOOR + (PEAK - FLOOR) * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def main(file: str, seed: str) -> None:
    torch.manual_seed(int(seed))
    shape, text = SHAPES["S"], Path(file).read_text()
    ids = {char: index for index, char in enumerate(sorted(set(text)))}
    train, held_out = torch.tensor([ids[char] for char in text]).tensor_split([int(0.9 * len(text))])
    model = Model(shape)
    for block in model.stack[:-1]:
        for projection in (block.out, block.down):
            torch.nn.init.normal_(projection.weight, std=0.02 / math.sqrt(2 * shape.layers))
    optimizer, windows = adamw(model), train.unfold(0, shape.context + 1, 1)
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        update(model, optimizer, model(windows[torch.randint(len(windows), (shape.batch,))]))
    with torch.no_grad():
        rows = held_out.unfold(0, shape.context + 1, shape.context)
        loss = sum(model(batch).item() * len(batch) for batch in rows.split(64)) / len(rows)
    print(json.dumps({"metrics": {"eval/loss": loss}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
