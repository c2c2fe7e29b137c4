// Indexer scores without tensor cores: any GPU, head count, dimension and strides.
//   score[i, j] = scale[j] * sum over h of weights[i, h] * relu(dot(q[i, h], k[j]))
// A block takes one query, and each of its threads one key at a time.
#include "score/threshold.cuh"

constexpr u32 kThreads = 256;
constexpr u32 kHeads = 16, kDimensions = 128;  // of the query, in shared memory at once
static_assert(kHeads * kDimensions * sizeof(float) <= SHARED_BYTES);

// The sum over the heads for one key, or for none if it is null. The whole block must call it.
DEVICE float weighted_sum(const ScoreParams& p, u32 sequence, u32 query, const u8* key) {
  auto& tile = *reinterpret_cast<float (*)[kDimensions][kHeads]>(ptx::shared_memory());
  float sum = 0;
  for (u32 head = 0; head < p.heads; head += kHeads) {
    float dots[kHeads] = {};
    for (u32 first = 0; first < p.dimensions; first += kDimensions) {
      const u32 count = lesser(kDimensions, p.dimensions - first);
      ptx::sync_block();
      for (u32 i = ptx::thread(); i < count * kHeads; i += ptx::threads()) {
        const u32 d = i / kHeads, h = i % kHeads;
        tile[d][h] =
            head + h < p.heads ? operand_at(p.q.at<u8>(sequence, query, head + h, first + d)) : 0;
      }
      ptx::sync_block();
      for (u32 d = 0; key && d < count; ++d) {
        const float x = operand_at(key + (first + d) * p.k.strides[2]);
#pragma unroll
        for (u32 h = 0; h < kHeads; ++h) dots[h] += tile[d][h] * x;
      }
    }
#pragma unroll
    for (u32 h = 0; h < kHeads; ++h) {
      if (head + h < p.heads)
        sum += ptx::load(p.weights.at<float>(sequence, query, head + h)) * ptx::relu(dots[h]);
    }
  }
  return sum;
}

KERNEL(simt_indexer, ScoreParams) {
  ptx::check_shared_memory();
  ptx::pdl_wait();
  const Work<1, kThreads> work(p);
  const Window window = window_of(p, work.sequence, work.query);
  Threshold threshold(p, work.query);
  for (u32 tile = 0; tile < work.tiles; ++tile) {
    const u32 column = work.column(tile) + ptx::thread(), key = key_in_page(p, column);
    const u32 page = window.holds(column) ? page_of(p, work.sequence, column) : p.pages;
    const u8* vector = exists(p, page) ? p.k.at<u8>(page, key) : nullptr;
    const float sum = weighted_sum(p, work.sequence, work.query, vector);
    float score = minus_infinity();
    if (exists(p, page)) score = sum * (p.scale ? ptx::load(p.scale.at<float>(page, key)) : 1);
    threshold.reach(work.column(tile));
    if (window.holds(column)) emit(p, work.sequence, work.query, threshold, score, column);
  }
  work.finish(p, kThreads);
}
