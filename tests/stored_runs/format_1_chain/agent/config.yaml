method: sharded
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 80
roster: null
env:
  id: trl_unlearn/Road-v0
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
  substitute: false
eval:
  every: 40
  episodes: 2
  max_steps: 10000
  keep_best: false
log:
  every: 20
checkpoint:
  every: null
  seconds: 300.0
gamma: 0.9
exploration:
  start: 1.0
  end: 0.3
  fraction: 0.7
reward:
  run: format_1_chain/reward
  features: next_observation
transfer:
  mode: rwt
  source:
    id: null
    kwargs:
      taste: 0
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
  guard: false
  correction:
    hidden: []
    per_action: true
    lr: 0.01
    shrinkage: 0.0
  pretrain: 0
  start: null
  darc_penalty: 1.0
speed:
  batched: null
  workers: 0
  graphs: false
lr: 0.003
batch_size: 8
network:
  hidden:
  - 4
  dueling: true
  module: null
  kwargs: {}
dqn:
  double: false
  n_step: 1
  buffer_size: 100000
  warmup: 8
  train_every: 8
  updates: 2
  target_every: 8
  loss: mse
  max_grad_norm: 10.0
unlearning:
  shards: 2
  snapshot_every: 40
  pretrain: 0
  planned_steps: null
