"""The HTTP API, its web page, its durable jobs and its hooks."""
