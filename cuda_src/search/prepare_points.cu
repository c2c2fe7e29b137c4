// Puts points into the frame as float16, and writes their terms. A part of a warp takes a point.
#include "search/bound.cuh"

constexpr Dtype kPoints = Dtype::POINTS;
constexpr u32 kEach = kElements<kPoints>, kHeld = 4;  // elements to a Vec, and those to a lane

// Stores the elements from `first` on, as far as the row goes. It has a multiple of 8.
DEVICE void put(const SearchParams& p, u32 point, u32 first, const float (&x)[kEach],
                float factor) {
  u16* row = reinterpret_cast<u16*>(p.halves.address + point * p.halves.stride) + first;
  const auto word = [&](u32 i) {
    return factor == 0 ? 0 : ptx::pack<Dtype::float16>(x[i] * factor, x[i + 1] * factor);
  };
#pragma unroll
  for (u32 i = 0; i < kEach; i += 8) {
    if (first + i >= p.halves.dimensions) break;
    if constexpr (kEach == 4) {
      ptx::store(reinterpret_cast<u64*>(row), u64(word(2)) << 32 | word(0));
    } else {
      ptx::store(reinterpret_cast<Vec*>(row + i),
                 Vec{{word(i), word(i + 2), word(i + 4), word(i + 6)}});
    }
  }
}

BOUNDED_KERNEL(prepare_points, SearchParams, 256, 4) {
  await_inputs();
  const u32 lanes = 1 << p.lane_shift, member = lane() & (lanes - 1);
  const u32 point = (u64(ptx::block()) * ptx::threads() + ptx::thread()) >> p.lane_shift;
  const u32 vectors = point < p.points.count ? divide_up(p.halves.dimensions, kEach) : 0;
  const bool allowed = vectors && p.allows(0, p.column(point));
  const float scale = ptx::load(&Frame::of(p)->scale);

  Vec held[kHeld];
  const auto load = [&](u32 first) {
    p.points.load<kPoints>(held, ptx::cache_policy(false),
                           [&](u32 i) { return Place{p.points.row(point), first + i * lanes}; });
  };
  const auto each = [&](u32 first, Framing<kPoints>& framing, auto f) {
#pragma unroll
    for (u32 i = 0, vector = first; i < kHeld; ++i, vector += lanes) {
      if (vector >= vectors) break;
      Vec shifts[kEach / 4] = {};
      const Vec* from = reinterpret_cast<Vec*>(Frame::of(p)->shifts() + vector * kEach);
#pragma unroll
      for (u32 j = 0; j < kEach / 4; ++j) {
        if (p.metric == Metric::l2) shifts[j] = ptx::load_vector(from + j);
      }
      float x[kEach];
      framing.place(held[i], scale, shifts, x);
      f(vector * kEach, x);
    }
  };

  // Only the cosine scales a usual point by its length. For the others, one pass is enough.
  const bool is_unscaled = p.metric != Metric::cosine;
  Framing<kPoints> framing;
  u32 first = member;
#pragma unroll 1
  for (; first < vectors; first += kHeld * lanes) {
    load(first);
    each(first, framing, [&](u32 at, const auto& x) {
      if (is_unscaled) put(p, point, at, x, 1);
    });
  }
  Bound::Point framed = framing.point(Bound(p), p.lane_shift, true);
  if (!allowed) framed = {minus_infinity(), 0};
  if (vectors && member == 0) ptx::store(p.term(p.column(point)), framed.term);
  if (is_unscaled && framed.factor == 1) return;
  // Backwards, since the last part is still held.
#pragma unroll 1
  for (bool is_held = true; first > member; is_held = false) {
    first -= kHeld * lanes;
    if (!is_held) load(first);
    each(first, framing, [&](u32 at, const auto& x) { put(p, point, at, x, framed.factor); });
  }
}
