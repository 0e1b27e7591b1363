"""No command overwrites a file that it did not write. What a command writes is found by running it."""

import shutil
from argparse import ArgumentParser
from pathlib import Path

import pytest
from every_command import CALLS, prepare

from jaxformer.cli import main
from jaxformer.cli.commands import COMMANDS
from jaxformer.cli.parser import parse

# Outside the cache. Each is checked.
WRITES_NOTHING = {"list", "plan", "bench attention", "generate", "data prepare", "data check", "tokenizer compare"}
WRITES_NOTHING |= {"data show"}
NEEDS_A_NEW_FOLDER = {"export", "reproduce"}
# Arguments that take any text, and name no place to write.
NOT_OUTPUTS = {
    "*": "config model data",
    "train": "from",
    "sweep": "experiment grid zip tune seeds slurm metric widen",
    "report": "folders metric plot x arms",
    "reproduce": "run",
    "plan": "experiment topology",
    "bench attention": "dtype",
    "generate": "tools sampler draft_model stop schema regex language system prompt image audio",
    "eval": "sampler draft_model stop schema regex language system slice template examples task",
    "predict": "file sampler draft_model stop schema regex language system template",
    "card": "run evaluations",
    "inspect": "text second image",
    "rag index": "docs",
    "rag ask": "question groups as_of user",
    "rag eval": "questions docs index",
    "rag calibrate": "questions index",
    "rag audit": "user document",
    "rag purge": "user document",
    "tokenizer compare": "tokenizers",
}
USERS_FILES = (b"Review,Stars\nGood,5\n", b'{"mine": {}}')


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("home"))


def files_in(*folders):
    """With its inode, so that a file which is replaced by an equal one shows."""
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_ino) for path in paths}


def restore(before, home):
    shutil.rmtree("out", ignore_errors=True)
    for path in files_in(home, Path()).keys() - before.keys():
        path.unlink()
    for path, (content, _) in before.items():
        if path.read_bytes() != content:
            path.write_bytes(content)


def places_to_take(written):
    """Those that a user could choose by chance: no hidden ones, and none in a folder that a hash or a step names."""
    visible = [path for path in written if not any(part.startswith(".") for part in path.parts)]
    in_out = {Path(*path.parts[:depth]) for path in visible if path.parts[0] == "out" for depth in (1, 2)}
    elsewhere = {path for path in visible if path.parts[0] != "out"}
    return sorted(path for path in in_out | elsewhere if not (path / "manifest.json").exists() or path == Path("out"))


def test_every_command_is_called():
    assert {call.command for call in CALLS} == COMMANDS.keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_that_could_name_an_output_is_tried(command):
    parser = ArgumentParser()
    COMMANDS[command].add_flags(parser)
    texts = [each for each in parser._actions if each.nargs != 0 and not each.choices and each.type in (None, str)]
    calls = [vars(parse(call.argv("home"))) for call in CALLS if call.command == command]
    tried = {name for call in calls for name, value in call.items() if str(value).startswith(("out", "home/index"))}
    known = f"{NOT_OUTPUTS['*']} {NOT_OUTPUTS.get(command, '')}".split()
    untried = {each.dest for each in texts} - tried - set(known)
    assert not untried, "Add a call that sets it to `out` in every_command.py, or list it in NOT_OUTPUTS."


@pytest.mark.parametrize("call", [call.param() for call in CALLS])
def test_a_command_writes_again_over_its_own_files_and_over_no_other(call, home, capsys, request):
    argv, before = call.argv(home), files_in(home, Path())
    request.addfinalizer(lambda: restore(before, home))
    assert main(argv) == 0
    after = files_in(home, Path())
    written = [path for path in after if after[path] != before.get(path)]
    assert before.keys() <= after.keys()
    assert bool(written) != (call.command in WRITES_NOTHING)
    if written:
        assert main(argv) == (2 if call.command in NEEDS_A_NEW_FOLDER else 0)

    for place in places_to_take(written):
        for content in USERS_FILES:
            restore(before, home)
            place.parent.mkdir(exist_ok=True)
            place.write_bytes(content)
            taken = files_in(home, Path())
            capsys.readouterr()
            assert main(argv) == 2, place
            assert files_in(home, Path()) == taken, place
            assert ("out" if call.command == "export" else place.name) in capsys.readouterr().err
