"""`method: bayes`: Bayesian models, which forget by changing their posterior."""
