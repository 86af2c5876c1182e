"""Fixed point as integer programs, and whether a precision is enough."""
