"""Data, caches and work folders in an S3 emulator, beside the same on a disk."""

import gzip
import importlib.util
import json
import re
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from cluster import new_bucket
from support import all_rows, flip, logged, prose, typed

import jaxformer
from jaxformer import Experiment, UserError, grid, storage
from jaxformer.checkpoints.checkpoints import saved_steps
from jaxformer.checkpoints.metrics import read_metrics
from jaxformer.data import files, tokens
from jaxformer.data.rows import gather
from jaxformer.storage.folders import owning_when_free
from jaxformer.storage.lease import Lease
from jaxformer.training import trainer
from jaxformer.training.corpus import prepare

TEXTS = {
    "a.txt": "\n".join(prose(100)).encode(),
    "deep/b.jsonl.gz": gzip.compress("".join(json.dumps({"text": line}) + "\n" for line in prose(50, 1)).encode()),
    "deep/c.txt": "\r\n".join(prose(50, 2)).encode(),
    "deep/.hidden.txt": b"never read",
}


@pytest.fixture
def s3(monkeypatch):
    emulator, bucket = new_bucket(monkeypatch)
    for name, content in TEXTS.items():
        Path("texts/deep").mkdir(parents=True, exist_ok=True)
        for root in ("texts", f"{bucket}/texts"):
            storage.write_atomically(storage.path(root) / name, content)
    return emulator, bucket


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["", "/", "/a.txt", "/*", "/*.txt", "/**", "/**/*.txt", "/d*", "/deep/.h*"])
def test_a_pattern_names_the_same_files_as_on_a_disk(s3, pattern):
    found = [str(file).removeprefix(f"{s3[1]}/") for file in files.expand(f"{s3[1]}/texts{pattern}")]
    assert found == list(map(str, files.expand(f"texts{pattern}")))


@pytest.mark.slow
@pytest.mark.oldest
def test_a_folder_has_the_same_splits_as_on_a_disk(s3):
    Path("set/data").mkdir(parents=True)
    roots = "set", f"{s3[1]}/set"
    for root in roots:
        storage.write_atomically(storage.path(root) / "README.md", b"# A set")
        for seed, name in enumerate(("train-0", "train-1", "dev", "test")):
            storage.write_atomically(storage.path(root) / f"data/{name}.txt", "\n".join(prose(9, seed)).encode())
    local, remote = (prepare(typed({"data.train": root, "tokenizer.kind": "byte"})) for root in roots)
    assert remote.hashes == local.hashes
    assert [remote.counts[part]["documents"] for part in ("train", "eval", "test")] == [2, 1, 1]


@pytest.mark.slow
def test_a_new_host_fetches_only_what_it_reads_yet_notices_an_edit(s3, monkeypatch):
    emulator, bucket = s3
    monkeypatch.setattr(tokens, "SHARD_BYTES", 1024)
    monkeypatch.setattr(tokens, "WINDOW_BYTES", 256)
    fields = {"data.text_unit": "line", "data.seq_len": 64, "data.packing": "whole", "tokenizer.kind": "char"}
    local = prepare(typed(fields | {"data.train": "texts", "cache_dir": "other"}))
    expected = all_rows(local.train[0])
    config = typed(fields | {"data.train": f"{bucket}/texts", "cache_dir": f"{bucket}/cache"})
    assert prepare(config).hashes == local.hashes

    shutil.rmtree("cache")
    emulator.requests.clear()
    (packed,) = prepare(config).train
    assert len(packed.stream.shards) > 4
    assert {method for method, _ in emulator.requests} <= {"GET", "HEAD"}
    assert not emulator.read((".txt", ".gz", "text.bin", "documents.bin", ".tokens", "pieces.bin", "index.bin"))
    for _ in range(2):
        np.testing.assert_array_equal(gather([(packed, 0)], 1, packed.size, True).tokens[0], expected.tokens[0])
    assert len(emulator.read(".tokens")) == 1

    with monkeypatch.context() as patch:
        patch.setattr("jaxformer.data.stream.COPIED_TOKENS", 0)
        np.testing.assert_equal(all_rows(packed), expected)
    (copy,) = Path("cache").rglob("*.tokens")
    copy.write_bytes(b"cut")
    np.testing.assert_equal(all_rows(prepare(config).train[0]), expected)
    flip(copy)
    np.testing.assert_equal(all_rows(prepare(config).train[0]), expected)
    storage.write_atomically(packed.stream.shards[0] / tokens.TOKENS, bytes(copy.stat().st_size))
    shutil.rmtree("cache")
    np.testing.assert_equal(all_rows(prepare(config).train[0]), expected)

    storage.write_atomically(storage.path(f"{bucket}/texts/a.txt"), TEXTS["a.txt"].replace(b"cat", b"dog"))
    assert prepare(config).hashes["data"] != local.hashes["data"]


