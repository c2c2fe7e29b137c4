// Sums and searches of probability mass over a whole row, for draws that reach beyond its top k.
#pragma once

#include "cluster.cuh"
#include "mass.cuh"

// A row that one block reads again for each question, mostly from L2.
class WholeRow {
 public:
  DEVICE WholeRow(const Params& p, Block& block)
      : p_(p), data_(p.row<Bits>(kInput, Cluster::row())), block_(block) {}

  // Calls f(key) for this thread's share, in no order.
  template <class F>
  DEVICE void each_key(F f) const {
    const u32 lead =
        lesser(u32(-reinterpret_cast<u64>(data_) % sizeof(Vec) / sizeof(Bits)), p_.columns);
    const u32 vectors = (p_.columns - lead) / kPerVector, edges = p_.columns - vectors * kPerVector;
    const u32 thread = ptx::thread();
    if (thread < edges) f(key_at(thread < lead ? thread : thread + vectors * kPerVector));
#pragma unroll 1
    for (u32 first = thread; first < vectors; first += kAtOnce * ptx::threads()) {
      Vec raw[kAtOnce];
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        const u32 at = lesser(first + i * ptx::threads(), vectors - 1);
        raw[i] = ptx::load_vector(reinterpret_cast<const Vec*>(data_ + lead) + at);
      }
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        if (first + i * ptx::threads() >= vectors) break;
        for_each(raw[i].word, [&](u32 word) {
          const u32 keys = Codec(true).keys(word);
          f(keys & kAbsent);
          if (kPerWord == 2) f(keys >> 16);
        });
      }
    }
  }

  // The key whose tokens span `place` in the cumulative weight, as the Spot's index. Without a
  // scale, each token weighs 1.
  COLD Spot key_spanning(u64 place, const Scale* scale) const {
    const Scale weight = scale ? *scale : Scale();
    Spot found = {0, 0};
    u32(*sums)[kBins][kCopies] = shared_at<u32[kBins][kCopies]>(p_.counters_at);  // low, high
#pragma unroll 1
    for (u32 shift = kKeyBits - 8; shift < kKeyBits; shift -= 8) {
      u32* words = shared_at<u32>(p_.counters_at);
      for (u32 i = ptx::thread(); i < 2 * kBins * kCopies; i += ptx::threads()) words[i] = 0;
      ptx::sync_block();
      each_key([&](u32 key) {
        const u32 bin = (key ^ found.index) >> shift;
        if (bin >= kBins) return;
        const u64 amount = scale ? weight(key) : 1;
        const u32 low = ptx::shared_add(&sums[0][bin][lane() % kCopies], u32(amount));
        const u32 high = (amount + low) >> 32;
        if (high) ptx::shared_add(&sums[1][bin][lane() % kCopies], high);
      });
      ptx::sync_block();
      const Spot spot = running_sum(kBins, block_, [&](u32 bin) {
                          u64 sum = 0;
                          for (u32 i = 0; i < kCopies; ++i) {
                            const u32 copy = (bin / 2 + i) % kCopies;
                            sum += sums[0][bin][copy] + (u64(sums[1][bin][copy]) << 32);
                          }
                          return sum;
                        }).find(place - found.before);
      found = {found.index | spot.index << shift, found.before + spot.before};
    }
    return found;
  }

  // The column of the token with this key that has `earlier` such tokens before it. Each step
  // narrows the range to one warp's part of it.
  DEVICE u32 column_with(u32 key, u32 earlier) const {
    const u32 parts = greater(ptx::threads() / 32, 2u);
    u32* counts = shared_at<u32>(p_.counters_at);
    u32 from = 0;
#pragma unroll 1
    for (u32 length = p_.columns; length > 1;) {
      const u32 each = divide_up(length, parts);
      for (u32 part = warp(); part < parts; part += ptx::threads() / 32) {
        u32 count = 0;
#pragma unroll 8
        for (u32 i = part * each + lane(); i < lesser(part * each + each, length); i += 32) {
          count += key_at(from + i) == key;
        }
        count = ptx::warp_sum(count);
        if (lane() == 0) counts[part] = count;
      }
      ptx::sync_block();
      const Spot spot = running_sum(parts, block_, [&](u32 i) { return counts[i]; }).find(earlier);
      from += spot.index * each;
      earlier -= spot.before;
      length = lesser(each, length - spot.index * each);
    }
    return from;
  }

 private:
  static constexpr u32 kAtOnce = 4;   // vectors in flight
  static constexpr u32 kCopies = 16;  // of the bins, against conflicts; _plan.py has their size

  DEVICE u32 key_at(u32 column) const {
    return Codec(true).keys(ptx::load(data_ + column)) & kAbsent;
  }

  const Params& p_;
  const Bits* data_;
  Block& block_;
};
