"""What the parts of a layer implement. Each is an option that a config picks by name.

An option holds settings and no weights. Its methods get `module`, the Flax module on which they make their weights.
`module.config` is the model's config as this layer sees it.
"""

from typing import TYPE_CHECKING, Any, ClassVar

from jaxformer.core.errors import UserError
from jaxformer.core.registry import Option

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

    from jaxformer.layers.context import Context, States


class Mixer(Option):
    """Moves information between tokens, with projections of its own. `model.attention` picks one."""

    has_prefix: ClassVar[bool] = False  # Whether it honours `Context.prefix`.
    can_roll_back: ClassVar[bool] = False  # Its decode step takes several tokens, and can forget the last ones.

    def __call__(self, module: Any, x: "States", context: "Context", state: Any) -> "tuple[States, Any]":
        """The output, and the state after each row's last token. While decoding, x is one token for each row."""
        raise NotImplementedError

    def init_state(self, config: Any, batch_size: int) -> Any:
        """The state before a row's first token: arrays whose first axis is the batch."""
        return None

    def check_model(self, config: Any) -> None:
        """Raises UserError if the mixer does not fit a layer's other fields."""

    def check_stack(self, model: Any, layer: Any) -> None:
        """Raises UserError if the mixer, in this layer, does not fit the model's family or its other layers."""

    def explicit(self, config: Any) -> Any:
        """The layer's config, spelt in one way among those that compute the same. Export compares these."""
        return config

    @property
    def goes_by_mask(self) -> bool:
        """Whether the mask alone decides what a token sees, wherever in a row its text starts."""
        return False

    @property
    def takes_distance_bias(self) -> bool:
        """Whether `Context.bias` may be a `DistanceBias`. Otherwise it is the whole matrix."""
        return self.goes_by_mask


class Mlp(Option):
    """Transforms each token on its own. `model.mlp` picks one."""

    def __call__(self, module: Any, x: "States", context: "Context") -> "States":
        raise NotImplementedError


class Norm(Option):
    """Normalises the last axis, in float32. `model.norm` picks one."""

    weight_name: ClassVar[str] = "scale"  # Of the parameter that transformers calls a norm's weight.

    def __call__(self, module: Any, x: 'Float[Array, "... size"]') -> 'Float[Array, "... size"]':
        raise NotImplementedError


class Position(Option):
    """Tells the model the order of its tokens, through any of four hooks. `model.position` picks one."""

    def embed(self, module: Any, x: "States", positions: 'Int[Array, "batch length"]') -> "States":
        """Runs once, on the token embeddings. Positions restart with each packed document."""
        return x

    def bias(self, module: Any, distance: 'Int[Array, "queries keys"]') -> 'Float[Array, "heads queries keys"] | None':
        """Runs once, and every layer adds the result to its logits. Distance is the query's place minus the key's."""
        return None

    def slopes(self, heads: int) -> 'Float[Array, "heads"] | None':
        """A fixed bias of -slope x |distance|, which kernels work out for themselves, with no array of biases."""
        return None

    def rotate(self, x: 'Float[Array, "batch length heads dim"]', positions: 'Int[Array, "batch length"]') -> "Array":
        """Runs in every layer, on the queries and on the keys."""
        return x

    def with_base(self, base: float) -> "Position":
        """The scheme for a layer that has a window, under model.local_rotary_base."""
        raise UserError(
            f"model.local_rotary_base does nothing under model.position={self.option_name}. Set it to None."
        )

    def check_model(self, config: Any) -> None:
        """Raises UserError if the scheme does not fit the model's shapes."""

    @property
    def acts_on_embeddings(self) -> bool:
        return type(self).embed is not Position.embed

    @property
    def acts_on_logits(self) -> bool:
        return type(self).bias is not Position.bias or type(self).slopes is not Position.slopes
