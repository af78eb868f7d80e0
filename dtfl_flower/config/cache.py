"""Where results that are slow to compute are kept between runs."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """Return `$DTFL_CACHE_DIR`, or `dtfl-flower` in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("DTFL_CACHE_DIR") or user_cache / "dtfl-flower")
