"""The versions of the package and of its stored files."""

VERSION = "0.4.0"

# Raise this, and add a migration with a stored run to test it, when a stored file changes meaning.
FORMAT_VERSION = 2
