# Make the job "GPU gate" a required check. The settings that this needs are in docs/gate.md.
name: GPU

on:
  pull_request:
    # `edited` is the only sign that the base branch changed.
    types: [opened, reopened, synchronize, edited, labeled, unlabeled]
  merge_group:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.event.pull_request.number || github.ref }}
  cancel-in-progress: true

jobs:
  label:
    uses: ./.github/workflows/label.yml

  measure:
    needs: label
    # A fork's code runs only at the moment when a maintainer adds a label, so no later push is covered by it.
    if: >-
      github.event_name == 'merge_group'
      || github.event.pull_request.head.repo.full_name == github.repository
      || needs.label.outputs.label != ''
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - run: .github/gate.sh cuda
        env:
          TARGET: ${{ github.event.pull_request.base.ref }}
          BASE: ${{ github.event.merge_group.base_sha }}
          # Only the run that the label starts accepts, so it covers one commit. What is in a merge queue has passed.
          ACCEPT_JUDGE_CHANGES: ${{ github.event_name == 'merge_group' || needs.label.outputs.label == 'accept-judge-changes' }}
      - name: The machinery's tests that need a GPU
        run: |
          make venv VENV="$RUNNER_TEMP/kernelgate/venv"
          "$RUNNER_TEMP/kernelgate/venv/bin/pytest" tests/harness -m gpu --device cuda
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: gate-gpu
          path: ${{ runner.temp }}/kernelgate/report

  # GitHub counts a skipped job as passed, so the required check is this one, which always runs.
  verdict:
    name: GPU gate
    needs: measure
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - env:
          RESULT: ${{ needs.measure.result }}
        run: |
          if [[ "$RESULT" == skipped ]]; then
            echo "::error::Not measured. Someone with write access must read this commit, then add the label run-on-gpu (again)."
          fi
          [[ "$RESULT" == success ]]
