"""The fields under `decode` and `prompt`: how a model generates, and what it is asked."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from jaxformer.core import registry
from jaxformer.core.errors import UserError
from jaxformer.core.settings import all_fields, choice, setting
from jaxformer.core.values import checked
from jaxformer.data.messages import template_variables
from jaxformer.tokenization.templates import DATE, ChatOptions, check_date

if TYPE_CHECKING:
    from jaxformer.inference.samplers import Sampler

_OF_BEAMS = ("beams", "length_penalty", "early_stopping")
_RULES = ("min_new_tokens", "no_repeat_ngram_size", "force_end")  # They rule tokens out, as a schema does.
DRAFTED_BY_MODEL, DRAFTED_BY_LOOKUP = 3, 7


@dataclass(frozen=True)
class DecodeConfig:
    max_new_tokens: int | None = setting(
        None,
        "Maximum tokens to generate. None: 64, or the default for the task or for audio.",
        minimum=1,
        maximum=2**20,
    )
    sampler: "Sampler" = choice("sampler", "auto", "How tokens are chosen.")
    beams: int = setting(1, "Beam size. 1: no beam search.", minimum=1, maximum=256)
    length_penalty: float = setting(
        1.0, "A beam's log-probability is divided by its number of new tokens raised to this power."
    )
    temperature: float | None = setting(
        None, "Sample at this temperature. 0: greedy. None: greedy, or 1 under top_k, top_p or a sampler.", minimum=0
    )
    top_k: int | None = setting(None, "Sample from the k likeliest tokens.", minimum=1, maximum=2**24)
    top_p: float | None = setting(
        None,
        "Nucleus sampling: sample from the smallest set of tokens with this total probability.",
        above=0,
        maximum=1,
    )
    repetition_penalty: float = setting(1.0, "Above 1, penalises tokens that are already in the sequence.", above=0)
    stop: tuple[str, ...] = setting(
        (),
        "Stop strings, which end an output and are removed from it. In text, commas separate them and \\n is a line"
        " break. A list's entries are taken as they are.",
        verbatim=True,
    )
    schema: str | None = setting(None, "A JSON Schema that outputs must follow: a file, or the JSON itself.")
    regex: str | None = setting(None, "A regular expression that each whole output must match.")
    language: str | None = setting(
        None, "Spoken language code, or auto to detect it. None: the run's training language, or else auto."
    )
    translate: bool = setting(
        False, "Translate speech into English. It is on by default for a model trained to translate."
    )
    early_stopping: bool = setting(False, "End beam search as soon as decode.beams hypotheses have finished.")
    min_new_tokens: int = setting(0, "Minimum tokens to generate before the end token.", minimum=0, maximum=2**20)
    no_repeat_ngram_size: int = setting(
        0, "Forbid repeating any n-gram of this size in the decoder's sequence. 0: off.", minimum=0, maximum=64
    )
    force_end: bool = setting(False, "Force the end token at the length limit.")
    draft_model: str | None = setting(
        None,
        "Speculative decoding: a smaller model with the same tokenizer drafts tokens, for this one to verify.",
        known_as=("assistant_model", "speculative_model"),
    )
    lookup_ngram: int = setting(
        0,
        "Speculative decoding by prompt lookup, matching n-grams up to this size. 0: off.",
        minimum=0,
        maximum=64,
        known_as=("max_matching_ngram_size", "prompt_lookup_max"),
    )
    draft_tokens: int | None = setting(
        None,
        f"Tokens drafted per round. None: {DRAFTED_BY_MODEL} for a draft model, or {DRAFTED_BY_LOOKUP} for lookup.",
        minimum=1,
        maximum=64,
        known_as=("num_assistant_tokens", "num_speculative_tokens", "prompt_lookup_num_tokens"),
    )

    @property
    def tokens_to_draft(self) -> int:
        """In each round. 0 without speculative decoding."""
        return self.draft_tokens or (
            DRAFTED_BY_MODEL if self.draft_model else DRAFTED_BY_LOOKUP if self.lookup_ngram else 0
        )

    def filled_from(self, of_model: Mapping[str, Any], given: Collection[str]) -> "DecodeConfig":
        """With a model's own settings, but for the paths that were `given` and for what those exclude."""
        excluded: tuple[str, ...] = (*_OF_BEAMS, *_RULES) if self.schema or self.regex else ()
        if self.temperature is not None or self._asks_to_sample or self.sampler.option_name not in ("auto", "beam"):
            excluded += _OF_BEAMS
        taken = {
            field.name: checked(of_model[field.name], field, f"The model's own {path}")
            for path, field in all_fields(DecodeConfig, "decode.")
            if path.removeprefix("decode.") in of_model and field.name not in excluded and path not in given
        }
        return replace(self, **taken)

    @property
    def _asks_to_sample(self) -> bool:
        return bool(self.top_k or self.top_p) if self.temperature is None else self.temperature > 0

    def resolved(self, models_sampler: str | None = None) -> "DecodeConfig":
        """These settings with "auto" replaced by a sampler. `models_sampler` is the one that the objective names."""
        if self.sampler.option_name != "auto":
            return self
        name = models_sampler or ("beam" if self.beams > 1 else "sample" if self._asks_to_sample else "greedy")
        settings = replace(self, sampler=registry.lookup("sampler", name, "decode.sampler")())
        settings._check_sampler()
        return settings

    def _check_sampler(self) -> None:
        sampler, name = self.sampler, f"decode.sampler={self.sampler.option_name}"
        if sampler.keeps_beams and self.beams == 1:
            raise UserError(f"{name} needs several beams. Set decode.beams, such as to 4.")
        if self.beams > 1 and not sampler.keeps_beams:
            raise UserError(f"{name} keeps no beams. Leave decode.beams out, or set decode.sampler=beam.")
        if self._asks_to_sample and not sampler.stochastic:
            raise UserError(f"{name} does not sample. Leave decode.temperature, top_k and top_p out.")
        if self.temperature == 0 and sampler.stochastic and not sampler.replaces_loop:
            raise UserError(f"decode.temperature=0 is greedy decoding, so {name} would have no effect. Leave one out.")
        if sampler.replaces_loop and (self.schema or self.regex or self.repetition_penalty != 1):
            raise UserError(f"{name} has its own loop, which takes no schema, regex or repetition_penalty.")
        if sampler.replaces_loop and any(getattr(self, rule) for rule in _RULES):
            raise UserError(f"{name} has its own loop, which takes none of {', '.join(_RULES)}.")

    def check(self) -> None:
        if self.beams > 1 and (self._asks_to_sample or self.schema or self.regex):
            raise UserError("Beam search neither samples nor follows a schema or a regex. Set beams to 1.")
        if self.sampler.option_name != "auto":
            self._check_sampler()
        for name in _RULES:
            if getattr(self, name) and (self.schema or self.regex):
                raise UserError(f"decode.{name} could leave no token that the schema or regex allows. Leave one out.")
        if self.draft_model == "" or (self.draft_model and self.lookup_ngram):
            raise UserError("Tokens are drafted by decode.draft_model or by decode.lookup_ngram. Set just one of them.")
        if self.draft_tokens and not (self.draft_model or self.lookup_ngram):
            raise UserError("decode.draft_tokens has no effect without decode.draft_model or decode.lookup_ngram.")
        if self.schema and self.regex:
            raise UserError("An output follows a schema or a regex, not both.")
        if "" in self.stop or (self.schema or "").isspace():
            raise UserError("A stop text or a schema cannot be empty.")


