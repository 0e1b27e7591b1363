"""Running a model on images: its head's outputs, or the text that it generates about them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.data import images
from jaxformer.data.files import File
from jaxformer.inference.batches import batches, evened, refuse_nans
from jaxformer.inference.generation import PromptMedia, TextCallback, generate_from_ids
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import conversation
from jaxformer.inference.settings import InferenceSettings
from jaxformer.parallel.spanning import whole
from jaxformer.tokenization.markup import image_prompt

MOST_PATCHES = 2**15  # In a batch of prompts, unless one image has more.


def image_outputs(model: LoadedModel, files: Sequence[File], batch_size: int) -> np.ndarray:
    """Logits or an embedding for each image. The next batch is decoded while one runs."""
    family: Any = model.config.family
    distinct = list({file.sha256: file for file in files}.values())

    results: list[Any] = []
    for chosen, rows in batches(model, [0] * len(distinct), evened(len(distinct), batch_size)):
        features = model.image_features([distinct[index] for index in chosen], rows)
        jax.block_until_ready(results[-1:])
        results.append(model.start(features))
        if chosen[-1] == len(distinct) - 1:
            results = list(map(whole, results))
    model.meter.rows[family.lengths(0)] += len(distinct)
    places = {file.sha256: place for place, file in enumerate(distinct)}
    return refuse_nans(model, np.concatenate(results))[[places[file.sha256] for file in files]]


def describe(
    model: LoadedModel,
    files: Sequence[File],
    questions: Sequence[str],
    config: InferenceSettings,
    stream: TextCallback | None = None,
) -> list[dict[str, Any]]:
    """An answer to each image's question. An empty question asks for a caption."""
    family: Any = model.config.family
    if family.modality != "image" or not model.is_autoregressive:
        raise UserError(f"{model.name} does not generate text about images. That takes a vision_language model.")
    grids = [images.tile_grid(images.shape_of(file), family) for file in files]
    system = conversation(config.prompt.system)
    prompts = [
        image_prompt(model.text, question, grid, family.tile_tokens, family.image_token, system)
        for question, grid in zip(questions, grids, strict=True)
    ]

    def tiles(index: int) -> np.ndarray:
        return images.tiles_of(images.read_image(files[index]), family, grids[index])

    most = max(rows * columns + 1 for rows, columns in grids) * family.tokens
    size = min(config.eval.batch_size, max(MOST_PATCHES // most, 1))
    size = 1 if most > MOST_PATCHES // 4 else size  # One such image keeps the matmuls busy, and padding would cost.
    size, pixels = evened(len(files), size), PromptMedia("pixels", [file.sha256 for file in files], tiles)
    outputs = generate_from_ids(model, prompts, config.decode, config.seed, size, stream, True, pixels)
    return [output | {"text": output["text"].strip()} for output in outputs]
