"""The values of the config fields that choose a kernel."""

from typing import Literal

Quantization = Literal["none", "int8", "nf4"]
