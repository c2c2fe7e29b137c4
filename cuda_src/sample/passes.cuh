// Passes of a cluster over a whole row. Each block reads its share, and all learn the outcome.
#pragma once

#include "sample/settings.cuh"
#include "sample/weights.cuh"
#include "topk/cluster.cuh"

// The sampler's own header, which follows the selection's in shared memory.
struct SampleHeader {
  Vec notes[2][16];  // one from each block. The two sets and mbarriers are used in turn.
  Vec warps[32];
  u64 mbarriers[2];
  u64 spot[2];  // see RunningSum
  Number settings[kSettings];
  u32 listed;  // see Search
};

constexpr u32 kSampleHeaderBytes = 1280;
static_assert(sizeof(SampleHeader) <= kSampleHeaderBytes);

DEVICE SampleHeader& sample_header() { return *shared_at<SampleHeader>(HEADER_BYTES); }

// Sums 64-bit numbers in three parts, each small enough that the warp's sum cannot overflow.
DEVICE u64 wide_warp_sum(u64 x) {
  u64 sum = 0;
#pragma unroll
  for (u32 shift = 0; shift < 64; shift += 22)
    sum += u64(ptx::warp_sum(u32(x >> shift) % (1 << 22))) << shift;
  return sum;
}

// Every thread of the cluster takes part in every call.
class Passes {
 public:
  struct State {
    u32 trades, backwards;
  };

  // Initialises the mbarriers. It must come before Cluster::open.
  static DEVICE void open() {
    if (kClustered && ptx::thread() == 0)
      for_each(sample_header().mbarriers, [](u64& each) { ptx::mbarrier_init(&each); });
  }

  // Waits for the other blocks' `open`. Call it once before the first `trade`, unless a selection
  // has already waited.
  static DEVICE void await_open() {
    if constexpr (kClustered) ptx::cluster_wait();
  }

  DEVICE explicit Passes(const Params& p)
      : group(BlockGroup::whole_cluster(p)),
        columns(p.columns),
        data_(p.input_row<Bits>(group.row)) {
    const u32 lines = divide_up(columns + kPerVector, kPerLine);
    run_ = divide_up(lines, group.blocks.value * (ptx::threads() / 32)) * kPerLine;
  }

  // Calls f(bits, column) for this thread's tokens. A pass starts where the one before has ended,
  // which is the part that L2 still holds.
  template <u32 kAtOnce = 4, class F>  // vectors in flight
  DEVICE void each_token(F f) {
    constexpr u32 kTile = 32 * kAtOnce;
    const Window run = warp_columns();
    const u32 unaligned = -reinterpret_cast<u64>(data_ + run.from) % sizeof(Vec) / sizeof(Bits);
    const u32 lead = lesser(unaligned, run.length()), start = run.from + lead;
    const u32 vectors = (run.to - start) / kPerVector, tiles = divide_up(vectors, kTile);
    const Vec* base = reinterpret_cast<const Vec*>(data_ + start);
    state.backwards = !state.backwards;
    const u32 step = state.backwards ? -kTile : kTile;
#pragma unroll 1
    for (u32 from = state.backwards ? (tiles - 1) * kTile : 0; from < vectors; from += step) {
      const u32 first = from + lane(), next = from + step;
      Vec raw[kAtOnce];
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i)
        raw[i] = ptx::load_vector_once(base + lesser(first + 32 * i, vectors - 1));
      if (lane() == 0 && next < vectors) ptx::prefetch(base + next, lesser(kTile, vectors - next));
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        if (first + 32 * i >= vectors) break;
#pragma unroll
        for (u32 j = 0; j < kPerVector; ++j) {
          f(raw[i].word[j / kPerWord] >> j % kPerWord * kKeyBits,
            start + (first + 32 * i) * kPerVector + j);
        }
      }
    }
    const u32 edge = run.from + lane() + (lane() < lead ? 0 : vectors * kPerVector);
    if (edge < run.to) f(ptx::load(data_ + edge), edge);
  }

  // Gives lane r the `note` of block r, and the other lanes `absent`. It is a barrier. In a cluster
  // it calls send(mbarrier) for more remote stores, and awaits `bytes` of those.
  //
  // A block can start trade t + 2 only once it has everyone's note of t + 1, which each sends after
  // it has finished with t. So what a trade stores to must be free from the trade before.
  template <class Send>
  DEVICE Vec trade(const Vec& note, const Vec& absent, u32 bytes, Send send) {
    ptx::sync_block();
    if constexpr (kClustered) {
      u64* mbarrier = &sample_header().mbarriers[state.trades % 2];
      Vec* notes = sample_header().notes[state.trades % 2];
      if (ptx::thread() == 0)
        ptx::mbarrier_expect(mbarrier, bytes + group.blocks.value * sizeof(Vec));
      if (ptx::thread() < group.blocks.value)
        ptx::store_remote(ptx::thread(), notes + group.rank, note, mbarrier);
      send(mbarrier);
      ptx::mbarrier_wait(mbarrier, state.trades++ / 2);
      return lane() < group.blocks.value ? notes[lane()] : absent;
    }
    return lane() == 0 ? note : absent;
  }

  DEVICE Vec trade(const Vec& note, u32 absent) {
    return trade(note, {{absent, absent, absent, absent}}, 0, [](u64*) {});
  }

  // Adds up one number from each block.
  DEVICE u64 sum_blocks(u64 x) {
    const Vec note = trade({{u32(x), u32(x >> 32)}}, 0);
    return wide_warp_sum(u64(note.word[1]) << 32 | note.word[0]);
  }

  const BlockGroup group;
  const u32 columns;
  State state = {};

 private:
  static constexpr u32 kPerLine = 8 * kPerVector;

  // Each warp reads one run of columns, which follows that of the warp before.
  DEVICE Window warp_columns() const {
    const i64 lead = reinterpret_cast<u64>(data_) % sizeof(Vec) / sizeof(Bits);
    const i64 from = i64(group.rank * (ptx::threads() / 32) + warp()) * run_ - lead;
    return Window::clamped(from, from + run_, columns);
  }

  const Bits* const data_;
  u32 run_;
};
