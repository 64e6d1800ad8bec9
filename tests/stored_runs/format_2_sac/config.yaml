method: sac
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 120
roster: null
env:
  id: toy_algorithm:Aim
  kwargs: {}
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
  mode: rwt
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
    id: null
    kwargs:
      offset: 0.5
    wrappers: null
    path: null
    user_column: user_id
    lost_rewards: null
    last_row: null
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
algorithm: sac
lr: 0.001
weight_decay: 0.0
batch_size: 8
standardise: true
network:
  hidden:
  - 4
  layer_norm: false
  module: null
  kwargs: {}
sac:
  buffer_size: 50
  warmup: 10
  train_every: 7
  updates: 2
  tau: 0.005
  temperature: 0.1
  target_entropy: -1.0
