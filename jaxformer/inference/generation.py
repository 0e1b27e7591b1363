"""Generation from tokenised prompts. An output depends on the seed and on its prompt, and not on the other prompts."""

import dataclasses
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.settings import split_traced
from jaxformer.data import media
from jaxformer.data.examples import padded
from jaxformer.inference import loop
from jaxformer.inference.batches import batches, refuse_nans
from jaxformer.inference.checks import padded_length, verified
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.constraints import constraint_of
from jaxformer.inference.decode import variables_of, with_precast
from jaxformer.inference.drafting import check_speculation, draft_for, require_room, speculate, with_rollback
from jaxformer.inference.meter import Meter
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.outputs import Output
from jaxformer.inference.prompts import continues, require_autoregressive
from jaxformer.inference.scoring import rows_of
from jaxformer.inference.search import INVALID, SearchParams
from jaxformer.models.family import Lengths
from jaxformer.objectives.model import Features
from jaxformer.objectives.pieces import present
from jaxformer.parallel.spanning import whole
from jaxformer.tokenization.tokenizer import IMAGE, Ids, Tokenizer

USUAL_NEW_TOKENS = 64
SHORTEST_PROMPT, SMALLEST_CACHE = 16, 32

TextCallback = Callable[[int, str], None]  # Takes an output's index, and text that has been added to it.


class PromptMedia(NamedTuple):
    """The image or the audio that goes with each prompt."""

    name: str  # Of the model's feature: "pixels" or "frames".
    identities: Sequence[str]  # They seed the samples, as a prompt's tokens do.
    array: Callable[[int], np.ndarray]  # By the prompt's index.
    step_masks: np.ndarray | None = None  # See `SearchParams`.

    def features(self, chosen: list[int], rows: int) -> Features:
        arrays = media.each(self.array, chosen)
        batch = np.zeros((rows, *max(each.shape for each in arrays)), arrays[0].dtype)
        for row, array in zip(batch, arrays, strict=False):
            row[: len(array)] = array
        return {self.name: batch}


def generate_from_ids(
    model: LoadedModel,
    prompts: Sequence[Ids],
    settings: DecodeConfig,
    seed: int = 0,
    batch_size: int = 16,
    stream: TextCallback | None = None,
    replies: bool = False,
    prompt_media: PromptMedia | None = None,
    group_size: int = 1,
    log_probs: bool = False,
) -> list[dict[str, Any]]:
    """An output for each prompt. Copies of a prompt get different samples. `replies` do not continue their prompts.

    With a `group_size`, each prompt is read once and has so many outputs in a row: those that as many copies would get.
    With `log_probs`, an output has each token's under the distribution that it was drawn from.
    """
    settings = settings_for(model, settings)
    if stream and settings.beams > 1:
        raise UserError("Beam search knows its output only at the end, so it cannot stream. Set beams to 1.")
    if (is_speech := model.config.family.modality == "audio") != bool(prompt_media and prompt_media.name == "frames"):
        raise UserError(f"{model.name} transcribes speech. Give it a clip, with --audio or the task transcribe.")
    if not is_speech and (settings.language or settings.translate):
        raise UserError(f"decode.language and decode.translate are for speech, and {model.name} takes none.")
    tokenizer, vocab_size = model.text, model.config.vocab_size or 0
    ends = frozenset((*present(tokenizer.eos), *model.usage.stop_tokens))
    shared = _search_params(model, settings, ends)._replace(step_masks=prompt_media and prompt_media.step_masks)
    if (first := model.config.first_token) is not None:
        masks = np.ones((3, vocab_size), bool)
        masks[0] = np.arange(vocab_size) == first
        shared = shared._replace(step_masks=masks, counted_prefix=np.int32(1))
    shared = shared._replace(keeps_log_probs=np.True_) if log_probs else shared
    constraint = constraint_of(settings, tokenizer, vocab_size, ends)
    show = tokenizer.show_after if constraint or (continues(model) and not replies) else tokenizer.show
    if model.config.family.has_source and not prompt_media:
        show = partial(_without_opening, show, tokenizer.template(False).before)
    most, outputs = settings.max_new_tokens or USUAL_NEW_TOKENS, list[Output]()
    origins = np.arange(len(prompts)).repeat(group_size).tolist()  # Each output's prompt.
    for index, origin in enumerate(origins):
        name = f"Prompt {origin + 1}" if prompts[1:] else "The prompt"
        room = _room(model, prompts[origin], name) - shared.forced_tokens
        limit, sink = "length" if most <= room else "context", partial(stream, index) if stream else None
        its_constraint, forces_end = constraint and constraint.copy(), shared.forced_end is not None
        outputs.append(Output(show, ends, settings.stop, min(most, room), limit, its_constraint, sink, forces_end))
    identities = [prompt_media.identities[origin] if prompt_media else "" for origin in origins]
    keys = _keys([prompts[origin] for origin in origins], identities, seed)
    draft, of_draft = draft_for(model, settings), Meter()
    for groups, rows in batches(model, list(map(len, prompts)), batch_size):
        chosen = [origin * group_size + place for origin in groups for place in range(group_size)]
        batch = [(prompts[origins[index]], outputs[index]) for index in chosen]
        spare = 0, rows * group_size - len(chosen)
        budgets = np.array([output.budget and output.budget + shared.forced_tokens for _, output in batch], np.int32)
        params = shared._replace(budgets=np.pad(budgets, spare), keys=np.pad(keys[chosen], (spare, (0, 0))))  # type: ignore[arg-type]
        features = prompt_media.features(groups, rows) if prompt_media else {}
        started = model.meter.clock()
        if settings.sampler.replaces_loop:
            _fill(model, settings, batch, params)
        else:
            ran = _decode(model, draft, settings, batch, params, features, group_size)
            model.meter.rows.update(ran)
            of_draft.rows.update(ran)
        model.meter.generating += model.meter.clock() - started
    if draft:
        model.meter.include(of_draft, draft.config, draft.params)
    model.meter.new_tokens += sum(len(output.tokens) for output in outputs)
    return [output.result() for output in outputs]


