"""`kernelgate fuzz`: the search's draws, with fresh seeds and for as long as there is time.

`campaign` keeps the processes busy and the score, and `worker` runs in each of them.
"""
