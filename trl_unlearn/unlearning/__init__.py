"""The deletion workflow, for any method: from a request to its receipt."""
