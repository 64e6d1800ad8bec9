# The recipe's sharded RWT-DQN under a mentor's gate, on the true reward or on reward.run=RUN
method: sharded
steps: 9_600  # 400 people
lr: 3e-3
gamma: 0.9
env:
  id: trl_unlearn/Road-v0
network:
  hidden: [64]
  dueling: true
dqn:
  loss: mse
  warmup: 24
  train_every: 8
  updates: 8
  target_every: 8
exploration:
  end: 0.3
  fraction: 0.7
transfer:
  mode: rwt
  source:
    kwargs: {taste: 0}
  ratio: 4
  exploration: 1.0
  correction:
    shrinkage: 0
mentor:
  id: env
gate:
  substitute: false  # asking is how the gate comes to allow the moves that people prefer
eval:
  episodes: 20
unlearning:
  shards: 8
