"""Whole online runs: what they log and save, and that they resume, reproduce and sweep like any other."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from adapting import base
from rolling import GROUP, online_fields
from support import ROOT, config_file, logged, run_json

import jaxformer
from jaxformer import UserError
from jaxformer.checkpoints.checkpoints import saved_steps
from jaxformer.cli import main
from jaxformer.evaluation import command
from jaxformer.rewards import Reward
from jaxformer.training.callbacks import Callback
from jaxformer.training.resolve import resolve
from jaxformer.training.rollouts import why_tied

GREEDY = "eval.reward.greedy"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
BY_LEVEL = """
import jaxformer
from jaxformer.rewards import Reward

@jaxformer.register("reward", "by_level")
class ByLevel(Reward):
    def __call__(self, record, completion):
        return completion.count(str(record["level"]))
"""


def lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def adapting(**more):
    fields = {path: x for path, x in online_fields(**more).items() if not path.startswith(("model.", "tokenizer."))}
    return fields | {"model.pretrained": base(), "adapt.method": "lora", "reward.functions": ["spread"]}


@pytest.fixture
def spread():
    @jaxformer.register("reward", "spread")
    class Spread(Reward):
        def __call__(self, record, completion):
            return sum(completion.tokens) % 7


def test_a_run_logs_saves_resumes_reproduces_and_reports(caplog):
    Path("mine.py").write_text(BY_LEVEL)
    fields = online_fields(objective__grpo__updates_per_rollout=2, eval__reward__samples=2, imports=["mine.py"])
    fields |= {"reward.functions": ["by_level", "length"], "reward.weights": [1, 2], "decode.temperature": 0.9}
    result = jaxformer.train(fields, "whole")
    metrics, saved = result["metrics"], lines("whole/rollouts/4.jsonl")

    assert len(saved) == 8 * GROUP
    for row in saved:
        level = round(int(row["prompt"].rpartition(">")[2].partition("+")[0]) ** 0.5) % 3
        assert row["reward_by_level"] == row["completion"].count(str(level))
        assert row["reward"] == pytest.approx(row["reward_by_level"] + 2 * row["reward_length"])
    assert metrics["train/reward"] == pytest.approx(np.mean([row["reward"] for row in saved]), abs=1e-6)
    assert metrics["train/truncated_share"] == pytest.approx(np.mean([not row["finished"] for row in saved]))
    rewards = logged("whole", "train/reward")
    assert rewards[1] == rewards[2] != rewards[3] == rewards[4]
    assert max(logged("whole", "train/sampling_gap").values()) < 1e-5
    assert logged("whole", "train/clipped_share")[3] == 0 < metrics["train/clipped_share"]
    assert metrics["eval/reward"] == -metrics["eval/loss"]
    assert 0 < metrics["eval/pass@1"] < metrics["eval/pass@2"]

    jaxformer.Trainer(fields, "parts").fit(until=3)  # Between the two updates of one batch.
    assert jaxformer.train(fields, "parts") == result | {"workdir": "parts"}
    assert jaxformer.reproduce("whole")["identical"]

    page = jaxformer.report("whole", output="page.html")
    assert (page["metric"], page["arms"][0]["mean"]) == ("eval/reward", metrics["eval/reward"])
    assert page["completions"][0]["reward"] > page["completions"][1]["reward"]
    assert "<h2>Completions</h2>" in Path("page.html").read_text()
    assert "</s>" not in Path("page.html").read_text()

    held_out = {row["prompt"] for row in lines("whole/evaluations/eval/predictions.jsonl")}
    assert not held_out & {row["prompt"].rpartition(">")[2] for row in saved}
    Path("again.jsonl").write_text("\n".join(json.dumps(x) for x in lines("sums.jsonl") if x["question"] in held_out))
    again = jaxformer.evaluate("whole", "reward", "again.jsonl")["metrics"]
    assert again == pytest.approx({name: metrics[f"eval/{name}"] for name in again})
    saved = json.loads(Path("whole/evaluations/eval/evaluation.json").read_text())
    assert saved["held_out"]
    assert -0.04 <= saved["ci95"]["reward_length"][0] < saved["ci95"]["reward_length"][1] <= 0

    def prepared(overrides):
        return command.prepare("whole", "reward", "again.jsonl", overrides)[1]

    for way in ({"decode.sampler": "greedy"}, {"decode.beams": 2}, {"decode.temperature": 0}, {GREEDY: True}):
        assert prepared(way).task.samples == 1
    assert prepared({"decode.sampler": "sample"}).task.samples == 2
    with pytest.raises(UserError, match=r"samples=1, or leave out decode.sampler=greedy"):
        prepared({"decode.sampler": "greedy", "eval.reward.samples": 2}).score(jaxformer.load("whole"))

    caplog.clear()
    jaxformer.generate("whole", ["1+1=", "x+1="], max_new_tokens=1)
    assert "vocabulary: 1. Prompt 2 is read as '</s>\ufffd+1='" in caplog.text
    records = ({"question": text, "answer": "2", "level": 0} for text in ("1+1=", "x+1="))
    Path("letters.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert "vocabulary: 1." in str(jaxformer.evaluate("whole", "reward", "letters.jsonl")["warnings"])
    assert "vocabulary: 1 of 2." in str(jaxformer.predict("whole", "letters.jsonl")["warnings"])


def test_under_lora_the_reference_is_the_base_and_a_chat_template_frames_the_prompts(spread):
    fields = adapting(objective__grpo__kl_weight=0.1, data__seq_len=24)
    jaxformer.train(fields | {"tokenizer.chat_template": TEMPLATE, "prompt.system": "Add."}, "run")
    divergence = logged("run", "train/kl")
    assert divergence[1] < 1e-9 < 1e-4 < divergence[4]
    assert max(logged("run", "train/sampling_gap").values()) < 1e-5
    prompt = lines("run/rollouts/1.jsonl")[0]["prompt"]
    assert prompt.startswith("[s]Add.</s>[u]")
    assert prompt.endswith("</s>[a]")
    assert jaxformer.load("run").usage.chats


def test_truncated_completions_gain_nothing_and_a_run_of_ties_says_so():
    @jaxformer.register("reward", "generous")
    class Generous(Reward):
        def __call__(self, record, completion):
            return 0 if completion.finished else 1

    fields = online_fields(reward__score_truncated=False, reward__functions=["generous"], optim__weight_decay=0.0)
    result = jaxformer.train(fields, "run")
    assert result["metrics"]["train/truncated_share"] > 0 == result["metrics"]["train/reward"]
    assert set(logged("run", "train/grad_norm").values()) == {0}
    assert "the reward taught nothing" in result["reason"]
    assert "every group tied in every step" in jaxformer.report("run")["warnings"][0]


@pytest.mark.parametrize(
    ("seen", "cause"),
    [
        ({"truncated_share": 1}, "All were truncated"),
        ({"length": 1, "entropy": 0.02}, "collapsed to empty completions"),
        ({"entropy": 0.02}, "collapsed to one completion"),
        ({"reward_exact": 1, "entropy": 0.02}, "solved or too easy"),
        ({}, "exact was 0 for all"),
        ({"reward_exact": 0.5}, "does not tell them apart"),
    ],
)
def test_the_warning_of_ties_names_the_cause_that_the_metrics_show(seen, cause):
    config = resolve(online_fields(reward__functions=["exact", "length"], reward__score_truncated=False))[0]
    metrics = {"reward": -0.03, "reward_exact": 0, "length": 3, "truncated_share": 0, "entropy": 2} | seen
    assert cause in why_tied({f"train/{name}": value for name, value in metrics.items()}, config)


@pytest.mark.parametrize("kind", ["char", "word"])
def test_a_trained_tokenizer_spells_the_answers_and_the_instruction(kind):
    Path("yes.jsonl").write_text(
        "\n".join(json.dumps({"prompt": f"{n % 7} {n // 7}", "answer": "Y"}) for n in range(49))
    )
    fields = online_fields(data__train=["yes.jsonl"], tokenizer__kind=kind)
    for more, text in (({}, "Y"), ({"prompt.instruction": "Q"}, "Y Q")):
        tokenizer = jaxformer.Trainer(fields | more).corpus.tokenizer
        assert tokenizer.unknown not in tokenizer.encode(text)


def test_data_check_shows_prompts_without_a_weight(capsys):
    assert main(["data", "check", f"--config={config_file(online_fields())}"]) == 0
    shown = capsys.readouterr().out
    assert "Only the completions" in shown
    assert "weight" not in shown


@pytest.mark.parametrize(("value", "message"), [("1 / 0", "ZeroDivisionError"), ("float('nan')", "finite number")])
def test_a_reward_that_fails_stops_the_run_and_names_the_record(value, message):
    Path("mine.py").write_text(
        BY_LEVEL.replace('completion.count(str(record["level"]))', f"{value} if '121' in record['question'] else 0")
    )
    with pytest.raises(UserError, match=message) as error:
        jaxformer.train(online_fields(reward__functions=["by_level"], imports=["mine.py"]), "run")
    assert "'121+1='" in str(error.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"decode.top_p": 0.9}, "decode.top_p would change"),
        ({"decode.temperature": 0.0}, "must be above 0"),
        ({"model.num_experts": 4, "model.capacity_factor": 1.0}, "drops tokens"),
        ({"model.family": "encoder_decoder"}, "a lone decoder"),
        ({"objective.grpo.kl_weight": 0.1}, "needs a reference"),
        ({"reward.functions": []}, "Nothing scores"),
        ({"reward.weights": [1, 2]}, "2 numbers"),
        ({"eval.task": "perplexity"}, "eval.sets"),
        ({"prompt.template": "{{ question }} {{ answer }}"}, "which is the answer"),
        ({"prompt.template": "{{ question }} {{ Level }}", "data.fields.answers": "level"}, "which is the answer"),
        ({"objective.name": "sft", "objective.grpo.group_size": 8, "data.seq_len": 64}, "no effect"),
    ],
)
def test_what_would_train_another_policy_or_nothing_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        jaxformer.Trainer(online_fields() | fields)


@pytest.mark.slow
def test_a_policy_that_samples_otherwise_than_it_trains_is_caught():
    @jaxformer.register("callback", "cooling")
    class Cooling(Callback):
        def before_step(self, step):
            step.batch["temperature"][:] = 0.05

    with pytest.raises(UserError, match="not the same policy"):
        jaxformer.train(online_fields(train__callbacks=["cooling"]), "run")


@pytest.mark.slow
def test_a_sweep_compares_variants_by_reward_and_not_arms_with_other_rewards():
    arms = [{}, {"objective.grpo.variant": "rloo"}, {"reward.functions": ["length"]}]
    summary = jaxformer.sweep(jaxformer.Experiment(online_fields(), arms, range(2)), "sweep")
    assert (summary["metric"], summary["higher_is_better"]) == ("eval/reward", True)
    assert ["another reward" in (arm["note"] or "") for arm in summary["arms"][1:]] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{"optim.average_decay": 0.9}, {"mesh.data": 2, "mesh.fsdp": 2}, {"model.dropout": 0.5}]
)
@pytest.mark.sampled(3)
def test_sampling_uses_the_weights_whose_gradient_is_taken(more):
    jaxformer.train(online_fields(optim__lr=0.1) | more, "run")
    assert max(logged("run", "train/sampling_gap").values()) < 1e-5


# Runs the command line, and is killed as one of its compiled programs has just been sent to the device.
DYING = """
import itertools, os, signal, sys
from jaxformer.cli import main
from jaxformer.inference.model import LoadedModel
from jaxformer.training.stepper import Stepper

owner, name = (LoadedModel, "call") if sys.argv[1] == "sampling" else (Stepper, "step")
function, calls, fatal = getattr(owner, name), itertools.count(1), int(sys.argv[2])

def dying(*arguments, **options):
    result = function(*arguments, **options)
    if next(calls) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    return result

setattr(owner, name, dying)
del sys.argv[1:3]
main()
"""


@pytest.mark.slow
def test_a_run_that_is_killed_while_sampling_and_while_updating_resumes_bit_for_bit():
    fields = online_fields(objective__grpo__updates_per_rollout=2, train__steps=60, checkpoint__every=5)
    train = ["train", f"--config={config_file(fields)}"]
    unbroken, reached = run_json(*train, "--workdir=unbroken"), 0
    for moment in (("sampling", "36"), ("updating", "18")):
        dying = [sys.executable, "-c", DYING, *moment, *train, "--workdir=run"]
        assert subprocess.run(dying, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode == -signal.SIGKILL
        assert reached < (reached := max(saved_steps(Path("run/checkpoints")))) < 60
    assert run_json(*train, "--workdir=run") == unbroken | {"workdir": "run"}
    assert logged("run", "train/reward") == logged("unbroken", "train/reward")
    assert run_json("reproduce", "run")["identical"]
