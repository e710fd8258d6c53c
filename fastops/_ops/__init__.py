"""The operations, one family a file. Each has its shape rule, its gradient and its lowering side by side."""
