method: sharded
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 150
lr: 0.001
batch_size: 8
gamma: 0.99
roster:
- ann
- '007'
- null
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
  mode: rwt
  source:
    id: toys:Clinic
    kwargs: {}
  ratio: 2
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
  pretrain: 12
  planned_steps: null
