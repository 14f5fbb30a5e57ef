"""A tissue's response to its input: exact, as a series for kernels, and on a grid of rates."""
