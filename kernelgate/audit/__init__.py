"""`kernelgate audit`: plants one small fault at a time in the kernels' Triton source, and sees whether a check fails.

`sources`, `mutations` and `mutants` make the mutants, and `mutant_runs` judges each one. It does so through a
`worker`: a pytest process (`server`) that forks for each mutant, beside one with the compiler (`frontend`).
"""
