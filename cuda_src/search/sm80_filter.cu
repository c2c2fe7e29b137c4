// Bounds scores with mma.sync, straight from the corpus or from its prepared copy. It lists the
// upper bounds that pass a threshold, or without one, stores all lower bounds.
//
// The queries stay in shared memory. A warp takes 16 points at a time, of which lane 4 * g + t
// loads every fourth Vec of points g and g + 8, from number t on. A dot product does not mind that
// order.
#include "search/bound.cuh"

constexpr Dtype kPoints = Dtype::POINTS;
constexpr bool kPrepared = PREPARED;
constexpr u32 kQueries = QUERIES, kProducts = kQueries / 2;    // in a block, and in a thread
constexpr u32 kEach = kElements<kPoints>, kSteps = 4;          // kSteps Vecs are loaded at once
constexpr u32 kSkew = kEach == 4 ? 32 : kEach == 8 ? 64 : 16;  // bytes, against bank conflicts

using Bitset = Unsigned<kProducts <= 32 ? 4 : 8>;  // of a thread's products

// Product i is that of point g + 8 * half_of(i), and this query of the block.
DEVICE u32 query_of(u32 i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
DEVICE u32 half_of(u32 i) { return i / 2 % 2; }
constexpr Bitset kFirstHalf = Bitset(0x3333333333333333 >> (64 - kProducts));
DEVICE Bitset same_query(u32 i) { return Bitset(5) << (i & ~2u); }

struct alignas(16) Query {
  Threshold threshold;
  Margin margin;
  bool open;  // it exists, and its list has room
};
static_assert(sizeof(Query) == 32);

// The part of a query that goes with one Vec of a point.
struct alignas(kEach == 4 ? 8 : 16) Operand {
  u32 word[kEach / 2];
};

// Shared memory has the Query of each, the frame's shifts, and the operands.
class Queries {
 public:
  DEVICE Queries(const SearchParams& p, u32 first)
      : first(first), stride_(2 * p.padded() + kSkew), operands_at_(kShiftsAt + 4 * p.padded()) {
    for (u32 i = ptx::thread(); i < kQueries; i += ptx::threads()) {
      const u32 query = lesser(first + i, p.queries.count - 1);
      const bool has_room = !p.threshold || ptx::load(&p.notes_of(query)->candidates) <= p.capacity;
      Threshold threshold;  // NVRTC 12.8 to 13.0 crash on `Threshold{}` in a conditional
      if (p.threshold) threshold = bounded_threshold(p, query);
      (*this)[i] = {threshold, p.margin_of(query), p.is_wanted(first + i) && has_room};
    }
    const Vec* from = reinterpret_cast<Vec*>(Frame::of(p)->shifts());
    for (u32 i = ptx::thread(); !kPrepared && i < p.padded() / 4; i += ptx::threads()) {
      shifts(0)[i] = ptx::load_vector(from + i);
    }
    const u32 each = p.padded() / 8;
    const auto load = [&](u32 i) {
      const u32 query = lesser(first + i / each, p.queries.count - 1);
      return ptx::load_vector(p.operands.at<Vec>(query) + i % each);
    };
    each_loaded<8>(ptx::thread(), kQueries * each, ptx::threads(), load, [&](u32 i, Vec loaded) {
      reinterpret_cast<Vec*>(operands(i / each))[i % each] = loaded;
    });
    ptx::sync_block();
  }

  DEVICE Query& operator[](u32 i) const {
    return reinterpret_cast<Query*>(ptx::shared_memory())[i];
  }

  DEVICE Vec* shifts(u32 vector) const {
    return reinterpret_cast<Vec*>(ptx::shared_memory() + kShiftsAt) + vector * (kEach / 4);
  }

  DEVICE Operand* operands(u32 i) const {
    return reinterpret_cast<Operand*>(ptx::shared_memory() + operands_at_ + i * stride_);
  }

  const u32 first;

 private:
  static constexpr u32 kShiftsAt = kQueries * sizeof(Query);
  const u32 stride_, operands_at_;
};

// This thread's products with two points.
class Tile {
 public:
  DEVICE Tile(const SearchParams& p, const Queries& queries, u32 first_point)
      : p_(p), queries_(queries), point_(first_point + lane() / 4) {}

  // Returns the products whose points compete.
  DEVICE Bitset multiply(const Bound& bound, float scale, u64 policy) {
    const u8* rows[2];
    bool allowed[2];
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      const u32 point = lesser(point_ + 8 * h, p_.points.count - 1);
      rows[h] = p_.points.row(point);
      allowed[h] = p_.mask.strides[0] || p_.allows(0, p_.column(point));
      if (kPrepared) points_[h] = {ptx::load(p_.term(p_.column(point))), 1};
    }
    Framing<kPoints> framings[2];
    const u32 vectors = divide_up(p_.points.dimensions, kEach);
#pragma unroll 1
    for (u32 first = 0; first < vectors; first += 4 * kSteps) {
      const auto vector = [&](u32 step) { return first + 4 * step + lane() % 4; };
      Vec held[2 * kSteps];
      p_.points.load<kPoints>(held, policy,
                              [&](u32 i) { return Place{rows[i % 2], vector(i / 2)}; });
#pragma unroll
      for (u32 step = 0; step < kSteps; ++step) {
        if (first + 4 * step >= vectors) break;
        Operand pieces[2];
#pragma unroll
        for (u32 h = 0; h < 2; ++h)
          pieces[h] = framed(held[2 * step + h], vector(step), scale, framings[h]);
        add(pieces, vector(step));
      }
    }
    Bitset competing = 0;
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      if (!kPrepared) points_[h] = framings[h].point(bound, 2, false);
      if (point_ + 8 * h < p_.points.count && allowed[h] && points_[h].term != minus_infinity()) {
        competing |= kFirstHalf << 2 * h;
      }
    }
#pragma unroll
    for (u32 i = 0; i < kProducts; ++i) {
      const Bound::Point& point = points_[half_of(i)];
      sums_[i] = queries_[query_of(i)].margin.upper(sums_[i] * point.factor, point.term);
    }
    return competing;
  }

  // Keeps the products of `wanted` that each query's mask allows.
  DEVICE Bitset allowed(Bitset wanted) const {
    if (!p_.mask.strides[0] || !wanted) return wanted;
    Bitset found = 0;
#pragma unroll
    for (u32 i = 0; i < kProducts; ++i) {
      const u8 allows = wanted >> i & 1 ? ptx::load(p_.mask.at<u8>(query(i), column(i))) : 0;
      found |= Bitset(allows != 0) << i;
    }
    return found;
  }

  DEVICE void store_lower_bounds(Bitset competing) const {
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      const bool stores = !kPrepared && query(0) == 0 && point_ + 8 * h < p_.points.count;
      if (stores) ptx::store(p_.term(column(2 * h)), points_[h].term);
    }
