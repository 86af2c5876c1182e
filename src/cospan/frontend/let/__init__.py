"""The let-builder: a graph that is written one binding at a time."""
