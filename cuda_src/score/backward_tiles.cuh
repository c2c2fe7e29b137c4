// The indexer's backward on tensor cores: see backward.cuh.
//
// A row is one head of one query. A group is the rows that share their keys: a sequence's, or with
// indices, a query's. A block keeps up to 128 of a group's rows in shared memory, and their dq in
// registers, 16 rows to a warp. It goes through their keys a tile at a time.
//
// `Products` is one generation's tensor cores. A thread's [4 * j + 2 * h + e] of a result is in row
// lane / 4 + 8 * h of its warp's 16, and in column 8 * j + 2 * (lane % 4) + e.
//   publish()                      makes this thread's shared stores visible to them
//   dots(dots, keys)               the warp's rows times 32 keys
//   over_keys(sums, passed, keys)  adds `passed`, which is laid out as the dots are, times those
//   keys over_rows(sums, part, group)   16 dimensions of all rows, from 16 * part on, times
//   kSummedKeys
//                                  columns of through(), from 8 * group on
#pragma once

#include "score/backward.cuh"
#include "score/fragments.cuh"

constexpr u32 kTileKeys = 64, kKeyGroups = kTileKeys / 8, kMostQueries = 32;
constexpr u32 kMostThreads = 256, kResident = kDimensions > 128 || !kAligned ? 1 : 2;
constexpr u32 kAcross = kDimensions / 8;    // matrices of 8 rows by 16 bytes, in 8 whole vectors
constexpr u32 kGradStride = kTileKeys + 8;  // which spreads the queries over the banks

using Matrix = Vec[8];
using Vectors = Matrix[kAcross];  // eight keys, or eight rows

using RowSums = float[kDimensions / 32][16];

// Where a key's sums go.
struct alignas(8) Destination {
  float to_fixed;  // 0 if nothing is to be added
  u32 key;         // in the slab; or kNoColumn if the key is no element for any of the queries
};

// The block's rows follow it in shared memory, then their `through`, and then each query's `grads`.
struct Shared {
  Vectors keys[kKeyGroups];
  alignas(16) Destination destinations[kTileKeys];
  Window windows[kMostQueries];
};
static_assert(sizeof(Shared) <= FIXED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }
DEVICE u32 warp_count() { return ptx::threads() / 32; }
DEVICE u32 row_groups() { return 2 * warp_count(); }
DEVICE Vectors* rows() { return reinterpret_cast<Vectors*>(ptx::shared_memory() + FIXED_BYTES); }

// g * on * weights, by row and key.
DEVICE auto through() { return reinterpret_cast<Matrix(*)[kKeyGroups]>(rows() + row_groups()); }

DEVICE float* grads(u32 query) {
  return reinterpret_cast<float*>(through() + row_groups()) + query * kGradStride;
}

// A warp's eight vectors on their way to shared memory. Four lanes share one, which may be null.
class RawVectors {
 public:
  DEVICE RawVectors(const ScoreParams& p, const u8* first, i64 stride) {
#pragma unroll
    for (u32 i = 0; i < kPieces; ++i)
      load_piece(p, raw_[i], first, stride, i, ptx::cache_policy(false));
  }

  DEVICE void store(Vectors& to) const {
#pragma unroll
    for (u32 i = 0; i < kPieces; ++i) to[piece_number(i)][lane() / 4] = raw_[i];
  }

 private:
  Vec raw_[kPieces] = {};
};

template <class Products>
class Backward {
 public:
  DEVICE Backward(const BackwardParams& p, u32 group, u32 block)
      : p_(p), sequence_(p.indexed ? group / p.queries : group), scales_(p, sequence_) {
    const u64 skipped = u64(block) * p.block_rows;
    query_ = p.indexed ? group % p.queries : skipped / p.heads, head_ = skipped % p.heads;
    rows_ = lesser<u64>(p.block_rows, u64(p.indexed ? 1 : p.queries) * p.heads - skipped);
    queries_ = divide_up(head_ + rows_, p.heads);
  }

