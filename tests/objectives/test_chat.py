"""Instruction tuning and preferences."""

import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest
from adapting import adapting, base
from scipy import special
from stepping import start, step
from support import WORDS, logged, typed
from tasks import write

import jaxformer
from jaxformer import UserError
from jaxformer.data.batches import evaluation_batch
from jaxformer.inference.prompts import as_chat, prompt_ids
from jaxformer.kernels.cross_entropy import Readout, log_likelihoods
from jaxformer.tokenization.chat import exchange
from jaxformer.tokenization.simple import ByteTokenizer
from jaxformer.training.corpus import prepare

slow = pytest.mark.slow
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
PAIRS = [{"prompt": f"{word} {n}", "chosen": "yes", "rejected": "no!"} for word in WORDS for n in range(3)]


def shown(rows, path="data.jsonl", **fields):
    """The corpus, and each training row's text with the tokens that carry loss."""
    data = [write(path, rows) if rows else path]
    defaults = {"objective.name": "sft", "data.train": data, "data.eval": data, "data.seq_len": 64}
    config = typed(defaults | {path.replace("_", ".", 1): value for path, value in fields.items()})
    corpus, objective = prepare(config), config.objective.name
    features = objective.features(evaluation_batch(corpus.train[0], range(corpus.train[0].count), 0), corpus.task)
    rows = [{name: x[place] for name, x in features.items()} for place in range(corpus.train[0].count)]
    return corpus, [tuple(objective.describe(row, corpus.task).values()) for row in rows]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Add\n\n1 2", "response": "3"},
        {"Instruction": "Add", "input": "1 2", "output": 3, "prompt": "### Another template"},
        {
            "messages": [{"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}],
            "prompt": None,
        },
        {"conversations": [{"from": "Human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]},
    ],
)
def test_each_form_of_a_record_gives_one_row_with_loss_on_the_reply_and_its_end(record):
    assert shown([record])[1] == [("</s>User: Add\n\n1 2\n\nAssistant: 3</s>", "[[ 3</s>]]")]


@pytest.mark.parametrize(
    ("record", "learnt"),
    [
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, "d"),
        ({"messages": str(CHAT[:3]), "response": "d"}, "bd"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}, "d"),
        ({"history": [["a", "b"]], "instruction": "c", "output": ["d"]}, "bd"),
    ],
)
def test_only_the_replies_that_a_record_means_are_learnt(record, learnt):
    [(text, targets)] = shown([record])[1]
    assert text == shown([{"messages": CHAT}])[1][0][0]
    assert targets == " ".join(f"[[ {reply}</s>]]" for reply in learnt)


def test_fields_that_are_named_win_over_a_records_messages():
    named = {"data_fields.prompt": "q", "data_fields.response": "better"}
    assert shown([{"q": "x", "better": "y", "messages": CHAT}], **named)[1][0][1] == "[[ y</s>]]"


def test_a_template_that_loses_the_text_is_refused_and_one_with_no_end_gets_one():
    for template in ("templates/messages.jinja", "{% for m in messages %}{{ m.text }}{% endfor %}"):
        with pytest.raises(UserError, match="does not write the messages' content"):
            shown([{"messages": CHAT}], tokenizer_chat_template=template)
    opening = "{% for m in messages %}</s>{{ m.content }}{% endfor %}"
    assert shown([{"messages": CHAT[:2]}], tokenizer_chat_template=opening)[1][0][1] == "[[b</s>]]"


@slow
def test_an_export_reads_and_ends_a_conversation_as_its_run_does():
    jaxformer.export(base(model_activation="swiglu"), "base")
    fields = adapting("none") | {"model.pretrained": "base", "objective.name": "sft", "tokenizer.specials": ["<end>"]}
    fields["tokenizer.chat_template"] = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    jaxformer.train(fields | dict.fromkeys(("data.train", "data.eval"), write("a.jsonl", [{"messages": CHAT}])), "run")
    jaxformer.export("run", "out")
    for model in map(jaxformer.load, ("run", "out")):
        assert exchange(model.text, CHAT[:2]) == ([ord("a"), 257], [ord("b"), 257])
        assert 257 in model.usage.stop_tokens


def test_a_table_reads_as_json_does():
    Path("data.csv").write_text('My data\n\nAsk;Say\n"Add\n\n1 2";3\n;\n')
    named = {"data_fields.prompt": "Ask", "data_fields.response": "Say"}
    assert shown(None, "data.csv", **named)[1] == shown([{"prompt": "Add\n\n1 2", "response": "3"}])[1]


def test_every_reply_of_a_conversation_is_learnt_once_whatever_the_template_does_to_earlier_ones():
    assert shown([{"messages": CHAT}])[1][0][1] == "[[ b</s>]] [[ d</s>]]"
    forgetful = "{% for m in messages %}{{ m.content if loop.revindex < 3 else '-' }}</s>.{% endfor %}"
    rows = shown([{"messages": CHAT}], tokenizer_chat_template=forgetful, data_packing="none")[1]
    assert rows[0] == ("a</s>.b</s>", "[[b</s>]]")
    assert rows[1] == ("-</s>.b</s>.c</s>.d</s>", "[[d</s>]]")


def test_a_template_that_writes_the_start_token_gives_one_and_text_that_spells_one_stays_text():
    tokenizer = ByteTokenizer()
    tokenizer.given_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}|{% endfor %}"
    prompt, reply = exchange(tokenizer, [CHAT[0], {"role": "assistant", "content": "x</s>y"}])
    assert prompt == [256, *b"a|"]
    assert (reply.count(256), reply[-1]) == (1, 256)


