# The recipe's private reward model, from simulated people who compare segments of driving
method: reward
threads: 1
lr: 0.1
data:
  generate:
    env: trl_unlearn/Road-v0
    segment: 4
    users: 5_000
    pairs: 50_000
privacy:
  epsilon: 2
  unit: user
