#!/usr/bin/env bash
# Rebuilds the shipped weights. Usage: scripts/build_starter.sh DATA_DIRECTORY WORK_DIRECTORY. A rerun resumes.
set -euo pipefail
[ $# -eq 2 ] || { sed -n 2p "$0"; exit 2; }
root=$(realpath "$1")
work=$(realpath -m "$2")
cd "$(dirname "$0")/.."
data=(--data "$root/photo-duets" --data "$root/starter" --data "$root/kinds" --data "$root/videos" --data "$root/more-videos")

if [ ! -e "$work/instance_head.safetensors" ]; then
  python -m scripts.label_instances "${data[@]}" --data "$root/groups" --out "$work/labels"
  python -m scripts.train_instance_head "$work/labels" --out "$work/instance_head.safetensors"
fi
cp "$work/instance_head.safetensors" plus/

python cli.py train1 --recipe plus "${data[@]}" --exclude "$root/videos/talkers.csv" \
  --batch-size 32 --max-steps 3600 --out "$work/starter1.pt" --resume
python cli.py train2 --prior "$work/starter1.pt" "${data[@]}" --data "$root/groups" \
  --batch-size 16 --max-steps 4500 --out "$work/starter2.pt" --resume
python - "$work/starter2.pt" <<'PYTHON'
import sys
from dataclasses import replace

from scipy.special import logit

from checkpoint import STARTER_PATH, read_checkpoint, save_checkpoint

THRESHOLD = 0.5  # chosen on the validation lists: see docs/model-card.md

checkpoint = read_checkpoint(sys.argv[1])
model = checkpoint.model
model.image_bias += logit(THRESHOLD) - logit(model.threshold)  # still images keep their calibration
model.threshold = THRESHOLD
save_checkpoint(STARTER_PATH, replace(checkpoint, progress=None, selection=None), half=True)
PYTHON
