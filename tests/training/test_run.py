import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support import assert_trees_close, logged, prose, saved, snapshot

import jaxformer
from jaxformer import UserError, storage
from jaxformer.checkpoints import manifest
from jaxformer.checkpoints.checkpoints import saved_steps
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.training import trainer


@pytest.fixture
def stop_at(monkeypatch):
    """Trains until the process gets a signal while it queues that step."""

    def train(step, fields, workdir, number=signal.SIGTERM, **options):
        def rate(optim, steps, current, real=trainer.learning_rate):
            if current == step:
                signal.raise_signal(number)
            return real(optim, steps, current)

        with monkeypatch.context() as patch:
            patch.setattr(trainer, "learning_rate", rate)
            result = jaxformer.train(fields, workdir, **options)
        assert (result["status"], result["step"]) == ("stopped", step)
        assert saved_steps(Path(workdir, "checkpoints"))[-1] == step

    return train


def test_a_run_learns_and_records_what_it_did(tiny, capsys):
    extras = {"log.layer_norms": True, "log.attention_logits": True, "log.tensorboard": True, "log.progress": True}
    extras |= {"train.steps": 40, "eval.every": 20, "checkpoint.every": 10, "checkpoint.milestones": [3]}
    result = jaxformer.train(tiny | extras, "run")
    assert (result["status"], result["step"]) == ("done", 40)
    assert logged("run", "train/loss")[1] == pytest.approx(np.log(257), abs=0.1)
    assert logged("run", "eval/loss")[20] > logged("run", "eval/loss")[40] == result["metrics"]["eval/loss"]
    assert result["metrics"]["eval/loss"] < 3.2
    assert saved_steps(Path("run/checkpoints")) == [3, 30, 40]
    norms = [value for name, value in result["metrics"].items() if name.startswith("grad_norm/")]
    assert np.linalg.norm(norms) == pytest.approx(result["metrics"]["train/grad_norm"], rel=1e-5)
    embedding = np.linalg.norm(saved("run", 40)["params.embedding"])
    assert result["metrics"]["weight_norm/embedding"] == pytest.approx(embedding, rel=1e-5)
    assert result["metrics"]["max_attention_logit/layer_0"] > logged("run", "max_attention_logit/layer_0")[1] > 0
    assert b"eval/loss" in next(Path("run/tensorboard").iterdir()).read_bytes()
    assert RunFolder(Path("run")).manifest().attention_backends == ["blockwise"]
    assert "tokens/s" in capsys.readouterr().err

    finished = snapshot("run")
    assert jaxformer.train("run/config.json", "run") == result
    assert snapshot("run") == finished


def test_a_stopped_run_resumes_bit_for_bit_across_epochs(tiny, stop_at):
    Path("few.txt").write_text("\n".join(prose(12)))
    fields = tiny | {"data.train": "few.txt", "train.steps": 15, "optim.warmup_steps": 4, "model.dropout": 0.5}
    unbroken = jaxformer.train(fields, "unbroken")
    stop_at(7, fields, "run")
    stop_at(9, fields, "run", signal.SIGINT)
    assert jaxformer.train(fields, "run") == unbroken | {"workdir": "run"}
    for name in ("train/loss", "train/lr"):
        assert logged("run", name) == logged("unbroken", name)
    assert jaxformer.train(fields | {"seed": 1}, "other")["params_sha256"] != unbroken["params_sha256"]


def test_a_checkpoint_written_behind_later_steps_holds_its_own_step(tiny):
    fields = tiny | {"optim.schedule": "constant"}
    jaxformer.train(fields | {"train.steps": 30, "checkpoint.milestones": [2]}, "long")
    jaxformer.train(fields | {"train.steps": 2}, "short")
    np.testing.assert_equal(saved("long", 2), saved("short", 2))


def test_a_run_moves_between_meshes_and_records_it(tiny, stop_at):
    stop_at(2, tiny | {"mesh.fsdp": 4, "train.microbatches": 2}, "run")
    jaxformer.train(tiny, "run")
    jaxformer.train(tiny, "unbroken")
    assert_trees_close(saved("run", 6), saved("unbroken", 6))
    (entry,) = RunFolder(Path("run")).manifest().history
    assert (entry["step"], entry["changes"]["mesh.fsdp"]) == (2, [4, 1])


