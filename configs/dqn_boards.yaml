# DQN on small boards of 5 to 35 cells a side, as MinAtar's are, with its network
steps: 200_000
num_envs: 8
lr: 5e-4
batch_size: 32
env:
  id: trl_unlearn/Catch-v0
network:
  cnn: nature
  hidden: [128]
dqn:
  buffer_size: 100_000
  warmup: 5_000
  train_every: 64
  updates: 16
  target_every: 1_000
exploration:
  end: 0.05
  fraction: 0.1
