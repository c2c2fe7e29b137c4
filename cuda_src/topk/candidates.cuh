// The vectors of a long row that may hold a winner, kept whole, as drafts, in column order.
//
// Neighbours often pass a threshold together, so the number of passing elements depends on the
// data. The number of passing vectors hardly does.
#pragma once

#include "topk/row.cuh"

class Candidates {
 public:
  static constexpr bool kGuesses = true;

  DEVICE Candidates(const Params& p, const Row& row) : p_(p), row_(row) {}

  DEVICE u32 count() const { return count_; }
  DEVICE void clear() { count_ = 0; }

  // Adds the vectors that are `hit`, or adds nothing and returns false if they do not all fit.
  // Their order is by warp, then by i, then by lane, and vector i is the row's place + 32 * i.
  template <u32 kCount>
  DEVICE bool append(const Vec (&drafts)[kCount], const bool (&hit)[kCount], u32 place,
                     Block& block) {
    u32 slots[kCount], hits = 0;
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      const u32 lanes = ptx::ballot(hit[i]);
      slots[i] = hits + ptx::popcount(lanes & lanes_below());
      hits += ptx::popcount(lanes);
    }
    const Sums sums = block.sum_warps(hits);
    if (count_ + sums.total > p_.plan.capacity) return false;
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      if (!hit[i]) continue;
      const u32 slot = count_ + sums.before + slots[i];
      vectors()[slot] = drafts[i];
      places()[slot] = place + 32 * i;
    }
    count_ += sums.total;
    return true;
  }

  // Drops every vector that holds none of the `count` winning handles. A vector only moves down,
  // and only after the barrier in `append`, so none is overwritten before it is read.
  DEVICE void keep(const u16* winners, u32 count, Block& block) {
    clear();
    for (u32 first = 0; first < count; first += ptx::threads()) {
      const u32 i = first + ptx::thread(), slot = winners[lesser(i, count - 1)] / kPerVector;
      const bool hit[1] = {i < count && (i == 0 || winners[i - 1] / kPerVector != slot)};
      const Vec drafts[1] = {hit[0] ? vectors()[slot] : Vec{}};
      append(drafts, hit, hit[0] ? places()[slot] : 0, block);
    }
  }

  template <class F>
  DEVICE void each_vector(F f) const {
#pragma unroll 1
    for (u32 slot = ptx::thread(); slot < count_; slot += ptx::threads()) {
      const Vec keys = keys_at(slot);
      f(keys.word);
    }
  }

  template <class F>
  DEVICE void each_group(F f) const {
    // An odd run for each thread spreads a warp's reads over all banks.
    const u32 run = divide_up(count_, ptx::threads()) | 1, first = ptx::thread() * run;
#pragma unroll 1
    for (u32 slot = first; slot < lesser(first + run, count_); ++slot) {
      const Vec group[1] = {keys_at(slot)};
      f(group, slot * kPerVector);
    }
  }

  DEVICE u32 column(u32 handle) const {
    return row_.origin + places()[handle / kPerVector] * kPerVector + handle % kPerVector;
  }

  DEVICE u32 key(u32 handle) const {
    return Codec::finish(reinterpret_cast<const Bits*>(vectors())[handle]) & kAbsent;
  }

 private:
  DEVICE Vec* vectors() const { return shared_at<Vec>(p_.plan.candidates_at); }
  DEVICE Vec keys_at(u32 slot) const { return each_word(vectors()[slot], Codec::finish); }
  DEVICE u32* places() const { return reinterpret_cast<u32*>(vectors() + p_.plan.capacity); }

  const Params& p_;
  const Row& row_;
  u32 count_ = 0;
};
