"""Any jaxformer model under lm-evaluation-harness, as the model type "jaxformer".

`python -m jaxformer.evaluation.harness` is the harness's own command line, with that type known.
"""

import dataclasses
from collections import defaultdict
from typing import Any

from jaxformer.core.errors import UserError, from_extra
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.generate import prepared
from jaxformer.inference.generation import generate_from_ids
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import Marked, as_chat, continues, cut_prompt, encode, pair_ids, prompt_ids
from jaxformer.inference.scoring import likelihoods
from jaxformer.objectives.seq2seq import start_token

LM = from_extra("lm_eval.api.model", "harness").LM
USUAL_NEW_TOKENS, USUAL_CONTEXT = 256, 2048  # The harness's.


@from_extra("lm_eval.api.registry", "harness").register_model("jaxformer")
class JaxformerLM(LM):  # type: ignore[valid-type,misc]
    """`overrides` are fields under `model` and `mesh`. JAX chooses the device."""

    def __init__(
        self,
        pretrained: PathLike | LoadedModel,
        batch_size: int | str | None = None,
        max_length: int | None = None,
        seed: int = 0,
        max_batch_size: int | None = None,
        device: str | None = None,
        **overrides: Any,
    ) -> None:
        super().__init__()
        size = int(batch_size) if str(batch_size).isdecimal() else max_batch_size  # type: ignore[arg-type]
        self.model, self.settings = prepared(pretrained, overrides, {"batch_size": size, "seed": seed})
        self.batch_size = self.settings.eval.batch_size
        self.max_length = min(max_length or self.model.config.max_positions or USUAL_CONTEXT, self.model.context)

    @property
    def tokenizer_name(self) -> str:
        return self.model.name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:
            raise UserError("The adapter does not continue a reply that a task has begun with gen_prefix.")
        return as_chat(self.model, chat_history)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs = [pair_ids(self.model, self._marked(request.args[0]), request.args[1]) for request in requests]
        return [(each.total, each.greedy) for each in likelihoods(self.model, pairs, self.batch_size, self.max_length)]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        windows, model = from_extra("lm_eval.utils", "harness"), self.model
        start = start_token(model.config, model.text)
        pairs, owners, totals = [], [], [0.0] * len(requests)
        for index, request in enumerate(requests):
            for window in windows.get_rolling_token_windows(encode(model, request.args[0]), start, self.max_length, 1):
                pairs.append(windows.make_disjoint_window(window))
                owners.append(index)
        for index, each in zip(owners, likelihoods(model, pairs, self.batch_size, self.max_length), strict=True):
            totals[index] += each.total
        return totals

    def generate_until(self, requests: list[Any]) -> list[str]:
        groups, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            groups[_decoding(dict(request.args[1]), self.settings.decode)].append(index)
        for settings, indices in groups.items():
            room = self.max_length - (settings.max_new_tokens or 0) * (not self.model.config.family.has_source)
            if room < 1:
                raise UserError(
                    f"{settings.max_new_tokens} new tokens leave no room in a context of {self.max_length}."
                )
            contexts = [self._marked(requests[index].args[0]) for index in indices]
            prompts = [cut_prompt(self.model, prompt_ids(self.model, text), room) for text in contexts]
            replies = not continues(self.model) or isinstance(contexts[0], Marked)
            outputs = generate_from_ids(
                self.model, prompts, settings, self.settings.seed, self.batch_size, replies=replies
            )
            for index, output in zip(indices, outputs, strict=True):
                texts[index] = output["text"]
        return texts

    def _marked(self, text: str) -> str:
        """The harness hands a chat back as plain text. Its own backends read special tokens in any text."""
        return Marked(text) if self.model.text.unmarked(text) != text else text


def _decoding(given: dict[str, Any], asked: DecodeConfig) -> DecodeConfig:
    """From a task's generation_kwargs, with the sampler that the user has `asked` for."""
    until = given.pop("until", ())
    limits = [given.pop(name) for name in ("max_gen_toks", "max_new_tokens", "max_tokens") if name in given]
    samples = given.pop("do_sample", given.get("temperature", 0) > 0)
    sampling = {"temperature": 1.0} | {
        name: given.pop(name) for name in ("temperature", "top_k", "top_p") if name in given
    }
    search = {field: given.pop(name) for name, field in _SEARCH.items() if name in given}
    if given:
        raise UserError(f"The task's generation_kwargs has {min(given)}, which the adapter does not know.")
    stops = tuple(filter(None, [until] if isinstance(until, str) else until))
    settings = DecodeConfig((*limits, USUAL_NEW_TOKENS)[0], asked.sampler, stop=stops, **search)
    settings = dataclasses.replace(settings, **sampling) if samples else settings  # type: ignore[arg-type]
    settings.check()
    return settings


_SEARCH = {"num_beams": "beams", "length_penalty": "length_penalty", "repetition_penalty": "repetition_penalty"}

if __name__ == "__main__":
    from_extra("lm_eval.__main__", "harness").cli_evaluate()
