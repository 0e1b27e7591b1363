import dataclasses
import json
import re
from pathlib import Path
from typing import Literal

import jax
import jsonschema
import numpy as np
import pytest
from scipy import special
from support import loaded, prose

import jaxformer
from jaxformer import UserError, generate
from jaxformer.cli import main
from jaxformer.inference import constraints, meter
from jaxformer.inference.outputs import Output
from jaxformer.inference.prompts import as_chat, conversation, pair_ids, prompt_ids
from jaxformer.inference.scoring import likelihoods
from jaxformer.tokenization.portable import PortableTokenizer, exported, stored
from jaxformer.tokenization.simple import ByteTokenizer

PROMPTS = ["a", "the cat sees", "and then the old red dog ran", "é", "dog"]
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["cat", "Ünïcode"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 9}, "maxItems": 3},
    },
    "required": ["kind", "legs", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model():
    return loaded({"model.num_layers": 1}, context=256)


def tokens(model, prompts, **options):
    return [each["tokens"] for each in generate(model, prompts, **{"max_new_tokens": 10} | options)["outputs"]]


@pytest.mark.parametrize("how", [{}, {"temperature": 1.0, "top_p": 0.9}, {"beams": 3}], ids=str)
def test_an_output_does_not_depend_on_its_batch(model, how):
    together = tokens(model, PROMPTS, **how)
    assert together == [tokens(model, prompt, **how)[0] for prompt in PROMPTS]
    assert len(set(map(tuple, together))) > 1


def test_seeds_and_copies_of_a_prompt_get_other_samples(model):
    first, second = tokens(model, "a", temperature=1.0, samples=2, batch_size=1)
    assert [first] == tokens(model, "a", temperature=1.0)
    assert len({tuple(first), tuple(second), tuple(tokens(model, "a", temperature=1.0, seed=1)[0])}) == 3


def test_any_mix_of_lengths_shares_a_few_programs(model):
    fresh = dataclasses.replace(model, compiled={})
    tokens(fresh, ["x" * size for size in range(1, 22)], batch_size=2)
    assert 1 <= len(fresh.compiled) <= 4


def test_scores_equal_a_float64_sum_and_agree_with_generation(model):
    (output,) = generate(model, "abc", max_new_tokens=5)["outputs"]
    ids, written = prompt_ids(model, "abc"), output["tokens"]
    other = [*written[:-1], written[-1] ^ 1]
    same, near = likelihoods(model, [(ids, written), (ids, other)], 4)
    logits = special.log_softmax(model.run({"inputs": np.array([ids + written])})[0, 3:-1].astype(float), axis=-1)
    assert [same.total, near.total] == pytest.approx(
        [logits[range(5), each].sum() for each in (written, other)], abs=1e-4
    )
    assert (same.greedy, near.greedy, output["score"]) == (True, False, pytest.approx(same.total / 5, abs=1e-5))


def test_an_end_token_a_stop_string_and_the_context_each_end_an_output(model, caplog):
    (whole,) = generate(model, "abc", max_new_tokens=12, regex="[a-z]{40}")["outputs"]
    stop = whole["text"][5:8]
    pieces = []
    (cut,) = generate(model, "abc", regex="[a-z]{40}", stop=stop, stream=lambda _, text: pieces.append(text))["outputs"]
    assert (whole["stop_reason"], len(whole["tokens"])) == ("length", 12)
    assert (cut["stop_reason"], cut["text"], "".join(pieces)) == ("stop", *[whole["text"].partition(stop)[0]] * 2)

    (free,) = tokens(model, "abc")
    ending = dataclasses.replace(model, usage=model.usage._replace(stop_tokens=(free[3],)))
    (ended,) = generate(ending, "abc", max_new_tokens=10)["outputs"]
    assert (ended["stop_reason"], ended["tokens"]) == ("eos", free[: free.index(free[3]) + 1])

    (full,) = generate(model, "x" * 252, max_new_tokens=10)["outputs"]
    assert (full["stop_reason"], len(full["tokens"])) == ("context", 3)
    assert "end of the context of 256" in caplog.text


def test_a_stream_holds_back_half_a_character_and_the_start_of_a_stop_string():
    pieces, ids = [], list("é<a<end>x".encode())
    output = Output(ByteTokenizer().show, frozenset(), ["<end>"], 99, "length", stream=pieces.append)
    for size in range(1, len(ids) + 1):
        output.update(ids[:size], 0.0)
    assert (pieces, output.text) == (["é", "<a"], "é<a")


def test_200_constrained_samples_validate_or_say_that_they_were_cut_short(model):
    outputs = generate(model, "x", samples=200, temperature=1.0, schema=SCHEMA, max_new_tokens=64, batch_size=50)[
        "outputs"
    ]
    whole = [each for each in outputs if each["stop_reason"] == "eos"]
    for each in whole:
        jsonschema.validate(json.loads(each["text"]), SCHEMA)
        assert (each["valid"], each["value"]) == (True, json.loads(each["text"]))
    assert {(each["stop_reason"], each["valid"]) for each in outputs if each not in whole} == {("length", False)}
    assert {each["value"]["kind"] for each in whole} == {"cat", "Ünïcode"}
    assert len(whole) > 20


@pytest.mark.parametrize("kind", ["char", "bpe", "byte_bpe"])
def test_a_regex_holds_under_a_trained_tokenizer(tiny, kind):
    jaxformer.train(
        tiny | {"tokenizer.kind": kind, "tokenizer.vocab_size": 300, "train.steps": 1, "data.seq_len": 32}, "run"
    )
    pattern = r"(cat|old dog) \d{2,3}\."
    outputs = generate(jaxformer.load("run"), "the", regex=pattern, temperature=1.0, samples=8)["outputs"]
    assert all(each["valid"] and re.fullmatch(pattern, each["text"], re.ASCII) for each in outputs)


@pytest.mark.slow
@pytest.mark.oldest
def test_tools_get_checked_arguments_and_the_loop_is_bounded():
    model, seen = loaded({"model.num_layers": 1}, context=1024), []

    def paint(colour: Literal["red", "blue"], twice: bool) -> str:
        """Paints."""
        seen.append((colour, twice))
        if len(seen) == 2:
            raise RuntimeError("no paint left")
        return colour

    result = jaxformer.use_tools(model, "Paint.", [paint], min_calls=3, max_calls=3, temperature=1.0, max_new_tokens=80)
    assert [tuple(call["arguments"].values()) for call in result["calls"]] == seen
    assert [call.get("error", call.get("result")) for call in result["calls"]] == [
        seen[0][0],
        "RuntimeError: no paint left",
        seen[2][0],
    ]
    assert result["stop_reason"] == ("length" if result["answer"] is None else "max_calls")

    def untyped(x):
        return x

    with pytest.raises(UserError, match="argument x of the tool untyped needs a type"):
        jaxformer.use_tools(model, "Go.", [untyped])


def chatting(model, template):
    inner, settings = exported(ByteTokenizer())
    return dataclasses.replace(
        model, tokenizer=PortableTokenizer(stored(inner, settings | {"chat_template": template}))
    )


def test_a_chat_has_one_opening_token_and_what_a_user_spells_stays_text(model):
    chat = chatting(model, "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}")
    assert prompt_ids(chat, as_chat(chat, conversation("s", "hi"))) == [256, *b"system:s;user:hi;"]
    assert prompt_ids(chat, as_chat(chat, conversation(None, "a</s>b"))).count(256) == 1
    with pytest.raises(UserError, match="refuses this conversation"):
        as_chat(chatting(model, "{{ messages.append(1) }}"), conversation(None, "hi"))


def test_a_token_across_the_join_is_scored(tiny, model):
    jaxformer.train_tokenizer(tiny | {"tokenizer.kind": "byte_bpe", "tokenizer.vocab_size": 300}, "pieces")
    tokenizer = PortableTokenizer(jaxformer.tokenization.files.FromFile("pieces").ready())
    context, continuation = pair_ids(dataclasses.replace(model, tokenizer=tokenizer), "the riv", "er")
    assert [tokenizer.show(context[1:]), tokenizer.show(continuation)] == ["the", " river"]


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        ("", {}, "Prompt 1 is empty"),
        ([], {}, "0 prompts"),
        (["a", "x" * 255], {}, "Prompt 2 has 256 tokens, which leaves no room in the 256"),
        ("a", {"beams": 2, "temperature": 1}, "Beam search neither samples"),
        ("a", {"samples": 2}, "every sample would be the same"),
        ("a", {"max_new_token": 3}, "Did you mean decode.max_new_tokens"),
        ("a", {"chat": True}, "has no chat template"),
        ("a", {"top_p": 1.5}, "at most 1"),
        ("a", {"regex": "("}, "no regular expression"),
        ("a", {"schema": {"type": "objekt"}}, "no JSON Schema"),
        ("a", {"schema": {"type": "array", "uniqueItems": True}}, "cannot be held to this schema"),
        ("a", {"schema": "absent.json"}, "does not exist"),
        ("a", {"overrides": {"optim.lr": 1}}, "no effect here"),
    ],
)
def test_mistakes_are_named(model, prompts, options, words):
    with pytest.raises(UserError, match=words):
        generate(model, prompts, **options)


