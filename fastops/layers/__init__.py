"""Layer and its subclasses, one family a file."""
