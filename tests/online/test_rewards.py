"""The built-in rewards, the records that they read, and pass@k."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rolling import online_fields, sums
from support import tiny_fields

import jaxformer
from jaxformer import UserError
from jaxformer.data.messages import WHOLE
from jaxformer.evaluation.tasks.rewards import pass_at
from jaxformer.rewards import Completion
from jaxformer.rewards.answers import Exact, Number, Overlap
from jaxformer.rewards.config import RewardConfig
from jaxformer.rewards.form import Json, Length, Regex
from jaxformer.rewards.model import ModelReward


def record(*answers, prompt="Why?"):
    messages = [{"role": "user", "content": prompt}]
    return {"prompt": prompt, "messages": messages, "answers": list(answers), "variables": {}, WHOLE: {}}


def completion(text, stop_reason="eos"):
    return Completion.of({"text": text, "tokens": list(text.encode()), "stop_reason": stop_reason})


def score(function, text, *answers, stop_reason="eos"):
    return RewardConfig((function,)).score([record(*answers)], [completion(text, stop_reason)]).total.item()


@pytest.mark.parametrize(
    ("function", "text", "answers", "expected"),
    [
        (Exact(), " New  york.\n", ["Paris", "New York"], 1),
        (Exact(match_case=True), "new york", ["New York"], 0),
        (Exact(), "Paris or Rome", ["Paris"], 0),
        (Exact(), r"It is \boxed{\frac{1}{2}}, I think", [r"So $\boxed{\frac{1}{2}}$."], 1),
        (Exact(), "<think>Rome? <answer>Rome</answer></think>Paris", ["Rome"], 0),
        (Exact(), r"\boxed{1}? No, \boxed{\frac{\sqrt{3}}{2}}", [r"So $\boxed{\frac{\sqrt{3}}{2}}$."], 1),
        (Exact(), r"\boxed{\left\{x\right.} and \boxed{7", [r"\left\{x\right."], 1),
        (Exact(), r"<answer>\boxed{Rome}</answer>", ["Rome"], 1),
        (Number(), r"\boxed{\sqrt{2}}", ["2"], 0),
        (Number(), r"\boxed{\frac{\pi}{2}}", ["2"], 0),
        (Number(), r"\boxed{5\pi}", ["5"], 0),
        (Number(), r"\boxed{\textcolor{red}{12}}", ["12^{th}"], 1),
        (Number(), "10^3", ["3"], 0),
        (Number(), r"\sqrt{8100} = 90^\circ", ["90"], 1),
        (Number(), "12 + 34 = 46.", ["46"], 1),
        (Number(), "46, or else 47", ["46"], 0),
        (Number(), "146", ["46"], 0),
        (Number(), "It is -46", ["46"], 0),
        (Number(), "It costs $1,200.50.", ["She pays 2 times.\n#### 1200.5"], 1),
        (Number(), "Pages 10-12", ["12"], 1),
        (Number(), r"\boxed{\frac{1}{4}} after 3 tries", ["0.25"], 1),
        (Number(), "1/0", ["0"], 0),
        (Number(), "9" * 5000, ["9"], 0),
        (Number(), "__import__('os').getpid()", ["1"], 0),
        (Number(), "9007199254740993", ["9007199254740992"], 0),
        (Number(tolerance=0.01), "3.14", ["3.14159"], 1),
        (Overlap(), "12945", ["1234"], 3 / 5),
        (Regex(r"<think>.*</think>\d+"), "<think>a\nb</think>7\n", [], 1),
        (Regex(r"\d+"), "7 days", [], 0),
        (Json('{"required": ["a"]}'), '{"a": 1}', [], 1),
        (Json('{"required": ["a"]}'), '{"b": 1}', [], 0),
        (Json(), "[" * 5000, [], 0),
        (Json(), "NaN", [], 0),
        (Length(2, 0.5), "abcde", [], -1.5),
        (Length(9), "abcde", [], 0),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_reward_gives_what_the_manual_says(function, text, answers, expected):
    assert score(function, text, *answers) == pytest.approx(expected)
    assert score(function, text, *answers, stop_reason="length") == pytest.approx(min(expected, 0))


@given(
    st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "So it is {}.", "**{}.0**", r"\boxed{{{:,}}} (2)"])
)
def test_a_number_is_found_however_it_is_written_and_its_neighbour_is_not(number, form):
    assert [score(Number(), form.format(number + gap), str(number)) for gap in (0, 1)] == [1, 0]


@pytest.mark.parametrize("answer", [r"\sqrt{2}", r"5\pi", r"\frac{\pi}{2}", "x^2"])
def test_an_expression_is_not_taken_for_the_number_in_it(answer):
    with pytest.raises(UserError, match="is not one number"):
        score(Number(), "2", answer)


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for passed, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations(range(6), k))
        assert pass_at(k, 6, passed) == pytest.approx(np.mean([min(each) < passed for each in subsets]))


def test_an_answer_that_no_reward_can_read_is_refused_before_the_first_step():
    text = Path(sums()).read_text()
    Path("odd.jsonl").write_text(text.replace('"answer": "122"', '"answer": "122 or 123"'))
    with pytest.raises(UserError, match=r"'121\+1='.*is not one number"):
        jaxformer.train(online_fields(data__train=["odd.jsonl"], reward__functions=["number"]), "run")


def test_a_table_and_a_conversation_give_the_same_prompts_and_answers_as_plain_records():
    pairs = [(f"{n}+1=", n + 1) for n in range(20)]
    chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": str(b)}] for a, b in pairs]
    files = {
        "plain.jsonl": "\n".join(json.dumps({"prompt": a, "answer": b}) for a, b in pairs),
        "chats.jsonl": "\n".join(json.dumps({"messages": each}) for each in chats),
        "trl.jsonl": "\n".join(json.dumps({"prompt": a[:1], "solution": a[1]["content"]}) for a in chats),
        "saved.csv": "\ufeffQuestion;Answer\r\n" + "".join(f"{a};{b}\r\n\r\n" for a, b in pairs),
    }
    Path("other.jsonl").write_text(json.dumps({"prompt": "99+1=", "answer": 100}))
    for name, text in files.items():
        Path(name).write_text(text)
        fields = {path: x for path, x in online_fields(tokenizer__kind="byte").items() if path != "data.holdout"}
        trainer = jaxformer.Trainer(fields | {"data.train": [name], "data.eval": ["other.jsonl"]})
        records = trainer.config.objective.name.records(trainer.batches.at(0, None))
        assert {(x["prompt"], *x["answers"]) for x in records} <= {(a, str(b)) for a, b in pairs}


@pytest.mark.slow
def test_a_reward_model_scores_a_completion_as_it_scores_a_reply():
    pairs = [{"prompt": f"Say {n}", "chosen": f"yes {n}", "rejected": "no"} for n in range(40)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    fields = tiny_fields("pairs.jsonl") | {"objective.name": "reward", "data.seq_len": 24, "train.steps": 20}
    judge = jaxformer.train(fields, "judge")["workdir"]
    found = RewardConfig((ModelReward(judge),)).score(
        [record(prompt="Say 3")] * 3, [completion("yes 3"), completion("no"), completion("yes 3", "length")]
    )
    expected = np.ravel(jaxformer.load(judge)(["Say 3"] * 2, ["yes 3", "no"]))
    np.testing.assert_allclose(found.total, [*expected, min(expected[0], 0) - 1], atol=1e-5)
    assert expected[0] > expected[1]
    fields = online_fields(reward__functions=["model"], reward__model__name=judge)
    assert jaxformer.train(fields, "run")["metrics"]["train/tied_groups"] < 1
