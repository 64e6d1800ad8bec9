method: logged
seed: 0
seeds: null
device: cpu
exclude_users: private/config.json
threads: 1
steps: 70
roster: null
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
  every: 0
  episodes: 2
  max_steps: 10000
  keep_best: false
log:
  every: null
checkpoint:
  every: null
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
  - 4
  dueling: false
  module: null
  kwargs: {}
dqn:
  double: false
  n_step: 2
  buffer_size: 19
  warmup: 3
  train_every: 4
  updates: 1
  target_every: 9
  loss: huber
  max_grad_norm: 10.0
unlearning:
  shards: 2
  snapshot_every: 35
  pretrain: 0
  planned_steps: null
  slices: 2
conservatism: 0.1
data:
  path: log.csv
  added: []
  user_column: user_id
  actions: null
  standardise: true
  generated_episodes: 2000
