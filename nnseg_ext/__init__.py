"""CT segmentation from few labels, built on nnU-Net v2."""

import os
import warnings

# The one download, the teacher's ImageNet weights, must report nothing about this machine.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# timm's import warns about torch's own plans, which users can do nothing about.
warnings.filterwarnings("ignore", category=FutureWarning, module="torch.jit")
