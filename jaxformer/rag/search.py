"""Ranking the allowed passages: by words, by embeddings, and by both."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from jaxformer.core.errors import from_extra
from jaxformer.rag.config import RagConfig

RANK_OFFSET = 60  # Of reciprocal rank fusion, as its authors set it.
FUSED_DEPTH = 100


def best(scores: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    """The indices of the top `count` scores within `among`. Ties keep their order."""
    candidates = scores[among]
    if len(among) > count:
        chosen = candidates >= np.partition(candidates, -count)[-count]
        among, candidates = among[chosen], candidates[chosen]
    return among[np.argsort(-candidates, kind="stable")[:count]]


class Bm25:
    """Lucene's BM25. Its statistics use only the allowed passages, or a ranking would leak words of the others."""

    def __init__(self, terms: Sequence[bytes], settings: RagConfig) -> None:
        self._settings, self._lengths = settings, np.array([len(each) // 8 for each in terms], int)
        ids, places = np.frombuffer(b"".join(terms), "<i8"), np.arange(len(terms), dtype=np.int32)
        order = np.argsort(ids)
        self._ids, self._places = ids[order], places.repeat(self._lengths)[order]

    def scores(self, query: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        k1, b, scores = self._settings.k1, self._settings.b, np.zeros(len(allowed))
        count, total = int(allowed.sum()), int(self._lengths @ allowed)
        for term, repeats in zip(*np.unique(query, return_counts=True), strict=True):
            places = self._places[np.searchsorted(self._ids, term) : np.searchsorted(self._ids, term, "right")]
            places, frequencies = np.unique(places[allowed[places]], return_counts=True)
            if len(places):
                rarity = math.log1p((count - len(places) + 0.5) / (len(places) + 0.5))
                damping = k1 * (1 - b + b * self._lengths[places] * (count / total))
                scores[places] += repeats * rarity * frequencies / (frequencies + damping)
        return scores

    def search(self, query: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
        scores = self.scores(query, allowed)
        return best(scores, np.flatnonzero(scores), count)


class Dense:
    def __init__(self, vectors: np.ndarray, settings: RagConfig) -> None:
        self._settings, self._vectors = settings, self._scaled(vectors, settings)
        # The nearest by L2 has the largest q.x - x.x / 2.
        self._offsets = np.einsum("ij,ij->i", vectors, vectors) / 2 * (settings.similarity == "l2")

    @staticmethod
    def _scaled(vectors: np.ndarray, settings: RagConfig) -> np.ndarray:
        cosine = settings.similarity in ("cosine", "auto")
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12) if cosine else vectors

    def search(self, query: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
        query, among = self._scaled(query, self._settings), np.flatnonzero(allowed)
        if self._settings.similarity == "l1":  # It is no product, so it has no clusters either.
            distances = scipy.spatial.distance.cdist(query[None], self._vectors, "cityblock")[0]
            return best(-distances, among, count)
        if self._settings.probes and len(among) > count:
            faiss = from_extra("faiss", "rag")
            bits = np.packbits(allowed, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
            # The fewer passages are allowed, the further their nearest lie.
            probes = math.ceil(self._settings.probes * len(allowed) / len(among))
            options = faiss.SearchParametersIVF(sel=selector, nprobe=probes)
            found = self._clusters.search(query[None], count, params=options)[1][0]
            if found.min() >= 0:  # Otherwise the clusters held too few, and -1 fills the rest.
                return found
        rows = among if len(among) < len(allowed) / 4 else slice(None)  # Copying a row costs more than scoring it.
        scores = np.zeros(len(allowed), np.float32)
        scores[rows] = self._vectors[rows] @ query - self._offsets[rows]
        return best(scores, among, count)

    @cached_property
    def _clusters(self) -> Any:
        faiss, (count, width) = from_extra("faiss", "rag"), self._vectors.shape
        metric = faiss.METRIC_L2 if self._settings.similarity == "l2" else faiss.METRIC_INNER_PRODUCT
        clusters = faiss.index_factory(width, f"IVF{math.isqrt(count)},Flat", metric)
        clusters.cp.min_points_per_centroid, clusters.cp.max_points_per_centroid = 1, 64
        clusters.train(self._vectors)
        clusters.add(self._vectors)
        return clusters


def fused(by_words: np.ndarray, by_meaning: np.ndarray, dense_weight: float, count: int) -> np.ndarray:
    scores: dict[int, float] = {}
    for ranking, weight in ((by_words, 1 - dense_weight), (by_meaning, dense_weight)):
        for rank, place in enumerate(ranking.tolist(), 1):
            scores[place] = scores.get(place, 0) + weight / (RANK_OFFSET + rank)
    return np.array(sorted(scores, key=lambda place: -scores[place])[:count], int)
