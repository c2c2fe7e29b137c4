// Indexer scores without tensor cores, for more heads or dimensions than their kernels hold.
// Each query has `splits` blocks, which share its tiles of keys. A thread takes one key of a tile.
#include "score/indexer.cuh"
#include "score/threshold.cuh"

constexpr u32 kThreads = 256;
constexpr u32 kHeads = 16, kDimensions = 128;  // of the query, in shared memory at once
static_assert(kHeads * kDimensions * sizeof(float) <= SHARED_BYTES);

// Element d of the vector with these indices.
template <class Array, class... Index>
DEVICE float element(const Array& items, const Array& scales, u32 d, Index... index) {
  const float x = operand_at(items.template at<u8>(index..., d / kPerItem), d % kPerItem);
  if (!kBlockScaled || !scales) return x;
  const u32 byte = ptx::load(scales.template at<u8>(index..., d / kScaleBlock));
  return x * ptx::widen<Dtype::bfloat16>(scale_bits(byte));
}

// The sum over the heads for one key, which need not exist. The whole block must call it.
DEVICE float weighted_sum(const ScoreParams& p, u32 sequence, u32 query, Place place) {
  auto& tile = *reinterpret_cast<float (*)[kDimensions][kHeads]>(ptx::shared_memory());
  const u32 dimensions = p.dimensions * kPerItem;
  float sum = 0;
  for (u32 head = 0; head < p.heads; head += kHeads) {
    float dots[kHeads] = {};
    for (u32 first = 0; first < dimensions; first += kDimensions) {
      const u32 count = lesser(kDimensions, dimensions - first);
      ptx::sync_block();
      for (u32 i = ptx::thread(); i < count * kHeads; i += ptx::threads()) {
        const u32 d = i / kHeads, h = i % kHeads;
        tile[d][h] =
            head + h < p.heads ? element(p.q, p.q_scale, first + d, sequence, query, head + h) : 0;
      }
      ptx::sync_block();
      for (u32 d = 0; place.exists(p) && d < count; ++d) {
        const float x = element(p.k, p.scale, first + d, place.page, place.key(p));
#pragma unroll
        for (u32 h = 0; h < kHeads; ++h) dots[h] += tile[d][h] * x;
      }
    }
#pragma unroll
    for (u32 h = 0; h < kHeads; ++h) {
      if (head + h >= p.heads) break;
      sum += weight_at(p, sequence, query, head + h) * ptx::relu(dots[h]);
    }
  }
  return sum;
}

KERNEL(simt_indexer, ScoreParams) {
  if (is_idle(p.needed)) return;
  ptx::check_shared_memory();
  ptx::pdl_wait();
  const u32 rows = p.sequences * p.queries, row = ptx::block() % rows, split = ptx::block() / rows;
  const u32 sequence = row / p.queries, query = row % p.queries;
  const Window window = window_of(p, sequence, query);
  const Window span = p.candidates ? Window{0, p.slots} : window;
  const u32 first = span.from / kThreads,
            stop = span.length() ? divide_up(span.to, kThreads) : first;
  const u32 each = divide_up(stop - first, p.splits), from = first + split * each;
  const Locator locate(p, sequence, query, window);
  Threshold threshold = threshold_of(p, query);
  for (u32 tile = from; tile < lesser(from + each, stop); ++tile) {
    const u32 slot = tile * kThreads + ptx::thread();
    const Place place = locate(slot);
    float score = weighted_sum(p, sequence, query, place);
    if (!place.exists(p)) {
      score = minus_infinity();
    } else if (p.scale && !kBlockScaled) {
      score *= ptx::load(p.scale.at<float>(place.page, place.key(p)));
    }
    threshold.reach(tile * kThreads);
    if (!kThresholded) {
      float* scores = scores_of(p, sequence, query, window);
      put_score(p, sequence, query, window, scores, slot, place.column, score);
    } else if (window.holds(slot) && threshold.passes(flipped(score, p.flip))) {
      list(p, query, reserve(p, query, 1), score, slot);
    }
  }
  note_windows(p);
}
