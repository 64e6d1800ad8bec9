"""The short runs that `check` trains."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    """A bundled config, and the settings that shorten it.

    It then `forgets` this person, if there is one. A text model is a tiny one that `is_causal`.
    Only the model's tensors whose names begin with `compared` are free of secret noise.
    """

    config: str
    settings: dict[str, Any]
    forgets: str = ""
    is_causal: bool | None = None
    compared: str = ""


# Learning soon grows any rounding into another agent, so they take few updates, on random play.
_AGENT = {"steps": 400, "lr": 1e-3, "eval.every": 0, "log.every": 400}
_UPDATES = {"warmup": 100, "train_every": 50, "updates": 4}
_DQN = _AGENT | {"dqn": _UPDATES, "exploration.end": 1}
_SCREEN = {"env": {"id": "trl_unlearn/Catch-v0", "kwargs.screen": True}, "speed.workers": 0}
_SHARDS = {"unlearning": {"shards": 2, "snapshot_every": 200}}
_LOGGED: dict[str, Any] = _AGENT | {"steps": 24, "data.generated_episodes": 30}
_LOGGED |= {"unlearning": {"shards": 2, "slices": 2, "snapshot_every": 12}}
_VOTES = {"steps": 8, "eval.every": 0, "data.generate": {"pairs": 400, "users": 100}}
_TEXTS = _VOTES | {"batch_size": None, "data.generate": {"pairs": 24, "users": 24}}
_PLAIN = {"privacy.epsilon": None}
_SURVEY = {"transfer.survey": 256, "data.generated_episodes": 4, "unlearning.rounding_error": 0}

CASES = {
    "DQN": Case("dqn", _DQN),
    "DQN in CUDA graphs": Case("dqn", _DQN | {"speed.graphs": True}),
    "a CNN in CUDA graphs": Case(
        "dqn_boards", _DQN | {"speed.graphs": True, "network.cnn": "small"}
    ),
    "DQN on boards": Case("dqn_boards", _DQN),
    "DQN on pixels": Case("dqn_pixels", _DQN | _SCREEN | {"seeds": [0, 1], "steps": 300}),
    "SAC": Case("sac", _AGENT | {"sac": _UPDATES}),
    "RWT-DQN": Case("rwt_dqn_grid", _DQN),
    "shards": Case("dqn", _DQN | _SHARDS | {"method": "sharded"}, "3"),
    "shards on pixels": Case(
        "dqn_pixels",
        _DQN | _SCREEN | _SHARDS | {"method": "sharded", "num_envs": 1},
        "3",
    ),
    "IQL from a log": Case("exact_logged", _LOGGED, "3"),
    "aligned SAC": Case("exact_aligned", _AGENT | _SURVEY | {"sac": _UPDATES}),
    "noisy counts": Case(
        "exact_hills", {"steps": 200, "eval.every": 0, "encoder.episodes": 10}, compared="encoder"
    ),
    "asking a mentor": Case("ask_for_help_track", {"steps": 100, "eval.every": 0}),
    "Bayesian regression": Case("bayes_logistic", {"data.generate.rows": 200}),
    "reward model": Case("reward_sparse", _VOTES | _PLAIN),
    "private reward model": Case("reward_sparse", _VOTES),
    "text reward model": Case("reward_lora", _TEXTS | _PLAIN, is_causal=False),
    "private text reward model": Case("reward_lora", _TEXTS, is_causal=False),
    "private DPO": Case("dpo_lora", _TEXTS, is_causal=True),
}
