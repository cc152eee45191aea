"""The fork server and the sandbox."""
