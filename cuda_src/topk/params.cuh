// What Python tells a kernel: a specialisation at compile time, and one struct at launch.
#pragma once

#include "common/array.cuh"

constexpr Dtype kDtype = Dtype::DTYPE;
constexpr u32 kVectors = VECTORS;       // vectors that a thread holds at once
constexpr bool kClustered = CLUSTERED;  // a row is split over the blocks of a cluster
constexpr bool kSorted = SORTED;        // the output is in rank order, not column order
constexpr bool kNanLast = NAN_LAST;     // NaN ranks behind every number, not ahead
constexpr bool kDraws = DRAWS;          // the output is one token, drawn from the top k

enum class OnNan : u32 { abort, mark, rank };

// The call's arrays, and their shapes.
enum Array {
  kInput,     // [rows, columns]
  kIndices,   // [rows, k], int32 or int64
  kValues,    // [rows, k]
  kBegin,     // [rows], int32 or int64, as are the next three
  kEnd,       // [rows]
  kOffset,    // [rows]
  kPageRows,  // [rows]
  kIds,       // [rows, columns], int32 or int64: each element's index, if not its column
  kPages,     // [tables, table_width], int32
  kArrays
};

// A sampling parameter: one for each row, or else the scalar.
struct Setting {
  Strided array;
  double scalar;
};

// The end of Params in the kernels that draw. Packed by deepselect_cupy/_gpu_sample.py.
struct Sampling {
  Setting top_k, top_p, min_p, temperature, uniform;  // without a uniform, its scalar is negative
  u64 seed;
};

// The end of Params on the general path. Packed by deepselect_cupy/_general.py.
struct General {
  Strided scratch;  // [rows]: see general.cuh
  u64 infinity;     // its bits; 0 if the elements are integers
  u64 flip;         // the bits to invert for a key
  u64 nan_key;
  i64 absent_id;  // an element with this id is no element
  u32 splits;     // blocks to a row
  u32 stage;      // which of the kernel's launches this is
  u32 most;       // winners that a row can have
  u32 by_rank;
};

// Packed by deepselect_cupy/_params.py, field for field.
struct Params {
  u8* data[kArrays];
  i64 stride[kArrays];    // bytes from row to row
  u8 item_size[kArrays];  // bytes; 0 if the array is absent

  i64 tables, table_width, table_step;  // the last in bytes, from page to page
  i64 page_size;
  i64 first_row, row_step;  // this launch's row r is the caller's first_row + r * row_step
  i64 base;                 // the offset of rows without their own
  i64 index_fill;
  u32 value_fill;  // the dtype's bits
  u32 rows, columns, k;
  u32 largest;
  u32 windowed;    // there is a begin or an end
  u32 translated;  // there is a base, an offset or a page table
  OnNan on_nan;
  u32 skips_empty;  // a row with an empty window keeps the output that it has

  // From the plan.
  u32 cluster;        // blocks to a row
  u32 capacity;       // vectors that the candidate buffer holds
  u32 wave;           // rows that the GPU works on at once
  u32 lookahead;      // vectors to prefetch for a block before it can load them
  u32 sample_stride;  // vectors of a row for each one sampled
  // Byte offsets into shared memory.
  u32 histograms_at, winners_at, candidates_at, items_at, counters_at;

#if DRAWS
  Sampling sampling;
#elif ELEMENT_BYTES
  General general;
#endif

  DEVICE bool has(Array array) const { return item_size[array] != 0; }
  DEVICE bool is_wide(Array array) const { return item_size[array] == 8; }

  template <class T>
  DEVICE T* row(Array array, i64 index) const {
    return reinterpret_cast<T*>(data[array] + index * stride[array]);
  }

  // A row's entry of an int32 or int64 array. kPeek: see ptx::peek.
  template <bool kPeek = false>
  DEVICE i64 integer(Array array, i64 index, i64 absent) const {
    return has(array) ? load_integer<kPeek>(row<u8>(array, index), is_wide(array)) : absent;
  }

  template <bool kPeek = false>
  DEVICE Window window(i64 index) const {
    return Window::clamped(integer<kPeek>(kBegin, index, 0), integer<kPeek>(kEnd, index, columns),
                           columns);
  }
};
static_assert(sizeof(Params) == PARAMS_BYTES);
