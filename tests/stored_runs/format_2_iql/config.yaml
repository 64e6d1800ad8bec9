method: logged
seed: 0
seeds: null
device: auto
exclude_users: []
threads: 1
steps: 8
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
  every: 8
  episodes: 10
  max_steps: 10000
  keep_best: false
log:
  every: null
checkpoint:
  every: null
  seconds: 300.0
gamma: 0.99
reward:
  run: null
  features: next_observation
transfer:
  mode: none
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
    kwargs: {}
    wrappers: null
    path: null
    user_column: user_id
    lost_rewards: null
    last_row: null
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
algorithm: iql
lr: 0.003
weight_decay: 0.05
batch_size: 8
standardise: true
network:
  hidden:
  - 8
  layer_norm: false
  module: null
  kwargs: {}
iql:
  expectile: 0.7
  beta: 3.0
  n_step: 3
unlearning:
  shards: 2
  snapshot_every: 8
  pretrain: 0
  planned_steps: null
  slices: 1
conservatism: 0.1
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
  path: doses.csv
  test_path: null
  test_share: 0.4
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
