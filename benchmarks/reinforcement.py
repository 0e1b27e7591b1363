"""Online reinforcement learning: an iteration beside trl's, and what the two shipped configs learn."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from inference_speed import prompts_for
from racing import race_fastest

import jaxformer
from jaxformer.reporting import table
from jaxformer.reporting.formats import markdown_table
from jaxformer.rewards import Completion, Reward

MODEL = "HuggingFaceTB/SmolLM2-135M"  # The base model seldom ends a text, so both sides write as many tokens.
PROMPTS, GROUP_SIZE = 2, 8
# Method, prompt and completion. With equal totals the peer's decode step, which takes minutes to compile, is cached.
CASES = {"lora": ("lora", 48, 32), "full": ("full", 48, 32), "short": ("lora", 16, 64)}
FRESH_SEEDS = range(101, 106)  # The configs were tuned on seed 0.


@jaxformer.register("reward", "distinct_characters")
class DistinctCharacters(Reward):
    def __call__(self, record: Any, completion: Completion) -> float:
        return len(set(completion))


def speed(python: str, case: str, folder: Path, rounds: int) -> str:
    method, prompt_tokens, new_tokens = CASES[case]
    prompts = prompts_for(jaxformer.load(MODEL), 20, prompt_tokens)
    (file := folder / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in prompts))
    fields = {"objective.name": "grpo", "objective.grpo.group_size": GROUP_SIZE, "model.pretrained": MODEL}
    fields |= {"reward.functions": ["distinct_characters"], "reward.score_truncated": True, "adapt.method": method}
    fields |= {"data.train": [str(file)], "data.seq_len": prompt_tokens, "decode.max_new_tokens": new_tokens}
    trainer = jaxformer.Trainer(fields | {"train.batch_size": PROMPTS, "optim.lr": 1e-6}, folder / case)
    state = trainer.init()

    def iterate() -> float:
        nonlocal state
        state, metrics = trainer.step(state)
        return metrics["train/length"]

    call = "iterate", MODEL, prompts[:PROMPTS], GROUP_SIZE, new_tokens, method == "lora"
    own, other, ratio, length, theirs, mode = race_fastest(iterate, python, call, rounds, "torch_grpo.py")
    sizes = f"{prompt_tokens} + {new_tokens} | {length:.1f} and {theirs['length']:.1f}"
    return f"| {method} | {sizes} | {own:.1f} | {other:.1f} | {mode} | {ratio} |"


def tiny(folder: Path) -> None:
    arms = {"untrained": {"train.steps": 0, "optim.warmup_steps": 0}, "trained": {}}
    summary = jaxformer.sweep(jaxformer.Experiment("grpo_tiny", arms, FRESH_SEEDS), folder / "tiny")
    rewards = {(each["name"], each["seed"]): each["metrics"]["eval/reward"] for each in summary["trials"]}
    rows = [[name, *(f"{rewards[name, seed]:.3f}" for seed in FRESH_SEEDS)] for name in arms]
    print(markdown_table([["Seed", *map(str, FRESH_SEEDS)], *rows]), flush=True)


def pretrained(folder: Path) -> None:
    """Each difference is paired over the held-out prompts."""
    runs = [jaxformer.train(f"grpo{end}", folder / name) for name, end in (("base", ":steps=0"), ("grpo", ""))]
    for metric in ("reward", "truncated_share"):
        summary = jaxformer.report([Path(run["workdir"], "evaluations/eval") for run in runs], metric=metric)
        print(markdown_table(table.arm_rows(summary)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["speed", "tiny", "pretrained"])
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--torch", default=sys.executable, help="a Python that has trl")
    parser.add_argument("--workdir", type=Path, default=Path("runs/reinforcement"))
    arguments = parser.parse_args()
    if "speed" in arguments.parts:
        print("| Method | Tokens | Mean lengths | Ours, s | trl, s | Its mode | Ratio |\n" + "|---" * 7 + "|")
        for case in arguments.cases:
            with tempfile.TemporaryDirectory() as scratch:
                print(speed(arguments.torch, case, Path(scratch), arguments.rounds), flush=True)
    for part in (tiny, pretrained):
        if part.__name__ in arguments.parts:
            part(arguments.workdir)


if __name__ == "__main__":
    main()
