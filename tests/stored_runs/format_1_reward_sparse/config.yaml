method: reward
seed: 0
seeds: null
device: cpu
threads: null
steps: 6
lr: null
batch_size: null
data:
  path: pairs.npz
  test_path: pairs.npz
  user_column: user_id
  generate:
    pairs: 20000
    users: 2000
    features: 200
    nonzero: 10
    seed: 0
network:
  hidden: []
reward:
  backbone: null
  tune: head
  lora_rank: 4
  max_length: 256
  length_feature: false
  micro_batch: 8
  weight_decay: 0.0
  sparsity: 2
  estimator: auto
  radius: 10.0
privacy:
  epsilon: 1.0
  delta: null
  unit: pair
  clip: 1.0
eval:
  every: null
log:
  every: null
checkpoint:
  every: 10000
  seconds: 300.0
