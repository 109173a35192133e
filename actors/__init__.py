"""What runs under Ray: the gateway, the admission actor and the worker."""
