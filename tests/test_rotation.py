"""Which tests a commit runs."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest
import rotation

SUITE = """
import pytest
pytestmark = pytest.mark.slow

@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", [*range(7), pytest.param("long", marks=pytest.mark.results)])
def test_table(case): ...

@pytest.mark.sampled(6)
@pytest.mark.parametrize("case", range(2))
def test_short_table(case): ...

def test_alone(): ...

@pytest.mark.every_commit
def test_guard(): ...
"""
TABLE = {f"test_table[{case}]" for case in range(7)}
SHORT_TABLE = {"test_short_table[0]", "test_short_table[1]"}


@pytest.fixture
def selected(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini("[pytest]\nmarkers =\n slow\n results\n sampled\n every_commit")
    pytester.makepyfile(SUITE)

    def names(marks, turn, shares=1):
        options = ["--collect-only", "-m", marks, f"--rotation={turn}", f"--shares={shares}"]
        options += ["-p", "no:unraisableexception"]  # It would collect this whole process's garbage each time.
        (finish,) = pytester.inline_run(*options, plugins=[rotation]).getcalls("pytest_collection_finish")
        return {item.name for item in finish.session.items}

    return names


@pytest.mark.parametrize("shares", [1, 3])
def test_every_case_gets_its_turn_and_no_more(selected, shares):
    turns = range(30 * shares, 36 * shares)
    runs = Counter(name for turn in turns for name in selected("not results", turn, shares))
    # Of six samples, a case of sampled(3) is in two. A table shorter than its n gives one case to each.
    expected = dict.fromkeys(TABLE, 2) | dict.fromkeys(SHORT_TABLE, 3) | {"test_alone": 6, "test_guard": len(turns)}
    assert runs == expected


def test_a_test_that_needs_the_peer_is_slow(selected, pytester):
    pytester.makepyfile(
        test_more="""
        import pytest
        @pytest.fixture
        def saved(peer): ...
        def test_direct(peer): ...
        def test_indirect(saved): ...
        def test_quick(): ...
        """
    )
    assert selected("not slow", 0) == {"test_quick"}


def test_make_results_runs_exactly_the_rest(selected):
    sample = {"test_table[1]", "test_table[4]", "test_short_table[0]"}
    assert selected("not results", 4) == sample | {"test_alone", "test_guard"}
    assert selected("results", 4) == (TABLE | SHORT_TABLE | {"test_table[long]"}) - sample


def test_the_rotation_follows_the_commit():
    def git(*arguments):
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        subprocess.run(["git", *author, *arguments], check=True, capture_output=True)

    git("init", "full")
    full, shallow = [], []
    for index in range(3):
        git("-C", "full", "commit", "--allow-empty", "--no-gpg-sign", "-m", str(index))
        git("clone", "--depth=1", Path("full").resolve().as_uri(), f"shallow{index}")
        full.append(rotation.of_commit("full"))
        shallow.append(rotation.of_commit(f"shallow{index}"))
    assert full == [1, 2, 3]
    assert len(set(shallow)) == 3
