# A private sparse linear reward on features, from data.path=pairs.npz
method: reward
reward:
  sparsity: 10
privacy:
  epsilon: 1
