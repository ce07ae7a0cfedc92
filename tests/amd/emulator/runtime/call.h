// How a lowered kernel hands an instruction to the runtime.
#pragma once

#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// Ends the launch. Python raises the message, with the kernel's source line.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

// One lane's operand or result, of any type.
struct Value {
  u8* bytes;
  u32 size;

  template <class T> T at(u32 index) const {
    T element;
    memcpy(&element, bytes + index * sizeof(T), sizeof(T));
    return element;
  }

  template <class T> void set(u32 index, T element) const {
    memcpy(bytes + index * sizeof(T), &element, sizeof(T));
  }

  void assign(Value other) const { memcpy(bytes, other.bytes, size); }
  void clear() const { memset(bytes, 0, size); }

  template <class T> T as() const {
    if constexpr (std::is_same_v<T, Value>) {
      return *this;
    } else {
      if (size != sizeof(T))
        fault("unknown form: an operand has %u bytes, not %zu", size, sizeof(T));
      // LLVM defines only the lowest bit of a stored i1.
      if constexpr (std::is_same_v<T, bool>) return bytes[0] & 1;
      else return at<T>(0);
    }
  }
};

// The head of a frame on the lane's stack, as lowering.py lays it out. The values follow it.
struct Call {
  struct Slot {
    u32 offset, size;
  };

  const Slot* slots;  // The result, then the operands.
  u32 operand_count;
  u32 line;  // In the kernel's LLVM IR.

  Value result() const { return value(0); }
  Value operand(u32 index) const { return value(index + 1); }

  template <class T> void give(T scalar) const {
    if (result().size != sizeof(T)) fault("unknown form: the result has %u bytes", result().size);
    result().set(0, scalar);
  }

  // All the operands. A signature that a later LLVM has changed is refused.
  template <class... T> std::tuple<T...> operands() const {
    if (operand_count != sizeof...(T)) fault("unknown form: %u operands", operand_count);
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return std::tuple<T...>(operand(I).template as<T>()...);
    }(std::index_sequence_for<T...>{});
  }

 private:
  Value value(u32 slot) const { return {(u8*)this + slots[slot].offset, slots[slot].size}; }
};

// Defines llvm.amdgcn.NAME, with underscores for its dots and without its type suffixes.
#define INSTRUCTION(NAME) \
  extern "C" [[gnu::visibility("default")]] void amdgcn_##NAME([[maybe_unused]] const Call& call)
