"""A Hugging Face folder or hub model, in our terms. Nothing in it is executed."""

import contextlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from jaxformer import storage
from jaxformer.checkpoints.migration import as_hashed
from jaxformer.core import registry
from jaxformer.core.errors import UserError
from jaxformer.core.record import digest
from jaxformer.core.validate import Flat
from jaxformer.data.files import identify
from jaxformer.models.config import Head
from jaxformer.models.fields import model_config
from jaxformer.pretrained.hf import hub
from jaxformer.pretrained.hf.attention_direction import read_direction
from jaxformer.pretrained.hf.classifiers import labels_of, read_problem, without_closing_padding
from jaxformer.pretrained.hf.dense import dense_files, dense_tensors
from jaxformer.pretrained.hf.hf_model import HfModel, hf_model_of
from jaxformer.pretrained.hf.keys import GENERATION, PREPROCESSOR, HfConfig, unsupported
from jaxformer.pretrained.hf.names import HfTensor
from jaxformer.pretrained.hf.sentence import changed_from_default, read_sentence_model, shorter_limit
from jaxformer.pretrained.hf.spoken import read_spoken
from jaxformer.pretrained.hf.tensors import Shape, TensorFiles, weight_files
from jaxformer.pretrained.inherited import OF_EMBEDDERS
from jaxformer.tokenization.files import read_folder


