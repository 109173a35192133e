"""Judges runs: which requests were good, the steady-state limit, and the searches."""
