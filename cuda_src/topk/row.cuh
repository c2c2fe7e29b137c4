// A row's window as aligned vectors, and this block's share of them.
//
// The first and last vector may reach outside the window, and so outside the array. Those two are
// read element by element into Header::edges; only whole vectors are ever loaded as vectors.
#pragma once

#include "topk/cluster.cuh"
#include "topk/slots.cuh"

constexpr u32 kVectors = VECTORS;  // that a thread holds at once

struct alignas(16) Row {
  const Vec* base;              // vector 0
  u32 whole_first, whole_last;  // the whole vectors in this block's share
  u32 first, last;              // that share is [first, last)
  u32 vectors;                  // vectors that the window touches
  u32 length;                   // elements in the window
  u32 lead;                     // elements of vector 0 that lie before the window
  u32 origin;                   // the column at which vector 0 starts, modulo 2^32
  const Bits* data;             // column 0
  u32 k;                        // the epilogue may lower it

  DEVICE Row(const Params& p, u32 index, Window window) {
    data = p.input.at<Bits>(index);
    k = p.k;
    length = window.length();
    lead = length ? reinterpret_cast<u64>(data + window.from) % sizeof(Vec) / sizeof(Bits) : 0;
    origin = window.from - lead;
    base = reinterpret_cast<const Vec*>(data + window.from - lead);
    vectors = divide_up(lead + length, kPerVector);
    const u32 share = kClustered ? divide_up(vectors, 8 * p.plan.cluster) * 8 : vectors;
    first = lesser(Cluster::rank() * share, vectors);
    last = lesser(first + share, vectors);
    whole_first = greater(first, u32(lead != 0));
    whole_last = greater(whole_first, lesser(last, (lead + length) / kPerVector));
  }

  // How many winners there are.
  DEVICE u32 need() const { return lesser(k, length); }

  DEVICE bool is_whole(u32 vector) const { return vector - whole_first < whole_last - whole_first; }

  // One warp asks L2 for the start of the share.
  DEVICE void prefetch(u32 count) const {
    constexpr u32 kRun = 1024;
    const u32 stop = lesser(whole_first + count, whole_last);
#pragma unroll 1
    for (u32 from = whole_first + lane() * kRun; from < stop; from += 32 * kRun) {
      ptx::prefetch(base + from, lesser(kRun, stop - from));
    }
  }

  // Calls f(i, address) for the whole ones among the kVectors vectors from + i * step.
  template <class F>
  DEVICE void each_whole(u32 from, u32 step, F f) const {
    const Vec* address = base + from;
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) {
      if (is_whole(from + i * step)) f(i, address + i * step);
    }
  }

  // Gives the others among those vectors their drafts: an edge's, or kAbsent.
  DEVICE void complete(Vec (&drafts)[kVectors], u32 from, u32 step) const {
    if (from >= whole_first && from + (kVectors - 1) * step < whole_last) return;
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) {
      const u32 vector = from + i * step;
      if (!is_whole(vector))
        drafts[i] = vector < last ? header().edges[vector != 0] : absent_vector();
    }
  }
};

// Starts a block, and returns its row once the kernel before is done.
//
// The first wave of blocks may start while that kernel still runs. Each uses the time to guess
// its window, and to fetch into L2, which stays coherent: first what `prefetch(row)` asks for.
template <class Prefetch>
DEVICE Row open_row(const Params& p, Prefetch prefetch) {
  Cluster::open(p);
  const bool early = Cluster::row() < p.plan.wave;
  Window guess = {0, p.columns};
  if (early && p.windowed) guess = p.window<true>(Cluster::row());
  Row row(p, Cluster::row(), guess);
  if (early) prefetch(row);
  if (ptx::thread() < 32) {
    clear_bins();
    if (early) row.prefetch(p.plan.lookahead);
  }
  Cluster::await_open();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (p.windowed) {
    const Window window = p.window(Cluster::row());
    if (window.from != guess.from || window.to != guess.to) row = Row(p, Cluster::row(), window);
  }
  return row;
}

// Fills in the header. Call it with the first loads in flight, so that the latencies overlap.
DEVICE void prepare_row(const Params& p, const Row& row, Codec codec) {
  const u32 thread = ptx::thread();
  if (thread < 2 * kPerVector && (row.lead | row.length % kPerVector)) {
    const u32 place =
        (thread < kPerVector ? 0 : row.vectors - 1) * kPerVector + thread % kPerVector;
    const bool inside = place - row.lead < row.length;
    reinterpret_cast<Bits*>(header().edges)[thread] =
        inside ? codec.draft(ptx::load(row.data + (row.origin + place))) : kAbsent;
  }
  prepare_slots(p, Cluster::row());
  ptx::sync_block();
}
