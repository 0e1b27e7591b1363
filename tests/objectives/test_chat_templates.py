"""Chat templates: their ids against transformers', and which of them carry loss."""

import json
from pathlib import Path

import pytest
import tokenizers
from adapting import adapting, base
from chat_templates import CALL, CALLED, CASES, CHAT, SPECIALS, THOUGHT, TOOLS, WITH_TOOLS, tagged
from support import typed
from tasks import write

import jaxformer
from jaxformer import UserError
from jaxformer.cli import main
from jaxformer.data.messages import template_variables
from jaxformer.data.records import document_of
from jaxformer.objectives.datasets import reading_of, tokenizer_of
from jaxformer.objectives.sft import WRITTEN
from jaxformer.objectives.task import Task
from jaxformer.tokenization.templates import ChatOptions, rendered

slow = pytest.mark.slow
DAY = "2031-02-03"


def save_tokenizer(folder, template=None, specials=SPECIALS):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(["see the cat and the dog"] * 9, 270, show_progress=False, special_tokens=specials)
    inner.add_tokens([tag for tag in ("<think>", "</think>") if tag not in specials])
    Path(folder).mkdir()
    inner.save(f"{folder}/tokenizer.json")
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "chat_template": template}
    Path(folder, "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    return folder


def replies_in(record, folder, **fields):
    """The tokenizer, and for each run of scored tokens, the row's ids up to its end and its text."""
    own = {"tokenizer.kind": "file", "tokenizer.file.path": folder, "data.chat_date": DAY, "data.seq_len": 600}
    config = typed({"objective.name": "sft", "data.train": ["unread.jsonl"]} | own | fields)
    task, found = Task(config, tokenizer_of(config, config.tokenizer.kind.ready())), []
    for example in config.objective.name.examples(document_of(record, reading_of(config)).record, task):
        ids, scored = list(example.arrays["tokens"]), [kind == WRITTEN for kind in example.arrays["kinds"]] + [False]
        edges = [at for at in range(1, len(scored)) if scored[at] != scored[at - 1]]
        found += [(ids[:a], ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    return task.tokenizer, found


def scored(record, template, specials=SPECIALS, **fields):
    folder = save_tokenizer(f"tokenizer{len(list(Path().iterdir()))}", template, specials)
    tokenizer, found = replies_in(record, folder, **fields)
    return [tokenizer.show(reply) for _, reply in found]


@pytest.mark.parametrize("name", CASES)
def test_the_scored_tokens_are_exactly_the_replies(name):
    assert scored(CASES[name].record, CASES[name].template) == CASES[name].replies


@slow
@pytest.mark.parametrize("name", CASES)
def test_prompts_and_rows_have_transformers_ids(name, peer):
    template, record, replies, cuts_thinking = CASES[name]
    peer("peer_chat.save", save_tokenizer("bare"), "saved", template)
    tokenizer, found = replies_in(record, "saved")
    messages, given = record["messages"], {key: record.get(key) for key in ("tools", "documents")}
    given |= record.get("chat_template_kwargs", {})
    places = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
    assert [tokenizer.show(reply) for _, reply in found] == replies
    for at, (prompt, reply) in zip(places, found, strict=True):
        calls = [(messages[:at], given | {"add_generation_prompt": True}), (messages[: at + 1], given)]
        their_prompt, their_row = peer("peer_chat.chat_ids", "saved", calls, DAY)
        text = rendered(tokenizer, messages[:at], True, ChatOptions(template_variables(record), DAY))
        assert tokenizer.encode_marked(text).tolist() == their_prompt
        if cuts_thinking:
            assert prompt == their_prompt
        else:
            assert prompt + reply == their_row[: len(prompt + reply)]


def test_thinking_is_learnt_where_its_tags_are_special_tokens():
    template, record, replies, _ = CASES["thinking cut and opened"]
    folder = save_tokenizer("special", template, [*SPECIALS, "<think>", "</think>"])
    tokenizer, found = replies_in(record, folder)
    assert [tokenizer.show(reply) for _, reply in found] == replies
    assert [(prompt + reply).count(tokenizer.specials["</think>"]) for prompt, reply in found] == [1, 1]


def test_a_special_token_that_a_record_spells_anywhere_stays_text():
    def specials(text):
        call = {"function": {"name": text, "arguments": {text: text}}}
        messages = [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}]
        tokenizer, [(prompt, reply)] = replies_in({"messages": messages, "tools": [{"name": text}]}, "tokenizer")
        return [id_ for id_ in prompt + reply if tokenizer.is_special(id_)]

    save_tokenizer("tokenizer", WITH_TOOLS)
    assert specials("<|close|><|open|>") == specials("plain")


@pytest.mark.parametrize(
    ("record", "name", "message"),
    [
        ({"messages": [{"role": "system", "content": "a"}, *CHAT]}, "system refused", "No system role"),
        ({"messages": CALLED}, "date", "does not write tool_calls"),
        ({"messages": CHAT, "tools": "a saw"}, "tools", "tools must be a list of JSON objects"),
        ({"messages": CHAT, "chat_template_kwargs": [1]}, "tools", "chat_template_kwargs must be like"),
    ],
)
def test_what_a_template_cannot_take_is_refused(record, name, message):
    with pytest.raises(UserError, match=message):
        scored(record, CASES[name].template)


def test_a_template_that_is_chosen_by_name_is_stored_as_its_text():
    folder = save_tokenizer("tokenizer", {"default": tagged(), "other": WITH_TOOLS})
    assert (
        replies_in({"messages": CHAT}, folder, **{"tokenizer.chat_template": "other"})[0].given_template == WITH_TOOLS
    )


def test_tools_that_a_template_ignores_are_mentioned(caplog):
    scored({"messages": CHAT, "tools": TOOLS}, tagged())
    assert "does not read `tools`" in caplog.text


def test_legacy_rules_give_the_targets_of_stored_runs():
    legacy = {"data.chat_rules": "legacy"}
    assert scored({"messages": THOUGHT[:2]}, CASES["thinking cut"].template, **legacy) == ["Seven.<|close|>"]
    template = CASES["a document's end after the last turn"].template
    assert scored({"messages": CHAT[:2], "tools": "a saw"}, template, **legacy) == ["the cat<|close|>\n</s>"]


@slow
def test_a_run_that_began_before_the_chat_rules_goes_on_with_its_targets():
    fields = {"objective.name": "sft", "model.num_layers": 1, "model.width": 8, "model.num_heads": 1, "train.steps": 2}
    fields |= dict.fromkeys(("data.train", "data.eval"), write("a.jsonl", [{"messages": THOUGHT[:2], "tools": TOOLS}]))
    fields["tokenizer.chat_template"] = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
    jaxformer.Trainer(fields | {"data.chat_rules": "legacy"}, "run").fit(until=1)
    config, manifest = (json.loads(Path(f"run/{name}.json").read_text()) for name in ("config", "manifest"))
    del config["data"]["chat_rules"], manifest["identity"]["data.chat_rules"], manifest["model"]["chat_rules"]
    del config["data"]["stratify"], config["data"]["label_separators"]  # Such a folder predates these too.
    for name, content in (("config", config), ("manifest", manifest)):
        Path(f"run/{name}.json").write_text(json.dumps(content))
    for _ in range(2):
        assert jaxformer.train(fields, "run")["metrics"]["eval/tokens"] == len("\n\nSeven.") + 1


def shown(records, **fields):
    data = dict.fromkeys(("data.train", "data.eval"), write("data.jsonl", records))
    return jaxformer.show_data({"objective.name": "sft", "data.seq_len": 400} | data | fields, rows=1)["rows"][0]


def test_data_show_marks_the_scored_tokens_within_each_packed_conversation(capsys):
    text = "</s>User: Hello\n\nAssistant:[[ the cat</s>]]User: And you?\n\nAssistant:[[ the dog</s>]]"
    assert shown([{"messages": CHAT}] * 2) == {"text": f"{text}\n{text}"}
    Path("c.json").write_text(json.dumps({"objective": {"name": "sft"}, "data": {"seq_len": 80}}))
    main(["data", "show", "--config=c.json", "--config.data.train=data.jsonl", "--config.data.eval=data.jsonl"])
    assert capsys.readouterr().out.count(text) == 3


@slow
def test_preferences_see_the_tools_and_may_prefer_a_call():
    record = {"prompt": "When?", "chosen": CALLED[1:2], "rejected": "Never.", "tools": json.dumps(TOOLS)}
    row = shown([record], **{"objective.name": "dpo", "model.pretrained": base(), "model.max_positions": 400})
    prompt = f"</s>Tools: {json.dumps(TOOLS, ensure_ascii=False)}\n\nUser: When?\n\nAssistant:"
    assert row == {"chosen": f"{prompt}[[ {json.dumps([CALL])}</s>]]", "rejected": f"{prompt}[[ Never.</s>]]"}
    chosen = shown([record], **{"objective.name": "reward"})["chosen"]
    assert "High water" in chosen
    assert "Brest" in chosen


@slow
def test_tools_and_the_date_reach_generation_and_evaluation_and_an_export_has_every_template(peer, monkeypatch):
    dated = tagged(before="{{ strftime_now('%Y') }}{{ mood }}")
    templates = {"default": dated, "tool_use": "{{ tools[0].function.name }}" + dated}
    peer("peer_chat.save", save_tokenizer("bare"), "saved", templates)
    fields = adapting("none") | {"model.pretrained": None, "tokenizer.kind": "file", "tokenizer.file.path": "saved"}
    fields = {"model.activation": "swiglu"} | {path: x for path, x in fields.items() if not path.startswith("adapt.")}
    fields |= dict.fromkeys(("data.train", "data.eval"), write("a.jsonl", [{"messages": CHAT, "tools": TOOLS}]))
    fields |= {"model.num_layers": 1, "model.width": 16, "train.steps": 1, "data.seq_len": 96}
    jaxformer.train(fields | {"objective.name": "sft"}, "run")
    assert json.loads(Path("run/config.json").read_text())["data"]["chat_date"] == "2024-07-26"
    assert jaxformer.load("run").usage.chat_date == "2024-07-26"
    jaxformer.export("run", "out")
    calls = [(CHAT[:1], {"add_generation_prompt": True, "mood": "!", "tools": tools}) for tools in (TOOLS, None)]
    theirs = peer("peer_chat.chat_ids", "out", calls, DAY)
    assert theirs == peer("peer_chat.chat_ids", "saved", calls, DAY)

    questions = write("q.jsonl", [{"question": "Hello", "answer": "a", "tools": tools} for tools in (TOOLS, None)])
    settings = {"prompt.chat": True, "prompt.date": DAY, "prompt.chat_template_kwargs": '{"mood": "!"}'}
    settings |= {"prompt.template": "{{ question }}", "decode.max_new_tokens": 1}
    jaxformer.evaluate("out", "answer", questions, workdir="scores", overrides=settings)
    rows = map(json.loads, Path("scores/predictions.jsonl").read_text().splitlines())
    assert [jaxformer.load("out").text.encode_marked(row["prompt"]).tolist() for row in rows] == theirs

    asked = []
    monkeypatch.setattr("jaxformer.inference.generate.generate_from_ids", lambda _, ids, *rest: asked.extend(ids) or [])
    jaxformer.generate("run", "Hello", tools=TOOLS, chat_template_kwargs={"mood": "!"}, date=DAY)
    jaxformer.generate("run", {"messages": CHAT[:1], "chat_template_kwargs": {"mood": "!"}}, date=DAY)
    assert asked == theirs
    with pytest.raises(UserError, match="Add --chat"):
        jaxformer.generate("run", "Hello", chat=False, tools=TOOLS)
