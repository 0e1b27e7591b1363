"""Speculative decoding on the host: which models it serves, opening the draft model, and running the loop."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxformer import storage
from jaxformer.checkpoints.checkpoints import split_at
from jaxformer.core.errors import UserError
from jaxformer.core.registry import is_builtin
from jaxformer.inference import speculative
from jaxformer.inference.checks import verified
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.decode import variables_of, with_precast
from jaxformer.inference.loading import load
from jaxformer.inference.loop import DecodeShape, DecodeState
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.outputs import Output
from jaxformer.inference.prompts import require_autoregressive
from jaxformer.inference.request import identity_of
from jaxformer.inference.samplers import Sampler
from jaxformer.inference.search import SearchParams
from jaxformer.inference.speculative import SpeculativeState
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features
from jaxformer.parallel.spanning import whole
from jaxformer.tokenization.tokenizer import Ids, keeps_ids

REMEDY = "Leave decode.draft_model and decode.lookup_ngram out."


def check_speculation(model: LoadedModel, settings: DecodeConfig) -> None:
    """Raises UserError if tokens are to be drafted that could not be verified. It needs no weights."""
    if not settings.tokens_to_draft:
        return
    sampler = settings.sampler
    if settings.beams > 1:
        raise UserError(f"Speculative decoding keeps no beams, and decode.beams is {settings.beams}. Set it to 1.")
    if sampler.replaces_loop or type(sampler).step is not Sampler.step:
        raise UserError(
            f"decode.sampler={sampler.option_name} has its own step or loop, and speculative decoding can verify only"
            f" a sampler's pick. {REMEDY}"
        )
    if settings.schema or settings.regex:
        raise UserError(f"A schema, a regex or a tool call masks one token at a time, so none can be drafted. {REMEDY}")
    _require_rollback(model)


def _require_rollback(model: LoadedModel) -> None:
    """Refuses a built-in part whose decode state cannot forget a token. `with_rollback` tests the user's parts."""
    config = model.config
    causes = ["model.family=lstm"] if config.family.option_name == "lstm" else []
    causes += [f"model.ngram_length={config.ngram_length}"] if config.ngram_length > 1 else []
    mixers = (layer.attention for layer in config.layers if is_builtin(type(layer.attention)))
    causes += [f"model.attention={mixer.option_name}" for mixer in mixers if not mixer.can_roll_back]
    if causes:
        raise UserError(
            f"{model.name} has {causes[0]}, whose state cannot take back the tokens that speculative decoding rejects."
            f" {REMEDY}"
        )


def with_rollback(model: LoadedModel, length: int) -> LoadedModel:
    """The model with a KV cache that is known to take several tokens at once, and to forget them."""
    length = min(length, model.context)
    model = verified(model, "kv_cache", length)
    model = verified(model, "rollback", length) if model.config.allows("kv_cache") else model
    if not model.config.allows("rollback"):
        parts = " and ".join(part.option_name for part in model.config.user_parts)
        raise UserError(
            f"With your {parts}, {model.name} cannot read several tokens in a decode step and take some back, as"
            f" speculative decoding needs. {REMEDY}"
        )
    return model


def draft_for(model: LoadedModel, settings: DecodeConfig) -> LoadedModel | None:
    """The draft model, on the same devices and the same meter. The model keeps its last one for later calls."""
    if (name := settings.draft_model) is None:
        return None
    draft = model.draft
    if draft is None:
        is_local = storage.path(split_at(name)[0]).is_dir()  # A run may have been trained further since the last call.
        key = name, tuple(model.mesh.shape.items()), is_local and identity_of(name, storage.cache_folder())
        if model.compiled.get("draft", [None])[0] != key:
            model.compiled["draft"] = key, load(name, {f"mesh.{axis}": x for axis, x in model.mesh.shape.items()})
        draft = model.compiled["draft"][1]
    _check_draft(model, draft)
    return dataclasses.replace(draft, meter=model.meter)


