// A row's k slots of output: offset, page table, fills and the mark for NaN.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

constexpr i64 kNanMark = 0x3f3f3f3f;

template <class AnyParams>
DEVICE bool finds_nan(const AnyParams& p) {
  return !kNanLast && p.on_nan != OnNan::rank;
}

// A barrier must come between this and any Slots::put_column.
DEVICE void prepare_slots(const Params& p, i64 row) {
  if (!p.translated || ptx::thread() != ptx::threads() - 1) return;
  const i64 offset = p.offset.integer(p.base, row);
  const u32 origin = p.origin.clamped(0, ~0u >> 1, row);
  header().table = p.page_rows.integer(p.first_row + row * p.row_step, row);
  header().offset = offset, header().origin = origin;
}

template <class Value>
class Slots {
 public:
  DEVICE Slots(const Params& p, u32 row) : p_(p), row_(row) {}

  template <class T>
  DEVICE T* of(const Strided<1>& array) const {
    return array.at<T>(row_);
  }

  // After the row's offset and page table. A column that has no such index gets the fill.
  DEVICE void put_column(u32 slot, i64 column) const {
    if (!p_.translated) return put_index(p_.indices, slot, column);
    column -= header().origin;
    const i64 offset = header().offset, index = u64(offset) + column;
    const bool exists = (index < offset) == (column < 0);
    if (p_.raw_indices) put_index(p_.raw_indices, slot, exists ? index : p_.index_fill);
    put_index(p_.indices, slot, !exists ? p_.index_fill : p_.page_table ? paged(index) : index);
  }

  // Whether put_column would just write each column plus `shift`, which this sets, as an int32.
  DEVICE bool only_shifts(i32& shift) const {
    return shifts_in_32_bits(shift) && !p_.page_table && !p_.raw_indices;
  }

  // Whether put_paged can take the place of put_column, for each column plus `shift`.
  DEVICE bool pages_simply(i32& shift) const {
    const u32 size = p_.page_size;
    return shifts_in_32_bits(shift) && shift >= 0 && !(size & (size - 1)) &&
           u64(header().table) < u64(p_.tables) && !p_.raw_indices.is_wide() &&
           p_.page_table.strides[1] == sizeof(i32);
  }

  // The whole block writes `count` slots. A thread looks up several pages at once.
  template <class Index>
  DEVICE void put_paged(u32 first_slot, u32 count, Index index) const {
    const u32 shift = ptx::highest_bit(p_.page_size), width = lesser(p_.table_width, 1ll << 31);
    const i32* table = p_.page_table.at<i32>(header().table);
    i32 *to = of<i32>(p_.indices) + first_slot, *raw = of<i32>(p_.raw_indices) + first_slot;
    const auto look_up = [&](u32 i) {
      const u32 shifted = index(i), page = shifted >> shift;
      return Halves{i32(shifted), ptx::load_if(page < width, table + page, 0)};
    };
    each_loaded<4>(ptx::thread(), count, ptx::threads(), look_up, [&](u32 i, Halves found) {
      const i64 slot = i64(found.high) * (1u << shift) + (found.low & ((1u << shift) - 1));
      const bool exists = u32(found.low) >> shift < width && slot == i32(slot);
      ptx::store(to + i, i32(exists ? slot : p_.index_fill));
      if (p_.raw_indices) ptx::store(raw + i, found.low);
    });
  }

  DEVICE void put_value(u32 slot, Value bits) const {
    ptx::store(of<Value>(p_.values) + slot, bits);
  }

  // Writes an index that stands for no column, such as the fill, along with a value.
  DEVICE void put_mark(u32 slot, i64 index, Value bits) const {
    put_index(p_.indices, slot, index);
    if (p_.translated && p_.raw_indices) put_index(p_.raw_indices, slot, index);
    if (p_.values) put_value(slot, bits);
  }

  // One whole block of the row calls fill_from and report_nan.
  DEVICE void fill_from(u32 first) const {
#pragma unroll 1
    for (u32 slot = first + ptx::thread(); slot < p_.k; slot += ptx::threads()) {
      put_mark(slot, p_.index_fill, p_.value_fill);
    }
  }

  DEVICE void report_nan() const {
    if (ptx::thread() == 0) {
      if (p_.on_nan == OnNan::abort) abort();
      put_mark(0, kNanMark, Value(~Value(0)) >> 1);
    }
    fill_from(1);
  }

  // Prints which row has a NaN, and in a search which point, and stops the kernel.
  DEVICE void abort() const {
    const i64 row = p_.first_row + row_ * p_.row_step;
    if (sizeof(Value) != 4 || !p_.of_search) return ptx::abort_for_nan(row);
    u32 at = 0;
#pragma unroll 1
    while (ptx::load(p_.input.at<u32>(row_) + at) << 1 <= 0xff000000) ++at;
    ptx::abort_for_nan_score(row, p_.ids ? p_.id(row_, at) : at);
  }

 private:
  DEVICE bool shifts_in_32_bits(i32& shift) const {
    const i64 sum = u64(header().offset) - header().origin;
    shift = sum;
    return !p_.indices.is_wide() && sum == shift && sum + p_.columns <= 1ll << 31;
  }

  DEVICE void put_index(const Strided<1>& array, u32 slot, i64 index) const {
    if (array.is_wide()) {
      ptx::store(of<i64>(array) + slot, index);
    } else {
      ptx::store(of<i32>(array) + slot, i32(index == i32(index) ? index : p_.index_fill));
    }
  }

  DEVICE i64 paged(i64 index) const {
    const u32 size = p_.page_size;
    const u64 page = size & (size - 1) ? u64(index) / size : u64(index) >> ptx::highest_bit(size);
    const u64 table = header().table;
    if (index < 0 || table >= u64(p_.tables) || page >= u64(p_.table_width)) return p_.index_fill;
    return index + (p_.page_table.integer(0, table, page) - i64(page)) * size;
  }

  const Params& p_;
  const u32 row_;
};
