"""The emitters of LLVM IR. This package is imported only when something has to be compiled."""