#pragma unroll
    for (u32 i = 0; i < kProducts; ++i) {
      const u32 point = point_ + 8 * half_of(i);
      const float lower = queries_[query_of(i)].margin.lower(sums_[i], points_[half_of(i)].term);
      if (query(i) >= p_.queries.count || point >= p_.points.count) continue;
      ptx::store(p_.bounds.at<float>(query(i)) + point,
                 competing >> i & 1 && lower == lower ? lower : minus_infinity());
    }
  }

  DEVICE Bitset passing() const {
    Bitset found = 0;
#pragma unroll
    for (u32 i = 0; i < kProducts; ++i) {
      found |= Bitset(queries_[query_of(i)].threshold.passes(sums_[i])) << i;
    }
    return found;
  }

  // Returns the products of the queries whose lists are full.
  DEVICE Bitset list(Bitset hits) const {
    Bitset full = 0;
#pragma unroll 1
    while (hits) {
      const u32 i =
          hits >> 16 >> 16 ? 32 + ptx::highest_bit(hits >> 16 >> 16) : ptx::highest_bit(hits);
      hits ^= Bitset(1) << i;
      float upper = sums_[0];
#pragma unroll
      for (u32 j = 1; j < kProducts; ++j) upper = i == j ? sums_[j] : upper;
      Threshold threshold = queries_[query_of(i)].threshold;
      threshold.reach(column(i));
      if (!threshold.passes(upper)) continue;
      const u32 slot = ptx::global_add(&p_.notes_of(query(i))->candidates, 1);
      if (slot >= p_.capacity) {
        full |= same_query(i);
        continue;
      }
      ptx::store(p_.bounds.at<float>(query(i)) + slot, upper);
      ptx::store(p_.candidates.at<u32>(query(i)) + slot, column(i));
      if (!kPrepared)
        ptx::store(p_.term(column(i)), half_of(i) ? points_[1].term : points_[0].term);
    }
    return full;
  }

 private:
  DEVICE u32 query(u32 i) const { return queries_.first + query_of(i); }
  DEVICE u32 column(u32 i) const { return p_.column(point_ + 8 * half_of(i)); }

  DEVICE Operand framed(const Vec& raw, u32 vector, float scale, Framing<kPoints>& framing) const {
    Operand made;
    float x[kEach];
    if (!kPrepared) framing.place(raw, scale, queries_.shifts(vector), x);
#pragma unroll
    for (u32 i = 0; i < kEach / 2; ++i) {
      made.word[i] =
          kPrepared ? raw.word[i % 4] : ptx::pack<Dtype::float16>(x[2 * i], x[2 * i + 1]);
    }
    return made;
  }

  DEVICE void add(const Operand (&pieces)[2], u32 vector) {
#pragma unroll
    for (u32 group = 0; group < kQueries / 8; ++group) {
      const Operand theirs = queries_.operands(8 * group + lane() / 4)[vector];
#pragma unroll
      for (u32 i = 0; i < kEach / 2; i += 2) {
        const Vec a = {
            {pieces[0].word[i], pieces[1].word[i], pieces[0].word[i + 1], pieces[1].word[i + 1]}};
        ptx::mma<Dtype::float16>(sums_ + 4 * group, a, theirs.word[i], theirs.word[i + 1]);
      }
    }
  }

  const SearchParams& p_;
  const Queries& queries_;
  const u32 point_;
  Bound::Point points_[2];
  float sums_[kProducts] = {};  // dot products, and then upper bounds
};

BOUNDED_KERNEL(sm80_filter, SearchParams, THREADS, RESIDENT) {
  ptx::check_shared_memory();
  await_inputs();
  const u32 groups = divide_up(p.queries.count, kQueries), each = ptx::threads() / 2;
  const float scale = ptx::load(&Frame::of(p)->scale);
  const Queries queries(p, ptx::block() % groups * kQueries);
  const Bound bound(p);
  const u64 policy = ptx::cache_policy(groups == 1 && p.step == 1);
  Bitset open = 0;
#pragma unroll
  for (u32 i = 0; i < kProducts; ++i) open |= Bitset(queries[query_of(i)].open) << i;

#pragma unroll 1
  for (u32 point = ptx::block() / groups * each + 16 * warp(); point < p.points.count;
       point += p.splits * each) {
    if (!ptx::ballot(open != 0)) return;
    Tile tile(p, queries, point);
    const Bitset competing = tile.multiply(bound, scale, policy) & open;
    if (!p.threshold) {
      tile.store_lower_bounds(tile.allowed(competing));
    } else {
      open &= ~tile.list(tile.allowed(competing & tile.passing()));
    }
  }
}
