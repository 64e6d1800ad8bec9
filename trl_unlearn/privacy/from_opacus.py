"""Imports what we use of Opacus, without letting it set up the user's logging.

Importing it calls `logging.basicConfig`, which would give the user's root logger Opacus's format
and make their own later call do nothing. That call passes over a logger that has a handler.
"""

import logging

logging.root.addHandler(_stand_in := logging.NullHandler())
try:
    from opacus.accountants import PRVAccountant
    from opacus.accountants.analysis import rdp
finally:
    logging.root.removeHandler(_stand_in)

__all__ = ["PRVAccountant", "rdp"]
