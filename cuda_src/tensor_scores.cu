// Indexer scores on Hopper's tensor cores, for 32 or 64 heads of dimension 128.
//
// One warp feeds tiles of 64 keys through a ring in shared memory. Three warpgroups multiply them
// by 128 heads each, and while one weighs its products, the others keep the tensor cores busy.
// With many queries, each warpgroup has its own and all share every tile; with few, they share
// the queries and take the tiles in turn.
#include "hopper.cuh"
#include "scoring.cuh"

constexpr u32 kHeads = HEADS;
constexpr u32 kGroups = GROUPS;  // of queries in a block: 1 or kWarpgroups
constexpr u32 kWarpgroups = 3, kConsumers = 128 * kWarpgroups;
constexpr u32 kTurns = kWarpgroups / kGroups;
constexpr u32 kGroupQueries = 128 / kHeads, kBlockQueries = kGroups * kGroupQueries;
constexpr u32 kSlabs = kOperandBytes;  // of 128 bytes, in a key or a head
constexpr u32 kStages = 12 / kSlabs;
static_assert(kStages % kTurns == 0);

struct Shared {
  alignas(1024) Vec keys[kStages][kSlabs][kPageKeys][8];
  alignas(1024) Vec heads[kGroups][kSlabs][128][8];
  float scales[kStages][kPageKeys];
  u32 exists[kStages];  // whether the stage's page does
  u64 full[kStages], empty[kStages];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }
DEVICE u32 lane() { return ptx::thread() % 32; }

// A block's queries, and its part of the tiles that any of their windows touches.
struct Work {
  u32 sequence, query, split, first_tile, tiles;

  DEVICE explicit Work(const Params& p) {
    const u32 each = divide_up(p.queries, kBlockQueries),
              unit = ptx::block() % (p.sequences * each);
    split = ptx::block() / (p.sequences * each);
    sequence = unit / each;
    query = unit % each * kBlockQueries;
    const Window window(p, sequence, query + lane() % kBlockQueries);
    const u32 stop =
        ptx::warp_max(window.length ? divide_up(window.from + window.length, kPageKeys) : 0);
    const u32 start = ptx::warp_min(window.length ? window.from / kPageKeys : stop);
    const u32 share = divide_up(stop - start, p.splits);
    first_tile = lesser(start + split * share, stop);
    tiles = lesser(share, stop - first_tile);
  }
};

DEVICE void produce(const Params& p, const Work& work) {
  const auto pages_from = [&](u32 i) {  // a lane for each tile
    return i + lane() < work.tiles
               ? page_of(p, work.sequence, (work.first_tile + i + lane()) * kPageKeys)
               : 0;
  };
  u32 pages = 0, next_pages = pages_from(0);
  for (u32 i = 0; i < work.tiles; ++i) {
    if (i % 32 == 0) {
      pages = next_pages;
      next_pages = pages_from(i + 32);
    }
    const u32 stage = i % kStages, column = (work.first_tile + i) * kPageKeys;
    const u32 page = lesser(ptx::from_lane(pages, i % 32), p.pages), key = key_in_page(p, column);
    u64* full = &shared().full[stage];
    ptx::await_phase(&shared().empty[stage], (i / kStages & 1) ^ 1);
#pragma unroll
    for (u32 j = lane(); j < kPageKeys; j += 32) {
      if (p.scale.data && exists(p, page) && column + j < p.columns) {
        ptx::copy_float_async(&shared().scales[stage][j], p.scale.at<float>(page, key + j));
      }
    }
    ptx::arrive_after_copies(full);
    if (lane() == 0) {
      shared().exists[stage] = exists(p, page);
      ptx::expect_mail(full, sizeof shared().keys[0]);
      // Keys that few queries read would only push the scores out of L2.
#pragma unroll
      for (u32 slab = 0; slab < kSlabs; ++slab) {
        ptx::copy_box<kGroups == 1>(shared().keys[stage][slab], p.key_map, 128 * slab, key, page,
                                    full);
      }
    }
  }
  ptx::await_copies();
}

// A thread's products are 32 of the 128 columns, the same for every lane with its lane % 4. The
// heads are laid out so that those 32 belong to one query, which spares most sums across lanes.
DEVICE u32 query_of(u32 quarter) { return quarter * 32 / kHeads; }
DEVICE u32 head_of(u32 quarter, u32 i) { return quarter * 32 % kHeads + i; }

