"""Checks a call, and then times it."""
