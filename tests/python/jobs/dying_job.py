"""Under `torchrun --max-restarts 1`: a rank dies before a save, which the restart repeats."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import tiepoint

target, victim, reports = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# torchrun ends the survivor, which should first learn of the death by itself.
signal.signal(signal.SIGTERM, signal.SIG_IGN)

with tiepoint.Checkpointer(target, timeout=200) as ckpt:
    piece = tiepoint.Shard(np.full(2, attempt), (4,), (2 * ckpt.rank,))
    try:
        # Rank 0 may die before its answer to this has left.
        assert ckpt.latest() is None
        if attempt == 0 and ckpt.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        ckpt.save("step-20", {"w": piece})
    except tiepoint.Error as error:
        (reports / type(error).__name__).touch()
        raise
