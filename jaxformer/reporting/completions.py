"""Sampled completions, as rows of text under a header."""

import itertools
from typing import Any

from jaxformer.reporting.classes import printable

MOST_ROWS, PROMPT_CHARACTERS, COMPLETION_CHARACTERS = 16, 120, 400
NOTE = (
    "The best and the worst completion of some prompts in the last batch, from each arm's first finished seed. A run's"
    " folder `rollouts` has more, whole."
)


def rows(entries: list[dict[str, Any]]) -> list[list[str]]:
    """A prompt keeps its end, where the question is, and a completion both its ends."""
    arms = [list(of_arm) for _, of_arm in itertools.groupby(entries, key=lambda entry: entry["label"])]
    each = 2 * max(MOST_ROWS // 2 // max(len(arms), 1), 1)
    shown = [entry for arm in arms for entry in arm[:each]][:MOST_ROWS]
    body = [
        [
            entry["label"],
            _shortened(entry["prompt"], 0, PROMPT_CHARACTERS),
            _shortened(entry["completion"], COMPLETION_CHARACTERS // 2, COMPLETION_CHARACTERS // 2),
            f"{entry['reward']:.3g}" + ("" if entry["finished"] else " (truncated)"),
        ]
        for entry in shown
    ]
    return [["arm", "prompt", "completion", "reward"], *body] if body else []


def _shortened(text: str, head: int, tail: int) -> str:
    text = printable(text)
    return text if len(text) <= head + tail else f"{text[:head]} [...] {text[-tail:]}".lstrip()
