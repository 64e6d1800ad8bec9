# RWT-DQN on CartPole-v1, from a simulator that pays for driving right and not for balancing
steps: 1_000
lr: 3e-3
batch_size: 128
standardise: false  # the settings are tuned to CartPole's own units
env:
  id: CartPole-v1
network:
  hidden: [64, 64]
  dueling: true
dqn:
  n_step: 10
  loss: mse
  warmup: 32
  train_every: 8
  updates: 48
  target_every: 16
exploration:
  end: 0.3
  fraction: 0.1
transfer:
  mode: rwt
  source:
    id: trl_unlearn/ShiftedTask-v0
    kwargs:
      task: CartPole-v1
      reward: {offset: -1, weights: [0.5, 1, 0, 0]}
  ratio: 32
  exploration: 0
  correction:
    per_action: false
    lr: 5e-2
    shrinkage: 0
eval:
  episodes: 5
