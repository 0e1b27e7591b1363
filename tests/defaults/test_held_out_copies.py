"""Held-out text that the training text has too is counted, and a split of our own holds out none."""

import json
import random
from pathlib import Path

import pytest
from support import typed

import jaxformer
from jaxformer.training.corpus import prepare

HAN = [chr(0x4E00 + number) for number in range(2000)]


def words(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(3, 8))) for _ in range(count)]


def text(count, seed):
    return " ".join(words(count, seed))


def edited(original):
    kept = original.split()
    return " ".join([*kept[:7], "other", *kept[8:15], *kept[16:23], "more", *kept[23:]])


def write(name, rows):
    Path(name).write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows), "utf-8")
    return name


def prepared(train, held_out=None, fields=None, part="eval"):
    ending = "txt" if isinstance(train[0], str) else "jsonl"
    files = {"data.train": write(f"train.{ending}", train)}
    files |= {f"data.{part}": write(f"held.{ending}", held_out)} if held_out else {}
    return jaxformer.prepare_data(files | {"data.text_unit": "line", "data.seq_len": 2048} | (fields or {}), workers=1)


COPIES = {
    "case, spacing and punctuation": lambda original: original.upper().replace(" ", " ,  ") + "!",
    "accents and wide letters": lambda original: original.replace("e", "e\u0301").replace("a", "\uff41"),
    "edited words": edited,
    "inside a longer text": lambda original: f"{text(200, 'before')} {original} {text(200, 'after')}",
    "a passage": lambda original: " ".join([text(50, original), *original.split()[30:70]]),
    "cut into lines": lambda original: original.replace("a ", "a\n").replace("e ", "e\n"),
}


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize("part", ["eval", "test"])
def test_near_copies_and_passages_are_counted(kind, part):
    held_out = [text(100, f"held {number}") for number in range(10)]
    train = [text(100, number) for number in range(50)] + [COPIES[kind](each) for each in held_out[:3]]
    counts = prepared(train, held_out, {"data.holdout": 0.01, "data.split_seed": 1}, part)
    assert counts[part]["also_in_train"] == 3
    assert f"3 of the 10 documents of data.{part} are in data.train too" in str(counts["warnings"])


def test_a_language_without_spaces():
    rng = random.Random(0)
    lines = ["".join(rng.choices(HAN, k=40)) for _ in range(60)]
    copies = [f"{line[:12]}。{line[13:30]}的{line[30:]}" for line in lines[50:54]]
    assert prepared(lines[:50] + copies, lines[50:])["eval"]["also_in_train"] == 4


def pair(first, second):
    return {"premise": first, "hypothesis": second, "label": "yes" if len(second) % 2 else "no"}


def chat(request, reply):
    turns = {"system": text(120, "system"), "user": f"{text(60, 'template')} {request}", "assistant": reply}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


@pytest.mark.parametrize("held_out_count", [2, 20])
def test_in_chats_copies_count_and_prompts_templates_and_canned_replies_do_not(held_out_count):
    canned = text(40, "refusal")
    train = [chat(text(30, number), canned) for number in range(40)]
    held_out = [chat(text(30, f"held {number}"), canned) for number in range(held_out_count)]
    held_out += [chat(edited(text(30, 0)), "No.")]
    assert prepared(train, held_out, {"objective.name": "sft"})["eval"]["also_in_train"] == 1


def test_a_pair_is_a_copy_only_if_both_of_its_texts_are():
    train = [pair(text(26, number), text(7, f"h{number}")) for number in range(30)]
    new_hypothesis, across_records = pair(text(26, 1), text(7, "new")), pair(text(7, "h2"), text(26, 3)[:60])
    held_out = [pair(edited(text(26, 0)), text(7, "h0")), new_hypothesis, across_records]
    assert prepared(train, held_out, {"objective.name": "classify"})["eval"]["also_in_train"] == 1


def test_boilerplate_and_sums_that_differ_in_a_sign_are_no_copies():
    licence = text(80, "licence")
    train = [f"{licence} {text(40, number)}" for number in range(30)] + ["What is 12 + 3?", "Same again"]
    held_out = [f"{licence} {text(40, 'new')}", "What is 12 * 3?", "SAME, again."]
    assert prepared(train, held_out)["eval"]["also_in_train"] == 1


@pytest.mark.parametrize("as_records", [False, True])
def test_our_own_split_holds_out_no_near_copy(as_records):
    """Each text but the short ones has a near copy, so all that may be scored is short or has its copy beside it."""
    long = [text(30, number) for number in range(100)]
    rows = [*long, *map(edited, long), *(text(5, f"short {number}") for number in range(200))]
    rows = [{"text": row, "label": "ab"[len(row) % 2]} for row in rows] if as_records else rows
    fields = {"objective.name": "classify" if as_records else "causal_lm", "data.text_unit": "line"}
    corpus = prepare(typed(fields | {"data.train": write("train.jsonl" if as_records else "train.txt", rows)}))
    held, counts = {record["text"].strip() for record in corpus.held_out_documents()}, corpus.counts
    assert [each in held for each in long] == [edited(each) in held for each in long]
    assert counts["eval"]["copies_dropped"] > 0
    assert counts["eval"]["documents"] + counts["eval"]["copies_dropped"] + counts["train"]["documents"] == 400


def test_a_copied_passage_is_cut_from_the_tail_of_one_document():
    passage, own = text(60, "passage") + " ", [f"é{text(30, 'first')} ", text(30, "last")]
    counts = prepared([passage + text(1500, 0) + " " + own[0] + passage + own[1]], fields={"data.text_unit": "file"})
    assert counts["train"]["bytes"] + counts["eval"]["bytes"] == Path("train.txt").stat().st_size - len(passage)


def test_the_count_reaches_the_result_and_the_report(tiny):
    lines = [text(30, number) for number in range(20)]
    files = {"data.train": write("a.txt", lines), "data.eval": write("b.txt", [edited(lines[0]), text(30, "new")])}
    assert jaxformer.train(tiny | files, "run").get("also_in_train") == {"data.eval": 1}
    assert "1 of the 2 documents of data.eval are in data.train too" in jaxformer.report("run")["warnings"][0]
