"""Checkpointer: one rank's handle on a run."""

from __future__ import annotations

import concurrent.futures
import contextlib
import datetime
import functools
import math
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, TypeVar

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._core.state import Buffers, Purpose
from tiepoint._errors import TimeoutError, UsageError
from tiepoint._launch import job as _job, workers as _workers
from tiepoint._load import load as _load
from tiepoint._load.offered import Offered
from tiepoint._load.source import Source
from tiepoint._loop.rewind import Rewind
from tiepoint._loop.steps import Loop
from tiepoint._member import FAREWELL_SECONDS, Member
from tiepoint._names.publisher import Names
from tiepoint._reporting import EndlessWatch, Watch, log_events, log_load, log_save
from tiepoint._results import Info, Loaded, info_from
from tiepoint._run import reference
from tiepoint._save import gather as _save
from tiepoint._save.describer import Describer
from tiepoint._save.future import SaveFuture
from tiepoint._save.overlap import LateCopy, StepHooks
from tiepoint._save.owners import SnapshotOwners

_Started = TypeVar("_Started")


class Checkpointer(Member):
    """Saves and loads the checkpoints of one run.

    Every rank calls the constructor, `save`, `save_async`, `snapshot`, `should_save`, `steps`,
    `latest`, `load`, `rollback`, `begin_training`, `end_training` and `close`, in the same order
    and from one thread at a time. The other methods are for any one rank.

    Args:
        target: A folder or s3://BUCKET/PREFIX, which rank 0 then serves, or grpc://HOST:PORT/RUN
            for a daemon, with grpcs:// for TLS.
        rank: By default from torch.distributed, else from the launcher's environment.
        world_size: Likewise. Without either source the process is alone.
        job_id: The same on all ranks of a launch and different for the next. Rarely needed.
        coordinator: Without a daemon, the HOST:PORT where rank 0 is to listen, if the ranks have
            no other way to meet.
        keep_last: After each save, keep this many of the newest checkpoints. With this, keep_best
            or keep_every, what none of them keeps is deleted, unless it is pinned or the latest.
        keep_best: Keep this many of the best, by `best_metric` among the saves' `metrics`.
        best_metric: The name of that metric.
        best_mode: Whether its lowest or its highest values are best.
        keep_every: Keep those whose `step` is a multiple of this.
        keep_state: Only this many of the newest keep their optimizer state and `extra`. Older ones
            are stripped, unless they are pinned. By itself it deletes no checkpoint.
        timeout: Seconds without progress after which a call fails. Calls can override it.
        transport: "grpc" turns shared memory and direct reads off.
        token: The access token. By default the environment variable TIEPOINT_TOKEN.
        memory: Without a daemon, the bytes that each host's writer may use for buffers, 256 MiB
            by default. More helps a store that is fast and far away.
        save_every: When `should_save` is true: at the multiples of a number of steps, or once a
            timedelta has passed since the last save. With this or `rescue`, the job is the
            run's one trainer, as after `begin_training`.
        stop_on: Signals that mean "save and stop". Their earlier handlers return on closing. By
            default there are none, except in `steps`.
        rescue: Hand snapshots to a keeper process on each host, which commits the last one however
            the job ends. It holds this rank's pieces twice. With "hosts", the keepers also hold
            each other's parity, so that a whole host may be lost.
    """

    def __init__(
        self,
        target: _arguments.Target,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        job_id: str | None = None,
        coordinator: str | None = None,
        keep_last: int | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        keep_every: int | None = None,
        keep_state: int | None = None,
        timeout: float = 600,
        transport: _arguments.Transport = "auto",
        token: str | None = None,
        memory: int | None = None,
        save_every: int | datetime.timedelta | None = None,
        stop_on: int | Collection[int] | None = None,
        rescue: bool | Literal["hosts"] = False,
    ) -> None:
        options = _native.JobOptions()
        self._connect_options = _arguments.connect_options(timeout, transport, token)
        options.connect = self._connect_options
        options.job_id = _arguments.text(job_id or "", "job_id")
        options.coordinator = _arguments.text(coordinator or "", "coordinator")
        _arguments.set_retention(
            options, keep_last, keep_best, best_metric, best_mode, keep_every, keep_state
        )
        _arguments.set_schedule(options, save_every, () if stop_on is None else stop_on)
        self._leaves_notices_to_steps = stop_on is None
        if rescue:
            if isinstance(rescue, str) and rescue != "hosts":
                raise UsageError(f'rescue must be True, False or "hosts", not {rescue!r}')
            options.rescue_with(os.fsencode(_job.PROGRAMS / "tiepointd"), rescue == "hosts")
        self._rescues, self._stop_on = bool(rescue), options.stop_on
        if memory is not None:
            options.memory = _arguments.integer(memory, "memory", 1, 2**63 - 1)
        launch = _job.identify(rank, world_size)
        self._world_size = launch.world_size
        self._target = _arguments.target(target)
        super().__init__(_job.join(self._target, launch, options, float(timeout)), launch.rank)
        self._buffers = Buffers(float(timeout))
        self._describer = Describer(self._buffers, self._rank, self._world_size)
        self._hooks = StepHooks()
        self._snapshot_owners = SnapshotOwners()
        self._rewind = Rewind()
        self._offered = Offered(self._await_earlier_rescue)
        try:
            if self._stop_on:
                _workers.shield(self.stop_on)
            self._issue_warnings()
        except BaseException:  # Warnings may have been turned into errors.
            self.close(timeout=FAREWELL_SECONDS)
            raise

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def rescues(self) -> bool:
        return self._rescues

    @property
    def stop_on(self) -> tuple[int, ...]:
        return tuple(self._stop_on)

    def steps(
        self,
        last: int,
        model: Any = None,
        *,
        optimizer: Any = None,
        parts: Mapping[str, Any] | None = None,
        extra: Mapping[Any, Any] | None = None,
        metrics: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> Iterator[int]:
        """Resumes, and yields the steps that are left, up to `last`. The first is 1.

        After each it saves step-N if that is due, and else takes a snapshot if `rescue` is on. Each
        rank's random state goes with both. The loop ends once the last step is durable.

        SIGTERM and SIGUSR1 are a notice, unless `stop_on` was given or the program handles them.
        After a notice it saves a step, and raises Stopped.

        Args:
            last: The number of steps of the whole run.
            model: This and the rest are as for `save_async`.
            extra: It is read anew at each step, and a resume puts the saved values into it.
            metrics: It may be a function, which is called at each save.
            options: The others of `save_async`, and `strict` and `cast` for the resume.
        """
        state = {"model": model, "optimizer": optimizer, "parts": parts, "extra": extra}
        loop = Loop(self, self._rewind, state | options | {"metrics": metrics})
        return loop.run(_arguments.integer(last, "last", 0, 2**63 - 1), self._taking_notices)

    def save(
        self,
        name: str,
        model: Any = None,
        *,
        optimizer: Any = None,
        parts: Mapping[str, Any] | None = None,
        extra: Mapping[Any, Any] | None = None,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        ties: _save.Ties | Mapping[str, _save.Ties] | None = None,
        rename: _arguments.Rename = None,
        files: Mapping[str, bytes | str | os.PathLike[str]] | None = None,
        aliases: Literal["auto", "copy"] = "auto",
        may_differ: _arguments.Patterns = (),
        overwrite: bool = False,
        max_file_size: int | None = None,
        names: Names = "published",
        config: Any = None,
        dtype: Any = None,
        tokenizer: Any = None,
        replaces: Collection[str] | None = None,
        timeout: float | None = None,
    ) -> Info:
        """Commits one checkpoint from the pieces of all ranks, and returns once it is durable.

        Args:
            name: The checkpoint's folder in the run.
            model: A module, a list of pipeline stages, or a state_dict, which may be empty.
            optimizer: One optimizer of the model, or a list.
            parts: Further models by name, each alone or as (model, optimizer).
            extra: Plain values, tensors, PerRank values and objects with a state_dict().
            step: Recorded in the Info.
            metrics: Numbers by name, recorded in the Info.
            ties: [[kept, alias, ...], ...] after `rename`, for ties that span ranks. A dict
                gives such lists by part, with "" for the model.
            rename: From the models' names to stored names: a dict or a function.
            files: Files to attach, by path: bytes, text, or the Path of a file or a folder to copy.
            aliases: "copy" writes a tied tensor under every one of its names.
            may_differ: Patterns of names whose replicas are not compared.
            overwrite: Replace a checkpoint of the same name.
            max_file_size: Tensor bytes in one file, 5 GB by default.
            names: A transformers model's files get the names and shapes that save_pretrained
                writes, or with "memory" those of its state_dict. Loads offer the latter either way.
                With a function from a state_dict to a state_dict, any model's files get what that
                returns. It may only move elements, and is traced on the whole job's tensors.
            config: A dict or a transformers config, which is written as config.json.
            dtype: Casts the model's files. With an optimizer or `extra`, the originals are kept.
            tokenizer: A tokenizer or a processor, whose files are attached. Rank 0's counts.
            replaces: With `overwrite`, also take the place of a link, or of a folder that is no
                checkpoint. These files of that folder are removed, and the others move in.
            timeout: Replaces the Checkpointer's.
        """
        request = _save.Request(
            model, optimizer, parts, extra, step, metrics, ties, rename, files, aliases,
            may_differ, overwrite, max_file_size, names, config, dtype, tokenizer, replaces,
        )  # fmt: skip
        start = time.monotonic()
        self._offered.let_go()
        with self._collective() as native, self._saves.then_earlier_failure(name, "was committed"):
            self._describer.share_inventory(native, request, timeout, self.preparing)
            with self.preparing():
                state, options, limit = self._describer.describe(
                    name, request, Purpose.SAVE, timeout
                )
            with Watch(self._connect_options, f"saving {name!r}", self._rank) as watch:
                saved = native.save(name, state.native, options, limit, watch)
                return self._report_save(saved, time.monotonic() - start)

    def save_async(
        self,
        name: str,
        model: Any = None,
        *,
        optimizer: Any = None,
        parts: Mapping[str, Any] | None = None,
        extra: Mapping[Any, Any] | None = None,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        ties: _save.Ties | Mapping[str, _save.Ties] | None = None,
        rename: _arguments.Rename = None,
        files: Mapping[str, bytes | str | os.PathLike[str]] | None = None,
        aliases: Literal["auto", "copy"] = "auto",
        may_differ: _arguments.Patterns = (),
        overwrite: bool = False,
        max_file_size: int | None = None,
        names: Names = "published",
        config: Any = None,
        dtype: Any = None,
        tokenizer: Any = None,
        replaces: Collection[str] | None = None,
        timeout: float | None = None,
        overlap: bool = False,
    ) -> concurrent.futures.Future[Info]:
        """As `save`, but returns as soon as everything may be changed again.

        It first waits for the save before it, and refuses a name that is taken. A later failure
        that nobody takes from the Future is raised by `wait`, by `close`, or by the next save after
        that one has been tried.

        With `overlap` it returns sooner, and the optimizers' parameters and state are copied while
        the next passes run. Their next step waits for that. Until that step, or `wait_copied`, the
        caller must write those tensors in no other way.
        """
        request = _save.Request(
            model, optimizer, parts, extra, step, metrics, ties, rename, files, aliases,
            may_differ, overwrite, max_file_size, names, config, dtype, tokenizer, replaces,
        )  # fmt: skip
        start = time.monotonic()
        with (
            self._collective() as native,
            self._saves.then_earlier_failure(name, "has been started"),
        ):
            try:
                self._describer.share_inventory(native, request, timeout, self.preparing)
            except BaseException:
                native.skip_snapshot()
                raise
            pending = self._start_copy(
                native.save_async, name, request, timeout, overlap, self.preparing()
            )
            finish = functools.partial(self._report_save, blocked=time.monotonic() - start)
            return self._saves.add(SaveFuture(name, pending, finish))

    def snapshot(
        self,
        name: str,
        model: Any = None,
        *,
        optimizer: Any = None,
        parts: Mapping[str, Any] | None = None,
        extra: Mapping[Any, Any] | None = None,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        ties: _save.Ties | Mapping[str, _save.Ties] | None = None,
        rename: _arguments.Rename = None,
        files: Mapping[str, bytes | str | os.PathLike[str]] | None = None,
        aliases: Literal["auto", "copy"] = "auto",
        may_differ: _arguments.Patterns = (),
        overwrite: bool = False,
        max_file_size: int | None = None,
        names: Names = "published",
        config: Any = None,
        dtype: Any = None,
        tokenizer: Any = None,
        timeout: float | None = None,
        overlap: bool = False,
    ) -> bool:
        """Copies the state as `save_async` does, and writes nothing. It needs `rescue=True`.

        The keepers commit the last one when the job ends, unless a save has made it needless. It
        does not wait for a pending save. With rescue="hosts" it is skipped while the keepers are
        busy with the one before, and then returns False.
        """
        request = _save.Request(
            model, optimizer, parts, extra, step, metrics, ties, rename, files, aliases,
            may_differ, overwrite, max_file_size, names, config, dtype, tokenizer,
        )  # fmt: skip
        with self._exclusive() as native:
            if not self._rescues:
                raise UsageError("a snapshot needs Checkpointer(..., rescue=True)")
            is_ready = False
            try:
                self._describer.share_inventory(
                    native, request, timeout, self.preparing, for_snapshot=True
                )
                is_ready = native.is_ready_for_snapshot(_arguments.seconds(timeout))
            finally:
                if not is_ready:
                    native.skip_snapshot()
            if is_ready:
                self._start_copy(
                    native.snapshot, name, request, timeout, overlap, contextlib.nullcontext()
                )
        self._issue_warnings()
        return is_ready

    def should_save(self, step: int) -> bool:
        """Every rank calls it once at every step. It is true on all of them at the same step: when
        `save_every` says so, and once after any rank has had a signal or a `request_stop`."""
        with self._exclusive() as native:
            return native.should_save(_arguments.integer(step, "step", -(2**63) + 1, 2**63 - 1))

    def should_stop(self) -> bool:
        """True on all ranks from the step at which `should_save` was true for a stop."""
        return self._has_stopped if self._native is None else self._native.should_stop()

    def request_stop(self) -> None:
        """Has the effect of a signal in `stop_on`. Any thread of any rank may call it."""
        if (native := self._native) is not None:
            native.request_stop()

    def prepare(
        self,
        model: Any = None,
        *,
        optimizer: Any = None,
        parts: Mapping[str, Any] | None = None,
        extra: Mapping[Any, Any] | None = None,
        names: Names = "published",
        config: Any = None,
        dtype: Any = None,
    ) -> None:
        """Gets the memory for a `save_async` of these ready, in the background.

        The first such save then stops training no longer than later ones. It counts the state that
        PyTorch's optimizers will make in their first step. It waits for a pending save, and for no
        other rank.
        """
        with self._exclusive() as native:
            self._saves.join()
            native.wait()
            native.wait_copied()
            wishes = {"names": names, "config": config, "dtype": dtype}
            self._describer.prepare(native, _save.Request(model, optimizer, parts, extra, **wishes))

    def wait_copied(self, *, timeout: float | None = None) -> None:
        """Waits until an overlapped save has its copy, so that anything may be changed again."""
        self._check_process()
        limit, late = _arguments.seconds(timeout), self._hooks.copy
        if late is not None and not late.wait(None if limit == math.inf else limit):
            raise TimeoutError(f"the overlapped copy is still running after {limit:g} s")

    def wait(self, *, timeout: float | None = None) -> None:
        """Waits for the pending save, and raises a failure that nobody has collected.

        After `timeout` seconds, or Ctrl-C, the save goes on.
        """
        self._check_process()
        self._saves.wait(_arguments.seconds(timeout))
        if failure := self._saves.take_failure():
            raise failure
        if self._native is not None:
            with self._exclusive() as native:
                native.wait()
        self._issue_warnings()

    def begin_training(self, resumes_from: Info | None = None) -> None:
        """Makes this job the run's one trainer, until `end_training` or `close`.

        It waits for another trainer to end, to fall silent for 30 s or to make no step for the
        timeout, and raises a TimeoutError if that one trains on. A step is a call of `should_save`
        or `snapshot`, or a save or a load. With `resumes_from`, the next save or rescue first rolls
        the run back to that checkpoint.
        """
        with self._collective() as native, self._waiting() as watch:
            with self.preparing():
                start = None if resumes_from is None else reference(resumes_from)
            native.begin_training(start, watch)

    def end_training(self, *, timeout: float | None = None) -> None:
        """Lets the next trainer in."""
        with self._collective() as native:
            with self.preparing():
                limit = _arguments.seconds(timeout)
            native.end_training(limit)

    def rollback(self, name: str | Info, *, timeout: float | None = None) -> Info:
        """Makes a checkpoint the latest, abandons those after it, and voids earlier snapshots.

        It deletes nothing and loads nothing, and is refused while another job trains on the run.
        """
        with self._collective() as native:
            with self.preparing():
                target, limit = reference(name), _arguments.seconds(timeout)
            latest = info_from(native.roll_back(target, limit))
            self._rewind.note_rollback(latest)
            return latest

    def latest(
        self, *, with_state: bool = False, in_memory: bool = False, timeout: float | None = None
    ) -> Info | None:
        """The newest commit that is neither diverged nor abandoned, or None in a new run.

        It is the same on all ranks, and waits for the rescue of an earlier job. With `with_state`,
        it is the newest such that has an optimizer's state or `extra`. With `in_memory`, it need
        not wait, and may give the snapshot that the rescue is committing, which `load` takes.
        """
        with self._collective() as native, self._waiting() as watch:
            with self.preparing():
                limit = _arguments.seconds(timeout)
            info = native.latest(bool(with_state), bool(in_memory), limit, watch)
            return None if info is None else self._offered.note(info_from(info))

    def load(
        self,
        name: str | Info = "latest",
        model: Any = None,
        *,
        optimizer: Any = None,
        parts: Mapping[str, Any] | None = None,
        extra: Mapping[Any, Any] | None = None,
        strict: bool = True,
        cast: bool = False,
        rename: _arguments.Rename = None,
        retie: bool = False,
        device_map: Any = None,
        offload_folder: _arguments.Target | None = None,
        timeout: float | None = None,
    ) -> Loaded:
        """Fills what is given, in place and in its own sharding.

        With nothing given, it returns the model as whole CPU tensors, and all of `extra`. A load
        that is refused for names, shapes, dtypes or ties changes nothing on any rank. While an
        earlier job's last snapshot is being committed, "latest" is read from its keepers' memory.

        Args:
            name: The checkpoint.
            model: As for `save`. A rank that wants nothing gives an empty dict.
            optimizer: It gets the saved state and options, and keeps its own grouping.
            parts: As for `save`. None in place of a model returns it as whole tensors.
            extra: As for `save`. None in place of a value returns the saved one.
            strict: Refuse missing and unexpected names in the given models and optimizers.
            cast: Convert to the destination's dtypes.
            rename: From stored names to the models' names: a dict or a function.
            retie: Make tensors one again that are tied in the checkpoint and separate here.
            device_map: Where accelerate is to place the model's modules.
            offload_folder: For the weights that `device_map` puts on "disk".
            timeout: Replaces the Checkpointer's.
        """
        with self._collective() as native:
            with self.preparing():
                limit = _arguments.seconds(timeout)
                wanted = reference(name)
                takes_all = all(given is None for given in (model, optimizer, parts, extra))
                models = _arguments.models(model, optimizer, parts)
            request = _load.Request(
                models={"": (None, [])} if takes_all else models,
                extra=extra,
                takes_all_extra=takes_all,
                strict=bool(strict),
                cast=bool(cast),
                rename=rename,
                retie=bool(retie),
                device_map=device_map,
                offload_folder=offload_folder,
                timeout=limit,
            )
            start = time.monotonic()
            self._describer.forget()
            voids = self._snapshot_owners.are_among(model, optimizer, parts, extra)
            with Watch(self._connect_options, f"loading {wanted[0]!r}", self._rank) as watch:

                def open_source(in_memory: bool) -> Source:
                    opened = native.open(wanted, in_memory, limit, self._waiting())
                    return Source(opened, self._open_alone, self._rank, self._world_size)

                def fill(opened: _native.Checkpoint, state: _native.State, strictly: bool) -> Any:
                    return native.load(opened, state, strictly, voids, limit, watch)

                loaded = self._offered.load(
                    open_source,
                    lambda source: _load.run(source, request, self._buffers, fill, self.preparing),
                )
            log_load(loaded.info, self._rank, start)
            self._rewind.note_load(loaded.info)
            return loaded

    def checkpoint(self, name: str | Info) -> _native.Checkpoint:
        """As Reader.checkpoint. It also gives a snapshot that `load` has found in memory."""
        return self._offered.opened(name) or super().checkpoint(name)

    def __repr__(self) -> str:
        return f"<Checkpointer for {self._target!r}, rank {self._rank} of {self._world_size}>"

    def _waiting(self) -> EndlessWatch:
        """Says at once who holds the run that a call waits for."""
        return EndlessWatch(self._connect_options, "waiting")

    def _leave(self, native: _native.Checkpointer, timeout: float | None) -> None:
        self._offered.close()
        super()._leave(native, timeout)
        self._hooks.remove_all()
        self._buffers = Buffers()
        self._describer = Describer(self._buffers, self._rank, self._world_size)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[_native.RunClient]:
        self._offered.await_commit()
        with super()._asking() as run:
            yield run

    def _await_earlier_rescue(self) -> None:
        if self._native is not None and os.getpid() == self._process:
            self._native.await_earlier_rescue()

    @contextlib.contextmanager
    def _taking_notices(self) -> Iterator[None]:
        """Around the loop of `steps`. After a stop, the signals are taken until closing."""
        defaults = (signal.SIGTERM, signal.SIGUSR1) if self._leaves_notices_to_steps else ()
        signals: list[int] = [one for one in defaults if signal.getsignal(one) is signal.SIG_DFL]
        if signals:
            self._open().stop_on(signals)
            _workers.shield(signals)
        try:
            yield
        finally:
            if signals and self._native and os.getpid() == self._process and not self.should_stop():
                self._native.stop_on([])

    def _open_alone(self, info: Info) -> _native.Checkpoint:
        """Works after closing too, when rank 0 may have stopped serving."""
        if self._native is not None:
            return self.checkpoint(info)
        target = os.fsencode(self._target)
        return _native.RunClient.connect(target, self._connect_options).open(reference(info))

    def _start_copy(
        self,
        call: Callable[..., _Started],
        name: str,
        request: _save.Request,
        timeout: float | None,
        overlap: bool,
        preparing: contextlib.AbstractContextManager[None],
    ) -> _Started:
        """`call` is C++'s save_async or snapshot. `preparing` goes around what leads up to it."""
        late = None
        self._offered.let_go()
        try:
            with preparing:
                try:
                    # The hooks know of one copy at a time.
                    self._open().wait_copied()
                    late = LateCopy(self._rank, self._hooks) if overlap else None
                    # C++ calls it back, so it is kept here whatever becomes of this call.
                    self._hooks.copy = late
                    if self._rescues:
                        self._snapshot_owners.note(*request[:4])
                    state, options, limit = self._describer.describe(
                        name, request, Purpose.SAVE_ASYNC, timeout, late
                    )
                except BaseException:
                    self._open().skip_snapshot()
                    raise
            return call(name, state.native, options, limit, Watch(self._connect_options, name))
        except BaseException:
            if late is not None:
                late.give_up()
            raise

    def _report_save(self, saved: _native.Info, blocked: float) -> Info:
        info = info_from(saved, blocked)
        log_save(info, self._rank)
        log_events(self._connect_options)
        return info
