"""`kernelgate gate`: is the working tree (head) worse than a commit (base)? Start at `procedure`.

What changed: `change`, `selection`.
Tests: `pytest_runs` and `witness` run them, `outcomes` reads them, and `provenance` checks which code they loaded.
Does head ask less of a kernel: `weakening`, `domains`.
Speed and memory: `speed`, `timing`, `interval`, `selftest`.
Each tree's own process: `sides` and `messages` reach it, and `worker` and `bench` run in it.
The result: `findings`, `reports`, `output`.
"""
