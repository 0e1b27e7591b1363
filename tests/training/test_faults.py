"""Damaged checkpoints, full and read-only disks, and too little memory."""

import errno
import os
import re
import resource
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest
from spying import hashes
from support import DAMAGE, ROOT, command, config_file, flip, logged, run_json, snapshot

import jaxformer
from jaxformer import Experiment, UserError, grid
from jaxformer.checkpoints import checkpoints
from jaxformer.checkpoints.checkpoints import Checkpoints, saved_steps
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.cli import main
from jaxformer.cli.config_reference import field_reference
from jaxformer.core.errors import LESS_MEMORY, LESS_MEMORY_IN_USE, MORE_SPACE


def largest(folder):
    return max((path for path in Path(folder).rglob("d/*")), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_of_a_checkpoint_restores_no_wrong_number(damage):
    rng = np.random.default_rng(0)
    states = {step: {"w": jax.numpy.asarray(rng.normal(size=4096)), "step": jax.numpy.int32(step)} for step in (1, 2)}
    writer, restored = Checkpoints(Path("sound"), 2, ()), Counter()
    for step, state in states.items():
        writer.save(step, state)
    writer.wait()
    for number, file in enumerate(path for path in sorted(Path("sound/2").rglob("*")) if path.is_file()):
        copy = shutil.copytree("sound", Path(str(number)))
        DAMAGE[damage](copy / file.relative_to("sound"))
        state = Checkpoints(copy, 2, ()).restore_latest(states[1])
        np.testing.assert_array_equal(state["w"], states[int(state["step"])]["w"], str(file))
        restored[int(state["step"])] += 1
    assert restored[1] >= 3  # Nothing reads the others.


def test_a_flipped_weight_is_refused_by_load_and_passed_over_by_training(tiny, caplog):
    fields = tiny | {"checkpoint.every": 3}
    whole = jaxformer.train(fields, "run")
    for file in Path("run/checkpoints/6").glob("ocdbt*/d/*"):
        for at in np.linspace(0, 1, file.stat().st_size // 2000, endpoint=False):
            flip(file, at)
    with pytest.raises(UserError, match=r"6 is damaged.*delete the run's result\.json"):
        jaxformer.load("run")
    Path("run/result.json").unlink()
    assert jaxformer.train(fields, "run") == whole
    assert re.search("Checkpoint 6 is damaged .* goes on from 3", caplog.text)

    Path("run/result.json").unlink()
    for step in (3, 6):
        largest(f"run/checkpoints/{step}").unlink()
    with pytest.raises(UserError, match=r"No checkpoint in .* can be read"):
        jaxformer.train(fields, "run")
    assert saved_steps(Path("run/checkpoints")) == [3, 6]


def test_the_advice_on_memory_names_real_fields():
    resumes = {entry["path"]: entry["execution"] for entry in field_reference()}
    same_folder, new_folder = (re.findall(r"\w+\.\w+", sentence) for sentence in LESS_MEMORY.split(". ")[:2])
    assert [resumes[path] for path in same_folder + new_folder] == [True] * 3 + [False] * 3
    assert set(re.findall(r"\w+\.\w+", LESS_MEMORY)) <= resumes.keys()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_running_out_of_memory_says_what_to_change_in_a_run_and_in_a_sweep(tiny, capsys):
    # The scores of 8 rows of 2**17 tokens take a terabyte. The limit refuses it even where the kernel would not.
    fields = tiny | {"model.attention_backend": "reference", "data.seq_len": 2**17, "model.position": "rotary"}
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**34, limits[1]))
    try:
        assert main(["train", f"--config={config_file(fields)}", "--workdir=run"]) == 1
        said = capsys.readouterr()
        result = jaxformer.sweep(Experiment(fields, grid({"data.seq_len": [16, 2**17]}), seeds=[0]), "sweep")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert "Out of memory" in said.out
    assert LESS_MEMORY in said.out
    assert "Traceback" not in said.err
    assert [trial["status"] for trial in result["trials"]] == ["done", "failed"]
    assert LESS_MEMORY in result["trials"][1]["reason"]
    assert "train.microbatches" in Path(result["report"]).read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_weights_or_a_cache_that_cannot_be_allocated_end_the_command_with_a_remedy(tiny):
    def refused(*arguments):
        limited = ["sh", "-c", f'ulimit -v {2**25}; exec "$@"', "sh", *command(*arguments)]  # 32 GiB.
        said = subprocess.run(limited, capture_output=True, text=True, timeout=120, check=False)
        assert (said.returncode, "Traceback" in said.stderr) == (1, False)
        return said.stdout + said.stderr

    assert LESS_MEMORY in refused("train", f"--config={config_file(tiny | {'model.vocab_size': 2**30})}")
    wide = {"model.position": "none", "model.head_dim": 2**13, "model.max_positions": 2**20, "train.steps": 0}
    jaxformer.train(tiny | wide, "run")
    assert LESS_MEMORY_IN_USE in refused("generate", "run", "--prompt=a", "--max_new_tokens=1000000")


