"""How alike embeddings are, by `model.similarity`. Higher is nearer, so a distance is negated."""

import numpy as np
import scipy

from jaxformer.models.config import Similarity

_DISTANCES = {"euclidean": "euclidean", "manhattan": "cityblock"}  # By SciPy's names.


def scaled(vectors: np.ndarray, how: Similarity) -> np.ndarray:
    """What the functions below take. Cosines are the products of vectors of length 1."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12) if how == "cosine" else vectors


def of_all(first: np.ndarray, second: np.ndarray, how: Similarity) -> np.ndarray:
    """Each row of `first` with every row of `second`."""
    return -scipy.spatial.distance.cdist(first, second, _DISTANCES[how]) if how in _DISTANCES else first @ second.T


def of_pairs(first: np.ndarray, second: np.ndarray, how: Similarity) -> np.ndarray:
    """Each row of `first` with the same row of `second`."""
    if how in _DISTANCES:
        return -np.linalg.norm(first - second, 1 if how == "manhattan" else 2, axis=1)
    return (first * second).sum(1)
