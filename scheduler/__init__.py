"""Every scheduling decision, as pure code: no Ray, vLLM, torch, asyncio or clock."""
