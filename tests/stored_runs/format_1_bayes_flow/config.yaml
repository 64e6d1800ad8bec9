method: bayes
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: null
steps: 30
lr: 0.01
batch_size: null
data:
  path: people.csv
  test_path: null
  target: tier
  user_column: user_id
  ignore:
  - b
  - bought
  - spent
  categories: []
  standardise: null
  generate:
    shape: blobs
    rows: 400
    seed: 0
model:
  kind: gp
  task: auto
  posterior: flow
  flow_layers: 1
  prior_scale: 2.5
  noise: null
  sample: 4096
kernel:
  name: rbf
  variance: null
  lengthscale: null
  inducing: 2
  points: null
network:
  hidden: []
  module: null
  kwargs: {}
  outputs: 64
reward:
  backbone: null
  max_length: 256
unlearning:
  keep_rows: true
  relearn: true
eval:
  every: 0
log:
  every: 1
checkpoint:
  every: 10000
  seconds: 300.0
