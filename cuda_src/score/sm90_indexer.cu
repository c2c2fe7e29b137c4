// Indexer scores on Hopper's tensor cores, for 32 or 64 heads of dimension 128.
//
// A producer feeds tiles of 64 keys through a ring in shared memory. Each warpgroup multiplies them
// by a set of heads, and while one weighs its products, the others keep the tensor cores busy.
// Warpgroups with the same set take the tiles in turn.
#include "arch/sm90a.cuh"
#include "score/threshold.cuh"

constexpr u32 kHeads = HEADS, kBlockQueries = QUERIES;
// With few queries, a block has small sets and needs under half of a multiprocessor. The next
// block, or the selection, can then start beside it.
constexpr bool kFew = kBlockQueries * kHeads <= 128;
constexpr u32 kSetHeads = kFew ? 64 : 128, kOwnHeads = kSetHeads / 4;
constexpr u32 kSetQueries = kSetHeads / kHeads, kSets = kBlockQueries / kSetQueries;
constexpr u32 kWarpgroups = kFew ? 2 : kSets, kConsumers = 128 * kWarpgroups;
constexpr u32 kTurns = kWarpgroups / kSets;
constexpr u32 kSlabs = kOperandBytes;  // of 128 bytes, in a key or a head
constexpr u32 kStages = 8 / kSlabs;
constexpr u32 kCandidates = 16 / kSlabs;
static_assert(kStages % kTurns == 0 && kStages % 4 == 0);

using BlockWork = Work<kBlockQueries, kPageKeys>;

struct alignas(8) Passed {
  float score;
  u32 column;
};

