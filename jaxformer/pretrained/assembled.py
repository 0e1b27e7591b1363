"""IMAGE_ENCODER+TEXT_MODEL: two pretrained models as the parts of one. Either may be left out, to start at random."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from jaxformer.checkpoints.stored import Arrays, Weights
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.core.settings import all_fields
from jaxformer.core.validate import Flat
from jaxformer.data.modalities import ImageConfig
from jaxformer.models import heads
from jaxformer.models.config import Head
from jaxformer.models.encoder_config import EncoderConfig
from jaxformer.models.fields import model_config, model_fields
from jaxformer.pretrained.inherited import OF_EMBEDDERS
from jaxformer.pretrained.model import Pretrained

FAMILIES = {"decoder": "vision_language", "encoder": "dual_encoder"}  # By the text model's.
OF_IMAGES = ("patches", "vision")
OF_TEXTS = ("embedding", "token_types", "ngrams", "encoder", "decoder", "readout*")


@dataclass(frozen=True)
class Joined:
    """The weights of an image encoder and of a text model, read as those of one model."""

    image: Weights | None
    text: Weights | None

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        of_image = {
            path: x for path, x in (self.image.shapes if self.image else {}).items() if path.startswith(OF_IMAGES)
        }
        return of_image | (self.text.shapes if self.text else {})

    def read(self, shapes: Arrays) -> dict[str, jax.Array]:
        arrays: dict[str, jax.Array] = {}
        for part, is_image in ((self.image, True), (self.text, False)):
            if part and (of_part := {path: x for path, x in shapes.items() if path.startswith(OF_IMAGES) == is_image}):
                arrays |= part.read(of_part)
        return arrays

    def identity(self, cache: Path) -> dict[str, str]:
        return {"sha256": record.digest([part and part.identity(cache) for part in (self.image, self.text)])}

    def address(self) -> str:
        return "+".join(part.address() if part else "" for part in (self.image, self.text))


def assembled(spec: str, image: Pretrained | None, text: Pretrained | None) -> Pretrained:
    """One model of an image encoder and a text model. A part that is None starts at random."""
    kind = text.fields["model.family"] if text else "decoder"
    if kind not in FAMILIES or not (image or text):
        raise UserError(f"{spec} must be an image encoder, a +, and a decoder or an encoder of texts.")
    fields: Flat = {"model.family": FAMILIES[kind], "model.dual_encoder.causal_text": kind == "decoder"}
    if kind == "decoder" and text:
        fields["model.embedding_pooling"] = "last"
    for family in FAMILIES.values() if image else ():
        fields |= {f"model.{family}.{path}": value for path, value in _encoder_fields(image).items()}  # type: ignore[arg-type]
    head: Head = "vocabulary" if kind == "decoder" else "embedding"
    return dataclasses.replace(
        text or Pretrained(spec, {}, head, (), None, None),
        spec=spec,
        fields={path: x for path, x in (text.fields if text else {}).items() if path not in OF_EMBEDDERS} | fields,
        head=head,
        labels=(),
        weights=Joined(*(part.weights if part else None for part in (image, text))),
        model_type=None,
        run=None,
        lacks=("projector", *heads.PARTS["embedding"], *(() if image else OF_IMAGES), *(() if text else OF_TEXTS)),
    )


def _encoder_fields(image: Pretrained) -> Flat:
    model = model_config(image.fields, image.head)
    tower = model.family.tower(model)
    if tower is None:
        raise UserError(f"{image.spec} has no image encoder. That comes first, before the + and the text model.")
    if tower.layer_changes or tower.full_attention_every or tower.no_position_every:
        raise UserError(f"The layers of {image.spec} differ, and those of an encoder beside a text model cannot.")
    family: Any = model.family.explicit(model)
    image_fields = {path: getattr(family, path) for path, _ in all_fields(ImageConfig)}
    known, tower_fields = dict(all_fields(EncoderConfig, "model.")), model_fields(tower)
    return image_fields | {
        path.replace("model.", "encoder.", 1): value for path, value in tower_fields.items() if path in known
    }
