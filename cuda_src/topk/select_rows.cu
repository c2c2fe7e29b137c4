// `topk`: the epilogue writes the winners to the row's slots.
#include "topk/methods.cuh"

class WriteSlots {
 public:
  static constexpr bool kDeclines = false;

  static DEVICE u32 k(const Params& p, u32) { return p.k; }

  static DEVICE void all(const Params& p, const Row& row) {
    if (!row.group.leads() || (row.length == 0 && p.skips_empty)) return;
    if constexpr (!kSorted && !kExtended) {
      prepare_slots(p, row.group.row);
      if (p.translated) ptx::sync_block();
      const auto column = [&](u32 i) { return row.origin + row.lead + i; };
      write(p, row, 0, row.length, column, [&](u32 i) { return ptx::load(row.data + column(i)); });
    }
    slots(p, row).fill_from(row.length);
  }

  static DEVICE void nan(const Params& p, const Row& row) {
    if (row.group.leads()) slots(p, row).report_nan();
  }

  template <class Held>
  static DEVICE void finish(const Params& p, const Winners<Held>& winners, Block& block) {
    const Row& row = winners.row;
    if constexpr (kSorted) {
      winners.sort(block);
      if (!row.group.leads()) return;
      const u64* items = sort_items(p);
      const auto column = [&](u32 i) { return column_of(items[i]); };
      write(p, row, 0, winners.total, column,
            [&](u32 i) { return row.bits(p, column(i), key_of(items[i])); });
    } else if (i32 shift = 0; p.bare && !row.group.is_shared() && is_full(p, winners) &&
                              (!p.translated || slots(p, row).only_shifts(shift))) {
      return write_vectors(p, winners, shift);
    } else {
      const auto column = [&](u32 i) { return winners.column(i); };
      write(p, row, winners.cut.first_slot, winners.count, column,
            [&](u32 i) { return row.bits(p, column(i), winners.key(i)); });
    }
    if (!is_full(p, winners) && row.group.leads()) slots(p, row).fill_from(winners.total);
  }

 private:
  static DEVICE Slots<Bits> slots(const Params& p, const Row& row) { return {p, row.group.row}; }

  // Unless NaN is looked for or skipped, an unsorted row of fewer than k goes to `all`.
  template <class Held>
  static DEVICE bool is_full(const Params& p, const Winners<Held>& winners) {
    return (kNanLast && !kSorted && !kExtended) || winners.total == p.k;
  }

  template <class Held>
  static DEVICE void write_vectors(const Params& p, const Winners<Held>& winners, u32 shift) {
    Vec* to = p.indices.at<Vec>(winners.row.group.row);
#pragma unroll 1
    for (u32 i = ptx::thread(); 4 * i < p.k; i += ptx::threads()) {
      ptx::store(to + i, each_word(winners.four_columns(4 * i), [&](u32 x) { return x + shift; }));
    }
  }

  // The options are tested outside the loops, which are hot when k is a large share of the row.
  template <class Column, class Value>
  static DEVICE void write(const Params& p, const Row& row, u32 first_slot, u32 count,
                           Column column, Value value) {
    const Slots<Bits> row_slots = slots(p, row);
    const auto each = [&](auto f) {
#pragma unroll 1
      for (u32 i = ptx::thread(); i < count; i += ptx::threads()) f(i, first_slot + i);
    };
    if (!p.translated && !p.indices.is_wide()) {
      each([&, to = row_slots.of<i32>(p.indices)](u32 i, u32 slot) {
        ptx::store(to + slot, i32(column(i)));
      });
    } else if (!p.translated) {
      each([&, to = row_slots.of<i64>(p.indices)](u32 i, u32 slot) {
        ptx::store(to + slot, i64(column(i)));
      });
    } else if (i32 shift; row_slots.only_shifts(shift)) {
      each([&, to = row_slots.of<i32>(p.indices)](u32 i, u32 slot) {
        ptx::store(to + slot, i32(column(i) + shift));
      });
    } else if (row_slots.pages_simply(shift)) {
      row_slots.put_paged(first_slot, count, [&](u32 i) { return column(i) + shift; });
    } else {
      each([&](u32 i, u32 slot) { row_slots.put_column(slot, column(i)); });
    }
    if (p.values) each([&](u32 i, u32 slot) { row_slots.put_value(slot, value(i)); });
  }
};

SELECTING_KERNEL(select_rows, Params) {
  if (kPlain || !is_idle(p.needed)) METHOD<WriteSlots>(p);
}
