"""Launching a sweep: checking it, recording it, and handing an executor what is due until nothing is."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints import orbax_buckets, sharing
from jaxformer.checkpoints.folder import RunFolder, read_versioned
from jaxformer.checkpoints.result import RunResult
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.parallel import hosts
from jaxformer.sweeps import notes, rounds
from jaxformer.sweeps.arms import describe_arm
from jaxformer.sweeps.benchmarks import first_of_each_base
from jaxformer.sweeps.candidates import Addition, stored_additions
from jaxformer.sweeps.checks import check, check_folder, check_kept_stages
from jaxformer.sweeps.earlier import count_earlier
from jaxformer.sweeps.index import make_index
from jaxformer.sweeps.jobs import Job, Sweep
from jaxformer.sweeps.local import Local
from jaxformer.sweeps.looks import with_earlier_versions, with_looks
from jaxformer.sweeps.outcomes import Outcome, Results
from jaxformer.sweeps.plan import Plan
from jaxformer.sweeps.results import INDEX, read_sweep
from jaxformer.sweeps.slurm import Slurm
from jaxformer.sweeps.trials import Trial
from jaxformer.sweeps.trunks import decide_with_trunk
from jaxformer.sweeps.tuned import at_their_best
from jaxformer.sweeps.widening import replanned, with_additions
from jaxformer.training import run, set_scores
from jaxformer.training.edits import code_of
from jaxformer.training.resume import OnChange

logger = logging.getLogger(__name__)

Executor = Local | Slurm


class Launch:
    """One launch of a sweep. Several may share a folder. Constructing one checks the sweep, and changes nothing."""

    def __init__(self, plan: Plan, workdir: Path, on_change: OnChange, executor: Executor) -> None:
        self.plan, self.workdir, self._executor, self._on_change = plan, workdir, executor, on_change
        self.sweep = Sweep(plan, workdir, on_change)
        self.checked = check(self.sweep.plan, workdir, on_change, self.sweep.benchmarks, executor.is_here)
        self.index = make_index(plan, workdir, self.checked, on_change)
        self.index = hosts.run_on_main(lambda: with_looks(self.index, read_versioned(workdir / INDEX), workdir))
        # Until `_record` has set them aside, their folders hold results that must decide nothing.
        self._outdated = {name for name, decision in self.checked.decisions.items() if decision.action == "rerun"}
        self._announced: list[int] = []
        self._bases: list[Job] = []
        self._compiled_before: dict[str, int] = {}
        if on_change == "keep":
            need_of = self.needs()
            check_kept_stages((trial for trial in plan.trials if need_of(trial) != rounds.NOT_NEEDED), self.checked)

    def winner_of(self, trial: Trial, winners: dict[int, int]) -> Trial | None:
        """The trial that a numbered one stands for, once that is known."""
        if trial.tunes or winners.get(trial.arm) == trial.arm:
            return trial
        of_winner = (each for each in self.plan.trials if each.arm == winners.get(trial.arm) and not each.tunes)
        return next((each for each in of_winner if each.config.seed == trial.config.seed), None)

    def run_all(self) -> None:
        # The bases come first, so that a record which a benchmark refuses costs no training.
        self._bases = [self._base_job(trial) for trial in first_of_each_base(self.plan)]

        def all_jobs(tried: set[Job]) -> list[Job]:
            tuning, winners, _ = self.sweep.raced(self.index, tried)
            chosen = set(winners.values())
            scored = [trial for trial in self.plan.trials if trial.arm in chosen and not trial.tunes]
            return self._bases + tuning + self._of_this_round(scored, tried)

        self._run(all_jobs, widens=True)

    def _base_job(self, trial: Trial) -> Job:
        """It is known by the trial's data and the code that it runs. An older sweep's is known by the whole text."""
        hashes = self.checked.manifests[trial.kind].hashes
        versions = [record.digest(code_of(self.sweep.plan.by_name[trial.name].config))]
        stored = RunFolder(self.workdir / trial.name).shared_manifest()
        if stored is None:  # It may be a candidate that lost.
            versions.append(hashes["source"])
        elif trial.name not in self._outdated:
            versions.append(stored.first_source)
        jobs = [Job(trial.name, base=record.digest(hashes | {"source": version})) for version in versions]
        return next((job for job in dict.fromkeys(jobs) if not hosts.run_on_main(self.sweep.needs, job)), jobs[0])

    def _of_this_round(self, trials: list[Trial], tried: set[Job]) -> list[Job]:
        if not self.plan.design.max_seeds:
            return [Job(trial.name) for trial in trials]
        results = self.results()
        statuses = {outcome.workdir.name: outcome.status for arm in results.arms for outcome in arm.outcomes}
        jobs = [Job(trial.name) for trial in trials if trial.name in statuses]
        # A benchmark's score may be the metric, so those that are missing or out of date come before any new seed.
        if unscored := self.sweep.due([job for job in jobs if statuses[job.name] == "done"], tried):
            return unscored
        if (counts := [len(arm.outcomes) for arm in results.arms]) != self._announced and self.sweep.due(jobs, tried):
            logger.info("%s", rounds.describe(results))
            self._announced = counts
        return jobs

    def needs(self) -> Callable[[Trial], str]:
        """Says of a trial what `rounds.need_of` does, as the folders are now. All hosts call it."""
        if not self.plan.design.max_seeds:
            return lambda trial: rounds.NEEDED
        by_group = dict(hosts.run_on_main(lambda: list(rounds.standings(self.results()).items())))
        return lambda trial: (
            rounds.NEEDED if trial.tunes else rounds.need_of(trial.config.seed, *by_group[self.plan.groups[trial.arm]])
        )

    def run_one(self, number: int) -> dict[str, Any]:
        """Runs one trial, and returns its entry. It makes no pause for halving, since no other is waited for."""
        numbered = self.plan.numbered
        if not (isinstance(number, int) and 0 <= number < len(numbered)):
            raise UserError(f"--trial counts from 0 to {len(numbered) - 1}, not {number}. --dry_run lists them.")
        trial, tuning = numbered[number], sum(each.tunes for each in numbered)
        if tuning and not trial.tunes:
            winners = self._winners_once_widened(trial.arm)
            if self._executor.has_stopped():
                return hosts.run_on_main(self._entry_of, trial) | {"workdir": None} | RunResult("stopped").to_json()
            if not (winner := self.winner_of(trial, winners)):
                raise UserError(f"Trial {number} needs its arm's best candidate. Run trials 0 to {tuning - 1} first.")
            trial = winner
        if (need := self.needs()(trial)) == rounds.IF_NEEDED:
            last = tuning + trial.config.seed * len(set(self.plan.groups)) - 1
            raise UserError(
                f"Whether trial {number} is needed depends on earlier seeds. Run trials 0 to {last} first, or those"
                " that --dry_run lists as pending."
            )
        if need == rounds.NOT_NEEDED:
            skipped = RunResult("skipped", reason="Its arm needs no more seeds.")
            return hosts.run_on_main(self._entry_of, trial) | {"workdir": None} | skipped.to_json()
        bases = [self._base_job(each) for each in first_of_each_base(self.plan) if each.name == trial.name]
        self._run(lambda tried: [*bases, Job(trial.name)])
        return hosts.run_on_main(self._entry_of, trial)

    def _winners_once_widened(self, group: int) -> dict[int, int]:
        """Added candidates have no number, so the first trial that needs its arm's best runs them."""
        ended = {Job(trial.name) for trial in self.plan.numbered if trial.tunes}

        def added_jobs(tried: set[Job]) -> list[Job]:
            arms = {job: self.plan.by_name[job.name].arm for job in self.sweep.raced(self.index, tried).jobs}
            listed = self.plan.candidates.listed
            return [job for job, arm in arms.items() if arm >= listed and self.plan.groups[arm] == group]

        if group in self.plan.candidates.beyond:
            self._run(added_jobs, widens=True, tried=ended)
        return dict(hosts.run_on_main(lambda: list(self.sweep.raced(self.index, ended).winners.items())))

    def results(self) -> Results:
        results = read_sweep(self.workdir, self.index)
        for arm in results.arms if self._outdated else ():
            arm.outcomes, arm.tuning = (list(map(self._unless_outdated, each)) for each in (arm.outcomes, arm.tuning))
        return rounds.as_needed(at_their_best(results))

    def _unless_outdated(self, outcome: Outcome) -> Outcome:
        is_outdated = outcome.workdir.name in self._outdated
        return Outcome(outcome.workdir, outcome.seed, RunResult("pending")) if is_outdated else outcome

    def _entry_of(self, trial: Trial) -> dict[str, Any]:
        """As a report lists it."""
        entries = [entry for entry in self.index["trials"] if entry["name"] == trial.name]
        arm = read_sweep(self.workdir, self.index | {"trials": entries}).arms[trial.arm]
        (outcome,) = arm.outcomes + arm.tuning
        facts = {"workdir": str(outcome.workdir), "overrides": arm.overrides, "name": arm.name, "seed": outcome.seed}
        return facts | {"tunes": trial.tunes} | outcome.result.to_json()

    def compilations(self) -> int:
        """Compilations of the train step, by the jobs that this launch has handed out."""
        return sum(self._compilations(name) - before for name, before in self._compiled_before.items())

    def _compilations(self, name: str) -> int:
        return notes.read(self.workdir / name).get("compilations", 0)

    def _run(
        self, list_jobs: Callable[[set[Job]], list[Job]], widens: bool = False, tried: set[Job] | None = None
    ) -> None:
        """`tried` gains each job as it is tried."""
        tried, pause = set() if tried is None else tried, 0.0
        with self._executor.running():
            self._record()
            if self._executor.is_here:
                self.sweep.settle_precision()
            while jobs := self._next_jobs(list_jobs, tried, widens):
                orbax_buckets.check_writable(self.workdir)
                for job in jobs if hosts.is_first() else ():
                    self._compiled_before.setdefault(job.name, self._compilations(job.name))
                tried.update(taken := self._executor.run(self.sweep, jobs))
                if self._executor.has_stopped():
                    logger.info("Stopped. The same command goes on from here.")
                    break
                if not (taken or pause):
                    logger.info("Waiting for another launcher, which is running what is left.")
                time.sleep(pause := 0.0 if taken else min(1.2 * pause + 0.1, 10))

    def _due(self, list_jobs: Callable[[set[Job]], list[Job]], tried: set[Job]) -> list[Job]:
        """Another launcher may end a round just after it was listed, so a list with nothing due is made again."""
        before = None
        while (listed := list_jobs(tried)) != before:
            if jobs := self.sweep.due(listed, tried):
                return jobs
            before = listed
        return []

    def _next_jobs(self, list_jobs: Callable[[set[Job]], list[Job]], tried: set[Job], widens: bool) -> list[Job]:
        while True:
            jobs = [Job(*job) for job in hosts.run_on_main(self._due, list_jobs, tried)]
            # In this order, or a range would stay as it is if another launcher ended its last candidate in between.
            if not (widens and self.plan.candidates.beyond and self._widen(tried)):
                return jobs

    def _widen(self, tried: set[Job]) -> bool:
        """Whether the plan had to gain candidates."""
        if not (wanted := hosts.run_on_main(lambda: self.sweep.raced(self.index, tried).wanted)):
            return False
        additions = [Addition(*each) for each in wanted]
        self._take(with_additions(self.plan, self.workdir, additions, self._executor.is_here))
        self._record()
        return True

    def _take(self, wider: Plan) -> None:
        here, known = self._executor.is_here, self.plan.by_name
        self.plan, self.sweep = wider, Sweep(wider, self.workdir, self._on_change)
        checked = check(self.sweep.plan, self.workdir, self._on_change, self.sweep.benchmarks, here)
        # What this launch has settled for the earlier trials stands.
        new = {name: decision for name, decision in checked.decisions.items() if name not in known}
        self.checked = checked._replace(decisions=self.checked.decisions | new)
        self._outdated |= {name for name, decision in new.items() if decision.action == "rerun"}
        self.index = make_index(self.plan, self.workdir, self.checked, self._on_change)
        self._bases = [self._base_job(trial) for trial in first_of_each_base(self.plan)]

    def _write_index(self, stored: dict[str, Any] | None) -> None:
        if hosts.is_first() and stored != self.index:
            storage.write_json(self.workdir / INDEX, self.index)

    def _set_aside_outdated(self) -> None:
        """All at once, so that no report mixes old answers with new ones. Another launcher may have been faster."""
        moved = Counter[tuple[str, str]]()
        for name in sorted(self._outdated, key=lambda name: (not self.plan.by_name[name].until, name)):
            trial, folder = self.sweep.plan.by_name[name], RunFolder(self.workdir / name)
            # A trunk comes first, and its branches are stale once it is gone.
            decision = decide_with_trunk(trial, self.workdir, self.checked.manifests[trial.kind], "rerun")
            if decision.action == "rerun":
                run.move_aside(folder)
                arm = self.plan.names[trial.arm] or describe_arm(self.plan.arms[trial.arm])
                moved[f"stage {trial.stage}" if trial.stage else arm, ", ".join(decision.stale)] += 1
        for (what, changed), count in moved.items():
            logger.warning("Changed: %s. Set aside %d of the runs of %s, as NAME.oldN.", changed, count, what)
        self._outdated = set()

    def _record(self) -> None:
        with sharing.owning_when_free(self.workdir):
            stored = hosts.run_on_main(check_folder, self.plan, self.workdir)
            # Another launcher's additions must stay in the index, for its Slurm jobs and for the report.
            if any(
                x not in self.plan.candidates.additions for x in stored_additions(stored or {}, self.plan.candidates)
            ):
                self._take(replanned(self.plan, self.workdir))
            self.index = hosts.run_on_main(with_looks, self.index, stored, self.workdir)
            self._write_index(stored)
            self._set_aside_outdated()
            written = self.index
            self.index = with_earlier_versions(written, hosts.run_on_main(count_earlier, self.workdir, written))
            self._write_index(written)
            for name in (name for name, decision in self.checked.decisions.items() if decision.new_sets):
                trial, folder = self.sweep.plan.by_name[name], RunFolder(self.workdir / name)
                # Its job is then due again, to score what it lacks.
                set_scores.adopt_if_new(folder, trial.config, self.checked.manifests[trial.kind])
            dropped = {entry["name"] for entry in (stored or {}).get("trials", ())} - self.plan.by_name.keys()
            if dropped := dropped & {child.name for child in storage.children(self.workdir)}:
                logger.warning(
                    "%d earlier trials are not in this sweep. Their folders stay, outside its report.", len(dropped)
                )
