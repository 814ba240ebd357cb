"""What PopXL's programs reach through `ir._pb_ir`. It is private there too, but applications set options on it."""

from typing import Any

from opwright.graph.core.graphs import Graph, GraphSet


class IgnoredOptions(dict[str, Any]):
    """Takes any attribute or item, at any depth, and nothing reads them."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.setdefault(name, IgnoredOptions())


class PopartIr:
    def __init__(self, ir: GraphSet) -> None:
        self._graphs = ir.graphs
        self._options = IgnoredOptions()

    def getSessionOptions(self) -> IgnoredOptions:
        return self._options

    def getAllGraphs(self) -> list[Graph]:
        return list(self._graphs)
