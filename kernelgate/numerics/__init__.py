"""Calls a function with a kernel's signature, measures its errors, and says where they lie."""
