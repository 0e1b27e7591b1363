"""Working arguments for every command, over one folder of tiny inputs. Tests of a rule for all commands share them."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
from support import config_file, prose, tiny_fields
from tasks import GPT2

from jaxformer.cli import main

BY_WORDS = "--config.rag.retriever=bm25 " + " ".join(
    f"--config.rag.{role}=None" for role in ("embedder", "reranker", "answerer", "reader")
)
CODE = "--task=code --data={home}/code.jsonl --max_new_tokens=2"
SWEEP = "--config={home}/config.py --grid=optim.lr=0.01,0.02 --seeds=1 --parallel=1 --stack=1"


class Call(NamedTuple):
    """`{home}` is the folder that `prepare` filled. A bare name is in the current folder."""

    command: str
    arguments: str = ""
    marks: tuple[str, ...] = ()

    def argv(self, home):
        return shlex.split(f"{self.command} {self.arguments}".format(home=shlex.quote(str(home))))

    def param(self):
        name = f"{self.command} {self.arguments}".replace("{home}/", "").replace(BY_WORDS, "").strip()
        return pytest.param(self, id=name, marks=[getattr(pytest.mark, mark) for mark in self.marks])


CALLS = [
    Call("list"),
    Call("train", "--config={home}/config.py --workdir=out"),
    Call("sweep", SWEEP + " --workdir=out"),
    Call("report", "{home}/sweep"),
    Call("report", "{home}/run --output=out.csv"),
    Call("reproduce", "{home}/run --workdir=out"),
    Call("plan", "--config={home}/config.py --topology=h100-1", ("gpu_compiler",)),
    Call("bench attention", "--masks=causal --lengths=64 --head_sizes=16 --backends=blockwise", ("slow",)),
    Call("bench machine", "--tiny --budget=3000 --output=out.json", ("gpu_compiler",)),
    Call("generate", "{home}/run --prompt=the --max_new_tokens=2"),
    Call("eval", "{home}/run " + CODE + " --workdir=out"),
    Call("predict", "{home}/run {home}/code.jsonl --max_new_tokens=2"),
    Call("predict", "{home}/run {home}/code.jsonl --max_new_tokens=2 --output=out.csv"),
    Call("card", "{home}/run"),
    Call("card", "{home}/run --output=out.md"),
    Call("export", "{home}/run out"),
    Call("inspect", "{home}/run --text=cat"),
    Call("inspect", "{home}/run --text=cat --output=out.html"),
    Call("rag index", "{home}/docs --index=out " + BY_WORDS),
    Call("rag ask", "'Who sees the river?' --index={home}/index --user=ann"),
    # These two download the default embedder, even for an index that has none.
    Call("rag eval", "{home}/questions.jsonl --index={home}/index --workdir=out", ("slow",)),
    Call("rag calibrate", "{home}/questions.jsonl --index={home}/index --wrong_share=0.5 --workdir=out", ("slow",)),
    Call("rag audit", "--index={home}/index"),
    Call("rag purge", "--index={home}/index --user=ann"),
    Call("data prepare", "--config={home}/config.py --workers=1"),
    Call("data check", "--config={home}/config.py"),
    Call("data show", "--config={home}/config.py"),
    Call("tokenizer train", "out --config={home}/config.py"),
    Call("tokenizer compare", "{home}/run --data={home}/corpus.txt"),
]


def prepare(home, fields=None):
    """Fills a folder with data, a config.py that has these further fields, and a run, a sweep and an index of them."""
    home = Path(home)
    (home / "docs").mkdir(parents=True)
    (home / "docs/cats.md").write_text("The old cat sees the river.")
    (home / "corpus.txt").write_text("\n".join(prose(120)))
    (home / "code.jsonl").write_text(json.dumps({"prompt": "x =", "completion": " 1"}))
    asked = ("Who sees the river?", ["The old cat"]), ("Who owns the boat?", [])
    (home / "questions.jsonl").write_text("\n".join(json.dumps({"question": a, "answers": b}) for a, b in asked))
    exportable = tiny_fields(home / "corpus.txt") | GPT2 | {"train.steps": 2}
    config_file(exportable | (fields or {}), home / "config.py")
    for call in (
        Call("train", "--config={home}/config.py --workdir={home}/run"),
        Call("sweep", SWEEP + " --workdir={home}/sweep"),
        Call("rag index", "{home}/docs --index={home}/index " + BY_WORDS),
    ):
        assert main(call.argv(home)) == 0
    return home
