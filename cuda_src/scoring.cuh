// What the indexer's scoring kernels share:
//   score[i, j] = scale[j] * sum over h of weights[i, h] * relu(dot(q[i, h], k[j]))
//
// Queries come in sequences, and a sequence's queries share their keys. Contiguous keys are one
// sequence and one page; a paged cache has a block table, and kPageKeys keys to a page.
#pragma once

#include <ptx.cuh>

constexpr u32 kPageKeys = 64;
constexpr u32 kOperandBytes = OPERAND_BYTES;  // 1 for float8 e4m3, 2 for bfloat16

struct Strided {
  u8* data;  // null if absent
  i64 item_size;
  i64 stride[4];  // bytes

  template <class T>
  DEVICE T* at(i64 a, i64 b, i64 c = 0, i64 d = 0) const {
    return reinterpret_cast<T*>(data + a * stride[0] + b * stride[1] + c * stride[2] +
                                d * stride[3]);
  }

  DEVICE i64 integer(i64 a, i64 b, i64 absent) const {
    if (!data) return absent;
    return item_size == 8 ? ptx::load(at<i64>(a, b)) : ptx::load(at<i32>(a, b));
  }
};

// Packed by deepselect_cupy/_gpu_scores.py, field for field.
struct alignas(64) Params {
  u8 key_map[128];  // a CUtensorMap of k's bytes, for the tensor-core kernel
  Strided scores;   // [sequence, query, column]
  Strided q;        // [sequence, query, head, dimension]
  Strided weights;  // [sequence, query, head]
  Strided begin;    // [sequence, query]
  Strided end;      // [sequence, query]
  Strided table;    // [sequence, column / kPageKeys]
  Strided k;        // [page, key, dimension]
  Strided scale;    // [page, key]
  u32 sequences, queries, heads, dimensions, columns, pages;
  u32 splits;  // blocks that share the columns of the same queries
  u32 masks;   // write -inf outside the windows; otherwise nothing is written there
};
static_assert(sizeof(Params) == PARAMS_BYTES);

struct Window {
  u32 from, length;

  DEVICE Window(const Params& p, u32 sequence, u32 query) : from(0), length(0) {
    if (query >= p.queries) return;
    const auto clamped = [&](i64 column) {
      return u32(lesser(greater(column, 0ll), i64(p.columns)));
    };
    from = clamped(p.begin.integer(sequence, query, 0));
    length = greater(clamped(p.end.integer(sequence, query, p.columns)), from) - from;
  }

  DEVICE bool holds(u32 column) const { return column - from < length; }
};

// The page that holds a column's key. It may be any number: check it with `exists`.
DEVICE u32 page_of(const Params& p, u32 sequence, u32 column) {
  return p.table.data ? ptx::load(p.table.at<u32>(sequence, column / kPageKeys)) : 0;
}

DEVICE u32 key_in_page(const Params& p, u32 column) {
  return p.table.data ? column % kPageKeys : column;
}
DEVICE bool exists(const Params& p, u32 page) { return page < p.pages; }

DEVICE float minus_infinity() { return ptx::as_float(0xff800000); }

// The `worker`-th of `workers` threads does its part in writing -inf outside a query's window.
DEVICE void mask(const Params& p, u32 sequence, u32 query, u32 worker, u32 workers) {
  const Window window(p, sequence, query);
  float* scores = p.scores.at<float>(sequence, query);
  for (u64 i = worker; i < p.columns - window.length; i += workers) {
    ptx::store(scores + (i < window.from ? i : i + window.length), minus_infinity());
  }
}
