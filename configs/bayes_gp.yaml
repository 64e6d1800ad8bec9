# A forgettable sparse Gaussian process, for classes or numbers, from the same keys
method: bayes
model:
  kind: gp
data:
  generate:
    shape: moons