class Imported:
    """Making one reads the settings and the tokenizer. The weights wait until they are asked for."""

    def __init__(self, spec: str, folder: Path, hub_id: str | None = None) -> None:
        self.spec, self.folder, self.hub_id = spec, folder, hub_id
        with self._naming():
            self.hf_config = storage.read_json(folder / "config.json") or {}
            self.hf_model = hf_model = _described(self.hf_config)
            self.hf_config |= _beside(folder)
            self.sentence = read_sentence_model(folder)
            pooling = changed_from_default(self.sentence.fields)
            self.head: Head = "embedding" if pooling else _head_of(hf_model, self.hf_config)
            self.labels = labels_of(self.hf_config, self.head)
            is_causal = self.hf_config.pop("is_causal", None)
            try:
                self.fields = under_model(hf_model.read(self.hf_config) | pooling)
                self.decoding = hf_model.decoding(self.hf_config)
            except (TypeError, AttributeError) as error:
                raise UserError(f"config.json has a value of the wrong kind ({error}).") from None
            self.fields |= under_model(read_problem(self.hf_config, self.head, self.labels))
            self.fields |= under_model(read_direction(is_causal, model_config(self.fields, self.head)))
            self.model = model_config(self.fields, self.head)
            activation = self.model.activation.option_name
            if self.head == "vocabulary" and hf_model.head_activation not in (None, activation):
                raise unsupported("a language model's head beside hidden_act", self.hf_config.get("hidden_act"), "gelu")
            rows = self.model.vocab_size if hf_model.has_spare_tokens else None
            self.tokenizer_model = read_folder(
                folder, self.hf_config.get("bos_token_id"), self.hf_config.get("eos_token_id"), rows
            )
            of_text = self.hf_config.get("text_config") or self.hf_config
            if self.tokenizer_model and self.head == "sequence" and self.model.family.pooling == "last":
                self.tokenizer_model = without_closing_padding(self.tokenizer_model, of_text.get("pad_token_id"))
            # Its ways to sample are not taken: generation is greedy unless the user says otherwise.
            ends = ((self.hf_config.get("text_config") or {}) | self.hf_config | self.hf_config[GENERATION]).get(
                "eos_token_id"
            )
            self.stop_tokens = tuple(id_ for id_ in (ends if isinstance(ends, list) else [ends]) if type(id_) is int)
            is_speech = self.model.family.modality == "audio"
            self.language, self.translates = read_spoken(self.hf_config) if is_speech else (None, False)
            self.dtype = self.hf_config.get("dtype") or self.hf_config.get("torch_dtype")
            self.max_tokens, self.source_tokens = self._lengths()

    def _lengths(self) -> tuple[int | None, int | None]:
        """What texts and sources are cut to. transformers cuts a classifier's at the limit of its tokenizer."""
        settings, positions = storage.read_json(self.folder / "tokenizer_config.json") or {}, self.model.max_positions
        noted = settings.get("jaxformer_lengths", {})
        limit = shorter_limit(settings.get("model_max_length"), positions) if self.head == "sequence" else None
        return self.sentence.max_tokens(positions, limit or noted.get("max_tokens")), noted.get("source_tokens")

    @cached_property
    def files(self) -> list[Path]:
        folder = hub.fetch(self.hub_id, self.folder.name, weights=True) if self.hub_id else self.folder
        with self._naming():
            return [*weight_files(folder), *dense_files(folder, self.sentence.dense)]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        with self._naming():
            return {path: self._stored.shape_of(tensor) for path, tensor in self._tensors.items()}

    def read(self, shapes: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        return self._stored.on_devices(self._tensors, shapes)

    def identity(self, cache: Path) -> dict[str, str]:
        if self.hub_id:
            return {"commit": self.folder.name}
        hashes = [file.sha256 for file in identify({file: storage.stamp_of(file) for file in self.files}, cache)]
        # Stored runs hold hashes from before these were read. A run's config and an evaluation's key have them.
        fields = {
            path: value for path, value in self.fields.items() if path not in (*OF_EMBEDDERS, "model.multi_label")
        }
        return {"sha256": digest([hashes, as_hashed(fields), self.labels])}

    def address(self) -> str:
        return f"{self.hub_id}@{self.folder.name}" if self.hub_id else str(storage.absolute(self.folder))

    @cached_property
    def _stored(self) -> TensorFiles:
        prefixes = f"{self.hf_model.prefix}.", self.hf_model.prefix_under(self.head)
        return TensorFiles(self.files, prefixes, self.sentence.dense)

    @cached_property
    def _tensors(self) -> dict[str, HfTensor]:
        hf_model, stored = self.hf_model, self._stored
        stored.unstack(hf_model.stacked_experts)
        if hf_model.bias_buffer:
            stored.as_vector(hf_model.bias_buffer, self.model.vocab_size or 0)
        present, copies = set(stored.shapes), dict(hf_model.copies)
        embedding = str(hf_model.weights.get("embedding"))
        if self.model.tie_embeddings:
            copies[hf_model.readout] = embedding
        for copy, original in copies.items():
            if copy in present and original not in present:
                stored.alias(original, copy)
            elif copy in present and not stored.equal(copy, original):
                raise UserError(f"Its settings make {copy} the same as {original}, but the stored values differ.")
            present = (present - {copy}) | ({original} if copy in present else set())
        if (
            self.hf_config.get("tie_word_embeddings")
            and not self.model.tie_embeddings
            and embedding in present
            and hf_model.readout not in present
        ):
            stored.alias(hf_model.readout, embedding)
            present.add(hf_model.readout)

        of_dense = dense_tensors(self.sentence.dense)
        tensors = {path: tensor for path, tensor in of_dense.items() if tensor.names[0] in present}
        heads = hf_model.head_weights.get(self.head, {}), hf_model.head_weights.get("vocabulary", {})
        for table in (hf_model.weights, *heads):
            for path, tensor in hf_model.tensors(table, self.model, self.hf_config):
                if present >= set(tensor.names) and tensor not in tensors.values():
                    tensors[path] = tensor
        left = present - {name for tensor in tensors.values() for name in tensor.names}
        if unknown := sorted(
            name for name in left if not any(fnmatchcase(name, each) for each in hf_model.ignored_weights)
        ):
            raise UserError(
                f"It has {len(unknown)} weights that a {hf_model.option_name} with these settings has no place for:"
                f" {', '.join(unknown[:4])}."
            )
        return tensors

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(str(error) if str(error).startswith(self.spec) else f"{self.spec}: {error}") from None


def under_model(fields: Flat) -> Flat:
    return {f"model.{path}": value for path, value in fields.items()}


def _beside(folder: Path) -> HfConfig:
    """transformers 5 keeps a processor's part within the processor's own file."""
    processor = storage.read_json(folder / "processor_config.json") or {}
    front = processor.get("image_processor") or processor.get("feature_extractor")
    return {
        PREPROCESSOR: front or storage.read_json(folder / PREPROCESSOR) or {},
        GENERATION: storage.read_json(folder / GENERATION) or {},
    }


def _described(hf_config: HfConfig) -> HfModel:
    if not hf_config:
        raise UserError("It has no config.json, so it is neither a run nor a Hugging Face model.")
    known = registry.options("hf_model").get(str(hf_config.get("model_type")), HfModel)
    if any(key in hf_config and key not in known.ignored_keys for key in ("auto_map", "custom_pipelines")):
        raise UserError("config.json names Python code that comes with the model, and jaxformer runs none.")
    return hf_model_of(hf_config.get("model_type"))


def _head_of(hf_model: HfModel, hf_config: HfConfig) -> Head:
    names: Any = hf_config.get("architectures") or [next(iter(hf_model.classes))]
    if not isinstance(names, list) or names[0] not in list(hf_model.classes):
        raise unsupported("architectures", names, *hf_model.classes)
    return hf_model.classes[names[0]]
