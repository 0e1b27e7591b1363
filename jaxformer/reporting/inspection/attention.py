"""What a model's attention does with a text or an image."""

from typing import Any

import jax
import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.data import images, media
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel
from jaxformer.layers.attention import ATTENTION_WEIGHTS
from jaxformer.models.weights import by_path
from jaxformer.objectives.model import Features, Model
from jaxformer.reporting.attention import ImageMaps, Maps
from jaxformer.tokenization.markup import image_prompt
from jaxformer.tokenization.tokenizer import IMAGE

MAX_TOKENS = 256  # The page holds tokens^2 bytes for each head of each layer.
NO_MAPS = "This model has no attention maps: no layer of it uses the built-in softmax over tokens."


def _weights(model: LoadedModel, features: Features) -> list[tuple[str, str, int, jax.Array]]:
    """Each attention's stack, kind, layer and weights of [queries, heads, keys]. An encoder's come first."""

    def watched(params: Any) -> Any:
        seen: dict[str, Any] = {}

        def forward(*inputs: Any, **options: Any) -> Any:
            output, state = model.module.apply({"params": params}, *inputs, mutable=[ATTENTION_WEIGHTS], **options)
            seen.update(state)
            return output

        Model(forward).read(features)
        return jax.tree.map(lambda x: x[0], seen)

    with model.tracing():
        by_layer = by_path(jax.jit(watched)(model.params))
    found: list[Any] = [(*path.split("/")[1:4], weights) for path, weights in by_layer.items()]
    maps = [(stack, kind, int(layer.removeprefix("layer_")), weights) for stack, layer, kind, weights in found]
    return sorted(maps, key=lambda each: (each[0] == "decoder", *each[:3]))


def attention_maps(model: LoadedModel, text: str, second: str | None = None) -> list[Maps]:
    features = model.features(text, second)
    tokens = {name: model.text.pieces(features[name][0]) for name in ("inputs", "source") if name in features}
    if not features["padding_mask"].any() or max(map(len, tokens.values())) > MAX_TOKENS:
        raise UserError(f"Attention maps take a text of 1 to {MAX_TOKENS} tokens.")
    maps = []
    for stack, kind, layer, weights in _weights(model, features):
        queries = tokens.get("source", tokens["inputs"]) if stack == "encoder" else tokens["inputs"]
        keys = tokens["source"] if kind == "cross_attention" else queries
        if weights.shape[::2] == (len(queries), len(keys)):  # Low-rank attention's keys are no tokens.
            by_head = np.asarray(weights, np.float32).swapaxes(0, 1)
            maps.append(Maps(f"{stack} {kind.replace('_', '-')}", layer, queries, keys, by_head))
    if not maps:
        raise UserError(NO_MAPS)
    return maps


def image_maps(model: LoadedModel, path: PathLike, question: str | None) -> tuple[np.ndarray, list[ImageMaps]]:
    """The pixels that the model sees, whole and with no tiles, and where in them each head looks."""
    family: Any = model.config.family
    if family.modality != "image" or (question and not model.is_autoregressive):
        raise UserError(f"{model.name} takes no {'question about an ' if family.modality == 'image' else ''}image.")
    [file], ids = media.named(path), np.zeros(0, int)
    if model.is_autoregressive:
        ids = np.array(image_prompt(model.text, question or "", (0, 0), family.tile_tokens, family.image_token))
        features = {"inputs": ids[None], "pixels": images.tiles_of(images.read_image(file), family, (0, 0))[None]}
    else:
        features = model.image_features([file], 1)
    maps, (rows, columns) = [], family.grid
    for stack, _, layer, weights in _weights(model, features):
        attention = np.asarray(weights, np.float32)
        if stack == "vision" and attention.shape[-1] >= family.tokens:
            attention = attention[-family.tokens :]
            asker, looks = (
                ("the class token", attention[0]) if family.class_token else ("all patches", attention.mean(0))
            )
            by_place = looks[:, -rows * columns :].reshape(-1, rows, columns)
            maps.append(ImageMaps(f"The image encoder, from {asker}", layer, by_place))
        elif stack == "decoder" and attention.shape[-1] >= len(ids):
            by_place = attention[-1, :, -len(ids) :][:, ids == IMAGE].reshape(
                -1, rows // family.merge, columns // family.merge
            )
            maps.append(ImageMaps("The decoder, from the prompt's last token", layer, by_place))
    if not maps:
        raise UserError(NO_MAPS)
    return features["pixels"].reshape(*family.shape, 3), maps
