"""What is computed: the graph, its operators, importers, passes, lowering and the emitted C."""
