// Instructions that compute within one lane.
#include "formats.h"

namespace {

// The transcendental unit takes subnormals for zero, and gives none. It is good to one unit in
// the last place, where these are correctly rounded.
float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }

void transcendental(const Call& call, double (*function)(double)) {
  enter(call);
  auto [x] = call.operands<float>();
  call.give(flushed(function(flushed(x))));
}

// Fills the result with elements of `packed`, from `first` on.
template <class Wide>
void widen(const Call& call, Format format, Value packed, u32 first, double scale = 1) {
  for (u32 i = 0; i < call.result().size / sizeof(Wide); i++)
    call.result().set(i, Wide(float(decode(format, packed, first + i) * scale)));
}

// Only the exponent of the scale counts.
double exponent_of(float scale) { return decode_e8m0(std::bit_cast<u32>(scale) >> 23); }

template <class Wide> void widen_scaled_fp8_pair(const Call& call) {
  enter(call);
  auto [packed, scale, is_high] = call.operands<Value, float, bool>();
  widen<Wide>(call, Format::E4M3FN, packed, 2 * is_high, exponent_of(scale));
}

// Other scales are shared between lanes, in ways that our kernels never ask for.
template <class Wide> void widen_eight_fp8(const Call& call) {
  enter(call);
  auto [packed, scale, selector] = call.operands<Value, u32, u32>();
  if (scale != 127 || selector) fault("unknown form: a conversion whose scale is not 1");
  widen<Wide>(call, Format::E4M3FN, packed, 0);
}

}  // namespace

INSTRUCTION(exp2) { transcendental(call, std::exp2); }
INSTRUCTION(sqrt) { transcendental(call, std::sqrt); }
INSTRUCTION(rsq) {
  transcendental(call, [](double x) { return 1 / std::sqrt(x); });
}

INSTRUCTION(cvt_pk_f32_fp8) {
  enter(call);
  auto [packed, is_high] = call.operands<Value, bool>();
  widen<float>(call, native_fp8(), packed, 2 * is_high);
}

INSTRUCTION(cvt_scalef32_pk_f32_fp8) { widen_scaled_fp8_pair<float>(call); }
INSTRUCTION(cvt_scalef32_pk_f16_fp8) { widen_scaled_fp8_pair<_Float16>(call); }
INSTRUCTION(cvt_scalef32_pk_bf16_fp8) { widen_scaled_fp8_pair<__bf16>(call); }
INSTRUCTION(cvt_scale_pk8_f32_fp8) { widen_eight_fp8<float>(call); }
INSTRUCTION(cvt_scale_pk8_f16_fp8) { widen_eight_fp8<_Float16>(call); }
INSTRUCTION(cvt_scale_pk8_bf16_fp8) { widen_eight_fp8<__bf16>(call); }

// Each byte of the selectors picks one of eight bytes, the sign of one of four halves, 0 or 0xFF.
INSTRUCTION(perm) {
  enter(call);
  auto [high, low, selectors] = call.operands<u32, u32, Value>();
  auto bytes = std::bit_cast<std::array<int8_t, 8>>(u64(high) << 32 | low);
  for (u32 i = 0; i < 4; i++) {
    u8 selector = selectors.bytes[i];
    if (selector < 8) call.result().bytes[i] = bytes[selector];
    else if (selector < 12) call.result().bytes[i] = bytes[(selector - 8) * 2 + 1] >> 7;
    else call.result().bytes[i] = selector == 12 ? 0 : 0xFF;
  }
}
