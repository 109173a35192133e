"""Who is next: the order of waiters, tenants' shares, quotas, bounds and refusals."""
