"""The nodes of a graph: each has a shape rule, a forward lowering and a backward lowering."""