  DEVICE void run() {
    load_rows();
    const Window span = find_span();
#pragma unroll 1
    for (u32 first = span.from / kTileKeys * kTileKeys; first < span.to; first += kTileKeys) {
      ptx::sync_block();
      load_tile(first);
      Products::publish();
      ptx::sync_block();
      const Destination* two = shared().destinations + 2 * lane();
      if (!ptx::ballot((two[0].key & two[1].key) != kNoColumn)) continue;
#pragma unroll 1
      for (u32 group = 0; group < kKeyGroups; group += 4) add_to_rows(group);
      Products::publish();
      ptx::sync_block();
#pragma unroll 1
      for (u32 part = ptx::warp_min(warp()); part < kDimensions / 16; part += warp_count()) {
#pragma unroll 1
        for (u32 group = 0; group < kKeyGroups; group += Products::kSummedKeys / 8)
          add_to_keys(part, group);
      }
    }
    if (p_.grad_q) store_rows();
  }

 private:
  // One of the two rows of which this thread has products.
  struct Row {
    bool exists;
    u32 query, head;  // the query counts from the block's first
  };

  DEVICE Row row(u32 half) const {
    const u32 number = 16 * warp() + 8 * half + lane() / 4,
              place = head_ + lesser(number, rows_ - 1);
    return {number < rows_, place / p_.heads, place % p_.heads};
  }

