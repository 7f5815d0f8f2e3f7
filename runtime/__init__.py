"""What the method runs on. It computes no reward and no loss.

Each part imports only from those before it: the loose files, data, engine, cluster, report, run, chat, builder.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from types import ModuleType

# Hugging Face's telemetry, and the hosted converter that transformers sends a model without safetensors to, are off
# unless the user set these to 0. Other processes inherit them, and the hub's client reads the first at its import.
for _switch in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION"):
    os.environ[_switch] = "0" if os.environ.get(_switch, "").lower() in ("0", "false", "no", "off") else "1"
if os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1" and "huggingface_hub.constants" in sys.modules:
    vars(sys.modules["huggingface_hub.constants"])["HF_HUB_DISABLE_TELEMETRY"] = True

# Released paths of modules that have moved. Each is the same module object as its target, and loads when it is used.
MOVED = {
    "runtime.captions": "metrics.benchmarks.captions",
    "runtime.chat_models": "runtime.chat.models",
    "runtime.families": "runtime.engine.families",
    "runtime.images": "runtime.data.images",
    "runtime.interviews": "runtime.builder.interviews",
    "runtime.loader": "runtime.cluster.loader",
    "runtime.models": "runtime.engine.models",
    "runtime.node": "runtime.cluster.placement",
    "runtime.packing": "runtime.engine.packing",
    "runtime.pictures": "runtime.data.images",
    "runtime.queries": "runtime.data.queries",
    "runtime.records": "runtime.data.rows",
    "runtime.references": "metrics.benchmarks.references",
}


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def __getattr__(name: str) -> ModuleType:
    if f"runtime.{name}" not in MOVED:
        raise AttributeError(f"module 'runtime' has no attribute {name!r}")
    return importlib.import_module(f"runtime.{name}")


sys.meta_path.insert(0, _Aliases())
