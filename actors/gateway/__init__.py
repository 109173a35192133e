"""The gateway: HTTP in front, and every open stream's record behind."""
