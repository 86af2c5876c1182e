"""From the primitives of a program to stages: loop nests over buffers."""