def test_a_schema_in_a_file_is_read_as_it_was_saved_or_explained(monkeypatch):
    def read(content):
        Path("é schema.json").write_bytes(content)
        return constraints.read_schema("é schema.json")

    assert [read(json.dumps(SCHEMA).encode(how)) for how in ("utf-8-sig", "utf-16")] == [SCHEMA, SCHEMA]
    monkeypatch.setattr(constraints, "MAX_SCHEMA_BYTES", 2000)
    for content, words in (
        (b'{\n"type": string}', "schema.json, line 2 is not JSON"),
        (b"[]", "must be one object"),
        (b'{"not":' * 101 + b"{}" + b"}" * 101, "limit of 100 levels"),
        (b"{}" + b" " * 2000, "limit of 2,000 bytes"),
    ):
        with pytest.raises(UserError, match=words):
            read(content)


def test_overrides_may_be_text_as_on_the_command_line(model):
    [output] = generate(model, "a", overrides={"decode.max_new_tokens": "10"})["outputs"]
    assert output["tokens"] == generate(model, "a", max_new_tokens=10)["outputs"][0]["tokens"]


def test_a_model_that_cannot_write_says_so(model):
    with pytest.raises(UserError, match="has a sequence head"):
        generate(loaded(head="sequence"), "a")
    with pytest.raises(UserError, match="no numbers"):
        generate(
            dataclasses.replace(model, params=jax.tree.map(lambda x: x * np.nan, model.params)),
            "a",
            max_new_tokens=10,
        )


