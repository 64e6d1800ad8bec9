# Forgettable Bayesian logistic or softmax regression, from data.path=table.csv data.target=COLUMN
method: bayes
model:
  kind: linear
  task: classification
