"""`paceline batch`: runs a file of requests through a cluster, as best-effort work."""
