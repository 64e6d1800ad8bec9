method: dqn
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 2200
roster: private/config.json
env:
  id: trl_unlearn/Catch-v0
  kwargs:
    side: 5
    balls: 2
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
  every: 0
  episodes: 10
  max_steps: 10000
  keep_best: false
log:
  every: 100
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
  curved_features: 96
  pretrain: 0
  adapt: 0
  start: null
  darc_penalty: 1.0
speed:
  batched: null
  workers: 0
  graphs: false
algorithm: dqn
lr: 0.0005
weight_decay: 0.0
batch_size: 4
num_envs: 2
standardise: true
network:
  hidden:
  - 4
  layer_norm: false
  module: null
  kwargs: {}
  cnn: nature
  dueling: false
exploration:
  start: 1.0
  end: 0.05
  fraction: 0.1
dqn:
  double: false
  n_step: 1
  buffer_size: 2400
  warmup: 2040
  train_every: 8
  updates: 1
  target_every: 1000
  loss: huber
  reward_clip: null
  max_grad_norm: 10.0
