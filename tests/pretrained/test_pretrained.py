"""Starting from other weights: what is taken, what is refused, and what is recorded."""

import contextlib
import http.server
import json
import pickle
import shutil
import threading
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from stepping import start
from support import assert_trees_close, prose, tiny_fields, typed
from tasks import GPT2, T5, task_fields
from tokenizers import Tokenizer

import jaxformer
from jaxformer import UserError
from jaxformer.models.weights import by_path
from jaxformer.pretrained.hf import hub


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    (folder / "corpus.txt").write_text("\n".join(prose(120)))
    fields = (
        tiny_fields(folder / "corpus.txt") | GPT2 | {"model.num_layers": 2, "model.max_positions": 32, "eval.every": 2}
    )
    jaxformer.train(fields | {"checkpoint.milestones": [2], "model.dropout": 0.1}, folder / "run")
    jaxformer.export(folder / "run", folder / "gpt2")
    return folder


@pytest.fixture
def gpt2(made):
    return Path(shutil.copytree(made / "gpt2", "gpt2"))


def tuning(base, objective="causal_lm"):
    own = {path: value for path, value in task_fields(objective).items() if not path.startswith("model.")}
    return own | {"model.pretrained": str(base)}


def edit(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_weights(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("name", ["run", "gpt2"])
def test_weights_arrive_in_their_shards(made, name):
    state = start(tuning(made / name) | {"mesh.fsdp": 4, "mesh.tensor": 2})[1]
    assert_trees_close(state.params, jaxformer.load(made / "run").params, atol=0)
    kernel = by_path(state.params)["decoder/layer_1/attention/key/kernel"]
    assert kernel.addressable_shards[0].data.shape == (4, 8)


def test_a_field_that_is_set_wins_even_at_its_default(made):
    assert typed(tuning(made / "gpt2")).model.dropout == 0.1
    config = jaxformer.load_config(tuning(made / "gpt2"))
    config.model.dropout = 0.0
    assert typed(config).model.dropout == 0
    assert typed(jaxformer.load_config("lm_tiny", {"model.pretrained": made / "gpt2"})).model.width == 16


def test_new_tokens_start_at_the_mean_and_a_new_head_at_random(made, caplog):
    old = jaxformer.load(made / "run").params["embedding"]
    grown = start(tuning(made / "run", "fim"))[1].params["embedding"]
    np.testing.assert_allclose(grown, np.r_[old, np.tile(np.mean(old, 0), (3, 1))], atol=1e-7)
    heads = [
        start(tuning(made / "run", "classify") | {"seed": seed})[1].params["classifier"]["kernel"] for seed in (0, 1)
    ]
    assert not np.allclose(*heads)
    assert "start at random: classifier" in caplog.text


@pytest.mark.slow
def test_a_classifier_is_kept_only_for_its_own_labels(made):
    jaxformer.train(tuning(made / "run", "classify"), "tuned")
    trained = jaxformer.load("tuned").params["classifier"]["kernel"]
    for labels, kept in ([], True), (["other", "cat"], False):
        kernel = start(tuning("tuned", "classify") | {"model.labels": labels})[1].params["classifier"]["kernel"]
        assert np.array_equal(kernel, trained) == kept


@pytest.mark.parametrize("change", [{"model.window": 3}, {"model.num_layers": 1}, {"model.activation": "relu"}])
def test_an_option_changes_where_the_weights_still_fit(made, change):
    texts = ["the cat sees a dog"]
    assert np.abs(jaxformer.load(made / "gpt2", change)(texts) - jaxformer.load(made / "gpt2")(texts)).max() > 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.width": 32}, r"do not fit.*model.width=32 \(it has 16\)"),
        ({"model.num_heads": 4}, "heads have 8 features, not 4"),
        ({"model.num_layers": 3}, "no trained decoder/layer_2"),
        ({"model.position": "rotary"}, "position/table would have no place"),
        ({"model.tie_embeddings": False}, "no trained readout/kernel"),
        ({"model.qk_norm": True}, "no trained decoder/layer_0/attention/key_norm"),
        ({"tokenizer.kind": "char"}, "brings its own tokenizer"),
        ({"data.seq_len": 64}, "32 learned positions"),
        ({"objective.name": "masked_lm"}, "needs an encoder"),
    ],
)
def test_a_change_that_does_not_fit_is_refused_before_the_folder_exists(made, change, message):
    with pytest.raises(UserError, match=message):
        jaxformer.train(tuning(made / "gpt2") | change, "tuned")
    assert not Path("tuned").exists()


