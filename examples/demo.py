"""Train RWT-DQN beside its two baselines on the grid: python examples/demo.py [key=value ...]"""

import json
import sys
import time
from pathlib import Path

import trl_unlearn

# Each baseline has the settings that benchmarks/transfer.py found best for it.
METHODS: dict[str, dict] = {
    "rwt": {},
    "target_only": {"transfer": {"mode": "none", "source": {"kwargs": {}}}},
    "pooled": {
        "transfer.mode": "pool",
        "network.hidden": [128, 128],
        "dqn": {"double": True, "target_every": 64},
        "exploration": {"start": 0.5, "end": 0.05},
    },
}

folder, started = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S")), time.perf_counter()
print("Three agents learn one grid. RWT and pooling also see a simulator with the wrong rewards.")
results = {}
for name, settings in METHODS.items():
    run = trl_unlearn.train(
        "rwt_dqn_grid", "seeds=[0,1,2]", settings, sys.argv[1:], out=folder / name, progress=True
    )
    results[name] = json.loads((run / "summary.json").read_text())["metrics"]

print(f"\n{'mean of the seeds':<18}{'return':>8}{'optimality':>12}  (0 is random, 1 optimal)")
for name, metrics in results.items():
    print(f"{name:<18}{metrics['eval/return']:>8.2f}{metrics['eval/optimality']:>12.2f}")

tools = Path(sys.executable).parent
tools = tools.relative_to(Path.cwd()) if tools.is_relative_to(Path.cwd()) else tools
print(f"\nTraining took {time.perf_counter() - started:.0f} seconds.")
print(f"See the curves:  {tools / 'tensorboard'} --logdir {folder}")
print(f"Score the agent: {tools / 'trl-unlearn'} eval {folder / 'rwt'}")