struct Shared {
  alignas(1024) Vec keys[kStages][kSlabs][kPageKeys][8];
  alignas(1024) Vec heads[kSets][kSlabs][kSetHeads][8];
  // Each thread's scores that passed the threshold. Listing them takes a trip to L2, so it is put
  // off.
  Passed candidates[kThresholded ? kCandidates : 1][kConsumers];
  float scales[kStages][kPageKeys];
  u32 exists[kStages];  // whether the stage's page does
  Ring<kStages> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

// While the kernel before still runs, one warp guesses the block's first pages and fetches them
// into L2, which stays coherent.
DEVICE void prefetch_pages(const ScoreParams& p) {
  const Work<kBlockQueries, kPageKeys, true> guess(p);
  if (lane() >= lesser(guess.tiles, kStages)) return;
  const u32 page = ptx::peek(p.table.at<u32>(guess.sequence, guess.first_tile + lane()));
  constexpr u32 kPageVectors = kPageKeys * (128 + sizeof(float)) / sizeof(Vec);
  if (exists(p, page)) ptx::prefetch(p.k.at<Vec>(page), kPageVectors);
}

// The producer's four warps take the tiles in turn.
DEVICE void produce(const ScoreParams& p, const BlockWork& work) {
  const auto pages_from = [&](u32 first) {  // a lane for each of this warp's tiles
    const u32 tile = first + 4 * lane();
    return tile < work.tiles ? page_of(p, work.sequence, work.column(tile)) : 0;
  };
  const u32 keys = p.keys();
  u32 pages = 0, next_pages = pages_from(warp() % 4);
#pragma unroll 1
  for (u32 i = warp() % 4; i < work.tiles; i += 4) {
    if (i % 128 < 4) {
      pages = next_pages;
      next_pages = pages_from(i + 128);
    }
    const u32 stage = i % kStages, column = work.column(i);
    const u32 page = lesser(ptx::from_lane(pages, i / 4 % 32), p.pages),
              key = key_in_page(p, column);
    u64* full = shared().ring.await_empty(i);
#pragma unroll
    for (u32 j = 0; j < kPageKeys; j += 32) {
      if (p.scale && exists(p, page) && column + j + lane() < keys) {
        ptx::copy_float_async(&shared().scales[stage][j + lane()],
                              p.scale.at<float>(page, key + j + lane()));
      }
    }
    ptx::arrive_after_copies(full);
    if (lane() == 0) {
      if (!kThresholded) shared().exists[stage] = exists(p, page);
      ptx::mbarrier_expect(full, sizeof shared().keys[0]);
      // Keys that few queries read would only push the scores out of L2.
#pragma unroll
      for (u32 slab = 0; slab < kSlabs; ++slab) {
        ptx::tma_load(shared().keys[stage][slab], p.key_map, 128 * slab, key, page, full, kFew);
      }
    }
  }
  ptx::await_copies();
}

// A thread's products are a quarter of a set's heads, the same for every lane with its lane % 4.
// The heads are laid out so that those belong to one query, which spares most sums across lanes:
// a quarter has 32 neighbouring heads, or in a small set, every other one of 32.
DEVICE u32 first_head(u32 quarter) { return kFew ? quarter / 2 * 32 + quarter % 2 : quarter * 32; }
DEVICE u32 query_of(u32 set, u32 quarter) {
  return set * kSetQueries + first_head(quarter) / kHeads;
}
DEVICE u32 head_of(u32 quarter, u32 i) { return first_head(quarter) % kHeads + (kFew ? 2 * i : i); }

DEVICE void load_heads(const ScoreParams& p, const BlockWork& work) {
#pragma unroll 4
  for (u32 i = ptx::thread(); i < kSets * kSlabs * kSetHeads * 8; i += kConsumers) {
    const u32 piece = i % 8, row = i / 8 % kSetHeads, part = i / 8 / kSetHeads;
    const u32 slab = part % kSlabs, set = part / kSlabs;
    const u32 quarter = row / 2 % 4, query = work.query + query_of(set, quarter);
    const Vec* head = p.q.at<Vec>(work.sequence, query, head_of(quarter, row / 8 * 2 + row % 2));
    Vec* slot = &shared().heads[set][slab][row][piece ^ row % 8];
    if (query < p.queries) {
      ptx::copy_vector_async(slot, head + 8 * slab + piece);
    } else {
      *slot = Vec{};
    }
  }
}

// A thread has products of two keys, 8 apart. If it has all of their heads it finishes both, and
// otherwise it and its neighbour finish one each.
constexpr u32 kOwnKeys = kOwnHeads == kHeads ? 2 : 1;
DEVICE bool takes_second_key() { return kOwnKeys == 1 && lane() % 2; }

// Sets of both sizes add in one order: the even heads of each 32, the odd ones, then those sums.
DEVICE void weigh(const float (&dots)[2 * kOwnHeads], const float (&weights)[kOwnHeads],
                  float (&sums)[2]) {
  float chains[2][2] = {};
#pragma unroll
  for (u32 j = 0; j < 2 * kOwnHeads; ++j) {
    chains[j / 2 % 2][kFew ? 0 : j % 2] += weights[j / 4 * 2 + j % 2] * ptx::relu(dots[j]);
  }
#pragma unroll
  for (u32 h = 0; h < 2; ++h) sums[h] = kFew ? chains[h][0] : chains[h][0] + chains[h][1];
  if constexpr (kOwnKeys == 1) {
    const bool second = takes_second_key();
    sums[0] = (second ? sums[1] : sums[0]) + ptx::across_lanes(second ? sums[0] : sums[1], 1);
    if constexpr (kHeads == 4 * kOwnHeads) sums[0] += ptx::across_lanes(sums[0], 2);
  }
}

DEVICE void list_backlog(const ScoreParams& p, u32 query, u32 count) {
  const u32 slot = count ? reserve(p, query, count) : 0;
#pragma unroll 1
  for (u32 i = 0; i < count; ++i) {
    const Passed passed = shared().candidates[i][ptx::thread()];
    list(p, query, slot + i, passed.score, passed.column);
  }
}

DEVICE void consume(const ScoreParams& p, const BlockWork& work, u32 warpgroup) {
  load_heads(p, work);
  const u32 set = warpgroup % kSets, quarter = lane() % 4;
  const u32 query = work.query + query_of(set, quarter);
  const bool is_twin = kHeads == 4 * kOwnHeads && quarter >= 2;  // of a lane with the same sums
  const Window window = is_twin ? Window{} : window_of(p, work.sequence, query);
  Threshold threshold(p, query);
  float weights[kOwnHeads];
#pragma unroll
  for (u32 i = 0; i < kOwnHeads; ++i) {
    const float* weight = p.weights.at<float>(work.sequence, query, head_of(quarter, i));
    weights[i] = query < p.queries ? ptx::load(weight) : 0;
  }
  ptx::await_copies();
  ptx::publish_shared();
  ptx::sync_first(kConsumers);

  const u32 key = warp() % 4 * 16 + lane() / 4 + 8 * takes_second_key();
  const u32 stop = work.column(work.tiles);
  float* scores = p.scores.at<float>(work.sequence, query);
  float dots[2 * kOwnHeads] = {};
  u32 stage = warpgroup / kSets, parity = 0, held = 0;
#pragma unroll 1
  for (u32 first = work.column(stage); first < stop; first += kTurns * kPageKeys) {
    shared().ring.await_full(stage, parity);
#pragma unroll
    for (u32 slab = 0; slab < kSlabs; ++slab) {
      ptx::multiply<kOperand>(dots, shared().keys[stage][slab], shared().heads[set][slab], slab);
    }
    if (kThresholded && ptx::ballot(held > kCandidates - kOwnKeys))
      list_backlog(p, query, held), held = 0;
    threshold.reach(first);
    const bool real = kThresholded || shared().exists[stage];
    float scales[kOwnKeys];
#pragma unroll
    for (u32 h = 0; h < kOwnKeys; ++h)
      scales[h] = p.scale ? shared().scales[stage][key + 8 * h] : 1;
    ptx::await_products<0>(dots);
    shared().ring.release(stage);

    float sums[2];
    weigh(dots, weights, sums);
#pragma unroll
    for (u32 h = 0; h < kOwnKeys; ++h) {
      const u32 column = first + key + 8 * h;
      const float score = sums[h] * scales[h];
      if constexpr (!kThresholded) {
        if (window.holds(column)) scores[column] = real ? score : minus_infinity();
      } else if (window.holds(column) & threshold.passes(score, p.flip)) {
        shared().candidates[held++][ptx::thread()] = {score, column};
      }
    }
    if ((stage += kTurns) >= kStages) {
      stage -= kStages;
      parity ^= 1;
    }
  }
  if (kThresholded) list_backlog(p, query, held);
}

BOUNDED_KERNEL(sm90_indexer, ScoreParams, kConsumers + 128, kFew ? 2 : 1) {
  if (ptx::thread() == 0) {
    ptx::check_shared_memory();
    ptx::prefetch_map(p.key_map);
    shared().ring.open(32 + 1, 4 * kSets);  // each lane's scales, and the keys
  }
  if (kFew && p.table && warp() == 1) prefetch_pages(p);
  ptx::sync_block();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const BlockWork work(p);
  const u32 warpgroup = ptx::warp_min(ptx::thread() / 128);
  if (warpgroup == kWarpgroups) {
    if constexpr (!kFew) ptx::give_registers<32>();
    produce(p, work);
  } else {
    if constexpr (!kFew) ptx::take_registers<112>();
    if (work.tiles) consume(p, work, warpgroup);
    work.finish(p, kConsumers);
  }
}
