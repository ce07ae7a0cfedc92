// Loads, stores and atomics.
//
// A tensor's pointer carries the tensor's number above its 48 bits of address. So an access is
// held to the tensor that its pointer came from, even where it lands inside another.
#include "lds.h"
#include "workgroup.h"

namespace {

constexpr u32 ADDRESS_BITS = 48;
// Triton masks a buffer access by giving it this offset, which the hardware finds out of range.
constexpr u32 MASKED_OFFSET = 0x80000000;
// It masks gfx1250's copies likewise, by their address in LDS.
constexpr u32 MASKED_LDS_ADDRESS = 0x7FFFFFFF;

// The tag of the dispatch's hidden arguments, which begin with the size of the grid.
constexpr u64 HIDDEN_ARGUMENTS = 0xFFFF;

Value in_tensor(u64 pointer, u32 size) {
  u64 tag = pointer >> ADDRESS_BITS, address = pointer & ((1ull << ADDRESS_BITS) - 1);
  Extent tensor;
  if (tag == HIDDEN_ARGUMENTS) tensor = {u64(launch->grid), u64(launch->grid + 3)};
  else if (tag - 1 < launch->tensor_count) tensor = launch->tensors[tag - 1];
  else fault("address %#lx is outside every tensor", pointer);
  if (address < tensor.start || address + size > tensor.stop)
    fault("%u bytes at offset %ld are outside the %lu bytes of tensor #%lu", size,
          long(address - tensor.start), tensor.stop - tensor.start, tag - 1);
  return {(u8*)address, size};
}

// The compiler picks instructions by the alignment that it was promised.
u64 aligned(u64 pointer, u32 alignment) {
  if (pointer % alignment) fault("an address is not aligned to %u bytes, as promised", alignment);
  return pointer;
}

// A raw buffer: one with no stride, whose offsets are checked against a size in bytes.
struct Buffer {
  u64 base, size;
};

// Has no bytes if the access is masked.
Value in_buffer(Buffer buffer, u32 offset, u32 scalar_offset, u32 size) {
  if (offset == MASKED_OFFSET) return {};
  if (u64(offset) + size > buffer.size)
    fault("offset %d is outside a buffer's range: a card would skip the access", int(offset));
  return in_tensor(buffer.base + scalar_offset + offset, size);
}

void add_into(Value target, u32 addend, const Call& call) {
  call.give(target.at<u32>(0));
  target.set(0, target.at<u32>(0) + addend);
}

// Each lane reads a run of elements, and then each element moves to another lane.
template <class Element, u32 (*source_lane)(u32 lane, u32 index)> void load_transposed(Wave wave) {
  u32 size = wave[0]->result().size, count = size / sizeof(Element);
  u8 loaded[64][16];
  for (u32 lane = 0; lane < wave.size(); lane++)
    lds::read(aligned(wave[lane]->operand(0).as<u64>(), 8), {loaded[lane], size});
  for (u32 lane = 0; lane < wave.size(); lane++) {
    for (u32 index = 0; index < count; index++) {
      Value source{loaded[source_lane(lane, index)], size};
      wave[lane]->result().set(index, source.at<Element>(lane % count));
    }
  }
}

// Which lane's run gives a lane its element `index`. From AMD's own emulator, rocjitsu: the CDNA4
// manual (11.4) says only which matrix the instructions load.
u32 cdna4_halves(u32 lane, u32 index) { return lane / 16 * 16 + index * 4 + lane % 16 / 4; }
u32 cdna4_bytes(u32 lane, u32 index) { return lane / 16 * 16 + index * 2 + lane % 16 / 8; }
u32 gfx1250_halves(u32 lane, u32 index) { return lane / 8 * 8 + index; }
u32 gfx1250_bytes(u32 lane, u32 index) {
  return lane / 16 * 16 + index / 4 * 8 + lane % 16 / 8 * 4 + index % 4;
}

// A lane's place in gfx950's copies. The wave has one address in LDS, the second operand, and its
// lanes' data go there side by side.
u32 side_by_side(const Call& call, u32 size, u32 constant_offset) {
  meet(call, [](Wave wave) {
    for (const Call* lane : wave)
      if (lane->operand(1).as<u64>() != wave[0]->operand(1).as<u64>())
        fault("the lanes of a copy disagree on its address in LDS");
  });
  enter(call);
  if (constant_offset || (size != 4 && size != 16)) fault("unknown form: a copy of %u bytes", size);
  return call.operand(1).as<u64>() + group.lane * size;
}

// In gfx1250's copies each lane has an address of its own.
void copy_to_lds(const Call& call, u32 size) {
  auto [pointer, address, offset, policy] = call.operands<u64, u64, u32, u32>();
  enter(call);
  if (offset) fault("unknown form: a copy with an offset");
  if (address != MASKED_LDS_ADDRESS) lds::write_async(address, in_tensor(pointer, size));
  else lds::write_async(0, {(u8*)&call, 0});  // It still counts as a copy in flight.
}

}  // namespace

