"""Records the attention calls of a program, and replays them as cases. See docs/recording.md.

Inside the recorded processes, which need only torch: `startup/` starts the recorder in each new Python, `watching`
finds the functions, `recorder` observes their calls, `describing` turns one into plain data, and `journal` counts it.
Around them: `session` sets that up, `naming` adds the user's functions, and `joining` makes a `file` of the journals.
In a test run: `selection` picks the kinds of call to run, `replay` makes cases of them, and `inputs` their tensors.
"""
