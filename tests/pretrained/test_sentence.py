"""Models that sentence-transformers trained and saved, and our exports of them, against that library from raw text."""

import json
import shutil
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy
from support import WORDS, logged

import jaxformer
from jaxformer.checkpoints.migration import FORMER_DEFAULTS
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.models.config import EMBEDDING_DEFAULTS
from jaxformer.rag import store
from jaxformer.rag.retrieval import Retriever
from jaxformer.rag.settings import Models, configured
from jaxformer.training.resolve import resolve

pytestmark = pytest.mark.slow

TEXTS = [" ".join(np.random.default_rng(size).choice(WORDS, size)) for size in (2, 3, 5, 8, 20, 40)]
PROMPTS = {"query": "then a ", "document": "river ", "topic": "old red bird "}
KINDS = {
    "plain": {},
    "prompts": {
        "limit": 12,
        "prompts": PROMPTS,
        "default_prompt_name": "topic",
        "pooling": {"include_prompt": False},
        "unit": True,
        "truncate_dim": 6,
        "similarity_fn_name": "manhattan",
    },
    "first": {
        "limit": 12,
        "prompts": {"query": "the "},
        "pooling": {"pooling_mode": "cls", "include_prompt": False},
        "similarity_fn_name": "euclidean",
    },
    "lora": {
        "limit": 12,
        "lora": True,
        "prompts": PROMPTS,
        "pooling": {"pooling_mode": "max"},
        "similarity_fn_name": "dot",
    },
    "dense": {"dense": [(16, 12), (12, 8)], "unit": True, "truncate_dim": 6},
    "linear": {"dense": [(16, 8, False, None)]},
}


@pytest.fixture(scope="module")
def saved(peer, tmp_path_factory):
    home = tmp_path_factory.mktemp("sentence")

    @cache
    def folder(kind):
        if kind == "base":
            peer("peer_sentence.make_base", str(home / kind), WORDS)
        else:
            options = KINDS.get(kind, {kind: True})
            peer("peer_sentence.train_embedder", folder("base"), str(home / kind), TEXTS, **options)
        return str(home / kind)

    return folder


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def agree(model, theirs):
    ours = {name: model(TEXTS, prompt_name=name) for name in theirs["vectors"]}
    for name, vectors in theirs["vectors"].items():
        close(ours[name], vectors)
    close(model.similarity(ours["query"], ours["document"]), theirs["search"])


def pairs_file(seconds):
    records = [
        {"sentence1": a, "sentence2": b, "score": n} for n, (a, b) in enumerate(zip(TEXTS, seconds, strict=True))
    ]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "pairs.jsonl"


def predictions(model, task, data):
    jaxformer.evaluate(model, task, data, workdir=task)
    return [json.loads(line)["prediction"] for line in Path(task, "predictions.jsonl").read_text().splitlines()]


def edit(file, **keys):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | keys))


@pytest.mark.parametrize("kind", KINDS)
def test_an_embedding_model_comes_in_and_goes_out(peer, saved, kind):
    theirs = peer("peer_sentence.embeddings", saved(kind), TEXTS)
    agree(model := jaxformer.load(saved(kind)), theirs)
    jaxformer.export(saved(kind), "out")
    agree(model, exported := peer("peer_sentence.embeddings", "out", TEXTS))
    assert exported["settings"] == theirs["settings"]
    agree(jaxformer.load("out"), theirs)


@pytest.mark.parametrize("kind", ["prompts", "lora"])
def test_evaluation_gives_each_text_its_prompt_and_compares_as_the_model_does(peer, saved, kind):
    theirs = peer("peer_sentence.embeddings", saved(kind), TEXTS)
    close(predictions(saved(kind), "similarity", pairs_file(TEXTS[::-1])), theirs["pairs"])
    ranked = predictions(saved(kind), "retrieval", pairs_file(TEXTS))
    assert np.array(ranked, int).tolist() == np.argsort(-theirs["search"]).tolist()


