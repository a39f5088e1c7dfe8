"""The scheduler, on made-up curves."""

import collections
import math
import random
import statistics
import subprocess
import sys

import pytest

from launcher.core.errors import InputError
from launcher.sweep.ranking import ranking
from launcher.sweep.scheduler import END, Curve, Decisions, Scheduler, rungs_for
from launcher.sweep.space import SpaceFlags

EPOCHS = 9


def bowl(values, epoch):
    """Lowest at x = 0.3 and kind = b. The early epochs rank differently. x above 0.9 diverges."""
    x = float(values["x"])
    if x > 0.9 and epoch > 1:
        return math.nan
    noise = random.Random(f"{values} {epoch}").random()
    return abs(x - 0.3) + (values.get("kind", "b") != "b") + 0.2 * noise / epoch


class Simulation:
    """Ends the running trials in a random order. A kill keeps only the record and the curves."""

    def __init__(self, loss=bowl, halving=3, tpe=False, **flags):
        self.loss, self.halving, self.tpe, self.flags = loss, halving, tpe, flags
        self.curves, self.record, self.epochs = collections.defaultdict(Curve), "{}", 0

    def start(self, slots=1):
        space = SpaceFlags(**self.flags).read()
        count = space.count * space.candidates_per_draw
        rungs = rungs_for(self.halving, count, EPOCHS, 1) if self.halving else [END]
        decisions, curve_of = Decisions.model_validate_json(self.record), self.curves.__getitem__
        self.scheduler = Scheduler(space, curve_of, decisions, rungs, self.halving, self.tpe, slots)

    def work(self):
        self.scheduler.decide()
        self.record = self.scheduler.decisions.model_dump_json()
        return self.scheduler.work()

    def train(self, trial, rung):
        values, scores = dict(text.split("=") for text in trial.assignments), {}
        state = "finished" if rung == END else "paused"
        for epoch in range(1, min(rung, EPOCHS) + 1):
            if math.isnan(score := self.loss(values, epoch)):
                state = "diverged"
                break
            scores[epoch] = score
        self.epochs += len(scores) - self.curves[trial].epochs
        self.curves[trial] = Curve(state, len(scores), scores)

    def run(self, slots=1, seed=0, kills=0.0):
        rng, running = random.Random(seed), {}
        self.start(slots)
        while work := self.work():
            waiting = [job for job in work if job[0] not in running]
            running |= waiting[: slots - len(running)]
            if rng.random() < kills:
                running = {}
                self.start(rng.randrange(1, 9))
            else:
                trial = rng.choice(list(running))
                self.train(trial, running.pop(trial))
        return list(ranking(self.scheduler, "loss", 1).values())


SPACE = {"random": ["x=uniform(0,1)", "kind=choice(a,b,c)"], "trials": 27}


def test_halving_equals_sorting_all_trials_at_each_rung():
    simulation = Simulation(**SPACE)
    rows = simulation.run()
    field = [{"x": row["x"], "kind": row["kind"]} for row in rows]
    for rung, places in ((1, 9), (3, 3), (9, 1)):
        assert {own["x"] for own in field} == {r["x"] for r in rows if r["epochs"] >= rung}
        field.sort(key=lambda own, rung=rung: min(bowl(own, at + 1) for at in range(rung)))
        field = field[:places]
    assert rows[0]["x"] == field[0]["x"]
    assert simulation.epochs == 27 * 1 + 9 * 2 + 3 * 6


@pytest.mark.parametrize("tpe", [False, True])
@pytest.mark.parametrize("more", [{}, {"seeds": "0,1", "grid": ["depth=1,2"], "trials": 10}])
def test_no_kill_and_no_order_of_finishing_changes_a_decision(tpe, more):
    undisturbed = Simulation(tpe=tpe, **SPACE | more)
    rows = undisturbed.run()
    for seed in range(4):
        disturbed = Simulation(tpe=tpe, **SPACE | more)
        assert disturbed.run(slots=1 + seed, seed=seed, kills=0.2) == rows
        assert disturbed.scheduler.decisions == undisturbed.scheduler.decisions
        assert disturbed.curves == undisturbed.curves


