"""Graph to graph and program to program: simplifying, derivatives, batching and rewriting."""
