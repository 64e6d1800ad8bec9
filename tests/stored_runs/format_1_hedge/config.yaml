method: hedge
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
  id: trl_unlearn/Track-v0
  kwargs:
    dims: 2
    bend: 0
mentor:
  id: env
  run: null
  timeout: null
  checks: null
  doubling: false
  demonstrations: null
  user_column: user_id
  regret: true
  map:
  - 0
  - -1
gate:
  enabled: true
  radius: null
  distance: plain
  units: 1.0
  substitute: false
eval:
  every: 0
  episodes: 10
  max_steps: 20
  keep_best: false
log:
  every: 10
checkpoint:
  every: null
  seconds: 300.0
hedge:
  rule: weights
  cuts: 8
  directions: 0
  low: null
  high: null
