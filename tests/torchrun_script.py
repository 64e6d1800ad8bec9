"""Run under torchrun with a JSON file of cases. Each process has its own repeatable noise."""

import json
import os
import sys
from pathlib import Path

import numpy as np
from helpers import stop_at

import trl_unlearn
from trl_unlearn.core import seeding
from trl_unlearn.privacy.distributed import ProcessGroup

RANK, whole_units = int(os.environ["RANK"]), ProcessGroup.share
seeding.secret_generator = lambda: np.random.default_rng(RANK)
folder = Path(sys.argv[1]).parent

for name, config in json.loads(Path(sys.argv[1]).read_text()).items():
    ProcessGroup.share = (
        (lambda _, rows, __: rows[RANK::2]) if name == "split users" else whole_units
    )
    if name == "other clip" and RANK:
        config.append("privacy.clip=9")
    callback = stop_at(3) if name == "resumed" else None
    run = trl_unlearn.train(*config, out=folder / name, callback=callback, distributed=True)
    assert run == folder / name
    if callback:
        trl_unlearn.resume(run, distributed=True)
