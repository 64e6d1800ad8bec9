# DQN on a game's screen, with the usual Atari preprocessing and network; needs the extra `atari`
steps: 10_000_000
num_envs: 8
lr: 1e-4
batch_size: 32
standardise: false
env:
  id: ALE/Pong-v5
  wrappers: [trl_unlearn.envs:UsualFrames]
network:
  cnn: nature
  hidden: [512]
dqn:
  buffer_size: 1_000_000
  warmup: 80_000
  train_every: 4
  target_every: 1_000
  reward_clip: 1
exploration:
  end: 0.01
  fraction: 0.1
eval:
  max_steps: 27_000  # The half hour of play at which ALE ends a game
speed:
  workers: 4
