// A row's window as aligned vectors, and this block's share of them.
//
// The first and last vector may reach outside the window, and so outside the array. Those two are
// read element by element into Header::edges; only whole vectors are ever loaded as vectors.
#pragma once

#include "cluster.cuh"

struct Row {
  const Bits* data;  // column 0
  u32 length;        // elements in the window
  u32 lead;          // elements of vector 0 that lie before the window
  u32 origin;        // the column at which vector 0 starts, modulo 2^32
  u32 vectors;       // vectors that the window touches
  u32 first, last;   // this block's share is [first, last)
  u32 whole_first, whole_last;  // the whole vectors among those
  const Vec* base;              // vector 0

  template <bool kPeek>
  static DEVICE Row locate(const Params& p) {
    const i64 index = Cluster::row(), columns = p.columns;
    u32 from = 0, to = columns;
    if (p.windowed) {
      const i64 begin = integer_at<kPeek>(p.begin, index, 0);
      const i64 end = integer_at<kPeek>(p.end, index, columns);
      from = lesser(greater(begin, 0ll), columns);
      to = lesser(greater(end, 0ll), columns);
    }
    Row row;
    row.data = reinterpret_cast<const Bits*>(p.input.at(index));
    row.length = to > from ? to - from : 0;
    row.lead = row.length ? reinterpret_cast<u64>(row.data + from) % sizeof(Vec) / sizeof(Bits) : 0;
    row.origin = from - row.lead;
    row.base = reinterpret_cast<const Vec*>(row.data + from - row.lead);
    row.vectors = divide_up(row.lead + row.length, kPerVector);
    const u32 share = kClustered ? divide_up(row.vectors, 8 * p.cluster) * 8 : row.vectors;
    row.first = lesser(Cluster::rank() * share, row.vectors);
    row.last = lesser(row.first + share, row.vectors);
    row.whole_first = greater(row.first, u32(row.lead != 0));
    row.whole_last = greater(row.whole_first, lesser(row.last, (row.lead + row.length) / kPerVector));
    return row;
  }

  DEVICE bool is_whole(u32 vector) const { return vector - whole_first < whole_last - whole_first; }

  // Asks L2 for the whole vectors in [from, from + count).
  DEVICE void prefetch(u32 from, u32 count) const {
    const u32 start = greater(from, whole_first), stop = lesser(from + count, whole_last);
    if (start < stop) ptx::prefetch(base + start, stop - start);
  }

  // Loads the whole ones among the vectors from, from + step, and so on.
  template <bool kOnce>
  DEVICE void load(Vec (&raw)[kVectors], u32 from, u32 step) const {
    const Vec* address = base + from;
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) {
      if (!is_whole(from + i * step)) continue;
      raw[i] = kOnce ? ptx::load_vector_once(address + i * step) : ptx::load_vector(address + i * step);
    }
  }

  // The keys of what `load` got, completed with the edges and with kAbsent.
  DEVICE void to_keys(Vec (&keys)[kVectors], const Vec (&raw)[kVectors], u32 from, u32 step, Codec codec) const {
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) keys[i] = codec.keys(raw[i]);
    if (from >= whole_first && from + (kVectors - 1) * step < whole_last) return;
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) {
      const u32 vector = from + i * step;
      if (!is_whole(vector)) keys[i] = vector < last ? header().edges[vector != 0] : absent_vector();
    }
  }
};

// Everything that may overlap the kernel before: none of it depends on what that kernel writes.
DEVICE Row open_row(const Params& p) {
  constexpr u32 kPrefetchRun = 1024;
  Cluster::open();
  if (ptx::thread() < 32) {
    Vec* bins = reinterpret_cast<Vec*>(header().bins);
    bins[lane()] = bins[32 + lane()] = Vec{};
    if (p.lookahead) {
      const Row row = Row::locate<true>(p);
#pragma unroll 1
      for (u32 from = lane() * kPrefetchRun; from < p.lookahead; from += 32 * kPrefetchRun) {
        row.prefetch(row.first + from, lesser(kPrefetchRun, p.lookahead - from));
      }
    }
  }
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  return Row::locate<false>(p);
}

// Fills in the header. Call it with the first loads in flight, so that the latencies overlap.
DEVICE void prepare_row(const Params& p, const Row& row, Codec codec) {
  const u32 thread = ptx::thread();
  if (thread < 2 * kPerVector && (row.lead | row.length % kPerVector)) {
    const u32 place = (thread < kPerVector ? 0 : row.vectors - 1) * kPerVector + thread % kPerVector;
    const bool inside = place - row.lead < row.length;
    reinterpret_cast<Bits*>(header().edges)[thread] =
        inside ? codec.keys(ptx::load(row.data + (row.origin + place))) : kAbsent;
  }
  if (thread == ptx::threads() - 1 && p.translated) {
    const i64 index = Cluster::row();
    const i64 offset = integer_at(p.offset, index, 0);
    header().table = integer_at(p.page_rows, index, p.first_row + index * p.row_step);
    header().offset = offset;
  }
  Cluster::await_open();
  ptx::sync_block();
}
