// The scores that a search returns: float32 sums over the dimensions, in their order.
//
// A block multiplies 256 keys by its queries, 32 dimensions at a time. A score's bits depend on its
// two vectors alone.
#pragma once

#include "common/block.cuh"
#include "search/params.cuh"

constexpr Dtype kKeys = Dtype::KEYS;
constexpr Metric kMetric = Metric::METRIC;
constexpr u32 kQueries = QUERIES;  // in a block
constexpr u32 kThreads = 256, kTileKeys = kThreads, kSlab = 32;

class DirectTile {
 public:
  // A thread's scores. With few queries, it has all of them and one key.
  static constexpr u32 kOwnQueries = kQueries < 64 ? kQueries : 8,
                       kOwnKeys = kQueries / kOwnQueries;
  static_assert(kOwnKeys == 1 || kOwnKeys == kThreads / 32);

  // One query with few keys waits for little but its loads, so it stages up to kMostSlabs slabs at
  // once. Their rows of keys follow each other.
  static constexpr u32 kMostSlabs = kQueries == 1 ? kThreads / 32 : 1;

  // Rows are padded against bank conflicts. The queries are transposed, so that each stays in one
  // bank of registers, and its sums can take the other.
  struct Memory {
    alignas(16) float keys[kTileKeys][kSlab + 4];
    alignas(16) float queries[kMostSlabs * kSlab][kQueries > 4 ? kQueries + 4 : kQueries];
    float lengths[kTileKeys + kQueries];  // keys', then queries'; for a second attempt, scales
  };

  DEVICE DirectTile(const SearchParams& p, Memory& memory, u32 first_query, u64 policy)
      : p_(p), memory_(memory), first_query_(first_query), policy_(policy) {}

  // Two lanes that read the same 16 bytes of shared memory take half the time.
  static DEVICE u32 query(u32 i) {
    return (kOwnKeys == 1 ? 0 : (warp() / 2 * 2 + lane() % 2) * kOwnQueries) + i;
  }
  static DEVICE u32 key(u32 j) {
    return kOwnKeys == 1 ? ptx::thread() : warp() % 2 * 128 + lane() / 2 + 16 * j;
  }

  // The whole block scores `count` keys, of which key i is the row number(i) of p.keys.
  //
  // Where a squared length leaves the range in which a cosine is accurate, a second attempt scales
  // that vector by a power of two.
  template <class Number>
  DEVICE void multiply(u32 count, Number number, Block& block) {
    if (kQueries == 1) key_shift_ = ptx::highest_bit(greater(count, 32u) - 1) + 1;
#pragma unroll 1
    for (bool scaled = false;; scaled = true) {
      sum(count, number, scaled);
      if (kMetric != Metric::cosine) return;
      const float key_scale = ptx::thread() < count ? scale_for(key_squares_) : 1;
      const float query_scale = ptx::thread() < kQueries ? scale_for(query_squares_) : 1;
      const bool again = block.total(!scaled && (key_scale != 1 || query_scale != 1));
      memory_.lengths[ptx::thread()] = again ? key_scale : length_of(key_squares_);
      if (ptx::thread() < kQueries) {
        memory_.lengths[kTileKeys + ptx::thread()] =
            again ? query_scale : length_of(query_squares_);
      }
      ptx::sync_block();
      if (!again) return;
    }
  }

  DEVICE float score(u32 i, u32 j) const {
    if (kMetric != Metric::cosine) return sums_[i][j];
    const float x = sums_[i][j] / (memory_.lengths[kTileKeys + query(i)] * memory_.lengths[key(j)]);
    return x > 1 ? 1 : x < -1 ? -1 : x;
  }

