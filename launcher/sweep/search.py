"""A sweep from start to end: check, decide, record, train, and name the winner."""

import collections
import contextlib
import dataclasses
import json
import shlex
import signal
import statistics
import time
from pathlib import Path
from typing import Any

import pydantic

from launcher.assembly.request import Request
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.names import RANKING, RECORD, WINNER
from launcher.checkpoint.places import SweepStore
from launcher.config.trees import merge
from launcher.core import signals
from launcher.core.arrays import digest
from launcher.core.console import log
from launcher.core.environment import Place, below
from launcher.core.errors import Failure, InputError
from launcher.core.files import to_csv, to_json
from launcher.sweep.pool import Pool, Slot
from launcher.sweep.ranking import LiveTable, live_rows, ranking
from launcher.sweep.scheduler import END, WORST, Decisions, Scheduler, rungs_for
from launcher.sweep.space import FOLD, Space, Trial
from launcher.sweep.trials import Trials

_POLL_SECONDS, _REDRAW_SECONDS = 0.2, 2
_MOST_KILLS = 5  # of a trial at the same saved step, after which it counts as failed
_KILLED = {-signal.SIGKILL, *(end for stop in signals.STOPS for end in (-stop, 128 + stop))}


@dataclasses.dataclass(frozen=True)
class Search:
    """What the user asked for."""

    name: str  # of the experiment
    request: Request
    flags: list[str]  # the request as flags of `run`
    space: Space
    root: Place
    halving: int | None
    uses_tpe: bool
    parallel: int | None


@dataclasses.dataclass(frozen=True)
class Result:
    rows: list[dict[str, Any]]  # the ranking
    verdict: list[str]  # lines about the winner

    @property
    def table(self) -> list[list[Any]]:
        return [list(self.rows[0]), *(list(row.values()) for row in self.rows)]


