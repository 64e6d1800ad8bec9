method: dpo
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: null
steps: 4
lr: 0.5
batch_size: null
data:
  column_names: null
  decimal: null
  day_first: null
  path: votes.jsonl
  test_path: null
  test_is_public: false
  user_column: user_id
  columns:
    prompt: null
    chosen: null
    rejected: null
    response_a: null
    response_b: null
    winner: null
  winners:
    a: []
    b: []
    tie: []
  exact_spelling: false
  scaling: robust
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
  backbone: ./tiny
  tune: lora
  depth: 1.0
  dtype: float32
  gradient_checkpointing: false
  lora_rank: 1
  max_length: 256
  length_feature: false
  micro_batch: 2
  weight_decay: 0.0
  sparsity: null
  estimator: auto
  radius: 10.0
privacy:
  epsilon: 8.0
  delta: null
  lifetime_epsilon: null
  unit: auto
  votes_per_user: 1
  clip: 0.1
eval:
  every: 1
log:
  every: 1
checkpoint:
  every: null
  seconds: 300.0
dpo:
  beta: 0.1
