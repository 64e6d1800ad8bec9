method: logged
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 150
lr: 0.001
batch_size: 8
gamma: 0.99
roster: null
env:
  id: toys:Clinic
  kwargs: {}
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
exploration:
  start: 1.0
  end: 0.05
  fraction: 0.2
transfer:
  mode: none
  source:
    id: null
    kwargs: {}
  ratio: 8
  exploration: 0.2
  correction:
    hidden: []
    per_action: true
    lr: 0.01
    shrinkage: 0.01
eval:
  every: 70
  episodes: 2
  max_steps: 10000
  keep_best: false
log:
  every: null
checkpoint:
  every: 10000
  seconds: 300.0
unlearning:
  shards: 2
  snapshot_every: 75
  pretrain: 0
  planned_steps: null
  slices: 2
conservatism: 0.1
data:
  path: log.csv
  user_column: user_id
  actions: null
  standardise: true
  generated_episodes: 2000
