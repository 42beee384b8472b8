"""How far a network's training has come. Checkpoints store this, so its names must not change."""

import time
from dataclasses import dataclass, field


@dataclass
class TrainingProgress:
    """The curve of the finished epochs, and the totals of the current one."""

    step: int = 0  # Within the epoch.
    loss: float = 0.0  # Summed over the epoch so far.
    seconds: float = 0.0
    curve: list[dict[str, float]] = field(default_factory=list)
    diverged: bool = False


def epoch_record(
    *, train_loss: float, val_loss: float, objective_value: float, lr: float, seconds: float
) -> dict[str, float]:
    """Return the point of the curve for an epoch that has just ended."""
    return {
        "train_loss": train_loss,
        "val_loss": val_loss,
        "merit": objective_value,
        "lr": lr,
        "seconds": seconds,
        "time": time.time(),
    }
