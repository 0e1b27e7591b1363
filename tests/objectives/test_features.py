"""What each objective makes of its data, held against the text itself."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import typed
from tasks import FAMILIES, records, task_fields

from jaxformer import UserError
from jaxformer.data.batches import evaluation_batch
from jaxformer.data.examples import Batch
from jaxformer.objectives.datasets import blank_batch, specials_of
from jaxformer.objectives.pieces import rows_of
from jaxformer.objectives.task import Task
from jaxformer.reporting.inspection.data import training_features
from jaxformer.tokenization import load_tokenizer
from jaxformer.training.corpus import prepare

END, MASK = 256, 257
texts = st.text("ab c.é", min_size=2, max_size=14)
seeds = st.integers(0, 2**31)


def task_of(objective, labels=(), tokenizer="byte", **settings):
    fields = {"objective.name": objective, "model.family": settings.pop("family", FAMILIES[objective][0])}
    fields |= {"data.seq_len": settings.pop("seq_len", 32), "tokenizer.kind": tokenizer}
    config = typed(fields | {f"objective.{objective}.{name}": value for name, value in settings.items()})
    sample = "Kili manja ro rises café in today " * 9
    model = config.tokenizer.kind.train(config.tokenizer, lambda limit: iter([sample]))
    return Task(config, load_tokenizer(config.tokenizer.kind, model, specials_of(config)), labels)


def of_text(task, text, seed=0, whole=True):
    """One row's features."""
    ids = np.array([*[END] * whole, *text.encode(), *[END] * whole])
    rows = rows_of([(ids, np.ones_like(ids))], 80, False)._replace(seeds=np.array([seed]))
    return {name: x[0] for name, x in task.config.objective.name.features(rows, task).items()}


def of_record(task, **record):
    objective = task.config.objective.name
    examples = [{k: np.atleast_1d(v) for k, v in each.arrays.items()} for each in objective.examples(record, task)]
    features = objective.features(Batch(examples), task)
    return [{name: x[place] for name, x in features.items()} for place in range(len(examples))]


def targets(row):
    return row["targets"][row["weights"] > 0].tolist()


@pytest.mark.parametrize("objective", FAMILIES)
def test_padding_has_no_weight_and_held_out_rows_do_not_depend_on_the_seed(objective):
    held_out = []
    for seed in (0, 1):
        corpus = prepare(typed(task_fields(objective) | {"seed": seed}))
        task, make = corpus.task, corpus.task.config.objective.name.features
        blank, real = make(blank_batch(task.config, corpus.train[0].isolated), task), training_features(corpus, 0)
        assert {k: (x.shape, x.dtype) for k, x in blank.items()} == {k: (x.shape, x.dtype) for k, x in real.items()}
        assert real["weights"].any()
        assert not blank["weights"].any()
        held_out.append(make(evaluation_batch(corpus.held_out["eval"], range(4), 0), task))
    np.testing.assert_equal(*held_out)


def test_only_text_is_masked():
    row = of_text(task_of("masked_lm", rate=1.0, random_share=0, kept_share=0, seq_len=6), "ab")
    assert (targets(row), row["inputs"][row["padding_mask"]].tolist()) == ([*b"ab"], [END, MASK, MASK, END])


def test_masking_has_its_rates_even_in_short_rows():
    task, text = task_of("masked_lm"), "abcdefghi"
    rows = [of_text(task, text, seed, whole=False) for seed in range(2000)]
    shown = np.concatenate([row["inputs"][row["places"]][row["weights"] > 0] for row in rows])
    wanted = np.concatenate([targets(row) for row in rows])
    assert len(wanted) / (2000 * len(text)) == pytest.approx(0.15, abs=0.005)
    assert [np.mean(shown == MASK), np.mean(shown == wanted)] == pytest.approx([0.8, 0.1], abs=0.025)
    assert END not in shown
    assert all(row["inputs"][[0, 10]].tolist() == [END, END] for row in rows)


@given(seed=seeds)
def test_a_word_is_masked_whole(seed):
    row = of_text(task_of("masked_lm", rate=0.5, whole_words=True), "one three café, x", seed)
    assert targets(row)
    hidden = bytes(targets(row)).decode()
    for word in ("one", " three", " café", ",", " x"):
        hidden = hidden.removeprefix(word)
    assert not hidden


