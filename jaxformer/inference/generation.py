"""Writing after many prompts. What a prompt gets depends on the seed and on itself, and not on the others."""

import dataclasses
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.data import media
from jaxformer.inference import loop
from jaxformer.inference.batches import batches, bucket, numbers
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.constraints import follower_of
from jaxformer.inference.decode import can_cache, variables_of, with_precast
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.outputs import Output
from jaxformer.inference.prompts import continues
from jaxformer.inference.scoring import rows_of
from jaxformer.inference.search import Given
from jaxformer.models.family import Lengths
from jaxformer.objectives.model import Features
from jaxformer.objectives.pieces import present
from jaxformer.parallel.spanning import whole
from jaxformer.tokenization.tokenizer import IMAGE, Ids, Tokenizer

USUAL_NEW_TOKENS = 64
SHORTEST_PROMPT, SMALLEST_CACHE = 16, 32

Stream = Callable[[int, str], None]  # Takes an output's index, and text that has been added to it.


class Signals(NamedTuple):
    """The image or the audio that goes with each prompt."""

    name: str  # Of the model's argument.
    identities: Sequence[str]
    array: Callable[[int], np.ndarray]  # By the prompt's index.
    script: np.ndarray | None = None  # See `Given`.

    def features(self, chosen: list[int], rows: int) -> Features:
        arrays = media.each(self.array, chosen)
        batch = np.zeros((rows, *max(each.shape for each in arrays)), arrays[0].dtype)
        for row, array in zip(batch, arrays, strict=False):
            row[: len(array)] = array
        return {self.name: batch}


def write(
    model: LoadedModel,
    prompts: Sequence[Ids],
    settings: DecodeConfig,
    seed: int = 0,
    batch_size: int = 16,
    stream: Stream | None = None,
    replies: bool = False,
    signals: Signals | None = None,
) -> list[dict[str, Any]]:
    """An output for each prompt. Copies of a prompt get different samples. `replies` start a text of their own."""
    if stream and settings.beams > 1:
        raise UserError("Beam search knows its output only at the end, so it cannot stream.")
    if (hears := model.config.family.modality == "audio") != bool(signals and signals.name == "frames"):
        raise UserError(f"{model.name} writes down speech. Give it a clip, with --audio or the task transcribe.")
    if not hears and (settings.language or settings.translate):
        raise UserError(f"decode.language and decode.translate are for speech, and {model.name} hears none.")
    script = signals.script if signals else None
    opening = 0 if script is None else len(script) - 2
    tokenizer, wanted = model.text, settings.max_new_tokens or USUAL_NEW_TOKENS
    ends = frozenset((*present(tokenizer.eos), *model.usage.stop_tokens))
    follower = follower_of(settings, tokenizer, model.config.vocab_size or 0, ends)
    show = tokenizer.show_after if follower or (continues(model) and not replies) else tokenizer.show
    outputs = []
    for index, ids in enumerate(prompts):
        budget = min(wanted, _room(model, ids, f"Prompt {index + 1}" if prompts[1:] else "The prompt") - opening)
        spent, own = "length" if budget == wanted else "context", partial(stream, index) if stream else None
        outputs.append(Output(show, ends, settings.stop, budget, spent, follower and follower.copy(), own))
    keys = _keys(prompts, signals.identities if signals else [""] * len(prompts), seed)
    for chosen, rows in batches(model, list(map(len, prompts)), batch_size):
        own_outputs, beside = [outputs[index] for index in chosen], signals.features(chosen, rows) if signals else {}
        given = _given(model, settings, own_outputs, keys[chosen], rows)
        given = given._replace(script=script, budgets=given.budgets + opening * (given.budgets > 0))  # type: ignore[arg-type]
        _run(model, settings, [prompts[index] for index in chosen], own_outputs, given, beside)
    return [output.result() for output in outputs]


def _room(model: LoadedModel, prompt: Ids, name: str) -> int:
    context, apart = model.context, model.config.family.has_source
    if len(prompt) > context - (not apart):
        raise UserError(
            f"{name} has {len(prompt):,} tokens, which leaves no room in the {context:,} of {model.name}'s context."
            " Shorten it. Without a table of positions, --config.model.max_positions lets a model try a longer one."
        )
    return context if apart else context - max(len(prompt), 1)


def _keys(prompts: Sequence[Ids], signals: Sequence[str], seed: int) -> np.ndarray:
    copies, keys = Counter[bytes](), []
    for ids, signal in zip(prompts, signals, strict=True):
        content = np.asarray(ids, "<i4").tobytes() + signal.encode()
        keys.append(hashlib.blake2b(b"%d %d " % (seed, copies[content]) + content, digest_size=8).digest())
        copies[content] += 1
    return np.frombuffer(b"".join(keys), "<u4").reshape(-1, 2)


