# Make the job "GPU gate" a required check. The settings that this needs are in docs/gate.md.
name: GPU

on:
  pull_request:
    types: [opened, reopened, synchronize, labeled, unlabeled]

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  measure:
    # A fork's code runs only at the moment when a maintainer adds the label, so no later push is covered by it.
    if: >-
      github.event.pull_request.head.repo.full_name == github.repository
      || (github.event.action == 'labeled' && github.event.label.name == 'run-on-gpu')
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - run: .github/gate.sh cuda
        env:
          ACCEPT_JUDGE_CHANGES: ${{ contains(github.event.pull_request.labels.*.name, 'accept-judge-changes') }}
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
            echo "::error::Not measured. A maintainer must read this commit, then add the label run-on-gpu (again)."
          fi
          [[ "$RESULT" == success ]]
