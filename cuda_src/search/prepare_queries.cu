// Puts each query into the frame as float16, and starts its Notes. A warp takes a query.
#include "search/bound.cuh"

constexpr Dtype kType = Dtype::QUERIES;

// A query's own, unless distances are measured.
DEVICE u32 extent_of(const SearchParams& p, u32 query) {
  u32 extent = 0;
#pragma unroll 8
  for (u32 d = lane(); d < p.queries.dimensions; d += 32) {
    extent = greater(extent, magnitude_bits(p.queries.element<kType>(query, d)));
  }
  return ptx::warp_max(extent);
}

KERNEL(prepare_queries, SearchParams) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const u32 query = ptx::block() * (ptx::threads() / 32) + warp();
  if (query >= p.queries.count) return;
  const float key_scale = ptx::load(&Frame::of(p)->scale);
  const u32 extent = p.metric == Metric::l2 ? ~0u : extent_of(p, query);
  const float scale = p.metric == Metric::l2 ? key_scale : extent ? scale_for(extent) : 1;
  u32* operand = p.operands.at<u32>(query);
  float squares = 0;
#pragma unroll 4
  for (u32 pair = lane(); pair < p.padded() / 2; pair += 32) {
    float y[2];
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      const u32 d = 2 * pair + i;
      const float own = d < p.queries.dimensions ? p.queries.element<kType>(query, d) : 0;
      y[i] = ptx::fused(own, scale, ptx::load(Frame::of(p)->shifts() + d));
      squares += y[i] * y[i];
    }
    ptx::store(operand + pair, ptx::pack_halves(y[0], y[1]));
  }
  squares = sum_lanes(squares, 5);

  // Outside this range of scales, a direct score might overflow, or lose too much to underflow.
  const float both = scale * key_scale;
  const bool in_range = p.metric == Metric::cosine || (both >= 0x1p-90f && both <= 0x1p90f);
  const bool bounded = in_range && squares <= kLongest;
  if (lane() > 0) return;
  const Margin margin = Bound(p).margin(squares, extent == 0);
  Vec* notes = reinterpret_cast<Vec*>(p.notes_of(query));
  ptx::store(notes, Vec{{0, 0, p.columns, 0}});
  ptx::store(notes + 1, Vec{{bounded ? 0 : p.capacity + 1, ptx::as_bits(margin.reach),
                             ptx::as_bits(margin.slope), ptx::as_bits(margin.floor)}});
}