@pytest.mark.slow
def test_an_upload_that_was_cut_short_is_made_again_also_by_workers(s3, monkeypatch):
    emulator, bucket = s3
    monkeypatch.setattr("jaxformer.data.sources.PART_BYTES", 1)
    monkeypatch.setattr("jaxformer.data.workers.BYTES_A_WORKER", 1)
    fields = {"data.train": f"{bucket}/texts", "data.text_unit": "line", "cache_dir": f"{bucket}/cache"}
    emulator.refuses = lambda method, path: method == "PUT" and path.endswith(tokens.TOKENS)
    with pytest.raises(UserError, match="cannot be written"):
        jaxformer.prepare_data(fields, workers=1)
    emulator.refuses = lambda method, path: False
    shutil.rmtree("cache")
    jaxformer.prepare_data(fields, workers=2)
    shutil.rmtree("cache")
    local = prepare(typed(fields | {"data.train": "texts", "cache_dir": "other"}))
    np.testing.assert_equal(all_rows(prepare(typed(fields)).train[0]), all_rows(local.train[0]))


@pytest.mark.slow
def test_a_run_fails_resumes_branches_and_is_set_aside_in_a_bucket(s3, tiny, caplog):
    emulator, bucket = s3
    fields = tiny | {"data.train": "texts", "checkpoint.every": 2, "checkpoint.keep": 1, "log.tensorboard": True}
    unbroken, run = jaxformer.train(fields, "unbroken"), storage.path(f"{bucket}/run")
    emulator.refuses = lambda method, path: method == "PUT" and path.endswith("/4/commit_success.txt")
    failed = jaxformer.train(fields, run)
    assert (failed["status"], failed["step"], saved_steps(run / "checkpoints")) == ("failed", 2, [2])
    emulator.refuses = lambda method, path: False
    branch = jaxformer.train(fields, f"{bucket}/branch", start_from=f"{run}@2")
    assert branch["params_sha256"] == unbroken["params_sha256"]

    assert jaxformer.train(fields, run) == unbroken | {"workdir": str(run)}
    assert "step 4 was cut short" in caplog.text
    assert [child.name for child in storage.children(run / "checkpoints")] == ["6"]
    losses = [(row["step"], row["train/loss"]) for row in read_metrics(run / "metrics.jsonl")]
    assert losses == list(logged("unbroken", "train/loss").items())
    assert any(b"eval/loss" in storage.read_bytes(file) for file in storage.children(run / "tensorboard"))

    Path("texts/a.txt").write_text("\n".join(prose(100, seed=5)))
    with pytest.raises(UserError, match="the data"):
        jaxformer.train(fields, run)
    rerun = jaxformer.train(fields, run, on_change="rerun")
    assert rerun["params_sha256"] == jaxformer.train(fields, "fresh")["params_sha256"] != unbroken["params_sha256"]
    assert jaxformer.report(f"{run}.old1")["trials"][0]["params_sha256"] == unbroken["params_sha256"]
    assert not list(Path().glob("s3:*"))


