"""CT segmentation from few labels, built on nnU-Net v2."""

import os

# The one download, the teacher's ImageNet weights, must report nothing about this machine.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
