# A network learns CartPole by asking a mentor, where the pole can fall only once
method: mentored
steps: 50_000
env:
  id: trl_unlearn/PermanentFailure-v0
  kwargs: {task: CartPole-v1, task_kwargs: {max_episode_steps: -1}}
mentor:
  id: trl_unlearn.envs:balance_pole
  regret: null  # true, unless the mentor is a person
  map: [2, 3]
gate:
  radius: 0.3
eval:
  max_steps: 500
