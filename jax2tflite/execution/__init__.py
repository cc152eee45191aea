"""Runs a task, in a child process or on a server.

A task has a folder. The parent writes the request there, and the child writes its stage, its log and its results.
Nothing else passes between the two, so a child that an artifact has compromised can return only files.

dispatch     `execute`: the choice between a child process and a server
progress     a task's stages, on standard error
fingerprint  the software's part of a cache key
remote       the HTTP client
supervisor   the parent's side: the time limit, and the diagnosis of a failed child
child        the child's side, and the only caller of the compiler
protocol     the files and interfaces between those two
environment  the variables that a child inherits
launchers    the choice between `linux` and `portable`
linux/       forked children, in a sandbox
portable     a plain subprocess, for macOS and Windows
"""
