"""The graph as plain data, and what an operation must provide."""
