# A network learns a winding track without resets, by asking a mentor where it has not been
method: mentored
steps: 50_000
env:
  id: trl_unlearn/Track-v0
  kwargs: {dims: 2}
mentor:
  id: env
  regret: null  # true, unless the mentor is a person
gate:
  radius: 0.1
eval:
  max_steps: 500
