"""What an operator touches: the configuration, the Serve application and the command line."""
