"""The subcommands. They import torch only once they need it, so that `--help` and a docs-only gate are quick."""