def test_another_config_a_live_run_and_a_strangers_files_are_left_alone(tiny, stop_at):
    stop_at(2, tiny, "run")
    before = snapshot("run")
    with pytest.raises(UserError, match=r"optim.lr: 0.01 -> 0.5"):
        jaxformer.train(tiny | {"optim.lr": 0.5}, "run")
    with storage.owning(Path("run")), pytest.raises(UserError, match="in use by a live run"):
        jaxformer.train(tiny, "run")
    assert snapshot("run") == before
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text("{}")
    with pytest.raises(UserError, match=r"holds a config\.json"):
        jaxformer.train(tiny, "theirs")
    with pytest.raises(UserError, match="cannot be made"):
        jaxformer.train(tiny, "theirs/config.json")


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"optim.no_decay": "embeding"}, "matches no weight"), ({"model.attention_backend": "cudnn"}, "NVIDIA")],
)
def test_mistakes_that_only_tracing_finds_leave_no_folder(tiny, fields, message):
    with pytest.raises(UserError, match=message):
        jaxformer.train(tiny | fields, "run")
    assert not Path("run").exists()


def test_a_run_extends_only_where_the_schedules_agree(tiny):
    constant = tiny | {"optim.schedule": "constant"}
    jaxformer.train(constant | {"train.steps": 3}, "run")
    assert jaxformer.train(constant, "run")["params_sha256"] == jaxformer.train(constant, "unbroken")["params_sha256"]
    jaxformer.train(tiny | {"train.steps": 3}, "cosine")
    with pytest.raises(UserError, match="cannot be extended"):
        jaxformer.train(tiny, "cosine")


def test_a_branch_takes_weights_optimizer_and_data_position(tiny, stop_at):
    whole = jaxformer.train(tiny | {"checkpoint.milestones": [2]}, "trunk")
    with pytest.raises(UserError, match=r"no checkpoint at step 3. It has: \[2, 6\]"):
        jaxformer.train(tiny, "branch", start_from="trunk@3")
    with pytest.raises(UserError, match="does not fit this model"):
        jaxformer.train(tiny | {"model.mlp_dim": 8}, "branch", start_from="trunk@2")
    stop_at(4, tiny, "branch", start_from="trunk@2")
    shutil.rmtree("trunk")
    assert jaxformer.train(tiny, "branch", start_from="trunk@2")["params_sha256"] == whole["params_sha256"]
    assert min(logged("branch", "train/loss")) == 3


def test_a_branch_never_quietly_scores_what_its_parent_trained_on(tiny):
    jaxformer.train(tiny | {"train.steps": 2}, "trunk")
    with pytest.raises(UserError, match="would hold out"):
        jaxformer.train(tiny | {"data.split_seed": 1}, "branch", start_from="trunk")
    Path("more.txt").write_text("\n".join(prose(150)))
    jaxformer.train(tiny | {"data.train": "more.txt"}, "branch", start_from="trunk")
    assert "not checked" in jaxformer.report("branch")["warnings"][0]


def test_a_branch_is_stale_once_its_parent_is_replaced(tiny):
    jaxformer.train(tiny | {"train.steps": 2}, "trunk")
    old = jaxformer.train(tiny, start_from="trunk@2")
    shutil.rmtree("trunk")
    jaxformer.train(tiny | {"train.steps": 2, "optim.lr": 0.1}, "trunk")
    with pytest.raises(UserError, match="the checkpoint that it started from"):
        jaxformer.train(tiny, old["workdir"], start_from="trunk@2")
    new = jaxformer.train(tiny, start_from="trunk@2")
    rerun = jaxformer.train(tiny, old["workdir"], start_from="trunk@2", on_change="rerun")
    assert rerun["params_sha256"] == new["params_sha256"] != old["params_sha256"]


def test_changed_data_is_refused_kept_or_rerun_and_a_default_folder_is_fresh(tiny, corpus):
    fields = tiny | {"data.train": shutil.copy(corpus, "mine.txt")}
    old = jaxformer.train(fields)
    Path("mine.txt").write_text("\n".join(prose(120, seed=1)))
    with pytest.raises(UserError, match="the data"):
        jaxformer.train(fields, old["workdir"])
    assert jaxformer.train(fields, old["workdir"], on_change="keep") == old | {"stale": ["the data"]}
    new = jaxformer.train(fields)
    assert new["workdir"] != old["workdir"]
    assert jaxformer.train(fields, old["workdir"], on_change="rerun")["params_sha256"] == new["params_sha256"]
    assert (
        RunFolder(Path(old["workdir"] + ".old1")).result().params_sha256 == old["params_sha256"] != new["params_sha256"]
    )


