# IQL in 8 shards from any log in data.path, discrete or continuous, which can forget a person exactly
# Name a log's own columns in data.user_column and data.columns.action, .reward and .time
method: logged
algorithm: iql
steps: 3_200  # updates of each shard
lr: 3e-3
batch_size: 64
gamma: 0.99
weight_decay: 0.05
network:
  hidden: [64, 64]
unlearning:
  shards: 8
