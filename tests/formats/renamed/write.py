"""Writes NAME.tar.xz beside this file, with folders that use the fields which format 2 renamed.

It runs only on a jaxformer that writes format 1: `PYTHONPATH=OLD_CHECKOUT python write.py NAME`.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from jaxformer.config import record
from jaxformer.runs.manifest import code_version
from jaxformer.runs.request import Request
from jaxformer.runs.resolving import validated

import jaxformer
from jaxformer import Experiment
from jaxformer.sweeps.plan import make_plan
from jaxformer.training import run

TEXT = "the cat sees a rat"
LINES = [f"the {a} {verb} a {b}" for a in ("cat", "dog", "bird") for verb in ("sees", "likes") for b in ("cat", "rat")]
DATA = {"data.train": ["lines.txt"], "data.text_unit": "line", "data.seq_len": 16, "data.holdout": 0.25}
TRAINING = {"optim.lr": 0.02, "optim.schedule": "constant", "train.steps": 4, "train.batch_size": 4, "mesh.data": 1}
COMMON = DATA | TRAINING | {"log.every": 2, "log.tensorboard": False, "log.progress": False}
MODEL = {"model.num_layers": 1, "model.width": 8, "model.num_heads": 2, "model.hidden_dim": 12}
PLAIN = COMMON | MODEL | {"tokenizer.kind": "char", "model.activation": "swiglu"}
RECURRENT = {
    "model.attention": "recurrent",
    "model.recurrent.segment": 4,
    "model.layer_overrides": {"0": {"hidden_dim": 20, "recurrent": {"memory": 2}}},
}
ENCODER = "model.dual_encoder.encoder."
# What was asked, in the old names.
ASKED = {
    "run": PLAIN | RECURRENT,
    "adapter": COMMON | {"adapt.method": "lora", "adapt.lora.rank": 2},
    "evaluation": {"model.recurrent.segment": 2},
    "matched": {"config": PLAIN | {"train.steps": 40}, "arms": [{}, RECURRENT], "seeds": [0], "match": ["flops"]},
    "staged": {
        "config": COMMON,
        "arms": [{"pre.model.hidden_dim": 12, "optim.lr": 0.02}, {"pre.model.hidden_dim": 12, "optim.lr": 0.01}],
        "seeds": [0],
        "stages": {"pre": PLAIN},
    },
    "images": {
        "config": COMMON | {"objective.name": "align", "model.family": "dual_encoder", ENCODER + "hidden_dim": 24},
        "arms": [
            {ENCODER + "attention": "recurrent", ENCODER + "recurrent.segment": 8},
            {"model.layer_overrides": {"1": {"attention": "recurrent", "recurrent.segment": 2}}},
        ],
        "seeds": [0],
    },
}


def write_folders():
    Path("lines.txt").write_text("\n".join(LINES))
    run.train(validated(ASKED["run"], None), Path("paused"), until=2)
    finished = jaxformer.train(ASKED["run"])
    expected = {"asked": ASKED, "text": TEXT, "run": finished, "logits": jaxformer.load("paused")(TEXT).tolist()}
    expected["branch"] = jaxformer.train(ASKED["run"], "branch", start_from="paused@2")
    expected["evaluation"] = jaxformer.evaluate("paused", "perplexity", "lines.txt", overrides=ASKED["evaluation"])
    for name in ("matched", "staged"):
        expected[name] = jaxformer.sweep(Experiment(**ASKED[name]))
        Path(expected[name]["report"]).unlink()
    base = expected["matched"]["trials"][0]["workdir"]
    expected["adapter"] = jaxformer.train(ASKED["adapter"] | {"model.pretrained": base}, "adapter")
    jaxformer.export("adapter", "peft", adapter=True)
    expected["adapter_logits"] = jaxformer.load("adapter")(TEXT).tolist()
    jaxformer.export(base, "exported")
    expected["identities"] = {
        "loaded": Request.of(jaxformer.load("paused"), {}, ()).identity(),
        "exported": Request.of("exported", {}, ()).identity(),
    }
    plan = make_plan(Experiment(**ASKED["images"]), {})
    expected["images"] = {trial.name: record.nest(record.to_flat(trial.config)) for trial in plan.trials}
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(sys.argv[1])
    code_version()["checkout"] = False  # As if installed. A checkout's default folders are named by its source.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXFORMER_CACHE"] = f"{scratch}/cache"
        (home := Path(scratch, "folders").resolve()).mkdir()
        with contextlib.chdir(home):
            write_folders()
        for unused in ("branch", "runs/run-*", "runs/sweep-lr-*/[0-9a-f]*"):  # Their weights are most of the size.
            for folder in list(home.glob(f"{unused}/checkpoints")):
                shutil.rmtree(folder)
        for file in list(home.rglob(".lock")):
            file.unlink()
        for file in home.rglob("*.json"):
            file.write_text(file.read_text().replace(str(home), "/elsewhere"))
        shutil.make_archive(str(archive), "xztar", home)