def _without_opening(show: Callable[[Ids], str], opening: Sequence[int], ids: Ids) -> str:
    """A BART that transformers has trained writes <s> first by itself, if that is not forced."""
    return show(list(itertools.dropwhile(opening.__contains__, ids)))


def settings_for(model: LoadedModel, settings: DecodeConfig, what: str = "Generating") -> DecodeConfig:
    """The settings with the sampler that this model will use. Raises UserError if the two do not suit each other."""
    settings, family = settings.resolved(model.usage.sampler), model.config.family
    if not settings.sampler.replaces_loop:
        require_autoregressive(model, what)
    elif model.config.head != "vocabulary" or family.has_source or family.modality:
        raise UserError(
            f"decode.sampler={settings.sampler.option_name} fills in rows of text, so it needs a lone encoder or"
            f" decoder with a vocabulary head. {model.name} has model.family={family.option_name} and a"
            f" {model.config.head} head."
        )
    check_speculation(model, settings)
    return settings


def with_defaults(settings: DecodeConfig, max_new_tokens: int, stop: Sequence[str] = ()) -> DecodeConfig:
    """The settings with a task's limit and stop texts, where the user has set none."""
    return dataclasses.replace(
        settings, max_new_tokens=settings.max_new_tokens or max_new_tokens, stop=settings.stop or tuple(stop)
    )


def _room(model: LoadedModel, prompt: Ids, name: str) -> int:
    """How many new tokens fit in the context."""
    context, has_source = model.context, model.config.family.has_source
    if len(prompt) > context - (not has_source):
        raise UserError(
            f"{name} has {len(prompt):,} tokens, which leaves no room in the {context:,} of {model.name}'s context."
            " Shorten it. Without a table of positions, --config.model.max_positions lets a model try a longer one."
        )
    return context if has_source else context - max(len(prompt), 1)


def _keys(prompts: Sequence[Ids], identities: Sequence[str], seed: int) -> np.ndarray:
    """A random key for each prompt, from its content and from how many copies of it came before."""
    copies, keys = Counter[bytes](), []
    for ids, identity in zip(prompts, identities, strict=True):
        content = np.asarray(ids, "<i4").tobytes() + identity.encode()
        keys.append(hashlib.blake2b(b"%d %d " % (seed, copies[content]) + content, digest_size=8).digest())
        copies[content] += 1
    return np.frombuffer(b"".join(keys), "<u4").reshape(-1, 2)


