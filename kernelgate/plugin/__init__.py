"""The pytest plugin. A suite's conftest.py loads it with `pytest_plugins = ["kernelgate.plugin"]`."""

pytest_plugins = [
    "kernelgate.plugin.settings",
    "kernelgate.plugin.options",
    "kernelgate.plugin.provenance",
    "kernelgate.plugin.collection",
    "kernelgate.plugin.recording",
    "kernelgate.plugin.crash_recovery",
    "kernelgate.plugin.gpu_lock",
    "kernelgate.plugin.benchmarks",
    "kernelgate.plugin.baselines",
    "kernelgate.plugin.search",
    "kernelgate.plugin.summary",
]
