# A private sparse linear reward on features, from data.path=pairs.npz
method: reward
data:
  generate:
    users: 10_000
reward:
  sparsity: 10
privacy:
  epsilon: 1
