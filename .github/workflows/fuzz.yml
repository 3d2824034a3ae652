# Searches every kernel's domain with fresh seeds. The log has each failure, shrunk, with the command that repeats it.
name: Nightly search

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: fuzz

jobs:
  fuzz:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: recursive
          persist-credentials: false
      - run: make venv VENV="$RUNNER_TEMP/venv"
      - run: |
          "$RUNNER_TEMP/venv/bin/kernelgate" fuzz --device cuda --minutes 30 --save-run "$RUNNER_TEMP/fuzz.json"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: fuzz
          path: ${{ runner.temp }}/fuzz.json
