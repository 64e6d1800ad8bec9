method: reward
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: 1
steps: 6
lr: 0.1
batch_size: null
data:
  path: null
  test_path: null
  user_column: user_id
  generate:
    pairs: 60
    users: 12
    features: 200
    nonzero: 10
    seed: 0
    env: trl_unlearn/Road-v0
    env_kwargs: {}
    env_features: next_observation
    segment: 4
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
  sparsity: null
  estimator: auto
  radius: 10.0
privacy:
  epsilon: 2.0
  delta: null
  unit: user
  clip: 1.0
eval:
  every: null
log:
  every: null
checkpoint:
  every: null
  seconds: 300.0
