method: bayes
seed: 0
seeds: null
device: cpu
exclude_users: []
threads: null
steps: null
lr: 0.01
batch_size: null
data:
  path: null
  test_path: null
  target: target
  user_column: user_id
  ignore: []
  categories: []
  standardise: null
  generate:
    shape: moons
    rows: 40
    seed: 0
model:
  kind: gp
  task: auto
  posterior: full
  flow_layers: 4
  prior_scale: 2.5
  noise: null
  sample: 4096
kernel:
  name: rbf
  variance: null
  lengthscale: null
  inducing: 4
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
  every: null
log:
  every: 1
checkpoint:
  every: null
  seconds: 300.0
