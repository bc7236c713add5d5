"""A digest of the source, as installs from different commits can share a version number."""

import hashlib
from pathlib import Path

import dasktrain

_ROOT = Path(__file__).parent
# Editors leave files too, but under names that could not be imported.
_NAMES = sorted(file.relative_to(_ROOT).with_suffix("").parts for file in _ROOT.rglob("*.py"))
_FILES = [_ROOT / f"{'/'.join(name)}.py" for name in _NAMES if all(map(str.isidentifier, name))]
_SOURCE = b"".join(file.read_bytes().replace(b"\r\n", b"\n") for file in _FILES)

BUILD = f"{dasktrain.__version__} (source {hashlib.sha256(_SOURCE).hexdigest()[:8]})"
del _SOURCE
