"""What shrinks each bundled config to a run of a moment, with all of its parts still in use."""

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
    "dqn_cartpole": _DQN,
    "exact_dqn_logged": _DQN | _SHARDS | {"unlearning.slices": 2, "data.generated_episodes": 8},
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
}
