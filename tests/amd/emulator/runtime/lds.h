// The local data share: a workgroup's shared memory. Every access is checked for a race.
#pragma once

#include "call.h"

namespace lds {

void begin_workgroup();
void read(u32 address, Value into);
void write(u32 address, Value from);

// Returns the word as it was. Atomic additions need no barrier between them.
u32 atomic_add(u32 address, u32 addend);

// Starts a copy, whose bytes nobody may read until the wave has waited for it.
void write_async(u32 address, Value from);

}  // namespace lds
