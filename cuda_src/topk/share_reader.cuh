// Reads a block's share of a row: most of it as whole vectors, and its edges element by element.
//
// A handle is a place in the share. The places are padded to a multiple of kPadding, and those that
// lie in no whole vector are the edges, whether or not they are inside the window.
#pragma once

#include "topk/row.cuh"

class ShareReader {
 public:
  static constexpr u32 kPadding = 8;

  DEVICE explicit ShareReader(const Row& row) : row_(row) {}

  DEVICE u32 column(u32 handle) const { return row_.origin + row_.first * kPerVector + handle; }

  DEVICE bool is_inside(u32 handle) const {
    return row_.first * kPerVector + handle - row_.lead < row_.length;
  }

  DEVICE u32 places() const {
    return divide_up((row_.last - row_.first) * kPerVector, kPadding) * kPadding;
  }

  // The places in whole vectors.
  DEVICE Run whole() const {
    return {(row_.whole_first - row_.first) * kPerVector,
            (row_.whole_last - row_.whole_first) * kPerVector};
  }

  // The handle of edge number i, which exists if that is below places().
  static DEVICE u32 edge(u32 i, Run whole) { return i < whole.first ? i : i + whole.count; }

  // Calls f(handle) for this thread's places outside `whole`. The last threads come first, because
  // they have the fewest vectors.
  template <class F>
  DEVICE void each_edge(Run whole, F f) const {
#pragma unroll 1
    for (u32 i = ptx::threads() - 1 - ptx::thread(); edge(i, whole) < places();
         i += ptx::threads()) {
      f(edge(i, whole));
    }
  }

  // Calls f(vector, handle) for this thread's whole vectors. Before that it calls `meanwhile`,
  // which overlaps the first loads.
  template <class Meanwhile, class F>
  DEVICE void each_whole(Meanwhile meanwhile, F f) const {
    const u32 step = ptx::threads();
    const Vec* from = ptx::computed_once(row_.base + (row_.whole_first + ptx::thread()));
    i32 left = row_.whole_last - row_.whole_first - ptx::thread();
    Vec raw[kLoads];
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i) {
      if (i32(i * step) < left) raw[i] = ptx::load_vector(from + i * step);
    }
    meanwhile();
#pragma unroll 1
    for (u32 handle = whole().first + ptx::thread() * kPerVector;;) {
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) {
        if (i32(i * step) >= left) return;
        f(raw[i], handle + i * step * kPerVector);
        if (i32((kLoads + i) * step) < left) raw[i] = ptx::load_vector(from + (kLoads + i) * step);
      }
      left -= kLoads * step, from += kLoads * step, handle += kLoads * step * kPerVector;
    }
  }

 private:
  // The vectors that a thread has in flight. On an H100, 64 rows of 64K float32 take 9.7
  // microseconds, but only 9.3 with 2.
  static constexpr u32 kLoads = 4;

  const Row& row_;
};
