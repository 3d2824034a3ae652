# The tools come from .venv, so that a commit is held to the versions that `make lint` uses.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import directions
        entry: make lint
        language: system
        files: \.(py|toml)$
        pass_filenames: false
