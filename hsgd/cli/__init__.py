"""The hsgd command."""
