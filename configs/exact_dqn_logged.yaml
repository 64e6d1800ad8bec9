# Conservative DQN in 8 shards from data.path=episodes.csv, which can forget a person exactly
# Name a log's own columns in data.user_column and data.columns.action, .reward and .time
method: logged
steps: 4_000  # updates of each shard
lr: 1e-3
batch_size: 128
gamma: 0.95  # a log cannot correct the errors that a long horizon piles up
conservatism: 0.5  # at 0.1, values diverge on the log of a good policy
network:
  hidden: [64, 64]
dqn:
  double: true
  loss: mse
  warmup: 0
  train_every: 10
  updates: 10
  target_every: 50
unlearning:
  shards: 8
