# All that can be judged without a GPU. It runs on GitHub's own machines, and so is safe for forks.
name: CPU

on:
  push:
    branches: [main]
  pull_request:
    types: [opened, reopened, synchronize, labeled, unlabeled]

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .ci/run

  gate:
    name: CPU gate
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .github/gate.sh cpu
        env:
          ACCEPT_JUDGE_CHANGES: ${{ contains(github.event.pull_request.labels.*.name, 'accept-judge-changes') }}
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: gate-cpu
          path: ${{ runner.temp }}/kernelgate/report
