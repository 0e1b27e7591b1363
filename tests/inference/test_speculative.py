"""Speculative decoding gives plain decoding's greedy text, and samples from the model's exact distribution."""

import dataclasses
import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from support import loaded

import jaxformer
from jaxformer import register
from jaxformer.cli import main
from jaxformer.core.errors import UserError
from jaxformer.inference import search, speculative
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.generation import generate_from_ids
from jaxformer.inference.samplers import Sampler
from jaxformer.layers.mlp import StandardMlp
from jaxformer.layers.recurrence import recent_tokens
from jaxformer.tokenization.simple import ByteTokenizer

CONTEXT, VOCAB, END = 32, 6, 5
PROMPTS = [np.random.default_rng(size).integers(END, size=size).tolist() for size in (1, 2, 4, 7, 9, 12, 15, 16)]
T5 = {"family": "encoder_decoder"}
WINDOW = {"window": 3}


class Letters(ByteTokenizer):
    """Five letters and an end token, so that look-up often matches and every short output can be listed."""

    def __init__(self, letters="abcde", eos=END):
        self.letters, self.vocab_size, self.bos, self.eos = letters, VOCAB, None, eos

    def encode(self, text):
        return np.array([self.letters.index(sign) for sign in text if sign in self.letters], np.int32)

    def decode(self, ids):
        return "".join((self.letters + "f")[id_] for id_ in ids)


def model_of(fields=None, eos=None, scale=0.5):
    fields = {"num_layers": 1, "vocab_size": VOCAB, "tie_embeddings": False} | (fields or {})
    model = loaded({f"model.{name}": value for name, value in fields.items()}, CONTEXT, scale)
    return dataclasses.replace(model, tokenizer=Letters(eos=eos))


def near(model, noise=0.1):
    """A draft model that often agrees with this one, and often does not."""
    rng = np.random.default_rng(1)
    params = jax.tree.map(lambda x: x + noise * rng.standard_normal(x.shape, np.float32), model.params)
    return dataclasses.replace(model, params=params, name="near", _derived={})


def run(model, prompts=PROMPTS, draft=None, options=None, **fields):
    """The outputs, and the meter."""
    model = dataclasses.replace(model.metered(), draft=draft)
    settings = DecodeConfig(**{"max_new_tokens": CONTEXT, "draft_model": draft and draft.name} | fields)
    return generate_from_ids(model, prompts, settings, **options or {}), model.meter


def assert_same(found, expected):
    for name in ("score", "log_probs"):
        for one, other in zip(found, expected, strict=True):
            assert one.get(name, 0) == pytest.approx(other.get(name, 0), abs=1e-4)
    rest = [[each | {"score": 0, "log_probs": 0} for each in side] for side in (found, expected)]
    assert rest[0] == rest[1]


@pytest.fixture(scope="module")
def model():
    return model_of(WINDOW)


ARCHITECTURES = [
    {"position": "learned"},
    WINDOW | {"global_tokens": 2, "position": "alibi", "num_kv_heads": 2, "attention_sinks": True},
    WINDOW | {"num_layers": 2, "full_attention_every": 2, "value_residuals": True, "attention_softcap": 2.0},
    {"attention": "latent", "num_kv_heads": 2, "bias": True, "latent.rank": 5},
    {"attention": "transformer_xl", "transformer_xl.segment": 4, "transformer_xl.memory": 3, "position": "relative"},
    {"family": "prefix_decoder", "position": "relative"},
    T5 | {"position": "relative", "num_kv_heads": 2, "first_token": 2},
    {"prompt_tokens": 2, "prefix_tokens": 2, "position": "alibi"},
    {"num_experts": 4},
]


@pytest.mark.parametrize("fields", ARCHITECTURES, ids=lambda fields: ",".join(map(str, fields.values())))
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_greedy_text_is_unchanged_up_to_the_end_of_the_context(fields):
    model, varied = model_of(fields), {"no_repeat_ngram_size": 5}  # Or a random model may repeat one token.
    plain = run(model, **varied)[0]
    for drafter in ({"draft": near(model, 0.25)}, {"lookup_ngram": 2}):
        outputs, meter = run(model, draft_tokens=4, **drafter, **varied)
        assert_same(outputs, plain)
        assert 0 < meter.accepted < meter.drafted


