"""Batches of like lengths, padded to a few shapes, so that little is compiled and little is wasted."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.inference.model import LoadedModel

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 20


def bucket(size: int, most: int | None = None, steps: int = 4) -> int:
    """A padded length: a multiple of 8, with `steps` of them from one power of two to the next, as 64, 80, 96, 112."""
    unit = max(2 ** (max(size, 2) - 1).bit_length() // 2 // steps, 8)
    return max(min(-(-size // unit) * unit, most or 2**31), size, 1)


def evened(count: int, batch_size: int) -> int:
    """The size at which as many batches need the least padding, for rows that all cost the same."""
    return -(-count // -(-count // batch_size)) if count else 1


def batches(model: LoadedModel, sizes: Sequence[int], batch_size: int) -> Iterator[tuple[list[int], int]]:
    """Each batch's items, by index, and its rows. The longest come first, so a lack of memory shows at once."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    rows = min(batch_size, 2 ** (len(sizes) - 1).bit_length())
    rows += -rows % model.row_multiple
    said = time.monotonic()
    for start in range(0, len(order), rows):
        before = model.meter.clock()
        yield order[start : start + rows], rows
        model.meter.running += model.meter.clock() - before
        if time.monotonic() - said > SECONDS_BETWEEN_LINES:
            logger.info("%s of %s rows.", f"{min(start + rows, len(order)):,}", f"{len(order):,}")
            said = time.monotonic()


def refuse_nans(model: LoadedModel, values: Any) -> Any:
    """Refuses NaNs, since their argmax is 0 and would pass for a prediction."""
    if np.isnan(values).any():
        raise UserError(f"{model.name} gives outputs that are no numbers. Its training may have diverged.")
    return values