def _given(model: LoadedModel, settings: DecodeConfig, outputs: list[Output], keys: np.ndarray, rows: int) -> Given:
    ends = np.zeros(model.config.vocab_size or 0, bool)
    ends[[id_ for id_ in outputs[0].ends if id_ < len(ends)]] = True
    if settings.beams > 1 and settings.stop:  # A beam that has stopped must not be judged by what would follow.
        ends[_holding(model.text, settings.stop)] = True
    traced = {"length_penalty": settings.length_penalty}
    traced |= {"repetition_penalty": settings.repetition_penalty} if settings.repetition_penalty != 1 else {}
    if temperature := settings.sampling_temperature:
        traced |= {"temperature": temperature} | {k: v for k in ("top_k", "top_p") if (v := getattr(settings, k))}
    budgets = np.pad(np.array([output.budget for output in outputs], np.int32), (0, rows - len(outputs)))
    keys = np.pad(keys, ((0, rows - len(outputs)), (0, 0)))
    return Given(budgets, ends, keys, **{name: np.float32(value) for name, value in traced.items()})  # type: ignore[arg-type]


@lru_cache(4)
def _holding(tokenizer: Tokenizer, stops: tuple[str, ...]) -> list[int]:
    pieces = tokenizer.pieces(range(tokenizer.vocab_size))
    return [id_ for id_, piece in enumerate(pieces) if any(stop in piece for stop in stops)]


def _run(
    model: LoadedModel,
    settings: DecodeConfig,
    prompts: list[Ids],
    outputs: list[Output],
    given: Given,
    beside: Features,
) -> None:
    family: Any = model.config.family
    meter, most, apart, rows = model.meter, model.context, family.has_source, len(given.keys)
    # The prompts of images with one number of tiles are of much the same length, and may be long.
    length = min(bucket(max(*map(len, prompts), SHORTEST_PROMPT), steps=8 if beside else 1), most)
    needed = max(
        (1 if apart else len(ids) or 1) + output.budget - 1 for ids, output in zip(prompts, outputs, strict=True)
    )
    max_cache_len = min(bucket(max(needed + given.opening, SMALLEST_CACHE), steps=2), most)
    lengths = Lengths(1, length) if apart else Lengths(length, predicted=1)
    features = rows_of(model, [(ids, [0]) for ids in prompts], rows, lengths) | beside
    layout, variables = (loop.DecodeShape(settings.beams, max_cache_len, can_cache(model.config)),), variables_of(model)
    # The host looks at each token only if it has a reason to.
    watched = settings.beams == 1 and bool(settings.stop or outputs[0].follower or outputs[0].stream)

    def allowed() -> np.ndarray | None:
        if not outputs[0].follower:
            return None
        masks = np.ones((rows, len(given.ends)), bool)
        for mask, output in zip(masks, outputs, strict=False):
            if output.follower and not output.stop_reason:
                mask[:] = output.follower.allowed()
        return masks

    def look() -> None:
        tokens, sizes, scores = map(whole, (state.progress.output, state.progress.lengths, state.progress.scores))
        for output, own, size, score in zip(outputs, tokens, sizes, scores[:, 0].tolist(), strict=False):
            output.opening = None if given.script is None else own[: given.opening].tolist()
            output.update(own[given.opening : size].tolist(), numbers(model, score if size else math.nan))

    started = meter.clock()
    state = model.call(loop.begin, layout, variables, features, given, allowed())
    meter.waits.append(meter.clock() - started)
    variables = with_precast(model, variables, state.cache, max_cache_len, layout[0].cached)
    for until in range(2, max_cache_len + 2) if watched else [max_cache_len]:
        if watched:
            look()
        halted = np.array([bool(output.stop_reason) for output in outputs] + [True] * (rows - len(outputs)))
        if halted.all() or max(given.budgets) == 1:
            break
        state = model.call(loop.advance, layout, state, variables, given, allowed(), halted, np.int32(until), donate=0)
    look()
    for ids, output in zip(prompts, outputs, strict=True):
        new = len(output.tokens)
        meter.new_tokens += new
        row = Lengths(new, len(ids)) if apart else Lengths(max(len(ids), 1) + new - 1, predicted=new)
        if "pixels" in beside:
            row = row._replace(images=list(ids).count(IMAGE) // family.tile_tokens)
        meter.rows[family.lengths(new + given.opening) if "frames" in beside else row] += 1
    meter.writing += meter.clock() - started


def with_defaults(settings: DecodeConfig, max_new_tokens: int, stop: Sequence[str] = ()) -> DecodeConfig:
    """Where the user has set none."""
    return dataclasses.replace(
        settings, max_new_tokens=settings.max_new_tokens or max_new_tokens, stop=settings.stop or tuple(stop)
    )
