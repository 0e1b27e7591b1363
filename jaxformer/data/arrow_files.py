"""Parquet, and the Arrow files that Hugging Face's `save_to_disk` and pandas' `to_feather` write."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.core.errors import UserError, from_extra
from jaxformer.data.label_names import names_in
from jaxformer.data.records import LabelNames, Reading, find
from jaxformer.data.textfile import Placed, head_of, open_bytes
from jaxformer.data.whole_rows import WholeRows


def read_parquet(path: Path, reading: Reading) -> Placed:
    parquet = from_extra("pyarrow.parquet", "parquet")
    with _explained(path, "Parquet"), storage.reading(path) as file:
        table = parquet.ParquetFile(file)
        yield from _rows(table.iter_batches(1024, columns=_columns(table.schema_arrow, reading, path)))


def read_arrow(path: Path, reading: Reading) -> Placed:
    ipc = from_extra("pyarrow.ipc", "parquet")
    with _explained(path, "Arrow"), open_bytes(path) as file:
        if head_of(path).startswith(b"ARROW1"):
            table = ipc.open_file(file)
            batches: Iterable[Any] = map(table.get_batch, range(table.num_record_batches))
        else:
            table = batches = ipc.open_stream(file)
        columns = _columns(table.schema, reading, path)
        yield from _rows(batch.select(columns) for batch in batches)


def schema_of(path: Path, format_: str) -> Any:
    parquet, ipc = from_extra("pyarrow.parquet", "parquet"), from_extra("pyarrow.ipc", "parquet")
    if format_ == "parquet":
        with _explained(path, "Parquet"), storage.reading(path) as file:
            return parquet.read_schema(file)
    with _explained(path, "Arrow"), open_bytes(path) as file:
        return (ipc.open_file if head_of(path).startswith(b"ARROW1") else ipc.open_stream)(file).schema


def with_schema_names(beside: LabelNames, path: Path, format_: str) -> LabelNames:
    """Adds the label names that `datasets` keeps in a file's schema."""
    schema = schema_of(path, format_)
    try:
        own = dict(
            names_in(json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features"))
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"The features in {path} cannot be read ({error}). Set data.label_names=False.") from None
    if field := next((field for field in own if beside.get(field, own[field]) != own[field]), None):
        raise UserError(
            f"{path} names its {field} {own[field][:20]}, and the data set's README.md or dataset_info.json says"
            f" {beside[field][:20]}. Correct one of them, or set data.label_names=False."
        )
    return beside | own


def _columns(schema: Any, reading: Reading, path: Path) -> list[str]:
    """Those that fill a role, or all of them if whole rows are read."""
    is_struct = from_extra("pyarrow.types", "parquet").is_struct
    names = {each.name: dict.fromkeys(x.name for x in each.type) if is_struct(each.type) else None for each in schema}
    try:
        used = list(dict.fromkeys(filter(None, (find(role, names, "column") for role in reading.roles))))
    except UserError as error:
        raise UserError(f"{path} {error}") from None
    return list(names) if isinstance(reading, WholeRows) or reading.keeps_all_columns else used


def _rows(batches: Iterable[Any]) -> Placed:
    records = (row for batch in batches for row in batch.to_pylist())
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


@contextlib.contextmanager
def _explained(path: Path, format_: str) -> Iterator[None]:
    arrow = from_extra("pyarrow", "parquet")
    try:
        yield
    except (arrow.ArrowException, OSError) as error:
        head_of(path)  # It has a better message for a file that Git has not fetched.
        raise UserError(f"{path} cannot be read as {format_}: {error}") from None