@given(text=texts, seed=seeds, rate=st.floats(0.05, 0.9), span=st.floats(1, 5))
def test_putting_the_spans_back_restores_the_text(text, seed, rate, span):
    row = of_text(task_of("span_corruption", rate=rate, mean_span=span), text, seed)
    spans = np.split(targets(row)[:-1], np.flatnonzero(np.array(targets(row)[:-1]) > END))[1:]
    filling = {each[0]: each[1:].tolist() for each in spans}
    restored = [token for id_ in row["source"][row["source_padding_mask"]][1:-1] for token in filling.get(id_, [id_])]
    assert bytes(restored).decode() == text
    assert all(list(filling.values())[:-1])
    assert row["inputs"][row["padding_mask"]].tolist() == [END, *targets(row)[:-1]]


def test_a_span_may_start_anywhere():
    task = task_of("span_corruption")
    assert {int(np.argmax(of_text(task, "x" * 20, seed)["source"] > END)) - 1 for seed in range(200)} == set(range(18))


@given(length=st.integers(5, 70), rate=st.floats(0.05, 0.9), span=st.floats(1, 5))
def test_a_full_row_fills_the_source_and_no_shorter_one_overflows(length, rate, span):
    task = task_of("span_corruption", seq_len=length, rate=rate, mean_span=span)
    objective = task.config.objective.name
    sizes = [
        n - objective.counts(n)[0] + objective.counts(n)[1] + 2 for n in range(2, objective.row_tokens(task.config) + 1)
    ]
    assert length - 1 <= max(sizes) <= length


@given(seed=seeds)
def test_denoising_moves_words_only_so_far_and_asks_for_the_text(seed):
    text = " a b c d e f g h i j k l"
    row = of_text(task_of("denoise", deletion=0, shuffle=2), text, seed)
    words = [
        letter for letter in bytes(row["source"][row["source_padding_mask"]][1:-1].tolist()).decode() if letter != " "
    ]
    assert targets(row) == [*text.encode(), END]
    assert max(abs(words.index(word) - place) for place, word in enumerate(text.split())) <= 2
    assert of_text(task_of("denoise", deletion=0.9), text, seed)["source_padding_mask"].sum() < len(text)


@given(text=texts, seed=seeds, whole=st.booleans())
def test_the_parts_of_a_filled_in_row_make_the_text(text, seed, whole):
    task = task_of("fim", rate=1.0, seq_len=40)
    row = of_text(task, text, seed, whole)
    ids = [row["inputs"][0], *targets(row)][whole:]
    before, after, between = (
        ids.index(task.tokenizer.specials[f"<fim_{name}>"]) for name in ("prefix", "suffix", "middle")
    )
    assert (before, ids[-1]) == (0, END)
    assert bytes(ids[1:after] + ids[between + 1 : -1] + ids[after + 1 : between]).decode() == text


@pytest.mark.parametrize("family", ["prefix_decoder", "decoder", "encoder_decoder"])
def test_a_target_is_predicted_from_the_source_and_what_is_written_so_far(family):
    (row,) = of_record(task_of("seq2seq", family=family), source="abc", target="de")
    assert targets(row) == [*b"de", END]
    if family == "encoder_decoder":
        assert [
            row[name][row[real]].tolist()
            for name, real in (("source", "source_padding_mask"), ("inputs", "padding_mask"))
        ] == [
            [END, *b"abc", END],
            [END, *b"de"],
        ]
    else:
        assert (row["inputs"][row["padding_mask"]].tolist(), row["places"][:3].tolist()) == (
            [END, *b"abc", END, *b"de"],
            [4, 5, 6],
        )
        assert row.get("prefix", np.zeros(1)).sum() == 5 * (family == "prefix_decoder")


def test_a_target_that_is_cut_does_not_end():
    assert targets(of_record(task_of("seq2seq", target_len=3), source="a", target="bcd")[0]) == [*b"bcd"]


