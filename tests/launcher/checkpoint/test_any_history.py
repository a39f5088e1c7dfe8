"""Whatever is done to a run, in any order, all that it reports agrees, and a user's files stay as
they are.
"""

import functools
import json
import random
from pathlib import Path

import pytest

import launcher
from tests.support import (
    contents,
    die_at_file_operation,
    flip_a_bit,
    toy,
    users_files,
    validation_scores,
    variables,
)

ACTIONS = (
    "start",
    "kill",
    "damage the newest",
    "damage the best",
    "extend",
    "change",
    "change the data",
    "force",
)
PARTS = (".index", ".data-00000-of-00001", ".state.json")


def committed(name):
    """A kill may leave a commit that counts, but whose files are not all in place yet."""
    removals, pending = Path("run/.commit/.removals.json"), Path("run/.commit", name)
    if pending.exists() or (removals.exists() and name in json.loads(removals.read_text())):
        return pending
    return Path("run", name)


def assert_all_agree(cli, best_is_damaged):
    record = json.loads(cli("status", "run", "--json").out)[0]
    rows = (
        json.loads(committed("stats.json").read_text()) if committed("stats.json").exists() else []
    )
    assert [row["epoch_num"] for row in rows] == list(range(1, record["epochs"] + 1))
    assert record["global_step"] // 4 in (len(rows), len(rows) + 1)
    val_rows = json.loads(committed("config.json").read_text())["model"]["val_rows"]
    comparable = [row for row in rows if row["val_rows"] == val_rows]
    copy = committed("min-validation_loss.index")
    if not comparable:
        assert record["best_value"] is None
        assert not copy.exists()
        return
    best = min(comparable, key=lambda row: row["validation_loss"])
    assert (record["best_value"], record["best_epoch"]) == (
        best["validation_loss"],
        best["epoch_num"],
    )
    wanted = {"count": val_rows} | validation_scores(best)
    assert launcher.evaluate("run") == pytest.approx(wanted, rel=1e-6)
    if not best_is_damaged:
        assert variables(copy.with_suffix(""))["global_step"] == best["global_step"]


@pytest.mark.slow
@pytest.mark.cases(extended=["1", "2", "3"])
@pytest.mark.parametrize("seed", range(4))
def test_status_stats_the_best_checkpoint_and_eval_agree_after_any_sequence(seed, cli, spawn):
    rng = random.Random(seed)
    keys = {
        "trainer.max_epochs": 3,
        "trainer.max_to_keep": rng.choice([2, 3]),
        "model.val_rows": 13,
    }
    keys |= {"trainer.seed": seed, "trainer.checkpoint_every_steps": rng.choice([3, 4])}

    def command():
        return [
            *toy("Bumpy", *(f"{key}={value}" for key, value in keys.items())),
            "--allow-changes",
        ]

    cli(*command())
    mine, damage = users_files("run"), None
    for action in rng.sample(ACTIONS * 2, 2 * len(ACTIONS)):
        if action.startswith("damage"):
            cli(*command())  # one damage at a time
            newest = f"model-{4 * keys['trainer.max_epochs']}"
            path = Path(
                "run",
                (newest if action == "damage the newest" else "min-validation_loss")
                + rng.choice(PARTS),
            )
            rng.choice([flip_a_bit, Path.unlink])(path)
            damage = action
        else:
            keys["trainer.max_epochs"] += {
                "extend": 2,
                "kill": 1,
                "change": 1,
                "change the data": 1,
            }.get(action, 0)
            if action == "change":  # of a key that earlier scores outlast
                keys["model.learning_rate"] = rng.uniform(0.4, 0.8)
            if action == "change the data":
                keys["model.val_rows"] += 1
            arguments = [*command(), "--force"] if action == "force" else command()
            if action == "kill" or (action != "start" and rng.random() < 0.5):
                first = functools.partial(die_at_file_operation, rng.randrange(60))
                assert spawn(*arguments, first=first).wait() in (0, -9)
            else:
                cli(*arguments)
                damage = None
        assert_all_agree(cli, damage == "damage the best")
        assert mine.items() <= contents("run").items()
