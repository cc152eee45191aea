"""The HTTP API, its jobs and the command line."""
