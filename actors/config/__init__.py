"""What actors are told at start-up, and how the files and flags that say it are read."""
