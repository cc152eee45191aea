import os

# The service cannot be imported on Windows.
collect_ignore_glob = ["*"] if os.name == "nt" else []
