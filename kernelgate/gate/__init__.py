"""`kernelgate gate`: does the working tree make any kernel worse than a git ref has it? Start at `procedure`."""
