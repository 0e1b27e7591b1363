"""Running a classifier, a tagger or an embedding model on many texts. Short ones share rows, to save padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxformer.core.registry import is_builtin
from jaxformer.data.examples import padded
from jaxformer.data.rows import Rows, share_rows
from jaxformer.inference.batches import batches, bucket, refuse_nans
from jaxformer.inference.checks import padded_length, verified
from jaxformer.inference.model import LoadedModel
from jaxformer.models.config import ModelConfig
from jaxformer.models.family import Lengths
from jaxformer.objectives.model import Features

SHORTEST_ROW = 64  # Longer rows fill better, and cost more attention.

HeadInput = dict[str, Any]


def head_outputs(model: LoadedModel, examples: Sequence[HeadInput], batch_size: int) -> list[np.ndarray]:
    """Logits or an embedding for each example's "inputs" and "types". Those for each token leave out the padding."""
    sizes = [len(example["inputs"]) for example in examples]
    longest = max([SHORTEST_ROW, *sizes])
    shared = _may_share(model.config) and verified(model, "shared_rows", longest).config.allows("shared_rows")
    if shared and _reads_one_state(model.config):
        model = verified(model, "output_positions", longest)

    def room(size: int) -> int:
        return bucket(max(size, min(SHORTEST_ROW, model.context)), model.context) if shared else 0

    rows = list(share_rows(sizes, room))
    filled, results = [sum(sizes[index] for index in row) for row in rows], list[Any]([None] * len(examples))
    for chosen, count in batches(model, filled, batch_size):
        batch = [[examples[index] for index in rows[row]] for row in chosen] + [[]] * (count - len(chosen))
        features = _features(model.config, batch, padded_length(model, filled[chosen[0]], model.context), shared)
        for row, output in zip(chosen, model.run(features), strict=False):
            if model.config.head in ("token", "span"):
                parts = np.split(output, np.cumsum([sizes[index] for index in rows[row]]))
            else:
                parts = list(output) if shared else [output]
            for index, part in zip(rows[row], parts, strict=False):
                results[index] = refuse_nans(model, np.asarray(part, np.float32))
                model.meter.rows[Lengths(sizes[index] or 1)] += 1
    return results


def _may_share(config: ModelConfig) -> bool:
    """Whether the built-in parts let a text come out as it would alone, wherever in a row it starts."""
    mixers = [layer.attention for layer in config.layers if is_builtin(type(layer.attention))]
    return all(mixer.goes_by_mask for mixer in mixers) and not config.prompt_tokens


def _reads_one_state(config: ModelConfig) -> bool:
    return config.head == "sequence" and (config.pooling or config.family.pooling) in ("first", "last")


def _features(config: ModelConfig, rows: list[list[HeadInput]], length: int, shared: bool) -> Features:
    def joined(part: Any) -> np.ndarray:
        pieces = [[np.resize(part(place, each), len(each["inputs"])) for place, each in enumerate(row)] for row in rows]
        return padded([np.concatenate([[], *row]) for row in pieces], length)[0]

    segments = joined(lambda place, each: place + 1)
    features = {"inputs": joined(lambda _, each: each["inputs"]), "padding_mask": segments != 0}
    features["types"] = joined(lambda _, each: each.get("types", 0))
    if any("pooling_mask" in each for row in rows for each in row):
        features["pooling_mask"] = joined(lambda _, each: each.get("pooling_mask", True)) != 0
    if not shared:
        return features
    texts = np.tile(np.arange(1, bucket(max(map(len, rows)), steps=1) + 1, dtype=np.int32), (len(rows), 1))
    features |= {"segment_ids": segments, "positions": Rows.of(segments, segments, True).positions, "texts": texts}
    pooling, members = config.pooling or config.family.pooling, segments[:, None] == texts[..., None]
    if _reads_one_state(config):
        features["output_positions"] = members.argmax(-1) + (pooling == "last") * (members.sum(-1) - 1).clip(0)
    return features
