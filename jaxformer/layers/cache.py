"""What modules keep from one generated token to the next.

Prompts are padded on the right and read in one ordinary pass, the prefill. Each decode step takes one token of each
row, at that row's own position. A module that runs twice in a pass, as in a looped model, keeps two states.

In speculative decoding a step takes several tokens of each row. A later step takes some back by starting at their
position again, which works for a KV cache and not for a recurrent state.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import flax.linen as nn

T = TypeVar("T")

PAST = "past"  # It changes with each token, so it follows a beam.
SOURCE = "source"  # It is the same for all the beams of a prompt.


class DecodeCache:
    """Filled in by one forward pass. Given an earlier pass's `states`, this one is a decode step."""

    def __init__(
        self, max_length: int, states: Mapping[str, Mapping[str, Any]] | None = None, lookahead: int = 0
    ) -> None:
        self.max_length, self.decoding = max_length, states is not None
        self.lookahead = lookahead  # The prefill leaves room for so many drafted tokens.
        self.states = {kind: dict(states[kind]) if states else {} for kind in (PAST, SOURCE)}
        self._calls = Counter[tuple[str, ...]]()

    def key(self, module: nn.Module) -> str:
        """The module's path, and how often it has asked in this pass."""
        self._calls[module.path] += 1
        return "/".join([*module.path, str(self._calls[module.path])])


def with_state(module: nn.Module, context: Any, function: Callable[[Any], tuple[T, Any]], initial: Any = None) -> T:
    """Calls `function(state) -> (result, state)`: with `initial`, or in a decode step with the state that it left."""
    if (cache := context.cache) is None:
        return function(initial)[0]
    states, key = cache.states[PAST], cache.key(module)
    result, states[key] = function(states[key] if cache.decoding else initial)
    return result


def of_source(module: nn.Module, context: Any, compute: Callable[[], T]) -> T:
    """Something that depends on an encoder's input alone, and so is computed in the prefill."""
    if (cache := context.cache) is None:
        return compute()
    states, key = cache.states[SOURCE], cache.key(module)
    if not cache.decoding:
        states[key] = compute()
    return states[key]
