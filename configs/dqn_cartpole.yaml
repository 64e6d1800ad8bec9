# DQN on CartPole-v1 with the RL Baselines3 Zoo's settings; keeps the best evaluated weights
steps: 50_000
lr: 2.3e-3
batch_size: 64
gamma: 0.99
standardise: false
env:
  id: CartPole-v1
network:
  hidden: [256, 256]
dqn:
  buffer_size: 100_000
  warmup: 1_000
  train_every: 256
  updates: 128
  target_every: 10
  loss: huber
  max_grad_norm: 10
exploration:
  end: 0.04
  fraction: 0.16
eval:
  episodes: 10
  keep_best: true
