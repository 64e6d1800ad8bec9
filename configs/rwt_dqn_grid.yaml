# RWT-DQN on the random-reward grid, from a source whose reward has a structured shift
steps: 2_000
lr: 6e-3
batch_size: 128
gamma: 1.0
env:
  id: trl_unlearn/RandomRewardGrid-v0
  kwargs: {size: 6, dims: 3, horizon: 8}
network:
  hidden: [256]
  dueling: true
dqn:
  warmup: 16
  train_every: 8
  updates: 32
  target_every: 8
exploration:
  end: 0.2
  fraction: 0.5
transfer:
  mode: rwt
  source:
    kwargs: {shift: 0.5, shift_kind: structured}
  ratio: 32
  exploration: 1.0
  guard: true
  correction:
    lr: 2e-3
    shrinkage: 0
eval:
  episodes: 50
