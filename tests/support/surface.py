"""The released names, flags, routes, metrics and status keys."""

from pathlib import Path

import yaml

RELEASED = yaml.safe_load((Path(__file__).parent.parent / "public_surface.yaml").read_text())
