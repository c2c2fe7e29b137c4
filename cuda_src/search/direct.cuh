// The scores that a search returns: float32 sums over the dimensions, in their order.
//
// A block multiplies a point for each thread by its queries, 32 dimensions at a time. A score's
// bits depend on its two vectors alone.
#pragma once

#include "common/block.cuh"
#include "search/params.cuh"

constexpr Dtype kPoints = Dtype::POINTS;
constexpr Metric kMetric = Metric::METRIC;
constexpr u32 kQueries = QUERIES;  // in a block
constexpr u32 kThreads = THREADS, kTilePoints = kThreads, kSlab = 32;
// rescore.cu has L2 fetch whole points up to this length. Longer ones would evict each other, and
// are fetched a step ahead. On an H100, 256 queries on 32K x 8192 float32 take 1.59 ms, and 1.84 ms
// with whole points.
constexpr u32 kWholeDimensions = 2048;

class DirectTile {
 public:
  // A thread's scores. With few queries, it has all of them and one point.
  static constexpr u32 kThreadQueries = kQueries < 64 ? kQueries : 8,
                       kThreadPoints = kQueries / kThreadQueries;
  static_assert(kThreadPoints == 1 || kThreadPoints == kThreads / 32);

  // One query with few points waits for little but its loads, so it stages up to kMostSlabs slabs
  // at once. Their rows of points follow each other.
  static constexpr u32 kMostSlabs = kQueries == 1 ? kThreads / 32 : 1;

  // Rows are padded against bank conflicts. The queries are transposed, so that each stays in one
  // bank of registers, and its sums can take the other.
  struct Memory {
    alignas(16) float points[kTilePoints][kSlab + 4];
    alignas(16) float queries[kMostSlabs * kSlab][kQueries > 4 ? kQueries + 4 : kQueries];
    float lengths[kTilePoints + kQueries];  // points', then queries'; for a second attempt, scales
  };

  DEVICE DirectTile(const SearchParams& p, Memory& memory, u32 first_query, u64 policy)
      : p_(p), memory_(memory), first_query_(first_query), policy_(policy) {}

  // Two lanes that read the same 16 bytes of shared memory take half the time.
  static DEVICE u32 query(u32 i) {
    return (kThreadPoints == 1 ? 0 : (warp() / 2 * 2 + lane() % 2) * kThreadQueries) + i;
  }
  static DEVICE u32 point(u32 j) {
    return kThreadPoints == 1 ? ptx::thread() : warp() % 2 * 128 + lane() / 2 + 16 * j;
  }

  // The whole block scores `count` points, of which point i is the row number(i) of p.points.
  //
  // Where a squared length leaves the range in which a cosine is accurate, a second attempt scales
  // that vector by a power of two.
  template <class Number>
  DEVICE void multiply(u32 count, Number number, Block& block) {
    if (kQueries == 1) point_shift_ = ptx::highest_bit(greater(count, 32u) - 1) + 1;
#pragma unroll 1
    for (bool scaled = false;; scaled = true) {
      sum(count, number, scaled);
      if (kMetric != Metric::cosine) return;
      const float point_scale = ptx::thread() < count ? scale_for(point_squares_) : 1;
      const float query_scale = ptx::thread() < kQueries ? scale_for(query_squares_) : 1;
      const bool again = block.total(!scaled && (point_scale != 1 || query_scale != 1));
      memory_.lengths[ptx::thread()] = again ? point_scale : length_of(point_squares_);
      if (ptx::thread() < kQueries) {
        memory_.lengths[kTilePoints + ptx::thread()] =
            again ? query_scale : length_of(query_squares_);
      }
      ptx::sync_block();
      if (!again) return;
    }
  }

  DEVICE float score(u32 i, u32 j) const {
    if (kMetric != Metric::cosine) return sums_[i][j];
    const float x =
        sums_[i][j] / (memory_.lengths[kTilePoints + query(i)] * memory_.lengths[point(j)]);
    return x > 1 ? 1 : x < -1 ? -1 : x;
  }

 private:
  static constexpr u32 kEach = kElements<kPoints>,
                       kAcross = kSlab / kEach;  // Vecs in a point's slab
  static constexpr u32 kQueryRounds = divide_up(kQueries * kSlab, kThreads);

  struct alignas(16) Four {
    float x[4];
  };

  static DEVICE float scale_for(float squares) {
    return squares > 0x1p80f ? 0x1p-80f : squares < 0x1p-80f ? 0x1p95f : 1;
  }

  static DEVICE float length_of(float squares) {
    return squares == 0 ? 1 : ptx::rounded_root(squares);
  }

  DEVICE Four& four(u32 row, u32 d) const {
    return *reinterpret_cast<Four*>(&memory_.points[row][d]);
  }

  DEVICE float scaled_in(u32 row, float x, bool scaled) const {
    return kMetric == Metric::cosine && scaled ? ptx::fused(x, memory_.lengths[row], 0) : x;
  }

