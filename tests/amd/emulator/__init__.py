"""Executes on the CPU the LLVM IR that Triton's AMD back end emits for a launch.

driver.py     stands in for ROCm's driver, so that CPU tensors pass for a card's
program.py    loads and launches one kernel
lowering.py   turns AMD's intrinsics, and every load and store, into calls of the runtime
toolchain.py  compiles the result, and the runtime, with the host's clang
runtime/      the lanes, the memory and its checks, and each AMD instruction, in C++

LLVM's AMD code generation is left out: instruction selection, registers and wait counts.
"""
