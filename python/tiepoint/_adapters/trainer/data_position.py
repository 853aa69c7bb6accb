"""The part of TrainerMixin that goes on in the data where the checkpoint stopped.

The stock Trainer finds that place by dividing the step by the steps of an epoch, which is wrong
once the global batch has changed. So a checkpoint records the place in samples. On a resume the
stock Trainer is shown, for a moment, the step that this place has with the new batch, and skips
those steps itself. What is left of a step is taken off the loader for that epoch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from transformers.trainer_utils import has_length

from tiepoint import UsageError
from tiepoint._adapters.trainer import subclasses, trainer_batch
from tiepoint._adapters.trainer.data_order import Order
from tiepoint._adapters.trainer.diversion import diverted
from tiepoint._adapters.trainer.session import Part
from tiepoint._adapters.trainer.trainer_batch import Batch

POSITION_FILE = "data_position.json"


@dataclasses.dataclass
class Position:
    """Attributes:
    samples: Those of `epoch` that have been trained on, by all ranks.
    length: The samples of an epoch, where the order is known and they can be counted.
    follows_steps: Whether the stock Trainer would find this place with the same batch.
    """

    batch: Batch
    epoch: int = 0
    samples: int = 0
    length: int | None = None
    follows_steps: bool = True

    @classmethod
    def parse(cls, text: bytes) -> Position:
        fields = json.loads(text)
        return cls(**fields | {"batch": Batch(*fields["batch"])})


@dataclasses.dataclass
class Origin:
    """What a checkpoint says of the data. `state` is its trainer_state.json."""

    state: Mapping[str, Any]
    batch: Batch | None
    position: Position | None = None


class _Counter(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.position: Position | None = None
        self.is_sized = self._has_ended = False
        self.first_epoch = contextlib.ExitStack()

    def on_train_begin(self, *_given: Any, **_named: Any) -> None:
        self._has_ended = False

    def on_epoch_begin(self, *_given: Any, **_named: Any) -> None:
        if self.position and self._has_ended:
            self.position.epoch, self.position.samples = self.position.epoch + 1, 0

    def on_step_end(self, *_given: Any, **_named: Any) -> None:
        if self.position:
            self.position.samples += self.position.batch.total

    def on_epoch_end(self, *_given: Any, **_named: Any) -> None:
        self._has_ended = True
        self.first_epoch.close()


class Positioning(Part):
    # Set for a call of `train` that resumes.
    _tiepoint_origin: Origin | None = None
    __counter: _Counter | None = None
    __shown_step: int | None = None
    # The batches of the first epoch, if samples have been taken off it.
    __batches: int | None = None

    def train(self, *given: Any, **named: Any) -> Any:
        self.__counter = counter = _Counter()
        self.add_callback(counter)
        try:
            with counter.first_epoch:
                return super().train(*given, **named)
        finally:
            self.remove_callback(counter)

    def _position_file(self) -> dict[str, bytes]:
        if self.__counter is None or (position := self.__counter.position) is None:
            return {}
        if self.__counter.is_sized and self.state.epoch == position.epoch + 1:
            position = dataclasses.replace(position, epoch=position.epoch + 1, samples=0)
        return {POSITION_FILE: json.dumps(vars(position)).encode()}

    def set_initial_training_values(self, args: Any, loader: Any, *given: Any, **named: Any) -> Any:
        values = super().set_initial_training_values(args, loader, *given, **named)
        if (counter := self.__counter) is None:
            return values
        counter.first_epoch.close()  # auto_find_batch_size comes here again.
        epochs, per_epoch, *others, max_steps = values
        batch, is_sized = trainer_batch.of_trainer(self), has_length(loader)
        is_usual = not subclasses.overrides(type(self).__mro__, "get_resumed_dataloader")
        is_usual &= not is_sized or per_epoch == math.ceil(len(loader) / batch.accumulation)
        order = Order(loader, batch, is_skipped_as_usual=is_usual)
        length = len(order.source) if is_sized and not order.depends_on else None
        now = counter.position = Position(batch, length=length)
        counter.is_sized, self.__shown_step, self.__batches = is_sized, None, None
        if (origin := self._tiepoint_origin) is None:
            return values

        step = origin.state["global_step"]
        saved = None if args.ignore_data_skip else _place(origin, now, order, args, is_sized)
        if saved is None:
            now.epoch, done = divmod(step, per_epoch)
            now.samples = 0 if args.ignore_data_skip else done * batch.total
            return values

        now.epoch, now.samples, now.follows_steps = saved.epoch, saved.samples, False
        (done, rest), in_first = divmod(now.samples, batch.total), per_epoch
        if rest:
            counter.first_epoch.enter_context(order.without_first(rest))
        if not is_sized:
            # The stock Trainer takes max_steps for the length of a stream, and would end it there.
            per_epoch += done
        else:
            self.__batches = len(loader) if rest else None
            in_first = math.ceil(len(loader) / batch.accumulation) if rest else per_epoch
            if done >= in_first:
                counter.first_epoch.close()
                now.epoch, now.samples, self.__batches = now.epoch + 1, 0, None
                done, in_first = 0, per_epoch
            ahead = (now.epoch + 1) * per_epoch - (in_first - done) - step
            if args.max_steps > 0:
                epochs = math.ceil((max_steps + ahead) / per_epoch) if max_steps > step else 0
            else:
                max_steps = max(max_steps - ahead, step)
                epochs = epochs if max_steps > step else 0
        self.__shown_step = now.epoch * per_epoch + done
        return epochs, per_epoch, *others, max_steps

    def _load_callback_state(self) -> None:
        """The stock Trainer next works its place out, and then calls init_training_references."""
        super()._load_callback_state()
        if self.__counter is None:
            return
        first_epoch = self.__counter.first_epoch
        first_epoch.enter_context(diverted(transformers.trainer, "skip_first_batches", self.__skip))
        if self.__shown_step is None:
            return
        step, self.state.global_step = self.state.global_step, self.__shown_step

        def put_back(stock: Callable[..., None], state: Any, *given: Any, **named: Any) -> None:
            state.global_step = step
            undo.close()
            stock(state, *given, **named)

        undo = first_epoch.enter_context(contextlib.ExitStack())
        undo.enter_context(diverted(type(self.state), "init_training_references", put_back))

    def __skip(self, stock: Callable[..., Any], loader: Any, *given: Any, **named: Any) -> Any:
        """With some releases the loader that skips would have the order of the first epoch."""
        assert self.__counter and self.__counter.position
        skipping = stock(loader, *given, **named)
        for one in (loader, skipping):
            if hasattr(one, "set_epoch"):
                one.set_epoch(self.__counter.position.epoch)
        return skipping

    def _run_epoch(self, *given: Any, **named: Any) -> Any:
        """Before transformers 5.3 had this, it measured the loader anew for each epoch."""
        batches, self.__batches = self.__batches, None
        if batches is not None:
            steps = math.ceil(batches / self.args.gradient_accumulation_steps)
            named |= {"steps_in_epoch": batches, "num_update_steps_per_epoch": steps}
        return super()._run_epoch(*given, **named)


def _place(
    origin: Origin, now: Position, order: Order, args: Any, is_sized: bool
) -> Position | None:
    """Where to go on, or None to leave that to the stock Trainer. Raises if no place is right."""
    if origin.batch is None:
        return None
    saved = origin.position or _estimate(origin.state, origin.batch, now.length, args, is_sized)
    if saved.length and now.length and saved.length != now.length:
        return None  # It is other data.
    is_changed = any(getattr(saved.batch, x) != getattr(now.batch, x) for x in order.depends_on)
    if order.depends_on and saved.samples and (is_changed or saved.samples % now.batch.total):
        raise UsageError(_refusal(saved.batch, now.batch, order))
    is_same = saved.follows_steps and saved.batch.total == now.batch.total
    return None if is_same and (is_sized or not saved.epoch) else saved


def _estimate(
    state: Mapping[str, Any], batch: Batch, length: int | None, args: Any, is_sized: bool
) -> Position:
    """From the epoch, whose fraction the stock Trainer counts in batches. Without a `length` it
    only tells whether an epoch has begun."""
    progress = state.get("epoch") or 0
    epoch = math.floor(progress) if is_sized else max(math.ceil(progress) - 1, 0)
    if not is_sized:
        steps = round((progress - epoch) * state["max_steps"])
    elif length is None:
        steps = math.ceil(progress - epoch)
    else:
        # The epoch's last batch was either short or dropped.
        about = round((progress - epoch) * length / batch.total, 6)
        steps = math.floor(about) if args.dataloader_drop_last else math.ceil(about)
    return Position(batch, epoch, steps * batch.total)


def _refusal(saved: Batch, now: Batch, order: Order) -> str:
    same = {name: getattr(saved, name) for name in order.depends_on - {"total"}}
    kept = now._replace(accumulation=1, **same)
    accumulation, rest = divmod(saved.total, kept.total)
    kept = saved if rest else kept._replace(accumulation=accumulation)
    ways = [f"gradient_accumulation_steps={kept.accumulation}"]
    if kept.per_device != now.per_device:
        ways.append(f"per_device_train_batch_size={kept.per_device}")
    if kept.ranks != now.ranks:
        ways.append(f"{kept.ranks} data-parallel ranks")
    return (
        f"the checkpoint stopped within an epoch, with a global batch of {saved}, and this run has "
        f"{now}. The order of this {type(order.source).__name__} may change with that, so samples "
        f"would be repeated or skipped. Keep the batch with {' and '.join(ways)}, or set "
        "ignore_data_skip=True to begin an epoch afresh"
    )
