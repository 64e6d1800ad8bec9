"""What the methods that train an agent share."""
