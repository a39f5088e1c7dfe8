"""A sweep's decisions: which values to draw, and how far each trial trains.

They depend on the trials' curves alone, and never on the order in which those arrive. This module
reads no file and starts no process.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Literal

import pydantic

from launcher.core.errors import InputError
from launcher.sweep import tpe
from launcher.sweep.space import Space, Trial, Values

END = math.inf  # the last rung: wherever the run finishes
WORST = math.inf  # the score of a trial that has none

_LEAST_PENDING = 4
_FIRST_SCORES = 4  # TPE's first draw knows more scores than this. Earlier draws are random.


@dataclasses.dataclass(frozen=True)
class Curve:
    """What a trial has done so far. A lower score is better."""

    state: Literal["waiting", "paused", "finished", "diverged", "failed"] = "waiting"
    epochs: int = 0
    scores: dict[int, float] = dataclasses.field(default_factory=dict)  # the finite ones, by epoch

    @property
    def best(self) -> float:
        return min(self.scores.values(), default=WORST)

    def score(self, rung: float) -> float | None:
        """Return the best score up to the epoch `rung`, or None while that is unknown."""
        if self.epochs >= rung or self.state == "finished":
            return min((own for epoch, own in self.scores.items() if epoch <= rung), default=WORST)
        return WORST if self.state in ("diverged", "failed") else None

    def has_work_before(self, rung: float) -> bool:
        return self.state == "waiting" or (self.state == "paused" and self.epochs < rung)


class Decisions(pydantic.BaseModel):
    """What the scheduler has decided. It only ever adds to it."""

    search: str = ""  # a digest of the space and the options that these are for
    pending: int = 0  # a draw knows the scores of all earlier draws but the last `pending` - 1
    draws: list[Values] = []
    promoted: dict[str, int] = {}  # the last rung that a candidate has passed, by its first trial
    failed: list[str] = []  # trials whose scores TPE has waited for in vain


def rungs_for(factor: int, candidates: int, max_epochs: int, eval_every: int) -> list[float]:
    """Return the epochs after which halving compares, and then `END`.

    Each is `factor` times the one before, rounded down to an evaluation. They go back from the
    run's end as far as the candidates and the evaluations allow.
    """
    evaluations = max_epochs // eval_every
    if evaluations < factor:
        raise InputError(
            f"--halving {factor} needs at least {factor} evaluations, but a trial has {max_epochs} "
            f"epochs and evaluates every {eval_every}. Raise trainer.max_epochs, with a lower "
            "trainer.steps_per_epoch for the same length, or lower trainer.eval_every_epochs."
        )
    if candidates < 2:
        raise InputError("--halving needs values to compare. Give --grid, or more --trials.")
    rungs, divisor = [END], factor
    while divisor <= min(evaluations, max(candidates, factor)):
        rungs.insert(0, evaluations // divisor * eval_every)
        divisor *= factor
    return rungs


class Scheduler:
    """Successive halving over random or TPE's draws. With `rungs` of [END], nothing is dropped.

    Args:
        curve_of: Returns what is known of a trial.
        decisions: Those of earlier starts, which `decide` adds to.
        slots: The number of trials that can run at once. Only the first start's has an effect.

    Attributes:
        candidates: The trials, which differ in their seed and fold, of each set of values.
    """

    def __init__(
        self,
        space: Space,
        curve_of: Callable[[Trial], Curve],
        decisions: Decisions,
        rungs: Sequence[float] = (END,),
        factor: int = 1,
        uses_tpe: bool = False,
        slots: int = 1,
    ) -> None:
        self.space, self.curve_of, self.decisions, self.rungs = space, curve_of, decisions, rungs
        self._factor = factor
        draws_at_once = math.ceil(slots / len(space.trials(())))
        decisions.pending = decisions.pending or max(draws_at_once, _LEAST_PENDING)
        random_count = decisions.pending + _FIRST_SCORES if uses_tpe else space.count
        self._random = space.random_draws()[:random_count]
        self.is_random = len(self._random) == space.count
        self._failed_before = set(decisions.failed)
        self._drawn: list[list[Values]] = []  # the candidates of each draw
        self.candidates: dict[Values, list[Trial]] = {}

    def decide(self) -> None:
        """Make every decision that no missing score can change. Store them before `work`."""
        draws = self.decisions.draws
        while (index := len(self._drawn)) < self.space.count:
            if index == len(draws):
                if (draw := self._draw(index)) is None:
                    return
                draws.append(draw)
            trials = self.space.trials(draws[index])
            self._drawn.append(list(dict.fromkeys(trial.candidate for trial in trials)))
            for trial in trials:
                if trial not in (own := self.candidates.setdefault(trial.candidate, [])):
                    own.append(trial)
        self._promote()
        self._replace_diverged_finalists()
        self.decisions.promoted = dict(sorted(self.decisions.promoted.items()))

    def work(self) -> list[tuple[Trial, float]]:
        """Return each trial that has to train, with its rung. The longest work comes first."""
        jobs = [
            (trial, self.rung_of(candidate))
            for candidate, trials in self.candidates.items()
            for trial in trials
        ]
        left = (job for job in jobs if self.curve_of(job[0]).has_work_before(job[1]))
        return sorted(left, key=lambda job: -job[1])

    def rung_of(self, candidate: Values) -> float:
        """Return the rung to which a candidate may train."""
        passed = self.decisions.promoted.get(self.candidates[candidate][0].name, 0)
        return next(rung for rung in self.rungs if rung > passed)

    def score(self, candidate: Values, rung: float) -> float | None:
        """Return the mean over the candidate's seeds and folds, once all have a score."""
        scores = [self.curve_of(trial).score(rung) for trial in self.candidates[candidate]]
        known = [score for score in scores if score is not None]
        return statistics.fmean(known) if len(known) == len(scores) else None

    def _draw(self, index: int) -> Values | None:
        if index < len(self._random):
            return self._random[index]
        scores, known = [], self._drawn[: index + 1 - self.decisions.pending]
        needed = {trial.name for drawn in known for own in drawn for trial in self.candidates[own]}
        every = itertools.chain(*self.candidates.values())
        failed = {trial.name for trial in every if self.curve_of(trial).state == "failed"}
        # A failure may be the machine's, so it steers no draw until another start has met it too.
        if needed & (failed - self._failed_before) or needed <= failed:
            self.decisions.failed = sorted(failed | self._failed_before)
            return None
        for candidates in known:
            found = [self.score(candidate, self.rungs[0]) for candidate in candidates]
            if None in found:
                return None
            scores.append(min(score for score in found if score is not None))
        return tpe.draw(self.space, self.decisions.draws, scores)

    def _promote(self) -> None:
        """Promote each candidate that keeps its place even if all missing scores are better."""
        order = {candidate: index for index, candidate in enumerate(self.candidates)}
        entered, expected, places = list(order), len(order), len(order)
        for rung in self.rungs[:-1]:
            places = math.ceil(places / self._factor)
            scores = {candidate: self.score(candidate, rung) for candidate in entered}
            ranked = sorted((s, order[own], own) for own, s in scores.items() if s is not None)
            missing = expected - len(ranked)
            entered = [own for s, _, own in ranked[: max(places - missing, 0)] if s < WORST]
            expected = places if missing else len(entered)
            promoted = self.decisions.promoted
            for name in (self.candidates[candidate][0].name for candidate in entered):
                promoted[name] = max(promoted.get(name, 0), int(rung))

    def _replace_diverged_finalists(self) -> None:
        """If all is done and every finalist has diverged, send the next best to the end."""
        left = []
        for index, (candidate, trials) in enumerate(self.candidates.items()):
            rung, score = self.rung_of(candidate), self.score(candidate, self.rung_of(candidate))
            has_diverged = any(self.curve_of(trial).state == "diverged" for trial in trials)
            if score is None or (rung == END and not has_diverged):
                return
            if score < WORST and not has_diverged:
                left.append((-rung, score, index, trials[0].name))
        if left:
            self.decisions.promoted[min(left)[-1]] = int(self.rungs[-2])
