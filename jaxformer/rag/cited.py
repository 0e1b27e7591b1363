"""A data source of conversations that teach a model to cite passages."""

from collections.abc import Iterator
from functools import partial

from jaxformer.core.registry import register
from jaxformer.data.config import DataSections
from jaxformer.data.passages import conversations
from jaxformer.data.records import Keyed, Reading, Role
from jaxformer.data.sources import Part, Source, file_parts, files_named
from jaxformer.rag.config import RagConfig

ROLES = Role("question", ("question",)), Role("context", ("context",)), Role("answers", ("answers",), "answers")


@register("source", "cited")
class Cited(Source):
    """cited:FILE, conversations in the form that `rag ask` uses, from questions with a context and answers in it."""

    def parts(self, argument: str, config: DataSections) -> list[Part]:
        files = files_named(argument, config)
        rag = getattr(config, "rag", RagConfig())  # Under `eval`, only the task rag has this section.
        parts = file_parts(files, Reading(ROLES, encoding=config.data.encoding, keys=("context",)))
        key = [[file.sha256 for file in files], rag.instruction, rag.top_k]
        return [Part(key, partial(_read, parts, rag.instruction, rag.top_k))]


def _read(parts: list[Part], instruction: str, passages: int) -> Iterator[dict[str, str]]:
    records = [each.record for part in parts for each in part.read() if isinstance(each, Keyed)]
    return conversations(records, instruction, passages)
