"""A model with its weights on the devices, ready to run."""

import dataclasses
import itertools
import logging
import math
import operator
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxformer.checkpoints.usage import Usage
from jaxformer.core.errors import UserError
from jaxformer.data import media
from jaxformer.data.config import DataConfig
from jaxformer.data.examples import Example, padded
from jaxformer.data.files import File
from jaxformer.data.images import pixels_of, read_image
from jaxformer.inference import similarity
from jaxformer.inference.meter import Meter
from jaxformer.inference.windows import span_windows, tag_windows
from jaxformer.models.checks import with_verified_bias
from jaxformer.models.config import ModelConfig
from jaxformer.models.family import Lengths
from jaxformer.models.network import Network
from jaxformer.models.precision import resolved
from jaxformer.models.weights import Tree
from jaxformer.objectives.framing import prompted
from jaxformer.objectives.model import Features, Model
from jaxformer.objectives.pieces import present
from jaxformer.objectives.seq2seq import framed_source, laid_out, start_token, with_first_token
from jaxformer.objectives.task import Task
from jaxformer.parallel import spanning
from jaxformer.parallel.mesh import BATCH_AXES, one_device, sharding
from jaxformer.parallel.runtime import compiler_options
from jaxformer.parallel.target import target_of, tracing_on
from jaxformer.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Texts = str | Sequence[str]


@dataclass(frozen=True)
class _Framing:
    """The sections that an objective reads to make rows."""

    data: DataConfig
    model: ModelConfig
    objective: Any = None


