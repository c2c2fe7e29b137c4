// An array as Python describes it, and a window of its columns.
#pragma once

#include "arch/sm90.cuh"

// An int32 or int64. kPeek: see ptx::peek.
template <bool kPeek = false>
DEVICE i64 load_integer(const u8* address, bool wide) {
  const auto read = [](const auto* at) { return kPeek ? ptx::peek(at) : ptx::load(at); };
  return wide ? read(reinterpret_cast<const i64*>(address))
              : read(reinterpret_cast<const i32*>(address));
}

// Packed by `strided` in deepselect_cupy/_program.py.
struct Strided {
  u8* data;  // null if absent
  i64 item_size;
  i64 stride[4];  // bytes

  template <class T>
  DEVICE T* at(i64 a, i64 b = 0, i64 c = 0, i64 d = 0) const {
    return reinterpret_cast<T*>(data + a * stride[0] + b * stride[1] + c * stride[2] +
                                d * stride[3]);
  }

  template <bool kPeek = false>
  DEVICE i64 integer(i64 a, i64 b, i64 absent) const {
    return data ? load_integer<kPeek>(at<u8>(a, b), item_size == 8) : absent;
  }
};

// The columns [from, to) of a row.
struct Window {
  u32 from, to;

  static DEVICE Window clamped(i64 begin, i64 end, i64 columns) {
    const u32 from = lesser(greater(begin, 0ll), columns), to = lesser(greater(end, 0ll), columns);
    return {from, greater(from, to)};
  }

  DEVICE u32 length() const { return to - from; }
  DEVICE bool holds(u32 column) const { return column >= from && column < to; }
};

// What the launches of a fused selection note about one query. See score/threshold.cuh.
struct alignas(16) Counters {
  u32 passed;    // scores that passed the threshold, whether or not their list had room
  u32 length;    // of the query's window
  u32 redo_end;  // the window's end, until the query has its result; then 0
};
