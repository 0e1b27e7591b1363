"""Which passages a person may be shown on a day. Nothing else is ever scored."""

import datetime
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from jaxformer.core.errors import UserError, suggestion
from jaxformer.rag.config import EVERYONE, RagConfig
from jaxformer.rag.holding import holds
from jaxformer.rag.metadata import FIELDS, Metadata, endings, group_names, key_of
from jaxformer.rag.store import Content

_NEVER = "~"  # Sorts after every date.


class Access:
    def __init__(self, content: Content, settings: RagConfig) -> None:
        documents, default = content.documents, group_names(settings.default_groups)
        self._owners, self._readers = content.owners, defaultdict(list)
        for place, each in enumerate(documents):
            for group in default if each.groups is None else each.groups:
                self._readers[group].append(place)
        # A version ends its predecessor for everyone, even for those who may not read it.
        self._superseded = np.array([_NEVER if day is None else day for day in endings(documents)], str)
        self._first = np.array([each.effective or "" for each in documents], str)
        self._last = np.array([each.expires or _NEVER for each in documents], str)
        self._matching = _matching(documents, settings.where)
        self._free = lru_cache(1)(lambda today: np.array([not each for each in holds(documents, today)], bool))
        self._usable = lru_cache(16)(self._computed)
        self.stale = np.zeros(len(documents), bool)  # Those whose files are no longer as they were indexed.

    def allowed(self, groups: Sequence[str], day: str) -> np.ndarray:
        """For each passage."""
        return (self.usable(groups, day) & ~self.stale)[self._owners]

    def usable(self, groups: Sequence[str], day: str) -> np.ndarray:
        """For each document, as it was indexed."""
        return self._usable(tuple(groups), day) & self._free(datetime.date.today().isoformat())

    def _computed(self, groups: tuple[str, ...], day: str) -> np.ndarray:
        readable = np.zeros(len(self._first), bool)
        for group in (EVERYONE, *groups):
            readable[self._readers.get(group, [])] = True
        in_force = (self._first <= day) & (day <= self._last) & (day < self._superseded)
        return readable & in_force & self._matching


def _matching(documents: Sequence[Metadata], where: Sequence[str]) -> np.ndarray:
    """Whether each document has, for every key in `where`, one of the values given for it."""
    accepted = defaultdict(set)
    for key, _, value in (pair.partition("=") for pair in where):
        accepted[key_of(key)].add(value.strip().casefold())
    for key in accepted:
        if documents and not any(each.values(key) for each in documents):
            known = sorted(
                {name for each in documents for name in ("document", *FIELDS, *each.other) if each.values(name)}
            )
            raise UserError(
                f"rag.where names {key}, which no document has.{suggestion(key, known)} They have: {', '.join(known)}."
            )
    return np.array(
        [all(values & set(map(str.casefold, x.values(key))) for key, values in accepted.items()) for x in documents],
        bool,
    )
