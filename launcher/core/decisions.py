"""What the launcher has decided by itself to keep a run going. Every checkpoint holds it."""

import dataclasses
from typing import Any, Self

DECISIONS = "launcher.decisions"  # their key in a checkpoint's state


@dataclasses.dataclass
class Decisions:
    """Checkpoints store these fields by name."""

    # After running out of memory
    accumulation_steps: int = 1
    accumulation_phase: int = 0  # the phase that needed them
    eval_batch_size: int | None = None  # the most for one device

    # After a loss or a gradient that was not finite
    skipped_steps: int = 0
    skipped_in_epoch: int = 0
    rollbacks: int = 0
    rolled_back_from: list[int] = dataclasses.field(default_factory=list)  # steps of this epoch
    # Those that failed again, while it is open whether the batch or the weights are at fault
    suspects: list[int] = dataclasses.field(default_factory=list)
    bad_batches: list[int] = dataclasses.field(default_factory=list)  # and where it is the batch
    rate_factor: float = 1.0
    epoch_start: int | None = None  # the step that a rollback would go back to, if one may come

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        """Give the decisions in a checkpoint's state."""
        return cls(**state.get(DECISIONS, {}))
