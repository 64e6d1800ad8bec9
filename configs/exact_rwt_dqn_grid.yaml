# RWT-DQN in 8 shards on the grid, which can forget a person exactly
method: sharded
steps: 3_072  # 384 people
lr: 4e-3
batch_size: 128
gamma: 1.0
env:
  id: trl_unlearn/RandomRewardGrid-v0
  kwargs: {size: 6, dims: 3, horizon: 8}
network:
  hidden: [128, 128]
  dueling: true
dqn:
  warmup: 16
  train_every: 8
  updates: 32
  target_every: 8
exploration:
  end: 0.5
  fraction: 0.5
transfer:
  mode: rwt
  source:
    kwargs: {shift: 0.5, shift_kind: structured}
  ratio: 64
  exploration: 1.0
  correction:
    lr: 2e-3
    shrinkage: 0
eval:
  episodes: 50
unlearning:
  shards: 8
  pretrain: 1_000
