"""The built-in environments, registered with Gymnasium on import."""

import gymnasium as gym

from trl_unlearn.envs.frames import UsualFrames
from trl_unlearn.envs.grid import RandomRewardGrid
from trl_unlearn.envs.learned_reward import LearnedReward
from trl_unlearn.envs.masks import IgnoreActionMask
from trl_unlearn.envs.permanent import PermanentFailure, balance_pole
from trl_unlearn.envs.shifts import MujocoShift, PhysicsShift, RewardShift

__all__ = [
    "IgnoreActionMask",
    "LearnedReward",
    "MujocoShift",
    "PermanentFailure",
    "PhysicsShift",
    "RandomRewardGrid",
    "RewardShift",
    "UsualFrames",
    "balance_pole",
]

gym.register("trl_unlearn/RandomRewardGrid-v0", "trl_unlearn.envs.grid:RandomRewardGrid")
gym.register("trl_unlearn/ShiftedTask-v0", "trl_unlearn.envs.shifts:shifted_task")
gym.register(
    "trl_unlearn/LearnedReward-v0", "trl_unlearn.methods.rl.learned_reward:task_with_learned_reward"
)
gym.register("trl_unlearn/RiverSwim-v0", "trl_unlearn.envs.tabular:river_swim")
gym.register("trl_unlearn/TabularMdp-v0", "trl_unlearn.envs.tabular_files:tabular_mdp")
gym.register("trl_unlearn/TwoHills-v0", "trl_unlearn.envs.hills:TwoHills")
gym.register("trl_unlearn/Catch-v0", "trl_unlearn.envs.catch:Catch")
gym.register("trl_unlearn/Track-v0", "trl_unlearn.envs.track:Track")
gym.register("trl_unlearn/Road-v0", "trl_unlearn.envs.road:Road", max_episode_steps=24)
gym.register("trl_unlearn/HeavenOrHell-v0", "trl_unlearn.envs.track:HeavenOrHell")
gym.register("trl_unlearn/PermanentFailure-v0", "trl_unlearn.envs.permanent:permanent_task")
