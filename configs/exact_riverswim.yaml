# Noisy UCB-VI on RiverSwim, which can forget a person exactly
method: noisy
steps: 2_621_440  # 131,072 episodes
env:
  id: trl_unlearn/RiverSwim-v0
unlearning:
  rho: 0.1
planner:
  horizon: 20
