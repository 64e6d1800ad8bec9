# Tabular RWT-Q on the random-reward grid, from a source whose reward has a structured shift
method: tabular
steps: 1_280
gamma: 1.0
env:
  id: trl_unlearn/RandomRewardGrid-v0
  kwargs: {size: 6, dims: 3, horizon: 8}
planner:
  horizon: 8
  every: 64
  bonus: 0.174
  relative_bonus: true
exploration:
  end: 0.2
  fraction: 0.5
transfer:
  mode: rwt
  source:
    kwargs: {shift: 0.5, shift_kind: structured}
  ratio: 16
  exploration: 1.0
  guard: true
  correction:
    bonus: 0.174
eval:
  episodes: 10
