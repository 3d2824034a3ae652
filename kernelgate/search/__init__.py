"""Draws cases from a spec's domain, fits them to an implementation's limits, and shrinks those that fail.

The check that runs the draws is `checks.search`. See docs/search.md.
"""
