"""The model sizes that the training benchmark times."""

from typing import NamedTuple


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    context: int
    batch: int
    vocab: int
    steps: int  # Timed in each round, after a fifth as many that are not.
    dtype: str = "float32"


SHAPES = {
    "S": Shape(layers=4, width=128, heads=4, context=64, batch=12, vocab=65, steps=50),
    "M": Shape(layers=4, width=256, heads=4, context=512, batch=4, vocab=8192, steps=10),
    "GPT2": Shape(layers=12, width=768, heads=12, context=1024, batch=16, vocab=50304, steps=50, dtype="bfloat16"),
}
SHAPES |= {f"{name}_bfloat16": SHAPES[name]._replace(dtype="bfloat16") for name in "SM"}
