"""The HTTP API. It moves files and rows, and never loads the compiler."""
