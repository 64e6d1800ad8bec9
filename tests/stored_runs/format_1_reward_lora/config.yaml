method: reward
seed: 0
seeds: null
device: cpu
threads: null
steps: 3
lr: 0.02
batch_size: 12
data:
  path: votes.jsonl
  test_path: votes.jsonl
  user_column: user_id
  generate:
    pairs: 40
    users: 8
    features: 200
    nonzero: 10
    seed: 0
network:
  hidden: []
reward:
  backbone: tiny
  tune: lora
  lora_rank: 4
  max_length: 160
  length_feature: false
  micro_batch: 8
  weight_decay: 0.0
  sparsity: null
  estimator: auto
  radius: 10.0
privacy:
  epsilon: 8.0
  delta: null
  unit: user
  clip: 1.0
eval:
  every: null
log:
  every: null
checkpoint:
  every: 10000
  seconds: 300.0
