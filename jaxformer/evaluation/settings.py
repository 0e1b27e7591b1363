"""The sections that scoring a task reads."""

from dataclasses import dataclass, field

from jaxformer.data.config import DataConfig
from jaxformer.evaluation.config import EvalConfig
from jaxformer.inference.settings import InferenceSettings
from jaxformer.models.config import ModelConfig


@dataclass(frozen=True)
class EvalSettings(InferenceSettings):
    """What `eval` can be told. In training, a task gets the root config, which extends this."""

    model: ModelConfig = field(default_factory=ModelConfig)  # Its family decides if a record is a text or an image.
    data: DataConfig = field(default_factory=DataConfig)  # How files are read.
    eval: EvalConfig = field(default_factory=EvalConfig)
