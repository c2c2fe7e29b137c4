// A row's k slots of output: offset, page table, fills and the mark for NaN.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

constexpr i64 kNanMark = 0x3f3f3f3f;

// A barrier must come between this and any Slots::translate.
DEVICE void prepare_slots(const Params& p, i64 row) {
  if (ptx::thread() != ptx::threads() - 1 || !p.translated) return;
  const i64 offset = p.offset.integer(p.base, row);
  header().table = p.page_rows.integer(p.first_row + row * p.row_step, row);
  header().offset = offset;
}

template <class Value>
class Slots {
 public:
  DEVICE Slots(const Params& p, u32 row) : p_(p), row_(row) {}

  template <class T>
  DEVICE T* of(const Strided<1>& array) const {
    return array.at<T>(row_);
  }

  DEVICE void put_index(u32 slot, i64 index) const {
    if (p_.indices.is_wide()) {
      ptx::store(of<i64>(p_.indices) + slot, index);
    } else {
      ptx::store(of<i32>(p_.indices) + slot, i32(index == i32(index) ? index : p_.index_fill));
    }
  }

  DEVICE void put(u32 slot, i64 index, Value bits) const {
    put_index(slot, index);
    if (p_.values) ptx::store(of<Value>(p_.values) + slot, bits);
  }

  // A column after the row's offset and page table, or the fill if it has no such index.
  DEVICE i64 translate(i64 column) const {
    const i64 offset = header().offset, index = u64(offset) + column;
    if ((index < offset) != (column < 0)) return p_.index_fill;
    if (!p_.page_table) return index;
    const u64 table = header().table, page = u64(index) / u32(p_.page_size);
    if (index < 0 || table >= u64(p_.tables) || page >= u64(p_.table_width)) return p_.index_fill;
    const i64 frame = ptx::load(p_.page_table.at<i32>(table, page));
    return index + (frame - i64(page)) * p_.page_size;
  }

  // This and the next are for one whole block of the row.
  DEVICE void fill_from(u32 first) const {
#pragma unroll 1
    for (u32 slot = first + ptx::thread(); slot < p_.k; slot += ptx::threads()) {
      put(slot, p_.index_fill, p_.value_fill);
    }
  }

  DEVICE void report_nan() const {
    if (ptx::thread() == 0) {
      if (p_.on_nan == OnNan::abort) ptx::abort_for_nan(p_.first_row + row_ * p_.row_step);
      put(0, kNanMark, Value(~Value(0)) >> 1);
    }
    fill_from(1);
  }

 private:
  const Params& p_;
  const u32 row_;
};
