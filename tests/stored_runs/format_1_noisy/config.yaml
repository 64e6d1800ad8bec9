method: noisy
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 150
roster:
- ann
- '007'
- null
- '7'
- zoe-7f3a
- ann
- cy
- di
- ed
- flo
- zoe-7f3a
- gus
- hal
env:
  id: toys:Clinic
  kwargs: {}
unlearning:
  rho: 0.95
  release: tree
  leaf: 3
  clip: null
  planned_steps: null
planner:
  horizon: 4
  reward_bound: 1.0
  by_step: false
  threshold: 2.0
  sampling_bonus: 1.0
  noise_bonus: 1.0
  exploration: 0.2
encoder:
  codes: 3
  episodes: 10
  sharpness: 4.0
network:
  module: null
  kwargs: {}
eval:
  every: 70
  episodes: 2
log:
  every: 35
checkpoint:
  every: 0
  seconds: 300.0