def test_too_little_memory_to_restore_condemns_no_checkpoint_and_keeps_the_result(tiny, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer.\nBuffer 1: ...")

    fields = tiny | {"optim.schedule": "constant", "checkpoint.every": 3}
    jaxformer.train(fields, "run")
    before = snapshot("run")
    monkeypatch.setattr(checkpoints, "restore", exhausted)
    result = jaxformer.train(fields | {"train.steps": 9}, "run")
    assert (result["status"], result["step"]) == ("failed", 6)
    assert result["reason"].endswith(f"device buffer. {LESS_MEMORY}")
    assert snapshot("run") == before


def test_a_disk_that_fills_at_any_of_a_runs_own_files_costs_only_a_second_command(tiny, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        nonlocal room
        if (room := room - (sys._getframe(1).f_code.co_name == "synced")) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    whole, refused = jaxformer.train(tiny, "unbroken"), []
    for files in range(6):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            room = files
            with pytest.raises(UserError, match=f"No space left on device. {MORE_SPACE}") as error:
                jaxformer.train(tiny, f"run{files}")
        refused.append(Path(str(error.value).split()[0]).name)
        assert not list(Path(f"run{files}").glob("*.partial"))
        assert jaxformer.train(tiny, f"run{files}") == whole | {"workdir": f"run{files}"}
    assert refused == ["manifest.json", "tokenizer.model", "config.json", "metrics.jsonl", "cost.json", "result.json"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is always full.")
def test_a_disk_that_fills_under_tensorboard_fails_the_run_and_does_not_hang_it(tiny, monkeypatch):
    from tensorboardX import record_writer

    monkeypatch.setattr(record_writer, "open_file", lambda _: Path("/dev/full").open("wb"))  # noqa: SIM115
    result = jaxformer.train(tiny | {"log.tensorboard": True}, "run")
    assert result["status"] == "failed"
    assert MORE_SPACE in result["reason"]


def test_a_stack_that_was_killed_as_it_formed_forms_again(tiny):
    experiment = Experiment(tiny, grid({"optim.lr": [0.01, 0.02, 0.03]}), seeds=[0])
    whole = jaxformer.sweep(experiment, "sweep", stack=2)
    first, *others = folders = [Path(trial["workdir"]) for trial in whole["trials"]]
    for folder in (*others, first / "checkpoints"):
        shutil.rmtree(folder)
    for name in ("result.json", "metrics.jsonl"):
        (first / name).unlink()
    assert hashes(jaxformer.sweep(experiment, "sweep", stack=2)) == hashes(whole)
    assert [RunFolder(folder).manifest().stack for folder in folders] == [[2, 0], [2, 1], None]


@pytest.fixture
def disk():
    """A file system of its own in ./disk, and a function that changes its mount options."""
    (place := Path("disk").resolve()).mkdir()
    if sys.platform != "linux" or subprocess.run(["mount", "-t", "tmpfs", "tmpfs", place]).returncode:
        pytest.skip("It needs the right to mount a tmpfs.")
    yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", place], check=True)
    subprocess.run(["umount", "--lazy", place], check=True)


def said_by(*arguments):
    """Of a command that must fail, and cleanly."""
    done = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300)
    assert done.returncode in (1, 2), done.stderr
    assert f'File "{ROOT / "jaxformer"}' not in done.stderr, done.stderr  # TensorStore may print tracebacks of its own.
    return done.stdout + done.stderr


@pytest.mark.results
@pytest.mark.parametrize("words", [["train"], ["sweep", "--seeds=2", "--parallel=1"]], ids=["train", "sweep"])
def test_a_really_full_disk_says_so_and_changes_no_bit(tiny, disk, words):
    fields = {"train.steps": 40, "checkpoint.every": 10, "checkpoint.keep": 4, "log.tensorboard": True}
    arguments = [*words, f"--config={config_file(tiny | fields)}"]
    on_disk, kept = [*arguments, "--workdir=disk/work", "--config.cache_dir=disk/cache"], set()
    for kibibytes in (8, 40, 80, 160, 320, 480):
        disk(f"size={kibibytes}k")
        assert MORE_SPACE in said_by(*on_disk)
        assert kept <= (kept := set(Path("disk").glob("work/**/checkpoints/?0")))
    assert kept
    disk("size=64m")
    ends = [run_json(*on_disk), run_json(*arguments, "--workdir=unbroken")]
    resumed, unbroken = (end.get("trials", [end]) for end in ends)
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert ours["params_sha256"] == theirs["params_sha256"]
        assert logged(ours["workdir"], "train/loss") == logged(theirs["workdir"], "train/loss")


@pytest.mark.results
def test_a_really_read_only_disk_gives_what_it_holds_and_refuses_more(tiny, disk):
    train = ["train", f"--config={config_file(tiny | {'optim.schedule': 'constant', 'cache_dir': 'disk/cache'})}"]
    whole = run_json(*train, "--workdir=disk/run")
    for file in Path("disk/cache").rglob("*.tokens"):
        file.touch()  # It is hashed again, and the new stamp cannot be noted.
    disk("ro")
    assert run_json(*train, "--workdir=disk/run") == whole
    assert run_json(*train, "--workdir=beside") == whole | {"workdir": "beside"}
    assert "read-only. Choose another --workdir" in said_by(*train, "--workdir=disk/run", "--config.train.steps=9")
    assert "Read-only file system. Choose another --workdir" in said_by(*train, "--workdir=disk/new")
    assert "--config.cache_dir" in said_by(*train, "--workdir=new", "--config.tokenizer.kind=char")
    assert "Read-only file system. Choose another --workdir" in said_by("sweep", train[1], "--workdir=disk/sweep")


@pytest.mark.results
def test_damaged_compiled_programs_change_no_bit(tiny):
    train = ["train", f"--config={config_file(tiny | {'cache_dir': 'cache'})}"]
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    whole = run_json(*train, "--workdir=run", env=env)
    for damage in ("a flipped bit", "cut short"):
        programs = list(Path("cache/compiled").iterdir())
        assert len(programs) >= 3
        for file in programs:
            DAMAGE[damage](file)
        assert run_json(*train, f"--workdir={damage}", env=env) == whole | {"workdir": damage}
