"""Progress on stderr: a bar in a terminal or a notebook, and a line now and then in a log file."""

import datetime
import importlib.util
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxformer.checkpoints.metrics import Metrics

SECONDS_BETWEEN_LINES = 10
SECONDS_TO_ESTIMATE = 2  # Of work without compiling.


class Pace:
    """The time that a step takes, without the stretches that compile: the first, and that of the first evaluation."""

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None
        self._steps, self._seconds, self._has_evaluated = 0, 0.0, False

    def record(self, step: int, now: float, evaluated: bool) -> None:
        if self._last and (self._has_evaluated or not evaluated):
            self._steps += step - self._last[0]
            self._seconds += now - self._last[1]
        self._last, self._has_evaluated = (step, now), self._has_evaluated or evaluated

    def seconds_for(self, steps: int) -> float | None:
        """None until enough has been timed."""
        return steps * self._seconds / self._steps if self._steps and self._seconds >= SECONDS_TO_ESTIMATE else None


class ProgressDisplay:
    def __init__(self, first_step: int, steps: int, shown: bool, unit: str = "step") -> None:
        # A notebook can show a bar only with its widgets.
        in_notebook = None if importlib.util.find_spec("ipywidgets") else False
        self._console = Console(stderr=True, quiet=not shown, force_jupyter=in_notebook)
        self._steps, self._unit = steps, unit
        self._pace, self._said = Pace(), time.monotonic()
        self._latest: Metrics = {}
        self._bar = None
        if shown and (self._console.is_terminal or self._console.is_jupyter):
            columns = BarColumn(bar_width=None), MofNCompleteColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
            self._task = self._bar.add_task("", total=steps, completed=first_step)
            self._bar.start()

    def update(self, step: int, metrics: Metrics) -> None:
        latest = self._latest
        latest |= metrics
        name = "reward" if "train/tied_groups" in latest else "loss"
        words = [f"{name} {latest[f'train/{name}']:.3f}"]
        if f"eval/{name}" in latest:
            words.append(f"eval {latest[f'eval/{name}']:.3f}")
        if name == "reward":
            words += [f"{latest['train/tied_groups']:.0%} tied", f"length {latest['train/length']:.1f}"]
        words.append(f"{latest['speed/tokens_per_second']:,.0f} tokens/s")
        words.append(f"{latest['speed/utilisation']:.0%} util")
        self.advance(step, words, "eval/loss" in metrics)

    def advance(self, step: int, words: list[str], evaluated: bool = False) -> None:
        now = time.monotonic()
        self._pace.record(step, now, evaluated)
        if left := self._pace.seconds_for(self._steps - step):
            words.append(f"{datetime.timedelta(seconds=round(left))} left")
        if self._bar:
            self._bar.update(self._task, completed=step, description="  ".join(words))
        elif now - self._said > SECONDS_BETWEEN_LINES or evaluated:
            self._console.out(f"{self._unit} {step}/{self._steps}", *words, sep="  ", highlight=False)
            self._said = now

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
