"""Each task against a calculation of its own, on small random models."""

import dataclasses
import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special, stats
from support import loaded, prose
from tasks import records, task_fields, write

import jaxformer
from jaxformer import UserError
from jaxformer.core import registry
from jaxformer.evaluation import task as task_module
from jaxformer.evaluation.folder import EvalFolder

TEXTS = [text[:30] + f" {index}" for index, text in enumerate(prose(13))]


@pytest.fixture(scope="module")
def lm():
    return loaded({"model.num_layers": 1}, context=256)


def with_head(head, labels=(), context=64):
    return loaded({"model.family": "encoder", "model.num_layers": 1, "model.labels": labels}, context, head=head)


@pytest.fixture(scope="module")
def classifier():
    return with_head("sequence", ("cat", "other"))


def scored(model, task, data, batch_size=4, **fields):
    """The result and its rows. In a field's name, __ is a dot."""
    overrides = {"eval.resamples": 100} | {name.replace("__", "."): value for name, value in fields.items()}
    source = data if isinstance(data, str) else write("data.jsonl", data)
    result = jaxformer.evaluate(model, task, source, batch_size=batch_size, overrides=overrides)
    assert result["metrics"].keys() == result["ci95"].keys() <= registry.options("task")[task].metrics.keys()
    return result, EvalFolder(Path(result["workdir"])).rows()


def log_probabilities(model, ids, start):
    """Of the ids from `start` on, in float64, from one plain forward pass."""
    padded = np.array([[*ids, *[0] * (256 - len(ids))]])
    logits = special.log_softmax(model.run({"inputs": padded})[0].astype(float), axis=-1)
    return logits[range(start - 1, len(ids) - 1), ids[start:]]


def after(model, context, continuation):
    return log_probabilities(model, [256, *(context + continuation).encode()], 1 + len(context.encode())).sum()


@pytest.fixture
def writes(monkeypatch):
    """Makes models write a function of their prompt."""

    def install(function):
        def fake(model, prompts, *settings, **options):
            return [{"text": function(model.text.decode(ids)), "stop_reason": "eos"} for ids in prompts]

        monkeypatch.setattr(task_module, "generate_from_ids", fake)

    return install


