"""`method: tabular` and `kernel`: RWT-Q by ridge regression."""