@pytest.mark.parametrize("kind", ["prompts", "base"])
def test_an_exported_adapter_pools_prompts_and_cuts_there_as_its_run_does(peer, saved, kind):
    fields = {"model.pretrained": saved(kind), "objective.name": "contrastive", "data.seq_len": 10, "mesh.data": 1}
    fields |= {"data.train": pairs_file(TEXTS), "data.eval": "pairs.jsonl", "train.batch_size": 6, "train.steps": 2}
    fields |= {"adapt.method": "lora", "optim.lr": 0.05, "model.embedding_pooling": "max", "model.query_prompt": "a "}
    jaxformer.train(fields, "run")
    jaxformer.export("run", "adapter", adapter=True)
    agree(jaxformer.load("run"), theirs := peer("peer_sentence.embeddings", "adapter", TEXTS))
    agree(jaxformer.load("adapter"), theirs)
    np.testing.assert_allclose(peer("peer_peft.as_readme_says", "adapter", TEXTS), theirs["vectors"][None], atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "more"),
    [("dense", {}), ("dense", {"adapt.method": "lora"}), ("plain", {"model.projection_dims": [5]})],
    ids=["full", "lora", "new"],
)
def test_dense_layers_are_trained_and_exported(peer, saved, kind, more):
    fields = {"model.pretrained": saved(kind), "objective.name": "contrastive", "data.seq_len": 10, "mesh.data": 1}
    fields |= {"data.train": pairs_file(TEXTS), "data.eval": "pairs.jsonl", "train.batch_size": 6, "train.steps": 2}
    jaxformer.train(fields | {"optim.lr": 0.05} | more, "run")
    jaxformer.export("run", "out")
    agree(jaxformer.load("run"), theirs := peer("peer_sentence.embeddings", "out", TEXTS))
    assert theirs["vectors"][None].shape[1] == (6 if kind == "dense" else 5)
    if "adapt.method" in more:
        with pytest.raises(UserError, match=r"no place for the layers of model\.projection_dims"):
            jaxformer.export("run", "adapter", adapter=True)


