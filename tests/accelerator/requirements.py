"""Says what ``make gpu`` lacks in this Python, since it installs nothing."""

import importlib.util
import sys

NEEDED = "torch", "numpy", "filelock", "matplotlib", "safetensors", "tqdm", "pytest"
FOR_SITES = "obstore", "msgspec"


def absent(names):
    return ", ".join(name for name in names if importlib.util.find_spec(name) is None)


def faults():
    if names := absent(NEEDED):
        yield f"it lacks {names}"
    if not absent(["torch"]):
        import torch

        if not torch.cuda.is_available():
            yield f"its torch {torch.__version__} sees no GPU"


if __name__ == "__main__":
    if found := " and ".join(faults()):
        sys.exit(f"make gpu cannot use {sys.executable}: {found}. Name another with PYTHON=...")
    if names := absent(FOR_SITES):
        print(f"The tests of sites will be skipped: {sys.executable} lacks {names}.")