def test_greedy_text_is_unchanged_though_a_round_is_longer_than_the_window(model):
    outputs, meter = run(model, draft=near(model))
    assert_same(outputs, run(model)[0])
    assert 0.2 < meter.accepted / meter.drafted < 0.9


def test_a_model_accepts_all_of_its_own_drafts(model):
    """So the draft model's cache misses no token, and the counts are those of full rounds."""
    outputs, meter = run(model, draft=near(model, 0))
    after_first = np.array([len(output["tokens"]) - 1 for output in outputs])
    assert meter.rounds == np.ceil(after_first / 4).sum()
    assert meter.accepted == meter.drafted == (after_first - after_first // 4).sum()
    # Both models read each prompt, and 4 tokens in each round.
    assert meter.tokens == 2 * (sum(map(len, PROMPTS)) + 4 * meter.rounds)


def test_stop_texts_and_streams_cut_a_round_where_plain_decoding_ends(model):
    stop = run(model)[0][3]["text"][5:8]

    def streamed(**drafter):
        pieces = []
        outputs = run(model, stop=(stop,), options={"stream": lambda *piece: pieces.append(piece)}, **drafter)[0]
        return outputs, sorted(pieces, key=lambda piece: piece[0])

    (plain, plain_pieces), (outputs, pieces) = streamed(), streamed(draft=near(model))
    assert_same(outputs, plain)
    assert pieces == plain_pieces
    assert {output["stop_reason"] for output in plain} == {"stop", "context"}


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_k": 4, "top_p": 0.9}], ids=["greedy", "sampled"])
def test_look_up_gives_plain_decodings_outputs_under_every_rule(sampling):
    model, options = model_of(eos=END), {"group_size": 2, "log_probs": True}
    rules = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 5, "min_new_tokens": 4, "force_end": True}
    fields = rules | sampling | {"max_new_tokens": 12, "options": options}
    outputs, meter = run(model, lookup_ngram=3, **fields)
    assert_same(outputs, run(model, **fields)[0])
    assert meter.accepted
    assert {output["stop_reason"] for output in outputs} == ({"eos", "length"} if sampling else {"length"})


def test_look_up_continues_the_latest_of_the_longest_matches():
    rows = [
        ([1, 2, 3, 4, 2, 5], [1, 2], [3, 4, 2]),  # 1 2 beats the later 2.
        ([-1, -1, 1, 3, 1, 4], [0, 1], [4, 0, 1]),  # On into the output.
        ([-1, -1, -1, 5, 1, 2], [1, 2], [1, 2, 1]),  # On into the draft itself.
        ([-1, -1, -1, -1, 1, 2], [3, 0], [-1, -1, -1]),  # The zeros that follow the output are no match.
    ]
    prompts, written, expected = map(np.array, zip(*rows, strict=True))
    state = search.SearchState(np.full(4, 2), np.pad(written, ((0, 0), (0, 3))), *[None] * 6)
    found = jax.jit(speculative.look_up, static_argnums=(2, 3))(prompts, state, 2, 3)
    assert found[:, :-1].tolist() == expected.tolist()


NEW, SAMPLES, PROMPT = 5, 8192, [0, 1, 2, 0, 1, 3]


def exact_distribution(model, temperature=1.0, top_k=VOCAB, top_p=1.0, repetition_penalty=1.0):
    """Each output's probability, in float64, from plain passes over all the sequences there are."""
    rows = np.array([[*PROMPT, *rest] for rest in itertools.product(range(VOCAB), repeat=NEW - 1)], np.int32)
    next_logits = {
        tuple(row[len(PROMPT) : size]): logits[size - 1]
        for row, logits in zip(rows.tolist(), model.run({"inputs": rows}).astype(np.float64), strict=True)
        for size in range(len(PROMPT), len(row) + 1)
    }

    def outputs(start, chance):
        if len(start) == NEW or END in start:
            yield start, chance
            return
        logits = next_logits[start]
        penalised = np.where(logits < 0, logits * repetition_penalty, logits / repetition_penalty)
        logits = np.where(np.isin(range(VOCAB), [*PROMPT, *start]), penalised, logits) / temperature
        best = np.argsort(-logits)[:top_k]
        p = scipy.special.softmax(logits[best])
        p = p[p.cumsum() - p < top_p]
        for token, share in zip(best.tolist(), p / p.sum(), strict=False):
            yield from outputs((*start, token), chance * share)

    return dict(outputs((), 1.0))


