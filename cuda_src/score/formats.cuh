// The number formats of queries and keys: elements, and for MX a power of two for every 32 of them.
#pragma once

#include "arch/sm90.cuh"

constexpr Dtype kOperand = Dtype::OPERAND;
constexpr bool kBlockScaled = BLOCK_SCALED;
constexpr u32 kScaleBlock = 32;  // elements
constexpr u32 kUnitScale = 127;  // the UE8M0 byte for 1

constexpr u32 kOperandBits = kOperand == Dtype::float4_e2m1fn   ? 4
                             : kOperand == Dtype::float8_e4m3fn ? 8
                             : kOperand == Dtype::float32       ? 32
                                                                : 16;
// An array's item is one element, or a byte with two.
constexpr u32 kOperandBytes = divide_up(kOperandBits, 8), kPerItem = divide_up(8, kOperandBits);
constexpr u32 kExponentBits = kOperand == Dtype::float4_e2m1fn ? 2 : 4;  // of those two small types

// A UE8M0 byte as bfloat16. 0 is a denormal there, and 255 is NaN.
DEVICE u32 scale_bits(u32 byte) { return byte << 7 | (u8(byte + 1) < 2 ? 0x40 : 0); }

// Element `part` of the item at an address, before any scale.
DEVICE float operand_at(const u8* address, u32 part = 0) {
  if constexpr (kOperand == Dtype::float32) {
    return ptx::load(reinterpret_cast<const float*>(address));
  } else if constexpr (kOperandBits == 16) {
    return ptx::widen<kOperand>(ptx::load(reinterpret_cast<const u16*>(address)));
  } else {
    constexpr u32 kBits = lesser(kOperandBits, 8u);  // NVRTC checks the shifts for the others too
    constexpr u32 kSign = 1 << (kBits - 1), kMantissaBits = kBits - 1 - kExponentBits;
    constexpr u32 kBias = (1 << (kExponentBits - 1)) - 1;
    const u32 bits = ptx::load(address) >> part * kBits, magnitude = bits & (kSign - 1);
    const u32 normal = (magnitude << (23 - kMantissaBits)) + ((127 - kBias) << 23);
    const float value = magnitude == 0x7f ? ptx::as_float(0x7fffffff)
                        : magnitude >> kMantissaBits
                            ? ptx::as_float(normal)
                            : float(magnitude) / (1 << (kBias - 1 + kMantissaBits));
    return bits & kSign ? -value : value;
  }
}

// A vector of 4- or 8-bit elements as bfloat16, exactly, in an order of its own.
template <u32 kWords>
DEVICE void widen_vector(const Vec& raw, u32 scale_byte, u32 (&words)[kWords]) {
  // Put in the low bits of bfloat16's exponent, an element is short by the difference in bias.
  constexpr u32 kRebias = (255 - (1 << (kExponentBits - 1))) << 7, kShift = 8 - kExponentBits;
  constexpr u32 kMagnitude = ((1 << (kOperandBits - 1)) - 1) << (16 - kOperandBits) >> kShift;
  const u32 scale = scale_bits(scale_byte) * 0x10001;
#pragma unroll
  for (u32 i = 0; i < kWords; ++i) {
    const u32 tops = raw.word[i % 4] << i / 4 * kOperandBits;
    const u32 placed = (tops & 0x80008000) | (tops >> kShift & kMagnitude * 0x10001);
    words[i] = ptx::multiply_halves(placed, kRebias * 0x10001);
    if (kBlockScaled) words[i] = ptx::multiply_halves(words[i], scale);
  }
  if constexpr (kOperand == Dtype::float8_e4m3fn) {  // one NaN anywhere does for a dot product
    u32 carries = 0;
    for_each(raw.word, [&](u32 word) { carries |= (word & 0x7f7f7f7f) + 0x01010101; });
    if (carries & 0x80808080) words[0] = ~0u;
  }
}