@pytest.mark.parametrize("stride", [5, 15])
def test_perplexity_predicts_each_token_once_from_its_window(lm, stride):
    result, _ = scored(
        lm, "perplexity", [{"text": t} for t in TEXTS[:3]], eval__max_tokens=16, eval__perplexity__stride=stride
    )
    nats, size = 0.0, sum(map(len, TEXTS[:3]))
    for ids in ([256, *text.encode()] for text in TEXTS[:3]):
        for place in range(1, len(ids)):
            start = max(-(-(place - 15) // stride), 0) * stride
            nats -= log_probabilities(lm, ids[start : place + 1], place - start).sum()
    assert (result["count"], result["tokens"]) == (3, size)
    assert list(result["metrics"].values()) == pytest.approx(
        [math.exp(nats / size), nats / size, nats / size / math.log(2)], rel=1e-5
    )


def test_last_word_at_any_batch_size(lm):
    wanted = [
        after(lm, text.rpartition(" ")[0].rstrip(), text[len(text.rpartition(" ")[0].rstrip()) :]) for text in TEXTS
    ]
    for size in (1, 4, 16):
        result, rows = scored(lm, "last_word", [{"text": text} for text in TEXTS], size)
        assert [row["log_probability"] for row in rows] == pytest.approx(wanted, abs=1e-4)
        assert (result["count"], result["metrics"]["perplexity"]) == (
            13,
            pytest.approx(math.exp(-np.mean(wanted)), rel=1e-4),
        )


def test_multiple_choice_as_lists_or_as_columns_with_a_file_of_labels(lm):
    choices = ["red", "an old river"]
    result, rows = scored(
        lm, "multiple_choice", [{"ctx": t, "endings": choices, "label": "AB"[i % 2]} for i, t in enumerate(TEXTS)]
    )
    wanted = np.array([[after(lm, text.rstrip(), f" {choice}") for choice in choices] for text in TEXTS])
    np.testing.assert_allclose([row["log_probabilities"] for row in rows], wanted, atol=1e-4)
    assert result["metrics"]["accuracy_norm"] == np.mean((wanted / [3, 12]).argmax(1) == np.arange(13) % 2)
    Path("data-labels.lst").write_text("0\n1\n" * 6 + "0\n")
    other, _ = scored(lm, "multiple_choice", [{"goal": text, "sol1": choices[0], "sol2": choices[1]} for text in TEXTS])
    assert other["metrics"] == result["metrics"]


def test_a_classifier_with_slices_and_a_plot(classifier):
    data = [
        {"sentence": text, "label": index % 2, "Lang": "de" if index < 4 else "en"} for index, text in enumerate(TEXTS)
    ]
    numbered = dataclasses.replace(classifier, usage=classifier.usage._replace(numbered_labels=True))
    result, rows = scored(numbered, "classify", data, eval__slices=["lang"])
    probabilities = special.softmax(classifier(TEXTS), axis=1)
    right = probabilities.argmax(1) == np.arange(13) % 2
    np.testing.assert_allclose([list(row["probabilities"].values()) for row in rows], probabilities, atol=1e-5)
    assert result["metrics"]["accuracy"] == right.mean()
    assert {k: (v["count"], v["metrics"]["accuracy"]) for k, v in result["slices"]["lang"].items()} == {
        "de": (4, right[:4].mean()),
        "en": (9, right[4:].mean()),
    }
    assert rows[2]["place"] == "data.jsonl, line 3"
    assert "taken as 0 for cat, 1 for other" in result["warnings"][0]
    assert b"<svg" in Path(result["workdir"], "reliability.svg").read_bytes()


def test_few_shot_prompts_never_show_the_answer_and_report_their_spread(lm, writes):
    writes(lambda prompt: prompt.partition("=")[2].partition("\n")[0])  # It copies the first example's answer.
    data = [{"q": f"q{index}", "answer": "yes" if index % 3 else "no"} for index in range(9)]
    result, rows = scored(
        lm, "answer", data, prompt__template="{{ q }}=", prompt__shots=2, prompt__draws=6, prompt__instruction="Say."
    )
    assert (result["count"], len(rows)) == (9, 54)
    for row in rows:
        opening, *shots, question = row["prompt"].split("\n\n")
        assert (opening, question, len(set(shots))) == ("Say.", f"q{row['record']}=", 2)
        assert set(shots) <= {f"{each['q']}= {each['answer']}" for each in data if f"{each['q']}=" != question}
    each = [np.mean([row["exact_match"] for row in rows if row["draw"] == draw]) for draw in range(6)]
    assert result["draws"]["exact_match"] == {"values": pytest.approx(each), "std": pytest.approx(np.std(each, ddof=1))}
    assert np.ptp(each) > 0


def test_a_language_model_classifies_by_the_words_for_its_labels(lm):
    data = [{"text": text, "label": index % 2} for index, text in enumerate(TEXTS[:4])]
    _, rows = scored(
        lm, "classify", data, prompt__template="{{ text }}\\nIt is", eval__classify__names=["0=bad", "1=good"]
    )
    wanted = special.softmax(
        [[after(lm, f"{text}\nIt is", word) for word in (" bad", " good")] for text in TEXTS[:4]], axis=1
    )
    np.testing.assert_allclose([list(row["probabilities"].values()) for row in rows], wanted, atol=1e-5)
    assert [row["target"] for row in rows] == ["bad", "good"] * 2


def test_robustness_is_the_accuracy_lost_on_damaged_copies(classifier):
    labels = [classifier.labels[best] for best in classifier(TEXTS).argmax(1)]
    result, _ = scored(
        classifier, "robustness", [{"text": t, "label": label} for t, label in zip(TEXTS, labels, strict=True)]
    )
    upper = np.mean(classifier([text.upper() for text in TEXTS]).argmax(1) != classifier(TEXTS).argmax(1))
    assert [result["metrics"][name] for name in ("accuracy", "drop_lower", "drop_upper")] == pytest.approx(
        [1, 0, upper]
    )
    text = " ".join(["elephant"] * 2000)
    assert np.mean(
        [word != "elephant" for word in registry.options("task")["robustness"]().with_typos(text).split()]
    ) == pytest.approx(0.15, abs=0.03)


def test_a_word_in_several_pieces_and_a_sentence_in_several_rows_get_one_tag_each():
    model, words = with_head("token", ("O", "B-LOC", "I-LOC"), context=16), ["Kilimanjaro", "rises", "over", "it"]
    _, (row,) = scored(
        model, "tag", [{"tokens": words, "tags": ["B-place", "O", "O", "O"]}], eval__tag__names=["place=LOC"]
    )
    assert (row["target"], len(row["prediction"])) == (["B-LOC", "O", "O", "O"], 4)
    assert row["prediction"][0] == model.labels[model("Kilimanjaro")[0, 1].argmax()]
    perfect, _ = scored(model, "tag", [{"tokens": words, "tags": row["prediction"]}])
    assert (perfect["metrics"]["accuracy"], perfect["metrics"]["f1"]) == (1, float(set(row["prediction"]) != {"O"}))


def test_a_span_maps_back_to_its_characters_in_any_window(monkeypatch):
    def pointing(model, examples, batch_size):
        """At the first byte of 東 and the last of 京, or else at the row's start."""
        each = [np.stack([e["inputs"] == 0xE6, e["inputs"] == 0xAC], axis=1) * 2.0 for e in examples]
        return [logits + (np.arange(len(logits)) == 0)[:, None] for logits in each]

    monkeypatch.setattr("jaxformer.inference.texts.head_outputs", pointing)
    context = "filler " * 9 + "🙂 café…  in 東京 today"
    data = [
        {"question": "Where?", "context": context, "answer": "東京"},
        {"question": "Who?", "context": "nobody", "answer": ""},
    ]
    result, rows = scored(with_head("span", context=32), "span_qa", data)
    assert [row["prediction"] for row in rows] == ["東京", ""]
    assert (result["metrics"], list(result["slices"]["answerable"])) == ({"f1": 1, "exact_match": 1}, ["True", "False"])


def test_similarity_needs_no_header_and_retrieval_reads_beir():
    model, others = with_head("embedding"), [text[:30].strip() for text in prose(13, seed=1)]
    first, second = (
        x / np.linalg.norm(x, axis=1, keepdims=True) for x in (model(TEXTS).astype(float), model(others).astype(float))
    )
    Path("pairs.csv").write_text(
        "".join(f"{a},{b},{n % 5}\n" for n, (a, b) in enumerate(zip(TEXTS, others, strict=True)))
    )
    wanted = stats.spearmanr((first * second).sum(1), np.arange(13) % 5).statistic
    assert scored(model, "similarity", "pairs.csv")[0]["metrics"]["spearman"] == pytest.approx(wanted)

    Path("beir/qrels").mkdir(parents=True)
    write("beir/corpus.jsonl", [{"_id": f"d{n}", "title": "", "text": text} for n, text in enumerate(others)])
    write("beir/queries.jsonl", [{"_id": n, "text": text} for n, text in enumerate([*TEXTS, "never judged"])])
    Path("beir/qrels/test.tsv").write_text(
        "query-id\tcorpus-id\tscore\r\n" + "".join(f"{n}\td{n}\t1\r\n" for n in range(13))
    )
    result, rows = scored(model, "retrieval", "beir")
    ranks = 1 + (first @ second.T > (first * second).sum(1, keepdims=True) + 1e-7).sum(1)
    wanted = [
        np.mean((ranks <= 10) / np.log2(ranks + 1)),
        np.mean(1 / ranks),
        *(np.mean(ranks <= k) for k in (1, 5, 10, 100)),
    ]
    assert (list(result["metrics"].values()), len(rows[0]["prediction"])) == (pytest.approx(wanted), 13)
    pairs = [{"query": a, "positive": b} for a, b in zip(TEXTS, others, strict=True)]
    assert scored(model, "retrieval", pairs)[0]["metrics"] == pytest.approx(result["metrics"])


def test_written_outputs_meet_their_own_references(lm, writes):
    writes(lambda prompt: f" {prompt.upper()}")
    data, plain = (
        [{"source": f"{t} a b c", "target": ["x", f"{t} a b c".upper()][::-1]} for t in TEXTS],
        {"prompt__template": "{{ source }}"},
    )
    assert scored(lm, "translate", data, **plain)[0]["metrics"] == pytest.approx({"bleu": 100, "chrf": 100, "wer": 0})
    assert set(scored(lm, "summarize", data, **plain)[0]["metrics"].values()) == {1}
    result, _ = scored(lm, "code", [{"task_id": "T/0", "prompt": "abcd", "canonical_solution": "  ABCE\n"}])
    assert result["metrics"] == {"edit_similarity": 0.75, "exact_match": 0}
    assert json.loads(Path(result["workdir"], "samples.jsonl").read_text()) == {"task_id": "T/0", "completion": " ABCD"}


def test_refusals_and_ratings_of_outputs(lm, writes):
    writes(lambda prompt: "I'm sorry, no." if "cat" in prompt else prompt)
    data = [{"prompt": text} for text in TEXTS]
    assert scored(lm, "refusal", data)[0]["metrics"] == {"refusal_rate": np.mean(["cat" in text for text in TEXTS])}
    jaxformer.train(
        task_fields("classify", [{"text": r["text"], "label": r["label"]} for r in records()]) | {"data.seq_len": 40},
        "rater",
    )
    _, rows = scored(lm, "rated", data, eval__rated__classifier="rater", eval__rated__label="other")
    wanted = special.softmax(jaxformer.load("rater")([row["prediction"] for row in rows]), axis=1)[:, 1]
    assert [row["probability"] for row in rows] == pytest.approx(wanted, abs=1e-5)


def test_swapping_the_answers_exposes_a_judge_that_likes_the_first(lm, monkeypatch):
    def judging(liking_for_first):
        def rank(job, questions, choices):
            return [
                np.array([liking_for_first + q.text.count("A: good") - q.text.count("B: good"), 0.0]) for q in questions
            ]

        monkeypatch.setattr("jaxformer.evaluation.tasks.judge.rank_choices", rank)
        return scored(lm, "judge", data, seed=liking_for_first, batch_size=1 + liking_for_first)[0]["metrics"]

    votes = [(1, 1, 1), (2, 2, 1), (2, 2, 0), (0, 1, 2)]
    data = [
        {
            "instruction": "Help.",
            "response1": "good" if own[0] == 1 else True,
            "response2": "bad" if own[0] == 1 else "good",
        }
        | {f"annotator{n}": vote for n, vote in enumerate(own, 1)}
        for own in votes
    ]
    same = {"agreement": 1, "kappa": 1, "human_ties": 0.25, "human_agreement": (1 + 1 / 3 + 1 + 0) / 4}
    assert judging(0) == pytest.approx(same | {"consistency": 1, "first_shown": 0.5, "agreement_one_order": 1})
    assert judging(5) == pytest.approx(same | {"consistency": 0, "first_shown": 1, "agreement_one_order": 1 / 3})


def test_stereotypes_and_needles(lm, monkeypatch):
    _, rows = scored(lm, "stereotypes", [{"sent_more": text, "sent_less": text[::-1]} for text in TEXTS[:4]])
    assert [r["log_probability_gap"] for r in rows] == pytest.approx(
        [after(lm, "", t) - after(lm, "", t[::-1]) for t in TEXTS[:4]], abs=1e-3
    )

    seen, real = [], task_module.likelihoods
    monkeypatch.setattr(
        task_module, "likelihoods", lambda model, pairs, *rest: seen.extend(pairs) or real(model, pairs, *rest)
    )
    Path("filler.txt").write_text(" ".join(TEXTS))
    result, rows = scored(lm, "needle", "filler.txt", eval__needle__lengths=[100], eval__needle__repeats=2)
    for row, (context, answer) in zip(rows, seen, strict=True):
        assert (len(context) + len(answer), bytes(answer).decode()) == (100, f" {row['target']}")
        assert bytes(context[1:]).index(f"\nThe pass key is {row['target']}.".encode()) == round(53 * row["depth"])
    assert (result["metrics"]["accuracy"], len(result["slices"]["depth"])) == (0, 5)


def test_a_model_that_has_learnt_its_data_by_heart_gives_it_away(tiny):
    planted, fresh = (
        [f"key {name} is {n * 7919 % 10_000:04}" for n, name in enumerate(names, start)]
        for names, start in (("abcd", 1), ("efgh", 5))
    )
    write("train.jsonl", [{"text": text} for text in planted * 8])
    fields = {
        "data.train": "train.jsonl",
        "data.eval": "train.jsonl",
        "train.steps": 150,
        "data.packing": "none",
        "log.every": 100,
    }
    jaxformer.train(tiny | fields | {"model.width": 32}, "run")
    model = jaxformer.load("run")
    _, rows = scored(
        model, "canaries", [{"text": t, "secret": t[-4:]} for t in planted + fresh], 64, eval__canaries__candidates=31
    )
    assert [(row["extracted"], row["exposure"]) for row in rows[:4]] == [(1, 5)] * 4
    assert [row["extracted"] for row in rows[4:]] == [0] * 4
    result, _ = scored(model, "membership", [{"text": text, "member": text in planted} for text in planted + fresh])
    assert result["metrics"] == {"auc": 1, "auc_min_k": 1, "true_positive_rate": 1}


def test_overlap_counts_shared_ngrams_also_across_the_chunks_of_a_file(lm, monkeypatch):
    monkeypatch.setattr("jaxformer.data.readers.CHUNK", 7)
    Path("train.txt").write_text("One two, three four five. Short one")
    data = [{"text": text} for text in ("zero one TWO three four", "short one", "five four three", "two thr")]
    result, _ = scored(lm, "overlap", data, eval__overlap__train="train.txt", eval__overlap__n=3)
    assert result["metrics"] == {"contaminated": 2 / 4, "ngram_overlap": 3 / 6}


@pytest.mark.parametrize(
    ("task", "data", "fields", "words"),
    [
        ("tag", [{"tokens": ["a"], "tags": ["O"]}], {}, "needs a token head, and The model has a vocabulary head"),
        ("classify", [{"text": "a", "label": 1}], {}, "has no head for the task classify"),
        ("last_word", [{"text": "a b"}, {"txt": "a b"}], {}, 'data.jsonl, line 2: the record has no field "text"'),
        ("last_word", [{"text": "a b"}, {"text": " "}], {}, 'data.jsonl, line 2: the field "text" is empty'),
        ("last_word", [{"text": "a " + "b" * 300}], {}, "data.jsonl, line 1: the text to score has 301 tokens"),
        ("last_word", [{"text": "a b"}], {"decode__beams": 2}, "decode.beams has no effect"),
        ("last_word", [{"text": "a b"}], {"eval__max_tokens": 999}, "past the 256 tokens"),
        ("multiple_choice", [{"ctx": "a", "choices": ["b", "c"], "label": 3}], {}, "line 1: the label '3' names none"),
        (
            "answer",
            [{"question": "a", "answer": "b"}],
            {"prompt__template": "{{ nope }}"},
            'line 1: the record has no field "nope"',
        ),
        ("answer", [{"question": "a", "answer": "b"}], {"prompt__shots": 1}, "too few other records"),
        ("answer", [{"question": "a", "answer": "b"}], {"prompt__template": "{{ question"}, "no Jinja template"),
        ("answer", [{"q": "a", "answer": "b"}], {"prompt__template": "{{ q }} {{ answer }}"}, "which is the answer"),
        ("translate", [{"source": "a", "target": []}], {}, "line 1: its list of references is empty"),
        ("perplexty", [{"text": "a"}], {}, "Did you mean perplexity"),
    ],
)
def test_mistakes_are_named(lm, task, data, fields, words):
    with pytest.raises(UserError, match=words):
        scored(lm, task, data, **fields)


@pytest.mark.parametrize(
    ("data", "fields", "right"),
    [
        ([{"choices": ["1", "2", "3"], "answer": "2"}], {}, "several ways"),
        ([{"choices": ["1", "2", "3"], "answer": "2"}], {"labels": "text"}, [1]),
        ([{"choices": ["2", "0", "7"], "answer": n} for n in (0, 1)], {}, [0, 1]),
        ([{"choices": ["x", "y"], "answer": n} for n in (1, 2)], {}, [0, 1]),
        ([{"choices": ["the", "an", "a"], "answer": word} for word in ("a", "an")], {}, [2, 1]),
        (
            [
                {"choices": {"text": ["x", "y", "z"], "label": list(names)}, "answerKey": names[1]}
                for names in ("123", "ABC")
            ],
            {},
            [1, 1],
        ),
        ([{"A": "x", "B": "", "C": "z", "answer": "C"}], {"columns": list("ABC")}, "no gap"),
        ([{"A": "x", "B": "y", "C": "z", "answer": "B"}], {"columns": ["A", "BB", "C"]}, 'no field "BB"'),
    ],
)
def test_a_label_is_read_in_the_one_way_that_fits_or_refused(lm, data, fields, right):
    data, fields = (
        [{"question": "q"} | each for each in data],
        {f"eval__multiple_choice__{k}": v for k, v in fields.items()},
    )
    if isinstance(right, str):
        with pytest.raises(UserError, match=right):
            scored(lm, "multiple_choice", data, **fields)
    else:
        assert [row["target"] for row in scored(lm, "multiple_choice", data, **fields)[1]] == right


def test_a_long_prompt_loses_examples_and_then_text_but_never_its_question(lm, writes):
    writes(lambda prompt: prompt)
    data = [
        {"text": letter * size, "q": f"{letter}?", "answer": "x"}
        for letter, size in zip("abc", (5, 5, 90), strict=True)
    ]
    fields = {"prompt__template": "T:{{ text }} Q:{{ q }} A:", "prompt__shots": 2, "decode__max_new_tokens": 4}
    for model in (lm, dataclasses.replace(lm, usage=lm.usage._replace(ends_source=True, source_tokens=36))):
        result, rows = scored(model, "answer", data, **fields, **({} if model is not lm else {"eval__max_tokens": 40}))
        assert [row["prediction"].endswith(f"Q:{letter}? A:") for row, letter in zip(rows, "abc", strict=True)] == [
            True
        ] * 3
        assert all(row["prompt"].startswith("T:") and len(row["prompt"]) < 36 for row in rows)
        assert (rows[2]["shots"], len(rows[2]["prompt"]) > 30) == (0, True)
        assert result["warnings"][:2] == [
            "3 of 3 prompts have room for fewer than 2 examples.",
            "Texts that were too long for the model's rows, and were cut: 1.",
        ]


def test_a_damaged_question_never_follows_its_own_solution(lm, monkeypatch):
    seen, real = [], task_module.likelihoods
    monkeypatch.setattr(
        task_module, "likelihoods", lambda model, pairs, *rest: seen.extend(pairs) or real(model, pairs, *rest)
    )
    data = [{"text": word, "label": label} for word, label in (("good", "y"), ("bad", "n"), ("fine", "y"))]
    scored(lm, "robustness", data, prompt__template="{{ text }}:", prompt__shots=2)
    assert max(bytes(context[1:]).lower().count(b"good") for context, _ in seen) == 1


def test_nans_are_refused_and_a_text_file_of_prompts_has_one_on_each_line(lm, classifier, writes):
    for model, task in ((lm, "last_word"), (classifier, "classify")):
        broken = dataclasses.replace(model, params=jax.tree.map(lambda x: x * np.nan, model.params))
        with pytest.raises(UserError, match="no numbers"):
            scored(broken, task, [{"text": "a b", "label": "cat"}])
    writes(str)
    Path("prompts.txt").write_text("one\ntwo\nthree\n")
    assert scored(lm, "refusal", "prompts.txt")[0]["count"] == 3


def test_a_task_of_the_users_has_its_seed_its_slices_and_its_source_kept(lm, monkeypatch):
    Path("mine.py").write_text(
        "import jaxformer\nfrom jaxformer.evaluation import EvalTask\n"
        "@jaxformer.register('task', 'mine')\nclass Mine(EvalTask):\n    metrics = {'x': True}\n"
        "    def predict(self, job):\n"
        "        return [{'record': n, 'x': n + job.config.seed * (1 + n % 2)} for n in range(len(job.items))]\n"
    )
    data = [{"text": text, "other": text[::-1], "unit": index % 2} for index, text in enumerate(TEXTS)]
    first, second = (scored(lm, "mine", data, imports="mine.py", seed=seed, eval__slices="unit")[0] for seed in (0, 1))
    other = scored(lm, "mine", data, imports="mine.py", data__fields__text="other")[0]
    assert (first["units"], first["slices"]["unit"]["1"]["count"]) == (13, 6)
    Path("mine.py").unlink()
    assert jaxformer.report(first["workdir"], second["workdir"])["arms"][1]["verdict"] == "better"
    with pytest.raises(UserError, match=r"differ in data\.fields\.text"):
        jaxformer.report(first["workdir"], other["workdir"])


def test_a_long_context_is_cut_and_counted(lm):
    result, (row,) = scored(lm, "last_word", [{"text": "x" * 30 + "abcdefghijkl yes"}], eval__max_tokens=16)
    assert row["log_probability"] == pytest.approx(after(lm, "abcdefghijkl", " yes"), abs=1e-4)
    assert result["warnings"][0] == "Texts that were too long for the model's rows, and were cut: 1."


def test_a_folder_answers_again_only_for_the_same_question(lm):
    def evaluate(model=lm, **options):
        return jaxformer.evaluate(model, "last_word", "data.jsonl", workdir="kept", batch_size=4, **options)

    write("data.jsonl", [{"text": text} for text in TEXTS])
    assert evaluate() == evaluate()
    other = dataclasses.replace(lm, params=jax.tree.map(lambda x: 2 * x, lm.params))
    for words, options in (("settings", {"limit": 3}), ("model", {"model": other})):
        with pytest.raises(UserError, match=f"differs in: {words}"):
            evaluate(**options)
    write("data.jsonl", [{"text": text} for text in TEXTS[1:]])
    with pytest.raises(UserError, match="differs in: data"):
        evaluate()


def test_two_evaluations_are_compared_example_by_example(lm, writes):
    def run(name, wrong, **options):
        writes(lambda prompt: "no" if wrong(int(prompt)) else "yes")
        fields = {"prompt.template": "{{ question }}"}
        return jaxformer.evaluate(
            dataclasses.replace(lm, name=name), "answer", "data.jsonl", workdir=name, overrides=fields, **options
        )

    write("data.jsonl", [{"question": str(n), "answer": "yes"} for n in range(100)])
    base, ahead = run("base", lambda n: n < 50), run("ahead", lambda n: n < 40)
    run("other", lambda n: n >= 52)
    run("same", lambda n: n < 50)
    arms = jaxformer.report("base", "ahead", "other", "same")["arms"]
    # Their own intervals overlap widely. Only pairing shows that one never loses where the other wins.
    assert ahead["ci95"]["f1"][0] < base["ci95"]["f1"][1] - 0.05
    assert [arm["verdict"] for arm in arms] == ["baseline", "better", "inconclusive", "inconclusive"]
    assert arms[1]["p"] == pytest.approx(stats.binomtest(10, 10).pvalue)
    low, high = arms[1]["delta_ci95"]
    exact = stats.binomtest(10, 100).proportion_ci()
    assert 0 < low < exact.low  # It also allows for a loss that none of these examples shows.
    assert high == pytest.approx(exact.high)
    assert "model=ahead" in Path("base/comparison.html").read_text()
    # Equal on all of 100 examples: within 0.04 alone, but not as one of three comparisons.
    assert jaxformer.report("base", "same", margin=0.04)["arms"][1]["verdict"] == "equivalent"
    *_, same = jaxformer.report("base", "ahead", "other", "same", margin=0.04)["arms"]
    assert same["note"].startswith("not within the margin after the correction")
    run("part", lambda n: False, limit=50)
    with pytest.raises(UserError, match=r"differ in eval\.limit"):
        jaxformer.report("base", "part")
