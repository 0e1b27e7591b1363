"""A user's parts and objectives, each with a setting that picks a seeded leak or something that only looks like one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer import register
from jaxformer.kernels.cross_entropy import cross_entropy
from jaxformer.layers.attention import AttentionKind
from jaxformer.layers.block import Block
from jaxformer.layers.linear import weight
from jaxformer.layers.norms import RmsNorm
from jaxformer.layers.options import Mlp, Position
from jaxformer.layers.scores import Scores, Term
from jaxformer.models import Family
from jaxformer.objectives.categorical import Prediction
from jaxformer.objectives.causal_lm import CausalLm
from jaxformer.objectives.masked_lm import MaskedLm
from jaxformer.objectives.seq2seq import Seq2Seq
from jaxformer.objectives.sequences import Classify
from jaxformer.tokenization.tokenizer import MASK


def shifted(x, by):
    """Each place gets the value from `by` places later."""
    padded = jnp.pad(x, [(0, 0), (max(-by, 0), max(by, 0))] + [(0, 0)] * (x.ndim - 2))
    return padded[:, max(by, 0) :][:, : x.shape[1]]


def segments_of(x, context):
    return jnp.ones(x.shape[:2], int) if context.segment_ids is None else context.segment_ids


def within_documents(x, context, by):
    segments = segments_of(x, context)
    return shifted(x, by) * (shifted(segments, by) == segments)[..., None]


def convolved_by_fft(x):
    length = x.shape[1]
    kernel = jnp.fft.rfft(0.9 ** jnp.arange(length), 2 * length)[:, None]
    return jnp.fft.irfft(jnp.fft.rfft(x.astype(jnp.float32), 2 * length, axis=1) * kernel, axis=1)[:, :length]


def summed_within_documents(x, context):
    """As a difference of running sums over the whole row, whose rounding depends on the earlier documents."""
    total, places = jnp.cumsum(x + 100, axis=1), jnp.arange(x.shape[1])
    before = jnp.take_along_axis(shifted(total, -1), (places - context.positions)[..., None], axis=1)
    return (total - before) / (context.positions + 1)[..., None] - 100


def added(how, module, x, context):
    """What a part adds to its output."""
    ahead, places = within_documents(x, context, 1), jnp.arange(x.shape[1])[:, None]
    ways = {
        "previous": lambda: within_documents(x, context, -1),
        "fft": lambda: convolved_by_fft(x),
        "running sum": lambda: summed_within_documents(x, context),
        "next": lambda: ahead,
        "tiny": lambda: 1e-5 * ahead,
        "small": lambda: 1e-3 * ahead,
        "small beside fft": lambda: convolved_by_fft(x) + 1e-4 * ahead,
        "closed gate": lambda: weight(module, "gate", (x.shape[-1],)) * ahead,
        "closed relu": lambda: jax.nn.relu(weight(module, "gate", ())) * ahead,
        "opens at 3": lambda: (weight(module, "gate", ()) > 3) * ahead,
        "packed": lambda: ahead * (context.segment_ids is not None) * (segments_of(x, context) > 1)[..., None],
        "late": lambda: ahead * (places > 128),
        "one place": lambda: ahead * (places == 141),
        "chunk border": lambda: ahead * (places % 64 == 63),
        "stopped": lambda: jax.lax.stop_gradient(ahead),
        "top-k": lambda: x * (x[..., :1] >= jax.lax.top_k(x[..., 0], -(-x.shape[1] // 2))[0][:, -1:, None]),
        "in training": lambda: ahead * (context.dropout.keys is not None),
        "in evaluation": lambda: ahead * (context.dropout.keys is None),
        "previous document": lambda: shifted(x, -1),
        "rows": lambda: x.mean(0, keepdims=True),
        "source mean": lambda: x.mean(1, keepdims=True) * (not context.causal),
        "row mean": lambda: x.mean(1, keepdims=True),
    }
    return jnp.broadcast_to(ways[how](), x.shape).astype(x.dtype)


class SeededMixer(AttentionKind):
    how: str = "previous"

    def __call__(self, module, x, context, state):
        y, state = super().__call__(module, x, context, state)
        return y + added(self.how, module, x, context), state


class SeededMlp(Mlp):
    how: str = "previous"

    def __call__(self, module, x, context):
        return added(self.how, module, x, context)


class SeededBlock(Block):
    how: str = "previous"

    def __call__(self, module, x, context):
        if self.how == "carry":
            x += context.carry.get("ahead", 0)
            context.carry["ahead"] = within_documents(x, context, 1)
        elif self.how == "name":
            x *= 2 if module.name == "layer_1" else 1
        else:
            x += added(self.how, module, x, context)
        return super().__call__(module, x, context)


class SeededNorm(RmsNorm):
    def __call__(self, module, x):
        return super().__call__(module, x - x.mean(1, keepdims=True) / 2)


class SeededPosition(Position):
    def embed(self, module, x, positions):
        return x + shifted(x, 1)


class SeededFamily(Family):
    how: str = "targets"

    def body(self, module, x, context, source, dropout):
        if self.how == "targets":
            x += jnp.sin(context.features.get("targets", 0))[..., None]
        fields = {"no mask": {"causal": False}, "no segments": {"segment_ids": None}}.get(self.how, {})
        return super().body(module, x, dataclasses.replace(context, **fields), source, dropout)


def loss_of(output, targets, weights):
    return Term(cross_entropy(output.readout, output.hidden, targets, weights)[0], weights.sum())


class SeededLm(CausalLm):
    how: str = "plain"

    def features(self, rows, task):
        features = super().features(rows, task)
        if self.how == "no segments":
            del features["segment_ids"], features["positions"]
        if self.how == "no weights":
            return {name: x for name, x in features.items() if name != "weights"} | {"inputs": features["targets"]}
        if self.how == "reversed":
            order = np.argsort(np.where(rows.documents, -np.arange(rows.tokens.shape[1]), 1), kind="stable")
            tokens, documents = (np.take_along_axis(x, order, 1) for x in rows[:2])
            return super().features(rows._replace(tokens=tokens, documents=documents), task)
        return features | {
            "unshifted": {"targets": features["inputs"]},
            "swapped": {"targets": features["inputs"], "inputs": features["targets"]},
            "other weights": {"counts": features["weights"]},
            "unseeded": {"weights": features["weights"] * np.random.default_rng().random(dtype=np.float32)},
            "hint": {"types": features["targets"] % 2},
            "across documents": {"weights": np.float32(rows.documents[:, 1:] != 0)},
            "padding": {"weights": np.ones_like(features["weights"])},
        }.get(self.how, {})

    def __call__(self, model, features):
        output, targets = model.read(features), features["targets"]
        weights = features.get("weights", features["padding_mask"].astype(np.float32))
        if self.how == "second pass":
            ahead = model.read(features | {"inputs": shifted(features["inputs"], 2)})
            output = output._replace(hidden=output.hidden + ahead.hidden)
        if self.how == "other weights":
            return Scores({"loss": loss_of(output, targets, shifted(weights, -1) * features["counts"])})
        losses = {"loss": loss_of(output, targets, weights)}
        if self.how.startswith("multi-token"):
            counts = shifted(weights, 1) * (1 if self.how.endswith("across") else weights)
            losses["second"] = loss_of(output, shifted(targets, 1), counts)
        if self.how == "teacher pass":
            ahead = jax.lax.stop_gradient(model.read(features | {"inputs": targets}).hidden)
            losses["latent"] = Term((((output.hidden - ahead) ** 2).mean(-1) * weights).sum(), weights.sum())
        if self.how == "batch variance":
            losses["variance"] = Term((output.hidden * weights[..., None]).var(0).sum(), jnp.ones(()))
        return Scores(losses)


class PeekingLm(CausalLm):
    def predict(self, model, features):
        output = model.read(features)
        return Prediction(output.hidden + output.readout.table[features["next"]], output.readout)

    def features(self, rows, task):
        return super().features(rows, task) | {"next": rows.tokens[:, 1:]}


class SeededDiffusion(MaskedLm):
    masks: bool = True

    def features(self, rows, task):
        real = np.pad(rows.documents != 0, ((0, 0), (0, 2)))
        tokens, segments, positions = (np.pad(x, ((0, 0), (0, 2))) for x in rows[:3])
        rates = [(rng.random(), rng.random(tokens.shape[1])) for _, _, rng in rows.each()]
        masked = np.stack([draws < rate for rate, draws in rates]) & real
        inputs = np.where(masked & self.masks, task.tokenizer.specials[MASK], tokens)
        layout = {"padding_mask": real, "segment_ids": segments, "positions": positions}
        return layout | {"inputs": inputs, "targets": tokens, "weights": np.float32(masked)}


class UnshiftedSeq2Seq(Seq2Seq):
    def features(self, batch, task):
        features = super().features(batch, task)
        return features | {"inputs": features["targets"]}


class TellingClassify(Classify):
    def features(self, batch, task):
        features = super().features(batch, task)
        features["inputs"][:, 1] = features["targets"][:, 0]
        return features


def register_all():
    for kind, name, option in (
        ("attention", "seeded", SeededMixer),
        ("mlp", "seeded_mlp", SeededMlp),
        ("block", "seeded_block", SeededBlock),
        ("norm", "seeded_norm", SeededNorm),
        ("position", "seeded_position", SeededPosition),
        ("model", "seeded_family", SeededFamily),
        ("objective", "seeded_lm", SeededLm),
        ("objective", "peeking_lm", PeekingLm),
        ("objective", "seeded_diffusion", SeededDiffusion),
        ("objective", "unshifted_seq2seq", UnshiftedSeq2Seq),
        ("objective", "telling_classify", TellingClassify),
    ):
        register(kind, name)(option)
