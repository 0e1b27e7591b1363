"""What the command line needs to know of a command."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

Result = dict[str, Any]


class Command(NamedTuple):
    run: Callable[[Namespace], Result]
    show: Callable[[Result], None]
    succeeded: Callable[[Result], bool] = lambda result: True
