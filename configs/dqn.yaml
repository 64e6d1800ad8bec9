# Double DQN on any env.id with discrete actions
steps: 50_000
lr: 1e-3
batch_size: 64
env:
  id: CartPole-v1
network:
  hidden: [128, 128]
dqn:
  double: true
  n_step: null  # 3, or 1 with a density ratio
  train_every: 4
  updates: 1
  target_every: 250