def test_packing_changes_the_rows_and_not_the_loss():
    rows = [{"prompt": word, "response": word * (1 + place % 3)} for place, word in enumerate(WORDS)]
    fields = adapting("none") | {"objective.name": "sft", "data.seq_len": 96, "model.max_positions": 96}
    fields |= dict.fromkeys(("data.train", "data.eval"), write("data.jsonl", rows))
    packed, alone = (jaxformer.train(fields | {"data.packing": how}, how)["metrics"] for how in ("whole", "none"))
    assert packed["eval/tokens"] == alone["eval/tokens"] == sum(len(row["response"]) + 2 for row in rows)
    assert packed["eval/loss"] == pytest.approx(alone["eval/loss"], abs=1e-5)
    assert json.loads(Path("whole/manifest.json").read_text())["data"]["train"]["rows"] <= len(rows) // 2
    model = jaxformer.load("whole")
    assert prompt_ids(model, as_chat(model, CHAT[:1])) == [256, *b"User: a\n\nAssistant:"]


def test_what_is_cut_or_left_out_is_counted_and_said():
    rows = [{"prompt": "a", "response": "b" * 99}, {"prompt": "c" * 99, "response": "d"}, {"messages": CHAT[:1]}]
    corpus, [(_, learnt)] = shown(rows)
    assert [corpus.counts["train"][key] for key in ("documents", "truncated", "dropped")] == [3, 1, 2]
    assert "</s>" not in learnt
    assert any("2 of the 3 records of data.train are left out: each has no reply" in w for w in corpus.warnings)
    with pytest.raises(UserError, match="leaves nothing to learn from: each of its 2 records has no reply"):
        shown(rows[1:])
    with pytest.raises(UserError, match=r"nothing to learn from.*do not differ"):
        shown([{"prompt": "a", "chosen": "b", "rejected": "b"}], objective_name="reward")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, 'line 1: the record has no field "instruction"'),
        ({"prompt": "a"}, 'has no field "response"'),
        ({"messages": [{"role": "bot", "content": "a"}]}, "the role 'bot' in message 1"),
        ({"messages": CHAT, "response": "e"}, "its response is another"),
        ({"prompt": "a", "answer": ["Paris", "paris"]}, "one text or a list of messages"),
        ({"messages": "hello"}, "must hold a list"),
    ],
)
def test_a_malformed_record_is_named(record, message):
    with pytest.raises(UserError, match=message):
        shown([record])


def test_plain_text_is_replayed_with_a_loss_on_all_of_it():
    Path("old.txt").write_text("one two\n\nthree\n")
    corpus = shown([{"messages": CHAT}], retain_replay=0.5, retain_replay_from=["old.txt"])[0]
    features = corpus.task.config.objective.name.features(evaluation_batch(corpus.train[1], [0], 0), corpus.task)
    assert bytes(features["targets"][features["weights"] > 0].tolist()) == b"one twothree"


