"""Orbax 0.12 takes an s3:// path for a local one when it writes arrays, although TensorStore has a driver for S3."""

import os
from functools import cache
from typing import Any


@cache
def enable() -> None:
    from orbax.checkpoint._src.serialization import tensorstore_utils

    local_spec = tensorstore_utils.build_kvstore_tspec

    def spec(directory: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        if not directory.startswith("s3://"):
            return local_spec(directory, *arguments, **options)
        built = local_spec(directory.removeprefix("s3:/"), *arguments, **options)
        if built["driver"] != "ocdbt":
            return _on_s3(built)
        built.pop("manifest", None)  # Only a disk needs another driver for it.
        return built | {"base": _on_s3(built["base"])}

    tensorstore_utils.build_kvstore_tspec = spec  # type: ignore[assignment]


def _on_s3(local: dict[str, Any]) -> dict[str, Any]:
    bucket, _, key = local["path"].removeprefix("/").partition("/")
    spec = {"driver": "s3", "bucket": bucket, "path": key}
    # The variables by which s3fs, which writes the other files, finds a store that is not Amazon's.
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": region}
    return spec
