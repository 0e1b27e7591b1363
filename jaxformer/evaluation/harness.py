"""Any jaxformer model under lm-evaluation-harness, as the model type "jaxformer".

It gives the numbers of the harness's own backend for transformers, HFLM, at a batch size of 1. So it frames, cuts and
decodes texts by HFLM's rules, which are not those of `jaxformer eval`.
`python -m jaxformer.evaluation.harness` is the harness's own command line, with that type known.
"""

import dataclasses
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jaxformer.core.errors import UserError, from_extra, warn_once
from jaxformer.core.record import digest
from jaxformer.evaluation.harness_decoding import decoded, decoding_of
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.generate import prepared
from jaxformer.inference.generation import generate_from_ids
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import as_chat, continues, date_used
from jaxformer.inference.scoring import Likelihood, likelihoods
from jaxformer.objectives.pieces import present
from jaxformer.objectives.seq2seq import Pair, start_token
from jaxformer.tokenization.templates import Messages, template_of

logger = logging.getLogger(__name__)

TemplateLM = from_extra("lm_eval.api.model", "harness").TemplateLM
windows, for_backends = from_extra("lm_eval.utils", "harness"), from_extra("lm_eval.models.utils", "harness")
USUAL_CONTEXT = 2048  # The harness's.
NO_LIMIT = 1e29  # A model_max_length above this is how transformers says that there is none.
_GOES_ON = "(the model goes on from here)"


