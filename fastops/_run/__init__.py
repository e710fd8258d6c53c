"""The front end: traces a function, makes a plan of the trace, and keeps that while its guards hold."""
