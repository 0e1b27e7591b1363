"""Text is encoded again when its tokens would change, and only then. Each result is checked against an empty cache."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, content, prose, typed
from tasks import task_fields

from jaxformer.data import cache, tokens
from jaxformer.tokenization.simple import ByteTokenizer, CharTokenizer

MINE = '''
import dataclasses, re
from dataclasses import dataclass

from jaxformer import register, setting
from jaxformer.objectives.causal_lm import CausalLm
from jaxformer.objectives.sequences import Classify
from jaxformer.tokenization.simple import Bytes, ByteTokenizer

PENALTY = 0.1
WORDS = {"cat": "feline"}
WORDS.update(dog="canine")
SHIFT = 1


def reworded(text):
    return re.sub("[a-z]+", lambda word: WORDS.get(word[0], word[0]), text)


def penalised(scores):
    return scores, PENALTY


@register("objective", "mine")
@dataclass(frozen=True)
class Mine(Classify):
    """Labels reworded texts."""

    suffix: str = "!"
    weight: float = setting(1.0)
    prefix = "Text: "

    def examples(self, record, task):
        return super().examples(record | {"text": self.prompt(record["text"])}, task)

    def prompt(self, text):
        return self.prefix + reworded(text) + self.suffix

    def score(self, prediction, features):
        return penalised(super().score(prediction, features))[0] * self.weight

    def __call__(self, model, features):
        return super().__call__(model, features) * 2


@register("objective", "my_lm")
class MyLm(CausalLm):
    def __call__(self, model, features):
        return super().__call__(model, features) * 3


class Shifted(ByteTokenizer):
    def encode(self, text):
        return super().encode(text) + SHIFT


@register("tokenizer", "shifted")
class ShiftedBytes(Bytes):
    def load(self, model):
        return Shifted()
'''
LOSS_EDITS = [("* 2", "* 4"), ("* 3", "* 5"), ("setting(1.0)", "setting(2.0)\n    margin: float = 0.0")]
ENCODING_EDITS = [
    ('"text": self.prompt(record["text"])', '"text": self.prompt(record["text"][1:])'),
    ("self.prefix + reworded", "self.prefix + 2 * reworded"),
    ('"Text: "', '"Say: "'),
    ('"!"', '"?"'),
    ("[a-z]+", "[a-c]+t"),
    ("feline", "tiger"),
    ("canine", "wolf"),
    ("SHIFT = 1", "SHIFT = 2"),
    ("+ SHIFT", "- SHIFT"),
]


@pytest.fixture
def encoded(monkeypatch):
    """Gives the characters that preparing some fields encodes, and its result, which must be that of an empty cache."""
    sizes, fresh = [], itertools.count()
    for cls in (ByteTokenizer, CharTokenizer):
        monkeypatch.setattr(
            cls, "encode", lambda own, text, real=cls.encode: sizes.append(len(text)) or real(own, text)
        )

    def prepared(fields):
        sizes.clear()
        result = content(typed(fields | {"cache_dir": "cache"}))
        count = sum(sizes)
        np.testing.assert_equal(result, content(typed(fields | {"cache_dir": f"fresh{next(fresh)}"})))
        return count, repr([np.asarray(x).tolist() for x in arrays_in(result[-1])])

    return prepared


def arrays_in(batches):
    for batch in batches:
        yield from (x for each in batch.examples for x in each.values()) if hasattr(batch, "examples") else batch[:2]


@pytest.mark.parametrize(
    ("objective", "packing"), [("causal_lm", "concat"), ("causal_lm", "whole"), ("classify", "none"), ("tag", "none")]
)
def test_a_new_held_out_set_encodes_nothing(encoded, objective, packing):
    fields = task_fields(objective) | {"data.packing": packing}
    count, rows = encoded(fields)
    assert count > 1000
    for change in ({"data.holdout": 0.3}, {"data.holdout_max_bytes": 100}, {"data.split_seed": 1}):
        count, other = encoded(fields | change)
        assert count == 0
        assert other != rows


def test_a_new_cut_of_a_lone_document_encodes_only_the_window_that_it_falls_in(encoded, monkeypatch):
    monkeypatch.setattr(tokens, "WINDOW_BYTES", 256)
    Path("a.txt").write_text(" ".join(prose(200)))
    assert encoded({"data.train": "a.txt"})[0] > 5000
    assert 0 < encoded({"data.train": "a.txt", "data.holdout": 0.3})[0] < 300


def test_a_new_held_out_set_is_encoded_again_only_if_the_learnt_tokenizer_changes(encoded):
    Path("a.txt").write_text("ab" * 400 + "z" * 200)
    fields = {"data.train": "a.txt", "tokenizer.kind": "char"}
    counts, models = [], []
    for holdout in (0.1, 0.15, 0.3):
        counts.append(encoded(fields | {"data.holdout": holdout})[0])
        models.append(content(typed(fields | {"data.holdout": holdout, "cache_dir": "cache"}))[2])
    assert models == [b'"abz"', b'"abz"', b'"ab"']
    assert counts[0] == counts[2] == 2 * counts[1]  # The window with the cut is the whole text.


def test_only_settings_that_the_examples_read_count(encoded):
    fields = task_fields("seq2seq")
    encoded(fields)
    assert encoded(fields | {"objective.seq2seq.label_smoothing": 0.1})[0] == 0
    for change in ({"objective.seq2seq.target_len": 5}, {"data.seq_len": 9}, {"tokenizer.specials": ["<new>"]}):
        assert encoded(fields | change)[0] > 1000


@pytest.mark.parametrize("place", ["imports", "notebook"])
@pytest.mark.parametrize("objective", ["mine", "my_lm"])
def test_an_edit_to_the_users_code_counts_and_one_to_a_loss_tokenises_no_stream(encoded, objective, place):
    rows = [{"text": text, "label": index % 2} for index, text in enumerate(prose(20))]
    fields = task_fields("classify", rows) | {"objective.name": objective, "tokenizer.kind": "shifted"}
    fields |= {"model.family": "decoder"}

    def with_code(code):
        if place == "notebook":
            exec(code, {"__name__": "builtins"})  # Like a notebook's, this module has no file.
            return encoded(fields | {"data.seq_len": 128})
        Path("mine.py").write_text(code)
        return encoded(fields | {"imports": ["mine.py"], "data.seq_len": 128})

    _, original = with_code(MINE)
    for old, new in LOSS_EDITS + ENCODING_EDITS:
        assert MINE.count(old) == 1
        count, result = with_code(MINE.replace(old, new))
        matters = (old, new) in ENCODING_EDITS and (objective == "mine" or "SHIFT" in old)
        assert (result != original) == matters, old
        if objective == "my_lm" and (old, new) in LOSS_EDITS:
            assert count == 0, old


@pytest.mark.parametrize(
    "prompt",
    [
        'getattr(self, "hid" + "den")() + text',
        "helpers.elsewhere() + text",
    ],
)
def test_code_that_the_examples_reach_indirectly_counts(encoded, prompt):
    code = MINE.replace("self.prefix + reworded(text) + self.suffix", prompt).replace(
        '    prefix = "Text: "', '    def hidden(self):\n        return "old"'
    )
    code += "import helpers\n"
    fields, results = task_fields("classify") | {"objective.name": "mine", "imports": ["mine.py"]}, []
    for word in ("old", "new"):
        Path("mine.py").write_text(code.replace('"old"', f'"{word}"'))
        Path("helpers.py").write_text(f"def elsewhere():\n    return {word!r}\n")
        results.append(encoded(fields)[1])
    assert results[0] != results[1]


@pytest.mark.parametrize(
    ("length", "change"),
    [
        ("task.config.model.width // 4", {"model.width": 32}),
        ("task.model.head_size", {"model.num_heads": 4}),
        ("task.config.train.steps", {"train.steps": 7}),
        ("getattr(task.config, 'seed', 9) + 3", {"seed": 4}),
        ("dataclasses.replace(task.config).seed + 3", {"seed": 4}),
    ],
)
def test_a_config_field_that_the_users_examples_read_counts(encoded, length, change):
    Path("mine.py").write_text(MINE.replace('self.prompt(record["text"])', f'record["text"][: {length}]'))
    fields = task_fields("classify") | {"objective.name": "mine", "imports": ["mine.py"]}
    assert encoded(fields)[1] != encoded(fields | change)[1]
    assert encoded(fields)[0] == 0


def test_trials_share_the_users_examples_if_those_read_no_other_field(encoded):
    Path("mine.py").write_text(MINE)
    fields = task_fields("classify") | {"objective.name": "mine", "imports": ["mine.py"]}
    assert encoded(fields)[0] > 1000
    assert encoded(fields | {"optim.lr": 0.5, "seed": 1, "model.width": 32, "data.holdout": 0.3})[0] == 0


def test_an_objective_that_the_users_tokenizer_names_counts_for_it(encoded):
    fields, results = task_fields("causal_lm") | {"tokenizer.kind": "shifted", "imports": ["mine.py"]}, []
    for prefix in ("Text: ", "Say: "):
        Path("mine.py").write_text(MINE.replace("+ SHIFT", "+ len(Mine.prefix) % 2").replace("Text: ", prefix))
        results.append(encoded(fields)[1])
    assert results[0] != results[1]


@pytest.mark.parametrize(
    ("file", "old", "new", "encoded_again"),
    [
        ("objectives/causal_lm.py", "counts.astype(np.float32)", "2 * counts", {"classify"}),
        ("objectives/framing.py", "left = task.seq_len", "left = task.seq_len - 1", {"classify"}),
        ("objectives/task.py", "encode(text)", "encode(text.lower())", {"classify"}),
        ("data/tokens.py", "[before, ids, after]", "[ids, after]", {"classify", "causal_lm"}),
        ("tokenization/simple.py", "text.encode(), np.uint8", "text.encode()[1:], np.uint8", {"classify", "causal_lm"}),
    ],
)
def test_an_edit_to_jaxformer_counts_where_it_can_change_tokens(encoded, monkeypatch, file, old, new, encoded_again):
    for package in ("data", "objectives", "tokenization"):
        shutil.copytree(ROOT / "jaxformer" / package, Path("copy", package))
    monkeypatch.setattr(cache, "PACKAGE", Path("copy"))
    monkeypatch.setattr(cache, "code_hash", cache.code_hash.__wrapped__)
    each = {objective: task_fields(objective) for objective in ("classify", "causal_lm")}
    assert all([encoded(fields)[0] for fields in each.values()])  # noqa: C419 (both must be built)
    source = Path("copy", file).read_text()
    assert old in source
    Path("copy", file).write_text(source.replace(old, new))
    assert {objective for objective, fields in each.items() if encoded(fields)[0]} == encoded_again
