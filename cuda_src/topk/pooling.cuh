// With `block_size`, a row's elements are blocks of columns, and a block's key is its best.
#pragma once

#include "common/keys.cuh"
#include "common/warp.cuh"

// The best key among `count` elements.
DEVICE u32 best_key_among(const Bits* data, u32 count, Codec codec) {
  const u32 lead = lesser(u32(-reinterpret_cast<u64>(data) % sizeof(Vec) / sizeof(Bits)), count);
  const u32 vectors = (count - lead) / kPerVector;
  u32 best = kAbsent;
#pragma unroll 4
  for (u32 i = 0; i < vectors; ++i) {
    const Vec raw = ptx::load_vector(reinterpret_cast<const Vec*>(data + lead) + i);
    best = lesser(best, best_key(codec.keys(raw)));
  }
#pragma unroll 4
  for (u32 i = 0; i < count - vectors * kPerVector; ++i) {
    best = lesser(best, codec.key_at(data + (i < lead ? i : i + vectors * kPerVector)));
  }
  return best;
}

// The canonical scores of a vector of blocks, of which the last may be short. Any beyond it are
// kAbsent.
COLD Vec canonical_blocks(const Bits* data, u32 columns, u32 shift, u32 vector, Codec codec) {
  const u32 first = vector * kPerVector, each = (1u << shift) / kPerVector;
  // Blocks that consist of whole vectors are read side by side, so that their loads overlap.
  const bool abreast = each > 0 && reinterpret_cast<u64>(data) % sizeof(Vec) == 0 &&
                       first + kPerVector <= columns >> shift;
  u32 keys[kPerVector];
  for_each(keys, [](u32& key) { key = kAbsent; });
#pragma unroll 1
  for (u32 step = 0; abreast && step < each; ++step) {
    const Vec* from = reinterpret_cast<const Vec*>(data) + (first * each + step);
#pragma unroll
    for (u32 i = 0; i < kPerVector; ++i) {
      keys[i] = lesser(keys[i], best_key(codec.keys(ptx::load_vector(from + i * each))));
    }
  }
  Vec made = {};
#pragma unroll
  for (u32 i = 0; i < kPerVector; ++i) {
    if (const u32 from = (first + i) << shift; !abreast && from < columns) {
      keys[i] = best_key_among(data + from, lesser(1u << shift, columns - from), codec);
    }
    made.word[i / kPerWord] |= Codec::canonical_bits(keys[i]) << i % kPerWord * kKeyBits;
  }
  return made;
}

// Calls f(i, key) for each of `count` aligned blocks, of `each` vectors of `data`. All threads read
// side by side, each lane two neighbouring vectors where a block has that many.
template <class F>
DEVICE void pool_blocks(const Vec* data, u32 each, u32 count, Codec codec, F f) {
  constexpr u32 kAtOnce = 4;
  const u32 per_lane = lesser(each, 2u), lanes = divide_up(each, 2), total = count * lanes;
#pragma unroll 1
  for (u32 first = ptx::thread(); first - lane() < total; first += kAtOnce * ptx::threads()) {
    Vec raw[kAtOnce][2];
    u32 keys[kAtOnce];
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) {
      const Vec* from = data + per_lane * lesser(first + i * ptx::threads(), total - 1);
      raw[i][0] = ptx::load_vector(from), raw[i][1] = ptx::load_vector(from + per_lane - 1);
    }
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) {
      keys[i] = lesser(best_key(codec.keys(raw[i][0])), best_key(codec.keys(raw[i][1])));
    }
#pragma unroll 1
    for (u32 bit = 1; bit < lanes; bit *= 2) {
      for_each(keys, [&](u32& key) { key = lesser(key, ptx::from_lane(key, lane() ^ bit)); });
    }
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) {
      const u32 at = first + i * ptx::threads();
      if (at < total && !(at & (lanes - 1))) f(at >> ptx::highest_bit(lanes), keys[i]);
    }
  }
}