def test_a_teacher_must_know_the_task(made):
    with pytest.raises(UserError, match="has a vocabulary head, and this task has a sequence head"):
        start(task_fields("classify") | {"objective.teacher": str(made / "run")})
    with pytest.raises(UserError, match="lacks this one's special tokens"):
        start(task_fields("fim") | {"objective.teacher": str(made / "run")})


def test_changed_base_weights_make_a_result_stale(gpt2):
    jaxformer.train(tuning(gpt2), "tuned")
    edit_weights(gpt2, **{"transformer.ln_f.bias": np.ones(16, np.float32)})
    with pytest.raises(UserError, match=r"Changed since.*the base weights"):
        jaxformer.train(tuning(gpt2), "tuned")


def test_text_that_the_base_trained_on_is_not_held_out_unnoticed(made, caplog):
    fields = tuning(made / "run") | {"data.train": str(made / "corpus.txt"), "data.split_seed": 1}
    jaxformer.train(fields, "tuned")
    assert (
        "trained on documents that are held out here"
        in json.loads(Path("tuned/manifest.json").read_text())["warnings"][0]
    )


def test_a_step_or_the_best_can_be_named(made):
    last, early, best = (jaxformer.load(f"{made}/run{which}")(["a cat"]) for which in ("", "@2", "@best"))
    assert np.array_equal(last, best)
    assert not np.array_equal(last, early)
    with pytest.raises(UserError, match=r"no checkpoint at step 3. It has: \[2, 6\]"):
        jaxformer.load(f"{made}/run@3")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"new_trick": True}, "new_trick=True"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ({"activation_function": "mish"}, "activation_function='mish'"),
        ({"model_type": "mamba"}, "model_type='mamba'"),
        ({"architectures": ["GPT2DoubleHeadsModel"]}, "GPT2DoubleHeadsModel"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"n_layer": 1}, "no place for: h.1"),
        ({"n_layer": "two"}, "must be a whole number"),
        ({"n_inner": 8}, "do not fit"),
    ],
)
def test_a_setting_that_is_not_understood_is_an_error(gpt2, changes, message):
    edit(gpt2, **changes)
    with pytest.raises(UserError, match=message):
        jaxformer.load(gpt2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transformer.h.0.adapter.weight": np.ones(3, np.float32)}, "no place for: h.0.adapter.weight"),
        ({"transformer.ln_f.bias": None}, "no trained decoder/final_norm/bias"),
        ({"transformer.ln_f.bias": np.ones(16, np.int8)}, "I8"),
        ({"lm_head.weight": np.ones((257, 16), np.float32)}, "stored values differ"),
    ],
)
def test_a_weight_that_is_not_understood_is_an_error(gpt2, changes, message):
    edit_weights(gpt2, **changes)
    with pytest.raises(UserError, match=message):
        jaxformer.load(gpt2)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_is_named(gpt2, name):
    (gpt2 / name).write_bytes((gpt2 / name).read_bytes()[:-100])
    with pytest.raises(
        UserError, match=r"model.safetensors is truncated|(config.json|tokenizer in gpt2) cannot be read"
    ):
        jaxformer.load(gpt2)


def test_no_code_from_a_checkpoint_runs(gpt2):
    class Marks:
        def __reduce__(self):
            return open, ("ran", "w")

    (gpt2 / "model.safetensors").unlink()
    (gpt2 / "pytorch_model.bin").write_bytes(pickle.dumps(Marks()))
    with pytest.raises(UserError, match=r"only pytorch_model.bin. Pickled weights can run code"):
        jaxformer.load(gpt2)
    (gpt2 / "custom.py").write_text("open('ran', 'w')")
    edit(gpt2, auto_map={"AutoModel": "custom.Model"})
    with pytest.raises(UserError, match="jaxformer runs none"):
        jaxformer.load(gpt2)
    assert not Path("ran").exists()


