"""The time left, on a clock that the test sets."""

from types import SimpleNamespace

from jaxformer.training import progress


def test_the_time_left_leaves_out_compiling(monkeypatch, capsys):
    """A step takes a second, and the first step and the first evaluation each compile for a minute."""
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    now = 0
    display = progress.ProgressDisplay(0, 100, shown=True)
    for step, compiling, evaluated in ((1, 60, False), (20, 60, False), (40, 120, True), (80, 120, True)):
        now = step + compiling
        display.advance(step, [], evaluated)
    lines = ["step 1/100", "step 20/100  0:01:20 left", "step 40/100  0:01:00 left", "step 80/100  0:00:20 left"]
    assert capsys.readouterr().err.splitlines() == lines