@from_extra("lm_eval.api.registry", "harness").register_model("jaxformer")
class JaxformerLM(TemplateLM):  # type: ignore[valid-type,misc]
    """The named arguments are HFLM's. `overrides` are fields under `model` and `mesh`. JAX chooses the device."""

    def __init__(
        self,
        pretrained: PathLike | LoadedModel,
        batch_size: int | str | None = None,
        max_length: int | None = None,
        seed: int = 0,
        max_batch_size: int | None = None,
        device: str | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> None:
        super().__init__()
        for field in dataclasses.fields(DecodeConfig):
            if field.name != "sampler" and f"decode.{field.name}" in overrides:
                raise UserError(f"The harness's tasks set decode.{field.name}. Change their settings by --gen_kwargs.")
        if enable_thinking and think_end_token is None:
            raise UserError("enable_thinking needs think_end_token, such as </think>, or thinking would be scored.")
        variables = dict(chat_template_args or {})
        variables |= {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        size = int(batch_size) if str(batch_size).isdecimal() else max_batch_size  # type: ignore[arg-type]
        settings = {"batch_size": size, "seed": seed, "chat_template_kwargs": variables or None}
        self.model, self.settings = prepared(pretrained, overrides, settings)
        self.backend = "causal" if continues(self.model) else "seq2seq"
        self.batch_size, self.max_length = self.settings.eval.batch_size, _max_length(self.model, max_length)
        self.add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id
        self.enable_thinking, self._chat_options = enable_thinking, self.settings.prompt.chat_options({})
        self.think_end_token = int(str(think_end_token)) if str(think_end_token).isdecimal() else think_end_token

    @property
    def eot_token_id(self) -> int | None:
        return self.model.text.eos

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context comes after."""
        known = present(self._prefix_token_id) + present(self.model.text.bos) + present(self.eot_token_id)
        return known[0] if known else start_token(self.model.config, self.model.text)

    @property
    def tokenizer_name(self) -> str:
        """The harness caches prompts under it, so it changes with everything that they are rendered from."""
        text = self.model.text
        rendering = [self.chat_template(), self._chat_options, self.get_model_info(), text.specials, {**text.settings}]
        return f"{self.model.name.replace('/', '__')[-80:]}-{digest(rendering)[:16]}"

    def get_model_info(self) -> dict[str, str]:
        """The harness adds it to a result's config."""
        return date_used(self.model, self.settings.prompt.date)

    def chat_template(self, chat_template: bool | str = False) -> str:
        """For the harness's record of a result."""
        return template_of(self.model.text, self._chat_options)

    def apply_chat_template(self, chat_history: Messages, add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the model goes on with the last message, which a task's gen_prefix began."""
        try:
            return self._chat(chat_history, add_generation_prompt)
        except UserError:
            others = [message for message in chat_history if message["role"] != "system"]
            text = self._chat(others, add_generation_prompt)
            warn_once(logger, "The chat template refuses a system message. It is left out, as in the harness's HFLM.")
            return text

    def _chat(self, messages: Messages, open_reply: bool) -> str:
        if open_reply:
            text: str = as_chat(self.model, messages, True, self._chat_options)
        else:  # The mark ends in a space, which shows whether the template trims a message.
            begun = {**messages[-1], "content": f"{messages[-1]['content']}{_GOES_ON} "}
            whole = as_chat(self.model, [*messages[:-1], begun], False, self._chat_options)
            text, found, rest = whole.rpartition(_GOES_ON)
            if not found:
                raise UserError("The chat template does not write the reply that the task's gen_prefix begins.")
            text = text if rest.startswith(" ") else text.rstrip()
        for name in self.model.text.specials:  # HFLM reads a special token wherever a text spells one.
            text = text.replace(self.model.text.unmarked(name), name)
        return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        text = self.model.text
        ids = text.encode_marked(string).tolist()
        if add_special_tokens is None:
            is_opened = string.startswith(text.show([self.prefix_token_id]))
            add_special_tokens = self.add_bos_token is not False and not is_opened
        if not add_special_tokens:
            return ids
        if continues(self.model):  # No end token, which would come between a context and its continuation.
            return [*(present(text.bos) if self.add_bos_token else text.template(False).before), *ids]
        if self.model.usage.chats and ids[-1:] == present(text.eos):  # The template of its training has framed it.
            return ids
        return [*present(text.bos), *ids, *present(text.eos)]

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        before, after = super()._encode_pair(context, continuation)
        # A continuation that lies within the context's last token leaves HFLM nothing to score, and it fails.
        if not after and continues(self.model):
            whole = self.tok_encode(context + continuation)
            shared = next((at for at, (a, b) in enumerate(zip(before, whole, strict=False)) if a != b), len(whole))
            return whole[:shared], whole[shared:]
        return before, after

    def _loglikelihood_tokens(self, requests: Sequence[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        if self.enable_thinking:
            raise UserError("enable_thinking is for tasks that generate, and this one scores given continuations.")
        return [(each.total, each.greedy) for each in self._scored([request[1:] for request in requests])]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        pairs, owners, totals = [], [], [0.0] * len(requests)
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in windows.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                pairs.append(windows.make_disjoint_window(window))
                owners.append(index)
        for index, each in zip(owners, self._scored(pairs), strict=True):
            totals[index] += each.total
        return totals

    def _scored(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        """A long context loses its beginning, with any start token. No forced token opens a continuation."""
        config, most = self.model.config, self.max_length
        cut = [
            (context[-(most if config.family.has_source else max(most + 1 - len(scored), 1)) :], scored)
            for context, scored in pairs
        ]
        model = dataclasses.replace(self.model, config=dataclasses.replace(config, first_token=None))
        return likelihoods(model, cut, self.batch_size, most)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            given = dict(for_backends.normalize_gen_kwargs(request.args[1]))
            prompt = self._prompt(request.args[0], given["max_gen_toks"])
            settings = decoding_of(self.model, given, len(prompt), self.settings.decode.sampler)
            # A limit may depend on its prompt. Where a shorter output begins a longer one, such prompts share batches.
            is_prefix = settings.beams == 1 and not (settings.force_end or settings.sampler.replaces_loop)
            shared = dataclasses.replace(settings, max_new_tokens=None) if is_prefix else settings
            groups[shared, given["max_gen_toks"]].append((index, prompt, settings.max_new_tokens or 0))
        for (shared, _), members in groups.items():
            indices, prompts, limits = zip(*members, strict=True)
            settings = dataclasses.replace(shared, max_new_tokens=max(limits))
            outputs = generate_from_ids(
                self.model, prompts, settings, self.settings.seed, self.batch_size, replies=True
            )
            for index, limit, output in zip(indices, limits, outputs, strict=True):
                texts[index] = self._answer(output.get("forced", []) + output["tokens"][:limit], settings.stop)
        return texts

    def _prompt(self, context: str, new_tokens: int) -> list[int]:
        if self.model.config.family.has_source:
            return self.tok_encode(context, add_special_tokens=True)[-self.max_length :]
        if new_tokens >= self.max_length:
            raise UserError(
                f"{new_tokens} new tokens leave no room in a context of {self.max_length}."
                " Ask for fewer, as in --gen_kwargs max_gen_toks=32."
            )
        return self.tok_encode(context)[new_tokens - self.max_length :]

    def _answer(self, ids: list[int], stops: Sequence[str]) -> str:
        """The text after any thinking and before any stop."""
        end = self.think_end_token
        if isinstance(end, int):
            after = ids[len(ids) - ids[::-1].index(end) :] if end in ids else ids
            return for_backends.postprocess_generated_text(decoded(self.model.text, after).lstrip(), stops, None)
        return for_backends.postprocess_generated_text(decoded(self.model.text, ids), stops, end)


def _max_length(model: LoadedModel, asked: int | None) -> int:
    if asked and asked > model.context:
        logger.warning(
            "max_length is cut to the %d of %s. model.max_positions may allow more.", model.context, model.name
        )
    of_tokenizer = model.text.settings.get("model_max_length") or NO_LIMIT
    usual = int(of_tokenizer) if of_tokenizer < NO_LIMIT else USUAL_CONTEXT
    of_model = model.config.max_positions or json.loads(model.usage.hf_keys).get("n_positions")
    return min(asked or of_model or usual, model.context)


if __name__ == "__main__":
    from_extra("lm_eval.__main__", "harness").cli_evaluate()