@contextlib.contextmanager
def serving(handler, monkeypatch):
    """A hub on loopback. The client keeps that address afterwards."""
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        files = huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            huggingface_hub.constants.ENDPOINT, address
        )
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def test_a_mirror_that_lists_a_commit_which_it_does_not_hold_still_serves_its_files(monkeypatch, tmp_path):
    held, listed = "a" * 40, "b" * 40
    pages = {
        "/api/models/some/model/revision/main": {"id": "some/model", "sha": listed},
        f"/api/models/some/model/tree/{held}": [{"type": "file", "path": "config.json", "size": 2, "oid": "c"}],
        **{f"/some/model/resolve/{revision}/config.json": {} for revision in ("main", held)},
    }

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path.partition("?")[0])
            self.send_response(404 if page is None else 200)
            for name, value in {"X-Repo-Commit": held, "ETag": "c", "Content-Length": len(json.dumps(page))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(page).encode() * (self.command == "GET"))

        do_HEAD = do_GET

    with serving(Mirror, monkeypatch):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        folder = hub.fetch("some/model", None)
    assert (folder.name, (folder / "config.json").read_text()) == (held, "{}")


@pytest.mark.parametrize(("cached", "has_bar"), [("12", False), ("1", True)])
def test_only_weights_that_are_not_cached_get_a_progress_bar(monkeypatch, tmp_path, cached, has_bar):
    folder, bars = tmp_path / "models--some--model" / "snapshots" / ("a" * 40), []
    folder.mkdir(parents=True)
    shards = {number: f"model-{number}-of-2.safetensors" for number in "12"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name in ("config.json", *map(shards.get, cached)):
        (folder / name).touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *_, tqdm_class, **__: bars.append(tqdm_class) or ""
    )
    hub.fetch.__wrapped__("some/model", folder.name, weights=True)
    assert (bars == [None]) == has_bar


def test_an_unknown_id_and_no_network_are_told_apart(monkeypatch):
    class Absent(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        do_HEAD = do_GET

    with serving(Absent, monkeypatch), pytest.raises(UserError, match="hub has no such model"):
        jaxformer.load("nobody/nothing")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its tries.
    with pytest.raises(UserError, match=r"cannot be downloaded.*Check the network"):
        jaxformer.load("nobody/nothing")
    with pytest.raises(UserError, match="neither a folder nor a hub id"):
        jaxformer.load("runs/typo/here")
    Path("runs/classifier").mkdir(parents=True)
    with serving(Absent, monkeypatch), pytest.raises(UserError, match=r"exist in runs.*mean runs/classifier\?"):
        jaxformer.load("runs/clasifier")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model.window": 3, "model.logit_softcap": 30},
            r"nearest is gpt2.*\n  model.window=3.*\n  model.logit_softcap=30",
        ),
        ({"model.family": "prefix_decoder"}, "no counterpart of model.family=prefix_decoder"),
    ],
)
def test_an_export_with_no_counterpart_names_the_options(made, change, message):
    with pytest.raises(UserError, match=message):
        jaxformer.export(made / "run", "out", change)
    assert not list(Path().iterdir())


def test_an_export_never_leaves_out_a_table_of_ngrams(tiny):
    jaxformer.train(tiny | GPT2 | {"model.ngram_length": 2, "model.ngram_buckets": 5, "train.steps": 0}, "run")
    with pytest.raises(UserError, match=r"prevent:\n  model.ngram_length=2, where it has 1\nIf jaxformer lacks"):
        jaxformer.export("run", "out")


@pytest.mark.slow
def test_an_export_frames_and_starts_a_target_as_training_did():
    jaxformer.train(task_fields("seq2seq") | GPT2 | {"model.family": "decoder"}, "lone")
    jaxformer.export("lone", "lone_out")
    prompt = jaxformer.load("lone").features(np.array(["ab", "cd"]))["inputs"][0].tolist()
    assert Tokenizer.from_file("lone_out/tokenizer.json").encode("ab").ids == prompt == [256, *b"ab", 256]
    jaxformer.train(task_fields("seq2seq") | T5, "both")
    jaxformer.export("both", "both_out")
    assert json.loads(Path("both_out/config.json").read_text())["decoder_start_token_id"] == 256


def test_an_export_overwrites_nothing(made, gpt2):
    with pytest.raises(UserError, match="exists already"):
        jaxformer.export(made / "run", gpt2)
