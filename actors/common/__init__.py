"""What every actor uses while it runs: its clock, its messages, its metrics, and Ray."""
