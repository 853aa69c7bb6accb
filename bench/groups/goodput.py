"""How much of a job's time goes into steps that are kept, when it is killed at random."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import random
import shutil
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from bench import flash_checkpoint, jobs, loops, shapes
from bench.results import Row, median
from bench.settings import Settings
from bench.workload import State

_SEED = 0
_SECONDS_BETWEEN_KILLS = 15
# The contenders take turns of this length, since a machine's speed drifts from minute to minute.
_SECONDS_OF_A_ROUND = 45
# For those that also keep each step in memory.
_SECONDS_BETWEEN_SAVES = 30
_VOCABULARY, _TOKENS = 4096, 128


class _Trainer:
    """One rank's. It shards the model, which it has from before the fork."""

    def __init__(self, model: Any) -> None:
        mesh = init_device_mesh("cpu", (shapes.RANKS,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())

    def step(self, number: int) -> float:
        generator = torch.Generator().manual_seed(number * shapes.RANKS + dist.get_rank())
        tokens = torch.randint(_VOCABULARY, (1, _TOKENS), generator=generator)
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.item())

    def tensors(self) -> State:
        """The live ones, so that the peers need to gather them only once."""
        weights, optimizer = get_state_dict(self.model, self.optimizer)
        state: State = dict(weights)
        moments: Any = optimizer["state"]
        for name, values in moments.items():
            # get_state_dict has made the state with an empty step.
            values["step"].zero_()
            state |= {f"{name}.{key}": value for key, value in values.items()}
        return state


class _Contest:
    def __init__(self, settings: Settings) -> None:
        self.rounds = max(round(settings.seconds / _SECONDS_OF_A_ROUND), 1)
        self._folder, self._seconds = settings.folder, settings.seconds / self.rounds
        self._run = settings.folder / "run"
        config: Any = transformers.AutoConfig.for_model(
            "llama",
            vocab_size=_VOCABULARY,
            hidden_size=512,
            intermediate_size=1408,
            num_attention_heads=8,
            num_hidden_layers=max(round(8 * settings.size), 1),
            use_cache=False,
        )
        torch.manual_seed(_SEED)
        self._model = transformers.AutoModelForCausalLM.from_config(config)
        self.state_bytes = 3 * sum(tensor.nbytes for tensor in self._model.parameters())
        self._losses: dict[tuple[int, int], float] = {}

    def draw_kills(self, chance: random.Random) -> list[float]:
        """For one round, as in a Poisson process with that many events. The last one ends it."""
        count = round(self._seconds / _SECONDS_BETWEEN_KILLS)
        return [*sorted(chance.uniform(0, self._seconds) for _ in range(count - 1)), self._seconds]

    def undisturbed(self) -> float:
        """Returns the seconds of a step, and notes the losses that all others must repeat."""

        def train(line: Connection) -> None:
            trainer = _Trainer(self._model)
            for step in itertools.count(1):
                loss = trainer.step(step)
                line.send((time.monotonic(), loss))

        ends: list[float] = []
        with jobs.Job(self._folder, shapes.RANKS, train) as job:
            while len(ends) < 2 or ends[-1] - ends[0] < self._seconds:
                times, losses = zip(*job.receive(), strict=True)
                ends.append(max(times))
                self._losses |= {(len(ends), rank): loss for rank, loss in enumerate(losses)}
        return (ends[-1] - ends[0]) / (len(ends) - 1)

    def cost_of_dcp(self) -> float:
        """The seconds that a save adds to the steps during which it runs."""

        def train(line: Connection) -> None:
            trainer = _Trainer(self._model)
            loop = loops.Dcp(self._run, trainer.tensors(), 1)
            added = []
            for step in range(1, 4):
                start = time.monotonic()
                trainer.step(step)
                middle = time.monotonic()
                loop.end_step(step)
                trainer.step(step)
                loop.wait()
                added.append(time.monotonic() - middle - (middle - start))
            line.send(median(added))

        with jobs.Job(self._folder, shapes.RANKS, train) as job:
            cost: float = max(0, *job.receive())
        shutil.rmtree(self._run)
        return cost

    def under_kills(self, kind: str, save_every: int, kills: list[float]) -> list[float]:
        """Trains a new run, and returns the seconds of each step that was kept."""
        train = functools.partial(self._train, kind, save_every)
        kept: dict[int, float] = {}
        with (
            flash_checkpoint.agent_of_next_jobs() if kind == "DLRover" else contextlib.nullcontext()
        ):
            start = time.monotonic()
            for kill in kills:
                with jobs.Job(self._folder, shapes.RANKS, train) as job:
                    time.sleep(max(start + kill - time.monotonic(), 0))
                for rank, steps in enumerate(job.unread()):
                    for step, seconds, loss in steps:
                        self._check(kind, step, rank, loss)
                        if rank == 0:
                            kept[step] = seconds
            # One more start, off the clock, shows what has survived the last kill.
            with jobs.Job(self._folder, shapes.RANKS, train) as job:
                for _ in range(2):
                    for rank, (step, _, loss) in enumerate(job.receive()):
                        self._check(kind, step, rank, loss)
            jobs.await_keepers()
        shutil.rmtree(self._run, ignore_errors=True)
        os.sync()
        return [kept[number] for number in range(1, step - 1)]

    def _check(self, kind: str, step: int, rank: int, loss: float) -> None:
        if self._losses.setdefault((step, rank), loss) != loss:
            raise AssertionError(f"with {kind}, step {step} differs from that of an unbroken run")

    def _train(self, kind: str, save_every: int, line: Connection) -> None:
        trainer = _Trainer(self._model)
        loop: loops.Loop
        if kind == "ours":
            loop = loops.Ours(self._run, trainer.model, trainer.optimizer, save_every=save_every)
        else:
            peer = loops.Dcp if kind == "DCP" else loops.Dlrover
            loop = peer(self._run, trainer.tensors(), save_every)
        for step in itertools.count(loop.resume() + 1):
            start = time.monotonic()
            loss = trainer.step(step)
            line.send((step, time.monotonic() - start, loss))
            loop.end_step(step)