def test_a_run_kept_on_new_data_keeps_its_tokenizer(tiny, stop_at):
    Path("mine.txt").write_text("\n".join(prose(50)))
    fields = tiny | {"data.train": "mine.txt", "tokenizer.kind": "char"}
    stop_at(2, fields, "run")
    tokenizer = Path("run/tokenizer.model").read_bytes()
    Path("mine.txt").write_text("\n".join(prose(50)).replace("cat", "CAT"))
    assert jaxformer.train(fields, "run", on_change="keep")["status"] == "done"
    assert Path("run/tokenizer.model").read_bytes() == tokenizer
    assert "the data" in jaxformer.report("run")["warnings"][0]


def test_an_edited_checkout_is_refused_and_an_upgrade_is_warned_of(tiny, stop_at, monkeypatch, caplog):
    stop_at(2, tiny, "run")
    monkeypatch.setattr(manifest, "code_version", lambda: {"version": "9", "sha256": "new", "checkout": True})
    with pytest.raises(UserError, match="jaxformer checkout"):
        jaxformer.train(tiny, "run")
    monkeypatch.setattr(manifest, "code_version", lambda: {"version": "9", "sha256": "new", "checkout": False})
    assert jaxformer.train(tiny, "run")["status"] == "done"
    assert "code.version" in caplog.text


@pytest.mark.parametrize("fields", [{"optim.lr": 1e4}, {"optim.lr": 1e15, "train.max_loss": None}])
def test_a_diverged_run_says_so_and_saves_its_last_sound_state(tiny, fields):
    result = jaxformer.train(tiny | fields, "run")
    assert (result["status"], result["metrics"]["eval/loss"]) == ("diverged", None)
    assert f"Step {result['step'] + 1} was not applied" in result["reason"]
    assert all(np.isfinite(array).all() for array in saved("run", result["step"]).values())
    json.loads(Path("run/result.json").read_text(), parse_constant=pytest.fail)


def test_a_last_step_that_ruins_the_weights_is_a_divergence_too(tiny):
    assert jaxformer.train(tiny | {"optim.lr": 1e4, "train.steps": 1}, "run")["status"] == "diverged"


@pytest.mark.parametrize("damage", ["cut short", "corrupt", "no result"])
def test_a_run_recovers_from_what_a_kill_or_a_bad_disk_leaves(tiny, damage, caplog):
    fields = tiny | {"checkpoint.every": 3}
    whole = jaxformer.train(fields, "run")
    Path("run/result.json").unlink()
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "tra')
    if damage == "cut short":
        Path("run/checkpoints/6").rename("run/checkpoints/6.orbax-checkpoint-tmp")
    if damage == "corrupt":
        for path in Path("run/checkpoints/6").rglob("d/*"):
            path.write_bytes(path.read_bytes()[:20])
    assert jaxformer.train(fields, "run") == whole
    assert [json.loads(line)["step"] for line in Path("run/metrics.jsonl").read_text().splitlines()] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]
    assert {"cut short": "cut short", "corrupt": "6 is damaged", "no result": ""}[damage] in caplog.text
    assert saved_steps(Path("run/checkpoints")) == [3, 6]


def test_a_failed_background_save_fails_the_run_and_keeps_the_checkpoint_before_it(tiny, monkeypatch):
    import orbax.checkpoint as ocp

    def finalize(self, directory, real=ocp.PyTreeCheckpointHandler.finalize):
        if directory.name.startswith("4"):
            raise OSError(28, "No space left on device")
        real(self, directory)

    fields = tiny | {"checkpoint.every": 2, "checkpoint.keep": 1}
    with monkeypatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", finalize)
        result = jaxformer.train(fields, "run")
    assert (result["status"], result["step"], saved_steps(Path("run/checkpoints"))) == ("failed", 2, [2])
    assert "No space left" in result["reason"]
    assert jaxformer.train(fields, "run")["params_sha256"] == jaxformer.train(fields, "unbroken")["params_sha256"]


def test_a_folder_from_a_later_release_is_refused(tiny):
    Path("run").mkdir()
    Path("run/manifest.json").write_text('{"jaxformer_format": 99}')
    with pytest.raises(UserError, match="format 99"):
        jaxformer.train(tiny, "run")
