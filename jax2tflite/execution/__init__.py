"""One confined child process per task.

A task lives in a folder: the parent writes the order there, the child its stage, its log and its results. Nothing
else passes between the two, so a child that an artifact has subverted can hand back only files.

supervisor   the parent's side: limits, and what a child's death means
child        the child's side, and the only caller of the compiler
confinement  environment, memory, files and network
forkserver   a process with the libraries loaded, which forks the service's children
launcher     the service's handle on it
"""