def goodput(settings: Settings) -> list[Row]:
    """The row has the seconds that it takes to get one step further."""
    loops.import_all(with_peers=settings.peers)
    contest = _Contest(settings)
    chance = random.Random(_SEED)
    rounds = [contest.draw_kills(chance) for _ in range(contest.rounds)]
    steps = [step := contest.undisturbed()]
    details = {
        "the state, MB": f"{contest.state_bytes / 1e6:.0f}",
        "kills after, s": "; ".join(", ".join(f"{at:.1f}" for at in kills) for kills in rounds),
    }
    rarely = math.ceil(_SECONDS_BETWEEN_SAVES / step)
    entrants = {"ours": ("ours", rarely)}
    if settings.peers:
        cost = contest.cost_of_dcp()
        between_kills = settings.seconds / sum(map(len, rounds))
        young = max(round(math.sqrt(2 * cost * between_kills) / step), 1)
        details["a save of DCP"] = f"{cost:.2f} s, for which Young's interval is {young} steps"
        entrants["DLRover"] = ("DLRover", rarely)
        for interval in (math.ceil(young / 2), young, 2 * young):
            entrants[f"DCP with an interval of {interval}"] = ("DCP", interval)
    all_kept: dict[str, list[float]] = {name: [] for name in entrants}
    for kills in rounds:
        for name, (kind, save_every) in entrants.items():
            all_kept[name] += contest.under_kills(kind, save_every, kills)
        steps.append(contest.undisturbed())
    step = statistics.mean(steps)
    details["an unbroken step between the rounds, s"] = ", ".join(f"{one:.2f}" for one in steps)
    times = {}
    for name, kept in all_kept.items():
        times[name] = [settings.seconds / len(kept) if kept else math.inf]
        details[f"goodput of {name}"] = (
            f"{len(kept) * step / settings.seconds:.0%}, with {len(kept)} steps kept, "
            f"in which it spent {sum(kept) / settings.seconds:.0%} of the time"
        )
    ours = times.pop("ours")
    best = min(times.values(), default=[])
    return [Row("goodput", ours, best, [step], times, details)]
