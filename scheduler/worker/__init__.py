"""What a worker decides: the contents of each step, and when to report."""
