// An array as Python describes it, and a window of its columns.
#pragma once

#include "common/start.cuh"

// An int32 or int64.
DEVICE i64 load_integer(const u8* address, bool wide) {
  return wide ? ptx::load(reinterpret_cast<const i64*>(address))
              : ptx::load(reinterpret_cast<const i32*>(address));
}

// The halves of an int64, or an int32 in the low one.
struct Halves {
  i32 low, high;
};

// The first kAxes axes of an array.
template <u32 kAxes>
struct Strided {
  u8* address;  // null if absent
  i64 strides[kAxes];
  u32 item_size;  // in bytes, as are the strides

  DEVICE explicit operator bool() const { return item_size != 0; }
  DEVICE bool is_wide() const { return item_size == 8; }

  // Indices that are left out are 0.
  template <class T, class... Index>
  DEVICE T* at(Index... index) const {
    static_assert(sizeof...(Index) <= kAxes);
    u8* place = address;
    u32 axis = 0;
    ((place += i64(index) * strides[axis++]), ...);
    return reinterpret_cast<T*>(place);
  }

  // An element of an int32 or int64 array, or `absent` without the array.
  template <class... Index>
  DEVICE i64 integer(i64 absent, Index... index) const {
    return *this ? load_integer(at<u8>(index...), is_wide()) : absent;
  }

  // Reads such an element, clamped to [0, most]. It loads word by word, without a branch, because a
  // kernel's first load waits for the result.
  template <class... Index>
  DEVICE u32 clamped(u32 absent, u32 most, Index... index) const {
    return clamp(words(absent, index...), most);
  }

  // `words` and `clamp` are the two steps of `clamped`, for a caller that has work to do between
  // them.
  template <class... Index>
  DEVICE Halves words(u32 absent, Index... index) const {
    const i32* address = at<i32>(index...);
    return {ptx::load_if(bool(*this), address, absent), ptx::load_if(is_wide(), address + 1, 0)};
  }

  DEVICE u32 clamp(Halves words, u32 most) const {
    const i32 high = is_wide() ? words.high : words.low >> 31;
    return lesser(high ? ~0u : words.low, most) & ~(high >> 31);
  }
};

// A CUtensorMap.
struct alignas(64) TensorMap {
  u8 bytes[128];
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

// What the launches of a fused selection note about one query. See threshold.cuh.
struct alignas(16) Counters {
  u32 passed;      // scores that passed the threshold, whether or not their list had room
  u32 length;      // of the query's window
  u32 redo_end;    // the window's end, until the query has its result; then 0
  u32 direct_end;  // in a search: the window's end if bounds did not narrow it down, and else 0
};
