# Kernel OFU-RWT on the random-reward grid, which explores by its bonus and not at random
method: kernel
steps: 1_280
gamma: 1.0
env:
  id: trl_unlearn/RandomRewardGrid-v0
  kwargs: {size: 6, dims: 3, horizon: 8}
planner:
  horizon: 8
  every: 64
  ridge: 0.01
  bonus: 0.052
  relative_bonus: true
kernel:
  bandwidth: [0.2, 0.2, 0.2, 30]  # neighbouring cells are unlike, and a cell changes little in time
exploration: {start: 0, end: 0}
transfer:
  mode: rwt
  source:
    kwargs: {shift: 0.5, shift_kind: structured}
  ratio: 16
  exploration: 1.0
  guard: true
  correction:
    ridge: 1.0
    bonus: 0.52
eval:
  episodes: 10
