"""Does a teacher help a small classifier, and what does quantising it then cost?

The teacher is DistilBERT, fine-tuned on SST-2. The quantised arms score the distilled students' own weights.
"""

from jaxformer import Experiment, UserError, load_config, named
from jaxformer.pretrained.hf.hub import fetch

SIZES: dict[str, dict[str, object]] = {
    "cpu": {"train.steps": 200, "optim.warmup_steps": 20},
    "accelerator": {
        "data.seq_len": 64,
        "model.width": 384,
        "model.num_heads": 6,
        "model.num_layers": 4,
        "model.dropout": 0.1,
        "optim.lr": 3e-4,
        "optim.warmup_steps": 500,
        "train.batch_size": 128,
        "train.steps": 5000,
    },
}


def get_experiment(size: str = "cpu") -> Experiment:
    if size not in SIZES:
        raise UserError(f"size is {' or '.join(SIZES)}, not {size!r}.")
    student = load_config("distil", SIZES[size] | {"eval.every": 0})
    scoring = load_config(student, {"objective.teacher": None, "adapt.method": "none", "train.steps": 0})
    # With the teacher's tokenizer, so that the arms differ in its advice alone.
    tokenizer = {
        "student.tokenizer.kind": "file",
        "student.tokenizer.file.path": str(fetch(student.objective.teacher, None)),
    }
    arms: dict[str, dict[str, object]] = {
        "no teacher": tokenizer | {"student.objective.teacher": None},
        "distilled": {},
        "distilled, int8": {"model.quantization": "int8"},
        "distilled, nf4": {"model.quantization": "nf4"},
    }
    return Experiment(
        scoring, named(arms), seeds="auto", metric="eval/accuracy", margin=0.03, stages={"student": student}
    )
