"""`method: reward`: reward models, trained privately on votes."""
