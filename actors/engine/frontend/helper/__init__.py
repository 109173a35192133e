"""A second process for heavy requests, so that they cannot stall the loop that delivers tokens.

It runs the same vLLM routes as its gateway. Keys, limits, admission, failover and accounts stay in
the gateway, which starts and stops the helper's streams and passes it their output. A thread would
not do: parsing and serializing hold Python's interpreter lock for as long as they take.
"""
