// What Python tells a kernel: a specialisation at compile time, and one struct at launch.
#pragma once

#include <ptx.cuh>

constexpr Dtype kDtype = Dtype::DTYPE;
constexpr u32 kVectors = VECTORS;       // vectors that a thread holds at once
constexpr bool kClustered = CLUSTERED;  // a row is split over the blocks of a cluster
constexpr bool kSorted = SORTED;        // the output is in rank order, not column order
constexpr bool kNanLast = NAN_LAST;     // NaN ranks behind every number, not ahead

enum class OnNan : u32 { abort, mark, rank };

// An array with one entry, or one run of entries, for each row.
struct Operand {
  u8* data;       // null if absent
  i64 stride;     // bytes from row to row
  i64 item_size;  // bytes

  DEVICE u8* at(i64 row) const { return data + row * stride; }
};

// Packed by deepselect_cupy/_params.py, field for field.
struct Params {
  Operand input;      // [rows, columns]
  Operand indices;    // [rows, k], int32 or int64
  Operand values;     // [rows, k]
  Operand begin;      // [rows], int32 or int64, as are the next three
  Operand end;        // [rows]
  Operand offset;     // [rows]
  Operand page_rows;  // [rows]
  Operand pages;      // [tables, table_width], int32

  i64 tables, table_width, table_step;  // the last in bytes, from page to page
  i64 page_size;
  i64 first_row, row_step;  // this launch's row r is the caller's first_row + r * row_step
  i64 index_fill;
  u32 value_fill;  // the dtype's bits
  u32 columns, k;
  u32 largest;
  u32 windowed;    // there is a begin or an end
  u32 translated;  // there is an offset or a page table
  OnNan on_nan;

  // From the plan.
  u32 cluster;        // blocks to a row
  u32 capacity;       // vectors that the candidate buffer holds
  u32 lookahead;      // vectors to prefetch ahead of the loads
  u32 sample_stride;  // vectors of a row for each one sampled
  // Byte offsets into shared memory.
  u32 inbox_at, picked_at, candidates_at, items_at, counters_at;
  u32 x0, x1;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// The row's entry of an int32 or int64 operand. kPeek: see ptx::peek.
template <bool kPeek = false>
DEVICE i64 integer_at(const Operand& operand, i64 row, i64 absent) {
  if (!operand.data) return absent;
  const auto read = [](auto* address) { return kPeek ? ptx::peek(address) : ptx::load(address); };
  if (operand.item_size == 8) return read(reinterpret_cast<const i64*>(operand.at(row)));
  return read(reinterpret_cast<const i32*>(operand.at(row)));
}
