"""The parts of vLLM that run in a gateway: its API server and its engine client."""
