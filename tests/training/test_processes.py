"""Real processes, killed and started again."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
from spying import hashes
from support import REAL_DATA, command, config_file, logged, prose, run_json

from jaxformer.checkpoints.checkpoints import saved_steps
from jaxformer.storage import stamp_of


def started(arguments, ready):
    """The command's process, at the moment when `ready()` holds."""
    process = subprocess.Popen(command(*arguments, "--json"), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 300
    while not ready():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(f"it never got there: {process.communicate()[1]}")
        time.sleep(0.001)
    return process


def last_step():
    return max(logged("run", "train/loss"), default=0)


def saving():
    return any(Path("run").glob("checkpoints/*tmp*"))


@pytest.mark.slow
def test_sigkill_during_a_save_and_sigterm_change_no_bit(tiny):
    config = config_file(tiny | {"model.dropout": 0.5, "train.steps": 300, "checkpoint.every": 50})
    train = ["train", f"--config={config}", "--workdir=run"]
    unbroken = run_json("train", f"--config={config}", "--workdir=unbroken")

    process = started(train, lambda: Path("run/checkpoints/50").exists() and saving())
    process.kill()
    process.communicate()
    killed_at = last_step()
    process = started(train, lambda: last_step() > killed_at)
    process.terminate()
    stopped = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, stopped["status"]) == (1, "stopped")
    assert Path("run/checkpoints", str(stopped["step"])).is_dir()

    assert run_json(*train) == unbroken | {"workdir": "run"}
    assert logged("run", "train/loss") == logged("unbroken", "train/loss")


def killed(arguments, ready):
    """SIGKILL for the command and its children. They are frozen first, so `ready()` is known to hold as they die."""
    with open("stderr", "w") as stderr:
        process = subprocess.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=stderr, process_group=0)
    deadline = time.monotonic() + 300
    try:
        while True:
            assert process.poll() is None, Path("stderr").read_text()
            assert time.monotonic() < deadline
            with contextlib.suppress(FileNotFoundError):  # A folder was renamed under the search.
                if ready():
                    os.killpg(process.pid, signal.SIGSTOP)
                    time.sleep(0.02)
                    if ready():
                        break
            os.killpg(process.pid, signal.SIGCONT)
            time.sleep(0.002)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    return Path("stderr").read_text()


def stamps(pattern):
    """They stay the same unless a file is written again."""
    return {path: stamp_of(path) for path in Path().glob(pattern) if ".partial" not in str(path)}


@pytest.mark.results
def test_12_seeded_kills_while_caching_lose_no_shard_and_change_no_bit(tiny):
    Path("long.txt").write_text("\n".join(prose(40_000)))
    Path("shards.py").write_text("from jaxformer.data import tokens\ntokens.SHARD_BYTES = tokens.WINDOW_BYTES = 2**14")
    fields = {"data.train": "long.txt", "cache_dir": "cache", "imports": ["shards.py"], "data.holdout": 0.01}
    config = config_file(tiny | fields | {"tokenizer.kind": "bpe", "tokenizer.vocab_size": 320})
    train, rng, finished = ["train", f"--config={config}", "--workdir=run"], random.Random(0), {}

    def building(kind, after):
        return len(stamps(f"cache/{kind}/*/entry.json")) >= after and any(Path("cache", kind).glob("*.partial"))

    for kind in ["text", "tokenizers", *["tokens"] * 10]:
        after = len(stamps("cache/tokens/*/entry.json")) + rng.randint(1, 4) if kind == "tokens" else 0
        killed(train, partial(building, kind, after))
        assert finished.items() <= (finished := stamps("cache/*/*/entry.json")).items()
    unbroken = run_json("train", f"--config={config}", "--workdir=unbroken", "--config.cache_dir=other")
    assert run_json(*train) == unbroken | {"workdir": "run"}
    assert finished.items() < stamps("cache/*/*/entry.json").items()
    for path in Path("other").glob("tokens/*/*.tokens"):
        assert Path("cache", *path.parts[1:]).read_bytes() == path.read_bytes()


@pytest.mark.results
def test_26_seeded_kills_while_training_and_saving_lose_no_checkpoint_and_change_no_bit(tiny):
    fields = {"model.dropout": 0.5, "train.steps": 5000, "checkpoint.every": 40, "checkpoint.keep": 1, "log.every": 5}
    config = config_file(tiny | fields)
    train, rng, newest = ["train", f"--config={config}", "--workdir=run"], random.Random(0), 0
    # Whether it is saving: 2 kills as the folder is made, then 11 between saves and 13 within one.
    phases = rng.sample([False] * 11 + [True] * 13, 24)
    for moment in (Path("run").exists, Path("run/config.json").exists):
        killed(train, moment)
    for is_saving in phases:
        target = last_step() + rng.randint(10, 60)
        said = killed(train, lambda at=target, wanted=is_saving: saving() == wanted and last_step() > at)
        assert not newest or f"Going on from step {newest} " in said
        assert "damaged" not in said
        # Only the save of the last step reached, or the one that it waits for, may be unfinished.
        newest = max(saved_steps(Path("run/checkpoints")), default=0)
        assert newest >= last_step() - 2 * 40
    unbroken = run_json("train", f"--config={config}", "--workdir=unbroken")
    assert run_json(*train) == unbroken | {"workdir": "run"}
    assert logged("run", "train/loss") == logged("unbroken", "train/loss")


@pytest.mark.results
@pytest.mark.parametrize("pace", ["--parallel=2", "--stack=2"])
def test_6_seeded_kills_of_a_sweep_lose_no_trial_and_change_no_bit(tiny, pace):
    config = config_file(tiny | {"model.dropout": 0.5, "train.steps": 300, "checkpoint.every": 100, "log.every": 5})
    sweep = ["sweep", f"--config={config}", "--grid=optim.lr=0.01,0.02", "--seeds=3", pace]
    rng, finished = random.Random(pace), {}

    def steps():
        return sum(max(logged(log.parent, "train/loss"), default=0) for log in Path("sweep").glob("*/metrics.jsonl"))

    moments = [lambda: any(Path("sweep").glob("*/config.json"))]
    moments += [lambda at=at: steps() > at for at in (300 * part + rng.randint(10, 150) for part in range(1, 6))]
    for moment in moments:
        killed([*sweep, "--workdir=sweep"], moment)
        assert finished.items() <= (finished := stamps("sweep/*/result.json")).items()
    resumed, unbroken = (run_json(*sweep, f"--workdir={name}") for name in ("sweep", "unbroken"))
    assert len(finished) >= 2
    assert finished.items() < stamps("sweep/*/result.json").items()
    assert len(set(hashes(unbroken))) == 6
    assert hashes(resumed) == hashes(unbroken)
    assert [arm["mean"] for arm in resumed["arms"]] == [arm["mean"] for arm in unbroken["arms"]]


@pytest.mark.results
def test_nanogpts_recipe_reaches_its_loss(optimised):
    config = f"--config=nanogpt_cpu:data={REAL_DATA / 'tinyshakespeare/input.txt'}"
    result = run_json("train", config, "--config.eval.every=0", env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"})
    assert result["metrics"]["eval/tokens"] == 111_541  # The last tenth of the characters, and the end token.
    assert 1.8 < result["metrics"]["eval/loss"] <= 1.92
