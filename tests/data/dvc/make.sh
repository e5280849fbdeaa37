#!/usr/bin/env bash
# Writes project.tar.gz with real DVC (it was 3.x), which must be on PATH. The pickles call nothing.
set -euo pipefail
export DVC_NO_ANALYTICS=1
target="$(cd "$(dirname "$0")" && pwd)/project.tar.gz"
cd "$(mktemp -d)"
git init -q
dvc init -q
dvc config core.analytics false
dvc config core.check_update false
mkdir -p models/nested pipeline/work
printf 'cposix\nsystem\n.' > model.pkl
printf 'cpkg\nNet\n.' > 'models/nested/é.pkl'
printf 'text' > models/notes.txt
dvc add -q model.pkl models
(cd pipeline && dvc stage add -q -n train --wdir work -o out.pkl "printf 'cpkg\\nTrained\\n.' > out.pkl" && dvc repro -q)
rm -rf .dvc/tmp
tar --exclude=.git --owner=0 --group=0 --mode=u+w -czf "$target" .
