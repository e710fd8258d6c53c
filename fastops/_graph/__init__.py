"""The graph as plain data, and what an operation must provide. It needs nothing of the planner's."""
