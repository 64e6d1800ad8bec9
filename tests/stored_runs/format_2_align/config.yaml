method: dqn
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 120
roster: null
env:
  id: align_helpers:Puck
  kwargs:
    wind: 0.05
  wrappers: []
mentor:
  column_names: null
  decimal: null
  day_first: null
  columns:
    observation: null
    action: null
    actions: null
    reward: null
    time: null
    episode: null
    terminated: null
    truncated: null
    propensity: null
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
  action_radius: 0.05
  distance: scaled
  units: 1.0
  substitute: true
eval:
  every: 40
  episodes: 2
  max_steps: 10000
  keep_best: true
log:
  every: 10
checkpoint:
  every: 33
  seconds: 300.0
gamma: 0.99
reward:
  run: null
  features: next_observation
transfer:
  mode: align
  source:
    column_names: null
    decimal: null
    day_first: null
    columns:
      observation: null
      action: null
      actions: null
      reward: null
      time: null
      episode: null
      terminated: null
      truncated: null
      propensity: null
    id: align_helpers:SettablePuck
    kwargs: {}
    wrappers: null
    path: null
    user_column: user_id
    lost_rewards: null
    last_row: null
    run: null
  sources: []
  ratio: 2
  exploration: 0.05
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
  curved_features: 96
  pretrain: 30
  adapt: 90
  start: null
  darc_penalty: 1.0
speed:
  batched: null
  workers: 0
  graphs: false
algorithm: dqn
lr: 0.001
weight_decay: 0.0
batch_size: 8
standardise: true
network:
  hidden:
  - 12
  layer_norm: false
  module: null
  kwargs: {}
  dueling: false
exploration:
  start: 1.0
  end: 0.05
  fraction: 0.2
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
