"""A model as other engines get it: cut as opkiln cuts it, and with camera frames converted beforehand."""

import os
import shutil
import tempfile
import weakref
from functools import cached_property
from pathlib import Path

from opkiln.checking.differences import Arrays
from opkiln.checking.dimensions import Dims, at_sizes
from opkiln.codegen.exporters.tflite import to_bytes
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers import usual_layout
from opkiln.codegen.importers.frames import feeds_of
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.tflite import read_cut


class PeerModel:
    """`graph` is the function as imported, before frames take the place of any input."""

    def __init__(self, source: Path, graph: Graph, request: SizeRequest) -> None:
        self._source, self._graph, self._request = source, graph, request

    @cached_property
    def path(self) -> Path:
        if not self._request.cut:
            return self._source
        path = Path(tempfile.mkdtemp(prefix="opkiln-"), self._source.name)
        weakref.finalize(self, _remove, path.parent, os.getpid())
        if path.suffix.lower() == ".tflite":
            path.write_bytes(to_bytes(read_cut(self._source, self._request.cut)))
        else:
            from opkiln.codegen.importers.onnx import cut_file  # onnx takes a while to load

            path.write_bytes(cut_file(self._source, self._request))
        return path

    def graph_at(self, dims: Dims) -> Graph:
        return at_sizes(self._graph, dims)

    def inputs(self, feeds: Arrays) -> Arrays:
        frames = feeds_of(self._graph, self._request.frames, usual_layout(self._source))
        return {name: frames[name].converted(array) if name in frames else array for name, array in feeds.items()}


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child's end must not take its parent's file
        shutil.rmtree(folder, ignore_errors=True)
