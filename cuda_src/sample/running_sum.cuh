// Finds a place in the running sum of some weights.
#pragma once

#include "sample/passes.cuh"
#include "topk/sort.cuh"

// Which weight spans a place, and the sum before it.
struct Spot {
  u32 index;
  u64 before;
};

// A token as an item of the sort, and the mass of the tokens up to and with it.
struct Token {
  u64 item, through;
};

// The running sum of weight(0) to weight(count - 1). A whole block takes part in every call.
template <class Weight>
class RunningSum {
 public:
  DEVICE RunningSum(u32 count, Weight weight, Block& block) : weight_(weight) {
    const u32 each = divide_up(count, ptx::threads());
    first_ = lesser(ptx::thread() * each, count);
#pragma unroll 1
    for (u32 i = first_; i < lesser(first_ + each, count); ++i) thread_sum_ += weight(i);
    sums_ = block.sum_threads(thread_sum_);
  }

  DEVICE u64 total() const { return sums_.total; }

  // The place must be under the total.
  DEVICE Spot find(u64 place) const {
    u64* shared = sample_header().spot;
    if (place - sums_.before < thread_sum_) {
      Spot spot = {first_, sums_.before};
#pragma unroll 1
      for (u64 weight; spot.before + (weight = weight_(spot.index)) <= place; ++spot.index) {
        spot.before += weight;
      }
      shared[0] = spot.index, shared[1] = spot.before;
    }
    ptx::sync_block();
    const Spot spot = {u32(shared[0]), shared[1]};
    ptx::sync_block();
    return spot;
  }

 private:
  Weight weight_;
  u32 first_;
  u64 thread_sum_ = 0;
  SumsOf<u64> sums_;
};

template <class Weight>
DEVICE RunningSum<Weight> running_sum(u32 count, Block& block, Weight weight) {
  return {count, weight, block};
}
