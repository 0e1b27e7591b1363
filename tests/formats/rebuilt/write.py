"""Writes 0527c5d.tar.xz beside this file, with runs and evaluations of models that are now read otherwise.

It runs only on that version: `PYTHONPATH=OLD_CHECKOUT python write.py`.
"""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from jaxformer.runs.manifest import code_version

import jaxformer

ANIMALS = ("cat", "dog", "bird", "rat")
RECORDS = [
    {"text": f"the {a} sees a {b}", "text_pair": f"a {b}", "label": int(a < b), "question": a, "answer": b}
    for a in ANIMALS
    for b in ANIMALS
]
FILES = {
    "data.jsonl": RECORDS,
    "spelt.jsonl": [*RECORDS, RECORDS[0] | {"text": "the </s> cat"}],
    "tools.jsonl": [record | {"tools": [{"name": "look"}]} for record in RECORDS],
}
TEMPLATE = "{% if tools %}{{ tools[0].name }} {% endif %}{% for message in messages %}{{ message.content }}{% endfor %}"
TUNING = {"data.train": ["data.jsonl"], "data.eval": ["data.jsonl"], "data.seq_len": 32, "train.batch_size": 4}
TUNING |= {"optim.schedule": "constant", "optim.warmup_steps": 0, "train.steps": 1, "mesh.data": 1}
TUNING |= {"log.tensorboard": False, "log.progress": False}
NEW = TUNING | {"model.num_layers": 1, "model.width": 8, "model.num_heads": 2, "model.activation": "swiglu"}
BERT = {"model.family": "encoder", "model.position": "learned", "model.norm": "layernorm", "model.bias": True}
BERT |= {"model.norm_placement": "post", "model.embedding_norm": True, "model.activation": "gelu_exact"}
BERT |= {"model.token_types": 2}
EMBEDS = {"objective.name": "similarity", "data.fields.pair": "answer"}
RUNS = {
    "classifies": TUNING | {"model.pretrained": "classifier", "objective.name": "classify"},
    "embeds": TUNING | EMBEDS | {"model.pretrained": "lora"},
}
CHAT = {"prompt.chat": True, "prompt.template": "{{ question }}", "decode.max_new_tokens": 2}
EVALUATIONS = {
    "plain": ("unigram", "perplexity", "data.jsonl", {}),
    "spelt": ("unigram", "perplexity", "spelt.jsonl", {}),
    "chat": ("unigram", "answer", "data.jsonl", CHAT),
    "tools": ("unigram", "answer", "tools.jsonl", CHAT),
    "of_classifier": ("classifier", "classify", "data.jsonl", {}),
    "of_bert": ("bert", "similarity", "data.jsonl", {}),
    "of_lora": ("lora", "similarity", "data.jsonl", {}),
}


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def made(name, config, **options):
    jaxformer.train(config, "scratch")
    jaxformer.export("scratch", name, **options)
    shutil.rmtree("scratch")


def write_folders():
    for name, records in FILES.items():
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    made("unigram", NEW | {"tokenizer.kind": "unigram", "tokenizer.vocab_size": 274})
    edit("unigram/tokenizer_config.json", chat_template=TEMPLATE)

    made("classifier", NEW | {"objective.name": "classify", "tokenizer.kind": "char"})
    edit("classifier/config.json", pad_token_id=json.loads(Path("classifier/config.json").read_text())["eos_token_id"])

    made("bert", NEW | BERT | EMBEDS | {"tokenizer.kind": "char"})
    made("lora", TUNING | EMBEDS | {"model.pretrained": "bert", "adapt.method": "lora"}, adapter=True)
    edit("lora/adapter_config.json", base_model_name_or_path="bert")
    shutil.copy("bert/modules.json", "lora")
    shutil.copytree("bert/1_Pooling", "lora/1_Pooling")
    edit("lora/1_Pooling/config.json", pooling_mode_mean_tokens=False, pooling_mode_max_tokens=True)

    expected = {"runs": RUNS, "evaluations": EVALUATIONS}
    for name, config in RUNS.items():
        expected[name] = jaxformer.train(config, name)["metrics"]
    for name, (model, task, data, overrides) in EVALUATIONS.items():
        expected[name] = jaxformer.evaluate(model, task, data, overrides=overrides)["workdir"]
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    code_version()["checkout"] = False  # As if installed.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXFORMER_CACHE"] = f"{scratch}/cache"
        (home := Path(scratch, "folders").resolve()).mkdir()
        with contextlib.chdir(home):
            write_folders()
        for file in list(home.rglob(".lock")):
            file.unlink()
        for file in home.rglob("*.json"):
            file.write_text(file.read_text().replace(str(home), "/elsewhere"))
        shutil.make_archive(str(Path(__file__).resolve().with_name("0527c5d")), "xztar", home)