 private:
  static constexpr u32 kEach = kElements<kKeys>, kAcross = kSlab / kEach;  // Vecs in a key's slab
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
    return *reinterpret_cast<Four*>(&memory_.keys[row][d]);
  }

  DEVICE float scaled_in(u32 row, float x, bool scaled) const {
    return kMetric == Metric::cosine && scaled ? ptx::fused(x, memory_.lengths[row], 0) : x;
  }

  // Takes the dimensions from `first` on to shared memory.
  template <class Number>
  DEVICE void stage(u32 first, u32 count, Number number, bool scaled) const {
    const auto slab_of = [&](u32 row) { return kQueries == 1 ? row >> key_shift_ : 0; };
    const auto key_of = [&](u32 row) { return row - (slab_of(row) << key_shift_); };
    const auto row = [](u32 i) { return (i * kThreads + ptx::thread()) / kAcross; };
    const u32 across = ptx::thread() % kAcross;
    Vec held[kAcross];
    p_.keys.load<kKeys>(held, policy_, [&](u32 i) {
      return Place{key_of(row(i)) < count ? p_.keys.row(number(key_of(row(i)))) : nullptr,
                   first / kEach + slab_of(row(i)) * kAcross + across};
    });
    const bool goes_on = first + kSlab < p_.keys.dimensions;
    const u32 next = ptx::thread() + (goes_on ? 0 : kTileKeys);
    if (kQueries > 4 && next < count) {
      ptx::prefetch_line(p_.keys.row(number(next)) + (goes_on ? first + kSlab : 0) * p_.keys.step);
    }
    float theirs[kQueryRounds];
    const auto query = [](u32 i) { return kQueries == 1 ? 0 : warp() * kQueryRounds + i; };
    const u32 own_d = kQueries == 1 ? ptx::thread() : lane();
    const auto load_theirs = [&](auto element) {
#pragma unroll
      for (u32 i = 0; i < kQueryRounds; ++i) {
        const u32 own = lesser(first_query_ + query(i), p_.queries.count - 1);
        const u32 d = first + own_d;
        theirs[i] = query(i) < kQueries && d < p_.queries.dimensions ? element(own, d) : 0;
      }
    };
    if (kKeys == Dtype::float32 || p_.queries.type == kKeys) {
      load_theirs([&](u32 own, u32 d) { return p_.queries.element<kKeys>(own, d); });
    } else {
      load_theirs([&](u32 own, u32 d) { return p_.queries.element<Dtype::float32>(own, d); });
    }
    ptx::sync_block();
#pragma unroll
    for (u32 i = 0; i < kAcross; ++i) {
#pragma unroll
      for (u32 e = 0; e < kEach; e += 4) {
        const auto x = [&](u32 at) {
          return scaled_in(key_of(row(i)), element_of<kKeys>(held[i], e + at), scaled);
        };
        four(row(i), across * kEach + e) = {{x(0), x(1), x(2), x(3)}};
      }
    }
#pragma unroll
    for (u32 i = 0; i < kQueryRounds; ++i) {
      if (query(i) >= kQueries) break;
      memory_.queries[own_d][query(i)] = scaled_in(kTileKeys + query(i), theirs[i], scaled);
    }
    ptx::sync_block();
  }

  static DEVICE void add_squares(float& sum, const Four& own) {
    for_each(own.x, [&](float x) { sum = ptx::fused(x, x, sum); });
  }

  DEVICE void add(u32 slab) {
    const u32 keys = slab << key_shift_;
#pragma unroll
    for (u32 d = 0; d < kSlab; d += 4) {
      const auto* queries = memory_.queries + slab * kSlab + d;
      Four ys[kOwnQueries];  // the queries of one dimension, and then of the next
#pragma unroll
      for (u32 at = 0; at < 4 * kOwnQueries; at += 4) {
        ys[at / 4] =
            *reinterpret_cast<const Four*>(&queries[at / kOwnQueries][query(at % kOwnQueries)]);
      }
#pragma unroll
      for (u32 j = 0; j < kOwnKeys; ++j) {
        const Four xs = four(keys + key(j), d);
#pragma unroll
        for (u32 at = 0; at < 4 * kOwnQueries; ++at) {
          const u32 i = at % kOwnQueries;
          float x = xs.x[at / kOwnQueries], y = ys[at / 4].x[at % 4];
          if (kMetric == Metric::l2) x = y = ptx::fused(y, -1, x);
          sums_[i][j] = ptx::fused(x, y, sums_[i][j]);
        }
      }
      if (kMetric != Metric::cosine) continue;
      add_squares(key_squares_, four(keys + ptx::thread(), d));
      const auto own = [&](u32 at) { return queries[at][ptx::thread() % kQueries]; };
      add_squares(query_squares_, {{own(0), own(1), own(2), own(3)}});
    }
  }

  template <class Number>
  DEVICE void sum(u32 count, Number number, bool scaled) {
    for_each(sums_, [](auto& row) { for_each(row, [](float& x) { x = 0; }); });
    key_squares_ = query_squares_ = 0;
    const u32 slabs = kTileKeys >> key_shift_;
#pragma unroll 1
    for (u32 first = 0; first < p_.keys.dimensions; first += slabs * kSlab) {
      stage(first, count, number, scaled);
      if (kQueries == 1 && ptx::thread() >> key_shift_) continue;
#pragma unroll 1
      for (u32 slab = 0; slab < slabs; ++slab) {
        if (kQueries > 1 || first + slab * kSlab < p_.keys.dimensions) add(slab);
      }
    }
  }

  const SearchParams& p_;
  Memory& memory_;
  const u32 first_query_;
  const u64 policy_;
  u32 key_shift_ = 8;  // a slab has 2^key_shift rows of keys
  float sums_[kOwnQueries][kOwnKeys];
  float key_squares_, query_squares_;  // of the key and the query with this thread's number
};
