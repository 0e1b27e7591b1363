"""Writes VERSION.tar.xz beside this file: this version's folders, and the numbers that later ones must get.

Run it once for each release that changes what is stored. An archive that is there is never replaced.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import jaxformer
from jaxformer import Experiment, grid
from jaxformer.training.resolve import resolve

MOVED_FROM = "/elsewhere"  # It stands for the folder that they were written in.
TEXT = "the cat sees"
QUESTIONS = {"How many days of leave do staff get?": [], "What is the bonus of managers?": ["managers"]}
LINES = [f"the {a} {verb} a {b}" for a in ("cat", "dog", "bird") for verb in ("sees", "likes") for b in ("cat", "rat")]
DOCS = {
    "old.md": "---\nid: leave\nversion: 1\neffective: 2020-01-01\n---\nStaff get 20 days of leave.\n",
    "new.md": "---\nid: leave\nversion: 2\neffective: 2024-01-01\n---\nStaff get 25 days of leave.\n",
    "pay.md": "---\ngroups: [managers]\n---\n## Bonus\nThe bonus of managers is 5 percent.\n",
}
DATA = {"data.train": ["lines.txt"], "data.text_unit": "line", "data.seq_len": 16, "data.holdout": 0.25}
TRAINING = {"optim.lr": 0.02, "optim.schedule": "constant", "train.steps": 4, "train.batch_size": 4, "mesh.data": 1}
QUIET = {"log.every": 1, "log.tensorboard": False, "log.progress": False}
MODEL = {"model.num_layers": 1, "model.width": 8, "model.num_heads": 2, "model.dropout": 0.1}
FROM_SCRATCH = DATA | TRAINING | QUIET | MODEL | {"tokenizer.kind": "char"}


def paused(fields, name):
    """Leaves a run at step 2 of 4. Returns its logits there, and the metrics that it would end with."""
    jaxformer.Trainer(resolve(fields, None)[0], Path(name)).fit(until=2)
    ending = jaxformer.train(fields, f"../unbroken-{name}")
    return {"logits": jaxformer.load(name)(TEXT).tolist(), "metrics": ending["metrics"]}


def write_sweep():
    swept = jaxformer.sweep(Experiment(FROM_SCRATCH, grid({"optim.lr": [0.02, 0.005]}), seeds=[0, 1]), "sweep")
    Path(swept["report"]).unlink()  # It is made anew from the rest, and is larger than all of that.
    return {"arms": swept["arms"], "trials": swept["trials"]}


def write_index():
    Path("docs").mkdir()
    for name, text in DOCS.items():
        Path("docs", name).write_text(text)
    Path("pairs.jsonl").write_text("".join(json.dumps({"query": x, "positive": x[::-1]}) + "\n" for x in LINES))
    embeds = {"objective.name": "contrastive", "model.family": "encoder", "model.init": "fan_in", "train.steps": 0}
    jaxformer.train(FROM_SCRATCH | embeds | {"data.train": ["pairs.jsonl"], "data.seq_len": 96}, "embedder")
    settings = {"rag.embedder": "embedder", "rag.reranker": None, "rag.answerer": None, "rag.min_confidence": 0.3}
    jaxformer.rag.index("docs", "index", overrides=settings | {"rag.retention_days": 36_500})
    asked = {"as_of": "2025-01-01", "user": "ada"}
    return [
        {"question": question, "groups": groups, "result": jaxformer.rag.ask(question, "index", groups=groups, **asked)}
        for question, groups in QUESTIONS.items()
    ]


def write_folders():
    Path("lines.txt").write_text("\n".join(LINES))
    pieces = FROM_SCRATCH | {"tokenizer.kind": "byte_bpe", "tokenizer.vocab_size": 270}
    expected = {"text": TEXT, "run": paused(pieces, "run"), "sweep": write_sweep(), "index": write_index()}
    jaxformer.train(FROM_SCRATCH | {"model.init": "fan_in", "model.activation": "swiglu"}, "base")
    lora = {"model.pretrained": "base", "adapt.method": "lora", "adapt.lora.rank": 2}
    expected["adapter"] = paused(DATA | TRAINING | QUIET | lora, "adapter")
    jaxformer.export("adapter", "peft", adapter=True)
    Path("expected.json").write_text(json.dumps(expected))


def forget_place(home):
    for file in filter(Path.is_file, list(home.rglob("*"))):
        if file.name == ".lock":
            file.unlink()
            continue
        if file.suffix in (".json", ".txt"):
            file.write_text(file.read_text().replace(str(home), MOVED_FROM))
        if table := {"index.sqlite": "facts", "audit.sqlite": "entries"}.get(file.name):
            with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as database:
                database.execute(f"UPDATE {table} SET json = replace(json, ?, ?)", [str(home), MOVED_FROM])
                database.execute("VACUUM")
        assert str(home.parent).encode() not in file.read_bytes(), file


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{jaxformer.__version__}.tar.xz")
    if archive.exists():
        sys.exit(f"{archive} is there already. Raise VERSION in jaxformer/core/shipped.py first.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXFORMER_CACHE"] = f"{scratch}/cache"
        (home := Path(scratch, "folders").resolve()).mkdir()
        with contextlib.chdir(home):
            write_folders()
        forget_place(home)
        shutil.make_archive(str(archive).removesuffix(".tar.xz"), "xztar", home)
