"""One pacer for ranks that step together."""
