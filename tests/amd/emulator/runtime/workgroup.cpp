// Runs a launch on one host thread: workgroups in turn, with a fiber for each lane.
//
// A lane runs until it needs its neighbours, and then yields to the next. A wave runs until a
// barrier, and then yields to the next wave.
#include "workgroup.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>

#include "lds.h"

Launch* launch;
Workgroup group;

namespace {

constexpr size_t STACK_BYTES = 2 << 20, GUARD_BYTES = 64 << 10;

// swapcontext makes a system call, so a context only starts a fiber, and _longjmp resumes it.
struct Fiber {
  jmp_buf resume;
  bool started;
  u8* stack;
};

Fiber fibers[MAX_THREADS];
const Call* waiting_at[MAX_THREADS];
u32 ended_waves;  // A bit for each.
jmp_buf host;
enum { FINISHED = 1, FAULTED };

void run_lane();

[[noreturn]] void start(Fiber& fiber) {
  if (!fiber.stack) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (stack == MAP_FAILED) fault("cannot allocate memory for a lane's stack");
    mprotect(stack, GUARD_BYTES, PROT_NONE);
    fiber.stack = (u8*)stack;
  }
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  // Stacks that all began at one alignment would compete for the same sets of the host's cache.
  context.uc_stack.ss_size = STACK_BYTES - group.thread * 576;
  makecontext(&context, run_lane, 0);
  fiber.started = true;
  setcontext(&context);
  __builtin_unreachable();
}

[[noreturn]] void resume(u32 wave, u32 lane) {
  group.wave = wave, group.lane = lane, group.thread = wave * launch->lanes + lane;
  Fiber& fiber = fibers[group.thread];
  if (fiber.started) _longjmp(fiber.resume, 1);
  start(fiber);
}

void begin_workgroup() {
  ended_waves = 0;
  group.started_at = group.barrier_at = ++group.clock;
  lds::begin_workgroup();
}

bool advance_workgroup() {
  for (u32 axis = 0; axis < 3; axis++) {
    if (++group.id[axis] < launch->grid[axis]) return true;
    group.id[axis] = 0;
  }
  return false;
}

// Chooses who runs after a wave has stopped. As on a card, a barrier does not wait for ended waves.
void pass_to_next_wave(Wave) {
  if (ended_waves == (1ull << launch->waves) - 1) {
    if (!advance_workgroup()) _longjmp(host, FINISHED);
    begin_workgroup();
    group.wave = 0;
    return;
  }
  do {
    group.wave = (group.wave + 1) % launch->waves;
    if (group.wave == 0) group.barrier_at = ++group.clock;
  } while (ended_waves >> group.wave & 1);
}

void run_lane() {
  static const Call end{};
  while (true) {
    launch->kernel(launch->arguments);
    meet(end, [](Wave wave) {
      ended_waves |= 1u << group.wave;
      pass_to_next_wave(wave);
    });
  }
}

}  // namespace

void meet(const Call& call, void (*execute)(Wave)) {
  Wave wave(waiting_at + group.thread - group.lane, launch->lanes);
  waiting_at[group.thread] = &call;
  if (wave[0]->line != call.line) {
    enter(call.line ? call : *wave[0]);
    fault("only some lanes of a wave reach an instruction that needs them all");
  }
  if (_setjmp(fibers[group.thread].resume)) return;
  if (group.lane + 1 < launch->lanes) resume(group.wave, group.lane + 1);
  enter(call);
  execute(wave);
  group.clock++;
  resume(group.wave, 0);
}

void fault(const char* format, ...) {
  char* text = launch->fault;
  text += sprintf(text, "program %u, wave %u: ", group.id[0], group.wave);
  va_list values;
  va_start(values, format);
  vsnprintf(text, launch->fault + sizeof launch->fault - text, format, values);
  va_end(values);
  _longjmp(host, FAULTED);
}

// Returns false after a fault.
extern "C" [[gnu::visibility("default")]] bool run(Launch* next) {
  launch = next;
  group = {.clock = group.clock};
  for (Fiber& fiber : fibers) fiber.started = false;
  switch (_setjmp(host)) {
    case FINISHED: return true;
    case FAULTED: return false;
  }
  begin_workgroup();
  resume(0, 0);
}

INSTRUCTION(s_barrier) { meet(call, pass_to_next_wave); }
INSTRUCTION(wave_barrier) {
  meet(call, [](Wave) {});
}

// These only steer the order in which instructions issue, and so change no result.
INSTRUCTION(s_setprio) {}
INSTRUCTION(sched_barrier) {}

INSTRUCTION(workitem_id_x) { call.give(group.thread); }
INSTRUCTION(wave_id) { call.give(group.wave); }
INSTRUCTION(workgroup_id_x) { call.give(group.id[0]); }
INSTRUCTION(workgroup_id_y) { call.give(group.id[1]); }
INSTRUCTION(workgroup_id_z) { call.give(group.id[2]); }
