"""What several test files share."""

import dataclasses
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

from jaxformer import load_config
from jaxformer.checkpoints.metrics import read_metrics
from jaxformer.checkpoints.usage import Usage
from jaxformer.core.validate import flatten
from jaxformer.data.rows import gather
from jaxformer.inference.decode import decode_step, prefill
from jaxformer.inference.model import LoadedModel
from jaxformer.models import Network
from jaxformer.models.fields import model_config
from jaxformer.models.network import random_params
from jaxformer.models.weights import by_path
from jaxformer.tokenization.simple import ByteTokenizer
from jaxformer.training.corpus import prepare
from jaxformer.training.resolve import resolve

ROOT = Path(__file__).resolve().parent.parent
REAL_DATA = ROOT.parent / "shared" / "data"
WORDS = ["the", "a", "cat", "dog", "bird", "sees", "follows", "likes", "small", "old", "red", "and", "then", "river"]


def prose(lines, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(2, 9))) + f" {index}." for index in range(lines)]


def tiny_fields(corpus):
    return {
        "data.train": [str(corpus)],
        "data.text_unit": "line",
        "data.seq_len": 16,
        "model.num_layers": 1,
        "model.width": 16,
        "model.num_heads": 2,
        "optim.lr": 0.01,
        "train.steps": 6,
        "train.batch_size": 8,
        "mesh.data": 1,
        "log.every": 1,
        "log.tensorboard": False,
        "log.progress": False,
    }


def typed(fields):
    return resolve(fields)[0]


def model_with_weights(fields, length=12, vocab=23):
    """A model whose weights are all random and large, so that none of them can be ignored unnoticed."""
    defaults = {"model.width": 16, "model.num_heads": 4, "model.num_layers": 2, "model.vocab_size": vocab}
    config = typed(defaults | fields).model
    module = Network(dataclasses.replace(config, max_positions=config.max_positions or length))
    shapes = nn.unbox(jax.eval_shape(module.init, jax.random.key(0), {"inputs": np.zeros((1, length), np.int32)}))
    rng = np.random.default_rng(0)
    return module, jax.tree.map(lambda x: rng.normal(x.ndim == 1, 0.3, x.shape).astype(np.float32), shapes)


def abstract_params(config):
    """The shapes of a model's weights, boxed with their logical axes."""
    plain = dataclasses.replace(config, attention_backend="auto")
    return jax.eval_shape(lambda key: random_params(plain, key), jax.random.key(0))


def loaded(fields=None, context=48, scale=0.3, **usage):
    """A model over bytes with large random weights."""
    fields = {"model.width": 16, "model.num_heads": 4, "model.num_layers": 2, "model.vocab_size": 257} | (fields or {})
    config = model_config(
        flatten(load_config(fields | {"model.max_positions": context})), usage.pop("head", "vocabulary")
    )
    rng, shapes = np.random.default_rng(0), nn.unbox(abstract_params(config))
    params = jax.tree.map(lambda x: jax.numpy.asarray(rng.normal(x.ndim == 1, scale, x.shape), np.float32), shapes)
    reads = config.family.has_source or config.family.has_prefix
    return LoadedModel(config, params, ByteTokenizer(), Usage(**{"ends_source": reads, "reads_source": reads} | usage))


def logits(module, variables, *inputs, **options):
    batch = dict(zip(("inputs", "segment_ids", "positions", "padding_mask"), inputs, strict=False)) | options
    return np.asarray(jax.jit(lambda v: module.apply(v, batch).logits())(variables))


def assert_decodes_as_it_reads(model, tokens, atol):
    """Two steps from the KV cache, after prompts of 8 and 3 tokens, give the logits of reading both rows whole."""
    config, variables, lengths, rows = model.config, {"params": model.params}, np.array([8, 3]), np.arange(2)

    def decode():
        prompts = {"inputs": tokens[:, :8], "padding_mask": np.arange(8) < lengths[:, None]}
        cache = prefill(config, variables, prompts, tokens.shape[1], True)[1]
        for at in (lengths, lengths + 1):
            found, cache = decode_step(config, variables, cache, tokens[rows, at], at, tokens.shape[1], True)
        return found

    np.testing.assert_allclose(jax.jit(decode)(), model.run({"inputs": tokens})[rows, lengths + 1], atol=atol)


def all_rows(packed):
    return gather([(packed, row) for row in range(packed.count)], packed.count, packed.size, packed.isolated)


def content(config, workers=None):
    """All that a run takes from its data."""
    corpus = prepare(config, workers)
    sides = [*corpus.train, corpus.held_out["eval"]]
    rows = [side.batch([(side, row) for row in range(side.count)], side.count, side.isolated) for side in sides]
    return corpus.hashes, corpus.counts, corpus.tokenizer_model, rows


def documents(packed, tokenizer):
    """The texts in a stream, decoded from its tokens."""
    (tokens,), (opens,) = packed.stream.read(np.array([[0, packed.stream.tokens]]), packed.stream.tokens)
    return [tokenizer.decode(part) for part in np.split(tokens, np.flatnonzero(opens)[1:])]


def sides(fields):
    corpus = prepare(typed(fields))
    train = [text for packed in corpus.train for text in documents(packed, corpus.tokenizer)]
    return train, documents(corpus.held_out["eval"], corpus.tokenizer)


def logged(workdir, name):
    return {row["step"]: row[name] for row in read_metrics(Path(workdir, "metrics.jsonl")) if name in row}


def saved(workdir, step):
    """A checkpoint's arrays by name, read with Orbax alone."""
    import orbax.checkpoint as ocp

    path = Path(workdir, "checkpoints", str(step)).resolve()
    with ocp.PyTreeCheckpointer() as reader:
        names = reader.metadata(path).item_metadata.tree
        return reader.restore(path, restore_args={name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names})


def assert_trees_close(actual, expected, atol=1e-5):
    actual, expected = by_path(actual), by_path(expected)
    assert actual.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(actual[path], expected[path], atol=atol, rtol=1e-4, err_msg=path)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def flip(file, at=0.5):
    """Changes one bit, that far into the file, and leaves its size and its modification time."""
    content, before = bytearray(file.read_bytes()), file.stat()
    content[int(at * len(content))] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "a flipped bit": flip,
    "cut short": lambda file: os.truncate(file, file.stat().st_size // 2),
    "missing": Path.unlink,
}


def config_file(fields, path="config.py"):
    Path(path).write_text(f"def get_config():\n    return {fields!r}\n")
    return str(path)


def command(*arguments):
    return [sys.executable, str(ROOT / "run.py"), *map(str, arguments)]


def run_json(*arguments, **options):
    done = subprocess.run(command(*arguments, "--json"), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
