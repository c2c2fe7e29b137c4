// The vectors of a long row that may hold a winner, kept whole and in column order.
//
// Neighbours often pass a threshold together, so the number of passing elements depends on the
// data. The number of passing vectors hardly does.
#pragma once

#include "topk/compact.cuh"
#include "topk/row.cuh"

class CandidateVectors {
 public:
  using Handle = u16;
  static constexpr bool kGuesses = true;
  static constexpr u32 kKeysPerVector = kPerVector, kCodeWords = 2;
  static constexpr bool kHasMoreCodes = true;

  DEVICE CandidateVectors(const Params& p, const Row& row) : p_(p), row_(row) {}

  DEVICE u32 size() const { return count_; }
  DEVICE void clear() { count_ = finished_ = 0; }

  // Adds the vectors that are `hit`, or adds nothing and returns false if they do not all fit.
  // Their order is by warp, then by i, then by lane, and vector i is the row's place + 32 * i.
  template <u32 kCount>
  DEVICE bool append(const Vec (&scores)[kCount], const bool (&hit)[kCount], u32 place,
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
      vectors()[slot] = scores[i];
      places()[slot] = place + 32 * i;
    }
    count_ += sums.total;
    return true;
  }

  // Turns canonical scores into keys, for all that follows. A thread does those of its own
  // `each_vector`.
  DEVICE void finish() {
#pragma unroll 1
    for (u32 slot = ptx::thread(); slot < count_; slot += ptx::threads()) {
      if (slot >= finished_) vectors()[slot] = each_word(vectors()[slot], Codec::to_keys);
    }
    finished_ = count_;
  }

  // Drops every vector that holds none of the `count` winning handles. A vector only moves down,
  // and only after the barrier in `append`, so none is overwritten before it is read.
  DEVICE void keep(const u16* winners, u32 count, Block& block) {
    clear();
    for (u32 first = 0; first < count; first += ptx::threads()) {
      const u32 i = first + ptx::thread(), slot = winners[lesser(i, count - 1)] / kPerVector;
      const bool hit[1] = {i < count && (i == 0 || winners[i - 1] / kPerVector != slot)};
      const Vec scores[1] = {hit[0] ? vectors()[slot] : Vec{}};
      append(scores, hit, hit[0] ? places()[slot] : 0, block);
    }
    finished_ = count_;
  }

  template <class F>
  DEVICE void each_vector(F f) const {
#pragma unroll 1
    for (u32 slot = ptx::thread(); slot < count_; slot += ptx::threads()) {
      const Vec keys = vectors()[slot];
      f(keys.word);
    }
  }

  // An odd length spreads a warp's reads over all banks.
  DEVICE Run run(u32) const {
    const u32 length = divide_up(count_, ptx::threads()) | 1;
    const u32 first = lesser(ptx::thread() * length, count_);
    return {first, lesser(length, count_ - first)};
  }

  DEVICE u32 code_word(Run run, u32 at, u32 key) const {
    u32 word = 0;
#pragma unroll
    for (u32 i = 0; i < kPerCodeWord; ++i) {
      if (at + i < run.count)
        word |= compare(vectors()[run.first + at + i], key) << 2 * kPerVector * i;
    }
    return word;
  }

  DEVICE u32 further_code_word(Run run, u32 at, u32 key, bool) const {
    return code_word(run, at, key);
  }

  DEVICE u32 column(u32 handle) const {
    return row_.origin + places()[handle / kPerVector] * kPerVector + handle % kPerVector;
  }

  DEVICE u32 key(u32 handle) const { return reinterpret_cast<const Bits*>(vectors())[handle]; }

 private:
  DEVICE Vec* vectors() const { return shared_at<Vec>(p_.plan.candidates_at); }
  DEVICE u32* places() const { return reinterpret_cast<u32*>(vectors() + p_.plan.capacity); }

  const Params& p_;
  const Row& row_;
  u32 count_ = 0,
      finished_ = 0;  // the vectors behind the first `finished_` are still canonical scores
};
