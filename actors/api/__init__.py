"""What a gateway shares with the vLLM API server inside it. Neither is imported from here."""