def p_value(model, drafter, sampling):
    """Pearson's test of whole outputs. Those that are expected under 5 times share a cell."""
    options = {"batch_size": 1, "group_size": SAMPLES}
    outputs, meter = run(model, [PROMPT], max_new_tokens=NEW, draft_tokens=2, options=options, **drafter, **sampling)
    counts, exact = Counter(tuple(output["tokens"]) for output in outputs), exact_distribution(model, **sampling)
    assert meter.accepted > 0.05 * meter.drafted
    if counts.keys() - exact.keys():
        return 0.0
    cells = np.array([(counts[output], SAMPLES * chance) for output, chance in exact.items()])
    is_rare = cells[:, 1] < 5
    assert (~is_rare).sum() > 30
    return scipy.stats.chisquare(*np.vstack([cells[~is_rare], cells[is_rare].sum(0)]).T).pvalue


NARROWED = {"temperature": 1.4, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafts", "sampling"),
    [
        pytest.param("model", NARROWED, marks=pytest.mark.every_commit),
        ("model", {"temperature": 1.0}),
        ("look-up", NARROWED),
    ],
)
def test_samples_follow_the_exact_distribution_of_whole_outputs(drafts, sampling):
    model = model_of(eos=END, scale=0.3)
    drafter = {"draft": near(model, 0.2)} if drafts == "model" else {"lookup_ngram": 2}
    assert p_value(model, drafter, sampling) > 0.01


def resamples_from_p(draft, q, logits, key, previous):
    first, second = jax.random.split(jax.random.fold_in(key, 9))
    accepts = (draft >= 0) & (jax.random.uniform(first) * q[draft] < jax.nn.softmax(logits)[draft])
    return jnp.where(accepts, draft, jax.random.categorical(second, logits))


def too_lenient(draft, q, logits, key, previous, rule=speculative.accept_or_resample):
    return rule(draft, 0.7 * q, logits, key, previous)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [resamples_from_p, too_lenient])
def test_that_test_fails_for_a_wrong_rule(rule, monkeypatch):
    monkeypatch.setattr(speculative, "accept_or_resample", rule)
    model = model_of(eos=END, scale=0.3)
    assert p_value(model, {"draft": near(model, 0.2)}, {"temperature": 1.0}) < 1e-6


@pytest.mark.slow
def test_a_sample_depends_on_the_seed_and_not_on_the_batch(model):
    fields = {"draft": near(model), "temperature": 1.0, "max_new_tokens": 14}
    together = run(model, **fields)[0]
    assert_same([run(model, [prompt], **fields)[0][0] for prompt in PROMPTS], together)
    assert run(model, options={"seed": 1}, **fields)[0] != together


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fewer rows", "more rows", "no numbers"])
def test_a_draft_model_with_another_table_or_broken_weights_changes_no_text(fault):
    model = model_of({"vocab_size": VOCAB + 1})
    model.text.letters += "g"
    draft = model_of({"vocab_size": VOCAB + 2 * (fault == "more rows")})
    params = jax.tree.map(lambda x: x * np.nan, draft.params) if fault == "no numbers" else draft.params
    assert_same(run(model, draft=dataclasses.replace(draft, params=params, tokenizer=model.text))[0], run(model)[0])


@pytest.mark.slow
def test_a_users_pick_gives_what_it_gives_in_plain_decoding(model):
    @register("sampler", "never_twice")
    class NeverTwice(Sampler):
        def pick(self, logits, key, previous):
            last = previous[(previous >= 0).sum() - 1]
            return jax.random.categorical(key, jnp.where(jnp.arange(len(logits)) == last, -jnp.inf, logits))

    outputs, meter = run(model, draft=near(model), sampler=NeverTwice())
    assert_same(outputs, run(model, sampler=NeverTwice())[0])
    assert meter.accepted > meter.drafted / 3


@pytest.mark.slow
def test_a_users_part_is_tested_and_refused_only_if_it_cannot_take_tokens_back():
    @register("mlp", "doubled")
    class Doubled(StandardMlp):
        def __call__(self, module, x, context):
            return 2 * super().__call__(module, x, context)

    @register("mlp", "smeared")
    class Smeared(StandardMlp):
        def __call__(self, module, x, context):
            return super().__call__(module, recent_tokens(module, x, context, 2).sum(2), context)

    model = model_of({"mlp": "doubled"})
    assert_same(run(model, lookup_ngram=2)[0], run(model)[0])
    with pytest.raises(UserError, match=r"With your smeared, .* cannot read several tokens"):
        run(model_of({"mlp": "smeared"}), lookup_ngram=2)


