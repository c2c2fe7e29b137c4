// A short row, or a block's share of one, as keys in registers. It is a `Held`: see
// radix_select.cuh.
#pragma once

#include "topk/estimate.cuh"

// Each thread holds kVectors consecutive vectors. A handle is a place in the block's share.
class Registers {
 public:
  static constexpr bool kGuesses = Probe::kUseful;

  DEVICE Registers(const Params& p, const Row& row, Codec codec) : row_(row), codec_(codec) {
    const u32 from = row.first + ptx::thread() * kVectors;
    const Probe probe(row);
    busy_ = from < row.last;
    if constexpr (kVectors <= 2) {
      row.each_whole(from, 1,
                     [&](u32 i, const Vec* address) { keys_[i] = ptx::load_vector(address); });
      probe.share(codec);
      prepare_row(p, row, codec);
    } else {
      // Longer runs would not coalesce, so a warp transposes through shared memory. The swizzle
      // keeps both directions free of bank conflicts.
      Vec* stage = shared_at<Vec>(p.plan.candidates_at) + warp() * 32 * kVectors;
      const auto staged = [&](u32 place) { return stage + (place ^ place / 8 % kVectors); };
      row.each_whole(row.first + warp() * 32 * kVectors + lane(), 32,
                     [&](u32 i, const Vec* address) {
                       ptx::copy_vector_async(staged(32 * i + lane()), address);
                     });
      probe.share(codec);
      prepare_row(p, row, codec);
      ptx::await_copies();
      ptx::sync_warp();
#pragma unroll
      for (u32 i = 0; i < kVectors; ++i) keys_[i] = *staged(kVectors * lane() + i);
    }
    guess_ = probe.guess(row);
    for_each(keys_, [&](Vec& vector) { vector = codec.draft(vector); });
    row.complete(keys_, from, 1);
    for_each(keys_, [&](Vec& vector) { vector = each_word(vector, Codec::finish); });
  }

  template <class F>
  DEVICE void each_vector(F f) const {
    if (!busy_) return;
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) f(keys_[i].word);
  }

  template <class F>
  DEVICE void each_group(F f) const {
    constexpr u32 kGroup = lesser(kVectors, 16 / kPerVector);
    static_assert(kVectors % kGroup == 0);
#pragma unroll
    for (u32 first = 0; first < kVectors; first += kGroup) {
      Vec group[kGroup];
#pragma unroll
      for (u32 i = 0; i < kGroup; ++i) group[i] = keys_[first + i];
      f(group, (ptx::thread() * kVectors + first) * kPerVector);
    }
  }

  // Replaces each 32-bit key by f(key, handle).
  template <class F>
  DEVICE void rewrite(F f) {
#pragma unroll
    for (u32 i = 0; i < 4 * kVectors; ++i) {
      u32& key = keys_[i / 4].word[i % 4];
      key = f(key, ptx::thread() * 4 * kVectors + i);
    }
  }

  DEVICE u32 guess() const { return guess_; }

  DEVICE u32 column(u32 handle) const { return row_.origin + row_.first * kPerVector + handle; }

  // Registers cannot be indexed, and the row is still in cache.
  DEVICE u32 key(u32 handle) const {
    return codec_.keys(ptx::load(row_.data + column(handle))) & kAbsent;
  }

 private:
  const Row& row_;
  Codec codec_;
  Vec keys_[kVectors] = {};
  bool busy_;
  u32 guess_;
};
