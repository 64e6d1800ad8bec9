method: aligned
seed: 0
seeds: null
device: auto
exclude_users: []
threads: 1
steps: 96
roster: null
env:
  id: null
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
  action_radius: 0.05
  distance: scaled
  units: 1.0
  substitute: true
eval:
  every: 48
  episodes: 2
  max_steps: 10000
  keep_best: true
log:
  every: 24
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
    id: align_helpers:KnownPuck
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
  curved_features: 0
  pretrain: 0
  adapt: 0
  start: null
  darc_penalty: 1.0
  survey: 256
speed:
  batched: null
  workers: 0
  graphs: false
algorithm: auto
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
data:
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
  path: log.csv
  test_path: null
  test_share: 0.0
  added: []
  user_column: user_id
  ignore: []
  categories: []
  last_row: null
  history: 1
  lost_rewards: null
  actions: null
  continuous: false
  standardise: true
  generated_episodes: 2000
exploration:
  start: 1.0
  end: 0.05
  fraction: 0.2
dqn:
  double: false
  n_step: 2
  buffer_size: 100000
  warmup: 10
  train_every: 7
  updates: 2
  target_every: 17
  loss: huber
  max_grad_norm: 10.0
sac:
  buffer_size: 1000000
  warmup: 1000
  train_every: 32
  updates: 32
  tau: 0.005
  temperature: 0.1
  target_entropy: -1.0
unlearning:
  retrain_share: 0.002
  rounding_error: 0.2
privacy:
  epsilon: 50.0
  delta: null
  unit: user
