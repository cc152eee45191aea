"""The user's files.

roles    classifies a file as an artifact, samples or weights
folders  expands a path to the files that it stands for
tasks    builds a task from those files
scratch  temporary folders
outputs  writes results atomically to the user's paths
"""
