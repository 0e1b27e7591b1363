"""Finding things in a text: a tag for each word, or the span that answers a question."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.core.settings import setting
from jaxformer.data.records import Role
from jaxformer.evaluation import metrics
from jaxformer.evaluation.metrics import Row, Statistic
from jaxformer.evaluation.records import renaming
from jaxformer.evaluation.settings import EvalSettings
from jaxformer.evaluation.task import EvalJob, EvalTask
from jaxformer.inference.texts import ScoredWindow, best_span, framing_of, window_outputs
from jaxformer.objectives import span_qa, tagging
from jaxformer.objectives.objective import Objective
from jaxformer.objectives.task import label_ids

_PREFIX = re.compile("^([BIES]-)?(.*)")


def _windows(job: EvalJob, objective: Objective, dummy_answers: Any) -> list[list[ScoredWindow]]:
    """The logits for each record, cut into windows as in training. `dummy_answers` fills in a record's targets."""
    records = [item.fields | dummy_answers(item.fields) for item in job.items]
    windows, cut = window_outputs(job.model, framing_of(job.model, job.max_tokens), objective, records, job.batch_size)
    job.cut |= {job.items[place].place for place in cut}
    return windows


@register("task", "tag")
@dataclass(frozen=True)
class TagTask(EvalTask):
    """Tag each word. Precision, recall and F1 count whole entities, as in CoNLL, and accuracy counts words."""

    metrics = {"f1": True, "precision": True, "recall": True, "accuracy": True}
    heads = ("token",)
    libraries = ("seqeval",)
    names: tuple[str, ...] = setting((), "What the model calls the data's kinds of entity, as in person=PER,product=O.")

    def roles(self, config: EvalSettings) -> tuple[Role, ...]:
        return tagging.Tag().roles

    def predict(self, job: EvalJob) -> list[Row]:
        labels, names = job.model.labels, renaming(self.names, "eval.tag.names")
        ids = label_ids(labels, listed=True)

        def renamed(tag: str) -> str:
            prefix, kind = _PREFIX.findall(tag)[0]
            tag = "O" if (kind := names.get(kind.casefold(), kind)) == "O" else prefix + kind
            return labels[ids.get(tag, ids[tag.casefold()])] if tag.casefold() in ids else tag

        targets = [list(map(renamed, item.fields["tags"])) for item in job.items]
        of_model, of_data = (
            {_PREFIX.findall(tag)[0][1] for tag in tags} - {"O"} for tags in (labels, set().union(*targets))
        )
        if unknown := ", ".join(sorted(of_data - of_model)):
            problem = f"The model has no tag for {unknown}. It has {', '.join(sorted(of_model))}."
            if not of_data & of_model:
                raise UserError(f"{problem} Match them with eval.tag.names={min(of_data)}={min(of_model)},...")
            job.warnings.append(f"{problem} They count as missed, unless eval.tag.names renames them.")
        objective = tagging.Tag(job.model.usage.piece)  # type: ignore[arg-type]
        rows = []
        for index, windows in enumerate(
            _windows(job, objective, lambda fields: {"tags": labels[:1] * len(fields["tokens"])})
        ):
            best = [
                id_ for arrays, logits in windows for id_ in logits[np.flatnonzero(arrays["targets"] >= 0)].argmax(-1)
            ]
            tokens = job.items[index].fields["tokens"]
            rows.append(
                {"record": index, "tokens": tokens, "target": targets[index], "prediction": [labels[i] for i in best]}
            )
        return rows

    def statistic(self, rows: Sequence[Row]) -> Statistic:
        chunks = metrics.library("seqeval.metrics.sequence_labeling").get_entities

        def counts(target: list[str], prediction: list[str]) -> list[int]:
            # A tag with no prefix, such as a part of speech, is an entity of one word.
            expected, found = (
                set(chunks([tag if tag == "O" or _PREFIX.findall(tag)[0][0] else f"S-{tag}" for tag in tags]))
                for tags in (target, prediction)
            )
            right = sum(predicted == gold for predicted, gold in zip(prediction, target, strict=True))
            return [len(expected & found), len(found), len(expected), right, len(target)]

        def finish(both: float, found: float, expected: float, right: float, words: float) -> dict[str, float]:
            scores = 2 * both / max(found + expected, 1), both / max(found, 1), both / max(expected, 1), right / words
            return dict(zip(self.metrics, scores, strict=True))

        return metrics.of_sums([counts(row["target"], row["prediction"]) for row in rows], finish)


@register("task", "span_qa")
@dataclass(frozen=True)
class SpanQaTask(EvalTask):
    """Point at the answer in a context of any length. The metrics are SQuAD's."""

    metrics = {"f1": True, "exact_match": True}
    heads = ("span",)
    slices = ("answerable",)
    methods = ("max_answer", "may_abstain")
    max_answer: int = setting(30, "Most tokens of an answer.", minimum=1)
    may_abstain: bool | None = setting(None, "No answer is an answer. None: if any question of the data has none.")

    def roles(self, config: EvalSettings) -> tuple[Role, ...]:
        return span_qa.SpanQa().roles

    def predict(self, job: EvalJob) -> list[Row]:
        mixed = not all(item.fields["answers"] for item in job.records.items)
        abstains, rows = mixed if self.may_abstain is None else self.may_abstain, []
        for index, windows in enumerate(_windows(job, span_qa.SpanQa(), lambda fields: {"answers": []})):
            fields = job.items[index].fields
            if not len(offsets := job.model.text.offsets(context := fields["context"])):
                raise job.items[index].wrong("the context has no tokens.")
            score, first, last = max(
                (best_span(*window, self.max_answer) for window in windows), key=lambda span: span[0]
            )
            nothing = min(logits[0].sum() for _, logits in windows)
            answer = "" if abstains and nothing > score else context[offsets[first, 0] : offsets[last, 1]].strip()
            references = [context[start:stop] for start, stop in fields["answers"]]
            row = {"record": index, "question": fields["question"], "target": references, "prediction": answer}
            row |= metrics.answer_scores(answer, references)
            rows.append(row | ({"answerable": bool(references)} if mixed else {}))
        return rows
