"""A user's option keeps its name when jaxformer gains a built-in one of that name."""

from pathlib import Path

import pytest
from support import typed

import jaxformer
from jaxformer import UserError, load_config
from jaxformer.checkpoints.saved_code import SavedCode
from jaxformer.core import registry

MINE = """
from jaxformer import register
from jaxformer.layers.attention import AttentionKind


@register("attention", "transformer_xl")
class Mine(AttentionKind):
    gain: float = 2.0
    {shared}: int | None = 77
"""


@pytest.fixture
def shared():
    """The name of a setting that both options have, with different defaults."""
    name = next(iter(load_config({}).model.transformer_xl))
    Path("mine.py").write_text(MINE.format(shared=name))
    return name


@pytest.mark.parametrize("is_set", [False, True])
def test_the_users_option_wins_with_its_own_defaults(shared, is_set, caplog):
    config = load_config({"model.attention": "transformer_xl"})  # It holds the built-in option's settings.
    theirs = config.model.transformer_xl[shared]
    if is_set:
        config.model.transformer_xl[shared] = theirs
    mixer = typed(load_config(config, {"imports": ["mine.py"]})).model.attention
    assert (type(mixer).__name__, mixer.gain, getattr(mixer, shared)) == ("Mine", 2.0, theirs if is_set else 77)
    assert "replaces" in caplog.text


def test_the_builtin_option_never_stands_in_for_untrusted_code(shared, tiny, forget_imports, monkeypatch, tmp_path):
    Path("mine.py").write_text(MINE.format(shared=shared).replace("    gain: float = 2.0\n", ""))
    jaxformer.train(tiny | {"imports": ["mine.py"], "model.attention": "transformer_xl", "train.steps": 1}, "run")
    forget_imports()
    assert registry.is_builtin(registry.options("attention")["transformer_xl"])
    monkeypatch.setenv("JAXFORMER_TRUSTED", str(tmp_path / "nothing trusted"))
    with pytest.raises(UserError, match="needs its own Python code"):
        jaxformer.load("run")
    jaxformer.trust("run")
    assert type(jaxformer.load("run").config.attention).__name__ == "Mine"


@pytest.mark.parametrize(
    ("code", "replaces"),
    [
        ("@add('optimizer', 'soap')\nclass Mine: ...", True),
        ("add(name='soap', kind='optimizer')(object)", True),
        ("NAME = 'soap'\n@add('optimizer', NAME)\nclass Mine: ...", True),
        ("from jaxformer.registry import *\nregister('optimizer', 'soap')(object)", True),
        ("FIELDS = {'optim.name': 'soap'}\n@add('callback', 'mine')\nclass Mine: ...", False),
        ("# register('optimizer', 'soap')", False),
    ],
)
def test_a_newer_name_is_seen_in_untrusted_code_however_it_is_registered(code, replaces):
    Path("source").mkdir()
    Path("source/mine.py").write_text(f"from jaxformer import register as add\n{code}\n")
    saved = SavedCode(Path(), Path("source"), ["mine.py"])
    if replaces:
        with pytest.raises(UserError, match="needs its own Python code"):
            saved.imports(needed=False)
    else:
        assert saved.imports(needed=False) == []
