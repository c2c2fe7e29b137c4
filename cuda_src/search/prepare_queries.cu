// Puts each query into the frame as float16, and starts its Notes. A warp takes a query.
#include "search/bound.cuh"

constexpr Dtype kType = Dtype::QUERIES;

// The largest magnitude in a query, which sets its scale. For L2 distances, the corpus's scale is
// used.
DEVICE u32 extent_of(const SearchParams& p, u32 query) {
  u32 extent = 0;
  each_loaded<24>(
      lane(), p.queries.dimensions, 32, [&](u32 d) { return p.queries.element<kType>(query, d); },
      [&](u32, float x) { extent = greater(extent, magnitude_bits(x)); });
  return ptx::warp_max(extent);
}

KERNEL(prepare_queries, SearchParams) {
  await_inputs();
  const u32 query = ptx::block() * (ptx::threads() / 32) + warp();
  if (query >= p.queries.count) return;
  for (u32 d = 32 * lane(); d < p.padded(); d += 32 * 32)
    ptx::prefetch_line(reinterpret_cast<u8*>(Frame::of(p)->shifts() + d));
  const float point_scale = ptx::load(&Frame::of(p)->scale);
  const u32 extent = p.metric == Metric::l2 ? ~0u : extent_of(p, query);
  const float scale = p.metric == Metric::l2 ? point_scale : extent ? scale_for(extent) : 1;
  u32* operand = p.operands.at<u32>(query);
  float squares = 0;
  const auto framed = [&](u32 d) {
    const float element = d < p.queries.dimensions ? p.queries.element<kType>(query, d) : 0;
    return ptx::fused(element, scale, ptx::load(Frame::of(p)->shifts() + d));
  };
  each_loaded<6>(
      lane(), p.padded() / 2, 32, [&](u32 i) { return Pair{framed(2 * i), framed(2 * i + 1)}; },
      [&](u32 i, Pair y) {
        squares += y.first * y.first + y.second * y.second;
        ptx::store(operand + i, ptx::pack<Dtype::float16>(y.first, y.second));
      });
  squares = sum_lanes(squares, 5);

  // Outside this range of scales, a direct score might overflow, or lose too much to underflow.
  const float both = scale * point_scale;
  const bool in_range = p.metric == Metric::cosine || (both >= 0x1p-90f && both <= 0x1p90f);
  const bool bounded = in_range && squares <= kLongest;
  if (lane() > 0) return;
  const Margin margin = Bound(p).margin(squares, extent == 0);
  Vec* notes = reinterpret_cast<Vec*>(p.notes_of(query));
  ptx::store(notes, Vec{{0, 0, p.columns, 0}});
  ptx::store(notes + 1, Vec{{bounded ? 0 : p.capacity + 1, ptx::as_bits(margin.reach),
                             ptx::as_bits(margin.slope), ptx::as_bits(margin.floor)}});
}
