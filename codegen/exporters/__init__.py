"""From a graph to the formats that other engines run."""
