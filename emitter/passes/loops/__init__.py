"""Loop optimizations, which make an iteration cost only as much as the elements that it touches.

The runtime never updates a loop's state in place. Its planner shares no buffer with a subgraph's input or output, so
DYNAMIC_UPDATE_SLICE copies the state, and WHILE copies it back. Only loop-invariant values are not copied.
"""
