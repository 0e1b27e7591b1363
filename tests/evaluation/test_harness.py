"""The adapter for lm-evaluation-harness beside the harness's own HFLM, request by request."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from adapting import base
from peer_harness import responses
from support import REAL_DATA
from tasks import write

import jaxformer
from jaxformer import UserError

pytestmark = pytest.mark.slow

QUESTIONS = [
    "Is the sea wet?",
    "Is the cat on the mat? ",
    "The <unk> sat on the mat.\n",
    "<s>Is it open",
    "<|endoftext|>Is it over </s> or not?",
    "Café 東京  🙂, isn't it",
    "The dog sees the cat, and then the cat sees the dog. " * 9 + "Who is there?",
    "",
]
SPACED = "the dog . Is it ? Yes , the <unk> cat"
CHOICES = ["Yes", "No", "the cat", " the dog .", "e"]
TEXTS = [*(f"{question} {choice}" for question in QUESTIONS[:4] for choice in CHOICES), QUESTIONS[6], "Q: A: [/INST]"]
WRITING = {"output_type": "generate_until", "doc_to_text": "Q: {{question}}", "doc_to_target": "answer"}
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
TASKS = {
    "choice": CHOICE | {"doc_to_text": "{{question}}"},
    "begun_choice": CHOICE | {"doc_to_text": "Q: {{question}}", "gen_prefix": "It is"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}."},
    "writing": WRITING
    | {"doc_to_text": "{{question or 'a'}}", "generation_kwargs": {"until": ["e", " t", "</s>"], "max_gen_toks": 12}},
    "begun_writing": WRITING | {"gen_prefix": "It is ", "generation_kwargs": {"until": [], "max_new_tokens": 12}},
}
METRICS = {"multiple_choice": "acc", "loglikelihood_rolling": "bits_per_byte", "generate_until": "exact_match"}

# It trims each message, refuses a system message, and spells its own start token.
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
HEADERS = (
    "{% for m in messages %}{{ m.role[0] }}:{{ '\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{{ mood }}{{ '\\n' }}{% endif %}"
)
DECODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "max_position_embeddings": 64}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 2}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
BART = {"d_model": 16, "max_position_embeddings": 128}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", "GPT2Tokenizer", {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}, {}),
    "qwen2": ("Qwen2ForCausalLM", "Qwen2Tokenizer", DECODER, {}),
    "llama": ("LlamaForCausalLM", "LlamaTokenizer", DECODER, {"add_bos_token": True}),
    "t5": ("T5ForConditionalGeneration", "T5Tokenizer", T5, {"extra_ids": 2, "model_max_length": 48}),
    "bart": ("BartForConditionalGeneration", "RobertaTokenizer", BART, {}),
}
CHAT = {"apply_chat_template": True, "system_instruction": "Be brief."}
TURNS = CHAT | {"num_fewshot": 1, "fewshot_as_multiturn": True}


def case(model, template=None, generation=None, settings=None, **options):
    return model, template, generation or {}, settings or {}, options


CASES = {
    "byte-level": case("gpt2"),
    "SentencePiece": case("llama"),
    "T5": case("t5"),
    "SentencePiece, chat": case("llama", INSTRUCTIONS, **CHAT),
    "SentencePiece, turns": case("llama", HEADERS, settings={"chat_template_args": {"mood": "!"}}, **TURNS),
    "byte-level, turns": case("qwen2", HEADERS, {"repetition_penalty": 1.3, "max_new_tokens": 7}, **TURNS),
    "T5, chat": case("t5", HEADERS, **CHAT),
    "a start token added": case("gpt2", settings={"add_bos_token": True, "think_end_token": "t"}, num_fewshot=1),
    "no start token": case(
        "llama", settings={"add_bos_token": False, "prefix_token_id": 2, "max_length": 40}, gen_kwargs="min_length=20"
    ),
    "BART": case(
        "bart",
        generation={"forced_bos_token_id": 0, "forced_eos_token_id": 3, "no_repeat_ngram_size": 2, "min_length": 6},
        settings={"max_length": 48},
    ),
}


@pytest.fixture(autouse=True)
def harness(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    from jaxformer.evaluation import harness

    return harness


def write_tasks(records, tasks=TASKS):
    files = {
        "data_files": {"test": write(Path("local.jsonl").resolve(), records)},
        "cache_dir": str(Path("cache").resolve()),
    }
    Path("tasks").mkdir()
    for name, own in tasks.items():
        source = {"task": name, "test_split": "test", "dataset_path": "json", "dataset_kwargs": files}
        metrics = {"metric_list": [{"metric": METRICS[own["output_type"]]}]}
        Path(f"tasks/{name}.yaml").write_text(json.dumps(source | metrics | own))


def awkward_tasks(questions=QUESTIONS):
    write_tasks([{"question": each, "choices": CHOICES, "label": 1, "answer": "No"} for each in questions])


def assert_agree(peer, ours, theirs, settings, tasks=tuple(TASKS), **options):
    """HFLM's generations depend on the batch, and ours do not."""
    wanted = peer(
        "peer_harness.hflm_responses",
        *({"pretrained": theirs, "dtype": "float32"} | settings, "tasks", list(tasks)),
        batch_size=1,
        **options,
    )
    settings = {"pretrained": ours, "mesh.data": 1} | settings
    found = responses("jaxformer", settings, "tasks", list(tasks), batch_size=64, **options)
    assert found.keys() == wanted.keys() == set(tasks)
    for task in tasks:
        (asked, given), (their_asked, their_given) = (zip(*each[task][0], strict=True) for each in (found, wanted))
        assert asked == their_asked
        if "writing" in task:
            assert given == their_given
            assert any(given)
            print(f"{task}: {len(given)} equal texts, of which {sum(map(bool, given))} are not empty")
        else:
            print(
                f"{task}: {len(given)} requests differ by at most {np.abs(np.subtract(given, their_given)).max():.1e}"
            )
            np.testing.assert_allclose(given, their_given, rtol=1e-5, atol=1e-4)
        assert found[task][1] == pytest.approx(wanted[task][1], rel=1e-4)
    return found


