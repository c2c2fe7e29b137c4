// Narrows a long row to the elements that reach a threshold from a sample, so that it is read once.
//
// What passes is a prefix of the row in rank order. If that has k elements and fits, the other
// kernels work on it alone. If not, they work on the whole row.
#include "topk/general.cuh"

enum Stage : u32 { kSample, kMark, kGather };

constexpr u32 kThreads = 256, kSampled = 16;  // a thread samples at most kSampled elements
constexpr u32 kTile = 32 * 32;                // elements of which a warp marks a word to a lane
constexpr u32 kAtOnce = sizeof(Element) == 8 ? 8 : 16;

// One block chooses the row's threshold. It cuts the row into equal parts, and samples an element
// from a random place in each.
DEVICE void choose_threshold(const GeneralParams& p, u32 row, const Elements& elements) {
  const Window window = elements.positions();
  const u32 samples = 1 << p.sample_shift, each = samples / kThreads;
  const auto position = [&](u32 i) {
    const u32 number = ptx::thread() * each + lesser(i, each - 1), mixed = number * 0x9e3779b1;
    const u64 place = number << 16 | (mixed ^ mixed >> 15) * 0x85ebca6b >> 16;
    return window.from + u32(place * window.length() >> (16 + p.sample_shift));
  };
  Key keys[kSampled];
#pragma unroll
  for (u32 i = 0; i < kSampled; ++i) keys[i] = elements.bits(position(i));
  for_each(keys, [&](Key& key) { key = elements.key(key, false); });

  const float expected = lesser(float(p.k) / window.length(), 1.f) * samples;
  Cut cut = {0, lesser(u32(expected + 5 * ptx::rounded_root(expected)) + 4, samples)};
  Key known = 0, unknown = ~Key(0);
#pragma unroll 1
  for (u32 digit = 0; digit < sizeof(Element) && cut.state == Cut::searching; ++digit) {
    const u32 shift = 8 * (sizeof(Key) - 1 - digit);
#pragma unroll
    for (u32 i = 0; i < kSampled; ++i) {
      if (i >= each) break;
      count_from(0, 0, (keys[i] & ~unknown) == known ? (keys[i] >> shift) % kBins : kBins);
    }
    cut = end_digit(p, cut.ties);
    known |= Key(cut.key >> 8) << shift, unknown >>= 8;
  }

  // Ties pass up to the sample's last that is needed. Ids would rank them otherwise, so then all
  // do.
  Filtered& filtered = *p.filtered.at<Filtered>(row);
  if (ptx::thread() == 0) ptx::store(&filtered.threshold, u64(known | unknown));
  if (kListed || cut.state == Cut::found) {
    if (ptx::thread() == 0) ptx::store(&filtered.last_tie, ~0u);
    return;
  }
  u32 tied = 0;
#pragma unroll
  for (u32 i = 0; i < kSampled; ++i) tied |= u32(i < each && keys[i] == known) << i;
  u32 count = Block().sum_threads(ptx::popcount(tied)).before;
#pragma unroll 1
  for (u32 i = 0; i < each; ++i) {
    if (tied >> i & 1 && ++count == cut.ties) ptx::store(&filtered.last_tie, position(i));
  }
}

// A block's tiles of a window.
DEVICE Window tiles_of(const GeneralParams& p, Window window, u32 part) {
  const u32 all = divide_up(window.length(), kTile), each = divide_up(all, p.parts);
  return {lesser(part * each, all), lesser((part + 1) * each, all)};
}

