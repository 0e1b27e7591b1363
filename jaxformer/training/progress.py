"""Progress on stderr: a bar in a terminal or a notebook, and a line now and then in a log file."""

import datetime
import importlib.util
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxformer.checkpoints.metrics import Metrics

SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    def __init__(self, first_step: int, steps: int, shown: bool, unit: str = "step") -> None:
        # A notebook can show a bar only with its widgets.
        in_notebook = None if importlib.util.find_spec("ipywidgets") else False
        self._console = Console(stderr=True, quiet=not shown, force_jupyter=in_notebook)
        self._first_step, self._steps, self._unit = first_step, steps, unit
        self._started = self._said = time.monotonic()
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

    def advance(self, step: int, words: list[str], is_news: bool = False) -> None:
        now = time.monotonic()
        left = (now - self._started) / (step - self._first_step) * (self._steps - step)
        words.append(f"{datetime.timedelta(seconds=round(left))} left")
        if self._bar:
            self._bar.update(self._task, completed=step, description="  ".join(words))
        elif now - self._said > SECONDS_BETWEEN_LINES or is_news:
            self._console.out(f"{self._unit} {step}/{self._steps}", *words, sep="  ", highlight=False)
            self._said = now

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
