# The paper's algorithm for asking a mentor, with its own rates, on a straight track
method: hedge
steps: 10_000
env:
  id: trl_unlearn/Track-v0
  kwargs: {dims: 2, bend: 0}
mentor:
  id: env
  regret: null  # true, unless the mentor is a person
hedge:
  cuts: 200  # the mentor's thresholds, 0.485 and 0.515, then lie on the cover
eval:
  max_steps: 500
