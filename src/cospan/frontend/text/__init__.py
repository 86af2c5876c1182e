"""The text format: reading and writing a graph in A-normal form."""
