# RWT-DQN on CartPole-v1, from a simulator that also pays for moving the cart to the right
steps: 10_000
lr: 1e-3
batch_size: 64
env:
  id: CartPole-v1
network:
  hidden: [64, 64]
dqn:
  double: true
  warmup: 128
  train_every: 16
  updates: 16
  target_every: 32
transfer:
  mode: rwt
  source:
    id: trl_unlearn/ShiftedTask-v0
    kwargs:
      task: CartPole-v1
      reward: {weights: [0.5, 1.0, 0, 0]}
  ratio: 8
eval:
  every: 500
