"""Answers from a folder of documents: with citations, from the version in force, and only to those who may read it."""

from jaxformer.rag.assistant import Assistant, ask
from jaxformer.rag.indexing import index
from jaxformer.rag.log import audit, purge

__all__ = ["Assistant", "ask", "audit", "index", "purge"]
