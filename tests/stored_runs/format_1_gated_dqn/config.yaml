method: dqn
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
  kwargs: {}
mentor:
  id: env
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
  max_steps: 20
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
transfer:
  mode: none
  source:
    id: null
    kwargs: {}
    path: null
    user_column: user_id
    run: null
  sources: []
  ratio: 8
  exploration: 0.2
  density_ratio:
    method: one
    clip: 10.0
    prior: 1.0
    updates: 0.5
  guard: false
  correction:
    hidden: []
    per_action: true
    lr: 0.01
    shrinkage: 0.01
  pretrain: 0
  start: null
  darc_penalty: 1.0
speed:
  batched: null
  workers: 0
  graphs: false
lr: 0.001
batch_size: 8
network:
  hidden:
  - 12
  dueling: false
  module: null
  kwargs: {}
dqn:
  double: false
  n_step: 1
  buffer_size: 50
  warmup: 10
  train_every: 7
  updates: 2
  target_every: 17
  loss: huber
  max_grad_norm: 10.0