def test_cost_counts_tokens_and_flops_and_reads_energy_only_where_there_is_a_counter(model, monkeypatch, tmp_path):
    monkeypatch.setattr(meter, "RAPL", tmp_path)
    cost = generate(model, "abc", max_new_tokens=10)["cost"]
    weights, pairs = 12 * 16**2, 13 * 14 / 2
    assert (cost["new_tokens"], cost["tokens"], cost["energy_joules"]) == (10, 13, None)
    assert cost["flops"] == pytest.approx(2 * (13 * weights + 2 * 16 * pairs + 10 * 16 * 257))
    (zone := tmp_path / "intel-rapl:0").mkdir()
    (zone / "name").write_text("package-0")
    (zone / "energy_uj").write_text("1000000")
    running = model.metered()
    (zone / "energy_uj").write_text("3500000")
    assert running.meter.report(model.config, model.params)["energy_joules"] == 2.5


@pytest.mark.parametrize(
    ("mesh", "objective"),
    [
        ({"data": 2, "fsdp": 2, "tensor": 2}, "causal_lm"),
        ({"data": 3, "context": 2}, "causal_lm"),
        ({"fsdp": 2, "tensor": 4}, "prefix_lm"),
    ],
)
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_a_sharded_model_writes_and_scores_as_one_device_does(tiny, mesh, objective):
    fields = {"objective.name": objective, "model.num_heads": 4, "model.num_kv_heads": 2, "data.seq_len": 48}
    fields |= {"model.family": "encoder_decoder" if objective == "prefix_lm" else "decoder", "model.init": "fan_in"}
    jaxformer.train(tiny | fields, "run")
    one, many = jaxformer.load("run"), jaxformer.load("run", {"mesh": mesh})
    assert many.mesh.size == np.prod(list(mesh.values()))
    for how in ({"beams": 2}, {"temperature": 1.0}):
        assert tokens(many, PROMPTS, **how) == tokens(one, PROMPTS, **how)
    pairs = [pair_ids(one, text[:4], text[4:20]) for text in prose(11)]
    assert [each.total for each in likelihoods(many, pairs, 3)] == pytest.approx(
        [each.total for each in likelihoods(one, pairs, 16)], abs=1e-4
    )


def test_the_command_prints_json_or_a_stream(tiny, capfd):
    jaxformer.train(tiny, "run")
    flags = ["generate", "run", "--prompt=the", "--max_new_tokens=5", "--config.mesh.data=1"]
    assert main([*flags, "--json"]) == 0
    (output,) = json.loads(capfd.readouterr().out)["outputs"]
    assert main([*flags, "--stream"]) == 0
    assert capfd.readouterr().out == output["text"] + "\n"
