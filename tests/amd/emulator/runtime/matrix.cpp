// The matrix instructions: D = A × B + C, with every matrix spread over the lanes of a wave.
//
// The layouts are those of AMD's ISA manuals (section 7.1.4 for CDNA3 and CDNA4) and its matrix
// instruction calculator. Those of 8-bit and 4-bit operands with K over 32, and of gfx1250, are
// from AMD's own emulator, rocjitsu.
//
// A card rounds partial sums in ways that the manuals do not give. Here a sum is rounded once.
#include <algorithm>

#include "formats.h"

namespace {

constexpr u32 SCALE_BLOCK = 32;

// An instruction that gives SIZE × SIZE results, each a sum of DEPTH products.
template <u32 SIZE, u32 DEPTH> struct Product {
  // A[i][k] is at [k][i], and B[k][j] at [k][j]: the two have the same layout in registers.
  using Operand = double[DEPTH][SIZE];
  Operand a, b;

  // Lane l holds row l % SIZE. The lanes of a row take turns along K, up to 16 bytes at a time.
  static void load(Operand& matrix, Wave wave, u32 operand, Format format) {
    u32 turns = wave.size() / SIZE, count = DEPTH / turns;
    u32 run = std::min(count, 128 / bits_of(format));
    for (u32 lane = 0; lane < wave.size(); lane++) {
      Value registers = wave[lane]->operand(operand);
      if (registers.size * 8 < count * bits_of(format)) fault("unknown form: a short operand");
      for (u32 first = 0; first < count; first += run) {
        u32 k = first * turns + lane / SIZE * run;
        for (u32 i = 0; i < run; i++)
          matrix[k + i][lane % SIZE] = decode(format, registers, first + i);
      }
    }
  }

  // `code(row, block)` is the E8M0 scale of 32 neighbours along K.
  template <class Code> static void scale(Operand& matrix, Code code) {
    for (u32 block = 0; block < DEPTH / SCALE_BLOCK; block++) {
      for (u32 row = 0; row < SIZE; row++) {
        double factor = decode_e8m0(code(row, block));
        for (u32 k = 0; k < SCALE_BLOCK; k++) matrix[block * SCALE_BLOCK + k][row] *= factor;
      }
    }
  }

  // Lane l holds column l % SIZE of C and D. The lanes of a column take turns, `run` rows at a
  // time.
  void accumulate(Wave wave, u32 addend, u32 run) const {
    double sums[SIZE][SIZE] = {};
    for (u32 i = 0; i < SIZE; i++)
      for (u32 k = 0; k < DEPTH; k++)
        for (u32 j = 0; j < SIZE; j++) sums[i][j] += a[k][i] * b[k][j];
    u32 turns = wave.size() / SIZE;
    for (u32 lane = 0; lane < wave.size(); lane++) {
      Value c = wave[lane]->operand(addend), d = wave[lane]->result();
      for (u32 i = 0; i < SIZE / turns; i++) {
        u32 row = (i / run * turns + lane / SIZE) * run + i % run;
        d.set(i, float(sums[row][lane % SIZE] + c.at<float>(i)));
      }
    }
  }
};

constexpr u32 MFMA_RUN = 4, WMMA_RUN = 8;

// The format field of the f8f6f4 instructions.
Format selected_format(u32 selector) {
  if (selector == 0) return Format::E4M3FN;
  if (selector == 4) return Format::E2M1;
  fault("unknown form: matrix format %u", selector);
}

template <u32 SIZE, u32 DEPTH> void mfma(Wave wave, Format format) {
  auto [a, b, c, cbsz, abid, blgp] = wave[0]->operands<Value, Value, Value, u32, u32, u32>();
  if (cbsz || abid || blgp) fault("unknown form: an MFMA that broadcasts between lanes");
  Product<SIZE, DEPTH> product;
  product.load(product.a, wave, 0, format);
  product.load(product.b, wave, 1, format);
  product.accumulate(wave, 2, MFMA_RUN);
}

// A row's scale for block n is in the row's n-th lane, in the byte that the instruction names.
template <u32 SIZE, u32 DEPTH> void scaled_mfma(Wave wave) {
  auto [a, b, c, a_format, b_format, a_byte, a_scale, b_byte, b_scale] =
      wave[0]->operands<Value, Value, Value, u32, u32, u32, u32, u32, u32>();
  auto codes = [&](u32 operand, u32 byte) {
    return
        [=](u32 row, u32 block) { return wave[block * SIZE + row]->operand(operand).bytes[byte]; };
  };
  Product<SIZE, DEPTH> product;
  product.load(product.a, wave, 0, selected_format(a_format));
  product.load(product.b, wave, 1, selected_format(b_format));
  product.scale(product.a, codes(6, a_byte));
  product.scale(product.b, codes(8, b_byte));
  product.accumulate(wave, 2, MFMA_RUN);
}

template <u32 DEPTH> void wmma(Wave wave, Format format) {
  auto [a, b, c_modifier, c, reuse_a, reuse_b] =
      wave[0]->operands<Value, Value, u16, Value, bool, bool>();
  if (c_modifier) fault("unknown form: a WMMA that negates C");
  Product<16, DEPTH> product;
  product.load(product.a, wave, 0, format);
  product.load(product.b, wave, 1, format);
  product.accumulate(wave, 3, WMMA_RUN);
}

// A row's four scales are the bytes of one lane. The instruction names which half of the wave.
void scaled_wmma(Wave wave) {
  auto [a_format, a, b_format, b, c_modifier, c, a_half, a_scale_format, a_scale, b_half,
        b_scale_format, b_scale, reuse_a, reuse_b] =
      wave[0]
          ->operands<u32, Value, u32, Value, u16, Value, u32, u32, u32, u32, u32, u32, bool,
                     bool>();
  if (c_modifier || a_scale_format || b_scale_format || a_half > 1 || b_half > 1)
    fault("unknown form: a WMMA that negates C, or whose scales are not E8M0");
  auto codes = [&](u32 operand, u32 half) {
    return [=](u32 row, u32 block) { return wave[half * 16 + row]->operand(operand).bytes[block]; };
  };
  Product<16, 128> product;
  product.load(product.a, wave, 1, selected_format(a_format));
  product.load(product.b, wave, 3, selected_format(b_format));
  product.scale(product.a, codes(8, a_half));
  product.scale(product.b, codes(11, b_half));
  product.accumulate(wave, 5, WMMA_RUN);
}

}  // namespace