// LLVM's own load, store and atomicrmw, by address space.

INSTRUCTION(load_global) {
  auto [pointer, alignment] = call.operands<u64, u32>();
  enter(call);
  call.result().assign(in_tensor(aligned(pointer, alignment), call.result().size));
}

INSTRUCTION(store_global) {
  auto [value, pointer, alignment] = call.operands<Value, u64, u32>();
  enter(call);
  in_tensor(aligned(pointer, alignment), value.size).assign(value);
}

INSTRUCTION(atomic_add_global) {
  auto [pointer, addend] = call.operands<u64, u32>();
  enter(call);
  add_into(in_tensor(aligned(pointer, 4), 4), addend, call);
}

INSTRUCTION(load_lds) {
  auto [address, alignment] = call.operands<u64, u32>();
  enter(call);
  lds::read(aligned(address, alignment), call.result());
}

INSTRUCTION(store_lds) {
  auto [value, address, alignment] = call.operands<Value, u64, u32>();
  enter(call);
  lds::write(aligned(address, alignment), value);
}

INSTRUCTION(atomic_add_lds) {
  auto [address, addend] = call.operands<u64, u32>();
  enter(call);
  call.give(lds::atomic_add(aligned(address, 4), addend));
}

INSTRUCTION(implicitarg_ptr) { call.give(HIDDEN_ARGUMENTS << ADDRESS_BITS | u64(launch->grid)); }

// Buffers.

INSTRUCTION(make_buffer_rsrc) {
  auto [base, stride, size, flags] = call.operands<u64, u16, u64, u32>();
  enter(call);
  if (stride) fault("unknown form: a buffer with a stride");
  call.give(Buffer{base, size});
}

INSTRUCTION(raw_ptr_buffer_load) {
  auto [buffer, offset, scalar_offset, policy] = call.operands<Buffer, u32, u32, u32>();
  enter(call);
  Value source = in_buffer(buffer, offset, scalar_offset, call.result().size);
  source.bytes ? call.result().assign(source) : call.result().clear();
}

INSTRUCTION(raw_ptr_buffer_store) {
  auto [value, buffer, offset, scalar_offset, policy] =
      call.operands<Value, Buffer, u32, u32, u32>();
  enter(call);
  Value target = in_buffer(buffer, offset, scalar_offset, value.size);
  if (target.bytes) target.assign(value);
}

INSTRUCTION(raw_ptr_buffer_atomic_add) {
  auto [addend, buffer, offset, scalar_offset, policy] =
      call.operands<u32, Buffer, u32, u32, u32>();
  enter(call);
  Value target = in_buffer(buffer, offset, scalar_offset, 4);
  target.bytes ? add_into(target, addend, call) : call.result().clear();
}

// Copies from memory straight to LDS.

// A masked lane copies zeros.
INSTRUCTION(raw_ptr_buffer_load_async_lds) {
  auto [buffer, base, size, offset, scalar_offset, constant_offset, policy] =
      call.operands<Buffer, u64, u32, u32, u32, u32, u32>();
  u32 address = side_by_side(call, size, constant_offset);
  u8 zeros[16] = {};
  Value source = in_buffer(buffer, offset, scalar_offset, size);
  lds::write_async(address, source.bytes ? source : Value{zeros, size});
}

INSTRUCTION(global_load_async_lds) {
  auto [pointer, base, size, constant_offset, policy] = call.operands<u64, u64, u32, u32, u32>();
  u32 address = side_by_side(call, size, constant_offset);
  lds::write_async(address, in_tensor(pointer, size));
}

INSTRUCTION(global_load_async_to_lds_b32) { copy_to_lds(call, 4); }
INSTRUCTION(global_load_async_to_lds_b64) { copy_to_lds(call, 8); }
INSTRUCTION(global_load_async_to_lds_b128) { copy_to_lds(call, 16); }

// Transposing loads from LDS.

INSTRUCTION(ds_read_tr16_b64) { meet(call, load_transposed<u16, cdna4_halves>); }
INSTRUCTION(ds_read_tr8_b64) { meet(call, load_transposed<u8, cdna4_bytes>); }
INSTRUCTION(ds_load_tr16_b128) { meet(call, load_transposed<u16, gfx1250_halves>); }
INSTRUCTION(ds_load_tr8_b64) { meet(call, load_transposed<u8, gfx1250_bytes>); }
