"""From a module of LLVM's text to one blob of machine code."""
