"""From a plan to LLVM IR."""
