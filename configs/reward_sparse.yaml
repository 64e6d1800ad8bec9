# A private sparse linear reward on features, from data.path=pairs.npz
method: reward
lr: 4
reward:
  sparsity: 10
privacy:
  epsilon: 1
