"""Small pretrained models of each family, and the fields that adapt them."""

import functools
import os
import tempfile
from pathlib import Path

from support import tiny_fields
from tasks import records, write

import jaxformer

WIDTH, HIDDEN, LAYERS, VOCAB = 16, 64, 2, 257
OBJECTIVES = {"encoder": "masked_lm", "encoder_decoder": "seq2seq"}
SMALL = {"lora.rank": 2, "qlora.rank": 2, "adapter.size": 4, "prompt.tokens": 4, "prefix.tokens": 4}


@functools.cache
def home():
    return Path(tempfile.mkdtemp(dir=os.environ["JAXFORMER_CACHE"]))


def common(family):
    data = home() / "records.jsonl"
    fields = tiny_fields(data if data.exists() else write(data, records()))
    fields = {path: value for path, value in fields.items() if not path.startswith("model.")}
    return fields | {"objective.name": OBJECTIVES.get(family, "causal_lm"), "optim.schedule": "constant"}


@functools.cache
def base(family="decoder", **more):
    """A run whose weights are large and random."""
    fields = {"model.family": family, "model.num_layers": LAYERS, "model.width": WIDTH, "model.num_heads": 2}
    fields |= {"model.init": "fan_in", "model.max_positions": 48, "train.steps": 0}
    fields |= {path.replace("_", ".", 1) if path != "seed" else path: value for path, value in more.items()}
    return jaxformer.train(common(family) | fields, tempfile.mkdtemp(dir=home()))["workdir"]


def adapting(method, family="decoder", **more):
    small = {f"adapt.{path}": value for path, value in SMALL.items() if path.startswith(f"{method}.")}
    return common(family) | small | {"model.pretrained": base(family, **more), "adapt.method": method, "train.steps": 3}
