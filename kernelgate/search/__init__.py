"""The search: draws cases from a spec's domain, runs them, and shrinks those that fail. See docs/search.md.

- `drawing` draws random cases, and `pairs` lists cases that cover every pair of edge values.
- `modes` picks the check that calls a case, and layouts for its tensors.
- `limits` finds a nearby case for an implementation that declines one.
- `running` runs a draw, and `shrinking` simplifies one that fails.
- `notation` writes and parses cases and calling modes.
- `fuzzing` and `fuzz_worker` are `kernelgate fuzz`.

The check that makes the draws of a pytest run is `kernelgate.checks.search`.
"""
