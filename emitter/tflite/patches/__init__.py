"""The edits that are made to a model after a back end has written it."""
