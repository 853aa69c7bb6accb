"""One rank of paddle_models.launched."""

import os
import pickle
import sys
from pathlib import Path

folder = Path(sys.argv[1])
body, arguments = pickle.loads((folder / "call").read_bytes())
(folder / os.environ["PADDLE_TRAINER_ID"]).write_bytes(pickle.dumps(body(*arguments)))
