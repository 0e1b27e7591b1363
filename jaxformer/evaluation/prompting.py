"""Zero- and few-shot prompts from templates."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.data.prompt_templates import as_text, compiled_template
from jaxformer.data.records import Role
from jaxformer.evaluation.metrics import Row
from jaxformer.evaluation.records import Item
from jaxformer.evaluation.settings import EvalSettings
from jaxformer.evaluation.task import EvalJob, EvalTask
from jaxformer.inference.prompts import as_chat, continues, conversation, pair_ids, prompt_ids
from jaxformer.objectives.conversations import TEMPLATE_ROLES
from jaxformer.objectives.seq2seq import Pair

BETWEEN = "\n\n"


class Question(NamedTuple):
    item: Item
    text: str
    row: Row  # The first entries of its row: "record", "draw" and "shots".


class Prompted(EvalTask):
    """A template makes a question of each record. It names fields by their role, or as the file does."""

    reads: ClassVar[tuple[str, ...]] = ("prompt.",)
    asks: ClassVar[tuple[Role, ...]] = ()  # What its own template reads.
    supplies: ClassVar[tuple[str, ...]] = ()  # Variables that the task itself gives a template.
    template: ClassVar[str] = ""  # For a model that continues a text. Any other gets just the first of `asks`.

    def answer_roles(self) -> tuple[Role, ...]:
        return ()

    def solution(self, item: Item) -> str:
        """What follows the question in a solved example."""
        raise UserError(f"The task {self.option_name} has no solved examples. Set prompt.shots to 0.")

    def roles(self, config: EvalSettings) -> tuple[Role, ...]:
        config.prompt.require_chat(config.prompt.chat)
        roles = self._question_roles(config)
        return *roles, *(_for_chat_template(roles) if config.prompt.chat and config.data.chat_rules != "legacy" else ())

    def _prompt(self, job: EvalJob, shots: list[tuple[str, str]], item: Item, question: str) -> str:
        settings = job.config.prompt
        opening = settings.instruction.replace("\\n", "\n") + BETWEEN if settings.instruction else ""
        if not settings.chat:
            return opening + BETWEEN.join([*(asked + _spaced(asked, answer) for asked, answer in shots), question])
        first, *rest = *(text for shot in shots for text in shot), question
        given = {role.name: item.fields.get(role.name) for role in _for_chat_template(self._question_roles(job.config))}
        try:
            is_legacy = job.config.data.chat_rules == "legacy"  # A stored run goes on being scored as it began.
            options = settings.chat_options({} if is_legacy else given)._replace(legacy=is_legacy)
        except UserError as error:
            raise item.wrong(str(error)) from None
        return as_chat(job.model, conversation(settings.system, opening + first, *rest), options=options)

    def _question_roles(self, config: EvalSettings) -> tuple[Role, ...]:
        if config.prompt.template is None:
            return *self.asks, *self.answer_roles()
        names, answers = compiled_template(config.prompt.template)[1], self.answer_roles()
        for role in (role for role in answers if role.name in ("label", "target", "answers")):
            named = getattr(config.data.fields, role.name)
            nested = _paths_to(named, config.prompt.template) if named else set()
            if shown := set(names) & {role.name, *([named] if named else role.usual)} | nested:
                raise UserError(
                    f"prompt.template shows {min(shown)}, which is the answer. Solved examples get theirs added. If"
                    f" another field is the answer, name it with data.fields.{role.name}."
                )
        known = {role.name: role._replace(required=True) for role in self.asks}
        shown_fields = [name for name in names if name not in (*self.supplies, *(role.name for role in answers))]
        if not shown_fields and not self.supplies:
            raise UserError("prompt.template names no field of the question. Write one as {{ text }}.")
        return *(known.get(name, Role(name, (name,), "any")) for name in shown_fields), *answers

    def own_template(self, job: EvalJob) -> str:
        return self.template if continues(job.model) else f"{{{{ {self.asks[0].name} }}}}"

    def render(self, job: EvalJob, item: Item) -> str:
        template = compiled_template(job.config.prompt.template or self.own_template(job))[0]
        try:
            text = template.render(item.fields)
        except Exception as error:  # An expression of the user's.
            raise item.wrong(f"prompt.template fails: {error}.") from None
        if not text.strip():
            raise item.wrong("its prompt is empty.")
        return text

    def questions(self, job: EvalJob, room: Callable[[Item], int], items: list[Item] | None = None) -> list[Question]:
        """Few-shot prompts of at most `room` tokens. A draw's prompts share examples, but none shows itself."""
        settings, pool = job.config.prompt, (job.examples or job.records).items
        rendered, questions, fewer = [self.render(job, item) for item in items or job.items], [], 0
        for draw in range(settings.draws):
            order = np.random.default_rng([job.config.seed, draw]).permutation(len(pool))[: 2 * settings.shots]
            solved = [(pool[index].place, self.render(job, pool[index]), self.solution(pool[index])) for index in order]
            for index, (item, text) in enumerate(zip(items or job.items, rendered, strict=True)):
                shots = [each[1:] for each in solved if each[0] != item.place and each[1] != text][: settings.shots]
                if len(shots) < settings.shots:
                    raise item.wrong(f"too few other records for prompt.shots={settings.shots}. Add prompt.examples.")
                while shots and len(prompt_ids(job.model, self._prompt(job, shots, item, text))) > room(item):
                    shots.pop(0)
                fewer += len(shots) < settings.shots
                row = {"record": index} | ({"draw": draw} if settings.draws > 1 else {})
                row |= {"shots": len(shots)} if settings.shots else {}
                shortens = not shots and self.keeps_template(job)
                prompt = self._shortened(job, item, room(item)) if shortens else self._prompt(job, shots, item, text)
                questions.append(Question(item, prompt, row))
        if fewer:
            job.warnings.append(
                f"{fewer:,} of {len(questions):,} prompts have room for fewer than {settings.shots} examples."
            )
        return questions

    def keeps_template(self, job: EvalJob) -> bool:
        """Whether a prompt that is too long is shortened within a field. If not, the task must cut its tokens."""
        return True

    def _shortened(self, job: EvalJob, item: Item, room: int) -> str:
        """Cuts the record's longest field until the prompt fits, so that the template's own words all stay."""
        while True:
            prompt = self._prompt(job, [], item, self.render(job, item))
            if (excess := len(prompt_ids(job.model, prompt)) - room) <= 0:
                return prompt
            names = compiled_template(job.config.prompt.template or self.own_template(job))[1]
            texts = _texts_by_path({name: item.fields.get(name) for name in names})
            path, text = max(texts, key=lambda pair: len(pair[1]))
            if len(text) < 2:
                raise item.wrong(f"the prompt's own words and the answer do not fit in {job.max_tokens:,} tokens.")
            tokens = len(job.model.text.encode(text)) or 1
            kept = min(max(len(text) * (tokens - excess) // tokens, len(text) // 2), len(text) - 1)
            goes_on = _runs_on(job) and prompt.endswith(text)  # Then its end is what matters most.
            item = Item(item.place, _replaced(item.fields, path, text[-kept:] if goes_on else text[:kept]))
            job.cut.add(item.place)


def _texts_by_path(value: Any, path: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], str]]:
    if not (isinstance(value, dict) and value):
        return [(path, as_text(value))]
    return [found for name, inner in value.items() for found in _texts_by_path(inner, (*path, name))]


