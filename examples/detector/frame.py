"""Write a picture as a camera would give it, in packed RGB bytes: python frame.py PICTURE MANIFEST."""

import json
import sys
from pathlib import Path

from PIL import Image

if __name__ == "__main__":
    _, height, width, _ = json.loads(Path(sys.argv[2]).read_text())["functions"][0]["inputs"][0]["shape"]
    sys.stdout.buffer.write(Image.open(sys.argv[1]).convert("RGB").resize((width, height)).tobytes())