@pytest.mark.parametrize(
    "fields",
    [{"attention": name} for name in ("gated_deltanet", "mamba2", "linear", "low_rank")]
    + [{"family": "lstm"}, {"ngram_length": 3}],
    ids=str,
)
def test_a_recurrent_state_is_refused_in_either_model(fields, model):
    [(name, value)] = fields.items()
    recurrent = loaded({f"model.{name}": value})
    for target, drafter in ((recurrent, {"lookup_ngram": 2}), (model, {"draft": recurrent})):
        with pytest.raises(UserError, match=f"has model.{name}={value}, whose state cannot take back"):
            run(target, **drafter)


def test_what_else_cannot_be_verified_is_refused(model):
    @register("sampler", "stepping")
    class Stepping(Sampler):
        def step(self, state, logits, params, allowed):
            return super().step(state, logits, params, allowed)

    short = dataclasses.replace(model, config=dataclasses.replace(model.config, max_positions=8))
    for settings, message in [
        ({"lookup_ngram": 2, "beams": 2}, "keeps no beams"),
        ({"lookup_ngram": 2, "regex": "a+"}, "masks one token at a time"),
        ({"lookup_ngram": 2, "sampler": "stepping"}, "stepping has its own step or loop"),
        ({"lookup_ngram": 2, "draft_model": model}, "just one of them"),
        ({"draft_tokens": 2}, "has no effect without"),
        ({"draft_model": dataclasses.replace(model, tokenizer=Letters("edcba"))}, "another tokenizer"),
        ({"draft_model": model_of(T5)}, "takes other inputs"),
        ({"draft_model": model_of({"family": "encoder"})}, "needs an autoregressive"),
        ({"draft_model": short}, "a context of 8 tokens"),
    ]:
        with pytest.raises(UserError, match=message):
            jaxformer.generate(model, "abc", **settings)


@pytest.mark.slow
def test_a_quantised_model_with_lora_drafts_from_its_base_on_a_mesh(tiny):
    jaxformer.train(tiny | {"train.steps": 30, "data.seq_len": 32}, "base")
    tuning = {path: x for path, x in tiny.items() if not path.startswith("model.")}
    jaxformer.train(tuning | {"model.pretrained": "base", "adapt.method": "qlora", "data.seq_len": 32}, "tuned")
    model, prompts = jaxformer.load("tuned", {"mesh": {"data": 2, "tensor": 2}}), ["the", "a cat sees", "o"]
    result = jaxformer.generate(model, prompts, draft_model=Path("base"), max_new_tokens=16)
    assert_same(result["outputs"], jaxformer.generate(model, prompts, max_new_tokens=16)["outputs"])
    assert result["cost"]["acceptance_rate"] > 0.2


@pytest.mark.slow
def test_commands_report_the_acceptance_and_notice_a_draft_model_that_has_changed(tiny, capfd):
    for run, steps in (("run", 30), ("draft", 0)):
        jaxformer.train(tiny | {"train.steps": steps}, run)
    flags = ["generate", "run", "--prompt=the", "--max_new_tokens=9", "--config.mesh.data=1"]
    assert main([*flags, "--draft_model=run", "--draft_tokens=3"]) == 0
    assert "6 of 6 drafted tokens accepted (100%)" in capfd.readouterr().err

    Path("pairs.jsonl").write_text(json.dumps({"source": "the", "target": "cat"}))
    model, fields = jaxformer.load("run"), {"decode.draft_model": "draft", "decode.max_new_tokens": 6}
    fields |= {"prompt.template": "{{ source }}", "decode.temperature": 1.0}
    before = jaxformer.evaluate(model, "translate", "pairs.jsonl", overrides=fields)
    shutil.rmtree("draft")
    shutil.copytree("run", "draft")
    after = jaxformer.evaluate(model, "translate", "pairs.jsonl", overrides=fields)
    assert before["workdir"] != after["workdir"]
    assert before["cost"]["acceptance_rate"] < after["cost"]["acceptance_rate"] == 1
