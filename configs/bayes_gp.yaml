# A forgettable sparse Gaussian process, for classes or numbers, from data.path=table.csv data.target=COLUMN
method: bayes
model:
  kind: gp
data:
  generate:
    shape: moons
