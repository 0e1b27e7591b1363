"""Leaks in a model: a change to some tokens must leave the output at certain others as it was."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxformer.core.errors import UserError
from jaxformer.core.registry import is_builtin
from jaxformer.models.checks import TOLERANCE, noise, perturbed
from jaxformer.models.network import Network
from jaxformer.models.weights import Tree, count
from jaxformer.objectives.model import Features
from jaxformer.training.checks.probing import (
    CheckedFunction,
    Subject,
    Variant,
    dropout_of,
    intercepting,
    is_more_than_rounding,
    positions,
    row_count,
)
from jaxformer.training.static_config import Hyperparams, StaticConfig
from jaxformer.training.step import variables

SKETCH_SIZE = 16
FEWEST_PASSES, MOST_PASSES, LATER_PASSES = 8, 64, 2  # Over each sample, in search of a token that moves an earlier one.
CPU_FLOPS, ACCELERATOR_FLOPS = 1e11, 2e14  # What those passes may cost on each device: about a second.


class Leak(NamedTuple):
    fault: str
    remedy: str


FUTURE = Leak(
    "sees the future", "a missing causal mask, a shift the wrong way, or a mean, a norm or a top-k over the row"
)
DOCUMENTS = Leak(
    "lets packed documents see each other",
    "a mask, a shift or a state that ignores context.segment_ids. If that is meant, set data.mask_documents=False",
)
PADDING = Leak("reads its padding", "a mask, a mean or a shift that ignores context.padding_mask")
ROWS = Leak("mixes the rows of a batch", "a mean, a norm, a top-k or a reshape that spans the batch axis")
TARGETS = Leak("reads its targets", 'a use of context.features["targets"]')


class Probe(NamedTuple):
    leak: Leak
    changes: Features
    watched: np.ndarray  # [rows, length]: the places that must not move.


def check_model(subject: Subject, batch: Features) -> None:
    """`batch` is one that the objective gives the model."""
    for program in subject.modes(_states, subject.compiled.static, batch):
        comparison = _Comparison(subject, program, batch)
        strengths = itertools.cycle((1, -1) if subject.thorough else (0, 1))
        for probe, strength in zip(_probes(subject, batch), strengths, strict=False):
            comparison.check(probe, strength)


def check_scan(subject: Subject, batch: Features) -> None:
    """A scan traces one layer for all, which is wrong for code that counts its calls or reads its module's name."""
    program = CheckedFunction(_states, subject.compiled.static, training=False)
    scanned, unrolled = (
        subject.run(_with_model(_in_float32(program), scan_layers=scan), Variant(1), batch) for scan in (True, False)
    )
    # The median, since rounding may send a token to another expert.
    if np.median(abs(scanned - unrolled).max(-1)) > TOLERANCE * abs(unrolled).max():
        raise UserError(
            f"With your {_parts(program)}, model.scan_layers changes the model's output, since a scan runs one layer's"
            " Python code for all. Tell layers apart by context.layer_index, or set model.scan_layers=False."
        )


def _probes(subject: Subject, batch: Features) -> Iterator[Probe]:
    random, objective = subject.random, subject.task.config.objective.name
    rows = row_count(batch)
    ids = {
        name: x for name, x in batch.items() if name in ("inputs", "source") and x.ndim == 2 and x.dtype.kind in "iu"
    }
    tokens = ids.get("inputs", np.zeros((rows, 1), np.int32))
    segments = np.broadcast_to(batch.get("segment_ids", 1) * (batch.get("padding_mask", 1) != 0), tokens.shape)
    real, repeats = segments != 0, 4 if subject.thorough else 1

    def changed(where: np.ndarray, name: str = "inputs") -> Features:
        return {name: subject.other_tokens(ids[name], where)} if name in ids else {}

    def halves(size: int) -> Iterator[np.ndarray]:
        """Every other one first, since most leaks are between neighbours."""
        for half in [np.arange(size) % 2 == 0, *(random.random((repeats - 1, size)) < 0.5)]:
            yield from (half, ~half)

    if rows > 1 and not objective.couples_examples:
        for half in halves(rows):
            signals = {name: _swapped(batch[name], half) for name in batch if batch[name].ndim > 2}
            yield Probe(
                ROWS, changed(half[:, None]) | changed(half[:, None], "source") | signals, real & ~half[:, None]
            )
    if subject.compiled.static.model.is_autoregressive and "inputs" in ids:
        places, prefix = np.arange(tokens.shape[1]), np.asarray(batch.get("prefix", False), bool)
        for cuts in _cuts(subject, segments * ~prefix):
            yield Probe(FUTURE, changed((places >= cuts) & real & ~prefix), real & (places < cuts))
        if "pixels" in batch:
            yield Probe(FUTURE, {"pixels": _swapped(batch["pixels"], np.ones(rows, bool))}, (tokens < 0).cumsum(1) == 0)
    if segments.max() > 1 and "texts" not in batch:
        for half in halves(segments.max() + 1):
            yield Probe(DOCUMENTS, changed(real & half[segments]), real & ~half[segments])
    for _ in range(2):  # Once for each strength.
        if not real.all():
            yield Probe(PADDING, changed(~real), real)
        if not batch.get("source_padding_mask", np.True_).all():
            yield Probe(PADDING, changed(batch["source_padding_mask"] == 0, "source"), real)
        if "targets" in batch and is_builtin(type(objective)):  # The user's own objective has a check of its own.
            targets = batch["targets"]
            yield Probe(TARGETS, {"targets": random.permutation(targets.ravel()).reshape(targets.shape)}, real)


