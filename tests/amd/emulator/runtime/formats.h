// The number formats that AMD's matrix and conversion instructions read.
#pragma once

#include <array>
#include <bit>
#include <cmath>

#include "workgroup.h"

enum class Format { F32, F16, BF16, E4M3FN, E4M3FNUZ, E2M1 };

constexpr u32 bits_of(Format format) {
  switch (format) {
    case Format::F32: return 32;
    case Format::F16:
    case Format::BF16: return 16;
    case Format::E4M3FN:
    case Format::E4M3FNUZ: return 8;
    case Format::E2M1: return 4;
  }
}

// What an instruction means by "fp8". The same opcode reads fnuz on gfx942, and OCP's fn later.
inline Format native_fp8() { return launch->chip == 942 ? Format::E4M3FNUZ : Format::E4M3FN; }

// The value of every code of a small float.
template <u32 EXPONENT_BITS, u32 MANTISSA_BITS, int BIAS, u32... NAN_CODES>
inline const auto VALUES = [] {
  constexpr u32 SIGN = 1 << (EXPONENT_BITS + MANTISSA_BITS), ONE = 1 << MANTISSA_BITS;
  std::array<float, 2 * SIGN> values;
  for (u32 code = 0; code < values.size(); code++) {
    int exponent = code % SIGN / ONE, mantissa = code % ONE;
    float significand = (exponent ? 1 : 0) + float(mantissa) / ONE;
    values[code] = std::ldexp(code & SIGN ? -significand : significand, (exponent ?: 1) - BIAS);
  }
  ((values[NAN_CODES] = NAN), ...);
  return values;
}();

// Element `index` of a lane's registers. The first element has the lowest bits.
inline float decode(Format format, Value registers, u32 index) {
  switch (format) {
    case Format::F32: return registers.at<float>(index);
    case Format::F16: return registers.at<_Float16>(index);
    case Format::BF16: return std::bit_cast<float>(u32(registers.at<u16>(index)) << 16);
    case Format::E4M3FN: return VALUES<4, 3, 7, 0x7F, 0xFF>[registers.bytes[index]];
    case Format::E4M3FNUZ: return VALUES<4, 3, 8, 0x80>[registers.bytes[index]];
    case Format::E2M1: return VALUES<2, 1, 1>[registers.bytes[index / 2] >> index % 2 * 4 & 15];
  }
}

inline double decode_e8m0(u8 code) {
  return code == 0xFF ? NAN : std::bit_cast<double>(u64(code + 1023 - 127) << 52);
}
