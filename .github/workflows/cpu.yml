# All that can be judged without a GPU. It runs on GitHub's own machines, and so is safe for forks.
name: CPU

on:
  push:
    branches: [main]
  pull_request:
    # `edited` is the only sign that the base branch changed.
    types: [opened, reopened, synchronize, edited, labeled, unlabeled]
  merge_group:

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

  label:
    uses: ./.github/workflows/label.yml

  gate:
    name: CPU gate
    needs: label
    # GitHub counts a skipped job as passed, so this one runs even if the label's job broke.
    if: ${{ !cancelled() && github.event_name != 'push' }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .github/gate.sh cpu
        env:
          TARGET: ${{ github.event.pull_request.base.ref }}
          BASE: ${{ github.event.merge_group.base_sha }}
          # Only the run that the label starts accepts, so it covers one commit. What is in a merge queue has passed.
          ACCEPT_JUDGE_CHANGES: ${{ github.event_name == 'merge_group' || needs.label.outputs.label == 'accept-judge-changes' }}
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: gate-cpu
          path: ${{ runner.temp }}/kernelgate/report