def _search_params(model: LoadedModel, settings: DecodeConfig, end_tokens: frozenset[int]) -> SearchParams:
    """What all batches share. Each adds its budgets and its keys."""
    sampler, ends = settings.sampler, np.isin(np.arange(model.config.vocab_size or 0), list(end_tokens))
    if settings.beams > 1 and settings.stop:  # A beam that has stopped must not be judged by what would follow.
        ends[_holding(model.text, settings.stop)] = True
    values: dict[str, Any] = {"length_penalty": settings.length_penalty}
    values |= {name: x for name in ("early_stopping", "min_new_tokens") if (x := getattr(settings, name))}
    if settings.force_end and end_tokens:
        values["forced_end"] = min(present(model.text.eos) or end_tokens)
    if settings.repetition_penalty != 1:
        values["repetition_penalty"] = settings.repetition_penalty
    if sampler.stochastic:
        values |= {"temperature": settings.temperature, "top_k": settings.top_k, "top_p": settings.top_p}
        if settings.temperature is None and not sampler.replaces_loop:
            values["temperature"] = 1.0
    traced = jax.tree.map(lambda x: np.float32(x) if isinstance(x, float) else np.int32(x), split_traced(sampler)[1])
    values = jax.tree.map(np.float32, values)
    if settings.no_repeat_ngram_size:
        values["ngram_offsets"] = np.arange(settings.no_repeat_ngram_size, dtype=np.int32)
    return SearchParams(None, ends, None, **values, sampler_settings=traced)  # type: ignore[arg-type]


@lru_cache(4)
def _holding(tokenizer: Tokenizer, stops: tuple[str, ...]) -> list[int]:
    """The tokens that hold a whole stop text."""
    pieces = tokenizer.pieces(range(tokenizer.vocab_size))
    return [id_ for id_, piece in enumerate(pieces) if any(stop in piece for stop in stops)]


