"""Each bundled config shrunk to a run of a moment, and a way to compare two runs' every value."""

import re
from pathlib import Path

import torch
import yaml
from helpers import events

from trl_unlearn.core.state import flattened, load_state
from trl_unlearn.core.stored import read_json

READERS = {
    ".safetensors": load_state,
    ".json": read_json,
    ".yaml": lambda path: yaml.safe_load(path.read_text()),
}

_AGENT = {"device": "cpu", "eval": {"every": 40, "episodes": 2}, "log.every": 20}
_NETWORK = {"batch_size": 8, "network.hidden": [12]}
_DQN = _AGENT | _NETWORK | {"steps": 80, "dqn": {"warmup": 8, "train_every": 8, "updates": 2}}
_SOURCE = {"transfer.ratio": 2}
_SHARDS = {"unlearning.shards": 2, "unlearning.snapshot_every": 40}
_PLANNER = _AGENT | _SOURCE | {"steps": 80, "planner.every": 16}
_PUPIL = {"device": "cpu", "steps": 80, "log.every": 20, "eval.max_steps": 20}
_NOISY = {
    "device": "cpu",
    "steps": 400,
    "unlearning.leaf": 4,
    "eval": {"every": 200, "episodes": 2},
}
_REWARD = {"device": "cpu", "steps": 6, "data.generate": {"pairs": 60, "users": 12}}
_TEXT = _REWARD | {"steps": 2, "batch_size": None, "data.generate": {"pairs": 12, "users": 6}}
_BAYES = {"device": "cpu", "data.generate.rows": 60}

# A text model's also needs `reward.backbone`, the folder of a tiny one.
SMALL = {
    "ask_for_help_cartpole": _PUPIL | _NETWORK,
    "ask_for_help_paper": _PUPIL,
    "ask_for_help_track": _PUPIL | _NETWORK,
    "bayes_gp": _BAYES | {"kernel.inducing": 6},
    "bayes_logistic": _BAYES,
    "bayes_reward": _BAYES,
    "chain_agent": _DQN | _SOURCE | _SHARDS | {"steps": 120},
    "chain_reward": _REWARD,
    "dqn": _DQN,
    "dqn_boards": _DQN | {"num_envs": 2, "env.kwargs": {"side": 5, "balls": 2}},
    "dqn_cartpole": _DQN,
    "dqn_pixels": _DQN
    | {"num_envs": 2, "speed.workers": 0, "env.id": "trl_unlearn/Catch-v0"}
    | {"env.kwargs": {"side": 5, "balls": 2, "screen": True}},
    "dpo_lora": _TEXT,
    "exact_aligned": _AGENT
    | _NETWORK
    | {"steps": 80, "sac": {"warmup": 8, "train_every": 8, "updates": 2}, "eval.episodes": 1}
    | {"transfer.survey": 256, "data.generated_episodes": 3, "unlearning.rounding_error": 0},
    "exact_dqn_logged": _DQN | _SHARDS | {"unlearning.slices": 2, "data.generated_episodes": 8},
    "exact_logged": _AGENT
    | _NETWORK
    | _SHARDS
    | {"steps": 80, "unlearning.slices": 2, "data.generated_episodes": 8},
    "exact_hills": _NOISY | {"encoder": {"codes": 4, "episodes": 10}},
    "exact_riverswim": _NOISY,
    "exact_rwt_dqn_grid": _DQN | _SOURCE | _SHARDS | {"unlearning.pretrain": 24},
    "reward_lora": _TEXT,
    "reward_sparse": _REWARD | {"data.generate.features": 20},
    "reward_text": _TEXT,
    "rwt_dqn_cartpole": _DQN | _SOURCE,
    "rwt_dqn_grid": _DQN | _SOURCE,
    "rwt_kernel_grid": _PLANNER | {"kernel.landmarks": 16},
    "rwt_tabular_grid": _PLANNER,
    "sac": _AGENT | _NETWORK | {"steps": 80, "sac": {"warmup": 8, "train_every": 8, "updates": 2}},
}

# All that may differ between a run that forgot someone exactly and one that never met them.
MAY_DIFFER = [
    # The receipts, and the keyed hashes that keep the person out from now on.
    r"(private/)?receipts/",
    r"private/forgotten\.json",
    r"checkpoint\.safetensors:forgotten$",
    # Times, which the names and sizes of event files hold too.
    r"time/steps_per_second",
    r"checkpoint\.safetensors:(private_)?events\.",
    # How the fresh run was told to leave the person out.
    r"exclude_users",
    r"config\.json:format_version$",
    # The random tokens that link runs.
    r"built_from\.json:links$",
]


def stored_values(run):
    """Every value in the folder, by its file and its dotted name there."""
    values = {}
    for path in filter(Path.is_file, run.rglob("*")):
        name = path.relative_to(run).as_posix()
        if path.name.startswith("events.out."):
            name, entries = str(Path(name).with_name("events")), _logged(path.parent)
        elif "backbone/" in name or path.suffix not in READERS:
            entries = {"bytes": path.read_bytes()}
        else:
            entries = flattened(READERS[path.suffix](path))
        values |= {f"{name}:{key}": _comparable(value) for key, value in entries.items()}
    return values


def _logged(folder):
    logged = {
        tag: [
            (step, value.simple_value, value.image.encoded_image_string) for step, value in points
        ]
        for tag, points in events(folder).items()
    }
    for _, value in events(folder).get("config", []):
        logged["config"] = yaml.safe_load(value.tensor.string_val[0])
    return flattened(logged)


def _comparable(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numpy().tobytes()
    return repr(value)


def differences(run, fresh, but=MAY_DIFFER):
    ours, theirs = stored_values(run), stored_values(fresh)
    names = (name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
    return sorted(name for name in names if not any(re.search(each, name) for each in but))
