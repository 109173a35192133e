"""A simulated cluster whose processes die and whose links break, to test failover from a seed."""
