// The output stage of short_rows and long_rows: the winners in order, or one drawn from them.
#pragma once

#include "topk/row.cuh"
#include "topk/sort.cuh"
#if DRAWS
#include "sample/draw.cuh"
#endif

DEVICE Slots<Bits> own_slots(const Params& p) { return {p, Cluster::row()}; }

// Finishes a row that needs no selection, and says whether it was one. Sets the k of any other.
DEVICE bool settle_at_once(const Params& p, Row& row) {
  if (row.length == 0) {
    if (Cluster::rank() == 0 && !p.skips_empty) own_slots(p).fill_from(0);
    return true;
  }
#if DRAWS
  row.drawn_k = lesser(top_k_of(p, Cluster::row()), p.k);
#endif
  return false;
}

class Output {
 public:
  DEVICE Output(const Params& p, const Row& row) : p_(p), row_(row) {}

  // How many slots get an element.
  DEVICE u32 need() const { return lesser(row_.k(p_), row_.length); }
  DEVICE bool finds_nan() const { return p_.on_nan != OnNan::rank; }
  DEVICE bool found_nan(const Cut& cut) const { return finds_nan() && cut.key == kNanFirstKey; }

  // Writes the `count` winners that `compact` listed, and the fill behind the row's last.
  template <class Held>
  DEVICE void write(const Held& held, const Cut& cut, u32 count, Block& block,
                    const Cluster& cluster) const {
    const u16* winners = shared_at<u16>(p_.winners_at);
    if constexpr (kSorted) {
      const auto fetch = [&](u32 i) {
        return make_item(held.key(winners[i]), held.column(winners[i]));
      };
      u64* items = sort_items(p_);
      if constexpr (kClustered) {
        cluster.gather(items, cut.first_slot, count, need(), fetch);
        if (!kDraws && Cluster::rank() != 0) return;
        if (!kDraws || Cluster::rank() == 0)
          Sorter(p_, need()).sort(cut.key, block, [&](u32 i) { return items[i]; });
      } else {
        Sorter(p_, count).sort(cut.key, block, fetch);
      }
#if DRAWS
      return finish_draw(p_, need(), block);
#endif
      write_run(
          0, need(), [&](u32 i) { return column_of(items[i]); },
          [&](u32 i) { return key_of(items[i]); });
    } else {
      write_run(
          cut.first_slot, count, [&](u32 i) { return held.column(winners[i]); },
          [&](u32 i) { return held.key(winners[i]); });
    }
    if (Cluster::rank() == 0) own_slots(p_).fill_from(need());
  }

  DEVICE void report_nan() const {
    if (Cluster::rank() == 0) own_slots(p_).report_nan();
  }

 private:
  // The options are tested outside the loops, which are hot when k is a large share of the row.
  template <class Column, class Key>
  DEVICE void write_run(u32 first_slot, u32 count, Column column, Key key) const {
    const Slots<Bits> slots = own_slots(p_);
    const auto each = [&](auto f) {
#pragma unroll 1
      for (u32 i = ptx::thread(); i < count; i += ptx::threads()) f(i, first_slot + i);
    };
    if (p_.translated) {
      each([&](u32 i, u32 slot) { slots.put_index(slot, slots.translate(column(i))); });
    } else if (p_.is_wide(kIndices)) {
      each([&, to = slots.of<i64>(kIndices)](u32 i, u32 slot) {
        ptx::store(to + slot, i64(column(i)));
      });
    } else {
      each([&, to = slots.of<i32>(kIndices)](u32 i, u32 slot) {
        ptx::store(to + slot, i32(column(i)));
      });
    }
    if (!p_.has(kValues)) return;
    const Codec codec(p_.largest);
    each([&, to = slots.of<Bits>(kValues)](u32 i, u32 slot) {
      ptx::store(to + slot, Bits(codec.bits(key(i), row_.data + column(i))));
    });
  }

  const Params& p_;
  const Row& row_;
};