class Sweep:
    """Making one checks the trials, and writes nothing."""

    def __init__(self, search: Search) -> None:
        self._search, self._store = search, SweepStore(search.root)
        self._pool = Pool(search.request.gpu_ids(), search.parallel, self._store.local)
        # CPU towers stand in for a slot's GPUs, so that this process opens none.
        towers = self._pool.gpus_per_slot
        keys = [*search.request.set, *([f"trainer.cpu_towers={towers}"] if towers else [])]
        request = dataclasses.replace(search.request, set=keys, gpus=())
        self._trials = Trials(search.name, request, search.root)
        self._rungs = self._check()
        self._table = LiveTable()
        self._running: dict[Slot, Trial] = {}
        self._kills: collections.Counter[tuple[Trial, int | None]] = collections.Counter()
        self._recorded = b""

    def run(self) -> Result:
        """Train, or resume, until nothing is left. Raises `Stopped` once all trials have saved."""
        with self._store.held(), contextlib.closing(self._pool):
            scheduler = self._scheduler()
            with signals.deferred():
                try:
                    self._train(scheduler)
                finally:
                    self._table.clear()
                    if self._running:
                        self._pool.close()
            rows = ranking(scheduler, self._trials.metric, self._trials.sign)
            result = Result(list(rows.values()), [])
            best, row = next(iter(rows.items()))
            self._store.write(RANKING, to_csv(result.table))
            if row["rank"]:
                result.verdict.extend(self._name_the_winner(scheduler.candidates[best], result))
                self._store.write(RANKING, to_csv(result.table))
            return result

    def _check(self) -> list[float]:
        """Check each trial that is known by now, and the edges of TPE's space. Return the rungs."""
        search, space = self._search, self._search.space
        draws = space.extreme_draws() if search.uses_tpe else space.random_draws()
        found = {self._trials.check(trial): trial for draw in draws for trial in space.trials(draw)}
        if (search.halving or search.uses_tpe) and not all(each.is_ranked for each in found):
            raise InputError(
                f"{'--halving' if search.halving else '--sampler tpe'} needs a validation score "
                "that selects the best checkpoint. Hold out validation data, with "
                "dataset.watch_test=false, and give a model with several losses a best_metric."
            )
        if not search.halving:
            return [END]
        lengths = {(each.max_epochs, each.eval_every): trial for each, trial in found.items()}
        if len(lengths) > 1:
            first, second, *_ = (trial.name for trial in lengths.values())
            raise InputError(
                f"--halving compares trials after the same epochs, but {first} and {second} differ "
                "in trainer.max_epochs or trainer.eval_every_epochs. Set one value of each."
            )
        return rungs_for(search.halving, space.count * space.candidates_per_draw, *min(lengths))

    def _scheduler(self) -> Scheduler:
        """Take up the recorded decisions, unless they are another search's."""
        search = self._search
        space = dataclasses.asdict(dataclasses.replace(search.space, count=0))
        key = digest(json.dumps([space, search.halving, search.uses_tpe]))
        try:
            decisions = Decisions.model_validate_json(self._store.read(RECORD) or "{}")
        except pydantic.ValidationError:
            raise InputError(
                f"{below(search.root, RECORD)}: is damaged. Delete it, and the sweep decides again "
                "from its trials' scores."
            ) from None
        return Scheduler(
            search.space,
            self._trials.curve,
            decisions if decisions.search == key else Decisions(search=key),
            self._rungs,
            search.halving or 1,
            search.uses_tpe,
            len(self._pool.slots),
        )

    def _train(self, scheduler: Scheduler) -> None:
        work, drawn_at = self._decide(scheduler), 0.0
        per_draw, draws = len(scheduler.space.trials(())), scheduler.space.count
        undrawn = per_draw * max(draws - len(scheduler.decisions.draws), 0)
        count, left = sum(map(len, scheduler.candidates.values())) + undrawn, len(work) + undrawn
        log.info("%d trials, %d to run, in %s", count, left, self._search.root)
        if rungs := ", ".join(map(str, self._rungs[:-1])):
            log.info("The best 1 in %d go on after epoch %s.", self._search.halving, rungs)
        while work or self._running:
            signals.check()
            ready = (job for job in work if job[0] not in self._running.values())
            for slot, (trial, rung) in zip(self._pool.free(), filter(self._is_free, ready)):
                self._start(slot, trial, rung)
            ended = self._pool.wait(_POLL_SECONDS)
            signals.check()
            for slot, status in ended.items():
                self._note_end(self._running.pop(slot), status)
            if ended:
                work = self._decide(scheduler)
            if self._table.is_shown and (ended or time.monotonic() > drawn_at + _REDRAW_SECONDS):
                live = {trial: self._trials.read(trial) for trial in self._running.values()}
                self._table.show(live_rows(scheduler, live, self._trials.sign), self._trials.metric)
                drawn_at = time.monotonic()

    def _decide(self, scheduler: Scheduler) -> list[tuple[Trial, float]]:
        """Return the work that is left, once the decisions behind it are safe."""
        scheduler.decide()
        if (record := to_json(scheduler.decisions.model_dump())) != self._recorded:
            self._store.write(RECORD, record)
            self._recorded = record
        return scheduler.work()

    def _is_free(self, job: tuple[Trial, float]) -> bool:
        """A killed sweep's trial may still be saving. In a bucket, `run` waits for that itself."""
        place = self._trials.place(job[0])
        return not (isinstance(place, Path) and RunFolder(place).is_live())

    def _start(self, slot: Slot, trial: Trial, rung: float) -> None:
        command = ["run", self._search.name, *self._pool.flags(), *self._search.flags]
        command += [f"--set={assignment}" for assignment in trial.assignments]
        command += [f"--dir={self._trials.place(trial)}", f"--until-epoch={rung}"]
        self._pool.start(slot, command, trial.name)
        self._running[slot] = trial
        if not self._table.is_shown:
            log.info("%s: training%s", trial.name, "" if rung == END else f" to epoch {rung}")

    def _note_end(self, trial: Trial, status: int) -> None:
        has_failed = bool(status)
        if status in _KILLED:
            place = trial, self._trials.status(trial).global_step
            self._kills[place] += 1
            has_failed = self._kills[place] >= _MOST_KILLS
        self._trials.refresh(trial, has_failed)
        curve = self._trials.curve(trial)
        if status and curve.state != "diverged":
            self._table.clear()
            sequel = f"see {self._pool.log(trial.name)}" if has_failed else "it will resume"
            log.info("%s: ended with status %d; %s", trial.name, status, sequel)
        elif not self._table.is_shown:
            metric, best = self._trials.metric, min(curve.scores.values(), default=WORST)
            score = f", {metric} {self._trials.sign * best:.5g}" if best < WORST else ""
            log.info("%s: %s after epoch %d%s", trial.name, curve.state, curve.epochs, score)

    def _name_the_winner(self, trials: list[Trial], result: Result) -> list[str]:
        """Write the winner's config, and add its test score to the ranking. Return what to say."""
        search, row = self._search, result.rows[0]
        trials = [trial for trial in trials if self._trials.curve(trial).state == "finished"]
        if not trials:
            return ["No winner: every trial of the last rung has diverged or failed."]
        place = self._trials.place(trials[0])
        config = reading.read(place, lambda run: RunFolder(run.path).config())
        if FOLD in dict(trials[0].values):
            config = merge(config, {"dataset": {"folds": None, "fold": None}})
        self._store.write(WINNER, to_json(config))
        path = self._store.local / WINNER
        kept = [flag for flag in search.flags if flag.startswith(("--load=", "--trust-code"))]
        command = ["python", "-m", "launcher", "run", search.name, "--config", str(path), *kept]
        values = " ".join(f"{key}={value}" for key, value in trials[0].candidate)
        lines = [f"Winner: {values or trials[0].name}", f"  {row['metric']}: {row['mean']:.5g}"]
        if self._trials.check(trials[0]).has_test_split:
            metric = row["metric"].removeprefix("validation_")
            score = statistics.fmean(self._test(trial)[metric] for trial in trials)
            for other in result.rows:
                other["test"] = score if other is row else None
            lines.append(f"  test {metric}: {score:.5g}. Report this score: it chose nothing.")
        return [*lines, f"  run: {place}", f"  config: {path}", f"  {shlex.join(command)}"]

    def _test(self, trial: Trial) -> dict[str, Any]:
        pool, name = self._pool, f"{trial.name}.test"
        pool.log(name).unlink(missing_ok=True)
        trust = [flag for flag in self._search.flags if flag == "--trust-code"]
        command = ["eval", str(self._trials.place(trial)), "--split=test", "--json", *trust]
        pool.start(pool.slots[0], [*command, *pool.flags()], name)
        while not (ended := pool.wait(_POLL_SECONDS)):
            signals.check()
        if any(ended.values()):
            raise Failure(f"The winner's test has failed. See {pool.log(name)}.")
        output = "\n" + pool.log(name).read_text()
        return json.JSONDecoder().raw_decode(output, output.rindex("\n{") + 1)[0]