def saved(peer, model, template=None, generation=None, tokenizer=None):
    name, tokenizer_class, shape, usual = MODELS[model]
    settings = usual | (tokenizer or {})
    texts = [*" ".join(TEXTS).split(), "\n"] if model == "llama" else TEXTS  # Or else its pieces would span words.
    peer("peer_harness.save", "saved", name, tokenizer_class, texts, shape, settings, template, generation or {})
    return "saved"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_awkward_tasks_get_hflms_responses(peer, name):
    model, template, generation, settings, options = CASES[name]
    awkward_tasks()
    folder = saved(peer, model, template, generation)
    assert_agree(peer, folder, folder, settings, **options)


@pytest.mark.results
@pytest.mark.parametrize(
    ("model", "options"),
    [("distilbert/distilgpt2", {}), ("google/flan-t5-small", {}), ("HuggingFaceTB/SmolLM2-135M-Instruct", TURNS)],
)
def test_a_real_model_gets_hflms_responses(peer, model, options, optimised):
    lines = (REAL_DATA / "hellaswag/hellaswag_val_1000.jsonl").read_text().splitlines()[:3]
    records = [{"question": x["ctx"], "choices": x["endings"], "label": x["label"]} for x in map(json.loads, lines)]
    write_tasks([each | {"answer": each["choices"][each["label"]]} for each in records])
    assert_agree(peer, model, model, {"max_length": 64}, ["choice", "rolling", "begun_writing"], **options)


def test_a_run_gets_what_hflm_gives_its_export(peer, tiny):
    jaxformer.train(tiny | {"model.max_positions": 64, "model.activation": "swiglu"}, "run")
    jaxformer.export("run", "out")
    awkward_tasks([each for each in QUESTIONS if "<s>" not in each])  # The export spells the separator only as </s>.
    assert_agree(peer, "run", "out", {}, ["choice", "rolling", "begun_writing"])


@pytest.mark.parametrize("model", ["gpt2", "t5"])
def test_spaces_are_cleaned_up_only_where_transformers_does(peer, harness, model):
    folder = saved(peer, model, tokenizer={"clean_up_tokenization_spaces": True})
    ids, text = peer("peer_harness.decoded", folder, SPACED)
    assert ("dog ." in text) == (model == "gpt2")
    assert harness.decoded(jaxformer.load(folder, {"mesh.data": 1}).text, ids) == text
    jaxformer.export(folder, "out")
    assert peer("peer_harness.decoded", "out", SPACED) == (ids, text)


@pytest.mark.oldest
def test_a_text_scores_the_same_whole_as_in_two_parts(harness):
    model = jaxformer.load(base(), {"mesh.data": 1})
    adapter, unopened = harness.JaxformerLM(model), harness.JaxformerLM(model, add_bos_token=False)
    (whole,) = unopened.loglikelihood_rolling([SimpleNamespace(args=("the cat sat",))])
    parts = adapter.loglikelihood([SimpleNamespace(args=each) for each in (("", "the cat"), ("the cat", " sat"))])
    assert whole == pytest.approx(sum(score for score, _ in parts), rel=1e-5)


def test_what_hflm_cannot_answer_or_does_at_random(peer, harness):
    model = jaxformer.load(saved(peer, "gpt2", HEADERS, {"top_k": 3, "do_sample": True}), {"mesh.data": 1})
    adapter = harness.JaxformerLM(model, 64)

    def ask(method, *requests):
        return getattr(adapter, method)([SimpleNamespace(args=each) for each in requests])

    within, whole = ask("loglikelihood", ("Is th", "e"), ("Is", " the"))
    assert within == whole

    def first_tokens(**given):
        return len(set(ask("generate_until", *[("Is", {"max_gen_toks": 1} | given)] * 64)))

    assert first_tokens() == 1
    assert 1 < first_tokens(temperature=50) <= 3 < first_tokens(temperature=50, top_k=0)
    for given, message in (({"min_p": 0.1, "do_sample": True}, "min_p"), ({"best_of": 2}, "best_of")):
        with pytest.raises(UserError, match=message):
            first_tokens(**given)
    with pytest.raises(UserError, match="--gen_kwargs"):
        harness.JaxformerLM(model, **{"decode.beams": 2})
    assert harness.JaxformerLM(model, chat_template_args={"mood": "!"}).tokenizer_name != adapter.tokenizer_name


def test_the_day_of_a_template_is_recorded_and_keeps_cached_prompts_apart(peer, harness):
    folder = saved(peer, "gpt2", "{{ strftime_now('%Y') }}" + HEADERS)
    first, second = (harness.JaxformerLM(folder, **{"prompt.date": day}) for day in ("2001-02-03", "2002-02-03"))
    assert first.apply_chat_template([{"role": "user", "content": "Hi"}]).startswith("2001u:")
    assert first.get_model_info() == {"chat_date": "2001-02-03"}
    assert first.tokenizer_name != second.tokenizer_name
