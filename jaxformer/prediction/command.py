"""`predict`: checks every row of a file, then runs the model and writes the output a window of rows at a time."""

import base64
import contextlib
import itertools
import logging
import os
import tempfile
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.core.validate import flatten
from jaxformer.data import media
from jaxformer.data.records import ABSENT, Role, plain_name
from jaxformer.data.textfile import format_of
from jaxformer.data.values import EMBEDDED
from jaxformer.evaluation.columns import with_trained_columns
from jaxformer.evaluation.encoding import suggesting_trained_encoding
from jaxformer.evaluation.records import Item, Records
from jaxformer.evaluation.settings import EvalSettings
from jaxformer.evaluation.task import EvalJob, check_single_texts
from jaxformer.inference.generate import as_trained
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import date_used
from jaxformer.inference.request import Request
from jaxformer.parallel import hosts
from jaxformer.prediction.inputs import InputFile, InputRow, checked_path
from jaxformer.prediction.predictors import WINDOW, Predictor, predictor_of
from jaxformer.prediction.writers import Cells, Writer, writer_for
from jaxformer.training.progress import ProgressDisplay

logger = logging.getLogger(__name__)

_OF_SOME_MODELS: tuple[str, ...] = ("decode.", "prompt.template", "prompt.instruction", "prompt.chat", "prompt.system")
_OF_SOME_MODELS += ("prompt.date", "prompt.chat_template_kwargs", "eval.span_qa.")
_READING = ("data.fields.", "data.columns", "data.format", "data.encoding", "data.quoting", "data.media_dir")
FIELDS = ("seed", "eval.batch_size", "eval.max_tokens", *_READING, *_OF_SOME_MODELS)
_USUAL_ENDINGS = {".parquet": ".parquet", ".arrow": ".parquet", ".feather": ".parquet"}
_USUAL_ENDINGS |= dict.fromkeys((".json", ".jsonl", ".ndjson", ".conll", ".conllu"), ".jsonl")