def _check_draft(model: LoadedModel, draft: LoadedModel) -> None:
    subject, family, of_draft = f"The draft model {draft.name}", model.config.family, draft.config.family
    require_autoregressive(draft, "decode.draft_model")
    _require_rollback(draft)
    if draft.mesh != model.mesh:
        raise UserError(f"{subject} is loaded on another mesh than {model.name}. Give `load` the same for both.")
    if not (keeps_ids(draft.text, model.text) or keeps_ids(model.text, draft.text)):
        raise UserError(
            f"{subject} has another tokenizer than {model.name}, so ids mean other things to it. Choose one with the"
            " same, or set decode.lookup_ngram in its place."
        )
    if family.modality == "image":
        raise UserError(f"{model.name} reads images, which a draft model is not given. Use decode.lookup_ngram.")
    inputs = [{name: x.shape for name, x in each.dummy_inputs()[0].items()} for each in (family, of_draft)]
    if inputs[0] != inputs[1]:
        raise UserError(
            f"{subject} (model.family={of_draft.option_name}) takes other inputs than {model.name}"
            f" (model.family={family.option_name}). Choose one of the same kind."
        )


def require_room(draft: LoadedModel, needed: int) -> None:
    if needed > draft.context:
        raise UserError(
            f"The draft model {draft.name} has a context of {draft.context:,} tokens, and a prompt with its output"
            f" needs {needed:,}. Lower decode.max_new_tokens, or choose a draft model with a longer context."
        )


def speculate(
    model: LoadedModel,
    drafter: tuple[LoadedModel, Features] | int,
    shape: DecodeShape,
    first: DecodeState,
    variables: Tree,
    params: SearchParams,
    batch: Sequence[tuple[Ids, Output]],
    update_outputs: Callable[[np.ndarray, np.ndarray, np.ndarray], None],
    stepwise: bool,
) -> SpeculativeState:
    """Generates what follows the `first` tokens. `drafter` is a draft model with its prompts, or an n-gram length.

    `update_outputs` takes each row's tokens, their number and their scores, as `SearchState` holds them.
    If `stepwise`, it sees one more token at a time.
    """
    rows, draft_cache = len(params.keys), None
    static: Any
    source: Any
    if isinstance(drafter, int):
        static, source = drafter, _on_the_right([ids for ids, _ in batch], rows)
    else:
        draft, features = drafter
        static, source = draft.running_config, variables_of(draft)
        draft_cache = draft.call(speculative.prefill_draft, (shape,), source, features)
        source = with_precast(draft, source, draft_cache, rows, shape.max_cache_len, True)
    state = model.call(speculative.start, (), first.search, first.prompt_lengths)
    state, seen = state._replace(cache=first.cache, draft_cache=draft_cache), np.zeros(rows, np.int32)
    while True:
        tokens, sizes, scores = map(whole, (state.search.tokens, state.search.lengths, state.scores))
        while (seen < sizes).any():
            seen = np.minimum(seen + 1, sizes) if stepwise else sizes
            update_outputs(tokens, seen, scores[np.arange(rows), seen - 1, None])
        halted = np.array([bool(output.stop_reason) for _, output in batch] + [True] * (rows - len(batch)))
        if (halted | whole(state.search.done)).all():
            break
        rounds = np.int32(1 if stepwise else shape.max_cache_len)
        arrays = state, variables, source, params, halted, rounds
        state = model.call(speculative.advance, (shape, static), *arrays, donate=0)
    model.meter.rounds += int(whole(state.counts.rounds).sum())
    model.meter.drafted += int(whole(state.counts.drafted).sum())
    model.meter.accepted += int(whole(state.counts.accepted).sum())
    return state


def _on_the_right(prompts: Sequence[Ids], rows: int) -> np.ndarray:
    length = 2 ** max(*map(len, prompts), 15).bit_length()
    padded = np.full((rows, length), -1, np.int32)
    for row, ids in zip(padded, prompts, strict=False):
        row[length - len(ids) :] = ids
    return padded
