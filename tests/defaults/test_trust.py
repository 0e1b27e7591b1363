"""Opening a folder runs no code that the user has not named, run or trusted."""

import json
import sqlite3
import sys
import uuid
from pathlib import Path

import pytest
from every_command import BY_WORDS, CALLS, Call, prepare

import jaxformer
from jaxformer import UserError
from jaxformer.cli import main
from jaxformer.cli.commands import COMMANDS


def leaving_a_mark(marker):
    """A line of Python that no other test has run."""
    return f"\nopen({str(marker)!r}, 'w').close()  # {uuid.uuid4()}\n"


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def edit_index(folder, settings):
    with sqlite3.connect(Path(folder, "index.sqlite")) as database:
        facts = json.loads(database.execute("SELECT json FROM facts").fetchone()[0])
        database.execute("UPDATE facts SET json = ?", [json.dumps(facts | {"settings": facts["settings"] | settings})])


@pytest.fixture(scope="module")
def received(tmp_path_factory):
    """Folders whose every stored import leaves a mark. Only their config.py is the user's own."""
    home = tmp_path_factory.mktemp("received")
    (home / "idea.py").write_text("# Nothing yet.")
    prepare(home, {"imports": [str(home / "idea.py")]})
    for seed in (0, 1):
        overrides = {"imports": [str(home / "idea.py")], "seed": seed}
        jaxformer.evaluate(
            home / "run", "perplexity", home / "corpus.txt", limit=4, workdir=home / f"eval{seed}", overrides=overrides
        )
    for copy in home.rglob("source/idea.py"):
        copy.write_text(leaving_a_mark(home / "ran"))
        if (config := copy.parent.with_name("config.json")).exists():
            edit_json(config, imports=[str(copy)])
    edit_index(home / "index", {"imports": [str(home / "run/source/idea.py")]})
    return home


STORED = [call._replace(arguments=call.arguments.replace("config.py", "run/config.json")) for call in CALLS]
FROM = "--config={home}/config.py --config.train.steps=3 --workdir=out"
OTHER_WAYS = [
    Call("inspect", "{home}/run"),
    Call("inspect", "{home}/run --weights"),
    Call("inspect", "{home}/run --step=1"),
    Call("report", "{home}/eval0 {home}/eval1 --output=out.csv"),
    Call("train", FROM + " --from={home}/run@2"),
    Call("train", FROM + " --config.model.pretrained={home}/run"),
    Call("train", FROM + " --config.objective.teacher={home}/run", ("slow",)),
    Call("rag index", "{home}/docs --index=out --config={home}/run/config.json " + BY_WORDS),
    Call("rag ask", "'Who sees the river?' --index={home}/index --config.rag.answerer={home}/run"),
]
OPEN_NO_FOLDER = {"list", "bench attention", "bench machine"}


def needs_code(call):
    """Whether it computes with the run's weights, or trains by its config."""
    if call.command in ("generate", "eval", "predict", "export", "reproduce"):
        return True
    computing = ("--text", "--step", "answerer={home}", "--config={home}/run/config.json")
    return call.command != "rag index" and any(word in call.arguments for word in computing)


def test_no_command_is_left_out():
    assert {call.command for call in STORED if "{home}" in call.arguments} == COMMANDS.keys() - OPEN_NO_FOLDER


@pytest.mark.parametrize(
    "call", [call.param() for call in (*STORED, *OTHER_WAYS) if call.command not in OPEN_NO_FOLDER]
)
def test_no_command_runs_foreign_imports(received, call, capsys):
    (received / "ran").unlink(missing_ok=True)
    status = main(call.argv(received))
    assert not (received / "ran").exists()
    assert status == (2 if needs_code(call) else 0)
    if needs_code(call):
        error = capsys.readouterr().err
        assert all(word in error for word in (f"{received}/run/source/idea.py", "--trust", "jaxformer.trust("))


def test_a_stored_cache_is_used_only_if_the_user_chose_it(tiny):
    """JAX executes the compiled programs that it finds there."""
    jaxformer.train(tiny | {"train.steps": 0, "cache_dir": "mine"}, "run")
    assert jaxformer.load_config("run/config.json").cache_dir == "mine"
    edit_json("run/config.json", cache_dir="theirs")
    assert jaxformer.reproduce("run")["identical"]
    jaxformer.train("run/config.json", "again")
    assert not Path("theirs").exists()


def test_the_directory_that_a_run_names_does_not_come_onto_pythons_path(tiny, monkeypatch):
    Path("late.py").write_text("import contextlib\nwith contextlib.suppress(ImportError):\n    import optional_extra")
    jaxformer.train(tiny | {"train.steps": 0, "imports": ["late.py"]}, "run")
    Path("run/optional_extra.py").write_text(leaving_a_mark(Path("ran").resolve()))
    edit_json("run/manifest.json", directory=str(Path("run").resolve()))
    monkeypatch.setattr("sys.path", ["", *sys.path])  # As in a notebook.
    jaxformer.reproduce("run")
    assert not Path("ran").exists()


def test_a_record_that_cannot_be_written_stops_nothing(tiny, monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("JAXFORMER_TRUSTED", "file/trusted")
    Path("idea.py").write_text(leaving_a_mark("ran"))
    jaxformer.train(tiny | {"train.steps": 0, "imports": ["idea.py"]}, "run")
    jaxformer.load("run")
    assert "JAXFORMER_TRUSTED" in caplog.text


@pytest.mark.slow
def test_a_tfds_folder_imports_no_module(tiny, monkeypatch):
    Path("planted_feature.py").write_text(leaving_a_mark(Path("ran").resolve()))
    monkeypatch.syspath_prepend(".")  # As under `python -m jaxformer`.
    (folder := Path("tfds/little/1.0.0")).mkdir(parents=True)
    (folder / "dataset_info.json").write_text(json.dumps({"name": "little", "version": "1.0.0"}))
    (folder / "features.json").write_text(json.dumps({"pythonClassName": "planted_feature.Text", "text": {}}))
    with pytest.raises(UserError) as refusal:
        jaxformer.prepare_data(tiny | {"data.train": "tfds:little", "data.tfds_dir": "tfds"})
    assert not Path("ran").exists()
    refusal.match("planted_feature.Text")
