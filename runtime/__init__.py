"""What the method runs on. It computes no reward and no loss.

Each part imports only from those before it: the loose files, data, engine, cluster, report, run, chat, builder.
"""

import contextlib
import os
import signal
import sys

WARNED = 75  # the exit code after SIGUSR1. It is the usual one for "try again later"

# A scheduler's warning may come while torch is still being imported, so a command imports this first.
if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
    with contextlib.suppress(ValueError):  # only the main thread may
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(WARNED))

# Hugging Face's telemetry, and the hosted converter that transformers sends a model without safetensors to, are off
# unless the user set these to 0. Other processes inherit them, and the hub's client reads the first at its import.
for _switch in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION"):
    os.environ[_switch] = "0" if os.environ.get(_switch, "").lower() in ("0", "false", "no", "off") else "1"
if os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1" and "huggingface_hub.constants" in sys.modules:
    vars(sys.modules["huggingface_hub.constants"])["HF_HUB_DISABLE_TELEMETRY"] = True