def _swapped(signal: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The signal, with the image or the clip's frames replaced by their negative in these rows."""
    if len(signal) != len(rows) or (signal.dtype != np.uint8 and signal.dtype.kind != "f"):
        return signal
    negative = 255 - signal if signal.dtype == np.uint8 else -signal
    return np.where(rows.reshape(-1, *[1] * (signal.ndim - 1)), negative, signal)


def _cuts(subject: Subject, segments: np.ndarray) -> Iterator[np.ndarray]:
    """For each pass and row, the first position to change. A leak by one token shows only where the cut is.

    So every position is taken if the budget allows. The likely borders of chunks come first, and then the rest.
    """
    (rows, length), mesh = segments.shape, subject.compiled.mesh
    places = subject.random.permutation(np.arange(1, length))
    passes = LATER_PASSES
    if subject.thorough:
        flops = mesh.size * (CPU_FLOPS if mesh.devices.flat[0].platform == "cpu" else ACCELERATOR_FLOPS)
        weights = count(subject.params) + count(subject.hyperparams["base_params"])
        passes = int(np.clip(flops / (2 * weights * segments.size), FEWEST_PASSES, MOST_PASSES))
        # The largest power of two that divides a position. Such a border takes turns with a random position.
        by_border = places[np.argsort(-(places & -places), kind="stable")]
        places = np.stack([by_border, places], axis=1).ravel()
    # A cut where a document starts would hide a leak within documents.
    inside = (segments != 0) & (segments == np.roll(segments, 1, axis=1))
    left = [place for place in dict.fromkeys(places.tolist()) if inside[:, place].any()]
    for number in range(passes):
        if not left and number >= LATER_PASSES:
            return
        cuts = subject.random.integers(1, max(length, 2), (rows, 1))
        for row in range(rows):
            if (place := next((place for place in left if inside[row, place]), None)) is not None:
                left.remove(place)
                cuts[row] = place
        yield cuts


class _Comparison:
    """Compares the model's output for a batch with its output after each probe's changes to it."""

    def __init__(self, subject: Subject, program: CheckedFunction, batch: Features) -> None:
        self.subject, self.program, self.batch = subject, program, batch
        self._unchanged = lru_cache(8)(lambda program, variant: subject.run(program, variant, batch))

    def check(self, probe: Probe, strength: int) -> None:
        program = self.program
        if not np.isfinite(self._unchanged(program, Variant(strength))).all():  # As after a log of a negative weight.
            strength = 0
        moved, leaks = self._moved(program, probe, strength)
        if moved.any() and not leaks and program.static.model.dtype != "float32":  # Its rounding hides small leaks.
            moved, leaks = self._moved(program := _in_float32(program), probe, strength)
        if leaks and probe.leak == DOCUMENTS:  # By design, a row's earlier documents may fill an expert.
            moved, leaks = self._moved(program := _with_model(program, capacity_factor=None), probe, strength)
        if leaks:
            raise UserError(self._described(program, probe, strength, moved))

    def _moved(self, program: CheckedFunction, probe: Probe, strength: int) -> tuple[np.ndarray, bool]:
        """How far each watched place has moved, and whether that is a leak."""

        def difference(dither: int) -> np.ndarray:
            variant = Variant(strength, dither)
            after = self.subject.run(program, variant, self.batch | probe.changes)
            return np.nan_to_num(after - self._unchanged(program, variant), posinf=0, neginf=0)

        first = difference(0)
        watched = probe.watched if first.shape[:2] == probe.watched.shape else probe.watched.any(1, keepdims=True)
        moved = abs(first).max(-1) * watched
        if not moved.any():
            return moved, False
        furthest = moved >= np.sort(moved[moved > 0])[-4:][0]
        return moved, is_more_than_rounding(first[furthest], lambda dither: difference(dither)[furthest])

    def _described(self, program: CheckedFunction, probe: Probe, strength: int, moved: np.ndarray) -> str:
        row, (name, changed) = int(moved.max(1).argmax()), next(iter(probe.changes.items()))
        change = "other rows" if probe.leak == ROWS else f"its {name}"
        watched = probe.watched[row]
        if name in ("inputs", "source") and probe.leak != ROWS:
            change += f" at {positions(differs := changed[row] != self.batch[name][row])}"
            watched = watched if name == "inputs" else ~differs
        where = f" at {positions(moved[row] > moved[row].max() / 1000)}" if moved.shape[1] > 1 else ""
        return (
            f"This model {probe.leak.fault}{' in training' if program.training else ''}, so its loss would mean"
            f" nothing. In row {row}, a change to {change} moves the output{where}. The leak starts in"
            f" {self._first_module(program, probe, strength, row, watched)}. Look in your {_parts(program)} for"
            f" {probe.leak.remedy}."
        )

    def _first_module(
        self, program: CheckedFunction, probe: Probe, strength: int, row: int, watched: np.ndarray
    ) -> str:
        """The module that makes the first activation to move."""
        program = _with_model(program._replace(function=_activations), scan_layers=False, remat="none")
        prompt = program.static.model.prompt_tokens

        @lru_cache(None)
        def differences(dither: int) -> dict[tuple[int, str], np.ndarray]:
            before, after = (
                self.subject.run(program, Variant(strength, dither), batch, np.int32(row))
                for batch in (self.batch, self.batch | probe.changes)
            )
            return jax.tree.map(np.subtract, after, before)

        def at_watched(key: tuple[int, str], dither: int) -> np.ndarray:
            difference = np.nan_to_num(differences(dither)[key])
            if len(difference) - len(watched) in (0, prompt):
                return difference[-len(watched) :][watched]
            return difference if probe.leak == ROWS else difference[:0]

        for key in differences(0):
            if is_more_than_rounding(at_watched(key, 0), partial(at_watched, key)):
                return key[1] or "the family's own code"
        return "the head"


def _with_model(program: CheckedFunction, **fields: Any) -> CheckedFunction:
    model = dataclasses.replace(program.static.model, **fields)
    return program._replace(static=dataclasses.replace(program.static, model=model))


def _in_float32(program: CheckedFunction) -> CheckedFunction:
    if program.static.model.dtype == "float32":
        return _with_model(program, matmul_precision="highest")
    return _with_model(program, dtype="float32", matmul_precision="highest", attention_backend="auto")


def _parts(program: CheckedFunction) -> str:
    return " and ".join(part.option_name for part in program.static.model.user_parts) or "model"


def _states(
    static: StaticConfig, training: bool, params: Tree, hyperparams: Hyperparams, variant: Variant, batch: Features
) -> Float[Array, "rows places sketch"]:
    weights = perturbed(variables(static, params, hyperparams), *variant)
    dropout = dropout_of(static, training, hyperparams, batch)
    output: Any = Network(static.model).apply({"params": weights}, batch, dropout=dropout)
    states = output.hidden.astype(jnp.float32)
    if static.model.head == "vocabulary":  # A head of the user's may make its readout from the states too.
        states = jnp.concatenate([states, output.readout.first(SKETCH_SIZE)(output.hidden)], axis=-1)
    return _sketch(states if states.ndim > 2 else states[:, None])


def _activations(static: StaticConfig, training: bool, *arguments: Any) -> dict[tuple[int, str], Array]:
    """One row of all that goes into or comes out of a module, in order, by the path of the module that made it."""
    *arguments, row = arguments  # type: ignore[assignment]
    rows = row_count(arguments[-1])
    found: dict[tuple[int, str], Array] = {}
    callers = [""]

    def record(values: Any) -> None:
        for x in jax.tree.leaves(values):
            if isinstance(x, jax.Array) and x.ndim > 2 and len(x) == rows and jnp.issubdtype(x.dtype, jnp.floating):
                found[len(found), callers[-1]] = _sketch(x[row][None])[0]

    def watch(module: nn.Module, inputs: tuple[Any, ...], call: Any) -> Any:
        record(inputs if module.path else ())
        callers.append("/".join(module.path))
        record(output := call())
        callers.pop()
        return output

    with intercepting(watch):
        _states(static, training, *arguments)
    return found


def _sketch(x: Float[Array, "rows places *features"]) -> Float[Array, "rows places sketch"]:
    """A few random projections, which move if any feature does, and are small enough for a host to compare."""
    x = x.reshape(*x.shape[:2], -1).astype(jnp.float32)
    return jnp.matmul(x, noise((x.shape[-1], SKETCH_SIZE), 0), precision="highest")
