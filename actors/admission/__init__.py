"""The admission actor, which holds the cluster's one queue."""
