"""A check that a user's own layers do not let a token see later ones, which would make any loss look very good."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.registry import is_builtin
from jaxformer.core.settings import chosen_options
from jaxformer.inference.model import LoadedModel
from jaxformer.models.config import ModelConfig
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features, Model
from jaxformer.parallel import spanning

ROWS, MOST_TOKENS = 4, 128


def options_to_check(config: ModelConfig) -> list[str]:
    """The user's options in a model that predicts the next token of text."""
    if not config.writes or config.family.modality:
        return []
    chosen = (option for node in (config, *config.layers) for option in chosen_options(node))
    return sorted({option.option_name for option in chosen if not is_builtin(type(option))})


def check_causality(model: LoadedModel, length: int) -> None:
    """Changes each row from some place on, and looks at the states before that place."""
    config, length = model.config, min(length, MOST_TOKENS)
    random, rows = np.random.default_rng(0), -(-ROWS // model.row_multiple) * model.row_multiple
    tokens, others = random.integers(config.vocab_size or 1, size=(2, rows, length), dtype=np.int32)
    later = np.arange(length) >= random.integers(1, max(length, 2), size=(rows, 1))
    source = {"source": tokens} if config.family.has_source else {}
    before, after = (
        spanning.whole(model.call(_states, (), model.params, {"inputs": inputs} | source))
        for inputs in (tokens, np.where(later, others, tokens))
    )
    moved = abs(after - before).max(-1)
    # A convolution by FFT is causal only up to rounding.
    rounding = max(1e-4, 4 * float(jnp.finfo(config.dtype).eps)) * abs(before).max()
    if (leak := moved.max(where=~later, initial=0)) > rounding:
        raise UserError(
            f"This model sees the future: changing later tokens moves an earlier state by {leak:.2g}. Its loss would"
            f" mean nothing. Look in your {' and '.join(options_to_check(config))} for a missing causal mask, a shift"
            " the wrong way, or a mean over the row."
        )


def _states(config: ModelConfig, params: Tree, features: Features) -> jax.Array:
    return Model.of(config, params).read(features).hidden.astype(jnp.float32)