def test_tpe_waits_for_a_failed_trial_and_goes_on_if_it_fails_again():
    def failing(times):
        simulation, train = Simulation(tpe=True, **SPACE), Simulation.train
        simulation.start()
        unlucky = simulation.work()[2][0]
        for start in range(2):
            simulation.curves.pop(unlucky, None)

            def train_or_fail(trial, rung, fails=start < times):
                train(simulation, trial, rung)
                if trial == unlucky and fails:
                    simulation.curves[trial] = Curve("failed")

            simulation.train = train_or_fail
            rows = simulation.run()
            assert len(rows) == (27 if start else 8)
        return rows

    assert failing(1) == Simulation(tpe=True, **SPACE).run()
    assert [row["rank"] for row in failing(2) if row["failed"]] == [None]


def test_a_candidate_does_not_win_by_the_seed_that_did_not_fail():
    simulation = Simulation(lambda own, _: float(own["x"]), 0, grid=["x=1,2"], seeds="0,1")
    simulation.start()
    simulation.curves[simulation.work()[0][0]] = Curve("failed")
    assert [(row["x"], row["seeds"]) for row in simulation.run()] == [("2", 2), ("1", 1)]


def test_a_sure_promotion_does_not_wait_for_the_slowest_trial():
    simulation = Simulation(**SPACE)
    simulation.start()
    *others, slowest = simulation.work()
    for job in others:
        simulation.train(*job)
    assert [rung for _, rung in simulation.work()] == [3] * 8 + [slowest[1]]


def test_tpe_has_a_trial_for_each_slot_before_any_score_is_known():
    simulation = Simulation(tpe=True, **SPACE)
    simulation.start(slots=16)
    assert 16 <= len(simulation.work()) < 27


def test_tpe_draws_nearer_to_the_optimum_than_chance():
    def late_losses(tpe, seed):
        simulation = Simulation(halving=0, tpe=tpe, **SPACE | {"trials": 40, "random_seed": seed})
        simulation.run()
        return [bowl(dict(draw), 1) for draw in simulation.scheduler.decisions.draws[20:]]

    means = [statistics.fmean(late_losses(tpe, 0) + late_losses(tpe, 1)) for tpe in (False, True)]
    assert means[1] < 0.7 * means[0]


@pytest.mark.parametrize("tpe", [False, True])
def test_more_trials_keep_the_draws_the_promotions_and_the_work(tpe):
    simulation = Simulation(tpe=tpe, **SPACE | {"trials": 12})
    first, before = simulation.run()[0], simulation.scheduler.decisions
    simulation.flags["trials"] = 27
    winner, after = simulation.run()[0], simulation.scheduler.decisions
    fresh = Simulation(tpe=tpe, **SPACE)
    assert winner["mean"] <= min(first["mean"], fresh.run()[0]["mean"])
    assert after.draws[:12] == before.draws
    assert after.draws == fresh.scheduler.decisions.draws
    assert all(after.promoted[name] >= rung for name, rung in before.promoted.items())
    assert simulation.epochs == sum(curve.epochs for curve in simulation.curves.values())


def test_a_trial_that_diverges_ranks_last_and_the_next_best_takes_its_place():
    def loss(values, epoch):
        return math.nan if values["x"] == "1" and epoch > 4 else float(values["x"])

    rows = Simulation(loss, grid=["x=1,2,3"]).run()
    assert [(row["x"], row["rank"], row["epochs"], row["diverged"]) for row in rows] == [
        ("2", 1, 9, 0),
        ("3", 2, 3, 0),
        ("1", None, 4, 1),
    ]


def test_the_seeds_of_a_candidate_are_promoted_together_by_their_mean():
    scores = {"a": (0.0, 1.0), "b": (0.4, 0.4), "c": (0.5, 0.5)}

    def loss(values, _):
        return scores[values["x"]][int(values["trainer.seed"])]

    best, *others = Simulation(loss, grid=["x=a,b,c"], seeds="0,1").run()
    assert (best["x"], best["epochs"], best["seeds"]) == ("b", 9, 2)
    assert [row["epochs"] for row in others] == [3, 3]


@pytest.mark.parametrize(
    ("given", "epochs"),
    [
        ((3, 27, 27, 1), [1, 3, 9]),
        ((3, 27, 9, 1), [1, 3]),
        ((3, 9, 90, 1), [10, 30]),
        ((3, 2, 90, 1), [30]),
        ((2, 100, 50, 5), [5, 10, 25]),
    ],
)
def test_rungs_fall_on_evaluations_and_go_back_as_far_as_the_trials_allow(given, epochs):
    assert rungs_for(*given) == [*epochs, END]


def test_rungs_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match=r"at least 3 evaluations.*trainer\.max_epochs"):
        rungs_for(3, 27, 8, 4)


def test_the_scheduler_needs_no_tensorflow():
    code = "import sys, launcher.sweep.ranking; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
