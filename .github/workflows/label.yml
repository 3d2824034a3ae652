# Gives the label whose adding started this run, but only if whoever added it has write access.
# GitHub's triage role can add labels too, and must neither run a fork's code nor accept a change to the judge.
name: Label

on:
  workflow_call:
    outputs:
      label:
        value: ${{ jobs.check.outputs.label }}

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      label: ${{ steps.check.outputs.label }}
    steps:
      - id: check
        if: github.event.action == 'labeled'
        env:
          GH_TOKEN: ${{ github.token }}
          LABEL: ${{ github.event.label.name }}
          SENDER: ${{ github.event.sender.login }}
        run: |
          [[ "$LABEL" == run-on-gpu || "$LABEL" == accept-judge-changes ]] || exit 0
          # In this field, the role maintain reads as write, and triage as read.
          access=$(gh api "repos/$GITHUB_REPOSITORY/collaborators/$SENDER/permission" --jq .permission) || access=unknown
          if [[ "$access" == admin || "$access" == write ]]; then
            echo "label=$LABEL" >>"$GITHUB_OUTPUT"
          else
            echo "::error::The label $LABEL is ignored: it takes write access, and that of $SENDER is $access."
          fi