// Sets a bit for each element that passes, and counts them.
DEVICE void mark(const GeneralParams& p, u32 row, u32 part, const Elements& elements) {
  const Window window = elements.positions(), tiles = tiles_of(p, window, part);
  const Key threshold = ptx::load(&p.filtered.at<Filtered>(row)->threshold);
  const u32 last_tie = ptx::load(&p.filtered.at<Filtered>(row)->last_tie);
  u32 count = 0;
#pragma unroll 1
  for (u32 tile = tiles.from + warp(); tile < tiles.to; tile += kThreads / 32) {
    const u32 start = window.from + tile * kTile;
    const bool has_lost = start > last_tie;  // a tie has
    const Key bound =
        has_lost ? threshold - (Key(1) << 8 * (sizeof(Key) - sizeof(Element))) : threshold;
    u32 word = 0;
    const auto test = [&](auto position) {
#pragma unroll
      for (u32 first = 0; first < 32; first += kAtOnce) {
        Key held[kAtOnce];
#pragma unroll
        for (u32 i = 0; i < kAtOnce; ++i) held[i] = elements.bits(position(first + i));
#pragma unroll
        for (u32 i = 0; i < kAtOnce; ++i) {
          const u32 lanes = ptx::ballot(elements.key(held[i], false) <= bound);
          if (lane() == first + i) word = lanes;
        }
      }
    };
    if (window.to - start >= kTile) {
      test([&](u32 i) { return u64(start + lane()) + 32 * i; });
    } else {
      test([&](u32 i) { return lesser(start + lane() + 32 * i, window.to - 1); });
      const u32 left = window.to - lesser(start + 32 * lane(), window.to);
      word &= left < 32 ? (1u << left) - 1 : ~0u;
    }
    if (bound > threshold) word = 0;  // no key is below the threshold
    ptx::store(p.marks.at<u32>(row) + tile * 32 + lane(), word);
    count += ptx::popcount(word);
  }
  count = Block().total(count);
  if (ptx::thread() == 0) ptx::store(p.counts.at<u32>(row) + part, count);
}

// Copies the marked elements, in their order.
DEVICE void gather(const GeneralParams& p, u32 row, u32 part, const Elements& elements) {
  const Window window = elements.positions(), tiles = tiles_of(p, window, part);
  Block block;
  u32 before = 0, total = 0;
  each_loaded<8>(
      ptx::thread(), p.parts, kThreads, [&](u32 i) { return ptx::load(p.counts.at<u32>(row) + i); },
      [&](u32 i, u32 count) { total += count, before += i < part ? count : 0; });
  before = block.total(before), total = block.total(total);
  if (total < p.k || total > p.capacity) return;
  if (part == 0 && ptx::thread() == 0) ptx::store(&p.filtered.at<Filtered>(row)->count, total);

  u32 *columns = p.passed_columns.at<u32>(row), next = before;
#pragma unroll 1
  for (u32 first = 8 * tiles.from; first < 8 * tiles.to; first += kThreads) {
    const u32 vector = first + ptx::thread();
    const Vec words =
        vector < 8 * tiles.to ? ptx::load_vector(p.marks.at<Vec>(row) + vector) : Vec{};
    u32 count = 0;
    for_each(words.word, [&](u32 word) { count += ptx::popcount(word); });
    const Sums sums = block.sum_threads(count);
    u32 slot = next + sums.before, column = window.from + 128 * vector;
    for_each(words.word, [&](u32 word) {
#pragma unroll 1
      for (; word; word &= word - 1)
        ptx::store(columns + slot++, column + ptx::highest_bit(word & (0 - word)));
      column += 32;
    });
    next += sums.total;
  }
  ptx::sync_block();
  u32 absent = 0;
  const auto load = [&](u32 slot) { return elements.whole(ptx::load(columns + slot)); };
  each_loaded<4>(before + ptx::thread(), next, kThreads, load,
                 [&](u32 slot, Elements::Whole element) {
                   ptx::store(p.passed.at<Element>(row) + slot, Element(element.bits));
                   if (!kListed) return;
                   absent += element.id == p.absent_id;
                   if (p.ids.is_wide()) {
                     ptx::store(p.passed_ids.at<i64>(row) + slot, element.id);
                   } else {
                     ptx::store(p.passed_ids.at<i32>(row) + slot, i32(element.id));
                   }
                 });
  if (kListed && (absent = ptx::warp_sum(absent)) && lane() == 0) {
    ptx::global_add(&p.filtered.at<Filtered>(row)->absent, absent);
  }
}

BOUNDED_KERNEL(general_filter, GeneralParams, kThreads, 4) {
  clear_bins();
  await_inputs();
  const u32 parts = p.stage == kSample ? 1 : p.parts, row = ptx::block() / parts;
  const Elements elements(p, row, false);
  if (p.stage == kSample && ptx::thread() == 0) {
    ptx::store(&p.filtered.at<Filtered>(row)->count, 0u);
    ptx::store(&p.filtered.at<Filtered>(row)->absent, 0u);
  }
  if (elements.positions().length() <= p.capacity) return;
  ptx::sync_block();
  if (p.stage == kSample) choose_threshold(p, row, elements);
  if (p.stage == kMark) mark(p, row, ptx::block() % parts, elements);
  if (p.stage == kGather) gather(p, row, ptx::block() % parts, elements);
}
