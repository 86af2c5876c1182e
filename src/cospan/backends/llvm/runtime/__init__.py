"""What generated code stands on: the target, IR building, the JIT, its cache and the thread pool."""
