"""Networks, learners and policies."""
