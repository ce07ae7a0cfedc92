// Instructions that move values between the lanes of a wave, as AMD's ISA manuals define them.
// A row is 16 lanes, and a bank is 4 lanes of a row.
#include <optional>

#include "workgroup.h"

namespace {

// Each lane takes operand `index` from the lane that `source` names.
template <class Source> void gather(Wave wave, u32 index, Source source) {
  for (u32 lane = 0; lane < wave.size(); lane++)
    wave[lane]->result().assign(wave[source(lane) % wave.size()]->operand(index));
}

u32 quad_permute(u32 lane, u32 selectors) { return lane / 4 * 4 + (selectors >> lane % 4 * 2 & 3); }

// The lane that DPP_CTRL makes a lane read, if there is one.
std::optional<u32> dpp_source(u32 lane, u32 control) {
  u32 row = lane / 16 * 16, column = lane % 16, n = control % 16;
  auto only_if = [](bool exists, u32 source) {
    return exists ? std::optional(source) : std::nullopt;
  };
  bool is_cdna = launch->lanes == 64;
  if (control <= 0xFF) return quad_permute(lane, control);
  if (control >= 0x101 && control <= 0x10F) return only_if(column + n < 16, lane + n);  // row_shl
  if (control >= 0x111 && control <= 0x11F) return only_if(column >= n, lane - n);      // row_shr
  if (control >= 0x121 && control <= 0x12F) return row + (column - n) % 16;             // row_ror
  if (control == 0x140) return lane ^ 15;                                 // row_mirror
  if (control == 0x141) return lane ^ 7;                                  // row_half_mirror
  if (control == 0x142 && is_cdna) return only_if(lane >= 16, row - 1);   // row_bcast:15
  if (control == 0x143 && is_cdna) return only_if(lane >= 32, 31);        // row_bcast:31
  if (control >= 0x160 && control <= 0x16F && !is_cdna) return lane ^ n;  // row_xmask
  fault("unknown form: DPP control %#x", control);
}

// Lanes of the first operand that have bit DISTANCE trade with those of the second that do not.
template <u32 DISTANCE> void swap_halves(Wave wave) {
  for (u32 lane = 0; lane < wave.size(); lane++) {
    auto [first, second, fetch_inactive, bound] = wave[lane]->operands<u32, u32, bool, bool>();
    const Call& partner = *wave[lane ^ DISTANCE];
    if (lane & DISTANCE) first = partner.operand(1).as<u32>();
    else second = partner.operand(0).as<u32>();
    wave[lane]->give(u64(second) << 32 | first);
  }
}

}  // namespace

INSTRUCTION(update_dpp) {
  meet(call, [](Wave wave) {
    for (u32 lane = 0; lane < wave.size(); lane++) {
      auto [old, value, control, rows, banks, zero_if_missing] =
          wave[lane]->operands<Value, Value, u32, u32, u32, bool>();
      bool is_enabled = rows >> lane / 16 & banks >> lane % 16 / 4 & 1;
      std::optional<u32> source = dpp_source(lane, control);
      Value result = wave[lane]->result();
      if (is_enabled && source) result.assign(wave[*source]->operand(1));
      else if (is_enabled && zero_if_missing) result.clear();
      else result.assign(old);
    }
  });
}

INSTRUCTION(ds_bpermute) {
  meet(call, [](Wave wave) {
    gather(wave, 1, [&](u32 lane) { return wave[lane]->operand(0).as<u32>() / 4; });
  });
}

INSTRUCTION(ds_swizzle) {
  meet(call, [](Wave wave) {
    auto [value, pattern] = wave[0]->operands<u32, u32>();
    if (pattern >= 0xC000) fault("unknown form: swizzle %#x", pattern);
    gather(wave, 0, [&](u32 lane) {
      if (pattern & 0x8000) return quad_permute(lane, pattern);
      // Three masks of five bits, within each 32 lanes: and, or, xor.
      return lane / 32 * 32 + (((lane & pattern) | pattern >> 5) ^ pattern >> 10) % 32;
    });
  });
}

INSTRUCTION(permlane16_swap) { meet(call, swap_halves<16>); }
INSTRUCTION(permlane32_swap) { meet(call, swap_halves<32>); }

// Each lane reads the other row, at a column given by its own four bits of the selectors.
INSTRUCTION(permlanex16) {
  meet(call, [](Wave wave) {
    auto [old, value, low, high, fetch_inactive, bound] =
        wave[0]->operands<Value, Value, u32, u32, bool, bool>();
    u64 selectors = u64(high) << 32 | low;
    gather(wave, 1,
           [&](u32 lane) { return (lane ^ 16) / 16 * 16 + (selectors >> lane % 16 * 4) % 16; });
  });
}

INSTRUCTION(readfirstlane) {
  meet(call, [](Wave wave) { gather(wave, 0, [](u32) { return 0; }); });
}

// The lane's number is in a scalar register, so the first lane's counts for all.
INSTRUCTION(readlane) {
  meet(call,
       [](Wave wave) { gather(wave, 0, [&](u32) { return wave[0]->operand(1).as<u32>(); }); });
}

INSTRUCTION(ballot) {
  meet(call, [](Wave wave) {
    u64 votes = 0;
    for (u32 lane = 0; lane < wave.size(); lane++)
      votes |= u64(wave[lane]->operand(0).as<bool>()) << lane;
    for (const Call* lane : wave) lane->result().assign({(u8*)&votes, sizeof votes});
  });
}