@dataclass(frozen=True, eq=False)
class LoadedModel:
    config: ModelConfig
    params: Tree
    tokenizer: Tokenizer | None
    usage: Usage = Usage()
    name: str = "The model"
    mesh: jax.sharding.Mesh = field(default_factory=one_device)
    changes: tuple[tuple[str, str], ...] = ()  # The fields of its architecture that `load` overrode.
    run_folder: Path | None = None  # If it was loaded from a run.
    meter: Meter = field(default_factory=Meter)
    compiled: dict[Any, Any] = field(default_factory=dict)  # Executables and shortcut verdicts. Copies share them.
    draft: "LoadedModel | None" = None  # The one that decode.draft_model names, if it was given already loaded.
    _derived: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", resolved(self.config, target_of(self.mesh)))

    @property
    def derived(self) -> dict[str, Any]:
        """What has been made from these weights. It is forgotten once they are replaced, here or in a copy."""
        leaves, known = jax.tree.leaves(self.params), self._derived.get("leaves", ())
        if len(leaves) != len(known) or any(map(operator.is_not, leaves, known)):
            self._derived.clear()
            self._derived["leaves"] = leaves
        return self._derived

    @property
    def running_config(self) -> ModelConfig:
        """What compiled programs get. An expert's capacity would make a result depend on its batch."""
        return dataclasses.replace(with_verified_bias(self.config), capacity_factor=None, remat="none")

    @property
    def labels(self) -> tuple[str, ...]:
        return self.config.labels

    @property
    def module(self) -> nn.Module:
        return Network(self.config)

    @property
    def text(self) -> Tokenizer:
        """The tokenizer, for work that needs one."""
        if self.tokenizer is None:
            raise UserError(f"{self.name} came without a tokenizer, so it takes ids alone.")
        return self.tokenizer

    @property
    def unknown_id(self) -> int | None:
        """The id of text that the vocabulary lacks, if that id means nothing else."""
        tokenizer = self.tokenizer
        return None if tokenizer is None or tokenizer.unknown == tokenizer.bos else tokenizer.unknown

    @property
    def is_autoregressive(self) -> bool:
        return self.config.is_autoregressive

    @property
    def context(self) -> int:
        """Most tokens in a row. T5 names no limit."""
        return (self.config.max_positions or 2**31) - self.config.prompt_tokens

    @property
    def usual_tokens(self) -> int:
        """The length of the rows that the model was made for."""
        return self.usage.usual_tokens(self.config)

    @property
    def source_tokens(self) -> int | None:
        """The length that its sources are cut to. None if it goes on with its prompt, which is then never cut."""
        return self.usage.source_tokens or (self.usual_tokens if self.config.family.has_source else None)

    def framing(self, max_tokens: int | None = None) -> Task:
        """What an objective needs to make its rows, of the usual length unless `max_tokens` says otherwise."""
        return Task(_Framing(DataConfig(seq_len=max_tokens or self.usual_tokens), self.config), self.text, self.labels)

    def prompt_named(self, name: str | None) -> str:
        """What an embedding model puts before a "query", a "document" or another kind of text that it names."""
        config = self.config
        if config.head != "embedding" or name is None:
            if name is not None:
                raise UserError(f"{self.name} gives no embeddings, so it has no prompt named {name!r}.")
            return config.default_prompt if config.head == "embedding" else ""
        prompts = dict(dict(self.usage.sentence_settings).get("prompts", ()))
        prompts |= {"query": config.query_prompt, "document": config.document_prompt}
        if name not in prompts:
            raise UserError(f"{self.name} has no prompt named {name!r}. It has: {', '.join(sorted(prompts))}.")
        return prompts[name]

    def similarity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Of each embedding in `first` with each in `second`, by `model.similarity`. Higher is nearer."""
        how = self.config.similarity
        rows, columns = (similarity.scaled(np.atleast_2d(each), how) for each in (first, second))
        return similarity.of_all(rows, columns, how)

    def warn_of_cut(self, count: int, max_tokens: int | None) -> int:
        if count:
            logger.warning("Texts that were cut to %s's %s tokens: %s.", self.name, max_tokens, f"{count:,}")
        return count

    @property
    def row_multiple(self) -> int:
        """How many devices share a batch, whose rows must be a multiple of that."""
        return math.prod(self.mesh.shape[axis] for axis in BATCH_AXES)

    def tracing(self) -> AbstractContextManager[None]:
        """A context in which code is traced for the model's mesh and matmul precision."""
        return tracing_on(self.mesh, self.config.matmul_precision)

    def metered(self) -> "LoadedModel":
        """The same model, with a meter that starts now."""
        return dataclasses.replace(self, meter=Meter(self.mesh.local_devices))

    def __call__(
        self,
        texts: Texts | None = None,
        second: Texts | None = None,
        *,
        images: Any = None,
        max_tokens: int | None = None,
        prompt_name: str | None = None,
    ) -> np.ndarray:
        """Logits, or embeddings: of texts, or of the images at some paths. `second` has each text's pair or target.

        A long text is cut, or read in windows, as in training and in `eval`. `max_tokens` gives another length.
        `prompt_name`, such as "query" or "document", chooses an embedding model's prompt in place of its default one.
        """
        self.prompt_named(prompt_name)  # Refuses a name that this model lacks, whichever way the texts then go.
        if (texts is None) == (images is None) or (texts is None and second is not None):
            raise UserError("Give texts or images. `generate` asks a question about an image.")
        if max_tokens is not None and not 2 <= max_tokens <= self.context:
            raise UserError(f"max_tokens={max_tokens} must be from 2 to the {self.context:,} of {self.name}'s context.")
        if texts is None:
            return self.run(self.image_features(files := media.named(images), len(files)))
        if self.config.head == ("token" if second is None else "span"):
            return self._in_windows(self._pairs(texts, second), self.framing(max_tokens))
        return self.run(self.features(texts, second, max_tokens, prompt_name))

    def _in_windows(self, pairs: list[tuple[str, str | None]], framing: Task) -> np.ndarray:
        each = [tag_windows(framing, a) if b is None else span_windows(framing, a, b) for a, b in pairs]
        examples = [example for windows in each for example in windows.examples]
        self.warn_of_cut(sum(example.cut > 0 for example in examples), framing.seq_len)
        rows = zip(self.run(_batch_of(examples)), examples, strict=True)
        logits = (row[: len(example.arrays["inputs"])] for row, example in rows)
        whole = [join([next(logits) for _ in its_examples]) for its_examples, join in each]
        return np.stack([np.pad(row, [(0, max(map(len, whole)) - len(row)), (0, 0)]) for row in whole])

    def run(self, features: Features) -> np.ndarray:
        """Logits or embeddings for a batch: ids under "inputs", with any other features."""
        return spanning.whole(self.start(features))

    def start(self, features: Features) -> jax.Array:
        """`run` without waiting for the result."""
        return self.call(_forward, (), self.params, features)

    def image_features(self, files: Sequence[File], rows: int) -> Features:
        family: Any = self.config.family
        if family.modality != "image" or self.is_autoregressive:
            raise UserError(f"{self.name} does not classify or embed images.")
        pixels = np.stack(media.each(lambda file: pixels_of(read_image(file), family), files))
        return {"pixels": np.pad(pixels, [(0, rows - len(files))] + [(0, 0)] * 3)}

    def call(
        self, function: Callable[..., Any], static: tuple[Any, ...], *arrays: Any, donate: Any = (), options: Any = None
    ) -> Any:
        """function(config, *static, *arrays) on the mesh, compiled once for each shape. Every host makes the call."""
        leaves, layout = jax.tree.flatten(arrays)
        if self.mesh.size > 1:
            place = partial(spanning.from_each_host, sharding=sharding(self.mesh))
            leaves = [leaf if isinstance(leaf, jax.Array) else place(leaf) for leaf in leaves]
            arrays = jax.tree.unflatten(layout, leaves)
        shapes = tuple((x.shape, x.dtype, self.mesh.size > 1 and x.sharding) for x in leaves)
        key = self.config, function, static, layout, shapes
        if key not in self.compiled:
            started = time.perf_counter()
            config = self.running_config
            with self.tracing():
                lowered = jax.jit(partial(function, config, *static), donate_argnums=donate).lower(*arrays)
            usual = compiler_options(self.mesh.devices.flat[0].platform, False)
            self.compiled[key] = lowered.compile(usual | (options or {}))
            self.meter.compiling += time.perf_counter() - started
        return jax.block_until_ready(self.compiled[key](*arrays))  # Reading what could not be allocated may hang.

    def features(
        self, texts: Texts, second: Texts | None = None, max_tokens: int | None = None, prompt_name: str | None = None
    ) -> Features:
        """Rows padded on the right. A source, or a text that gets one output, is cut as in training."""
        pairs, tokenizer, config = self._pairs(texts, second), self.text, self.config
        if config.head in ("sequence", "embedding"):
            framing = self.framing(max_tokens)
            examples = [prompted(framing, self.prompt_named(prompt_name), *pair) for pair in pairs]
            self.warn_of_cut(sum(example.cut > 0 for example in examples), framing.seq_len)
            return _batch_of(examples)
        encoded = [(tokenizer.encode(a), None if b is None else tokenizer.encode(b)) for a, b in pairs]
        if self.is_autoregressive and (config.family.has_source or self.usage.ends_source or second is not None):
            return self._with_targets(encoded, max_tokens or self.source_tokens)
        if max_tokens:
            raise UserError(f"{self.name} gives logits for each token of a text, so max_tokens has no effect.")
        rows: list[tuple[Any, Any]]
        if self.is_autoregressive:
            rows = [([*self._opening, *ids], []) for ids, _ in encoded]
        else:
            rows = [tokenizer.frame(*pair) for pair in encoded]
        return _batch_of([Example({"inputs": ids, "types": types}, len(ids)) for ids, types in rows])

    @property
    def _opening(self) -> Sequence[int]:
        """What comes before a text that a language model goes on with."""
        return present(self.text.bos) if self.usage.opens_texts else self.text.template(False).before

    def _pairs(self, texts: Texts, second: Texts | None) -> list[tuple[str, str | None]]:
        if not self.config.family.takes_text_alone:
            raise UserError(f"{self.name} takes {self.config.family.modality}, and no text alone.")
        firsts, seconds = (
            [each] if isinstance(each, str) else list(each) for each in (texts, () if second is None else second)
        )
        if not firsts or (second is not None and len(firsts) != len(seconds)):
            raise UserError(
                f"There are {len(firsts)} texts and {len(seconds)} second texts. Give one of each for a row."
            )
        return list(itertools.zip_longest(firsts, seconds))

    def _with_targets(self, encoded: Sequence[tuple[np.ndarray, np.ndarray | None]], most: int | None) -> Features:
        tokenizer, family = self.text, self.config.family
        if family.has_source or self.usage.ends_source:
            sources = [framed_source(ids, tokenizer, most) for ids, _ in encoded]
            whole = [framed_source(ids, tokenizer) for ids, _ in encoded]
        else:  # To this model, a separator after the first text would make the second another document.
            whole = [[*self._opening, *ids] for ids, _ in encoded]
            sources = [ids[:most] for ids in whole]
        self.warn_of_cut(sum(map(operator.ne, sources, whole)), most)
        targets = [[*(() if ids is None else ids), *present(tokenizer.eos)] for _, ids in encoded]
        pairs = with_first_token(list(zip(sources, targets, strict=True)), self.config)
        source, target = (max(map(len, side)) for side in zip(*pairs, strict=True))
        lengths = Lengths(target, source) if family.has_source else Lengths(source + target - 1, predicted=target)
        return laid_out(pairs, family, start_token(self.config, tokenizer), lengths)


def _batch_of(examples: Sequence[Example]) -> Features:
    rows, types = ([example.arrays[name] for example in examples] for name in ("inputs", "types"))
    inputs, mask = padded(rows, length := max(map(len, rows)) or 1)
    features = {"inputs": inputs, "padding_mask": mask, "types": padded(types, length)[0]}
    if "pooling_mask" in examples[0].arrays:
        features["pooling_mask"] = padded([example.arrays["pooling_mask"] for example in examples], length)[0] != 0
    return features


def _forward(config: ModelConfig, params: Tree, features: Features) -> jax.Array:
    output = Model.of(config, params).read(features)
    return output.hidden if config.head == "embedding" else output.logits()
