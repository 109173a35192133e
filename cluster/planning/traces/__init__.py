"""Reads the request traces that users bring."""