def test_swapped_sentences_are_whole_and_look_like_the_others():
    task = task_of("sentence_order", seq_len=40)
    seen = set()
    for seed in range(40):
        row = of_text(task, "half. One. Two! Three? Cut o", seed, whole=False)
        seen.add((task.tokenizer.show(row["inputs"][row["padding_mask"]]), targets(row)[0]))
    halves = [("One.", "Two! Three?"), ("One. Two!", "Three?")]
    assert seen == {("</s>{}</s>{}</s>".format(*pair[:: 1 - 2 * swap]), swap) for pair in halves for swap in (0, 1)}


@given(first=st.integers(0, 20), second=st.integers(0, 20))
def test_of_a_pair_the_longer_text_is_cut_first(first, second):
    (row,) = of_record(task_of("classify", ("x", "y"), seq_len=14), text="a" * first, pair="b" * second, label="y")
    while first + second > 11:
        first, second = (first - 1, second) if first > second else (first, second - 1)
    kept = [np.sum(row["inputs"] == ord(letter)) for letter in "ab"]
    assert sorted(kept) == sorted([first, second])
    assert row["types"].sum() == kept[1] + 1


@pytest.mark.parametrize("tokenizer", ["byte", "wordpiece", "byte_bpe", "word"])
def test_each_word_is_tagged_once_however_it_is_split(tokenizer):
    words, tags = ["Kilimanjaro", "rises", "\u200b", "café", "in", "today"] * 4, [1, 0, 1, 0, 0, 1] * 4
    task = task_of("tag", ("O", "B-LOC"), tokenizer, seq_len=16)
    rows = of_record(task, tokens=words, tags=[task.labels[tag] for tag in tags])
    assert len(rows) > 1
    assert [tag for row in rows for tag in targets(row)] == tags
    pieces = [piece for row in rows for piece in task.tokenizer.pieces(row["inputs"][row["weights"] > 0])]
    assert all(
        piece.strip() and word.startswith(piece.strip()) for word, piece in zip(words[1::6], pieces[1::6], strict=True)
    )


@pytest.mark.parametrize("tokenizer", ["byte", "char", "byte_bpe", "wordpiece"])
def test_an_answer_maps_to_tokens_and_back(tokenizer):
    context, task = "🙂 café…  in 東京 today", task_of("span_qa", tokenizer=tokenizer, seq_len=64)
    (row,) = of_record(task, question="?", context=context, answers=[[12, 14]])
    first, last = row["targets"] - np.flatnonzero(row["possible"])[1]
    offsets = task.tokenizer.offsets(context)
    assert context[offsets[first, 0] : offsets[last, 1]] == "東京"


@given(start=st.integers(0, 95), size=st.integers(1, 5))
def test_windows_cover_a_long_context_and_only_those_with_the_answer_point_at_it(start, size):
    context, task = "".join(map(chr, range(20, 120))), task_of("span_qa", seq_len=24)
    answer = context[start : start + size]
    rows = of_record(task, question="??", context=context, answers=[[start, start + size]])
    windows = [task.tokenizer.decode(row["inputs"][row["possible"]]) for row in rows]
    assert set("".join(windows)) == set(context)
    assert any(answer in window for window in windows)
    for row, window in zip(rows, windows, strict=True):
        assert task.tokenizer.decode(row["inputs"][row["targets"][0] : row["targets"][1] + 1]) == answer * (
            answer in window
        )


def test_a_label_that_training_never_saw_is_named():
    fields = task_fields("classify") | {"data.eval": "held.jsonl"}
    with open("held.jsonl", "w") as file:
        file.write('{"text": "a", "positive": "b", "label": "CAT"}\n{"text": "c", "positive": "d", "label": "dog"}\n')
    with pytest.raises(
        UserError, match=r"held.jsonl.*starts 'c'.*label 'dog' is not in the training data, which has: cat, other"
    ):
        prepare(typed(fields))


def test_questions_about_one_passage_stay_on_one_side():
    rows = [row | {"question": f"{index}?"} for row in records(30) for index in range(3)]
    corpus = prepare(typed(task_fields("span_qa", rows)))
    assert corpus.counts["eval"]["documents"] in (6, 9, 12)
