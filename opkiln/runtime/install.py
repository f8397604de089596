"""An install for serving has only numpy. It loads and runs modules, and says so when it is asked for more."""

from importlib.util import find_spec

from opkiln.errors import MissingTool


def require_compiler() -> None:
    if missing := [name for name in ("tvm", "onnx", "tflite", "rich") if find_spec(name) is None]:
        raise MissingTool(
            f"this install can load and run built modules, but lacks {', '.join(missing)} to do more; "
            "build on another machine, or install opkiln again without --no-deps"
        )
