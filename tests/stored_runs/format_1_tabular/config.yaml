method: tabular
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 120
roster:
- ann
- '007'
- bob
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
  id: trl_unlearn/RandomRewardGrid-v0
  kwargs:
    size: 2
    dims: 1
    horizon: 3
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
gamma: 1.0
exploration:
  start: 1.0
  end: 0.2
  fraction: 0.5
transfer:
  mode: rwt
  source:
    id: null
    kwargs:
      shift: 0.5
      shift_kind: structured
    path: null
    user_column: user_id
    run: null
  sources: []
  ratio: 2
  exploration: 1.0
  density_ratio:
    method: one
    clip: 10.0
    prior: 1.0
    updates: 0.5
  guard: true
  correction:
    kind: linear
    bandwidth: 6.0
    ridge: 0.1
    bonus: 0.1
speed:
  batched: null
  workers: 0
  graphs: false
planner:
  horizon: 3
  every: 13
  ridge: 0.1
  bonus: 0.1
