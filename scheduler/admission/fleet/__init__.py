"""What admission knows: the replicas, an account and a forecast of each, and their caches."""
