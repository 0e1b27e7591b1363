"""From pixels or log-mel frames to tokens' states. Learned positions are added here, since their tables can adapt."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxformer.data.modalities import AudioConfig, Grid, ImageConfig
from jaxformer.layers.activations import ExactGelu
from jaxformer.layers.linear import Linear, weight
from jaxformer.layers.positions import Learned, NoPosition
from jaxformer.models.config import ModelConfig
from jaxformer.parallel.mesh import constrain


def behind_signal(config: ModelConfig) -> ModelConfig:
    """For the stack that reads these states."""
    return dataclasses.replace(config, position=NoPosition()) if isinstance(config.position, Learned) else config


def squares(
    x: Shaped[Array, "batch rows columns features"], side: int
) -> Shaped[Array, "batch count side side features"]:
    batch, rows, columns, features = x.shape
    return (
        x.reshape(batch, rows // side, side, columns // side, side, features)
        .swapaxes(2, 3)
        .reshape(batch, -1, side, side, features)
    )


class Patches(nn.Module):
    """[class token, projection(each patch)] + positions. Whole numbers are pixels, and floats normalised already."""

    config: ModelConfig
    image: ImageConfig

    @nn.compact
    def __call__(self, pixels: Shaped[Array, "batch height width 3"]) -> Float[Array, "batch tokens width"]:
        config, image = self.config, self.image
        if not jnp.issubdtype(pixels.dtype, jnp.floating):
            pixels = (pixels / np.float32(255) - jnp.array(image.mean)) / jnp.array(image.std)
        patches = jnp.moveaxis(squares(pixels, image.patch_size), -1, 2)  # Colours first, as a convolution has them.
        patches = patches.reshape(*patches.shape[:2], -1).astype(config.dtype)
        project = Linear(
            config, patches.shape[-1], config.width, (None, "width"), biased=image.patch_bias, name="project"
        )
        x, std = project(patches).astype(jnp.float32), config.deviation("embedding", config.width)
        if image.class_token:
            first = weight(self, "class_token", (config.width,), std=std)
            x = jnp.concatenate([jnp.broadcast_to(first, (len(x), 1, config.width)), x], axis=1)
        if isinstance(config.position, Learned):
            rows = image.class_token + image.table_grid[0] * image.table_grid[1]
            table = constrain(weight(self, "positions", (rows, config.width), (None, "width"), std=std), None, None)
            x += resized(table, image.table_grid, image.grid)
        return x


def resized(table: Float[Array, "rows width"], old: Grid, new: Grid) -> Float[Array, "new_rows width"]:
    """A table of positions for another grid of patches. A class token's row stays as it is."""
    if old == new:
        return table
    kept, grid = table[: -old[0] * old[1]], table[-old[0] * old[1] :].reshape(*old, -1)
    grid = jnp.einsum("ry,cx,yxw->rcw", _cubic(old[0], new[0]), _cubic(old[1], new[1]), grid, precision="highest")
    return jnp.concatenate([kept, grid.reshape(-1, table.shape[-1])])


def _cubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Keys' kernel at a = -0.75 with the edges repeated, as PyTorch has it. `jax.image.resize` takes -0.5."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    gap, matrix = abs(taps - centres), np.zeros((new, old), np.float32)
    shares = np.where(gap <= 1, 1.25 * gap**3 - 2.25 * gap**2 + 1, -0.75 * (gap**3 - 5 * gap**2 + 8 * gap - 4))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), shares)
    return matrix


class Frames(nn.Module):
    """Two convolutions over three frames, of which the second halves their number, + positions."""

    config: ModelConfig
    audio: AudioConfig

    @nn.compact
    def __call__(self, frames: Float[Array, "batch frames bins"]) -> Float[Array, "batch tokens width"]:
        config, audio, x = self.config, self.audio, frames.astype(self.config.dtype)
        for name, stride in (("widen", 1), ("halve", 2)):
            padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
            near = jnp.stack([padded[:, shift : shift + x.shape[1] : stride] for shift in range(3)], axis=-1)
            near = near.reshape(*near.shape[:2], -1)
            x = ExactGelu()(Linear(config, near.shape[-1], config.width, (None, "width"), biased=True, name=name)(near))
        if isinstance(config.position, Learned):
            shape = audio.tokens * (audio.table_seconds or audio.seconds) // audio.seconds, config.width
            table = weight(self, "positions", shape, (None, "width"), std=config.deviation("embedding", config.width))
            x += constrain(table, None, None)[: audio.tokens]
        return x.astype(jnp.float32)
