"""Children on Linux. Only `launchers` imports this package.

fork         forks one child
confinement  the child's sandbox: limits on memory, files, sockets and signals
forkserver   a process with the libraries loaded, which forks children on request
client       the launcher that starts the fork server and sends it requests
"""
