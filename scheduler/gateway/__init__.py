"""What a gateway decides: how a stream outlives its worker."""
