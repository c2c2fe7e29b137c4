// Vector search scores without tensor cores: float32, and any GPU, dimension and strides.
// A block multiplies tiles of 256 keys by its queries, a slab of dimensions at a time.
#include "score/metric.cuh"
#include "score/splits.cuh"
#include "score/threshold.cuh"

constexpr u32 kThreads = 256, kTileKeys = 256, kSlab = 32;
constexpr u32 kQueries = QUERIES;  // in a block
// A thread's products. With many queries, each warp has its own; with few, all share them.
constexpr u32 kOwnQueries = lesser(kQueries, 8u), kOwnKeys = kQueries / kOwnQueries;
static_assert(kOwnKeys == 1 || kOwnKeys == kThreads / 32);

struct Shared {
  alignas(16) float queries[kSlab][kQueries + 4];  // padded against bank conflicts
  float keys[kSlab][kTileKeys + 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A slab of kRows vectors on its way to shared memory, where it lies transposed.
template <u32 kRows>
struct Slab {
  static constexpr u32 kStep = kThreads / kSlab, kEach = divide_up(kRows, kStep);
  float held[kEach];

  // Vector r starts at first + r * row_step. All beyond `rows` and `dimensions` is zero.
  DEVICE void load(const u8* first, i64 row_step, i64 step, u32 rows, u32 dimensions) {
    const u32 row = ptx::thread() / kSlab;
    const u8* address = first + row * row_step + lane() * step;
    if (lane() >= dimensions) rows = 0;
#pragma unroll
    for (u32 i = 0; i < kEach; ++i, address += kStep * row_step) {
      held[i] = row + i * kStep < lesser(rows, kRows) ? operand_at(address) : 0;
    }
  }

  template <class Tile>
  DEVICE void store(Tile& tile) const {
#pragma unroll
    for (u32 i = 0; i < kEach; ++i) {
      const u32 row = ptx::thread() / kSlab + i * kStep;
      if (row < kRows) tile[lane()][row] = held[i];
    }
  }
};

BOUNDED_KERNEL(simt_knn, ScoreParams, kThreads, 2) {
  ptx::check_shared_memory();
  ptx::pdl_wait();
  Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
  const Work<kQueries, kTileKeys> work(p);
  const u32 own_query = kOwnKeys == 1 ? 0 : ptx::thread() / 32 * kOwnQueries;
  const u32 own_key = kOwnKeys == 1 ? ptx::thread() : lane();
  for (u32 tile = 0; tile < work.tiles; ++tile) {
    const u32 column = work.column(tile);
    float dots[kOwnQueries][kOwnKeys] = {};
    for (u32 first = 0; first < p.dimensions; first += kSlab) {
      Slab<kQueries> queries;
      Slab<kTileKeys> keys;
      queries.load(p.q.at<u8>(0, work.query, 0, first), p.q.strides[1], p.q.strides[3],
                   p.queries - work.query, p.dimensions - first);
      keys.load(p.k.at<u8>(0, column, first), p.k.strides[1], p.k.strides[2], p.keys() - column,
                p.dimensions - first);
      ptx::sync_block();
      queries.store(shared.queries);
      keys.store(shared.keys);
      ptx::sync_block();
#pragma unroll 4
      for (u32 d = 0; d < kSlab; ++d) {
#pragma unroll
        for (u32 j = 0; j < kOwnKeys; ++j) {
          const float x = shared.keys[d][own_key + 32 * j];
#pragma unroll
          for (u32 i = 0; i < kOwnQueries; ++i) dots[i][j] += shared.queries[d][own_query + i] * x;
        }
      }
    }
#pragma unroll
    for (u32 i = 0; i < kOwnQueries; ++i) {
      const u32 query = work.query + own_query + i, end = window_of(p, 0, query).to;
      const float term = query_term(p, query);
      Threshold threshold = threshold_of(p, query);
      threshold.reach(column);
#pragma unroll
      for (u32 j = 0; j < kOwnKeys; ++j) {
        const u32 key = column + own_key + 32 * j;
        if (key >= end) continue;
        const float key_term = kHasTerms ? ptx::load(p.key_terms.at<float>(0, key)) : 0;
        emit(p, 0, query, threshold, score_of(closeness(dots[i][j], key_term), term), key);
      }
    }
  }
  note_windows(p);
}