def _replaced(fields: Any, path: tuple[str, ...], text: str) -> Any:
    return fields | {path[0]: _replaced(fields[path[0]], path[1:], text)} if path else text


def room_before(job: EvalJob, answers: Iterable[str]) -> int:
    """Tokens that a prompt may have, if each of these answers is to be scored after it."""
    return room_beside(job, max(len(job.model.text.encode(f" {answer}")) for answer in answers))


def room_beside(job: EvalJob, output_tokens: int) -> int:
    """Tokens that a prompt may have. In an encoder-decoder the output takes none of them."""
    if trained := job.model.usage.source_tokens:
        return job.config.eval.max_tokens or trained
    return job.max_tokens if job.model.config.family.has_source else job.max_tokens - output_tokens


def rank_choices(job: EvalJob, questions: Sequence[Question], choices: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """Each question's log-probability of each of its choices."""
    flat = [(question, choice) for question, offered in zip(questions, choices, strict=True) for choice in offered]
    scored = job.likelihoods([_answered(job, q.text, choice) for q, choice in flat], [q.item for q, _ in flat])
    return np.split(np.array([each.total for each in scored]), np.cumsum(list(map(len, choices)))[:-1])


def _answered(job: EvalJob, question: str, answer: str) -> Pair:
    return pair_ids(job.model, question, _spaced(question, answer) if _runs_on(job) else answer)


def _runs_on(job: EvalJob) -> bool:
    return continues(job.model) and not job.config.prompt.chat


def _spaced(question: str, answer: str) -> str:
    return answer if question[-1:].isspace() or answer[:1].isspace() else f" {answer}"


def _for_chat_template(roles: Sequence[Role]) -> list[Role]:
    """Tools and the like, but for those that the question shows by itself."""
    return [role for role in TEMPLATE_ROLES if role.name not in {each.name for each in roles}]


def _paths_to(field: str, template: str) -> set[str]:
    """What the template prints that is this nested field, holds it or lies in it. a['b'] counts as a.b."""
    printed = re.sub(r"""\[['"]?(\w+)['"]?\]""", r".\1", " ".join(re.findall(r"(?s)\{\{.*?\}\}", template)))
    paths = re.findall(r"[\w.]+", printed) if "." in field else []
    return {path for path in paths if f"{field}.".startswith(f"{path}.") or path.startswith(f"{field}.")}
