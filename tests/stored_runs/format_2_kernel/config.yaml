method: kernel
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 120
roster: private/config.json
env:
  id: toys:Clinic
  kwargs: {}
mentor:
  id: null
  run: null
  timeout: null
  checks: 0.0
  doubling: false
  demonstrations: null
  user_column: user_id
  regret: false
  map:
  - 0
  - -1
gate:
  enabled: true
  radius: 0.2
  distance: scaled
  units: 1.0
  substitute: true
eval:
  every: 40
  episodes: 2
  max_steps: 10000
  keep_best: false
log:
  every: 10
checkpoint:
  every: 33
  seconds: 300.0
gamma: 0.99
exploration:
  start: 1.0
  end: 0.05
  fraction: 0.2
reward:
  run: null
  features: next_observation
transfer:
  mode: none
  source:
    id: null
    kwargs: {}
    path: null
    user_column: user_id
    run: null
  sources: []
  ratio: 2
  exploration: 0.2
  density_ratio:
    method: one
    clip: 10.0
    prior: 1.0
    updates: 0.5
  guard: false
  correction:
    kind: linear
    bandwidth: 6.0
    ridge: 0.1
    bonus: 0.0
speed:
  batched: null
  workers: 0
  graphs: false
planner:
  horizon: 50
  every: 13
  ridge: 0.1
  bonus: 0.01
kernel:
  bandwidth: 2.0
  landmarks: 4