@hosts.on_all("predict")
def predict(
    model: PathLike | LoadedModel,
    file: PathLike,
    output: PathLike | None = None,
    *,
    batch_size: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Writes the file's rows to `output` with the model's predictions in new columns, and returns a summary.

    `output` ends in .csv, .jsonl or .parquet. By default it is NAME.predictions.csv or the like, beside the file.
    `overrides` are fields such as data.fields.text, eval.max_tokens and decode.beams.
    """
    if not all(isinstance(each, str | os.PathLike) for each in (file, output or "")):
        raise UserError("predict takes the paths of files. For a list of texts, call the model that `load` gives.")
    path = checked_path(file)
    target = storage.Output(storage.path(output) if output else _beside(path), "Choose another --output.")
    writer_class = writer_for(target.file)
    if storage.absolute(target.file) == storage.absolute(path):
        raise UserError(f"The output would replace {path}, which is being read. Choose another --output.")
    hosts.run_on_main(target.check)

    fields = flatten(overrides or {}) | ({} if batch_size is None else {"eval.batch_size": batch_size})
    loaded, config, predictor = _prepared(model, fields)
    with suggesting_trained_encoding(loaded.run_folder):
        source = _input_of(path, loaded, config, predictor.roles)
        writer = writer_class(source)
        total, inputs = _survey(source, writer, loaded, config)
    names = _free_names(predictor.columns, writer.columns)
    logger.info("Reading %s.", ", ".join(f'the {role} from "{name}"' for role, name in inputs.items()))

    counts = Counter[str]()

    def windows() -> Iterator[list[Cells]]:
        stamp = None if source.format == "folder" else storage.stamp_of(path)
        for rows in source.windows(predictor.window):
            values = _predictions(rows, source, loaded, config, predictor, counts)
            yield [{**row.cells, **dict(zip(names, each, strict=True))} for row, each in zip(rows, values, strict=True)]
            progress.advance(counts["rows"], [])
        if counts["rows"] != total or (stamp and storage.stamp_of(path) != stamp):
            raise UserError(f"{path} changed while it was being read. Start again once it is complete.")

    with contextlib.closing(ProgressDisplay(0, total, hosts.is_first(), "row")) as progress:
        if hosts.is_first():
            with target.streaming() as stream:
                writer.write(stream.opened, dict(zip(names, predictor.columns.values(), strict=True)), windows())
        else:  # Every host runs the model.
            deque(windows(), maxlen=0)

    written = hosts.run_on_main(lambda: str(stream.file))
    warnings = [*_warnings(counts), *writer.warnings]
    for warning in warnings:
        logger.warning(warning)
    summary = {"model": loaded.name, "file": str(path), "output": written, "inputs": inputs, "columns": names}
    summary |= date_used(loaded, config.prompt.date) if config.prompt.chat else {}
    return (
        summary | {name: counts[name] for name in ("rows", "empty", "truncated", "cut_short")} | {"warnings": warnings}
    )


def _beside(path: Path) -> Path:
    if path.is_dir():
        return (folder := storage.absolute(path)).parent / f"{folder.name}.predictions.csv"
    ending = format_of(path)
    stem = path.name[:at] if ending and (at := path.name.lower().rfind(ending)) > 0 else path.stem
    return path.parent / f"{stem}.predictions{_USUAL_ENDINGS.get(ending, '.csv')}"


def _prepared(model: PathLike | LoadedModel, fields: dict[str, Any]) -> tuple[LoadedModel, EvalSettings, Predictor]:
    if "eval.task" in fields:
        raise UserError("eval.task has no effect here. The model's head decides what is predicted.")
    task = {"eval.task": "span_qa"} if any(path.startswith("eval.span_qa.") for path in fields) else {}
    request = Request.of(model, EvalSettings, fields | task, (*FIELDS, *task), chats_as_trained=True)
    loaded = request.load().metered()
    config = as_trained(loaded, request.config, fields)
    predictor = predictor_of(loaded, config)
    read = (*predictor.reads, *(f"data.fields.{role.name}" for role in predictor.roles))
    for path in fields:
        if path.startswith((*_OF_SOME_MODELS, "data.fields.")) and not path.startswith(read):
            roles = ", ".join(role.name for role in predictor.roles)
            raise UserError(f"{path} has no effect on {loaded.name}, whose {loaded.config.head} head reads: {roles}.")
    return loaded, config, predictor


def _input_of(path: Path, model: LoadedModel, config: EvalSettings, roles: tuple[Role, ...]) -> InputFile:
    trained = model.usage.trained_columns()
    # As in training, the column of the answers fills no other role.
    answers = {plain_name(name) for role, name in trained.items() if role not in {each.name for each in roles}}
    roles = tuple(
        role._replace(usual=tuple(name for name in role.usual if plain_name(name) not in answers) or role.usual)
        for role in roles
    )
    if not path.is_dir():
        config = with_trained_columns(config, str(path), trained, roles)
    # An error then names the column that the run had.
    roles = tuple(
        role._replace(usual=(name, *role.usual))
        if role.required and (name := trained.get(role.name, ABSENT)) != ABSENT
        else role
        for role in roles
    )
    return InputFile.of(path, config.data, roles)


def _survey(source: InputFile, writer: Writer, model: LoadedModel, config: EvalSettings) -> tuple[int, dict[str, str]]:
    """Counts the rows and finds the input columns. A bad row is refused now, and not after hours of work."""
    total, medium = 0, source.reading.medium
    for rows in source.windows(WINDOW):
        writer.survey([row.cells for row in rows])
        total += len(rows)
        for row in rows:
            if medium and row.fields and not (name := row.fields.get(medium.name, EMBEDDED)).startswith(EMBEDDED):
                try:
                    media.stamp_of(storage.path(name))
                except UserError as error:
                    raise UserError(f"{row.place}: {error} data.media_dir says where relative names start.") from None
    if not total:
        raise UserError(f"{source.path} has no rows to predict for.")
    if "pair" not in (inputs := source.columns_read(list(writer.columns))):
        check_single_texts(model, config, str(source.path))
    return total, inputs


def _free_names(wanted: Collection[str], taken: Collection[str]) -> list[str]:
    """If the file has one of the new columns' names, they all get a number, so that they still go together."""
    taken = {name.strip().casefold() for name in taken}
    numbered = ([f"{name}_{number}" for name in wanted] for number in itertools.count(2))
    return next(
        names for names in itertools.chain([list(wanted)], numbered) if taken.isdisjoint(map(str.casefold, names))
    )


def _predictions(
    rows: list[InputRow],
    source: InputFile,
    model: LoadedModel,
    config: EvalSettings,
    predictor: Predictor,
    counts: Counter[str],
) -> list[Any]:
    """The new columns' values for each row. It adds to the `counts`."""
    with tempfile.TemporaryDirectory(prefix="jaxformer-") as scratch:
        items = [Item(row.place, row.fields) for row in rows if row.fields]
        if medium := source.reading.medium:
            items = [_with_file(item, medium.name, Path(scratch, f"record-{n}")) for n, item in enumerate(items, 1)]
        job = EvalJob(model, config, Records(items, ""))
        values = list(predictor.run(job)) if items else []
    counts.update(rows=len(rows), empty=len(rows) - len(items), truncated=len(job.cut))
    counts["unreadable"] += job.unreadable(predictor.roles)
    if "stop_reason" in predictor.columns:
        counts["cut_short"] += sum(each[1] in ("length", "context") for each in values)
    filled = iter(values)
    return [next(filled) if row.fields else [None] * len(predictor.columns) for row in rows]


def _with_file(item: Item, role: str, spare: Path) -> Item:
    """With its image or clip as a file. One that the record itself holds is unpacked to `spare`."""
    if role not in item.fields:
        return item
    if is_held := (name := item.fields[role]).startswith(EMBEDDED):
        spare.write_bytes(base64.b64decode(name.removeprefix(EMBEDDED)))
    return Item(item.place, item.fields | {role: media.named(spare if is_held else name)[0]})


def _warnings(counts: Counter[str]) -> list[str]:
    texts = {
        "empty": "Rows with an empty input, which are kept with no prediction",
        "truncated": "Rows whose text was cut to the model's length, or to eval.max_tokens",
        "unreadable": "Rows with text that is not in the model's vocabulary",
        "cut_short": "Outputs that were cut short, by the model's context or by decode.max_new_tokens",
    }
    return [f"{text}: {counts[name]:,} of {counts['rows']:,}." for name, text in texts.items() if counts[name]]
