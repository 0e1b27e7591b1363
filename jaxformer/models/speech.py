"""The family that transcribes speech."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.data.modalities import AudioConfig
from jaxformer.layers.context import Context
from jaxformer.models.config import ModelConfig
from jaxformer.models.embedders import Frames, behind_signal
from jaxformer.models.family import EncoderInput, Lengths
from jaxformer.models.network import Network
from jaxformer.models.transformers import EncoderDecoder


@register("model", "speech")
@dataclass(frozen=True)
class Speech(AudioConfig, EncoderDecoder):
    """An encoder-decoder whose encoder reads a log-mel spectrogram, as in Whisper."""

    modality = "audio"
    takes_text_alone = False

    def embed_source(self, module: Network, embed_tokens: Any, context: Context) -> EncoderInput | None:
        if "frames" not in context.features:
            return None
        states = Frames(module.config, self, name="frames")(context.features["frames"])
        return EncoderInput(states, context.of_another_sequence(states.shape[1]))

    def encoder(self, config: ModelConfig) -> ModelConfig:
        return behind_signal(super().encoder(config))

    def dummy_inputs(self) -> list[dict[str, Any]]:
        return [{"inputs": jnp.zeros((1, 1), jnp.int32), "frames": jnp.zeros((1, 2 * self.tokens, self.mel_bins))}]

    def lengths(self, text: int) -> Lengths:
        return Lengths(text, self.tokens)

    def check_model(self, config: ModelConfig) -> None:
        super().check_model(config)
        if config.head != "vocabulary":
            raise UserError("model.family=speech writes transcripts. Use objective.name=transcribe.")

    def explicit(self, config: ModelConfig) -> "Speech":
        return dataclasses.replace(self, table_seconds=self.table_seconds or self.seconds)

    def with_own_table(self, table: Array) -> tuple["Speech", Array]:
        return dataclasses.replace(self, table_seconds=None), table[: self.tokens]
