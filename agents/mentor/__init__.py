"""The gate that decides when to ask a mentor, and the learners that imitate its answers."""
