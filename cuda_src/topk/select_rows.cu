// `topk`: the epilogue writes the winners to the row's slots.
#include "topk/methods.cuh"

class WriteSlots {
 public:
  static DEVICE u32 k(const Params& p, u32) { return p.k; }

  static DEVICE void empty(const Params& p) {
    if (Cluster::rank() == 0 && !p.skips_empty) slots(p).fill_from(0);
  }

  static DEVICE void nan(const Params& p) {
    if (Cluster::rank() == 0) slots(p).report_nan();
  }

  template <class Held>
  static DEVICE void finish(const Params& p, const Winners<Held>& winners, Block& block) {
    const Row& row = winners.row;
    if constexpr (kSorted) {
      winners.sort(block);
      if (Cluster::rank() != 0) return;
      const u64* items = sort_items(p);
      write(
          p, row, 0, row.need(), [&](u32 i) { return column_of(items[i]); },
          [&](u32 i) { return key_of(items[i]); });
    } else {
      write(
          p, row, winners.cut.first_slot, winners.count, [&](u32 i) { return winners.column(i); },
          [&](u32 i) { return winners.key(i); });
    }
    if (Cluster::rank() == 0) slots(p).fill_from(row.need());
  }

 private:
  static DEVICE Slots<Bits> slots(const Params& p) { return {p, Cluster::row()}; }

  // The options are tested outside the loops, which are hot when k is a large share of the row.
  template <class Column, class Key>
  static DEVICE void write(const Params& p, const Row& row, u32 first_slot, u32 count,
                           Column column, Key key) {
    const Slots<Bits> own = slots(p);
    const auto each = [&](auto f) {
#pragma unroll 1
      for (u32 i = ptx::thread(); i < count; i += ptx::threads()) f(i, first_slot + i);
    };
    if (p.translated) {
      each([&](u32 i, u32 slot) { own.put_index(slot, own.translate(column(i))); });
    } else if (p.indices.is_wide()) {
      each([&, to = own.of<i64>(p.indices)](u32 i, u32 slot) {
        ptx::store(to + slot, i64(column(i)));
      });
    } else {
      each([&, to = own.of<i32>(p.indices)](u32 i, u32 slot) {
        ptx::store(to + slot, i32(column(i)));
      });
    }
    if (!p.values) return;
    const Codec codec(p.largest);
    each([&, to = own.of<Bits>(p.values)](u32 i, u32 slot) {
      ptx::store(to + slot, Bits(codec.bits(key(i), row.data + column(i))));
    });
  }
};

KERNEL(select_rows, Params) { METHOD<WriteSlots>(p); }
