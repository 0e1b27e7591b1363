"""Small data for every objective, and architectures that transformers has too."""

import json
import random
from pathlib import Path

from support import WORDS, prose, tiny_fields

GPT2 = {"model.position": "learned", "model.norm": "layernorm", "model.bias": True}
LLAMA = {"model.activation": "swiglu", "model.num_heads": 4, "model.num_kv_heads": 2, "model.tie_embeddings": False}
BERT = GPT2 | {"model.family": "encoder", "model.norm_placement": "post", "model.embedding_norm": True}
BERT |= {"model.token_types": 2, "model.readout_transform": True, "model.pooler": "tanh"}
T5 = {"model.family": "encoder_decoder", "model.position": "relative", "model.attention_scale": 1.0}
T5 |= {"model.activation": "relu", "model.scale_readout": True}
FAMILIES = {
    "causal_lm": ("decoder", "prefix_decoder", "lstm"),
    "fim": ("decoder", "prefix_decoder", "lstm"),
    "masked_lm": ("encoder",),
    **dict.fromkeys(
        ("prefix_lm", "span_corruption", "denoise", "seq2seq"), ("encoder_decoder", "prefix_decoder", "decoder", "lstm")
    ),
    **dict.fromkeys(
        ("sentence_order", "classify", "regress", "cross_encoder", "similarity", "contrastive", "tag", "span_qa"),
        ("encoder", "decoder", "prefix_decoder", "encoder_decoder", "lstm"),
    ),
}


def records(count=60):
    """Each has the fields of every objective."""
    rng = random.Random(0)
    for text, other in zip(prose(count), prose(count, seed=1), strict=True):
        words, answer = text.split(), rng.choice(WORDS)
        yield {
            "text": f"{text} {other[-9:]} So.",
            "positive": other,
            "negative": other[::-1],
            "label": "cat" if "cat" in text else "other",
            "score": round(rng.random(), 2),
            "source": text,
            "target": " ".join(words[::-1]),
            "tokens": words,
            "tags": ["B-ANIMAL" if word in ("cat", "dog", "bird") else "O" for word in words],
            "question": f"{answer}?",
            "context": text,
            "answers": [{"text": answer, "answer_start": text.find(answer)}] * (answer in text),
        }


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def task_fields(objective, rows=None):
    fields = tiny_fields(write("records.jsonl", rows or records()))
    fields |= {
        "objective.name": objective,
        "model.family": FAMILIES[objective][0],
        "data.seq_len": 32,
        "train.steps": 2,
    }
    if objective == "sentence_order":
        fields |= {"data.packing": "none", "tokenizer.kind": "word", "data.holdout": 0.3}
    return fields | ({"data.fields.pair": "positive"} if objective == "classify" and not rows else {})
