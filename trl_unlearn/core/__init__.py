"""What every layer shares: errors, records, spaces, seeds and saved state."""
