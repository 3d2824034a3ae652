#!/usr/bin/env bash
# Judges a pull request's merge commit against its first parent. Usage: .github/gate.sh cuda|cpu
set -euo pipefail

work="$RUNNER_TEMP/kernelgate"
python3 -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet .

# The gate that runs is base's, so that a change can't alter the rules by which it is judged.
mkdir "$work/base"
git archive HEAD^1 | tar -x -C "$work/base"
if [[ -f "$work/base/kernelgate/commands/gate.py" ]]; then
  export PYTHONPATH="$work/base"
fi

options=(--base 'HEAD^1' --device "$1" --output "$work/report")
if [[ "${ACCEPT_JUDGE_CHANGES:-}" == true ]]; then
  options+=(--accept-judge-changes)
fi

status=0
"$work/venv/bin/python" -P -m kernelgate gate "${options[@]}" || status=$?
cat "$work/report/gate.md" >>"$GITHUB_STEP_SUMMARY"
exit "$status"
