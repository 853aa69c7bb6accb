"""Random functions that only move elements, and random ways to deal tensors out to ranks."""

import itertools
import math

import torch

import tiepoint
from checks import numbered

LENGTHS = [1, 2, 3, 4, 6, 8]


def tensors(random):
    shapes = [random.choices(LENGTHS, k=random.randint(1, 3)) for _ in range(random.randint(1, 3))]
    return {f"t{number}": numbered(*shape) + 1000 * number for number, shape in enumerate(shapes)}


def function(seed, new_random):
    """It draws the same moves at each call, so it can be run on stand-ins and on real tensors."""

    def moved(state_dict):
        random, parts = new_random(seed), [state_dict[name] for name in sorted(state_dict)]
        for _ in range(random.randint(0, 6)):
            last = parts.pop(random.randrange(len(parts)))
            made = random.choice(MOVES)(random, last if last.ndim else last[None], parts)
            parts += [part for part in made if part.numel()]
            if not parts:
                parts.append(last)
        # Some keep a name in memory, though not their own.
        return {random.choice("tu") + str(number): part for number, part in enumerate(parts)}

    return moved


def _axis(random, tensor):
    return random.randrange(-tensor.ndim, tensor.ndim)


def _on(axis, tensor, index):
    return tensor[(slice(None),) * (axis % tensor.ndim) + (index,)]


def _reshape(random, tensor, _):
    left, shape = tensor.numel(), []
    for _ in range(random.randint(0, 3)):
        shape.append(random.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= shape[-1]
    return [tensor.reshape(*shape, -1)]


def _deal(random, tensor, _):
    axis, step = _axis(random, tensor), random.randint(2, 3)
    return [_on(axis, tensor, slice(start, None, step)) for start in range(step)]


def _trim(random, tensor, _):
    axis = _axis(random, tensor)
    ends = sorted(random.sample(range(tensor.shape[axis] + 1), 2))
    return [_on(axis, tensor, slice(*ends, random.randint(1, 2)))]


def _pick(random, tensor, _):
    axis = _axis(random, tensor)
    order = random.sample(range(tensor.shape[axis]), random.randint(1, tensor.shape[axis]))
    if random.random() < 0.5:
        return [tensor.index_select(axis, torch.tensor(order))]
    return [_on(axis, tensor, order)]


def _join(random, tensor, others):
    if not others:
        return [tensor.clone()]
    other = others.pop()
    if other.shape != tensor.shape:
        return [torch.cat([other.flatten(), tensor.flatten()])]
    return [random.choice([torch.cat, torch.stack])([tensor, other], _axis(random, tensor))]


MOVES = [
    _reshape,
    _deal,
    _trim,
    _pick,
    _join,
    _join,
    lambda r, t, _: [t.permute(r.sample(range(t.ndim), t.ndim)).contiguous()],
    lambda r, t, _: [t.transpose(_axis(r, t), _axis(r, t))],
    lambda r, t, _: t.chunk(r.randint(2, 3), _axis(r, t)),
    lambda r, t, _: t.unbind(_axis(r, t)),
    lambda r, t, _: [t.flip(_axis(r, t))],
    lambda r, t, _: [t.unsqueeze(_axis(r, t)).squeeze(_axis(r, t))],
    lambda r, t, _: [],
]


def dealt(random, state_dict, world_size):
    """Each rank's Shards, which are views of the tensors. A rank may lack a name."""
    ranks = [{} for _ in range(world_size)]
    for name, tensor in state_dict.items():
        for shard in random.choice([_boxes, _stretches])(random, tensor):
            for rank in random.sample(ranks, random.choice([1, 1, world_size])):
                rank.setdefault(name, []).append(shard)
    return ranks


def _cuts(random, length):
    return list(itertools.pairwise(sorted({0, length, *random.choices(range(length), k=2)})))


def _boxes(random, tensor):
    for box in itertools.product(*(_cuts(random, length) for length in tensor.shape)):
        local = tensor[tuple(slice(*ends) for ends in box)]
        yield tiepoint.Shard(local, tensor.shape, [start for start, _ in box])


def _stretches(random, tensor):
    for start, end in _cuts(random, math.prod(tensor.shape)):
        yield tiepoint.Shard.flat(tensor.view(-1)[start:end], tensor.shape, start)
