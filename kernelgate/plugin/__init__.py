"""The pytest plugin. A suite's conftest.py loads it with `pytest_plugins = ["kernelgate.plugin"]`."""

pytest_plugins = [
    "kernelgate.plugin.options",
    "kernelgate.plugin.collection",
    "kernelgate.plugin.recording",
    "kernelgate.plugin.survival",
    "kernelgate.plugin.turns",
    "kernelgate.plugin.benchmarks",
    "kernelgate.plugin.baselines",
    "kernelgate.plugin.summary",
]
