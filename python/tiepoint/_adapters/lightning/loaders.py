"""Makes the counters of Lightning's loop agree with a tiepoint.data.Loader.

Lightning tells the Loader each epoch's number, and ends the epoch by its own count of batches.
Where a resume leaves either of them wrong, samples would be left out or repeated.
"""

from __future__ import annotations

from typing import Any

from lightning.pytorch.loops.loop import _Loop

from tiepoint import UsageError
from tiepoint.data import Loader
from tiepoint.integration import warn


def align(trainer: Any) -> None:
    """Collective. For the start of training, when Lightning has loaded the loaders' states."""
    loop = trainer.fit_loop
    every = loop._combined_loader.flattened
    if not (ours := [one for one in every if isinstance(one, Loader)]):
        return
    _refuse_other_ranks(trainer, ours)
    if loop.restarted_on_epoch_end:
        # With max_steps, Lightning would go on with an epoch of one batch. Its own setter of
        # `restarting` insists on that.
        _Loop.restarting.fset(loop, False)
        loop.reset()
    elif loop.restarted_mid_epoch:
        # Of several, the one that is as long as the epoch sets the pace.
        pacing = [one for one in ours if len(every) == 1 or len(one) == loop.max_batches]
        if pacing:
            _count_batches(loop, pacing[0])
        if loop.epoch_progress.total.processed == loop.epoch_progress.total.started:
            # After a save at the last batch, Lightning has gone on to the next epoch. If it did
            # not count that as begun, a resume from within it would start it anew.
            loop.reset_restart_stage()


def _refuse_other_ranks(trainer: Any, loaders: list[Loader]) -> None:
    ranks = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    is_right = all(one.world_size == ranks for one in loaders)
    if not trainer.strategy.reduce_boolean_decision(is_right):
        raise UsageError(
            f"the Trainer has {ranks} data-parallel ranks, but a Loader has another world_size; "
            "make it in train_dataloader(), and under tensor parallelism give it rank and "
            "world_size"
        )


def _count_batches(loop: Any, loader: Loader) -> None:
    """The saved count is of batches of the old size, on the old number of ranks."""
    progress = loop.epoch_loop.batch_progress
    count = progress.current
    if count.processed < count.ready:
        warn("the checkpoint was saved in the middle of a batch, which the Loader does not repeat")
    taken = len(loader) - loader.batches_left
    done = loop.max_batches if progress.is_last_batch else min(taken, loop.max_batches)
    count.ready = count.started = count.processed = done
    # Lightning is about to complete the batch at whose end it saved.
    count.completed = done - loop.epoch_loop.restarted_on_train_batch_end
