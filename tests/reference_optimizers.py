"""SOAP and NorMuon in NumPy float64, for one matrix that lies as in the papers: a row for each output.

Each takes a sequence of gradients, and yields what a step at a rate of 1 subtracts from the weights.
"""

import numpy as np


def soap(gradients, b1=0.95, b2=0.95, shampoo_beta=0.95, frequency=10, max_side=10_000, eps=1e-8, first_bases=None):
    """Algorithms 3 and 4 of arXiv:2409.11321, so the momentum is not kept rotated.

    From the authors' code (nikhilvyas/SOAP) come the idle first step, the sorting before a QR, and the place of eps.
    """
    first, *rest = gradients
    covariances, is_rotated = [first @ first.T, first.T @ first], [size <= max_side for size in first.shape]
    covariances = [(1 - shampoo_beta) * each for each in covariances]
    bases = first_bases or [np.linalg.eigh(each)[1][:, ::-1] for each in covariances]
    bases = [bases[side] if is_rotated[side] else np.eye(first.shape[side]) for side in (0, 1)]
    m, v = np.zeros_like(first), np.zeros_like(first)
    yield np.zeros_like(first)
    for t, g in enumerate(rest, 1):
        left, right = bases
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * (left.T @ g @ right) ** 2
        yield np.sqrt(1 - b2**t) / (1 - b1**t) * left @ (left.T @ m @ right / (np.sqrt(v) + eps)) @ right.T
        for side, product in enumerate([g @ g.T, g.T @ g]):
            covariances[side] = shampoo_beta * covariances[side] + (1 - shampoo_beta) * product
            if is_rotated[side] and t % frequency == 0:
                order = np.argsort(-np.diag(bases[side].T @ covariances[side] @ bases[side]))
                v = v.take(order, side)
                bases[side] = np.linalg.qr(covariances[side] @ bases[side][:, order])[0]


def normuon(gradients, b1=0.95, b2=0.95, as_in_code=False, rms=0.2):
    """Algorithm 1 of arXiv:2510.05491.

    The authors' code (zichongli5/NorMuon) adds Nesterov's momentum, and keeps the norm of the orthogonalised matrix.
    Muon's factor for the shape then follows, here the one of arXiv:2502.16982.
    """
    m = v = 0.0
    for g in gradients:
        m = b1 * m + (1 - b1) * g
        x = b1 * m + (1 - b1) * g if as_in_code else m
        # On the singular values, a Newton-Schulz iteration is a polynomial.
        left, values, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        orthogonal = left * values @ right
        v = b2 * v + (1 - b2) * np.mean(orthogonal**2, axis=1, keepdims=True)
        normalised = orthogonal / (np.sqrt(v) + 1e-10)
        norm = np.sqrt(max(g.shape)) * np.linalg.norm(orthogonal) if as_in_code else np.sqrt(g.size)
        yield rms * norm / np.linalg.norm(normalised) * normalised
