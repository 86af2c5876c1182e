"""Ways to write a graph: the tracer, the let-builder and the text form."""
