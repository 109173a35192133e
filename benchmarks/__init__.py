"""Benchmarks, and the modelled GPU that they share with the tests."""