#define MFMA(NAME, SIZE, DEPTH, FORMAT)                             \
  INSTRUCTION(mfma_f32_##NAME) {                                    \
    meet(call, [](Wave wave) { mfma<SIZE, DEPTH>(wave, FORMAT); }); \
  }
#define WMMA(NAME, DEPTH, FORMAT)                             \
  INSTRUCTION(wmma_f32_##NAME) {                              \
    meet(call, [](Wave wave) { wmma<DEPTH>(wave, FORMAT); }); \
  }

// From gfx942 on.
MFMA(16x16x4f32, 16, 4, Format::F32)
MFMA(32x32x2f32, 32, 2, Format::F32)
MFMA(16x16x16f16, 16, 16, Format::F16)
MFMA(32x32x8f16, 32, 8, Format::F16)
MFMA(16x16x16bf16_1k, 16, 16, Format::BF16)
MFMA(32x32x8bf16_1k, 32, 8, Format::BF16)
MFMA(16x16x32_fp8_fp8, 16, 32, native_fp8())
MFMA(32x32x16_fp8_fp8, 32, 16, native_fp8())

// gfx950.
MFMA(16x16x32_f16, 16, 32, Format::F16)
MFMA(32x32x16_f16, 32, 16, Format::F16)
MFMA(16x16x32_bf16, 16, 32, Format::BF16)
MFMA(32x32x16_bf16, 32, 16, Format::BF16)
INSTRUCTION(mfma_scale_f32_16x16x128_f8f6f4) { meet(call, scaled_mfma<16, 128>); }
INSTRUCTION(mfma_scale_f32_32x32x64_f8f6f4) { meet(call, scaled_mfma<32, 64>); }

// gfx1250.
WMMA(16x16x4_f32, 4, Format::F32)
WMMA(16x16x32_f16, 32, Format::F16)
WMMA(16x16x32_bf16, 32, Format::BF16)
WMMA(16x16x64_fp8_fp8, 64, Format::E4M3FN)
WMMA(16x16x128_fp8_fp8, 128, Format::E4M3FN)
INSTRUCTION(wmma_scale_f32_16x16x128_f8f6f4) { meet(call, scaled_wmma); }
