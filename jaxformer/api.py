"""What the commands do, as functions. Each returns the dict that its command prints with --json."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.core.errors import UserError, from_extra
from jaxformer.core.load import ConfigLike
from jaxformer.core.validate import flatten
from jaxformer.data.public import fetch_missing
from jaxformer.evaluation import command
from jaxformer.evaluation.encoding import suggesting_trained_encoding
from jaxformer.evaluation.folder import RESULT, EvalFolder
from jaxformer.inference.model import LoadedModel
from jaxformer.parallel import hosts
from jaxformer.pretrained.configured import PathLike
from jaxformer.rag import store
from jaxformer.rag.calibration import calibrated
from jaxformer.rag.config import RagConfig
from jaxformer.rag.settings import configured
from jaxformer.reporting.card import card_text, keep_words
from jaxformer.reporting.figures import PlotOptions
from jaxformer.reporting.formats import arm_records, trial_records
from jaxformer.reporting.output import checked_page, page_at
from jaxformer.reporting.page import ENDINGS, content_of
from jaxformer.reporting.plots import reliability
from jaxformer.sweeps import stacking
from jaxformer.sweeps.comparison import compare
from jaxformer.sweeps.earlier import with_earlier
from jaxformer.sweeps.experiment import Experiment, load_experiment
from jaxformer.sweeps.folder import plan_in_folder
from jaxformer.sweeps.listing import list_trials
from jaxformer.sweeps.local import Local
from jaxformer.sweeps.outcomes import Results
from jaxformer.sweeps.paired import compare_evaluations
from jaxformer.sweeps.results import read_results
from jaxformer.sweeps.runner import Executor, Launch
from jaxformer.sweeps.slurm import Slurm
from jaxformer.sweeps.versions import edits_since
from jaxformer.training import reproduction
from jaxformer.training.contamination import run_of, with_trained_count
from jaxformer.training.held_out_sets import corpora_of_sets
from jaxformer.training.inputs import corpus_of
from jaxformer.training.load import typed_overrides
from jaxformer.training.resolve import resolve
from jaxformer.training.resume import OnChange
from jaxformer.training.trainer import Trainer
from jaxformer.training.workdir import name_of

Overrides = Mapping[str, Any] | None


@hosts.on_all("train")
def train(
    config: ConfigLike,
    workdir: PathLike | None = None,
    *,
    overrides: Overrides = None,
    start_from: str | None = None,
    on_change: OnChange = None,
) -> dict[str, Any]:
    """Trains one run, resumes it, or returns its stored result.

    `start_from` is RUN@STEP. `on_change` says what to do if the data or the source has changed since the folder was
    started. A run that diverges, fails or is stopped says so in `status`; a mistake in the input raises UserError.
    """
    trainer = Trainer(config, workdir, overrides=overrides, start_from=start_from, on_change=on_change)
    return stacking.fit(trainer)[0]  # The folder may be that of a sweep's stacked trial.


@hosts.on_all("sweep")
def sweep(
    experiment: Experiment | PathLike,
    workdir: PathLike | None = None,
    *,
    overrides: Overrides = None,
    seeds: Sequence[int] | str | None = None,
    max_seeds: int | None = None,
    metric: str | None = None,
    margin: float | None = None,
    solved: float | None = None,
    reach: float | None = None,
    on_change: OnChange = None,
    earlier: bool = False,
    dry_run: bool = False,
    executor: str = "local",
    parallel: int | None = None,
    stack: int | None = None,
    slurm: Overrides = None,
    max_jobs: int | None = None,
    trial: int | None = None,
) -> dict[str, Any]:
    """Runs every unfinished trial of an experiment, and reports.

    `seeds`, `max_seeds`, `metric`, `margin`, `solved` and `reach` take the place of the experiment's.
    `earlier` adds to the report the versions of each arm that an edit has set aside.
    `dry_run` only checks the trials and lists them, and `trial` runs the one of that number. `parallel` and `stack` are
    for the "local" executor. `slurm` has sbatch's options for the "slurm" one, which runs `max_jobs` at once.
    """
    runs = _executor(executor, parallel, stack, slurm, max_jobs)
    name = name_of(experiment, "")
    if not isinstance(experiment, Experiment):
        experiment = load_experiment(experiment)
    experiment = experiment.restated(seeds, max_seeds, metric, margin=margin, solved=solved, reach=reach)
    plan, folder = plan_in_folder(
        experiment, flatten(overrides or {}), None if workdir is None else storage.path(workdir), name
    )
    launch = Launch(plan, folder, on_change, runs)
    if dry_run:
        return list_trials(launch, runs.is_here)
    if trial is not None:
        return {
            "workdir": str(folder),
            "trials": [launch.run_one(trial)],
            "arms": [],
            "compilations": hosts.run_on_main(launch.compilations),
        }
    launch.run_all()

    def reported() -> dict[str, Any]:
        # By its own index, since a later launcher with other arms or seeds may have replaced the folder's.
        results = with_earlier(launch.results(), [folder]) if earlier else launch.results()
        return _written(*_judged(results), page_at(folder / "report.html").or_beside(), PlotOptions())

    summary = hosts.run_on_main(reported)
    if runs.has_stopped():  # Every trial may be done, and its benchmarks still be missing.
        summary |= {"stopped": True}
    return summary | {"workdir": str(folder), "compilations": hosts.run_on_main(launch.compilations)}


def _executor(name: str, parallel: int | None, stack: int | None, slurm: Overrides, max_jobs: int | None) -> Executor:
    if name not in ("local", "slurm"):
        raise UserError(f"The executor is local or slurm, not {name!r}.")
    inapplicable = {"parallel": parallel, "stack": stack} if name == "slurm" else {"slurm": slurm, "max_jobs": max_jobs}
    if unused := [flag for flag, value in inapplicable.items() if value not in (None, {})]:
        raise UserError(f"--{unused[0]} has no effect with --executor={name}.")
    return Slurm(slurm or {}, max_jobs) if name == "slurm" else Local(parallel, stack)


def report(
    folders: PathLike | Iterable[PathLike],
    *more: PathLike,
    metric: str | None = None,
    margin: float | None = None,
    solved: float | None = None,
    reach: float | None = None,
    earlier: bool = False,
    output: PathLike | None = None,
    plot: str | Sequence[str] = (),
    x: str | None = None,
    log: str | None = None,
    arms: str | Sequence[str] = (),
    each_seed: bool = False,
) -> dict[str, Any]:
    """Compares the arms in sweep and run folders, or else some evaluations, with the first, and writes the page.

    `metric`, `margin`, `solved` and `reach` take the place of the sweep's.
    `earlier` adds the versions of each arm that an edit has set aside.
    An `output` that ends in .md, .csv or .tex gets the tables instead, and one in .pdf, .svg or .png the plots.
    `plot` names metrics or figures, and `x` is "step", "tokens", "flops", "seconds" or a field. `log` is "x", "y", "xy"
    or "none". `arms` has parts of the labels whose curves are drawn, and `each_seed` adds a line for every seed.
    """
    paths, options = _paths(folders, more), PlotOptions(plot, x, log, arms, each_seed)
    usual = paths[0] / ("report.html" if len(paths) == 1 else "comparison.html")
    page = checked_page(output or usual, ENDINGS)
    return _written(*_compared(paths, metric, earlier, margin=margin, solved=solved, reach=reach), page, options)


def _written(
    results: Results | None, summary: dict[str, Any], page: storage.Output, options: PlotOptions
) -> dict[str, Any]:
    page.write(content_of(page.file, results, summary, options))
    return summary | {"report": str(page.file)}


def dataframe(
    folders: PathLike | Iterable[PathLike],
    *more: PathLike,
    rows: str = "trials",
    metric: str | None = None,
    earlier: bool = False,
) -> Any:
    """What `report` compares, as a pandas DataFrame with a row for each of its "trials" or its "arms".

    The trials that only chose an arm's settings count in no mean. They are the rows of "tuning".
    """
    if rows not in ("trials", "arms", "tuning"):
        raise UserError(f'rows is "trials", "arms" or "tuning", not {rows!r}.')
    pandas = from_extra("pandas", "pandas")
    summary = _compared(_paths(folders, more), metric, earlier)[1]
    return pandas.DataFrame(arm_records(summary) if rows == "arms" else trial_records(summary, tunes=rows == "tuning"))


def _paths(folders: PathLike | Iterable[PathLike], more: Sequence[PathLike]) -> list[Path]:
    given = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    if not (*given, *more):
        raise UserError("A report needs at least one sweep or run folder.")
    return [storage.path(folder) for folder in (*given, *more)]


def _compared(
    paths: list[Path], metric: str | None, earlier: bool = False, **levels: float | None
) -> tuple[Results | None, dict[str, Any]]:
    if any((path / RESULT).exists() for path in paths):
        given = levels | {"margin": None, "earlier": earlier or None}
        if asked := [name for name, value in given.items() if value is not None]:
            raise UserError(f"--{asked[0]} is for sweeps and runs, and these folders hold evaluations. Leave it out.")
        return None, compare_evaluations(paths, metric, levels.get("margin"))
    results = read_results(paths, metric, **levels)
    results.warnings += edits_since(results)
    return _judged(with_earlier(results, paths) if earlier else results)


def _judged(results: Results) -> tuple[Results, dict[str, Any]]:
    return results, compare(results)


@hosts.on_all("reproduce")
def reproduce(run: PathLike, workdir: PathLike | None = None) -> dict[str, Any]:
    """Trains a run again from its record, and compares bit for bit. The new run is kept only in a `workdir`."""
    if workdir is not None:
        return reproduction.reproduce(storage.path(run), storage.path(workdir), stacking.stepper_like) | {
            "workdir": os.fspath(workdir)
        }
    if hosts.count() > 1:
        raise UserError("Several hosts need a --workdir that they share.")
    with tempfile.TemporaryDirectory(prefix="jaxformer-") as scratch:
        return reproduction.reproduce(storage.path(run), Path(scratch), stacking.stepper_like)


@hosts.on_all("eval")
def evaluate(
    model: PathLike | LoadedModel,
    task: str,
    data: PathLike | Sequence[PathLike] = (),
    *,
    batch_size: int | None = None,
    limit: int | None = None,
    workdir: PathLike | None = None,
    overrides: Overrides = None,
) -> dict[str, Any]:
    """Scores a model on a task, and saves each prediction. `overrides` are fields such as prompt.shots."""
    given = {
        path: value for path, value in (("eval.batch_size", batch_size), ("eval.limit", limit)) if value is not None
    }
    with suggesting_trained_encoding(run_of(model)):
        request, evaluation = command.prepare(model, task, data, {**(overrides or {}), **given})
    checked = partial(with_trained_count, run_of(model), request.name, evaluation)
    result = command.run(request, evaluation, workdir, checked)
    plot = storage.path(result["workdir"]) / "reliability.svg"
    if "reliability" in result and hosts.is_first() and not storage.occupied(plot):
        from jaxformer.reporting.drawing import image  # Matplotlib would add half a second to every `train`.

        storage.write_atomically(plot, image([reliability({result["model"]: result["reliability"]})], "svg"))
    return result


def evaluate_rag(
    questions: PathLike,
    *,
    docs: PathLike | None = None,
    index: PathLike | None = None,
    limit: int | None = None,
    workdir: PathLike | None = None,
    overrides: Overrides = None,
) -> dict[str, Any]:
    """The task rag, with rag.embedder as its model. An `index` lends its settings and its folder of documents."""
    facts = {} if index is None else store.required_facts(store.folder_of(index))
    fields = facts.get("settings", {}) | flatten(overrides or {})
    if docs := docs or fields.get("eval.rag.docs") or facts.get("docs"):
        fields["eval.rag.docs"] = os.fspath(docs)
    named = typed_overrides({"rag.embedder": fields.pop("rag.embedder", None)})["rag.embedder"]
    return evaluate(named or str(RagConfig.embedder), "rag", questions, limit=limit, workdir=workdir, overrides=fields)


def calibrate_rag(
    questions: PathLike, index: PathLike, *, wrong_share: float = 0.05, workdir: PathLike | None = None
) -> dict[str, Any]:
    """Gives the index the threshold at which at most this share of its answers to such questions is wrong."""
    if not 0 < wrong_share < 1:
        raise UserError(f"wrong_share is a share between 0 and 1, such as 0.05, and not {wrong_share}.")
    facts = store.required_facts(folder := store.folder_of(index))
    checks = configured(facts["settings"]).rag.checks_answers
    score, field = ("answerability", "rag.min_answerability") if checks else ("confidence", "rag.min_confidence")
    scored = evaluate_rag(questions, index=index, workdir=workdir, overrides={field: 0.0})
    result = calibrated(EvalFolder(storage.path(scored["workdir"])).rows(), score, wrong_share)
    store.keep_setting(folder, field, result["threshold"])
    return result | {"field": field, "wrong_share": wrong_share, "index": str(folder), "workdir": scored["workdir"]}


def model_card(
    run: PathLike, evaluations: Sequence[PathLike] = (), *, output: PathLike | None = None, overrides: Overrides = None
) -> dict[str, Any]:
    """Writes a finished run's card in Markdown. `evaluations` are folders that `evaluate` wrote for its weights."""
    words = typed_overrides(overrides or {})
    if other := [path for path in words if not path.startswith("card.")]:
        raise UserError(f"{other[0]} is a matter of the run's record. Only the fields under card can be given now.")
    folder = RunFolder(storage.path(run))
    text = card_text(folder, [storage.path(each) for each in evaluations], words)
    page = checked_page(output or folder.path / "card.md", (".md",))
    page.write(text.encode())
    keep_words(folder, words)
    return {"card": str(page.file), "text": text}


def prepare_data(config: ConfigLike, *, overrides: Overrides = None, workers: int | None = None) -> dict[str, Any]:
    """Downloads a config's public sets and builds its token cache, by default with a process for each core."""
    if workers is not None and workers < 1:
        raise UserError(f"workers must be at least 1, not {workers}.")
    typed, opened = resolve(config, overrides)
    sources = (*typed.data.train, *typed.data.eval, *typed.data.test, *typed.eval.data, *typed.eval.test_data)
    sources += tuple(name for fields in typed.eval.named_sets.values() for name in fields.get("data", ()))
    downloaded = fetch_missing(typed, (*sources, *typed.retain.data, *typed.retain.replay_from))
    corpus = corpus_of(typed, opened, workers=workers)
    return (
        corpus.counts
        | {f"eval/{name}": each.counts["eval"] for name, each in corpora_of_sets(corpus).items() if each.held_out}
        | {"downloaded": downloaded}
        | {"warnings": corpus.warnings, "hashes": corpus.hashes, "cache": str(typed.cache)}
    )
