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
from launcher.checkpoint.bucket.lease import live_index
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.names import RANKING, RECORD, WINNER
from launcher.checkpoint.places import SweepStore
from launcher.config.trees import merge
from launcher.core import signals
from launcher.core.arrays import digest
from launcher.core.bucket import Bucket
from launcher.core.console import log
from launcher.core.environment import Place, below
from launcher.core.errors import InputError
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


@dataclasses.dataclass
class Result:
    rows: list[dict[str, Any]]  # the ranking
    verdict: list[str]  # lines about the winner
    has_failed: bool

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
        self._trials = Trials(search.name, request, search.root, bool(search.halving))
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
            is_lost = all(row["diverged"] for row in rows.values())
            has_failed = is_lost or any(row["failed"] for row in rows.values())
            result = Result(list(rows.values()), [], has_failed)
            if len(scheduler.decisions.draws) < scheduler.space.count:
                result.verdict = [
                    "TPE waits for the scores of the failed trials. The same command retries them, "
                    "and goes on without those that fail again."
                ]
            elif result.rows[0]["rank"]:
                self._name_the_winner(scheduler.candidates[next(iter(rows))], result)
            self._store.write(RANKING, to_csv(result.table))
            return result

    def _check(self) -> list[float]:
        """Check each trial that is known by now, and the edges of TPE's space. Return the rungs."""
        search, space = self._search, self._search.space
        draws = space.extreme_draws() if search.uses_tpe else space.random_draws()
        found = {self._trials.check(trial): trial for draw in draws for trial in space.trials(draw)}
        criteria = {each.criterion for each in found}
        if len(ranked := sorted(filter(None, criteria))) > 1:
            raise InputError(
                f"The trials have different best metrics, {' and '.join(ranked)}, which cannot be "
                "ranked together. Give each its own sweep."
            )
        if (search.halving or search.uses_tpe) and None in criteria:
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
        if self._search.uses_tpe and scheduler.is_random:
            log.warning("All draws come before TPE has scores to learn from. Raise --trials.")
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
        """The trial of a sweep or a node that was killed may still be saving."""
        place = self._trials.place(job[0])
        if isinstance(place, Path):
            return not RunFolder(place).is_live()
        return not live_index(Bucket(place))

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
            metric, best = self._trials.metric, curve.best
            score = f", {metric} {self._trials.sign * best:.5g}" if best < WORST else ""
            log.info("%s: %s after epoch %d%s", trial.name, curve.state, curve.epochs, score)

    def _name_the_winner(self, trials: list[Trial], result: Result) -> None:
        """Write the winner's config, and add the verdict and its test score to `result`."""
        search, row = self._search, result.rows[0]
        if any(self._trials.curve(trial).state != "finished" for trial in trials):
            result.verdict = ["There is no winner, as no candidate has finished all its trials."]
            return
        place = self._trials.place(trials[0])
        config = reading.read(place, lambda run: RunFolder(run.path).config())
        if FOLD in dict(trials[0].values):
            config = merge(config, {"dataset": {"folds": None, "fold": None}})
        self._store.write(WINNER, to_json(config))
        values = " ".join(f"{key}={value}" for key, value in trials[0].candidate)
        result.verdict = [f"Winner: {values}", f"  {row['metric']}: {row['mean']:.5g}"]
        if self._trials.check(trials[0]).has_test_split:
            result.verdict.append(f"  {self._test(trials, result)}")
        path = self._store.local / WINNER
        kept = [flag for flag in search.flags if flag.startswith(("--load=", "--trust-code"))]
        command = ["python", "-m", "launcher", "run", search.name, "--config", str(path), *kept]
        result.verdict += [f"  run: {place}", f"  config: {path}", f"  {shlex.join(command)}"]

    def _test(self, trials: list[Trial], result: Result) -> str:
        """Add the trials' mean test score to the first row, and return a line about it."""
        pool, metric, scores = self._pool, result.rows[0]["metric"].removeprefix("validation_"), []
        flags = [*pool.flags(), *(flag for flag in self._search.flags if flag == "--trust-code")]
        for trial in trials:
            name, place = f"{trial.name}.test", str(self._trials.place(trial))
            pool.log(name).unlink(missing_ok=True)
            pool.start(pool.slots[0], ["eval", place, "--split=test", "--json", *flags], name)
            while not (ended := pool.wait(_POLL_SECONDS)):
                signals.check()
            if not any(ended.values()):  # The log has eval's messages, and its JSON.
                output = "\n" + pool.log(name).read_text()
                found = json.JSONDecoder().raw_decode(output, output.rindex("\n{") + 1)[0]
            if any(ended.values()) or found.get(metric) is None:
                result.has_failed = True
                return f"The test split gave no score. See {pool.log(name)}."
            scores.append(found[metric])
        for row in result.rows:
            row["test"] = None
        result.rows[0]["test"] = statistics.fmean(scores)
        return f"test {metric}: {result.rows[0]['test']:.5g}, which no choice was based on"
