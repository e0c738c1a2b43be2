"""Short runs that show a feature at work."""