def test_a_classifier_leaves_the_dense_layers_behind(peer, saved):
    rows = [{"text": f"{text} {word}", "label": "xy"[n % 2]} for n, text in enumerate(TEXTS) for word in WORDS[:4]]
    Path("texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    fields = {"model.pretrained": saved("dense"), "objective.name": "classify", "data.seq_len": 12, "mesh.data": 1}
    jaxformer.train(fields | {"data.train": "texts.jsonl", "data.eval": "texts.jsonl", "train.steps": 1}, "run")
    jaxformer.export("run", "out")
    close(jaxformer.load("run")(TEXTS[:4]), peer("from_text", "out", TEXTS[:4])[0])


def test_training_gives_queries_and_documents_their_prompts_and_its_export_keeps_them(peer, saved):
    fields = {"model.pretrained": saved("prompts"), "objective.name": "contrastive", "data.seq_len": 12}
    fields |= {"data.train": pairs_file(TEXTS), "data.eval": "pairs.jsonl", "train.batch_size": 6, "train.steps": 1}
    jaxformer.train(fields | {"model.dropout": 0.0, "model.attention_dropout": 0.0, "mesh.data": 1}, "run")
    theirs = peer("peer_sentence.embeddings", saved("prompts"), TEXTS)
    logits = (
        1 - scipy.spatial.distance.cdist(theirs["vectors"]["query"], theirs["vectors"]["document"], "cosine")
    ) * 20
    first = logged("run", "train/loss")[1]
    close(first, -np.diag(scipy.special.log_softmax(logits, 1)).mean())
    jaxformer.export("run", "out")
    agree(jaxformer.load("run"), exported := peer("peer_sentence.embeddings", "out", TEXTS))
    assert exported["settings"] == theirs["settings"]

    # A run from before prompts were read goes on without them, by its command or by its config.json.
    assert resolve(fields, kept_defaults=FORMER_DEFAULTS)[0].model.query_prompt == ""
    stored = json.loads(Path("run/config.json").read_text())
    stored["model"] = {name: value for name, value in stored["model"].items() if name not in EMBEDDING_DEFAULTS}
    stored["rag"]["similarity"] = "cosine"
    assert resolve(fields, copies_in=Path("run"))[0].model.query_prompt == PROMPTS["query"]
    for file in ("older.json", "run/config.json"):
        Path(file).write_text(json.dumps(stored))
    assert resolve("older.json")[0].model.query_prompt == ""
    assert resolve(fields, copies_in=Path("run"))[0].model.query_prompt == ""
    assert not record.changes({"rag.similarity": "cosine"}, resolve(fields)[0]).get("rag.similarity")
    assert record.changes({"rag.similarity": "dot"}, resolve(fields)[0])["rag.similarity"] == ("dot", "auto")


def searched(embedder, index):
    """The passages' embeddings, and their order for each text as a question."""

    Path("docs").mkdir(exist_ok=True)
    Path("docs/_folder.yaml").write_text("ignore_marks: [old]")  # One random text begins with that word.
    for place, text in enumerate(TEXTS):
        Path(f"docs/{place}.txt").write_text(text)
    fields = {"rag.embedder": embedder, "rag.retriever": "dense", "rag.chunk.headings": False}
    jaxformer.rag.index("docs", index, overrides=fields)
    retriever = Retriever(content := store.Content.read(Path(index)), Models(configured(fields)))
    hits = [retriever.search(text, ["everyone"], "2030-01-01", len(TEXTS)) for text in TEXTS]
    return content.vectors, [[TEXTS.index(hit.text) for hit in each] for each in hits]


def test_an_index_uses_the_prompts_and_the_similarity(peer, saved):
    theirs = peer("peer_sentence.embeddings", saved("prompts"), TEXTS)
    vectors, ranked = searched(saved("prompts"), "index")
    close(vectors, theirs["vectors"]["document"])
    assert ranked == np.argsort(-theirs["search"]).tolist()
    with pytest.raises(UserError, match="compares embeddings by manhattan"):
        jaxformer.rag.index("docs", "other", overrides={"rag.embedder": saved("prompts"), "rag.similarity": "cosine"})


def test_an_index_of_a_model_with_dense_layers_can_be_added_to(peer, saved):
    theirs = peer("peer_sentence.embeddings", saved("linear"), TEXTS)["vectors"]["document"]
    for _ in range(2):
        vectors, _ = searched(saved("linear"), "index")
        close(*(each / np.linalg.norm(each, axis=1, keepdims=True) for each in (vectors, theirs)))


def test_an_index_from_before_they_were_read_keeps_its_numbers(saved):
    shutil.copytree(saved("prompts"), "model")
    Path("model/config_sentence_transformers.json").unlink()
    edit("model/1_Pooling/config.json", include_prompt=True)
    edit("model/tokenizer_config.json", model_max_length=32)
    vectors, ranked = searched("model", "index")
    facts = store.facts_of(Path("index"))
    del facts["embedder"]["fields"]
    with closing(sqlite3.connect(Path("index", store.FILE))) as database, database:
        database.execute("UPDATE facts SET json = ?", [json.dumps(facts)])
    shutil.copytree(saved("prompts"), "model", dirs_exist_ok=True)
    again, ranked_again = searched("model", "index")
    assert (again.tolist(), ranked_again) == (vectors.tolist(), ranked)
    assert searched("model", "new")[0].shape != vectors.shape


def test_a_cross_encoder_comes_in_and_goes_out(peer, saved):
    peer("peer_sentence.train_cross_encoder", saved("base"), "theirs", TEXTS, 13)
    theirs = peer("peer_sentence.scores", "theirs", TEXTS, TEXTS[::-1])
    close(jaxformer.load("theirs")(TEXTS, TEXTS[::-1])[:, 0], theirs)
    jaxformer.export("theirs", "out")
    close(peer("peer_sentence.scores", "out", TEXTS, TEXTS[::-1]), theirs)
    close(jaxformer.load("out")(TEXTS, TEXTS[::-1])[:, 0], theirs)


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("sentence_bert_config.json", {"query_length": 4}),
        ("sentence_bert_config.json", {"do_lower_case": True}),
        ("sentence_bert_config.json", {"max_seq_length": "8"}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 4}}}),
        ("sentence_bert_config.json", {"modality_config": {"message": {"method": "forward"}}}),
        ("config_sentence_transformers.json", {"similarity_fn_name": "maxsim"}),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
        ("config_sentence_transformers.json", {"of_a_later_version": 1}),
        ("1_Pooling/config.json", {"of_a_later_version": 1}),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}),
        ("2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.ReLU"}),
        ("2_Dense/config.json", {"use_residual": True}),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(saved, file, keys):
    edit(shutil.copytree(saved("dense" if "Dense" in file else "prompts"), Path("model")) / file, **keys)
    with pytest.raises(UserError, match=f"{file} has {min(keys)}="):
        jaxformer.load("model")


def test_what_cannot_be_followed_is_refused(saved):
    shutil.copytree(saved("dense"), "model")
    Path("model/3_Dense/model.safetensors").rename("model/3_Dense/pytorch_model.bin")
    with pytest.raises(UserError, match=r"no 3_Dense/model\.safetensors"):
        jaxformer.load("model")
    modules = json.loads(Path("model/modules.json").read_text())
    Path("model/modules.json").write_text(json.dumps([*modules[:2], modules[-1], modules[2]]))
    with pytest.raises(UserError, match="Pooling, Normalize, Dense"):
        jaxformer.load("model")
    model = jaxformer.load(saved("prompts"))
    with pytest.raises(UserError, match=r"no prompt named 'passage'\. It has: document, query, topic"):
        model(TEXTS, prompt_name="passage")
    with pytest.raises(UserError, match="leaves no room for a text"):
        model(TEXTS, max_tokens=5)
