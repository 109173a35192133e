"""`paceline serve`: all that it takes to start and stop a cluster from a terminal."""