DEVICE void load_heads(const Params& p, const Work& work) {
#pragma unroll 4
  for (u32 i = ptx::thread(); i < kGroups * kSlabs * 128 * 8; i += kConsumers) {
    const u32 piece = i % 8, row = i / 8 % 128, slab = i / 1024 % kSlabs, group = i / 1024 / kSlabs;
    const u32 quarter = row / 2 % 4, query = work.query + group * kGroupQueries + query_of(quarter);
    const Vec* head = p.q.at<Vec>(work.sequence, query, head_of(quarter, row / 8 * 2 + row % 2));
    Vec* slot = &shared().heads[group][slab][row][piece ^ row % 8];
    if (query < p.queries) {
      ptx::copy_vector_async(slot, head + 8 * slab + piece);
    } else {
      *slot = Vec{};
    }
  }
}

DEVICE void consume(const Params& p, const Work& work) {
  load_heads(p, work);
  const u32 warpgroup = ptx::warp_min(ptx::thread() / 128), group = warpgroup % kGroups,
            quarter = lane() % 4;
  const u32 query = work.query + group * kGroupQueries + query_of(quarter);
  const Window window(p, work.sequence, query);
  float weights[32];
#pragma unroll
  for (u32 i = 0; i < 32; ++i) {
    weights[i] = query < p.queries
                     ? ptx::load(p.weights.at<float>(work.sequence, query, head_of(quarter, i)))
                     : 0;
  }
  ptx::await_copies();
  ptx::publish_shared();
  ptx::sync_first(kConsumers);

  // With 32 heads a thread finishes two keys, 8 apart. With 64, it and its neighbour finish one
  // each.
  constexpr u32 kOwn = 64 / kHeads;
  const bool odd = kOwn == 1 && lane() % 2;
  const u32 key = ptx::thread() % 128 / 32 * 16 + lane() / 4 + 8 * odd;
  float* scores = p.scores.at<float>(work.sequence, query);
  float dots[64] = {};
  u32 stage = warpgroup / kGroups, parity = 0;
#pragma unroll 1
  for (u32 i = warpgroup / kGroups; i < work.tiles; i += kTurns) {
    ptx::await_phase(&shared().full[stage], parity);
    ptx::begin_products();
#pragma unroll
    for (u32 step = 0; step < 4 * kSlabs; ++step) {
      const u64 a = ptx::matrix(shared().keys[stage][step / 4]) + 2 * (step % 4);
      const u64 b = ptx::matrix(shared().heads[group][step / 4]) + 2 * (step % 4);
      step ? ptx::product<kOperandBytes, true>(dots, a, b)
           : ptx::product<kOperandBytes, false>(dots, a, b);
    }
    const bool real = shared().exists[stage];
    float scales[kOwn];
#pragma unroll
    for (u32 h = 0; h < kOwn; ++h) scales[h] = shared().scales[stage][key + 8 * h];
    ptx::await_products(dots);
    ptx::sync_warp();
    if (lane() == 0) ptx::arrive(&shared().empty[stage]);

    float chains[4] = {};
#pragma unroll
    for (u32 j = 0; j < 64; ++j) chains[j % 4] += weights[j / 4 * 2 + j % 2] * ptx::relu(dots[j]);
    float sums[2] = {chains[0] + chains[1], chains[2] + chains[3]};
    if constexpr (kOwn == 1)
      sums[0] = (odd ? sums[1] : sums[0]) + ptx::from_neighbour(odd ? sums[0] : sums[1]);
#pragma unroll
    for (u32 h = 0; h < kOwn; ++h) {
      const u32 column = (work.first_tile + i) * kPageKeys + key + 8 * h;
      const float score = sums[h] * (p.scale.data ? scales[h] : 1);
      if (window.holds(column)) scores[column] = real ? score : minus_infinity();
    }
    if ((stage += kTurns) >= kStages) {
      stage -= kStages;
      parity ^= 1;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kConsumers + 32, 1)
    tensor_scores(const __grid_constant__ Params p) {
  if (ptx::thread() == 0) {
    ptx::check_shared_memory();
    ptx::prefetch_map(p.key_map);
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      ptx::open_barrier(&shared().full[stage], 32 + 1);  // each lane's scales, and the keys
      ptx::open_barrier(&shared().empty[stage], 4 * kGroups);
    }
    ptx::publish_shared();
  }
  ptx::sync_block();
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const Work work(p);
  if (ptx::thread() >= kConsumers) return produce(p, work);
  if (work.tiles) consume(p, work);
  for (u32 i = 0; p.masks && i < kBlockQueries && work.query + i < p.queries; ++i) {
    mask(p, work.sequence, work.query + i, work.split * kConsumers + ptx::thread(),
         p.splits * kConsumers);
  }
}
