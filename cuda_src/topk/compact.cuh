// Lists the winners of a radix select in column order. See radix_select.cuh for what a `Held` is.
#pragma once

#include "common/block.cuh"

// A key's code is two bits: 2 if it is below the cut's key, 1 if equal, 0 if above.
constexpr u32 kTieBits = 0x55555555, kAheadBits = 0xaaaaaaaa;
constexpr u32 kPerCodeWord = 16 / kPerVector;  // vectors

// Some consecutive vectors of a Held.
struct Run {
  u32 first, count;
};

// A vector's codes, in column order. Clamping to key +- 1 leaves just that difference, for two
// 16-bit keys at a time.
DEVICE u32 compare(const Vec& keys, u32 key) {
  const u32 low = (greater(key, 1u) - 1) * kEach, high = (key + 1) * kEach;
  u32 code = high * (kPerWord == 2 ? 0x1111 : 0x55);
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    code -= min_keys(max_keys(keys.word[i], low), high) << (2 * kPerWord * i);
  }
  return kPerWord == 2 ? (code | code >> 14) & 0xffff : code;
}

// Lists the handles of this block's winners in `winners`, ascending, and returns their number.
template <class Held>
DEVICE u32 compact(const Held& held, const Cut& cut, u16* winners, Block& block) {
  constexpr u32 kTieShift = 14, kAheadMask = (1 << kTieShift) - 1;  // two counts in one sum
  const Run run = held.run(cut.key);
  const auto read = [&](u32 at) { return held.code_word(run.first + at, run.count - at, cut.key); };
  u32 words[Held::kCodeWords];
#pragma unroll
  for (u32 i = 0; i < Held::kCodeWords; ++i) {
    words[i] = i * kPerCodeWord < run.count ? read(i * kPerCodeWord) : 0;
  }
  const auto each_word = [&](auto f) {
#pragma unroll
    for (u32 i = 0; i < Held::kCodeWords; ++i) f(words[i], i * kPerCodeWord);
    if constexpr (Held::kHasMoreCodes) {
#pragma unroll 1
      for (u32 at = Held::kCodeWords * kPerCodeWord; at < run.count; at += kPerCodeWord) {
        f(read(at), at);
      }
    }
  };

  u32 mine = 0;
  each_word([&](u32 codes, u32) {
    mine += ptx::popcount(codes & kAheadBits) + (ptx::popcount(codes & kTieBits) << kTieShift);
  });
  const Sums sums = block.sum_threads(mine);
  const u32 count = (sums.total & kAheadMask) + lesser(sums.total >> kTieShift, cut.ties);
  const bool dense = 10 * count > held.size() * kPerVector;

  const u32 earlier_ties = lesser(sums.before >> kTieShift, cut.ties);
  u32 ties_left = cut.ties - earlier_ties;
  u16* next = winners + (sums.before & kAheadMask) + earlier_ties;
  each_word([&](u32 codes, u32 at) {
    u32 marks = ties_left ? codes : codes & kAheadBits;
    if (!marks) return;
    u32 ties = ptx::popcount(marks & kTieBits);
#pragma unroll 1
    for (; ties > ties_left; --ties) marks ^= 1u << ptx::highest_bit(marks & kTieBits);
    ties_left -= ties;
    const u32 handle = (run.first + at) * kPerVector;
    if (dense) {
#pragma unroll
      for (u32 i = 0; i < 16; ++i) {
        if (marks & 3u << 2 * i) *next++ = handle + i;
      }
      return;
    }
    next += ptx::popcount(marks);
    u16* slot = next;
#pragma unroll 1
    do {
      const u32 bit = ptx::highest_bit(marks);
      marks ^= 1u << bit;
      *--slot = handle + bit / 2;
    } while (marks);
  });
  ptx::sync_block();
  return count;
}
