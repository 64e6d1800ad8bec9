method: dqn
seed: 0
seeds: null
device: cpu
threads: 1
steps: 120
lr: 0.003
batch_size: 8
gamma: 0.99
env:
  id: CartPole-v1
  kwargs: {}
network:
  hidden:
  - 12
  dueling: true
  module: null
  kwargs: {}
dqn:
  double: false
  n_step: 10
  buffer_size: 50
  warmup: 10
  train_every: 7
  updates: 2
  target_every: 17
  loss: mse
  max_grad_norm: 10.0
exploration:
  start: 1.0
  end: 0.3
  fraction: 0.1
transfer:
  mode: rwt
  source:
    id: trl_unlearn/ShiftedTask-v0
    kwargs:
      task: CartPole-v1
      reward:
        offset: -1
        weights:
        - 0.5
        - 1
        - 0
        - 0
  ratio: 2
  exploration: 0.0
  correction:
    hidden: []
    per_action: false
    lr: 0.05
    shrinkage: 0.0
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
