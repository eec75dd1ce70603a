"""Any process: reads the kernel's tables of names and numbers."""

import re
from pathlib import Path


def read_table(path: Path) -> dict[str, int]:
    """Empty if the file is missing, as it is once its process has gone."""
    try:
        return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):? +(\d+)", path.read_text())}
    except (OSError, ValueError):
        return {}
