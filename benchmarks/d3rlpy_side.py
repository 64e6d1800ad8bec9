"""Trains d3rlpy on a log with its defaults, for `offline.py`. It runs in an environment of its own.

python benchmarks/d3rlpy_side.py LOG SEED UPDATES POLICY

It saves the policy as TorchScript, and prints the CPU seconds that `fit` took.
"""

import sys
import time

import numpy as np
import torch
from pyarrow import parquet


def main(path, seed, updates, out):
    import d3rlpy  # type: ignore[import-not-found, unused-ignore]

    torch.set_num_threads(1)
    d3rlpy.seed(int(seed))
    table = parquet.read_table(path)

    def columns(prefix):
        names = [name for name in table.column_names if name.startswith(prefix)]
        return np.column_stack([table[name].to_numpy() for name in names])

    is_discrete, ended = "action" in table.column_names, columns("terminated")[:, 0]
    actions = columns("action")
    # Its actors give actions from -1 to 1, and its docs say to scale others.
    bound = 1 if is_discrete else np.abs(actions).max().round()
    dataset = d3rlpy.dataset.MDPDataset(
        columns("obs_").astype(np.float32),
        actions if is_discrete else (actions / bound).astype(np.float32),
        columns("reward").astype(np.float32),
        ended,
        timeouts=columns("truncated")[:, 0] & ~ended,
        action_space=d3rlpy.ActionSpace.DISCRETE if is_discrete else d3rlpy.ActionSpace.CONTINUOUS,
    )
    # It has no IQL for discrete actions, and CQL is what its docs begin with for those.
    config = d3rlpy.algos.DiscreteCQLConfig() if is_discrete else d3rlpy.algos.IQLConfig()
    agent, quiet = config.create(device="cpu"), d3rlpy.logging.NoopAdapterFactory()
    start = time.process_time()
    agent.fit(dataset, int(updates), int(updates), logger_adapter=quiet, show_progress=False)
    seconds = time.process_time() - start
    agent.save_policy(out)
    print(seconds, bound)


if __name__ == "__main__":
    main(*sys.argv[1:])
