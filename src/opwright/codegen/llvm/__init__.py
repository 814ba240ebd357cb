"""The loop IR printed as LLVM IR."""
