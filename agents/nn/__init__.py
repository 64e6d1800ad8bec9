"""Networks, gradients and Adam for many members at once: the trainer's fast path."""
