# The noisy learner on continuous states, through a frozen encoder
method: noisy
steps: 600_000  # 60,000 episodes
env:
  id: trl_unlearn/TwoHills-v0
unlearning:
  rho: 0.1
  release: epochs
  leaf: 20_000
  clip: 4
planner:
  horizon: 10
  exploration: 0.3
encoder:
  codes: 64