def test_preferences_as_whole_conversations_read_as_a_prompt_and_two_replies():
    plain = {"prompt": "a", "chosen": "b", "rejected": "c"}
    whole = {side: [CHAT[0], {"role": "assistant", "content": plain[side]}] for side in ("chosen", "rejected")}
    fields = {"objective_name": "dpo", "model_pretrained": base()}
    spelt, beside = {side: str(turns) for side, turns in whole.items()}, plain | {"messages": CHAT[:2]}
    for record in (whole, spelt, beside, whole | {"prompt": "a"}):
        assert shown([record], **fields)[1] == shown([plain], **fields)[1]
    longer = {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": [*CHAT[1:3], CHAT[1]]}
    assert shown([longer], **fields)[1][0][0].startswith("</s>User: a")


def test_row_likelihoods_and_their_gradient_do_not_depend_on_the_chunks():
    rng = np.random.default_rng(0)
    table, hidden = rng.normal(size=(11, 4)), rng.normal(size=(3, 7, 4))
    targets, weights = rng.integers(11, size=(3, 7)), rng.integers(2, size=(3, 7))
    exact = (
        np.take_along_axis(special.log_softmax(hidden @ table.T, -1), targets[..., None], -1)[..., 0] * weights
    ).sum(1)

    def values(chunk):
        ours, backward = jax.vjp(
            lambda h: log_likelihoods(Readout(np.float32(table)), h, targets, weights, chunk), hidden
        )
        return ours, backward(np.float32([1, -2, 3]))[0]

    np.testing.assert_allclose(values(70)[0], exact, rtol=1e-5)
    np.testing.assert_allclose(values(70)[1], values(999)[1], atol=1e-5)


def preferring(method, family="decoder", objective="dpo"):
    data = {"objective.name": objective, "data.train": write("pairs.jsonl", PAIRS), "data.seq_len": 40}
    return adapting(method, family) | data | {"model.dropout": 0.1, "train.steps": 12, "data.holdout": 0.2}


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("qlora", "decoder"),
        *(pytest.param(*each, marks=slow) for each in [("full", "encoder_decoder"), ("lora", "lstm")]),
    ],
)
def test_dpo_starts_at_ln_2_whatever_the_dropout_and_learns_the_preference(method, family):
    result = jaxformer.train(preferring(method, family), "run")
    assert logged("run", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert [logged("run", f"train/reward_{side}")[1] for side in ("chosen", "rejected")] == pytest.approx(
        [0, 0], abs=1e-5
    )
    assert result["metrics"]["eval/accuracy"] == 1
    assert "eval/perplexity" not in result["metrics"]


@slow
def test_dpo_against_a_given_reference_has_the_papers_loss_and_against_its_base_holds_no_second_copy():
    setup, state = start(preferring("lora") | {"objective.dpo.reference": base(seed=1), "objective.dpo.beta": 0.3})
    features = setup.batch(0)

    def likelihood(model, side):
        own = {name: features[f"{side}.{name}"] for name in ("inputs", "places", "targets", "weights")}
        scores = special.log_softmax(np.float64(jaxformer.load(model).run({"inputs": own["inputs"]})), -1)
        return (scores[np.arange(8)[:, None], own["places"], own["targets"]] * own["weights"]).sum(1)

    chosen, rejected = (likelihood(base(), side) - likelihood(base(seed=1), side) for side in ("chosen", "rejected"))
    expected = -special.log_expit(0.3 * (chosen - rejected)).mean()
    assert step(setup, state, features)[1]["train/loss"] == pytest.approx(expected, abs=1e-4)
    hyperparams = start(preferring("qlora"))[0].hyperparams
    assert all(
        array is hyperparams["base_params"][path] for path, array in hyperparams["frozen_models"]["reference"].items()
    )


@slow
@pytest.mark.parametrize("family", ["decoder", "encoder"])
def test_a_reward_model_scores_the_chosen_reply_higher_from_its_folder(family):
    assert jaxformer.train(preferring("lora", family, "reward"), "run")["metrics"]["eval/accuracy"] == 1
    good, bad = jaxformer.load("run")(["cat 9"] * 2, ["yes", "no!"])[:, 0]
    assert good > bad


@slow
@pytest.mark.parametrize("family", ["decoder", "encoder_decoder"])
def test_a_tuned_model_replies_through_its_template_and_stops(family):
    rows = [{"prompt": each["prompt"], "response": "ok"} for each in PAIRS]
    fields = adapting("full", family) | {"objective.name": "sft", "data.train": write("data.jsonl", rows)}
    jaxformer.train(fields | {"data.seq_len": 40, "train.steps": 40}, "run")
    [output] = jaxformer.generate("run", "cat 9", chat=True)["outputs"]
    assert (output["text"].strip(), output["stop_reason"]) == ("ok", "eos")
