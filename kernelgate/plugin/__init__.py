"""The pytest plugin. A suite's conftest.py loads it with `pytest_plugins = ["kernelgate.plugin"]`."""

pytest_plugins = [
    "kernelgate.plugin.settings",
    "kernelgate.plugin.options",
    "kernelgate.plugin.neighbours",
    "kernelgate.plugin.workers",
    "kernelgate.plugin.collection",
    "kernelgate.plugin.history",
    "kernelgate.plugin.recording",
    "kernelgate.plugin.failures",
    "kernelgate.plugin.crash_recovery",
    "kernelgate.plugin.gpu_lock",
    "kernelgate.plugin.replay",
    "kernelgate.plugin.benchmarks",
    "kernelgate.plugin.baselines",
    "kernelgate.plugin.search",
    "kernelgate.plugin.saving",
    "kernelgate.plugin.warming",
    "kernelgate.plugin.summary",
]
