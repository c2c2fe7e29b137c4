// Rows of some hundred scores at most, with a small k: a part of a warp finds each row's winners
// one by one, in rank order. Each is the least item behind the one before.
#include "topk/slots.cuh"

constexpr u32 kVectors = VECTORS;  // to a lane
constexpr u32 kHeld = kVectors * kPerVector;

struct TinyParams : Params {
  u32 lane_shift;  // a row has 2^lane_shift lanes, and no fewer than k
  u32 aligned;     // every row starts on a vector boundary
  u32 by_rank;
};

// The lanes that share a row.
class Group {
 public:
  DEVICE explicit Group(const TinyParams& p)
      : size(1 << p.lane_shift), member(lane() & (size - 1)) {}

  DEVICE u32 column(u32 i) const {
    return (i / kPerVector * size + member) * kPerVector + i % kPerVector;
  }

  // The least of all its values that are at least `floor`. The lower ones wrap around, behind
  // those.
  DEVICE u32 least_from(u32 floor, const u32 (&values)[kHeld]) const {
    u32 chains[2] = {values[0] - floor, values[1] - floor};
#pragma unroll
    for (u32 i = 2; i < kHeld; ++i) chains[i % 2] = lesser(chains[i % 2], values[i] - floor);
    u32 least = lesser(chains[0], chains[1]);
    if (size == 32) return ptx::warp_min(least) + floor;
#pragma unroll
    for (u32 bit = 1; bit < 16; bit *= 2) {
      if (bit >= size) break;
      least = lesser(least, ptx::as_bits(ptx::across_lanes(ptx::as_float(least), bit)));
    }
    return least + floor;
  }

  DEVICE u32 from_member(u32 x, u32 which) const {
    return ptx::from_lane(x, lane() - member + which);
  }

  const u32 size, member;
};

DEVICE void load_keys(const TinyParams& p, const Bits* data, Group group, u32 (&keys)[kHeld]) {
  const Codec codec(p.largest);
  if (p.aligned && p.columns % kPerVector == 0) {
    Vec raw[kVectors];
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) {
      const u32 column = lesser(group.column(i * kPerVector), p.columns - kPerVector);
      raw[i] = ptx::load_vector(reinterpret_cast<const Vec*>(data + column));
    }
#pragma unroll
    for (u32 i = 0; i < kHeld; ++i) {
      const u32 word = codec.keys(raw[i / kPerVector].word[i % kPerVector / kPerWord]);
      const u32 absent = group.column(i - i % kPerVector) < p.columns ? 0 : kAbsent;
      keys[i] = (word >> i % kPerWord * kKeyBits & kAbsent) | absent;
    }
  } else {
#pragma unroll
    for (u32 i = 0; i < kHeld; ++i) {
      const u32 column = group.column(i), key = codec.key_at(data + lesser(column, p.columns - 1));
      keys[i] = column < p.columns ? key : kAbsent;
    }
  }
}

// The column of the winner whose rank is this lane's place in its group.
//
// An item is a key above a column, in one word. A 32-bit key is too long for that, so the item has
// its distance from a base, up to a limit. Where the winners reach that, the base moves on.
DEVICE u32 winner(const TinyParams& p, Group group, const u32 (&keys)[kHeld]) {
  const u32 slots = kHeld << p.lane_shift, limit = ~0u >> ptx::highest_bit(slots);
  u32 items[kHeld], base = 0, floor = 0, own = 0;
  const auto make_items = [&] {
    if (kKeyBits == 32) base = group.least_from(base, keys);
#pragma unroll
    for (u32 i = 0; i < kHeld; ++i)
      items[i] = lesser(keys[i] - base, limit) * slots + group.column(i);
  };
  make_items();
#pragma unroll 1
  for (u32 rank = 0; rank < p.k; ++rank) {
    u32 item = group.least_from(floor, items);
    const bool beyond = kKeyBits == 32 && item >= limit * slots;
    if (kKeyBits == 32 && ptx::ballot(beyond)) {
      if (beyond) base += limit, floor = 0;
      make_items();
      item = group.least_from(floor, items);
    }
    if (rank == group.member) own = item;
    floor = item + 1;
  }
  return own & (slots - 1);
}

BOUNDED_KERNEL(tiny_rows, TinyParams, 128, 1) {
  const Group group(p);
  const u32 row = (ptx::block() * ptx::threads() + ptx::thread()) >> p.lane_shift;
  const Bits* data = p.input_row<Bits>(lesser(row, p.rows - 1));
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  u32 keys[kHeld];
  load_keys(p, data, group, keys);
  const u32 column = winner(p, group, keys);
  u32 bits = ptx::load(data + column), slot = p.by_rank ? group.member : 0;
#pragma unroll 1
  for (u32 other = 0; !p.by_rank && other < p.k; ++other)
    slot += group.from_member(column, other) < column;

  const bool has_nan =
      finds_nan(p) && (Codec(p.largest).keys(group.from_member(bits, 0)) & kAbsent) == kNanKey;
  if (row >= p.rows || group.member >= p.k) return;
  const Slots<Bits> own(p, row);
  if (has_nan) {
    if (p.on_nan == OnNan::abort && slot == 0) own.abort();
    bits = slot ? p.value_fill : kNanBits;
  }
  own.put_column(slot, !has_nan ? column : slot ? p.index_fill : kNanMark);
  if (p.values) own.put_value(slot, bits);
}
