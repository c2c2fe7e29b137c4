// Lists the winners of a radix select in column order. See radix_select.cuh for what a `Held` is.
#pragma once

#include "common/block.cuh"

constexpr u32 kTieBits = 0x55555555, kAheadBits = 0xaaaaaaaa;

// Two bits for each key, in column order: 2 if it is below `key`, 1 if equal, 0 if above.
// Clamping to key +- 1 leaves just that difference, for two 16-bit keys at a time.
template <u32 kCount>
DEVICE u32 compare(const Vec (&vectors)[kCount], u32 key) {
  static_assert(kCount * kPerVector <= 16);
  const u32 low = (greater(key, 1u) - 1) * kEach, high = (key + 1) * kEach;
  u32 codes = 0;
#pragma unroll
  for (u32 v = 0; v < kCount; ++v) {
    u32 code = high * (kPerWord == 2 ? 0x1111 : 0x55);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      code -= min_keys(max_keys(vectors[v].word[i], low), high) << (2 * kPerWord * i);
    }
    if constexpr (kPerWord == 2) code = (code | code >> 14) & 0xffff;
    codes += code << (2 * kPerVector * v);
  }
  return codes;
}

// Lists the handles of this block's winners in `winners`, ascending, and returns their number.
template <class Held>
DEVICE u32 compact(const Held& held, const Cut& cut, u16* winners, Block& block) {
  constexpr u32 kTieShift = 14, kAheadMask = (1 << kTieShift) - 1;  // two counts in one sum
  u32 mine = 0;
  held.each_group([&](const auto& vectors, u32) {
    const u32 codes = compare(vectors, cut.key);
    mine += ptx::popcount(codes & kAheadBits) + (ptx::popcount(codes & kTieBits) << kTieShift);
  });
  const Sums sums = block.sum_threads(mine);

  const u32 earlier_ties = lesser(sums.before >> kTieShift, cut.ties);
  u32 ties_left = cut.ties - earlier_ties;
  u16* next = winners + (sums.before & kAheadMask) + earlier_ties;
  held.each_group([&](const auto& vectors, u32 handle) {
    const u32 codes = compare(vectors, cut.key);
    u32 marks = ties_left ? codes : codes & kAheadBits;
    u32 ties = ptx::popcount(marks & kTieBits);
#pragma unroll 1
    for (; ties > ties_left; --ties) marks ^= 1u << ptx::highest_bit(marks & kTieBits);
    ties_left -= ties;
    next += ptx::popcount(marks);
#pragma unroll 1
    for (u16* slot = next; marks;) {
      const u32 bit = ptx::highest_bit(marks);
      marks ^= 1u << bit;
      *--slot = handle + bit / 2;
    }
  });
  ptx::sync_block();
  return (sums.total & kAheadMask) + lesser(sums.total >> kTieShift, cut.ties);
}
