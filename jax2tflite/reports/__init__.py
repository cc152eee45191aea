"""Renders a parity report.

text        for a terminal
html        as a self-contained page, with `templates/` and `plots`
junit       as JUnit XML
snippets    the code that calls the model, in each language
provenance  the names and digests of the user's files, in a report or a refusal
changes     a comparison of two models, and the gate
summary     a build's summary
"""
