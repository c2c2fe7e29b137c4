// Chooses the frame from a few points. Any frame gives the same results, so this only has to be
// deaf to outliers. One block, with a warp for each of those points.
#include "search/bound.cuh"

constexpr u32 kGroup = 8, kSampled = 3 * kGroup;

DEVICE float finite_or_zero(float x) { return magnitude_bits(x) < 0x7f800000 ? x : 0; }

DEVICE float sampled(const SearchParams& p, u32 which, u32 dimension) {
  return finite_or_zero(p.points.element<Dtype::POINTS>(
      u64(2 * which + 1) * p.points.count / (2 * kSampled), dimension));
}

// The median of three means.
DEVICE float centre(const SearchParams& p, u32 dimension) {
  float means[3] = {};
#pragma unroll
  for (u32 i = 0; i < kSampled; ++i) means[i % 3] += sampled(p, i, dimension) / kGroup;
  return greater(lesser(means[0], means[1]), lesser(greater(means[0], means[1]), means[2]));
}

BOUNDED_KERNEL(frame, SearchParams, 32 * kSampled, 1) {
  ptx::check_shared_memory();
  await_inputs();
  u32* extents = reinterpret_cast<u32*>(ptx::shared_memory());
  float* centres = reinterpret_cast<float*>(extents + 32);
  const u32 dimensions = p.points.dimensions;
  for (u32 d = ptx::thread(); d < p.padded(); d += ptx::threads()) {
    centres[d] = p.metric == Metric::l2 && d < dimensions ? centre(p, d) : 0;
  }
  ptx::sync_block();
  u32 extent = 0;
  each_loaded<12>(
      lane(), dimensions, 32, [&](u32 d) { return sampled(p, warp(), d); },
      [&](u32 d, float x) { extent = greater(extent, magnitude_bits(x - centres[d])); });
  extent = ptx::warp_max(extent);
  if (lane() == 0) extents[warp()] = extent;
  ptx::sync_block();

  // The median of the extents that are not zero.
  const u32 lane_extent = lane() < kSampled ? extents[lane()] : 0;
  u32 above = 0;
  for (u32 i = 0; i < kSampled; ++i) above += extents[i] > lane_extent;
  const u32 half = ptx::popcount(ptx::ballot(lane_extent)) / 2;
  const u32 median = ptx::warp_min(lane_extent && above <= half ? lane_extent : ~0u);
  const float scale = median == ~0u ? 1 : scale_for(median);
  if (ptx::thread() == 0) ptx::store(&Frame::of(p)->scale, scale);
  for (u32 d = ptx::thread(); d < p.padded(); d += ptx::threads()) {
    ptx::store(Frame::of(p)->shifts() + d, finite_or_zero(-centres[d] * scale));
  }
}
