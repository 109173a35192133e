"""The parts of vLLM that run in an engine process: its scheduler and its step loop."""
