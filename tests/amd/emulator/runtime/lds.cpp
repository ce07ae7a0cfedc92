// Waves run one after another here, and on a card in any order. So a right answer proves nothing
// about barriers, and each byte remembers who last wrote it and who has read it since.
#include "lds.h"

#include <deque>

#include "workgroup.h"

namespace {

constexpr u32 MAX_LDS_BYTES = 320 << 10;

struct Access {
  u64 time : 48;
  u64 wave : 8;
  u64 lane : 8;

  static Access now() { return {group.clock, group.wave, group.lane}; }

  // Another wave's access needs a barrier. Within a wave it is enough that the lanes have met.
  bool is_ordered() const {
    if (time < group.barrier_at) return true;
    return wave == group.wave && (time < group.clock || lane == group.lane);
  }
};

struct History {
  Access write;
  // Since the last barrier. Waves run in order, so if several have read, these two differ in wave.
  Access first_read, last_read;
  u64 copy_started_at : 63;  // 0 once the copy has been waited for.
  u64 was_atomic : 1;

  bool is_in_flight() const { return copy_started_at >= group.started_at; }
};

struct Copy {
  u32 address, size, marks_before;
};

// A lane's copies in flight, oldest first.
struct Copies {
  std::deque<Copy> queue;
  u32 marks;
};

u8 memory[MAX_LDS_BYTES];
History history[MAX_LDS_BYTES];
Copies copies[MAX_THREADS];

void check_bounds(u32 address, u32 size) {
  if (u64(address) + size > launch->lds_bytes)
    fault("%u bytes at %u are outside the kernel's %u of LDS", size, address, launch->lds_bytes);
}

void check_order(Access earlier, u32 address, const char* now, const char* before) {
  if (!earlier.is_ordered())
    fault("lane %u %s LDS byte %u, which lane %u of wave %u %s, with no barrier between",
          group.lane, now, address, u32(earlier.lane), u32(earlier.wave), before);
}

void note_write(u32 address, bool is_atomic) {
  History& byte = history[address];
  if (byte.is_in_flight()) fault("LDS byte %u is written while a copy to it is in flight", address);
  if (!(is_atomic && byte.was_atomic)) check_order(byte.write, address, "writes", "wrote");
  check_order(byte.first_read, address, "writes", "read");
  check_order(byte.last_read, address, "writes", "read");
  byte.write = Access::now(), byte.was_atomic = is_atomic;
}

template <class IsDue> void land_copies(const Call& call, IsDue is_due) {
  auto& queue = copies[group.thread].queue;
  for (; !queue.empty() && is_due(queue.front()); queue.pop_front()) {
    for (History& byte : std::span(history + queue.front().address, queue.front().size))
      byte.write = Access::now(), byte.copy_started_at = 0;
  }
  meet(call, [](Wave) {});  // The counters belong to the wave, so it waits for every lane's copies.
}

}  // namespace

void lds::begin_workgroup() {
  memset(memory, 0xFF, launch->lds_bytes);  // NaN in most formats: a card leaves anything there.
  for (Copies& lane : std::span(copies, launch->waves * launch->lanes)) lane.queue.clear();
}

void lds::read(u32 address, Value into) {
  check_bounds(address, into.size);
  for (u32 at = address; at < address + into.size; at++) {
    History& byte = history[at];
    if (byte.is_in_flight()) fault("LDS byte %u is read before the copy to it is waited for", at);
    check_order(byte.write, at, "reads", "wrote");
    if (byte.first_read.time < group.barrier_at) byte.first_read = Access::now();
    byte.last_read = Access::now();
  }
  memcpy(into.bytes, memory + address, into.size);
}

void lds::write(u32 address, Value from) {
  check_bounds(address, from.size);
  for (u32 at = address; at < address + from.size; at++) {
    History& byte = history[at];
    // Lanes that hold copies of one element all store it, and their order does not matter.
    bool is_repeat = byte.write.time >= group.started_at && memory[at] == from.bytes[at - address];
    if (is_repeat) byte.write = Access::now(), byte.was_atomic = false;
    else note_write(at, false);
  }
  memcpy(memory + address, from.bytes, from.size);
}

u32 lds::atomic_add(u32 address, u32 addend) {
  check_bounds(address, 4);
  for (u32 at = address; at < address + 4; at++) note_write(at, true);
  Value word{memory + address, 4};
  u32 before = word.as<u32>();
  word.set(0, before + addend);
  return before;
}

void lds::write_async(u32 address, Value from) {
  write(address, from);
  for (History& byte : std::span(history + address, from.size)) byte.copy_started_at = group.clock;
  Copies& own = copies[group.thread];
  own.queue.push_back({address, from.size, own.marks});
}

// Closes a group of copies. A wait then names how many groups may stay in flight.
INSTRUCTION(asyncmark) { copies[group.thread].marks++; }

INSTRUCTION(wait_asyncmark) {
  auto [groups_left] = call.operands<u16>();
  u32 marks = copies[group.thread].marks;
  land_copies(call, [&](Copy copy) { return marks - copy.marks_before > groups_left; });
}

INSTRUCTION(s_wait_asynccnt) {
  auto [copies_left] = call.operands<u16>();
  land_copies(call, [&](Copy) { return copies[group.thread].queue.size() > copies_left; });
}

// Triton 3.6 waits for its LDS accesses before a barrier. Here those complete at once.
INSTRUCTION(s_waitcnt) {
  constexpr u32 LGKMCNT_ZERO = 0xC07F;
  auto [counters] = call.operands<u32>();
  enter(call);
  if (counters != LGKMCNT_ZERO) fault("unknown form: s_waitcnt %#x", counters);
}