@dataclass(frozen=True)
class PromptConfig:
    template: str | None = setting(
        None, "Jinja template over a record's fields, such as 'Review: {{ text }}\\nMood:'. None: the task's default."
    )
    instruction: str | None = setting(None, "Text placed once at the start of the prompt, before any examples.")
    chat: bool = setting(
        False, "Use the model's chat template. `generate` and `predict` turn this on for a run trained on chats."
    )
    system: str | None = setting(None, "The system message. It needs prompt.chat.")
    chat_template_kwargs: str | None = setting(
        None, 'Chat template variables as JSON, such as {"enable_thinking": false}. A record\'s values take precedence.'
    )
    date: str | None = setting(
        None,
        "Date for the chat template, as YYYY-MM-DD. None: a chat run's data.chat_date, else today in `generate`, "
        "else 2024-07-26.",
    )
    shots: int = setting(0, "Number of few-shot examples before each question.", minimum=0)
    examples: tuple[str, ...] = setting((), "Sources of few-shot examples. Empty: the other evaluated records.")
    draws: int = setting(
        1, "Times that each question is asked, each with different few-shot examples in a different order.", minimum=1
    )

    def check(self) -> None:
        if self.system and not self.chat:
            raise UserError("A system message is part of a chat. Add --chat, or set prompt.chat.")
        if self.date is not None:
            check_date(self.date, "prompt.date")
        self.chat_options({})
        if not self.shots and (self.examples or self.draws > 1):
            raise UserError("prompt.examples and prompt.draws are for solved examples. Set prompt.shots.")

    def chat_options(self, record: Mapping[str, Any]) -> ChatOptions:
        """With the record's tools, documents and chat_template_kwargs."""
        for_all = template_variables({"chat_template_kwargs": self.chat_template_kwargs})
        return ChatOptions(for_all | template_variables(record), self.date)

    def require_chat(self, chats: bool) -> None:
        if not chats and (self.chat_template_kwargs or self.date not in (None, DATE)):
            raise UserError("Tools, documents, a date and chat_template_kwargs are for a chat of text. Add --chat.")
