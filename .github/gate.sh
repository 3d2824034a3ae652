#!/usr/bin/env bash
# Judges a merge commit against what it is merged into. Usage: .github/gate.sh cuda|cpu
# A pull request gives TARGET, the name of its base branch, and a merge queue gives BASE, a commit.
set -euo pipefail

work="$RUNNER_TEMP/kernelgate"

# After a pull request is retargeted, GitHub's merge commit may still be the one with the old branch.
if [[ -n "${TARGET:-}" ]]; then
  target=$(git rev-parse --verify "refs/remotes/origin/$TARGET")
  if [[ "$(git rev-parse 'HEAD^1')" != "$target" ]]; then
    change=$(git rev-parse --verify 'HEAD^2')
    git checkout --quiet --detach "$target"
    git -c user.name=gate -c user.email=gate@example.invalid merge --quiet --no-ff --no-edit "$change"
    git submodule update --quiet --init --recursive
  fi
  BASE=$target
fi
base=${BASE:-HEAD^1}

python3 -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet --constraint constraints.txt .

# The gate that runs is base's, so that a change can't alter the rules by which it is judged.
# Where base has none with a protocol number, head's runs, and says so if the two can't work together.
mkdir "$work/base"
git archive "$base" | tar -x -C "$work/base"
if grep -qs '^PROTOCOL = ' "$work/base/kernelgate/gate/messages.py"; then
  export PYTHONPATH="$work/base"
fi

options=(--base "$base" --device "$1" --output "$work/report")
if [[ "${ACCEPT_JUDGE_CHANGES:-}" == true ]]; then
  options+=(--accept-judge-changes)
fi

status=0
"$work/venv/bin/python" -P -m kernelgate gate "${options[@]}" || status=$?
if [[ -f "$work/report/gate.md" ]]; then
  cat "$work/report/gate.md" >>"$GITHUB_STEP_SUMMARY"
fi
exit "$status"
