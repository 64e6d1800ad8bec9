# Dueling DQN with layer norm, for any env.id with discrete actions and in any units
steps: 100_000
lr: 1e-3
batch_size: 64
env:
  id: CartPole-v1
network:
  hidden: [64, 64]
  dueling: null  # true, but for your own network
  layer_norm: true
dqn:
  n_step: null  # 5, or 3 with a source, or 1 with a density ratio
  loss: mse  # Huber's loss would learn the median of a random reward, and not its mean
  train_every: 128
  updates: 64
  target_every: 256
