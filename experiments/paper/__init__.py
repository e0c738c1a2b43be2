"""The paper's experiments. The package runs them all, and each also runs alone."""
