"""Type inference and checking of graphs, and their lowering to programs."""
