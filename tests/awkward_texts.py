"""Seeded texts that tokenizers disagree on, and a comparison with AutoTokenizer on them."""

import json
import random
from pathlib import Path

from support import prose

PARTS = [" ", " ", "  ", "\n", "\t", "\r\n", "the", "The", "CAT", "dog", " river", "don't", "I'LL", "12345", ".", " ,"]
PARTS += [
    "é",
    "e\u0301",
    "Ünï",
    "İ",
    "ß",
    "ﬁ",
    "東京",
    "한글",
    "🙂",
    "👩‍🔬",
    "\x00",
    "\x07",
    "\u200b",
    "\xa0",
    "\u3000",
    "▁",
]
_random = random.Random(0)
TEXTS = [
    "",
    " ",
    "The cat sees a dog.",
    " the dog ",
    *("".join(_random.choices(PARTS, k=n % 9 + 1)) for n in range(150)),
]
SECONDS = [*_random.sample(TEXTS, len(TEXTS))]
SENTENCES = [*prose(200), "The CAT don't 12345 , é"]


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def assert_same(peer, ours, folder, has_types=False, framed=True):
    names = [name for name, id_ in ours.specials.items() if ours.show([id_]) == name][:6]
    marked = [text for name in names for text in (f"{name}the dog", f"a {name} the{name}\n{name} ")]
    theirs = peer("peer_tokenizers.read", str(folder), TEXTS, SECONDS, marked)
    bare = [ours.encode(text).tolist() for text in TEXTS]
    assert bare == theirs["bare"]
    assert [ours.encode_marked(text).tolist() for text in marked] == theirs["marked"]
    rows = [ours.frame(ids) for ids in bare] + [
        ours.frame(a, ours.encode(b)) for a, b in zip(bare, SECONDS, strict=True)
    ]
    assert not framed or [ids.tolist() for ids, _ in rows] == theirs["ids"]
    assert not has_types or [types.tolist() for _, types in rows] == theirs["types"]
    return [ours.decode(ids) for ids in bare], theirs["text"]
