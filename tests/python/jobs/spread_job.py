"""A rank that saves one model in each sharding that its input names, among 4 hosts or fewer."""

import sys

import numpy as np

import tiepoint

RANKS, SIDE, MATRICES = 8, 2056, 4
target, rank, coordinator = sys.argv[1], int(sys.argv[2]), sys.argv[4]


def block(number, rows, columns=(0, 1)):
    """Each of `rows` and `columns` is (which, of how many)."""
    (top, height), (left, width) = ((i * SIDE // n, SIDE // n) for i, n in (rows, columns))
    values = np.add.outer(np.arange(top, top + height) * SIDE, np.arange(left, left + width))
    return tiepoint.Shard(values + number * SIDE**2, (SIDE, SIDE), (top, left))


def flat(number):
    """As ZeRO cuts the parameters laid end to end. The cuts fall inside rows."""
    total = MATRICES * SIDE**2
    begin, end = (min(at * (total // RANKS + 5), total) for at in (rank, rank + 1))
    begin, end = max(begin, number * SIDE**2), min(end, (number + 1) * SIDE**2)
    if begin >= end:
        return []
    return tiepoint.Shard.flat(np.arange(begin, end), (SIDE, SIDE), begin - number * SIDE**2)


def over_tensor_parallel(number):
    data, tensor = divmod(rank, 2)
    if number % 2:
        return block(number, (data, 4), (tensor, 2))
    return block(number, (4 * tensor + data, 8))


def at_random(number, seed):
    random = np.random.default_rng([seed, number])
    rows, columns = map(int, random.choice([1, 2, 4, 8], 2))
    cells = [((row, rows), (column, columns)) for row in range(rows) for column in range(columns)]
    holders = [random.integers(RANKS, size=random.integers(1, 3)) for _ in cells]
    return [block(number, *cell) for cell, some in zip(cells, holders, strict=True) if rank in some]


SHARDINGS = {
    "rows": lambda number: block(number, (rank, RANKS)),
    "hybrid": lambda number: block(number, (rank % 4, 4)),
    "tensor": over_tensor_parallel,
    "flat": flat,
}

options = {"rank": rank, "world_size": RANKS, "coordinator": coordinator or None}
with tiepoint.Checkpointer(target, timeout=60, **options) as ckpt:
    print("joined", flush=True)
    for name, kind in map(str.split, sys.stdin):
        cut = SHARDINGS.get(kind) or (lambda number, seed=int(kind): at_random(number, seed))
        ckpt.save(name, {f"w{number}": cut(number) for number in range(MATRICES)})
        print("ok", flush=True)
