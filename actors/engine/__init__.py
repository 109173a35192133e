"""All that touches vLLM's internals, so that an upgrade is one folder's work."""
