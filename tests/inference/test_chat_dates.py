"""Which day a chat template is given, and that results say so."""

import dataclasses
import datetime
import json
from pathlib import Path

import pytest
from support import loaded
from tasks import write

import jaxformer
from jaxformer.tokenization.simple import ByteTokenizer


def dated(chat_date):
    tokenizer = ByteTokenizer()
    tokenizer.given_template = "{{ strftime_now('%Y-%m-%d') }}{{ messages[0].content }}"
    return dataclasses.replace(loaded({"model.num_layers": 1}, chat_date=chat_date), tokenizer=tokenizer)


@pytest.mark.parametrize(("trained", "asked"), [(None, None), ("2020-01-02", None), ("2020-01-02", "2021-03-04")])
def test_generate_takes_the_day_asked_for_or_the_runs_or_today(monkeypatch, trained, asked):
    seen, before = [], datetime.date.today().isoformat()
    monkeypatch.setattr("jaxformer.inference.generate.generate_from_ids", lambda _, ids, *rest: seen.extend(ids) or [])
    day = jaxformer.generate(dated(trained), "!", chat=True, date=asked)["chat_date"]
    assert day in ([asked or trained] if trained else [before, datetime.date.today().isoformat()])
    assert bytes(seen[0]).decode() == f"{day}!"


@pytest.mark.slow
@pytest.mark.parametrize(("trained", "day"), [(None, "2024-07-26"), ("2020-01-02", "2020-01-02")])
def test_what_is_stored_takes_a_day_that_stays_and_records_it(trained, day):
    model, data = dated(trained), write("q.jsonl", [{"question": "!", "answer": "a"}])
    settings = {"prompt.chat": True, "prompt.template": "{{ question }}", "decode.max_new_tokens": 1}
    jaxformer.evaluate(model, "answer", data, workdir="scores", overrides=settings)
    assert json.loads(Path("scores/predictions.jsonl").read_text())["prompt"] == f"{day}!"
    assert json.loads(Path("scores/evaluation.json").read_text())["chat_date"] == day
    assert jaxformer.predict(model, data, overrides=settings)["chat_date"] == day
