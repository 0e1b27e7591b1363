"""preprocessor_config.json: how transformers turns an image into pixels."""

from typing import Any, NamedTuple

from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.keys import PREPROCESSOR, HfConfig, check_keys, unsupported

FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_READ = (
    *("size", "crop_size", "do_center_crop", "resample", "do_normalize", "image_mean", "image_std"),
    *("do_image_splitting", "max_image_size"),
)
_IGNORED = (
    *("image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb", "do_pad", "data_format"),
    *("default_to_square", "return_row_col_info", "device", "disable_grouping", "input_data_format", "return_tensors"),
)
_FIXED = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "pad_size": None, "use_square_size": False}


class ImageProcessor(NamedTuple):
    """The image settings of a model family. Without the file, images get the size that the positions are for."""

    family: str
    kind: str  # Its class.
    defaults: HfConfig
    keys: tuple[str, ...] = (PREPROCESSOR,)

    def read(self, hf_config: HfConfig) -> Flat:
        given = {key: value for key, value in hf_config.get(PREPROCESSOR, {}).items() if value is not None}
        check_keys(given, (*_READ, *_IGNORED), _FIXED, PREPROCESSOR)
        stored, side = self.defaults | given, hf_config.get("vision_config", hf_config).get("image_size", 224)
        if stored["resample"] not in FILTERS:
            raise unsupported("resample", stored["resample"], *FILTERS, file=PREPROCESSOR)
        mean, std = (stored["image_mean"], stored["image_std"]) if stored.get("do_normalize", True) else (0.0, 1.0)
        fields: Flat = {"table_size": side, "mean": _three(mean), "std": _three(std)}
        fields["filter"], size = FILTERS[stored["resample"]], stored.get("size", side)
        if "do_image_splitting" in stored:
            height = width = stored.get("max_image_size", {}).get("longest_edge", side)
            fields["tiles"] = stored["do_image_splitting"]
            fields["longest_edge"] = stored.get("size", {}).get("longest_edge") or 4 * height
        elif stored.get("do_center_crop") and (shorter := _shortest_edge(size)):
            height, width = _shape(stored.get("crop_size", side))
            if height != width:  # We would resize by the side that limits the crop, and they by the shorter one.
                raise unsupported(f"size={size} with crop_size", stored["crop_size"], file=PREPROCESSOR)
            fields["centre"] = height / shorter
        else:
            height, width = _shape(size)
            if stored.get("do_center_crop") and _shape(stored.get("crop_size", side)) != (height, width):
                raise unsupported(f"size={size} with crop_size", stored.get("crop_size"), file=PREPROCESSOR)
        fields |= {"image_size": height, "image_width": None if width == height else width}
        return {f"{self.family}.{name}": value for name, value in fields.items()}

    def write(self, fields: Flat) -> HfConfig:
        image = {path.removeprefix(f"{self.family}."): value for path, value in fields.items()}
        shape = {"height": image["image_size"], "width": image["image_width"] or image["image_size"]}
        stored: HfConfig = {"image_processor_type": self.kind, "image_mean": image["mean"], "image_std": image["std"]}
        resample = next(key for key, name in FILTERS.items() if name == image["filter"])
        stored |= {"resample": resample, "do_convert_rgb": True}
        if "do_image_splitting" in self.defaults:
            stored |= {"do_image_splitting": image["tiles"], "max_image_size": {"longest_edge": image["image_size"]}}
            return {PREPROCESSOR: stored | {"size": {"longest_edge": image["longest_edge"] or image["image_size"]}}}
        shorter = image["centre"] and {"shortest_edge": round(max(shape.values()) / image["centre"])}
        return {PREPROCESSOR: stored | {"size": shorter or shape, "do_center_crop": bool(shorter), "crop_size": shape}}


def _three(value: Any) -> list[float]:
    return [float(each) for each in (value if isinstance(value, list) else [value] * 3)]


def _shortest_edge(size: Any) -> int | None:
    return size if isinstance(size, int) else None if "longest_edge" in size else size.get("shortest_edge")


def _shape(size: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if not (size.get("height") and size.get("width")):
        raise unsupported("size", size, file=PREPROCESSOR)
    return size["height"], size["width"]