  DEVICE void load_rows() {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const Row own = row(half);
      const u8* head = p_.q.at<u8>(sequence_, query_ + own.query, own.head);
      RawVectors(p_, own.exists ? head : nullptr, p_.q.strides[3]).store(rows()[2 * warp() + half]);
      weights_[half] = weight_at(p_, sequence_, query_ + own.query, own.head) * scales_.weight;
      grads_[half] = own.query * kGradStride + lane() % 4 * 2;
    }
    ptx::sync_warp();
  }

  // Notes the queries' windows, and gives the columns or slots that any of them needs.
  DEVICE Window find_span() const {
    const Window window = lane() < queries_ ? window_of(p_, sequence_, query_ + lane()) : Window{};
    if (warp() == 0) shared().windows[lane()] = window;
    const u32 from = ptx::warp_min(window.length() ? window.from : ~0u);
    const u32 to = ptx::warp_max(window.length() ? window.to : 0);
    if (p_.indexed) return {0, to ? p_.slots : 0};
    if (p_.grad_q) return {from, to};
    return {greater(from, p_.first_key), lesser(to, p_.first_key + p_.slab_keys)};
  }

  // Four lanes load a key, and share its queries. A key that none of those may see is zero.
  DEVICE void load_tile(u32 first) const {
    const Locator locate(p_, sequence_, query_, {0, p_.columns});
#pragma unroll 1
    for (u32 group = warp(); group < kKeyGroups; group += warp_count()) {
      const u32 key = 8 * group + lane() / 4, column = locate(first + key).column;
      const bool is_due = p_.grad_q || p_.in_slab(column);
      u32 seen = 0;  // a bit for each query
#pragma unroll 1
      for (u32 i = lane() % 4; i < queries_; i += 4)
        seen |= u32(is_due && shared().windows[i].holds(column)) << i;
      const bool wanted = ptx::ballot(seen) >> lane() / 4 * 4 & 15;
      const RawVectors raw(p_, wanted ? p_.k.at<u8>(sequence_, column) : nullptr, p_.k.strides[2]);
      const bool adds = wanted && p_.in_slab(column);
      const u64 bound = adds ? ptx::load(p_.bounds.at<u64>(sequence_, column - p_.first_key)) : 0;
#pragma unroll 1
      for (u32 i = lane() % 4; i < queries_; i += 4) {
        const float* grad = p_.grad.at<float>(sequence_, query_ + i, first + key);
        grads(i)[key] = seen >> i & 1 ? ptx::load(grad) * scales_.grad : 0;
      }
      if (lane() % 4 == 0) {
        shared().destinations[key] = {bound ? scales_.to_fixed(bound) : 0,
                                      adds     ? column - p_.first_key
                                      : wanted ? 0
                                               : kNoColumn};
      }
      raw.store(shared().keys[group]);
    }
  }

  // Multiplies the warp's rows by 32 keys, from group `first` on, and passes their gradients
  // through the ReLU.
  DEVICE void add_to_rows(u32 first) {
    float dots[16];
    Products::dots(dots, shared().keys + first);
    Vec passed[2];
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const u32 group = first + i / 2, half = i % 2;
      const Pair grad = *reinterpret_cast<const Pair*>(grads(0) + grads_[half] + 8 * group);
      const float x = dots[2 * i] > 0 ? grad.first : 0, y = dots[2 * i + 1] > 0 ? grad.second : 0;
      passed[i / 4].word[i % 4] = ptx::pack<kOperand>(x, y);
      through()[2 * warp() + half][group][lane() / 4].word[lane() % 4] =
          ptx::pack<kOperand>(x * weights_[half], y * weights_[half]);
    }
    Products::over_keys(sums_, passed, shared().keys + first);
  }

  // Adds to 16 dimensions of some keys' sums, from `group` on.
  DEVICE void add_to_keys(u32 part, u32 group) const {
    float sums[Products::kSummedKeys / 2];
    Products::over_rows(sums, part, group);
    u64* first = p_.sums.at<u64>(sequence_) + sum_of(16 * part + lane() / 4);
#pragma unroll
    for (u32 j = 0; j < Products::kSummedKeys / 8; ++j) {
      struct alignas(16) Two {
        Destination of[2];
      } two = reinterpret_cast<const Two*>(shared().destinations)[4 * (group + j) + lane() % 4];
#pragma unroll
      for (u32 e = 0; e < 2; ++e) {
        const Destination to = two.of[e];
        const i64 low = ptx::nearest(sums[4 * j + e] * to.to_fixed);
        const u64 high = ptx::nearest(sums[4 * j + 2 + e] * to.to_fixed);
        if (to.to_fixed)
          ptx::global_add(first + u64(to.key) * (kDimensions / 2), low + (high << 32));
      }
    }
  }

  DEVICE void store_rows() const {
    const float unscale = 1 / scales_.grad;
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const Row own = row(half);
      const float weight = weight_at(p_, sequence_, query_ + own.query, own.head);
      u16* to = p_.grad_q.at<u16>(sequence_, query_ + own.query, own.head);
      float dot = 0;
#pragma unroll
      for (u32 i = 0; i < 2 * kAcross; ++i) {
        const u32 d = i / 2 * 8 + lane() % 4 * 2 + i % 2;
        const u32 pair = rows()[2 * warp() + half][i / 2][lane() / 4].word[lane() % 4];
        const float sum = sums_[i / 8][i / 2 % 4 * 4 + 2 * half + i % 2] * unscale;
        dot += sum * ptx::widen<kOperand>(pair >> i % 2 * 16);
        if (own.exists && d < p_.dimensions)
          ptx::store(to + d, u16(ptx::pack<kOperand>(sum * weight, 0)));
      }
      dot += ptx::across_lanes(dot, 1), dot += ptx::across_lanes(dot, 2);
      if (!p_.grad_weights || !own.exists || lane() % 4) continue;
      u8* address = p_.grad_weights.at<u8>(sequence_, query_ + own.query, own.head);
      if (p_.weight_type == Dtype::float32) {
        ptx::store(reinterpret_cast<float*>(address), dot);
      } else {
        const u32 bits = p_.weight_type == Dtype::float16 ? ptx::pack<Dtype::float16>(dot, 0)
                                                          : ptx::pack<Dtype::bfloat16>(dot, 0);
        ptx::store(reinterpret_cast<u16*>(address), u16(bits));
      }
    }
  }

  const BackwardParams& p_;
  const u32 sequence_;
  const Scales scales_;
  u32 query_, head_;    // of the block's first row
  u32 rows_, queries_;  // that the block has
  float weights_[2];    // scaled
  u32 grads_[2];        // where the rows' gradients start, for this thread
  RowSums sums_ = {};   // of g * on * k
};

// The last blocks' rows come first, since their windows tend to be the longest.
template <class Products>
DEVICE void backward(const BackwardParams& p) {
  ptx::check_shared_memory();
  await_inputs();
  const u32 number = ptx::blocks() - 1 - ptx::block();
  Backward<Products>(p, number / p.group_blocks, number % p.group_blocks).run();
}
