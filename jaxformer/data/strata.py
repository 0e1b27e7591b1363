"""A stratified split: the same share of each class is held out.

It picks whole buckets of hashes, as the plain split does, so records with the same input still stay on one side.
"""

import json
from collections import Counter, defaultdict

import numpy as np

Stratum = str | int  # A class, or the number of a source.


def strata_of(document: str) -> set[str]:
    """A record's classes. Having none of several labels counts as one more."""
    label = json.loads(document).get("label", "")
    return {each.casefold() for each in (label if isinstance(label, list) else [label])} or {""}


def stratified_buckets(contents: dict[int, Counter[Stratum]], share: float) -> list[int]:
    """The buckets to hold out, given the records that each has of each class and of each source.

    The rarest class chooses first, as in iterative stratification. Every class and source keeps a record to train on.
    """
    left, buckets_of = Counter[Stratum](), defaultdict[Stratum, list[int]](list)
    for bucket in sorted(contents):
        left.update(contents[bucket])
        for stratum in contents[bucket]:
            buckets_of[stratum].append(bucket)
    classes = [name for name in left if isinstance(name, str) and len(buckets_of[name]) > 1]
    classes.sort(key=lambda name: (left[name], buckets_of[name][0], name))
    quotas = _quotas(np.array([left[name] for name in classes]), share)
    needed, settled, held = Counter[Stratum](dict(zip(classes, quotas, strict=True))), set[Stratum](), set[int]()
    for name in classes:
        settled.add(name)
        for bucket in buckets_of[name]:
            if needed[name] <= 0:
                break
            counts = contents[bucket].items()
            fits = all(n < left[each] and (each not in settled or n < 2 * needed[each]) for each, n in counts)
            if fits and bucket not in held:
                held.add(bucket)
                left.subtract(contents[bucket])
                needed.subtract(contents[bucket])
    return sorted(held)


def _quotas(counts: np.ndarray, share: float) -> list[int]:
    """At least one record of each class, unless the classes are so small that this would double what is held out."""
    quotas = np.rint(share * counts).clip(1)
    if quotas.sum() > 2 * share * counts.sum():
        quotas = np.diff(np.ceil(share * counts.cumsum()), prepend=0)
    return quotas.astype(int).tolist()
