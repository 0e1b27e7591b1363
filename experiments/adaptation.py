"""What does each way to adapt an encoder buy, and what does it forget?

On a CPU, all-MiniLM-L6-v2 is trained on 800 phrases of SST-2. Forgetting is the fall in Spearman's correlation on
STS-B. MiniLM cannot generate text, so the two arms that are prompted instead of trained use Flan-T5-small. Its
instruction tuning included SST-2, so those two are a reference point and not a zero-shot result.
"""

from jaxformer import Experiment, UserError, load_config, named

RATES = {
    "full": [3e-5, 1e-4, 3e-4, 1e-3],
    "head": [1e-3, 3e-3, 1e-2, 3e-2],
    "bias": [3e-4, 1e-3, 3e-3, 1e-2],
    "adapter": [1e-3, 3e-3, 1e-2, 3e-2],
    "prompt": [1e-3, 3e-3, 1e-2],
    "prefix": [3e-3, 1e-2, 3e-2, 1e-1],
    "lora": [1e-3, 3e-3, 1e-2],
    "qlora": [1e-3, 3e-3, 1e-2],
}
PROMPTING = {
    "adapt.method": "none",
    "model.pretrained": "google/flan-t5-small",
    "objective.name": "prefix_lm",
    "prompt.template": "Is this film review positive or negative? {{ text }}\nAnswer:",
    "eval.classify.names": ["0=negative", "1=positive"],
    "eval.data": ["public:sst2/train.tsv"],
    "eval.limit": 32,
    "eval.max_tokens": 256,
    "model.max_positions": 256,
    "retain.data": [],
    "retain.limit": None,
}
SHOTS = {"prompt.shots": 4, "prompt.examples": ["public:sst2/train.tsv"]}
# Over the CPU's fields: three passes over the data, at a third of the rates.
ACCELERATOR = {"data.seq_len": 64, "train.batch_size": 32, "retain.limit": 1500}


def get_experiment(size: str = "cpu") -> Experiment:
    if size not in ("cpu", "accelerator"):
        raise UserError(f"size is cpu or accelerator, not {size!r}.")
    steps, slower, larger = (50, 1, {}) if size == "cpu" else (6000, 3, ACCELERATOR)
    fields = {
        "data.eval": [],
        "data.holdout": 0.005,  # It chooses the rates. GLUE keeps the test labels, so dev.tsv is the test here.
        "data.seq_len": 32,
        "model.dropout": 0.0,
        "eval.task": "classify",
        "eval.test_data": ["public:sst2/dev.tsv"],
        "eval.max_tokens": 64,
        "retain.data": ["public:stsb/stsb-en-dev.csv"],
        "retain.limit": 300,
        "train.batch_size": 16,
    }
    arms = [{"adapt.method": method, "optim.lr": rate / slower} for method, rates in RATES.items() for rate in rates]
    arms += named({"Flan-T5, no examples": PROMPTING, "Flan-T5, 4 examples": PROMPTING | SHOTS})
    config = load_config(f"sst2:steps={steps}", fields | larger)
    return Experiment(config, arms, seeds="auto", max_seeds=9, metric="test/accuracy", margin=0.03, tuned=["optim.lr"])
