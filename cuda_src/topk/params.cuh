// What a selection is told at launch. deepselect_cupy/_runtime/params.py reads these declarations.
#pragma once

#include "common/array.cuh"

enum class OnNan : u32 { abort, mark, rank };

// What the planner decides.
struct Geometry {
  u32 cluster;        // blocks to a row
  u32 capacity;       // vectors that the candidate buffer holds
  u32 wave;           // rows that the GPU works on at once
  u32 lookahead;      // vectors to prefetch for a block before it can load them
  u32 sample_stride;  // vectors of a row for each one sampled
  // Byte offsets into shared memory.
  u32 histograms_at, winners_at, candidates_at, items_at, counters_at;
};

// Fields that every launch reads come first, so that they share few lines of the constant cache.
struct Params {
  Strided<1> input;       // [rows, columns]
  Strided<1> begin, end;  // [rows], int32 or int64
  u32 rows, columns, k;
  u32 largest;
  u32 windowed;  // there is a begin or an end
  OnNan on_nan;
  Geometry plan;

  Strided<1> indices;  // [rows, k], int32 or int64
  Strided<1> values;   // [rows, k]
  i64 index_fill;
  u32 value_fill;   // the dtype's bits
  u32 skips_empty;  // a row with an empty window keeps the output that it has
  u32 translated;   // there is a base, an offset or a page table

  Strided<1> offset;      // [rows], int32 or int64
  i64 base;               // the offset of rows without their own
  Strided<1> page_rows;   // [rows], int32 or int64
  Strided<2> page_table;  // [tables, table_width], int32
  i64 tables, table_width, page_size;
  i64 first_row, row_step;  // this launch's row r is the caller's first_row + r * row_step

  // kPeek: see ptx::peek.
  template <bool kPeek = false>
  DEVICE Window window(i64 row) const {
    return Window::clamped(begin.integer<kPeek>(0, row), end.integer<kPeek>(columns, row), columns);
  }
};
