"""The kernel suite: a module for each kernel, with its spec, cases and properties."""