@pytest.mark.slow
def test_a_sweep_stops_resumes_and_reports_in_a_bucket(s3, tiny, monkeypatch):
    def rate(optim, steps, step, real=trainer.learning_rate):
        if optim.lr == 0.02 and step == 2:
            signal.raise_signal(signal.SIGTERM)
        return real(optim, steps, step)

    experiment, folder = Experiment(tiny, grid({"optim.lr": [0.01, 0.02]}), seeds=[0]), f"{s3[1]}/sweep"
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "learning_rate", rate)
        assert [trial["status"] for trial in jaxformer.sweep(experiment, folder)["trials"]] == ["done", "stopped"]
    local = jaxformer.sweep(experiment, "sweep")
    assert jaxformer.sweep(experiment, folder)["arms"] == jaxformer.report(folder)["arms"] == local["arms"]
    page = storage.read_bytes(storage.path(f"{folder}/report.html")).decode()
    own = Path("sweep/report.html").read_text()
    assert page.count("<figure") == own.count("<figure") > 0
    timed = re.compile(
        r'base64,[^"]*|<style>.*?</style>|<h2>(Curves|Cost)</h2>.*?(?=<h2>)', re.DOTALL
    )  # These hold seconds.
    assert timed.sub("", page.replace(folder, "sweep")) == timed.sub("", own)


@pytest.mark.slow
def test_a_live_runs_folder_is_refused_and_a_silent_ones_taken_over(s3, monkeypatch):
    emulator, folder = s3[0], storage.path(f"{s3[1]}/run")
    monkeypatch.setenv("JAXFORMER_TIMEOUT", "3")
    with storage.owning(folder):
        with pytest.raises(UserError, match="in use by a live run"), storage.owning(folder):
            pass
        (claim,) = storage.children(folder)
        emulator.refuses = lambda method, path: method == "PUT" and path.endswith(claim.name)
        with storage.owning(folder):
            assert not claim.exists()
        with pytest.raises(OSError, match="took over"):
            storage.write_json(folder / "result.json", {})
    assert storage.children(folder) == []


@pytest.mark.slow
def test_runs_that_start_at_once_own_the_folder_one_after_another(s3, monkeypatch):
    monkeypatch.setenv("JAXFORMER_TIMEOUT", "10")
    folder, events = storage.path(f"{s3[1]}/run"), []
    looked, all_looked, rivals = set(), threading.Barrier(3, timeout=60), Lease._rivals

    def rivals_in_the_worst_order(lease):
        """Each run has looked for the others before any acts on what it saw."""
        found = rivals(lease)
        if len(looked) < all_looked.parties:
            looked.add(lease)
            all_looked.wait()
        return found

    def claim(_):
        with owning_when_free(folder, seconds=120):
            events.append("takes")
            time.sleep(0.5)
            events.append("leaves")

    monkeypatch.setattr(Lease, "_rivals", rivals_in_the_worst_order)
    storage.each(claim, range(3), remote=True)
    assert events == ["takes", "leaves"] * 3


@pytest.mark.slow
def test_a_bucket_that_is_absent_or_closed_is_explained(s3, tiny):
    emulator, bucket = s3
    with pytest.raises(UserError, match="cannot be made"):
        jaxformer.train(tiny, f"{bucket}-absent/run")
    with pytest.raises(UserError, match="does not exist"):
        jaxformer.train(tiny | {"data.train": f"{bucket}/absent.txt"})
    with pytest.raises(UserError, match="bucket does not exist"):
        jaxformer.train(tiny | {"data.train": f"{bucket}-absent/text"})
    emulator.refuses = lambda method, path: True
    with pytest.raises(UserError, match="credentials"):
        jaxformer.report(f"{bucket}/closed")


def test_a_missing_backend_gives_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r'pip install "\.\[s3\]"'):
        storage.path("s3://no-backend/run")