  // Takes the dimensions from `first` on to shared memory.
  template <class Number>
  DEVICE void stage(u32 first, u32 count, Number number, bool scaled) const {
    const auto slab_of = [&](u32 row) { return kQueries == 1 ? row >> point_shift_ : 0; };
    const auto point_of = [&](u32 row) { return row - (slab_of(row) << point_shift_); };
    const auto row = [](u32 i) { return (i * kThreads + ptx::thread()) / kAcross; };
    const u32 across = ptx::thread() % kAcross;
    Vec held[kAcross];
    p_.points.load<kPoints>(held, policy_, [&](u32 i) {
      return Place{point_of(row(i)) < count ? p_.points.row(number(point_of(row(i)))) : nullptr,
                   first / kEach + slab_of(row(i)) * kAcross + across};
    });
    const bool goes_on = first + kSlab < p_.points.dimensions;
    const u32 next = ptx::thread() + (goes_on ? 0 : kTilePoints);
    if (kQueries > 4 && next < count) {
      ptx::prefetch_line(p_.points.row(number(next)) +
                         (goes_on ? first + kSlab : 0) * p_.points.step);
    }
    if (kQueries == 1 && p_.points.dimensions > kWholeDimensions) {
      const u32 point = point_of(ptx::thread());
      const u32 ahead = first + ((kTilePoints >> point_shift_) + slab_of(ptx::thread())) * kSlab;
      if (point < count && ahead < p_.points.dimensions)
        ptx::prefetch_line(p_.points.row(number(point)) + ahead * p_.points.step);
    }
    float theirs[kQueryRounds];
    const auto query = [](u32 i) { return kQueries == 1 ? 0 : warp() * kQueryRounds + i; };
    const u32 dimension = kQueries == 1 ? ptx::thread() : lane();
    const auto load_theirs = [&](auto element) {
#pragma unroll
      for (u32 i = 0; i < kQueryRounds; ++i) {
        const u32 number = lesser(first_query_ + query(i), p_.queries.count - 1);
        const u32 d = first + dimension;
        theirs[i] = query(i) < kQueries && d < p_.queries.dimensions ? element(number, d) : 0;
      }
    };
    if (kPoints == Dtype::float32 || p_.queries.type == kPoints) {
      load_theirs([&](u32 number, u32 d) { return p_.queries.element<kPoints>(number, d); });
    } else {
      load_theirs([&](u32 number, u32 d) { return p_.queries.element<Dtype::float32>(number, d); });
    }
    ptx::sync_block();
#pragma unroll
    for (u32 i = 0; i < kAcross; ++i) {
#pragma unroll
      for (u32 e = 0; e < kEach; e += 4) {
        const auto x = [&](u32 at) {
          return scaled_in(point_of(row(i)), element_of<kPoints>(held[i], e + at), scaled);
        };
        four(row(i), across * kEach + e) = {{x(0), x(1), x(2), x(3)}};
      }
    }
#pragma unroll
    for (u32 i = 0; i < kQueryRounds; ++i) {
      if (query(i) >= kQueries) break;
      memory_.queries[dimension][query(i)] = scaled_in(kTilePoints + query(i), theirs[i], scaled);
    }
    ptx::sync_block();
  }

  static DEVICE void add_squares(float& sum, const Four& values) {
    for_each(values.x, [&](float x) { sum = ptx::fused(x, x, sum); });
  }

  DEVICE void add(u32 slab) {
    const u32 points = slab << point_shift_;
#pragma unroll
    for (u32 d = 0; d < kSlab; d += 4) {
      const auto* queries = memory_.queries + slab * kSlab + d;
      Four ys[kThreadQueries];  // the queries of one dimension, and then of the next
#pragma unroll
      for (u32 at = 0; at < 4 * kThreadQueries; at += 4) {
        ys[at / 4] = *reinterpret_cast<const Four*>(
            &queries[at / kThreadQueries][query(at % kThreadQueries)]);
      }
#pragma unroll
      for (u32 j = 0; j < kThreadPoints; ++j) {
        const Four xs = four(points + point(j), d);
#pragma unroll
        for (u32 at = 0; at < 4 * kThreadQueries; ++at) {
          const u32 i = at % kThreadQueries;
          float x = xs.x[at / kThreadQueries], y = ys[at / 4].x[at % 4];
          if (kMetric == Metric::l2) x = y = ptx::fused(y, -1, x);
          sums_[i][j] = ptx::fused(x, y, sums_[i][j]);
        }
      }
      if (kMetric != Metric::cosine) continue;
      add_squares(point_squares_, four(points + ptx::thread(), d));
      const auto element = [&](u32 at) { return queries[at][ptx::thread() % kQueries]; };
      add_squares(query_squares_, {{element(0), element(1), element(2), element(3)}});
    }
  }

  template <class Number>
  DEVICE void sum(u32 count, Number number, bool scaled) {
    for_each(sums_, [](auto& row) { for_each(row, [](float& x) { x = 0; }); });
    point_squares_ = query_squares_ = 0;
    const u32 slabs = kTilePoints >> point_shift_;
#pragma unroll 1
    for (u32 first = 0; first < p_.points.dimensions; first += slabs * kSlab) {
      stage(first, count, number, scaled);
      if (kQueries == 1 && ptx::thread() >> point_shift_) continue;
#pragma unroll 1
      for (u32 slab = 0; slab < slabs; ++slab) {
        if (kQueries > 1 || first + slab * kSlab < p_.points.dimensions) add(slab);
      }
    }
  }

  const SearchParams& p_;
  Memory& memory_;
  const u32 first_query_;
  const u64 policy_;
  u32 point_shift_ = 8;  // a slab has 2^point_shift rows of points
  float sums_[kThreadQueries][kThreadPoints];
  float point_squares_, query_squares_;  // of the point and the query with this thread's number
};
