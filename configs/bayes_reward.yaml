# A Bayesian reward head that can forget a labeller, from data.path=pairs.npz or reward.backbone
method: bayes
model:
  task: preference
  prior_scale: null
data:
  generate:
    rows: 2000
