"""Answers from a folder of documents: with citations, from the version in force, and only to those who may read it."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.rag.assistant import Assistant, ask
    from jaxformer.rag.indexing import index
    from jaxformer.rag.log import audit, purge

__all__ = ["Assistant", "ask", "audit", "index", "purge"]
__getattr__ = exports(__name__, {"assistant": "Assistant ask", "indexing": "index", "log": "audit purge"})
