# DQN or SAC in the simulator transfer.source.id, aligned with the log in data.path, which can forget a person exactly
# With privacy.epsilon, it is private for each person
method: aligned
steps: 40_000
lr: 1e-3
batch_size: 128
network:
  hidden: [64, 64]
  dueling: null  # true for DQN, but for your own network
  layer_norm: true
dqn:
  n_step: 3
  loss: mse
  train_every: 64
  updates: 64
  target_every: 128
data:
  generated_episodes: 500
eval:
  episodes: 5
