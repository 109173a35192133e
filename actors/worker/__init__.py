"""The worker actor, which owns one replica's engine process."""