def _decode(
    model: LoadedModel,
    draft: LoadedModel | None,
    settings: DecodeConfig,
    batch: list[tuple[Ids, Output]],
    params: SearchParams,
    extra: Features,
    group_size: int,
) -> Counter[Lengths]:
    """Generates one batch's outputs: a prefill, and then decode steps over the KV cache.

    It returns the rows that the model ran, as a meter counts them. A `draft` model has run the same.
    """
    family: Any = model.config.family
    most = model.context
    (prompts, outputs), rows, forced = zip(*batch, strict=True), len(params.keys), params.forced_tokens
    needed = forced + max((1 if family.has_source else len(ids) or 1) + output.budget - 1 for ids, output in batch)
    max_cache_len = min(padded_length(model, max(needed, SMALLEST_CACHE), most, steps=2), most)
    drafted = min(settings.tokens_to_draft, most - 1)
    model = with_rollback(model, max_cache_len) if drafted else verified(model, "kv_cache", max_cache_len)
    sampler, cached = split_traced(settings.sampler)[0], model.config.allows("kv_cache")
    shape = loop.DecodeShape(sampler, settings.beams, max_cache_len, cached, group_size, drafted)
    # The loop stays on the device, unless the host must see each token.
    stepwise = settings.beams == 1 and bool(settings.stop or outputs[0].constraint or outputs[0].stream)

    def features_for(reader: LoadedModel) -> Features:
        # The prompts of images with one number of tiles are of much the same length, and may be long.
        longest, room = max(*map(len, prompts), SHORTEST_PROMPT), reader.context
        length = min(padded_length(reader, longest, room, steps=8 if extra else 1), room)
        lengths = Lengths(1, length) if family.has_source else Lengths(length, predicted=1)
        return rows_of(reader, [(ids, [0]) for ids in prompts[::group_size]], rows // group_size, lengths) | extra

    def allowed() -> np.ndarray | None:
        if not outputs[0].constraint:
            return None
        masks = np.ones((rows, len(params.ends)), bool)
        for mask, output in zip(masks, outputs, strict=False):
            if not output.stop_reason:
                mask[:] = output.constraint.allowed()
        return masks

    def update_outputs(*arrays: Any) -> None:
        for output, row, size, scores in zip(outputs, *map(whole, arrays), strict=False):
            refuse_nans(model, scores[0] if size else math.nan)
            output.forced = None if params.step_masks is None else row[:forced].tolist()
            output.update(_valid(model, settings, row[forced:size]), scores[0].item())

    if draft:
        require_room(draft, max(needed, *map(len, prompts)))
    drafter = (with_rollback(draft, max_cache_len), features_for(draft)) if draft else settings.lookup_ngram
    features, started, variables = features_for(model), model.meter.clock(), variables_of(model)
    state: Any = model.call(loop.begin, (shape,), variables, features, params, allowed())
    model.meter.waits.append(model.meter.clock() - started)
    variables = with_precast(
        model, variables, state.cache, len(state.prompt_lengths), max_cache_len, cached, 1 + drafted
    )
    if drafted:
        state = speculate(model, drafter, shape, state, variables, params, batch, update_outputs, stepwise)
    else:
        for until in range(2, max_cache_len + 2) if stepwise else [max_cache_len]:
            if stepwise:
                update_outputs(state.search.output, state.search.lengths, state.search.scores)
            halted = np.array([bool(output.stop_reason) for output in outputs] + [True] * (rows - len(outputs)))
            if halted.all() or max(params.budgets) == 1:
                break
            state = model.call(
                loop.advance, (shape,), state, variables, params, allowed(), halted, np.int32(until), donate=0
            )
    update_outputs(state.search.output, state.search.lengths, state.search.scores)
    if state.search.log_probs is not None:
        for output, row in zip(outputs, whole(state.search.log_probs), strict=False):
            output.log_probs = row[forced : forced + len(output.tokens)].tolist()
    rounds, ran = whole(state.counts.rounds).tolist() if drafted else [0] * rows, Counter[Lengths]()
    for (ids, output), count in zip(batch, rounds, strict=False):
        row_with = partial(_row_of, family, ids, forced, extra)
        new = len(output.tokens)
        ran[row_with(new)] += 1
        # Each token that a round read in vain is taken to cost as much as the row's last.
        if in_vain := count and count * (drafted + 1) - (forced + new - 1):
            ran[row_with(new)] += in_vain
            ran[row_with(new - 1)] -= in_vain
    return ran


def _row_of(family: Any, prompt: Ids, forced: int, extra: Features, new: int) -> Lengths:
    """What a model reads and predicts to write so many tokens, one at a time."""
    if "frames" in extra:
        return family.lengths(new + forced)
    if family.has_source:
        return Lengths(new + forced, len(prompt))
    images = list(prompt).count(IMAGE) // family.tile_tokens if "pixels" in extra else 0
    return Lengths(max(len(prompt), 1) + new - 1, predicted=new, images=images)


def _fill(model: LoadedModel, settings: DecodeConfig, batch: list[tuple[Ids, Output]], params: SearchParams) -> None:
    """Generates one batch's outputs with the sampler's own loop. Each is then cut after its first end token."""
    prompts = [ids for ids, _ in batch] + [()] * (len(params.keys) - len(batch))
    sizes = np.array(list(map(len, prompts))) + params.budgets
    length = padded_length(model, max(int(sizes.max()), SHORTEST_PROMPT), model.context, steps=1)
    tokens, is_prompt = padded(prompts, length)
    padding_mask = np.arange(length) < sizes[:, None]
    draft = {"tokens": tokens, "padding_mask": padding_mask, "to_fill": padding_mask & ~is_prompt}
    static = split_traced(settings.sampler)[0], model.text
    filled, passes = map(whole, model.call(loop.fill, static, model.params, draft, params))
    for (_, output), row, to_fill, size in zip(batch, filled, draft["to_fill"], sizes.tolist(), strict=False):
        new = _valid(model, settings, row[to_fill])
        end = next((place + 1 for place, id_ in enumerate(new) if id_ in output.ends), None)
        output.update(new[:end], None)
        model.meter.rows[Lengths(size)] += passes.item()


def _valid(model: LoadedModel, settings: DecodeConfig, tokens: np.ndarray) -> list[int]:
    if ((tokens <= INVALID) | (tokens >= (model.config.vocab_size or 0))).any():
        raise UserError(
            f"The sampler {settings.sampler.option_name!r} picked no valid token for {model.name}. It must pick one"
            " whose logit is above -inf, and keep such logits out of any mean or deviation, which they would make NaN."
        )
    return tokens.tolist()
