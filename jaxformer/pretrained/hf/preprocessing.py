"""preprocessor_config.json: how transformers turns an image into pixels."""

from typing import Any, NamedTuple

from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.architecture import PREPROCESSOR, HfConfig, check_keys, not_understood

FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_READ = (
    *("size", "crop_size", "do_center_crop", "resample", "do_normalize", "image_mean", "image_std"),
    *("do_image_splitting", "max_image_size"),
)
_INERT = (
    *("image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb", "do_pad", "data_format"),
    *("default_to_square", "return_row_col_info", "device", "disable_grouping", "input_data_format", "return_tensors"),
)
_USUAL = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "pad_size": None, "use_square_size": False}


class ImageProcessor(NamedTuple):
    """The settings of a family that sees. Without the file, images get the size that the positions are for."""

    family: str
    kind: str  # Its class.
    defaults: HfConfig
    keys: tuple[str, ...] = (PREPROCESSOR,)

    def read(self, theirs: HfConfig) -> Flat:
        given = {key: value for key, value in theirs.get(PREPROCESSOR, {}).items() if value is not None}
        check_keys(given, (*_READ, *_INERT), _USUAL, PREPROCESSOR)
        its, side = self.defaults | given, theirs.get("vision_config", theirs).get("image_size", 224)
        if its["resample"] not in FILTERS:
            raise not_understood("resample", its["resample"], *FILTERS, file=PREPROCESSOR)
        mean, std = (its["image_mean"], its["image_std"]) if its.get("do_normalize", True) else (0.0, 1.0)
        ours: Flat = {"table_size": side, "filter": FILTERS[its["resample"]], "mean": _three(mean), "std": _three(std)}
        size = its.get("size", side)
        if "do_image_splitting" in its:
            height = width = its.get("max_image_size", {}).get("longest_edge", side)
            ours |= {"longest_edge": its.get("size", {}).get("longest_edge"), "tiles": its["do_image_splitting"]}
            ours["longest_edge"] = ours["longest_edge"] or 4 * height
        elif its.get("do_center_crop") and (shorter := _shortest_edge(size)):
            height, width = _shape(its.get("crop_size", side))
            ours["centre"] = max(height, width) / shorter
        else:
            height, width = _shape(size)
            if its.get("do_center_crop") and _shape(its.get("crop_size", side)) != (height, width):
                raise not_understood(f"size={size} with crop_size", its.get("crop_size"), file=PREPROCESSOR)
        ours |= {"image_size": height, "image_width": None if width == height else width}
        return {f"{self.family}.{name}": value for name, value in ours.items()}

    def write(self, ours: Flat) -> HfConfig:
        own = {path.removeprefix(f"{self.family}."): value for path, value in ours.items()}
        shape = {"height": own["image_size"], "width": own["image_width"] or own["image_size"]}
        its: HfConfig = {"image_processor_type": self.kind, "image_mean": own["mean"], "image_std": own["std"]}
        its |= {"resample": next(key for key, name in FILTERS.items() if name == own["filter"]), "do_convert_rgb": True}
        if "do_image_splitting" in self.defaults:
            its |= {"do_image_splitting": own["tiles"], "max_image_size": {"longest_edge": own["image_size"]}}
            return {PREPROCESSOR: its | {"size": {"longest_edge": own["longest_edge"] or own["image_size"]}}}
        shorter = own["centre"] and {"shortest_edge": round(max(shape.values()) / own["centre"])}
        return {PREPROCESSOR: its | {"size": shorter or shape, "do_center_crop": bool(shorter), "crop_size": shape}}


def _three(value: Any) -> list[float]:
    return [float(each) for each in (value if isinstance(value, list) else [value] * 3)]


def _shortest_edge(size: Any) -> int | None:
    return size if isinstance(size, int) else None if "longest_edge" in size else size.get("shortest_edge")


def _shape(size: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if not (size.get("height") and size.get("width")):
        raise not_understood("size", size, file=PREPROCESSOR)
    return size["height"], size["width"]
