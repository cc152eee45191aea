"""Makes a loop's step cost what it touches.

The runtime never updates a loop's state in place. Its planner shares no buffer with a subgraph's input or output, so
DYNAMIC_UPDATE_SLICE copies the state, and WHILE copies it back. Only what a loop reads and never changes is not copied.
"""
