VERSION = "0.1.0"

# Raise this, and add a migration with a stored run to test it, when a run folder's files change.
FORMAT_VERSION = 1
