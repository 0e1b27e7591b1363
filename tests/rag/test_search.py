import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import prose

from jaxformer.rag import search
from jaxformer.rag.config import RagConfig
from jaxformer.rag.terms import term_ids, terms_of


@pytest.mark.parametrize("share", [1, 0.3])
def test_bm25_is_that_of_bm25s_over_just_the_allowed_passages(share):
    import bm25s

    texts, query = prose(80), "small cats and the river cat"
    allowed = np.random.default_rng(0).random(80) < share
    ours = search.Bm25([term_ids(text, "english").tobytes() for text in texts], RagConfig())
    theirs = bm25s.BM25(k1=0.9, b=0.4, method="lucene")
    theirs.index([terms_of(texts[at], "english") for at in np.flatnonzero(allowed)], show_progress=False)
    scores = ours.scores(term_ids(query, "english"), allowed)
    np.testing.assert_allclose(scores[allowed], theirs.get_scores(terms_of(query, "english")), rtol=1e-5)
    assert not scores[~allowed].any()


@pytest.mark.parametrize(("probes", "share"), [(None, 0.5), (None, 0.1), (1000, 0.5)])
@pytest.mark.parametrize("similarity", ["cosine", "dot", "l2"])
def test_dense_search_finds_the_nearest_allowed(similarity, probes, share):
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(500, 8)) * rng.uniform(0.3, 3, (500, 1))).astype(np.float32)
    query, allowed = rng.normal(size=8).astype(np.float32), rng.random(500) < share
    distances = {"cosine": "cosine", "l2": "euclidean", "dot": lambda a, b: -a @ b}
    order = np.argsort(cdist([query], vectors, distances[similarity])[0])
    dense = search.Dense(vectors, RagConfig(similarity=similarity, probes=probes))
    assert dense.search(query, allowed, 10).tolist() == order[allowed[order]][:10].tolist()


@pytest.mark.parametrize("probes", [None, 1])
@pytest.mark.parametrize(("readable", "wanted"), [(0, 5), (3, 5), (400, 300)])
def test_no_slot_is_empty_or_filled_twice(probes, readable, wanted):
    vectors, allowed = np.random.default_rng(0).normal(size=(400, 4)).astype(np.float32), np.arange(400) < readable
    found = search.Dense(vectors, RagConfig(probes=probes)).search(vectors[0], allowed, wanted)
    assert len(set(found) & set(range(readable))) == len(found) == min(readable, wanted)


def test_fusion_prefers_what_both_rank_well():
    words, meaning = np.array([1, 2, 3]), np.array([4, 2, 5])
    assert search.fused(words, meaning, 0.5, 3).tolist() == [2, 1, 4]
    assert search.fused(words, meaning, 1.0, 3).tolist() == [4, 2, 5]
