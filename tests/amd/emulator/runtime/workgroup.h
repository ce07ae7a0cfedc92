// The launch that is running, and the lanes of its current workgroup.
#pragma once

#include <span>

#include "call.h"

constexpr u32 MAX_THREADS = 1024;

struct Extent {
  u64 start, stop;
};

// Mirrored in program.py.
struct Launch {
  void (*kernel)(const void* arguments);
  const void* arguments;
  const Extent* tensors;
  u32 tensor_count;
  u32 grid[3];
  u32 waves, lanes;
  u32 lds_bytes;
  u32 chip;  // 942, 950 or 1250.
  u32 fault_line;
  char fault[256];
};

struct Workgroup {
  u32 id[3];
  u32 thread, wave, lane;  // Which is running.
  // The clock ticks whenever a wave's lanes meet, and never goes back.
  u64 clock, started_at, barrier_at;
};

extern Launch* launch;
extern Workgroup group;

// Each lane's call of one instruction.
using Wave = std::span<const Call* const>;

// Waits until all lanes of the wave have come to this instruction, and executes it once for all.
void meet(const Call& call, void (*execute)(Wave));

// Names the line that a fault would be reported at, for instructions at which lanes do not meet.
inline void enter(const Call& call) { launch->fault_line = call.line; }
