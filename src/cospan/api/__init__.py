"""The Diagram that users hold, and the public face of each layer under it."""
