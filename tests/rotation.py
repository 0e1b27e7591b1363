"""A pytest plugin that lets slow tests take turns, so that each commit runs other cases than the one before."""

import subprocess
from collections import defaultdict

import pytest


def of_commit(folder):
    """The number of commits so far, which goes up by one at a time. A shallow clone cannot count, and uses the hash."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=True).stdout

    try:
        if git("rev-parse", "--is-shallow-repository").strip() == "true":
            return int(git("rev-parse", "HEAD")[:6], 16)
        return int(git("rev-list", "--count", "HEAD"))
    except (OSError, subprocess.CalledProcessError):  # An unpacked archive.
        return 0


def pytest_addoption(parser):
    parser.addoption("--rotation", type=int, help="which sampled cases and which share run (default: by the commit)")
    parser.addoption("--shares", type=int, default=1, help="split the tests into so many shares, and run one")


def pytest_configure(config):
    if config.option.shares < 1:
        raise pytest.UsageError("--shares must be at least 1.")
    if config.option.rotation is None:
        config.option.rotation = of_commit(config.rootpath)


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(
        f"To repeat this choice of cases: --rotation={config.option.rotation} --shares={config.option.shares}"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "peer" in item.fixturenames:  # `make test` does not install PyTorch.
            item.add_marker("slow")
    # A sample stays until all its shares have run. If both moved at once, some cases would never meet their share.
    sample, share = divmod(config.option.rotation, config.option.shares)
    for item in _not_sampled(items, sample):
        item.add_marker("results")
    yield  # pytest applies -m and -k.
    # Dealt like cards, since neighbours take about as long as each other.
    dealt = [item for item in items if not item.get_closest_marker("every_commit")]
    waiting = {item for index, item in enumerate(dealt) if index % config.option.shares != share}
    config.hook.pytest_deselected(items=list(waiting))
    items[:] = [item for item in items if item not in waiting]


def _not_sampled(items, sample):
    tables = defaultdict(list)
    for item in items:
        marks = {mark.name: mark for mark in item.iter_markers()}
        if "sampled" in marks and "slow" in marks and not {"results", "every_commit"} & marks.keys():
            tables[item.function, marks["sampled"].args[0]].append(item)
    for (_, every), cases in tables.items():
        yield from (case for index, case in enumerate(cases) if (index - sample) % min(every, len(cases)))
