// What a selection is told at launch. deepselect_cupy/_runtime/params.py reads these declarations.
#pragma once

#include "common/array.cuh"

constexpr bool kExtended = EXTENDED;  // it can skip NaN, keep columns and select blocks

// Rows start on a vector and have one leading axis. A window has no begin, and an int32 end. The
// launch has no `needed` flag.
constexpr bool kPlain = PLAIN;

enum class OnNan : u32 { abort, mark, rank, skip };

constexpr u32 kMaxK = 4096;  // the most winners that one block sorts, and the tuned kernels select
constexpr u32 kOutlierUnit = 4096;  // columns

// A number from 1 to 16, to divide by. A division by any other takes a hundred cycles more.
struct Divisor {
  u32 value;
  u32 inverse;  // 2^31 over it, rounded up

  template <u32 kValue>
  static DEVICE Divisor of() {
    return {kValue, divide_up(1u << 31, kValue)};
  }
};

// x is below 2^27, or a multiple of the divisor below 2^31.
DEVICE u32 operator/(u32 x, Divisor divisor) { return ptx::multiply_high(2 * x, divisor.inverse); }

// How a cluster shares out rows whose lengths only the GPU knows. See ragged_rows.cuh.
struct Ragged {
  u32 rows;               // of a cluster
  Divisor group;          // blocks for each of those
  u32 solo_columns;       // a row of so many or fewer gets just the first block of its group
  u32 eight_columns;      // and one of so many or fewer, at most eight blocks
  u32 borrowing_columns;  // a row of no more never gets the other rows' blocks
};

// How two launches divide a batch with too many rows for clusters. See outliers.cuh.
struct Helping {
  u32 outlier_weight;  // in kOutlierUnit: a row of no more is no outlier
  u32 most_outliers;
};

// What the planner decides.
struct Geometry {
  Divisor cluster;  // blocks
  Ragged ragged;
  u32 binned;  // vectors whose bins a block can hold
  // Byte offsets into shared memory.
  u32 histograms_at, lists_at, winners_at, bins_at, candidates_at, items_at, counters_at, params_at;
  Helping helping;
  u32 capacity;        // vectors that the candidate buffer holds
  u32 wave;            // rows that the GPU works on at once
  u32 lookahead;       // vectors to prefetch for a block before it can load them
  u32 sample_stride;   // vectors of a row for each one sampled
  u32 sample_stretch;  // 2^32 over the runs in a sample of a vector to a thread
};

// Fields that every launch reads come first, so that they share few lines of the constant cache.
struct Params {
  Strided<1> end;  // [rows], int32 or int64
  u32 rows, columns;
  Geometry plan;
  Strided<1> input;    // [rows, columns]: see input_row
  Strided<1> indices;  // [rows, k], int32 or int64
  u32 k;
  u32 largest;
  u32 windowed;    // there is a begin or an end
  u32 bare;        // the only output is int32 indices, in whole vectors
  u32 translated;  // there is a base, an offset, an origin, a page table or raw_indices
  OnNan on_nan;
  Strided<1> begin;  // as `end`
  u32 rebase_mask;   // a row of the input starts at column `begin & rebase_mask`
  u32 length_mask;   // all ones if `end` counts from `begin`
  u32 folds;
  u8* needed;  // see is_idle

  Strided<1> values;  // [rows, k]
  i64 index_fill;
  u32 value_fill;   // the dtype's bits
  u32 skips_empty;  // a row with an empty window keeps the output that it has

  Strided<1> raw_indices;  // [rows, k], int32 or int64: before the page table
  Strided<1> offset;       // [rows], int32 or int64
  i64 base;                // the offset of rows without their own
  Strided<1> origin;       // [rows], int32 or int64: the column from which indices count
  Strided<1> page_rows;    // [rows], int32 or int64
  Strided<2> page_table;   // [tables, table_width], int32; or int64, for an Index's ids
  i64 tables, table_width, page_size;
  i64 first_row, row_step;  // this launch's row r is the caller's first_row + r * row_step

  // For counted rows.
  Strided<1> histograms;  // [rows], ScoreHistogram
  u32 late_windows;       // the scorer writes `begin` and `end`

  // For extended kernels.
  u32 keep_first, keep_last;
  u32 block_shift;  // an element is 2^block_shift columns

  // For list_rows.cu and the general path.
  Strided<1> ids;       // [rows, columns], int32 or int64: each element's index, if not its column
  Strided<1> counters;  // [rows], Counters: the rows are lists

  u32 of_search;  // the input is a vector search's scores
  u32 fold_sizes[6];
  i64 fold_strides[6];

  // The caller's row number may stand for several axes: `folds` of them, from the innermost. The
  // input's own stride is then 0.
  template <class T>
  DEVICE T* input_row(u32 row) const {
    u8* start = input.at<u8>(row);
    if (kPlain || !folds) return reinterpret_cast<T*>(start);
    row += first_row;
#pragma unroll 1
    for (u32 i = 0; i < folds; row /= fold_sizes[i++])
      start += row % fold_sizes[i] * fold_strides[i];
    return reinterpret_cast<T*>(start);
  }

  // `meanwhile` overlaps the loads.
  template <class Meanwhile>
  DEVICE Window window(u32 row, Meanwhile meanwhile) const {
    if constexpr (kPlain) {
      const i32 to = ptx::load_if(bool(end), end.at<i32>(row), columns);
      meanwhile();
      return {0, lesser(u32(greater(to, 0)), columns)};
    }
    const Halves first = begin.words(0, row), last = end.words(columns, row);
    meanwhile();
    const u32 from = begin.clamp(first, columns);
    return {from, greater(from, lesser((from & length_mask) + end.clamp(last, columns), columns))};
  }

  DEVICE Window window(u32 row) const {
    return window(row, [] {});
  }

  DEVICE i64 id(u32 row, u32 position) const {
    return load_integer(ids.at<u8>(row) + u64(position) * ids.item_size, ids.is_wide());
  }
};
