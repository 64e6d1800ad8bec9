"""Types and helpers that every layer shares: errors, records, spaces, seeds and saved state."""
