method: reward
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: null
steps: 4
lr: null
batch_size: null
data:
  path: train.npz
  test_path: test.npz
  test_is_public: false
  user_column: user_id
  exact_spelling: false
  generate:
    pairs: 20000
    users: 2000
    features: 200
    nonzero: 10
    seed: 0
    env: null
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
  unit: auto
  votes_per_user: null
  clip: 1.0
eval:
  every: 2
log:
  every: 2
checkpoint:
  every: null
  seconds: 300.0
